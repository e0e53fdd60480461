"""Chunks of bytes in order of stream id. They hold a stream's entries and its pending lists."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.types.stream.id import StreamId, before, zero_id
from shardkv.store.value import BYTES_OVERHEAD

_CHUNK_OVERHEAD: Final = 96 + BYTES_OVERHEAD
_SHRED_CHUNKS: Final = 512


@final
class Meter:
    """The memory of one stream. All its parts add to it, so that nothing has to be summed."""

    def __init__(self) -> None:
        self.used: i64 = 0


@final
class Chunk:
    def __init__(self, base: StreamId, names: bytes = b"") -> None:
        self.data = b""
        self.last = base  # the greatest id in it
        # The rest is for entries.
        self.base = base
        self.names = names  # packed; entries with these fields leave them out
        self.count: i64 = 0
        self.added: i64 = 0  # deleted entries included

    def copy(self) -> "Chunk":
        twin = Chunk(self.base, self.names)
        twin.data = self.data
        twin.last = self.last
        twin.count = self.count
        twin.added = self.added
        return twin

    def footprint(self) -> i64:
        names: i64 = len(self.names) + BYTES_OVERHEAD if len(self.names) else 0
        return _CHUNK_OVERHEAD + len(self.data) + names


_VACANT: Final = Chunk(zero_id())


@final
class Chunks:
    """Chunks that are never empty. The first one goes in constant time, as a queue needs."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self._slots: list[Chunk] = []
        self._head: i64 = 0  # so many slots at the front are vacant

    def count(self) -> i64:
        return len(self._slots) - self._head

    def at(self, index: i64) -> Chunk:
        return self._slots[self._head + index]

    def search(self, entry_id: StreamId) -> i64:
        """The index of the first chunk that does not end before the id; `count()` if all do."""
        low: i64 = 0
        high = self.count()
        while low < high:
            middle = (low + high) >> 1
            if before(self.at(middle).last, entry_id):
                low = middle + 1
            else:
                high = middle
        return low

    def insert(self, index: i64, chunk: Chunk) -> None:
        self._meter.used += chunk.footprint()
        self._slots.insert(self._head + index, chunk)

    def fill(self, chunk: Chunk, data: bytes) -> None:
        self._meter.used += len(data) - len(chunk.data)
        chunk.data = data

    def remove(self, index: i64) -> None:
        self._meter.used -= self.at(index).footprint()
        if index > 0:
            self._slots.pop(self._head + index)
            return
        self._slots[self._head] = _VACANT
        self._head += 1
        if self._head > self.count():
            self._slots = self._slots[self._head :]
            self._head = 0

    def free_part(self) -> bool:
        """Free some chunks. True once none is left."""
        for _ in range(min(self.count(), i64(_SHRED_CHUNKS))):
            self.remove(self.count() - 1)
        return self.count() == 0

    def copy_from(self, other: "Chunks") -> None:
        for index in range(other.count()):
            self.insert(index, other.at(index).copy())

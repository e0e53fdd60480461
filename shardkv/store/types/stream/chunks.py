"""Chunks of bytes in order of stream id. They hold a stream's entries and its pending lists."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.compression.parts import NO_PARTS, size_of
from shardkv.store.compression.recoder import Recoder
from shardkv.store.types.stream.id import StreamId, before, zero_id
from shardkv.store.value import BYTES_OVERHEAD

_CHUNK_OVERHEAD: Final = 96 + BYTES_OVERHEAD
_CHUNKS_FREED_AT_ONCE: Final = 512


@final
class Meter:
    """The memory that one stream uses.

    Its parts update it as they change, so reading it is free.
    """

    def __init__(self) -> None:
        self.used: i64 = 0


@final
class Chunk:
    def __init__(self, base: StreamId, names: bytes = b"") -> None:
        self.data = b""
        self.last = base  # The greatest id in the chunk.
        # The remaining fields serve only chunks of entries.
        self.base = base
        self.names = names  # Packed field names. An entry that has the same names omits them.
        self.count: i64 = 0
        self.added: i64 = 0  # How many entries were added, including those deleted since.
        self.is_compressed = False  # Then only `Chunks` may use `data`.

    def copy(self) -> "Chunk":
        twin = Chunk(self.base, self.names)
        twin.data = self.data
        twin.last = self.last
        twin.count = self.count
        twin.added = self.added
        twin.is_compressed = self.is_compressed
        return twin

    def footprint(self) -> i64:
        names: i64 = len(self.names) + BYTES_OVERHEAD if len(self.names) else 0
        return _CHUNK_OVERHEAD + len(self.data) + names


_VACANT: Final = Chunk(zero_id())


@final
class Chunks:
    """A sequence of non-empty chunks. Removing the first takes constant time, as a queue needs."""

    def __init__(self, meter: Meter) -> None:
        self.parts = NO_PARTS
        self._meter = meter
        self._slots: list[Chunk] = []
        self._head: i64 = 0  # This many slots at the front are vacant.

    def count(self) -> i64:
        return len(self._slots) - self._head

    def at(self, index: i64) -> Chunk:
        return self._slots[self._head + index]

    def readable(self, index: i64) -> Chunk:
        """The chunk or, if it is compressed, a plain copy."""
        chunk = self.at(index)
        if chunk.is_compressed:
            chunk = chunk.copy()
            chunk.data = self.parts.expand_chunk(chunk.data)
            chunk.is_compressed = False
        return chunk

    def editable(self, index: i64) -> Chunk:
        """The chunk, which stays plain from now on."""
        chunk = self.at(index)
        if chunk.is_compressed:
            plain = self.parts.expand_chunk(chunk.data)
            self._release(chunk)
            self.fill(chunk, plain)
        return chunk

    def search(self, entry_id: StreamId) -> i64:
        """The index of the first chunk whose last id is at least this one, or `count()` if none."""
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
        chunk = self.at(index)
        self._meter.used -= chunk.footprint()
        if chunk.is_compressed:
            self._release(chunk)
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
        for _ in range(min(self.count(), i64(_CHUNKS_FREED_AT_ONCE))):
            self.remove(self.count() - 1)
        return self.count() == 0

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        index, stop = recoder.chunks_between(cursor, self.count())
        while index < stop and recoder.effort_left > 0:
            chunk = self.at(index)
            other = recoder.recode_chunk(chunk.data, chunk.is_compressed, self.parts)
            if other is not None:
                self.fill(chunk, other)
                chunk.is_compressed = not chunk.is_compressed
            index += 1
        return index if index < stop else i64(0)

    def copy_from(self, other: "Chunks") -> None:
        self.parts = other.parts.clone()
        for index in range(other.count()):
            self.insert(index, other.at(index).copy())

    def _release(self, chunk: Chunk) -> None:
        self.parts.remove(chunk.data, size_of(chunk.data) - len(chunk.data))
        chunk.is_compressed = False

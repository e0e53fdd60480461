"""Fixed-width records that start with a binary stream id, kept in order of that id."""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.store.types.stream.chunks import Chunk, Chunks, Meter
from shardkv.store.types.stream.id import StreamId, before, max_id, raw_id_at, successor, zero_id

_CHUNK_BYTES: Final = 2048
_scratch: Final = BytesWriter()


def _spliced(data: bytes, start: i64, end: i64, record: bytes) -> bytes:
    if start == 0:
        return record + data[end:] if len(record) else data[end:]
    out = _scratch
    out.truncate(0)
    out.write(data)
    out.truncate(start)
    out.write(record)
    out.write(data[end:])
    return out.getvalue()


@final
class IdIndex:
    def __init__(self, width: i64, meter: Meter) -> None:
        self.chunks = Chunks(meter)
        self.count: i64 = 0
        self._width = width

    def last_id(self) -> StreamId:
        return self.chunks.at(self.chunks.count() - 1).last if self.count else zero_id()

    def at_or_after(self, entry_id: StreamId) -> bytes | None:
        index = self.chunks.search(entry_id)
        if index == self.chunks.count():
            return None
        data = self.chunks.at(index).data
        at = self._seek(data, entry_id)
        return data[at : at + self._width]

    def after(self, entry_id: StreamId) -> bytes | None:
        return None if entry_id == max_id() else self.at_or_after(successor(entry_id))

    def get(self, entry_id: StreamId) -> bytes | None:
        record = self.at_or_after(entry_id)
        return record if record is not None and raw_id_at(record, 0) == entry_id else None

    def put(self, record: bytes) -> bytes | None:
        """Returns the record that it replaces."""
        entry_id = raw_id_at(record, 0)
        if self.count == 0 or before(self.last_id(), entry_id):
            self._append(entry_id, record)
            return None
        index = self.chunks.search(entry_id)
        chunk = self.chunks.at(index)
        data = chunk.data
        at = self._seek(data, entry_id)
        if raw_id_at(data, at) == entry_id:
            self.chunks.fill(chunk, _spliced(data, at, at + self._width, record))
            return data[at : at + self._width]
        self.count += 1
        data = _spliced(data, at, at, record)
        if len(data) > _CHUNK_BYTES:
            half = len(data) // self._width // 2 * self._width
            front = Chunk(raw_id_at(data, half - self._width))
            front.data = data[:half]
            self.chunks.insert(index, front)
            data = data[half:]
        self.chunks.fill(chunk, data)
        return None

    def remove(self, entry_id: StreamId) -> bytes | None:
        """Returns the record that it removes."""
        index = self.chunks.search(entry_id)
        if index == self.chunks.count():
            return None
        chunk = self.chunks.at(index)
        data = chunk.data
        at = self._seek(data, entry_id)
        if raw_id_at(data, at) != entry_id:
            return None
        self.count -= 1
        rest = _spliced(data, at, at + self._width, b"")
        if index > 0 and len(self.chunks.at(index - 1).data) + len(rest) <= _CHUNK_BYTES // 2:
            # Otherwise a few old records could each keep a chunk of their own.
            self.chunks.remove(index)
            chunk = self.chunks.at(index - 1)
            rest = chunk.data + rest
        if len(rest):
            self.chunks.fill(chunk, rest)
            chunk.last = raw_id_at(rest, len(rest) - self._width)
        else:
            self.chunks.remove(index)
        return data[at : at + self._width]

    def copy_from(self, other: "IdIndex") -> None:
        self.chunks.copy_from(other.chunks)
        self.count = other.count

    def _append(self, entry_id: StreamId, record: bytes) -> None:
        chunks = self.chunks
        if self.count == 0 or len(chunks.at(chunks.count() - 1).data) >= _CHUNK_BYTES:
            chunks.insert(chunks.count(), Chunk(entry_id))
        chunk = chunks.at(chunks.count() - 1)
        chunks.fill(chunk, chunk.data + record)
        chunk.last = entry_id
        self.count += 1

    def _seek(self, data: bytes, entry_id: StreamId) -> i64:
        low: i64 = 0
        high = i64(len(data)) // self._width
        while low < high:
            middle = (low + high) >> 1
            if before(raw_id_at(data, middle * self._width), entry_id):
                low = middle + 1
            else:
                high = middle
        return low * self._width

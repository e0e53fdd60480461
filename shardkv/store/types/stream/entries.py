"""A stream's entries, packed into chunks.

An entry is three varints and a body. The varints are its milliseconds after the chunk's base,
its sequence number, and twice the body's length, plus one if the body has its own field names.
The body is packed items: the values, or names and values alternating. A varint may be padded.
"""

from typing import Final, final

from librt.strings import BytesWriter
from mypy_extensions import i64, u8, u64

from shardkv.protocol.compare import equal_at
from shardkv.store.limits import Limits
from shardkv.store.types.packed import bounds, packed_size, splice, unpack, write_item
from shardkv.store.types.stream.chunks import Chunk, Chunks, Meter
from shardkv.store.types.stream.id import StreamId, before, max_id, successor, zero_id

# This bounds `stream-node-max-bytes`, since an edit copies the chunk.
_LARGEST_CHUNK: Final = 32768
_scratch: Final = BytesWriter()


@final
class Entries:
    def __init__(self, meter: Meter) -> None:
        self.chunks = Chunks(meter)
        self.length: i64 = 0

    def first_id(self) -> StreamId:
        """0-0 when there is no entry."""
        return _entry_at(self.chunks.readable(0), 0)[0] if self.length else zero_id()

    def top_id(self) -> StreamId:
        """0-0 when there is no entry."""
        return self.chunks.at(self.chunks.count() - 1).last if self.length else zero_id()

    def walk(self, backwards: bool = False) -> "EntryCursor":
        return EntryCursor(self, zero_id(), max_id(), backwards)

    def after(self, entry_id: StreamId) -> "EntryCursor":
        """A cursor over the entries after an id, which must not be the greatest possible."""
        return EntryCursor(self, successor(entry_id), max_id())

    def contains(self, entry_id: StreamId) -> bool:
        return self._locate(entry_id)[0] >= 0

    def append(self, entry_id: StreamId, items: list[bytes], start: i64, limits: Limits) -> None:
        """The names and values are `items[start:]`. The id must be above all others."""
        payload = payload_size(items, start)
        chunks = self.chunks
        if self.length == 0 or not _has_room(chunks.editable(chunks.count() - 1), payload, limits):
            chunks.insert(chunks.count(), Chunk(entry_id, _pack_names(items, start)))
        chunk = chunks.at(chunks.count() - 1)
        out = _scratch if payload < _LARGEST_CHUNK else BytesWriter()
        out.truncate(0)
        _write_entry(out, chunk, entry_id, items, start)
        chunks.fill(chunk, chunk.data + out.getvalue())
        chunk.last = entry_id
        chunk.count += 1
        chunk.added += 1
        self.length += 1

    def delete(self, entry_id: StreamId) -> bool:
        index, at = self._locate(entry_id)
        if index < 0:
            return False
        chunk = self.chunks.editable(index)
        self.length -= 1
        chunk.count -= 1
        if chunk.count == 0:
            self.chunks.remove(index)
            return True
        self.chunks.fill(chunk, splice(chunk.data, at, _entry_at(chunk, at)[2]))
        if entry_id == chunk.last:
            at = 0
            while at < len(chunk.data):
                chunk.last, _start, at, _named = _entry_at(chunk, at)
        return True

    def drop_chunks(self, most: i64, highest: StreamId) -> None:
        """Remove whole chunks from the front: at most `most` entries, and none above `highest`."""
        while self.length:
            chunk = self.chunks.at(0)
            if chunk.count > most or before(highest, chunk.last):
                return
            most -= chunk.count
            self.length -= chunk.count
            self.chunks.remove(0)

    def drop_entries(self, most: i64, highest: StreamId) -> None:
        """Like `drop_chunks`, but also removes single entries from the chunk where that stops."""
        keep = self.length - most
        self.drop_chunks(most, highest)
        if self.length == 0:
            return
        chunk = self.chunks.editable(0)
        at: i64 = 0
        while self.length > keep:
            entry_id, _start, end, _named = _entry_at(chunk, at)
            if before(highest, entry_id):
                break
            at = end
            chunk.count -= 1
            self.length -= 1
        self.chunks.fill(chunk, chunk.data[at:])

    def _locate(self, entry_id: StreamId) -> tuple[i64, i64]:
        """An entry's chunk and its offset there. The chunk is -1 if there is no such entry."""
        index = self.chunks.search(entry_id)
        if index == self.chunks.count():
            return -1, 0
        chunk = self.chunks.readable(index)
        at = _seek(chunk, entry_id)
        return (index if _entry_at(chunk, at)[0] == entry_id else i64(-1)), at


@final
class EntryCursor:
    """Iterates over the entries from `low` to `high`, or backwards.

    They must not change meanwhile.
    """

    def __init__(
        self, entries: Entries, low: StreamId, high: StreamId, backwards: bool = False
    ) -> None:
        self.id = zero_id()
        self._chunks = entries.chunks
        self._low = low
        self._high = high
        self._backwards = backwards
        # The index of the next chunk.
        self._index = self._chunks.search(high if backwards else low)
        if backwards:
            self._index = min(self._index, self._chunks.count() - 1)
        self._chunk = _NO_CHUNK
        self._names: list[bytes] | None = None
        # The entries of this chunk that a backward walk has yet to visit.
        self._offsets: list[int] = []
        self._start: i64 = 0
        self._end: i64 = 0
        self._named = False

    def next(self) -> bool:
        at = self._step_back() if self._backwards else self._step_forward()
        if at < 0:
            return False
        self.id, self._start, self._end, self._named = _entry_at(self._chunk, at)
        return not (before(self.id, self._low) or before(self._high, self.id))

    def items(self) -> list[bytes]:
        """The entry's field names and values, alternating."""
        data = self._chunk.data
        if self._named:
            return unpack(data[self._start : self._end])
        names = self._names
        if names is None:
            names = self._names = unpack(self._chunk.names)
        items: list[bytes] = []
        at = self._start
        for name in names:
            start, at = bounds(data, at)
            items.append(name)
            items.append(data[start:at])
        return items

    def _step_forward(self) -> i64:
        if self._end < len(self._chunk.data):
            return self._end
        return _seek(self._chunk, self._low) if self._enter_chunk() else i64(-1)

    def _step_back(self) -> i64:
        while not self._offsets:
            if not self._enter_chunk():
                return -1
            at: i64 = 0
            while at < len(self._chunk.data):
                entry_id, _start, end, _named = _entry_at(self._chunk, at)
                if before(self._high, entry_id):
                    break
                self._offsets.append(at)
                at = end
        return self._offsets.pop()

    def _enter_chunk(self) -> bool:
        if self._index < 0 or self._index >= self._chunks.count():
            return False
        self._chunk = self._chunks.readable(self._index)
        self._names = None
        self._index += -1 if self._backwards else 1
        return True


@final
class ChunkWriter:
    """Appends many entries, and writes each of their chunks once.

    For each entry call `begin`, write its body to `out`, and call `end`. Call `finish` last.
    """

    def __init__(self, entries: Entries, names: bytes) -> None:
        self.out = BytesWriter()
        self.last = entries.top_id()  # Each id must be above this one.
        self._entries = entries
        self._names = names
        self._base = self.last
        self._count: i64 = 0
        self._body: i64 = 0  # Where the body of the entry under way starts.
        self._width: i64 = 1  # The bytes that are left before a body, for its length.

    def begin(self, entry_id: StreamId) -> None:
        out = self.out
        if len(out) >= _LARGEST_CHUNK:
            self.finish()
        if self._count == 0:
            self._base = entry_id
        self.last = entry_id
        _write_varint(out, entry_id[0] - self._base[0])
        _write_varint(out, entry_id[1])
        for _byte in range(self._width):
            out.append(0)
        self._body = len(out)

    def end(self, named: bool) -> None:
        """`named` says that the body has its own field names."""
        out = self.out
        shape = (i64(len(out)) - self._body) * 2 + (i64(1) if named else i64(0))
        at = self._body - self._width
        if shape >> 7 * self._width:
            body = out.getvalue()[self._body :]
            out.truncate(at)
            _write_varint(out, u64(shape))
            self._width = len(out) - at
            out.write(body)
        else:
            while at < self._body - 1:
                out[at] = u8(shape & 127 | 128)
                shape >>= 7
                at += 1
            out[at] = u8(shape)
        self._count += 1

    def finish(self) -> None:
        if self._count == 0:
            return
        chunk = Chunk(self._base, self._names)
        chunk.last = self.last
        chunk.count = self._count
        chunk.added = self._count
        chunks = self._entries.chunks
        chunks.insert(chunks.count(), chunk)
        chunks.fill(chunk, self.out.getvalue())
        self._entries.length += self._count
        self.out.truncate(0)
        self._count = 0
        self._width = 1


_NO_CHUNK: Final = Chunk(zero_id())


def payload_size(items: list[bytes], start: i64) -> i64:
    size: i64 = 0
    for index in range(start, len(items)):
        size += len(items[index])
    return size


def _has_room(chunk: Chunk, payload: i64, limits: Limits) -> bool:
    most_bytes = limits.stream_node_bytes
    if most_bytes == 0 or most_bytes > _LARGEST_CHUNK:
        most_bytes = _LARGEST_CHUNK
    if len(chunk.data) + len(chunk.names) + payload >= most_bytes:
        return False
    return limits.stream_node_entries == 0 or chunk.added < limits.stream_node_entries


def _pack_names(items: list[bytes], start: i64) -> bytes:
    out = BytesWriter()
    for index in range(start, len(items), 2):
        write_item(out, items[index])
    return out.getvalue()


def _has_names(names: bytes, items: list[bytes], start: i64) -> bool:
    at: i64 = 0
    for index in range(start, len(items), 2):
        if at == len(names):
            return False
        name = items[index]
        name_start, at = bounds(names, at)
        if at - name_start != len(name) or not equal_at(names, name_start, name):
            return False
    return at == len(names)


def _write_entry(
    out: BytesWriter, chunk: Chunk, entry_id: StreamId, items: list[bytes], start: i64
) -> None:
    named = not _has_names(chunk.names, items, start)
    size: i64 = 0
    for index in range(start, len(items), 2):
        if named:
            size += packed_size(items[index])
        size += packed_size(items[index + 1])
    _write_varint(out, entry_id[0] - chunk.base[0])
    _write_varint(out, entry_id[1])
    _write_varint(out, u64(size * 2 + (1 if named else 0)))
    for index in range(start, len(items), 2):
        if named:
            write_item(out, items[index])
        write_item(out, items[index + 1])


def _entry_at(chunk: Chunk, at: i64) -> tuple[StreamId, i64, i64, bool]:
    """An entry's id, the start and end of its body, and whether the body has field names."""
    data = chunk.data
    ms, at = _read_varint(data, at)
    sequence, at = _read_varint(data, at)
    shape, at = _read_varint(data, at)
    return (chunk.base[0] + ms, sequence), at, at + i64(shape >> 1), shape & 1 != 0


def _seek(chunk: Chunk, low: StreamId) -> i64:
    """The offset of the first entry from `low` on, in a chunk that has one."""
    at: i64 = 0
    while True:
        entry_id, _start, end, _named = _entry_at(chunk, at)
        if not before(entry_id, low):
            return at
        at = end


def _write_varint(out: BytesWriter, number: u64) -> None:
    while number >= 128:
        out.append(u8(i64(number & 127) | 128))
        number >>= 7
    out.append(u8(i64(number)))


def _read_varint(data: bytes, at: i64) -> tuple[u64, i64]:
    number: u64 = 0
    shift: u64 = 0
    while True:
        byte: i64 = data[at]
        at += 1
        number |= u64(byte & 127) << shift
        if byte < 128:
            return number, at
        shift += 7

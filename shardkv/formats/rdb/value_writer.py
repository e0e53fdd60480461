"""Writing a value in RDB form.

Collections go element by element, never as listpacks: that can be done in slices, every
server reads it, and it avoids the item sizes that Redis 7 and 8 pack differently. Only a small set
of integers goes whole, as an intset.
"""

from collections.abc import Iterator
from typing import Final, cast

from librt.strings import BytesWriter, write_f64_le, write_i64_le
from mypy_extensions import i64

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import SLICE, write_length, write_long_string, write_string
from shardkv.formats.rdb.intset_codec import write_intset
from shardkv.formats.rdb.stream_codec import write_stream
from shardkv.formats.value_chunks import ValueChunks, has_field_deadlines, string_data
from shardkv.protocol.spans import write_span
from shardkv.store.types.hash import Hash
from shardkv.store.types.packed import bounds
from shardkv.store.types.set.intset import is_intset
from shardkv.store.types.stream.stream import Stream
from shardkv.store.types.unpack import as_collection
from shardkv.store.types.zset.scored_run import record_at
from shardkv.store.value import SET, STREAM, STRING, ZSET, Value

_SHORT: Final = 64  # A length below this is one byte in RDB.
_TYPE_OF_KIND: Final = bytes(
    [rdb.TYPE_STRING, rdb.TYPE_LIST, rdb.TYPE_SET, rdb.TYPE_ZSET, rdb.TYPE_HASH, rdb.TYPE_STREAM]
)


def type_of(kind: i64, content: bytes | Value) -> i64:
    if kind == STREAM and cast(Stream, content).has_redis_8_state():
        return rdb.TYPE_REDIS_8_STREAM
    if kind == SET and _is_short_intset(as_collection(kind, content).inline()):
        return rdb.TYPE_SET_INTSET
    return i64(rdb.TYPE_HASH_DEADLINES if has_field_deadlines(content) else _TYPE_OF_KIND[kind])


def write_value(
    out: BytesWriter, kind: i64, content: bytes | Value, compress: bool
) -> Iterator[None] | None:
    """Write what follows the type and the key: at once, or as the iterator is run.

    The caller may empty `out` at each pause.
    """
    if kind == STRING:
        if isinstance(content, bytes) and len(content) <= SLICE:
            write_string(out, content, compress)
            return None
        return write_long_string(out, string_data(content), compress)
    if isinstance(content, Stream):
        return write_stream(out, content, compress)
    value = as_collection(kind, content)
    packed = value.inline()
    if packed is None or len(packed) > SLICE:
        return _write_collection(out, value, compress)
    if kind == SET and _is_short_intset(packed):
        write_intset(out, packed)
        return None
    write_length(out, value.size())
    if kind == ZSET:
        _write_records(out, packed, compress)
    else:
        _write_packed(out, packed, compress)
    return None


def _is_short_intset(packed: bytes | None) -> bool:
    return packed is not None and len(packed) <= SLICE and is_intset(packed)


def _write_packed(out: BytesWriter, packed: bytes, compress: bool) -> None:
    """Write packed items.

    A short one is already in RDB form, and is copied. That goes for numbers too: as integers they
    would be a few bytes shorter, but slower to write and to read.
    """
    copied: i64 = 0
    at: i64 = 0
    while at < len(packed):
        start, end = bounds(packed, at)
        if end - start >= _SHORT:
            write_span(out, packed, copied, at)
            write_string(out, packed[start:end], compress)
            copied = end
        at = end
    write_span(out, packed, copied, at)


def _write_records(out: BytesWriter, run: bytes, compress: bool) -> None:
    at: i64 = 0
    while at < len(run):
        score, member, at = record_at(run, at)
        write_string(out, member, compress)
        write_f64_le(out, score)


def _write_collection(out: BytesWriter, value: Value, compress: bool) -> Iterator[None]:
    timed = has_field_deadlines(value)
    earliest = value.next_deadline()
    if timed:
        write_i64_le(out, earliest)
    write_length(out, value.size())
    chunks = ValueChunks(value)
    while chunks.advance():
        since_pause: i64 = 0
        for at in range(i64(len(chunks.items))):
            item = chunks.items[at]
            if timed and at & 1 == 0:
                deadline = cast(Hash, value).field_deadline(item)
                write_length(out, deadline - earliest + 1 if deadline else i64(0))
            if len(item) <= SLICE:
                write_string(out, item, compress)
            else:
                yield from write_long_string(out, item, compress)
            if value.kind == ZSET:
                write_f64_le(out, chunks.scores[at])
            since_pause += len(item)
            if since_pause > SLICE:
                since_pause = 0
                yield
        yield

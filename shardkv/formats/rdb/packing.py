"""Reads the elements of a collection straight into its packed form, with no object for each."""

from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64

from shardkv.formats.rdb.encoding import read_string, short_string_end
from shardkv.formats.source import Source
from shardkv.protocol.spans import write_span
from shardkv.store.types.packed import write_item
from shardkv.store.types.zset.scored_run import SCORE_SIZE, write_record

_LONGEST_PACKED: Final = 1024  # Copying a longer string would cost more than its object does.
_scratch: Final = BytesWriter()


def read_packed(source: Source, count: i64) -> tuple[bytes, list[bytes] | None]:
    """Read `count` strings. From the first long one on, if any, they come in the list."""
    out = _scratch
    out.truncate(0)
    while True:
        buffer = source.buffer
        start = source.at
        at = start
        while count:
            end = short_string_end(buffer, at)
            if end == 0:
                break
            at = end
            count -= 1
        source.at = at
        if count == 0 and len(out) == 0:
            return buffer[start:at], None
        write_span(out, buffer, start, at)
        if count == 0:
            return out.getvalue(), None
        item = read_string(source)
        count -= 1
        if len(item) > _LONGEST_PACKED:
            return out.getvalue(), [item] + [read_string(source) for _item in range(count)]
        write_item(out, item)


def read_records(source: Source, count: i64) -> bytes:
    """Read `count` members, each before its binary score, as the records of a sorted set."""
    out = BytesWriter()
    for _member in range(count):
        buffer = source.buffer
        end = short_string_end(buffer, source.at)
        if end and end + SCORE_SIZE <= len(buffer):
            write_i64_le(out, read_i64_le(buffer, end))
            write_span(out, buffer, source.at, end)
            source.at = end + SCORE_SIZE
        else:
            member = read_string(source)
            write_record(out, source.double(), member)
    return out.getvalue()

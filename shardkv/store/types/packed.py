"""The packed form of small collections: items end to end in bytes, each after its length."""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_i32_le,
    write_i16_le,
    write_i32_le,
)
from mypy_extensions import i64, u8

from shardkv.protocol.compare import equal_at
from shardkv.protocol.reply import BULK, write_header
from shardkv.protocol.spans import write_span

LONGEST_ITEM: Final = (1 << 31) - 1
_LONG: Final = 255  # This length byte means that a four-byte length follows.
_KEPT_CAPACITY: Final = 65536
_CRLF: Final = 0x0A0D
_scratch: Final = BytesWriter()


def write_item(out: BytesWriter, item: bytes) -> None:
    if len(item) < _LONG:
        out.append(u8(len(item)))
    else:
        out.append(_LONG)
        write_i32_le(out, len(item))
    out.write(item)


def write_span_as_item(out: BytesWriter, data: bytes, start: i64, end: i64) -> None:
    """Append `data[start:end]` as a packed item."""
    if end - start < _LONG:
        out.append(u8(end - start))
        write_span(out, data, start, end)
    else:
        write_item(out, data[start:end])


def write_span_as_bulk(out: BytesWriter, data: bytes, start: i64, end: i64) -> None:
    """Append `data[start:end]` as a RESP bulk string."""
    write_header(out, BULK, end - start)
    write_span(out, data, start, end)
    write_i16_le(out, _CRLF)


def write_as_bulks(out: BytesWriter, packed: bytes, at: i64, count: i64, gap: i64 = 0) -> None:
    """Append `count` items as RESP bulk strings, skipping `gap` items between each two."""
    for number in range(count):
        start, at = bounds(packed, skip(packed, at, gap) if number else at)
        write_span_as_bulk(out, packed, start, at)


def packed_size(item: bytes) -> i64:
    size: i64 = len(item)
    return size + 1 if size < _LONG else size + 5


def bounds(packed: bytes, at: i64) -> tuple[i64, i64]:
    """Where the bytes of the item at `at` start and end. The next item is at that end."""
    length: i64 = packed[at]
    if length < _LONG:
        return at + 1, at + 1 + length
    return at + 5, at + 5 + i64(read_i32_le(packed, at + 1))


def item_at(packed: bytes, at: i64) -> bytes:
    start, end = bounds(packed, at)
    return packed[start:end]


def skip(packed: bytes, at: i64, items: i64 = 1) -> i64:
    while items:
        # The loops in this file inline the usual case of `bounds`, since a call costs more.
        length: i64 = packed[at]
        at = at + 1 + length if length < _LONG else bounds(packed, at)[1]
        items -= 1
    return at


def find_item(packed: bytes, item: bytes, stride: i64 = 1) -> i64:
    """The offset of `item` among every `stride`th item, or -1."""
    size: i64 = len(item)
    span = size + 1 if size < _LONG else size + 5
    last = i64(item[size - 1]) if size else i64(0)  # An empty item's last byte is its length, 0.
    total: i64 = len(packed)
    at: i64 = 0
    ordinal: i64 = 0
    while at < total:
        length: i64 = packed[at]
        end = at + 1 + length if length < _LONG else bounds(packed, at)[1]
        if (
            end - at == span
            and i64(packed[end - 1]) == last
            and equal_at(packed, end - size, item)
            and (stride == 1 or ordinal % stride == 0)
        ):
            return at
        at = end
        ordinal += 1
    return -1


def count_items(packed: bytes) -> i64:
    total: i64 = len(packed)
    at: i64 = 0
    count: i64 = 0
    while at < total:
        length: i64 = packed[at]
        at = at + 1 + length if length < _LONG else bounds(packed, at)[1]
        count += 1
    return count


def unpack(packed: bytes) -> list[bytes]:
    items: list[bytes] = []
    at: i64 = 0
    while at < len(packed):
        start, at = bounds(packed, at)
        items.append(packed[start:at])
    return items


def pack(items: list[bytes]) -> bytes:
    out = BytesWriter()
    for item in items:
        write_item(out, item)
    return out.getvalue()


def splice(
    packed: bytes, start: i64, end: i64, first: bytes | None = None, second: bytes | None = None
) -> bytes:
    """Replace the items between two offsets with none, one or two others."""
    size: i64 = len(packed)
    if first is not None:
        size += len(first)
    if second is not None:
        size += len(second)
    out = _scratch if size < _KEPT_CAPACITY else BytesWriter()
    out.truncate(0)
    if start:
        out.write(packed)
        out.truncate(start)
    if first is not None:
        write_item(out, first)
    if second is not None:
        write_item(out, second)
    if end == 0:
        out.write(packed)
    elif end < len(packed):
        write_span(out, packed, end, len(packed))
    return out.getvalue()


def without_items(packed: bytes, ordinals: list[int]) -> bytes:
    """A copy without the items that have these indexes, which must be ascending."""
    out = BytesWriter()
    at: i64 = 0
    passed: i64 = 0
    for ordinal in ordinals:
        cut = skip(packed, at, ordinal - passed)
        out.write(packed[at:cut])
        at = skip(packed, cut)
        passed = ordinal + 1
    out.write(packed[at:])
    return out.getvalue()

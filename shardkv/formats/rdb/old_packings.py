"""Ziplists and zipmaps: packed forms that we read and never write."""

from typing import Final

from librt.strings import read_u16_le, read_u32_be, read_u32_le
from mypy_extensions import i64

from shardkv.formats.rdb.encoding import read_string
from shardkv.formats.rdb.listpack import signed_at
from shardkv.formats.source import Source
from shardkv.protocol.numbers import format_int

_END: Final = 0xFF
_LONG: Final = 0xFE  # This size byte means that a four-byte size follows.
_UNCOUNTED: Final = 0xFFFF
_ZIPLIST_HEADER: Final = 10
_ZIPLIST_INTEGER_SIZES: Final = {0xFE: 1, 0xC0: 2, 0xF0: 3, 0xD0: 4, 0xE0: 8}
_ZIPLIST_ZERO: Final = 0xF1  # Each number from 0 to 12 has an encoding byte of its own.


def read_ziplist(source: Source) -> list[bytes]:
    data = read_string(source)
    try:
        items = _parse_ziplist(data)
    except IndexError:
        items = None
    if items is None:
        raise source.corrupt("malformed ziplist")
    return items


def read_zipmap(source: Source) -> list[bytes]:
    data = read_string(source)
    items: list[bytes] = []
    at: i64 = 1
    try:
        while data[at] != _END:
            size: i64 = data[at]
            at += 1
            if size == _LONG:
                size = i64(read_u32_le(data, at))
                at += 4
            spare: i64 = 0
            if len(items) & 1:
                spare = data[at]
                at += 1
            items.append(data[at : at + size])
            at += size + spare
    except IndexError:
        raise source.corrupt("malformed zipmap") from None
    return items


def _parse_ziplist(data: bytes) -> list[bytes] | None:
    items: list[bytes] = []
    at: i64 = _ZIPLIST_HEADER
    while data[at] != _END:
        at += 5 if data[at] == _LONG else 1  # the size of the item before
        first: i64 = data[at]
        at += 1
        size: i64 = 0
        if first < 0xC0:
            if first < 0x40:
                size = first
            elif first < 0x80:
                size = (first & 0x3F) << 8 | data[at]
                at += 1
            else:
                size = i64(read_u32_be(data, at))
                at += 4
            items.append(data[at : at + size])
        elif first in _ZIPLIST_INTEGER_SIZES:
            size = _ZIPLIST_INTEGER_SIZES[first]
            items.append(format_int(signed_at(data, at, size)))
        elif _ZIPLIST_ZERO <= first < _LONG:
            items.append(format_int(first - _ZIPLIST_ZERO))
        else:
            return None
        at += size
    count = i64(read_u16_le(data, 8))
    whole = at + 1 == len(data) and i64(read_u32_le(data, 0)) == len(data)
    return items if whole and (count == len(items) or count == _UNCOUNTED) else None

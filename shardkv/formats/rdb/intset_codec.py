"""Redis's intset: the width and the count of its numbers, and then the numbers as we keep them."""

from typing import Final

from librt.strings import BytesWriter, read_u32_le, write_u32_le
from mypy_extensions import i64, u32

from shardkv.formats.rdb.encoding import read_string, write_length
from shardkv.formats.source import Source
from shardkv.store.types.set.intset import count_numbers, intset_of, width_and_numbers

_HEADER_SIZE: Final = 8


def read_intset(source: Source) -> bytes:
    """The order of its numbers is not checked."""
    data = read_string(source)
    size: i64 = len(data)
    if size >= _HEADER_SIZE:
        width = i64(read_u32_le(data, 0))
        if width in (2, 4, 8) and size == _HEADER_SIZE + width * i64(read_u32_le(data, 4)):
            return intset_of(width, data[_HEADER_SIZE:])
    raise source.corrupt("malformed intset")


def write_intset(out: BytesWriter, intset: bytes) -> None:
    width, numbers = width_and_numbers(intset)
    write_length(out, _HEADER_SIZE + len(numbers))
    write_u32_le(out, u32(width))
    write_u32_le(out, u32(count_numbers(intset)))
    out.write(numbers)

"""A small set of integers in one bytes object: a mark, their width, and the numbers in order."""

from typing import Final

from librt.strings import (
    BytesWriter,
    read_i16_le,
    read_i32_le,
    read_i64_le,
    write_i16_le,
    write_i32_le,
    write_i64_le,
)
from mypy_extensions import i16, i32, i64, u8

from shardkv.protocol.numbers import format_int

# The mark tells an intset from packed members, where it would mean the empty member twice.
_MARK: Final = b"\0\0"
_WIDTH_AT: Final = 2
_HEADER: Final = 3
EMPTY_INTSET: Final = b"\0\0\2"


def is_intset(packed: bytes) -> bool:
    return len(packed) >= _HEADER and packed[0] == 0 and packed[1] == 0


def count_numbers(intset: bytes) -> i64:
    width: i64 = intset[_WIDTH_AT]
    # This divides by the width, which is 2, 4 or 8.
    return (i64(len(intset)) - _HEADER) >> (width >> 2) + 1


def number_at(intset: bytes, rank: i64) -> i64:
    width: i64 = intset[_WIDTH_AT]
    at = _HEADER + rank * width
    if width == 2:
        return i64(read_i16_le(intset, at))
    if width == 4:
        return i64(read_i32_le(intset, at))
    return read_i64_le(intset, at)


def is_ascending(intset: bytes) -> bool:
    count = count_numbers(intset)
    rank: i64 = 1
    while rank < count and number_at(intset, rank - 1) < number_at(intset, rank):
        rank += 1
    return rank >= count


def intset_of(width: i64, numbers: bytes) -> bytes:
    """`numbers` are little-endian, of `width` bytes each."""
    out = _begin(width)
    out.write(numbers)
    return out.getvalue()


def width_and_numbers(intset: bytes) -> tuple[i64, bytes]:
    return i64(intset[_WIDTH_AT]), intset[_HEADER:]


def locate_number(intset: bytes, number: i64) -> tuple[i64, bool]:
    """The rank that a number has or would have, and whether it is there."""
    low: i64 = 0
    high = count_numbers(intset)
    while low < high:
        middle = (low + high) >> 1
        found = number_at(intset, middle)
        if found == number:
            return middle, True
        if found < number:
            low = middle + 1
        else:
            high = middle
    return low, False


def unpack_numbers(intset: bytes) -> list[int]:
    return [number_at(intset, rank) for rank in range(count_numbers(intset))]


def spell_numbers(intset: bytes, start: i64, stop: i64) -> list[bytes]:
    return [format_int(number_at(intset, rank)) for rank in range(start, stop)]


def pack_numbers(ascending: list[int]) -> bytes:
    if not ascending:
        return EMPTY_INTSET
    width = max(_width_of(ascending[0]), _width_of(ascending[-1]))
    out = _begin(width)
    for number in ascending:
        _write_number(out, number, width)
    return out.getvalue()


def merge_numbers(one: bytes, other: bytes) -> bytes:
    width = max(i64(one[_WIDTH_AT]), i64(other[_WIDTH_AT]))
    out = _begin(width)
    other_count = count_numbers(other)
    other_rank: i64 = 0
    for rank in range(count_numbers(one)):
        number = number_at(one, rank)
        while other_rank < other_count and number_at(other, other_rank) <= number:
            if number_at(other, other_rank) < number:
                _write_number(out, number_at(other, other_rank), width)
            other_rank += 1
        _write_number(out, number, width)
    for rank in range(other_rank, other_count):
        _write_number(out, number_at(other, rank), width)
    return out.getvalue()


def insert_number(intset: bytes, rank: i64, number: i64) -> bytes:
    width: i64 = intset[_WIDTH_AT]
    if _width_of(number) > width:
        return merge_numbers(intset, pack_numbers([number]))
    at = _HEADER + rank * width
    out = BytesWriter()
    out.write(intset)
    out.truncate(at)
    _write_number(out, number, width)
    out.write(intset[at:])
    return out.getvalue()


def remove_rank(intset: bytes, rank: i64) -> bytes:
    width: i64 = intset[_WIDTH_AT]
    at = _HEADER + rank * width
    return intset[:at] + intset[at + width :]


def _begin(width: i64) -> BytesWriter:
    out = BytesWriter()
    out.write(_MARK)
    out.append(u8(width))
    return out


def _width_of(number: i64) -> i64:
    if -32768 <= number <= 32767:
        return 2
    return 4 if -2147483648 <= number <= 2147483647 else 8


def _write_number(out: BytesWriter, number: i64, width: i64) -> None:
    if width == 2:
        write_i16_le(out, i16(number))
    elif width == 4:
        write_i32_le(out, i32(number))
    else:
        write_i64_le(out, number)

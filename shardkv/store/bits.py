"""A string as an array of bits. Bit 0 is the highest of the first byte."""

from collections.abc import Callable

from bitarray import bitarray
from mypy_extensions import i64

from shardkv.store.text import String, Text, byte_of, length_of, slice_of

Operation = Callable[[bitarray, bitarray], bitarray]  # changes the first, and returns it


def _view(string: String) -> bitarray:
    """No copy is made, and a text cannot grow while its view lives."""
    return bitarray(None, "big", string if isinstance(string, bytes) else string.data)


def bit_at(string: String, offset: i64) -> i64:
    return byte_of(string, offset >> 3) >> (7 - (offset & 7)) & 1


def set_bit(text: Text, offset: i64, bit: i64) -> None:
    at = offset >> 3
    place = 7 - (offset & 7)
    text.grow(at + 1)
    text.data[at] = byte_of(text, at) & ~(1 << place) | bit << place


def read_field(string: String, offset: i64, width: i64) -> int:
    """An unsigned number. Bits past the end are zeros."""
    start = offset >> 3
    piece = slice_of(string, start, (offset + width + 7) >> 3)
    spare: int = (start + len(piece)) * 8 - offset - width
    number = int.from_bytes(piece, "big")
    return (number >> spare if spare >= 0 else number << -spare) & ((1 << int(width)) - 1)


def write_field(text: Text, offset: i64, width: i64, number: int) -> None:
    """Store the low bits of a number."""
    start = offset >> 3
    end = (offset + width + 7) >> 3
    spare: int = end * 8 - offset - width
    mask = ((1 << int(width)) - 1) << spare
    merged = read_field(text, start * 8, (end - start) * 8) & ~mask | number << spare & mask
    text.write(start, merged.to_bytes(end - start, "big"))


def count_bits(string: String, start: i64, end: i64) -> int:
    """The ones from bit `start` up to bit `end`."""
    return _view(string).count(1, start, end)


def find_bit(string: String, bit: i64, start: i64, end: i64) -> i64:
    """The first offset from `start` up to `end` that holds `bit`, or -1."""
    return _view(string).find(bit, start, end)


def invert(string: String) -> bytes:
    return (~_view(string)).tobytes()


def combine(strings: list[String], operation: Operation) -> bytes:
    """The shorter ones are padded with zeros."""
    size: i64 = max([length_of(string) for string in strings])
    result = _padded_view(strings[0], size).copy()
    for other in strings[1:]:
        result = operation(result, _padded_view(other, size))
    return result.tobytes()


def _padded_view(string: String, size: i64) -> bitarray:
    length = length_of(string)
    return _view(string if length == size else slice_of(string, 0, length) + bytes(size - length))

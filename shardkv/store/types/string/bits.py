"""A string as an array of bits. Bit 0 is the highest of the first byte."""

import operator
from collections.abc import Callable
from typing import Final

from bitarray import bitarray
from mypy_extensions import i64
from stringzilla import bytesum, find_first_not_of, translate

from shardkv.store.types.string.edited import String, Text, buffer_of, byte_of, length_of

Operation = Callable[[bitarray, bitarray], bitarray]  # It changes its first argument in place.

_ONES: Final = bytes([byte.bit_count() for byte in range(256)])
_INVERSES: Final = bytes(range(255, -1, -1))
_BLOCK: Final = 16384  # Blocks of this size stay in the CPU's L1 cache while they are processed.
# These are bound once, to save a lookup in the module at each call.
_bitarray: Final[Callable[..., bitarray]] = bitarray
_bytesum: Final[Callable[..., int]] = bytesum
_translate: Final[Callable[..., object]] = translate


def bit_at(string: String, offset: i64) -> i64:
    return byte_of(string, offset >> 3) >> (7 - (offset & 7)) & 1


def set_bit(text: Text, offset: i64, bit: i64) -> None:
    at = offset >> 3
    place = 7 - (offset & 7)
    text.grow(at + 1)
    text.data[at] = byte_of(text, at) & ~(1 << place) | bit << place


def read_field(string: String, offset: i64, width: i64) -> int:
    """An unsigned number. Bits past the end are zeros."""
    number = 0
    end = offset + width
    while offset < end:
        size = min(8 - (offset & 7), end - offset)
        spare = 8 - (offset & 7) - size
        part = byte_of(string, offset >> 3) >> spare & ((1 << size) - 1)
        number = number * int(1 << size) + int(part)
        offset += size
    return number


def write_field(text: Text, offset: i64, width: i64, number: i64) -> None:
    """Store the low bits of a number."""
    end = offset + width
    text.grow((end + 7) >> 3)
    while offset < end:
        spare = -end & 7
        size = min(8 - spare, end - offset)
        mask = (1 << size) - 1
        at = (end - 1) >> 3
        text.data[at] = byte_of(text, at) & ~(mask << spare) | (number & mask) << spare
        number >>= size
        end -= size


def count_bits(string: String, start: i64, end: i64) -> i64:
    """Count the set bits from bit `start` up to bit `end`."""
    data = buffer_of(string)
    stop = end >> 3
    total = _ones_before(string, end) - _ones_before(string, start)
    for at in range(start >> 3, stop, _BLOCK):
        ones: i64 = _bytesum(_translate(data, _ONES, False, at, min(at + _BLOCK, stop)))
        total += ones
    return total


def _ones_before(string: String, offset: i64) -> i64:
    """Count the set bits that come before a bit in its own byte."""
    return _ONES[byte_of(string, offset >> 3) >> (8 - (offset & 7))]


def find_bit(string: String, bit: i64, start: i64, end: i64) -> i64:
    """The first offset from `start` up to `end` that holds `bit`, or -1."""
    while start < end:
        if bit_at(string, start) == bit:
            return start
        start += 1
        if start & 7 == 0 and start + 8 <= end:
            others = b"\x00" if bit else b"\xff"
            at: i64 = find_first_not_of(buffer_of(string), others, start >> 3, end >> 3)
            start = end & ~7 if at < 0 else at << 3
    return -1


def invert(string: String) -> Text:
    data = bytearray(buffer_of(string))
    _translate(data, _INVERSES, True)
    return Text(data)


def combine(strings: list[String], operation: Operation) -> Text:
    """Apply a bitwise operation to strings. The shorter ones are padded with zeros."""
    return _fold(strings, operation, _longest(strings))


def first_against_rest(strings: list[String], in_first: bool, in_rest: bool) -> Text:
    """The bits that are set, or not, in the first string, and set, or not, in any of the others."""
    size = _longest(strings)
    result = _fold(strings[1:], operator.ior, size)
    bits = _view(result.data)
    first = _view(_padded(strings[0], size))
    if not in_rest:
        bits.invert()
    bits &= first if in_first else ~first
    return result


def in_exactly_one(strings: list[String]) -> Text:
    size = _longest(strings)
    data = bytearray(_padded(strings[0], size))
    seen = _view(data)
    repeated = _view(bytearray(size))
    for at in range(i64(1), i64(len(strings))):
        bits = _view(_padded(strings[at], size))
        repeated |= seen & bits
        seen |= bits
    seen ^= repeated
    return Text(data)


def _longest(strings: list[String]) -> i64:
    size: i64 = 0
    for string in strings:
        size = max(size, length_of(string))
    return size


def _fold(strings: list[String], operation: Operation, size: i64) -> Text:
    data = bytearray(_padded(strings[0], size))
    result = _view(data)
    for at in range(i64(1), i64(len(strings))):
        operation(result, _view(_padded(strings[at], size)))
    return Text(data)


def _padded(string: String, size: i64) -> bytes | bytearray:
    data = buffer_of(string)
    return data if length_of(string) == size else data.ljust(size, b"\x00")


def _view(data: bytes | bytearray) -> bitarray:
    """View the data as bits, without copying. A bytearray cannot grow while a view of it exists."""
    return _bitarray(None, "big", data)

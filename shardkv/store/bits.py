"""A string as an array of bits. Bit 0 is the highest of the first byte."""

from collections.abc import Callable
from typing import Final

from mypy_extensions import i64

from shardkv.store.text import String, Text, byte_of, length_of, slice_of

# Bulk work is done on big integers, in pieces that stay in the processor's cache.
_PIECE: Final = 8192
_ZEROS: Final = bytes(_PIECE)
_ONES: Final = b"\xff" * _PIECE
_INVERSE: Final = bytes(range(255, -1, -1))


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
    stop = end >> 3
    total = 0
    for at in range(start >> 3, stop, _PIECE):
        total += int.from_bytes(slice_of(string, at, min(at + _PIECE, stop)), "little").bit_count()
    return total - _ones_before(string, start) + _ones_before(string, end)


def _ones_before(string: String, offset: i64) -> int:
    """Those in the same byte."""
    return int(byte_of(string, offset >> 3) >> (8 - (offset & 7))).bit_count()


def find_bit(string: String, bit: i64, start: i64, end: i64) -> i64:
    """The first offset from `start` up to `end` that holds `bit`, or -1."""
    while start < end:
        if start & 7 == 0:
            start = _skip_bytes(string, _ZEROS if bit else _ONES, start >> 3, end >> 3) << 3
        if start < end and bit_at(string, start) == bit:
            return start
        start += 1
    return -1


def _skip_bytes(string: String, filler: bytes, at: i64, stop: i64) -> i64:
    while at < stop and byte_of(string, at) == filler[0]:
        piece = slice_of(string, at, min(at + _PIECE, stop))
        at += len(piece)
        if not filler.startswith(piece):
            return at - len(piece.lstrip(filler[:1]))
    return at


def invert(string: String) -> bytes:
    return slice_of(string, 0, length_of(string)).translate(_INVERSE)


def combine(strings: list[String], operation: Callable[[int, int], int]) -> bytes:
    """The shorter ones are padded with zeros."""
    size: i64 = max([length_of(string) for string in strings])
    others = strings[1:]
    pieces: list[bytes] = []
    for at in range(i64(0), size, _PIECE):
        end = min(at + _PIECE, size)
        number = int.from_bytes(slice_of(strings[0], at, end), "little")
        for other in others:
            number = operation(number, int.from_bytes(slice_of(other, at, end), "little"))
        pieces.append(number.to_bytes(end - at, "little"))
    return b"".join(pieces)

"""The lengths and strings of which RDB files and DUMP payloads are made."""

from collections.abc import Iterator
from typing import Final

import lzf
from librt.strings import (
    BytesWriter,
    read_i16_le,
    read_i32_le,
    read_u32_be,
    write_i16_le,
    write_i32_le,
    write_u32_be,
)
from mypy_extensions import i16, i32, i64, u8, u32

from shardkv.formats.source import Source
from shardkv.protocol.numbers import INT64_MAX, as_int, format_int

# A long string is processed this many bytes at a time, so other work can run.
SLICE: Final = 32 * 1024

_LENGTH_14: Final = 0x40
_LENGTH_32: Final = 0x80
_LENGTH_64: Final = 0x81
_INT_8: Final = 0xC0
_INT_16: Final = 0xC1
_INT_32: Final = 0xC2
_LZF: Final = 0xC3
_LONGEST_INT_32: Final = 11
_WORTH_COMPRESSING: Final = 96  # Shorter strings seldom shrink, and trying takes time.
_LEAST_SAVING: Final = 4
_LZF_BEST_RATIO: Final = 88  # Three compressed bytes stand for at most 264.
_LZF_LONGEST: Final = (1 << 31) - 1


def read_unsigned(source: Source) -> int:
    """Read a number of up to 64 bits that is in the encoding of a length."""
    first = source.byte()
    if first == _LENGTH_64:
        return int.from_bytes(source.take(8), "big")
    return _length_after(source, first)


def read_length(source: Source) -> i64:
    return _length_after(source, source.byte())


def read_count(source: Source) -> i64:
    """Read how many things follow. Each takes at least a byte, which bounds a valid count."""
    count = read_length(source)
    if count > source.remaining():
        raise source.truncated()
    return count


def read_string(source: Source) -> bytes:
    end = short_string_end(source.buffer, source.at)
    if end:
        start = source.at + 1
        source.at = end
        return source.buffer[start:end]
    first = source.byte()
    if first < _INT_8:
        return source.take(_length_after(source, first))
    if first == _INT_8:
        return format_int((source.byte() ^ 0x80) - 0x80)
    if first == _INT_16:
        return format_int(int(read_i16_le(source.take(2), 0)))
    if first == _INT_32:
        return format_int(int(read_i32_le(source.take(4), 0)))
    if first == _LZF:
        return _read_compressed(source)
    raise source.corrupt("unknown string encoding")


def short_string_end(buffer: bytes, at: i64) -> i64:
    """The end of the string at `at`, or 0 unless it is short, plain and wholly in the buffer.

    Such a string is a length byte and the data, and so is a packed item as it stands.
    """
    size: i64 = len(buffer)
    if at >= size:
        return 0
    length: i64 = buffer[at]
    return at + 1 + length if length < _LENGTH_14 and at + length < size else i64(0)


def _length_after(source: Source, first: i64) -> i64:
    if first < _LENGTH_14:
        return first
    if first < _LENGTH_32:
        return (first & 0x3F) << 8 | source.byte()
    if first == _LENGTH_32:
        return i64(read_u32_be(source.take(4), 0))
    if first == _LENGTH_64:
        length = int.from_bytes(source.take(8), "big")
        if length <= INT64_MAX:
            return length
    raise source.corrupt("invalid length")


def _read_compressed(source: Source) -> bytes:
    stored = read_length(source)
    length = read_length(source)
    compressed = source.take(stored)
    if length > min(stored * _LZF_BEST_RATIO, i64(_LZF_LONGEST)):
        raise source.corrupt("a compressed string claims an impossible length")
    try:
        data: bytes | None = lzf.decompress(compressed, length)
    except ValueError:
        data = None
    if data is None or len(data) != length:
        raise source.corrupt("a compressed string does not expand to its length")
    return data


def write_unsigned(out: BytesWriter, number: int) -> None:
    if number <= INT64_MAX:
        write_length(out, number)
    else:
        out.append(_LENGTH_64)
        out.write(number.to_bytes(8, "big"))


def write_length(out: BytesWriter, length: i64) -> None:
    if length < _LENGTH_14:
        out.append(u8(length))
    elif length < 1 << 14:
        out.append(u8(_LENGTH_14 | length >> 8))
        out.append(u8(length & 0xFF))
    elif length < 1 << 32:
        out.append(_LENGTH_32)
        write_u32_be(out, u32(length))
    else:
        out.append(_LENGTH_64)
        out.write(int(length).to_bytes(8, "big"))


def write_string(out: BytesWriter, data: bytes, compress: bool = False) -> None:
    size: i64 = len(data)
    if size <= _LONGEST_INT_32:
        if _write_integer(out, data):
            return
    elif compress and size >= _WORTH_COMPRESSING:
        compressed: bytes | None = lzf.compress(data, size - _LEAST_SAVING)
        if compressed is not None:
            _write_compressed_header(out, len(compressed), size)
            out.write(compressed)
            return
    write_length(out, size)
    out.write(data)


def write_long_string(out: BytesWriter, data: bytes | bytearray, compress: bool) -> Iterator[None]:
    """Write a string a slice at a time. The caller may empty `out` at each pause."""
    size = len(data)
    pieces: list[bytes] = []
    stored = 0
    # Concatenated LZF streams are a valid LZF stream. Give up once they stop saving space.
    for start in range(0, size if compress and size <= _LZF_LONGEST else 0, SLICE):
        pieces.append(lzf.compress(bytes(data[start : start + SLICE]), 2 * SLICE))
        stored += len(pieces[-1])
        if stored + _LEAST_SAVING > min(start + SLICE, size):
            pieces = []
            break
        yield
    if pieces:
        _write_compressed_header(out, stored, size)
        for piece in pieces:
            out.write(piece)
            yield
    else:
        write_length(out, size)
        for start in range(0, size, SLICE):
            out.write(data[start : start + SLICE])
            yield


def _write_compressed_header(out: BytesWriter, stored: i64, size: i64) -> None:
    out.append(_LZF)
    write_length(out, stored)
    write_length(out, size)


def _write_integer(out: BytesWriter, data: bytes) -> bool:
    parsed = as_int(data)
    if parsed is None:
        return False
    number: i64 = parsed
    if -0x80 <= number < 0x80:
        out.append(_INT_8)
        out.append(u8(number & 0xFF))
    elif -0x8000 <= number < 0x8000:
        out.append(_INT_16)
        write_i16_le(out, i16(number))
    elif -0x80000000 <= number < 0x80000000:
        out.append(_INT_32)
        write_i32_le(out, i32(number))
    else:
        return False
    return True

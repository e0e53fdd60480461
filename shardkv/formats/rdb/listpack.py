"""Redis's listpack: a header, items that each end in their own size, and an end mark."""

import math
from typing import Final, final

from librt.strings import (
    BytesWriter,
    read_u16_le,
    read_u32_le,
    write_f64_le,
    write_u16_le,
    write_u32_le,
)
from mypy_extensions import i64, mypyc_attr, u8, u16, u32

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.encoding import read_string
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_float, as_int, write_int
from shardkv.store.types.packed import LONGEST_ITEM, write_span_as_item

_HEADER_SIZE: Final = 6
_UNCOUNTED: Final = 0xFFFF
_STRING_6: Final = 0x80
_INT_13: Final = 0xC0
_STRING_12: Final = 0xE0
_STRING_32: Final = 0xF0
_INT_16: Final = 0xF1
_INT_64: Final = 0xF4
_END: Final = 0xFF


def read_listpack(source: Source) -> bytes:
    """Read the RDB string that holds a listpack, as packed items. Integers become decimal text."""
    reader = ListpackReader(source, read_string(source), "malformed listpack")
    out = BytesWriter()
    while reader.has_more():
        reader.copy(out)
    return out.getvalue()


def read_scored_listpack(source: Source) -> bytes:
    """Read a listpack of members and scores, as the records of a sorted set."""
    reader = ListpackReader(source, read_string(source), "malformed listpack")
    out = BytesWriter()
    while reader.has_more():
        reader.copy_scored(out)
    return out.getvalue()


def score_in(text: bytes) -> float:
    """NaN if it is not a number."""
    score = as_float(text)
    return math.nan if score is None else score


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ListpackReader:
    """Reads items in turn. The whole listpack has been validated only once `has_more` is False."""

    def __init__(self, source: Source, data: bytes, complaint: str) -> None:
        self.taken: i64 = 0
        self._source = source
        self._data = data
        self._complaint = complaint
        self._at: i64 = _HEADER_SIZE
        last: i64 = len(data) - 1
        self._last = last
        if last < _HEADER_SIZE or i64(read_u32_le(data, 0)) != last + 1 or data[last] != _END:
            raise self.malformed()

    def malformed(self) -> FormatError:
        return self._source.corrupt(self._complaint)

    def has_more(self) -> bool:
        if self._at < self._last:
            return True
        count = i64(read_u16_le(self._data, 4))
        if count != self.taken and count != _UNCOUNTED:
            raise self.malformed()
        return False

    def skip(self) -> None:
        self._advance()

    def copy(self, out: BytesWriter) -> None:
        """Append the next item as a packed item."""
        first, start, end = self._advance()
        _write_item(out, self._data, first, start, end)

    def copy_scored(self, out: BytesWriter) -> None:
        """Append the next two items, a member and its score, as a record of a sorted set."""
        data = self._data
        first, start, end = self._advance()
        score_first, score_start, score_end = self._advance()
        if _is_string(score_first):
            write_f64_le(out, score_in(data[score_start:score_end]))
        else:
            write_f64_le(out, float(_integer_at(data, score_first, score_start, score_end)))
        _write_item(out, data, first, start, end)

    def integer(self) -> i64:
        # Most of a stream's node is small numbers. Each is one byte, and then its size, which is 1.
        at = self._at
        if at + 1 < self._last:
            small = i64(read_u16_le(self._data, at)) ^ 0x100
            if small < _STRING_6:
                self._at = at + 2
                self.taken += 1
                return small
        return self._any_integer()

    def _any_integer(self) -> i64:
        first, start, end = self._advance()
        if not _is_string(first):
            return _integer_at(self._data, first, start, end)
        number = as_int(self._data[start:end])
        if number is None:
            raise self.malformed()
        return number

    def _advance(self) -> tuple[i64, i64, i64]:
        """Move past an item. Returns its first byte, and the bounds of its payload."""
        data = self._data
        at = self._at
        first: i64 = data[at]
        start, end = _payload_bounds(data, at, first)
        if end >= self._last or end - start > LONGEST_ITEM:
            raise self.malformed()
        # Before Redis 8, a size that exactly filled its bytes was written with a leading zero byte.
        self._at = end + _back_length_size(end - at) + (i64(1) if data[end] == 0 else i64(0))
        if self._at > self._last:
            raise self.malformed()
        self.taken += 1
        return first, start, end


def _write_item(out: BytesWriter, data: bytes, first: i64, start: i64, end: i64) -> None:
    if _is_string(first):
        write_span_as_item(out, data, start, end)
        return
    at: i64 = len(out)
    out.append(0)
    write_int(out, _integer_at(data, first, start, end))
    out[at] = u8(i64(len(out)) - at - 1)


def _is_string(first: i64) -> bool:
    return _STRING_6 <= first < _INT_13 or _STRING_12 <= first < _INT_16


def _integer_at(data: bytes, first: i64, start: i64, end: i64) -> i64:
    if first < _STRING_6:
        return first
    if first < _STRING_12:
        return (((first & 0x1F) << 8 | i64(data[start])) ^ 0x1000) - 0x1000
    return signed_at(data, start, end - start)


def signed_at(data: bytes, at: i64, size: i64) -> i64:
    """A two's complement number of `size` bytes, lowest first."""
    number: i64 = (i64(data[at + size - 1]) ^ 0x80) - 0x80
    while size > 1:
        size -= 1
        number = number * 256 + i64(data[at + size - 1])
    return number


def _payload_bounds(data: bytes, at: i64, first: i64) -> tuple[i64, i64]:
    """Where an item's payload starts and ends. An unknown encoding gives an end out of bounds."""
    if first < _STRING_6:
        return at + 1, at + 1
    if first < _INT_13:
        return at + 1, at + 1 + (first & 0x3F)
    if first < _STRING_12:
        return at + 1, at + 2
    if first < _STRING_32:
        return at + 2, at + 2 + ((first & 0x0F) << 8 | data[at + 1])
    if first == _STRING_32 and at + 5 <= len(data):
        return at + 5, at + 5 + i64(read_u32_le(data, at + 1))
    if _INT_16 <= first <= _INT_64:
        return at + 1, at + 1 + _integer_size(first)
    return at, len(data)


def _integer_size(encoding: i64) -> i64:
    return i64(8) if encoding == _INT_64 else encoding - _INT_16 + 2


def _back_length_size(size: i64) -> i64:
    count: i64 = 1
    while size >> (7 * count):
        count += 1
    return count


@final
class ListpackWriter:
    def __init__(self) -> None:
        self.count: i64 = 0
        self._out = BytesWriter()

    def size(self) -> i64:
        return _HEADER_SIZE + len(self._out) + 1

    def integer(self, number: i64) -> None:
        out = self._out
        start = len(out)
        if 0 <= number < _STRING_6:
            out.append(u8(number))
        elif -0x1000 <= number < 0x1000:
            out.append(u8(_INT_13 | (number >> 8) & 0x1F))
            out.append(u8(number & 0xFF))
        else:
            encoding: i64 = _INT_16
            magnitude = ~number if number < 0 else number
            while magnitude >> (8 * _integer_size(encoding) - 1):
                encoding += 1
            out.append(u8(encoding))
            for offset in range(_integer_size(encoding)):
                out.append(u8((number >> (8 * offset)) & 0xFF))
        self._end_item(len(out) - start)

    def string(self, item: bytes) -> None:
        number = as_int(item)
        if number is not None:
            self.integer(number)
            return
        out = self._out
        start = len(out)
        size: i64 = len(item)
        if size < 1 << 6:
            out.append(u8(_STRING_6 | size))
        elif size < 1 << 12:
            out.append(u8(_STRING_12 | size >> 8))
            out.append(u8(size & 0xFF))
        else:
            out.append(_STRING_32)
            write_u32_le(out, u32(size))
        out.write(item)
        self._end_item(len(out) - start)

    def finish(self) -> bytes:
        whole = BytesWriter()
        write_u32_le(whole, u32(self.size()))
        write_u16_le(whole, u16(min(self.count, i64(_UNCOUNTED))))
        whole.write(self._out.getvalue())
        whole.append(_END)
        return whole.getvalue()

    def _end_item(self, size: i64) -> None:
        self.count += 1
        if size <= 127:
            self._out.append(u8(size))
            return
        # Where two forms exist, use the longer, as does the Redis whose RDB version we write.
        count = _back_length_size(size + 1)
        self._out.append(u8(size >> (7 * (count - 1))))
        for place in range(count - 2, -1, -1):
            self._out.append(u8((size >> (7 * place)) & 0x7F | 0x80))

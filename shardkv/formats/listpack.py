"""Redis's listpack: a header, items that each end in their own size, and an end mark."""

from typing import Final, final

from librt.strings import BytesWriter, read_u16_le, read_u32_le, write_u16_le, write_u32_le
from mypy_extensions import i64, u8, u16, u32

from shardkv.formats.encoding import read_string
from shardkv.formats.source import Source
from shardkv.protocol.numbers import as_int, format_int

_HEADER_SIZE: Final = 6
_UNCOUNTED: Final = 0xFFFF
_STRING_6: Final = 0x80
_INT_13: Final = 0xC0
_STRING_12: Final = 0xE0
_STRING_32: Final = 0xF0
_INT_16: Final = 0xF1
_INT_64: Final = 0xF4
_END: Final = 0xFF


def read_listpack(source: Source) -> list[bytes]:
    """Read the RDB string that holds a listpack. Its integers come back as decimal text."""
    items = parse_listpack(read_string(source))
    if items is None:
        raise source.corrupt("malformed listpack")
    return items


def parse_listpack(data: bytes) -> list[bytes] | None:
    """None if it is malformed."""
    last: i64 = len(data) - 1
    if last < _HEADER_SIZE or i64(read_u32_le(data, 0)) != len(data) or data[last] != _END:
        return None
    items: list[bytes] = []
    at: i64 = _HEADER_SIZE
    while at < last:
        first: i64 = data[at]
        start, end = _payload_bounds(data, at, first)
        if end >= last:
            return None
        if first < _STRING_6:
            items.append(format_int(first))
        elif _INT_13 <= first < _STRING_12:
            items.append(format_int((((first & 0x1F) << 8 | data[start]) ^ 0x1000) - 0x1000))
        elif first >= _INT_16:
            items.append(format_int(signed_at(data, start, end - start)))
        else:
            items.append(data[start:end])
        # Before Redis 8, a size that just fills its bytes got one more, a leading zero.
        at = end + _back_length_size(end - at) + (1 if data[end] == 0 else 0)
    count = i64(read_u16_le(data, 4))
    return items if at == last and (count == len(items) or count == _UNCOUNTED) else None


def signed_at(data: bytes, at: i64, size: i64) -> i64:
    """A two's complement number of `size` bytes, lowest first."""
    number: i64 = (data[at + size - 1] ^ 0x80) - 0x80
    for offset in range(size - 2, -1, -1):
        number = number * 256 + data[at + offset]
    return number


def _payload_bounds(data: bytes, at: i64, first: i64) -> tuple[i64, i64]:
    """An unknown encoding ends out of bounds."""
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
        # The longer form where there are two, as in the Redis whose RDB version we write.
        count = _back_length_size(size + 1 if size > 127 else size)
        self._out.append(u8(size >> (7 * (count - 1))))
        for place in range(count - 2, -1, -1):
            self._out.append(u8((size >> (7 * place)) & 0x7F | 0x80))
        self.count += 1

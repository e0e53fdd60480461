"""Writing RESP: replies in either version, and commands."""

from typing import Final, final

from librt.strings import BytesWriter, write_i16_le, write_i32_le
from mypy_extensions import i32, i64, u8

from shardkv.protocol.numbers import format_double, two_digits, write_digits, write_int

ARRAY: Final = 42
BULK: Final = 36
_INTEGER: Final = 58
_MAP: Final = 37
_SET: Final = 126
PUSH: Final = 62
_VERBATIM: Final = 61
_CR: Final = 13
_LF: Final = 10
_CRLF: Final = 0x0A0D
_OK: Final = 0x0D4B4F2B  # "+OK" and a carriage return
_ONE_LINE: Final = bytes.maketrans(b"\r\n", b"  ")
_LARGE: Final = 16384
_KEPT_CAPACITY: Final = 65536


def write_header(out: BytesWriter, marker: i64, count: i64) -> None:
    if count < 10:
        write_i32_le(out, i32(marker | (48 + count) << 8 | _CRLF << 16))
    elif count < 100:
        write_i32_le(out, i32(marker | two_digits(count) << 8 | _CR << 24))
        out.append(_LF)
    else:
        out.append(u8(marker))  # Without u8(), append would compile to a slow generic call.
        write_digits(out, count)
        write_i16_le(out, _CRLF)


def write_bulk(out: BytesWriter, data: bytes) -> None:
    write_header(out, BULK, len(data))
    out.write(data)
    write_i16_le(out, _CRLF)


def write_command(out: BytesWriter, name: bytes, args: list[bytes]) -> None:
    write_header(out, ARRAY, len(args) + 1)
    write_bulk(out, name)
    for arg in args:
        write_bulk(out, arg)


def encode_command(name: bytes, *args: bytes) -> bytes:
    out = BytesWriter()
    write_command(out, name, list(args))
    return out.getvalue()


@final
class Reply:
    """Replies that wait to be sent, in the protocol version that their client speaks."""

    def __init__(self, resp3: bool = False, kept_capacity: i64 = _KEPT_CAPACITY) -> None:
        self.buffer = BytesWriter()
        self.resp3 = resp3
        self._kept_capacity = kept_capacity
        # Output that precedes the buffer. A large value is put here by reference, to avoid a copy.
        self._pieces: list[bytes] = []
        self._pieces_size: i64 = 0

    def size(self) -> i64:
        return self._pieces_size + len(self.buffer)

    def is_in_pieces(self) -> bool:
        return self._pieces_size > 0

    def take(self) -> bytes:
        return b"".join(self.take_pieces()) if self._pieces_size else self._take_buffer()

    def take_pieces(self) -> list[bytes]:
        pieces = self._pieces
        pieces.append(self._take_buffer())
        self._pieces = []
        self._pieces_size = 0
        return pieces

    def truncate(self, size: i64) -> None:
        """Drop what has been written since `size()` returned this size."""
        while size < self._pieces_size:
            piece = self._pieces.pop()
            self._pieces_size -= len(piece)
            self.buffer.truncate(0)
            if size > self._pieces_size:
                self.buffer.write(piece)
        self.buffer.truncate(size - self._pieces_size)

    def raw(self, encoded: bytes) -> None:
        if len(encoded) < _LARGE:
            self.buffer.write(encoded)
            return
        self._pieces_size += len(self.buffer) + len(encoded)
        self._pieces.append(self.buffer.getvalue())
        self._pieces.append(encoded)
        self.buffer.truncate(0)

    def ok(self) -> None:
        write_i32_le(self.buffer, _OK)
        self.buffer.append(_LF)

    def simple(self, text: bytes) -> None:
        self._line(b"+", text)

    def error(self, text: bytes) -> None:
        """For an error inside an array. A command that fails raises ReplyError instead."""
        self._line(b"-", text.translate(_ONE_LINE))

    def integer(self, number: int) -> None:
        out = self.buffer
        out.append(_INTEGER)
        write_int(out, number)
        write_i16_le(out, _CRLF)

    def double(self, number: float) -> None:
        if self.resp3:
            self._line(b",", format_double(number))
        else:
            self.bulk(format_double(number))

    def bulk(self, data: bytes) -> None:
        out = self.buffer
        write_header(out, BULK, len(data))
        if len(data) < _LARGE:
            out.write(data)
        else:
            self.raw(data)
        write_i16_le(out, _CRLF)

    def bulk_or_null(self, data: bytes | None) -> None:
        if data is None:
            self.null()
        else:
            self.bulk(data)

    def text(self, text: str) -> None:
        self.bulk(text.encode(errors="surrogateescape"))

    def verbatim(self, text: bytes) -> None:
        if self.resp3:
            write_header(self.buffer, _VERBATIM, len(text) + 4)
            self._line(b"txt:", text)
        else:
            self.bulk(text)

    def null(self) -> None:
        self.buffer.write(b"_\r\n" if self.resp3 else b"$-1\r\n")

    def null_array(self) -> None:
        self.buffer.write(b"_\r\n" if self.resp3 else b"*-1\r\n")

    def array(self, count: i64) -> None:
        write_header(self.buffer, ARRAY, count)

    def map(self, pairs: i64) -> None:
        if self.resp3:
            write_header(self.buffer, _MAP, pairs)
        else:
            write_header(self.buffer, ARRAY, pairs * 2)

    def set(self, count: i64) -> None:
        write_header(self.buffer, _SET if self.resp3 else ARRAY, count)

    def push(self, count: i64) -> None:
        write_header(self.buffer, PUSH if self.resp3 else ARRAY, count)

    def bulks(self, items: list[bytes]) -> None:
        """Write each item as a bulk string. The caller has written the array's header."""
        for item in items:
            self.bulk(item)

    def bulk_array(self, items: list[bytes]) -> None:
        self.array(len(items))
        self.bulks(items)

    def tree(self, item: object) -> None:
        """Write nested lists, dicts and scalars. It is slow, so it is for rarely used commands."""
        if item is None:
            self.null()
        elif isinstance(item, bytes):
            self.bulk(item)
        elif isinstance(item, str):
            self.text(item)
        elif isinstance(item, int):
            self.integer(item)
        elif isinstance(item, float):
            self.double(item)
        elif isinstance(item, dict):
            self.map(len(item))
            for name, value in item.items():
                self.tree(name)
                self.tree(value)
        else:
            assert isinstance(item, list | tuple)
            self.array(len(item))
            for value in item:
                self.tree(value)

    def _take_buffer(self) -> bytes:
        data = self.buffer.getvalue()
        if len(data) > self._kept_capacity:
            self.buffer = BytesWriter()
        else:
            self.buffer.truncate(0)
        return data

    def _line(self, marker: bytes, text: bytes) -> None:
        out = self.buffer
        out.write(marker)
        out.write(text)
        write_i16_le(out, _CRLF)

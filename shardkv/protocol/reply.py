"""Writing RESP: replies in either version, and commands."""

from typing import Final, final

from librt.strings import BytesWriter, write_i16_le, write_i32_le
from mypy_extensions import i32, i64, u8

from shardkv.protocol.numbers import format_double, write_digits, write_int

ARRAY: Final = 42
BULK: Final = 36
_INTEGER: Final = 58
_MAP: Final = 37
_SET: Final = 126
_PUSH: Final = 62
_VERBATIM: Final = 61
_CRLF: Final = 0x0A0D
_ONE_LINE: Final = bytes.maketrans(b"\r\n", b"  ")
_KEPT_CAPACITY: Final = 65536


def write_header(out: BytesWriter, marker: i64, count: i64) -> None:
    if count < 10:
        write_i32_le(out, i32(marker | (48 + count) << 8 | _CRLF << 16))
    else:
        out.append(u8(marker))  # given an i64, append compiles to a generic call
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


@final
class Reply:
    """Replies that wait to be sent, in the protocol version that their client speaks."""

    def __init__(self, resp3: bool = False) -> None:
        self.buffer = BytesWriter()
        self.resp3 = resp3

    def size(self) -> i64:
        return len(self.buffer)

    def take(self) -> bytes:
        data = self.buffer.getvalue()
        if len(data) > _KEPT_CAPACITY:
            self.buffer = BytesWriter()
        else:
            self.buffer.truncate(0)
        return data

    def raw(self, encoded: bytes) -> None:
        self.buffer.write(encoded)

    def ok(self) -> None:
        self.buffer.write(b"+OK\r\n")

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
        write_bulk(self.buffer, data)

    def bulk_or_null(self, data: bytes | None) -> None:
        if data is None:
            self.null()
        else:
            write_bulk(self.buffer, data)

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
        write_header(self.buffer, _PUSH if self.resp3 else ARRAY, count)

    def bulks(self, items: list[bytes]) -> None:
        """The items alone, after a header that the caller has written."""
        out = self.buffer
        for item in items:
            write_bulk(out, item)

    def bulk_array(self, items: list[bytes]) -> None:
        self.array(len(items))
        self.bulks(items)

    def tree(self, item: object) -> None:
        """Plain data of the server's own making, for commands that are not hot."""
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

    def _line(self, marker: bytes, text: bytes) -> None:
        out = self.buffer
        out.write(marker)
        out.write(text)
        write_i16_le(out, _CRLF)

"""Buffered reading of input whose size is known, so that no length is taken on trust."""

from collections.abc import Callable
from typing import Final, final

from librt.strings import read_f64_le, read_i64_le
from mypy_extensions import i64

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.checksum import crc64

_BLOCK: Final = 256 * 1024


@final
class Source:
    """`read(n)` gives up to n more bytes, of `size` in all. Reading past them is a FormatError.

    A tight loop may parse `buffer` from `at` on, and then move `at` past what it has used.
    """

    def __init__(self, read: Callable[[int], bytes], size: int) -> None:
        self.size: i64 = size
        self._read = read
        self.buffer = b""
        self.at: i64 = 0
        self._passed: i64 = 0  # the bytes before the buffer
        self._crc = 0  # of those

    @property
    def position(self) -> i64:
        return self._passed + self.at

    def remaining(self) -> i64:
        return self.size - self._passed - self.at

    def crc(self) -> int:
        """The CRC-64 of everything before `position`."""
        return crc64(self.buffer[: self.at], self._crc)

    def corrupt(self, what: str) -> FormatError:
        return FormatError(f"corrupt at byte {self.position}: {what}")

    def truncated(self) -> FormatError:
        return FormatError(
            f"truncated or corrupt: what starts at byte {self.position} runs past the end"
        )

    def byte(self) -> i64:
        at = self._advance(1)
        return self.buffer[at]

    def take(self, count: i64) -> bytes:
        at = self._advance(count)
        return self.buffer[at : at + count]

    def int64(self) -> i64:
        """Eight bytes, lowest first."""
        at = self._advance(8)
        return read_i64_le(self.buffer, at)

    def double(self) -> float:
        at = self._advance(8)
        return read_f64_le(self.buffer, at)

    def block(self) -> bytes:
        """A convenient amount; nothing at the end."""
        return self.take(min(self.remaining(), i64(_BLOCK)))

    def peek(self, count: i64) -> bytes:
        """The next bytes, fewer at the end, without moving on."""
        data = self.take(min(count, self.remaining()))
        self.at -= len(data)
        return data

    def line(self, limit: i64) -> bytes:
        """Up to and with the next line feed, or else `limit` bytes, or else what is left."""
        limit = min(limit, self.remaining())
        start = self._advance(limit)
        buffer = self.buffer
        for at in range(start, start + limit):
            if buffer[at] == 10:
                self.at = at + 1
                break
        return buffer[start : self.at]

    def only_padding_left(self) -> bool:
        """Read on for as long as there are only NUL bytes."""
        while self.remaining():
            block = self.block()
            if block.count(0) != len(block):
                return False
        return True

    def _advance(self, count: i64) -> i64:
        """Move past `count` bytes, and say where in the buffer they start."""
        if count < 0 or count > len(self.buffer) - self.at:
            self._refill(count)
        at = self.at
        self.at = at + count
        return at

    def _refill(self, count: i64) -> None:
        left = self.remaining()
        if count < 0 or count > left:
            raise self.truncated()
        self._crc = self.crc()
        pieces = [self.buffer[self.at :]]
        self._passed += self.at
        self.buffer = b""
        self.at = 0
        held: i64 = len(pieces[0])
        # A long string becomes the whole buffer, which `take` then returns without a copy.
        wanted = min(max(count, i64(_BLOCK)), left)
        while held < count:
            piece = self._read(wanted - held)
            if not piece:
                raise self.truncated()
            pieces.append(piece)
            held += len(piece)
        self.buffer = b"".join(pieces)


def source_of(data: bytes) -> Source:
    source = Source(_read_nothing, len(data))
    source.buffer = data
    return source


def _read_nothing(size: int) -> bytes:
    return b""

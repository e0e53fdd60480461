"""Parsing requests, RESP or inline, from input that may be split at any byte."""

from typing import Any, Final, final

from librt.strings import BytesWriter, read_u16_le
from mypy_extensions import i64

from shardkv.protocol.compare import equal_at
from shardkv.protocol.errors import ProtocolError
from shardkv.protocol.headers import short_header
from shardkv.protocol.numbers import as_int
from shardkv.protocol.reply import ARRAY, BULK, write_bulk, write_command, write_header
from shardkv.protocol.words import split_words

LINE_LIMIT: Final = 65536
ANY_LENGTH: Final = 1 << 62  # For logs and streams: what was accepted once must load again.
_ARGUMENT_LIMIT: Final = 2147483647
_UNTRUSTED_ARGUMENT_LIMIT: Final = 10
_UNTRUSTED_BULK_LIMIT: Final = 16384
_ARGUMENT_OVERHEAD: Final = 48
_JOINED_SIZE: Final = 65536
_SMALL_CHUNK: Final = 512
_INCOMPLETE: Final = -2
_INVALID: Final = -3
_LONGEST_NAME: Final = 24
_LONGEST_REUSED_LIST: Final = 32
NAME_SLOTS: Final = 256
_names: Final = [b""] * NAME_SLOTS  # A cache of recent command names.
_known_names: Final[dict[bytes, bytes]] = {}


def _refuse(cause: bytes) -> ProtocolError:
    return ProtocolError(b"ERR Protocol error: " + cause)


def known_name(name: bytes) -> bytes:
    """Intern a command's name, and return the object that the parser will give for it.

    A dict with that object as a key finds it by identity, without comparing bytes.
    """
    return _known_names.setdefault(name, name)


def name_slot(buffer: bytes, start: i64, size: i64) -> i64:
    """A cheap hash, below NAME_SLOTS, of the command name at `start`."""
    if size < 2:
        return 0
    slot = i64(read_u16_le(buffer, start)) * 97 + i64(read_u16_le(buffer, start + size - 2)) * 401
    return ((slot >> 8) + slot + size) & (NAME_SLOTS - 1)


def _name_at(buffer: bytes, start: i64, size: i64) -> bytes:
    """The command name at `start`. Reusing a cached object saves allocating and hashing it."""
    if size > _LONGEST_NAME:
        return buffer[start : start + size]
    slot = name_slot(buffer, start, size)
    name = _names[slot]
    if len(name) != size or not equal_at(buffer, start, name):
        name = buffer[start : start + size]
        name = _names[slot] = _known_names.get(name, name)
    return name


def _shorten(args: list[bytes], length: i64) -> None:
    while i64(len(args)) > length:
        args.pop()


@final
class RequestParser:
    """After `next()` returns True, `name` and `args` hold one request."""

    def __init__(self, bulk_limit: i64 = 512 * 1024 * 1024) -> None:
        self.name = b""
        self.args: list[bytes] = []
        self.bulk_limit = bulk_limit
        self.trusted = True  # False before AUTH, when the limits are tighter.
        # Each request may overwrite the last one's list, which saves allocating and freeing it.
        self.reuses_args = False
        self._buffer = b""
        self._at: i64 = 0
        # Input after the buffer. It is joined on only when there is enough to parse further.
        self._chunks: list[bytes] = []
        self._chunks_size: i64 = 0
        self._needed: i64 = 0  # Parsing cannot go on until this many bytes are unread.
        self._missing: i64 = 0  # How many words of the current request are still to come.
        self._named = False
        self._partial_size: i64 = 0

    def feed(self, data: bytes) -> None:
        if self._at == len(self._buffer) and self._chunks_size == 0:
            self._buffer = data
            self._at = 0
            return
        self._chunks_size += len(data)
        if self._chunks and len(self._chunks[-1]) + len(data) <= _SMALL_CHUNK:
            self._chunks[-1] += data
        else:
            self._chunks.append(data)

    def unread_size(self) -> i64:
        return len(self._buffer) - self._at + self._chunks_size

    def held_size(self) -> i64:
        """The memory that input takes, a half-read request included."""
        return self.unread_size() + self._partial_size

    def shortfall(self) -> i64:
        """How many more bytes must arrive to complete the argument that is being read."""
        return self._needed - self.unread_size()

    def is_idle(self) -> bool:
        return self._missing == 0 and self.unread_size() == 0

    def upcoming(self) -> tuple[bytes, i64]:
        """The buffer and, between requests, where the next one starts in it."""
        return self._buffer, self._at

    def next(self) -> bool:
        while True:
            if self._at < len(self._buffer) and self._parse():
                return True
            if self._at == len(self._buffer):
                self._buffer = b""
                self._at = 0
            if self._chunks_size == 0 or self.unread_size() < self._needed:
                return False
            if self._needed < _JOINED_SIZE or not self._named:
                self._join()
            elif self._take_large_value():
                return True

    def skip(self, arities: dict[bytes, int]) -> None:
        """After a request, pass over those that follow it without building their arguments.

        It stops before the first that is incomplete or unusual, or whose name and number of words
        are not in `arities`. As for a command, a negative arity is a minimum.
        """
        buffer = self._buffer
        size: i64 = len(buffer)
        name = b""
        arity: i64 = 0
        while True:
            words, at = short_header(buffer, self._at, ARRAY)
            length, at = short_header(buffer, at, BULK)
            if words < 1 or length < 0 or at + length > size:
                return
            if length != len(name) or not equal_at(buffer, at, name):
                name = _name_at(buffer, at, length)
                arity = arities.get(name, 0)
            if words != arity and not -words <= arity < 0:
                return
            at += length + 2
            for _word in range(words - 1):
                length, at = short_header(buffer, at, BULK)
                if length < 0 or length > self.bulk_limit:
                    return
                at += length + 2
            if at > size:
                return
            self._at = at

    def put_back(self) -> None:
        """Make the request that `next()` just returned unread again."""
        encoded = BytesWriter()
        write_command(encoded, self.name, self.args)
        self.prepend(encoded.getvalue())

    def prepend(self, data: bytes) -> None:
        """Put `data` before the unread input. It is whole requests, or the start of that input."""
        self._chunks.insert(0, self._buffer[self._at :])
        self._chunks_size += len(self._chunks[0])
        self._buffer = data
        self._at = 0
        self._needed = 0

    def take_unread(self, limit: i64 = 1 << 62) -> bytes:
        """Remove and return about `limit` bytes of input, so that another parser can continue.

        A half-parsed request is encoded again, and comes first.
        """
        out = BytesWriter()
        if self._missing:
            words = [self.name, *self.args] if self._named else []
            write_header(out, ARRAY, len(words) + self._missing)
            for word in words:
                write_bulk(out, word)
        self._missing = self._needed = self._partial_size = 0
        return b"".join([out.getvalue(), *self._take(limit - len(out))])

    def _take(self, size: i64) -> list[Any]:
        """Remove and return up to `size` bytes of input, as views that copy nothing."""
        pieces: list[Any] = []
        used: i64 = 0
        while size > 0 and self.unread_size():
            if self._at == len(self._buffer):
                self._buffer = self._chunks[used]
                self._chunks_size -= len(self._buffer)
                self._at = 0
                used += 1
            end: i64 = min(i64(len(self._buffer)), self._at + size)
            pieces.append(memoryview(self._buffer)[self._at : end])
            size -= end - self._at
            self._at = end
        del self._chunks[:used]
        if self._at == len(self._buffer):
            self._buffer = b""  # Free the buffer, which may be large.
            self._at = 0
        return pieces

    def _take_large_value(self) -> bool:
        """Build a large argument from its chunks with one copy. True if that ends the request."""
        length = self._bulk_length()
        self.args.append(b"".join(self._take(length)))
        self._take(2)
        self._needed = 0
        self._missing -= 1
        self._partial_size = self._partial_size + length if self._missing else i64(0)
        return self._missing == 0

    def _join(self) -> None:
        """Move chunks into the buffer, but few more than are needed, since `prepend` copies it."""
        pieces = [self._buffer[self._at :]]
        size: i64 = len(pieces[0])
        for chunk in self._chunks:
            pieces.append(chunk)
            size += len(chunk)
            self._chunks_size -= len(chunk)
            if size >= self._needed and size >= _JOINED_SIZE:
                break
        del self._chunks[: len(pieces) - 1]
        self._buffer = b"".join(pieces)
        self._at = self._needed = 0

    def _parse(self) -> bool:
        buffer = self._buffer
        if self._missing == 0:
            words, end = short_header(buffer, self._at, ARRAY)
            if words > 0 and self.trusted:
                self._at = end
                self._expect(words)
            elif self._start_unusual_request():
                return True
            elif self._missing == 0:
                return False
        size: i64 = len(buffer)
        limit = self.bulk_limit if self.trusted else i64(-1)
        args = self.args
        # Items of the list from here on are left over from the last request.
        filled = i64(len(args)) if self._named else i64(0)
        at = began = self._at
        missing = self._missing
        while missing:
            length, start = short_header(buffer, at, BULK)
            if length < 0 or length > limit:
                self._at = at
                length = self._bulk_length() if at < size else i64(_INCOMPLETE)
                start = self._at
            end = start + length
            if length == _INCOMPLETE or end + 2 > size:
                self._needed = i64(0) if length == _INCOMPLETE else end + 2 - at
                self._partial_size += at - began + (self._missing - missing) * _ARGUMENT_OVERHEAD
                self._at = at
                self._missing = missing
                _shorten(args, filled)
                return False
            if self._named:
                arg = buffer[start:end]
                if filled < len(args):
                    args[filled] = arg
                else:
                    args.append(arg)
                filled += 1
            else:
                self.name = _name_at(buffer, start, length)
                self._named = True
            at = end + 2
            missing -= 1
        _shorten(args, filled)
        self._at = at
        self._missing = self._partial_size = self._needed = 0
        return True

    def _expect(self, words: i64) -> None:
        self._missing = words
        self._named = False
        if not self.reuses_args or len(self.args) > _LONGEST_REUSED_LIST:
            self.args = []

    def _start_unusual_request(self) -> bool:
        """Start a request that the fast path cannot read, skipping empty ones.

        Returns True if it was an inline request, which is then complete.
        """
        while self._missing == 0 and self._at < len(self._buffer):
            if self._buffer[self._at] != ARRAY:
                words = self._inline_words()
                if words is None:
                    break
                if words:
                    self.name = words[0]
                    self.args = words[1:]
                    return True
            elif not self._start_array():
                break
        return False

    def _start_array(self) -> bool:
        count = self._number(b"too big mbulk count string")
        if count == _INCOMPLETE:
            return False
        if count == _INVALID or count > _ARGUMENT_LIMIT:
            raise _refuse(b"invalid multibulk length")
        if count > _UNTRUSTED_ARGUMENT_LIMIT and not self.trusted:
            raise _refuse(b"unauthenticated multibulk length")
        if count > 0:
            self._expect(count)
        return True

    def _bulk_length(self) -> i64:
        at = self._at
        if self._buffer[at] != BULK:
            raise _refuse(b"expected '$', got '" + self._buffer[at : at + 1] + b"'")
        length = self._number(b"too big bulk count string")
        if length == _INCOMPLETE:
            return length
        if length < 0 or length > self.bulk_limit:
            raise _refuse(b"invalid bulk length")
        if length > _UNTRUSTED_BULK_LIMIT and not self.trusted:
            raise _refuse(b"unauthenticated bulk length")
        return length

    def _number(self, too_long: bytes) -> i64:
        """Read a header line. Every negative number comes back as -1."""
        number, after = short_header(self._buffer, self._at, self._buffer[self._at])
        if number >= 0:
            self._at = after
            return number
        end = self._line_end(b"\r", too_long)
        if end < 0 or end + 1 == len(self._buffer):
            return _INCOMPLETE
        spelled = as_int(self._buffer[self._at + 1 : end])
        self._at = end + 2
        return _INVALID if spelled is None else max(spelled, -1)

    def _inline_words(self) -> list[bytes] | None:
        end = self._line_end(b"\n", b"too big inline request")
        if end < 0:
            return None
        line = self._buffer[self._at : end]
        self._at = end + 1
        try:
            return split_words(line)
        except ValueError:
            raise _refuse(b"unbalanced quotes in request") from None

    def _line_end(self, terminator: bytes, too_long: bytes) -> i64:
        end: i64 = self._buffer.find(terminator, self._at, self._at + LINE_LIMIT + 1)
        if end < 0 and len(self._buffer) - self._at > LINE_LIMIT:
            raise _refuse(too_long)
        return end

"""The options that XADD and XTRIM share, and the trimming that they ask for."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.commands.streams.arguments import parse_id
from shardkv.commands.streams.redis8_import import KEEPREF, POLICIES, may_delete
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int
from shardkv.store.limits import Limits
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.id import StreamId, max_id, predecessor, zero_id
from shardkv.store.types.stream.stream import Stream

_NOT_GIVEN: Final = -1
_CHUNKS_AT_ONCE: Final = 100
_DEFAULT_LIMIT: Final = 10_000
_HIGHEST_DEFAULT_LIMIT: Final = 1_000_000


def is_option(word: bytes) -> bool:
    """Options start with a letter, and ids never do."""
    return len(word) > 0 and word[0] >= 65


@final
class TrimOptions:
    """Reads the arguments after the key: all of XTRIM's, or XADD's up to the id."""

    def __init__(self, args: list[bytes], adding: bool, replaying: bool) -> None:
        self.trims = False
        self.creates = True
        self._approximate = False
        self._keep: i64 = 0
        self._highest: StreamId = max_id()  # The highest id that may be trimmed.
        self._limit: i64 = _NOT_GIVEN
        self._policy = KEEPREF
        at: i64 = 1
        while at < len(args):
            words = self._read(args, at, adding, replaying) if is_option(args[at]) else i64(0)
            if words == 0:
                if not adding:
                    raise ReplyError(SYNTAX)
                break
            at += words
        self.end = at

    def check(self, adding: bool, replaying: bool) -> None:
        if self._limit > 0 and not self.trims:
            raise _syntax(b"LIMIT cannot be used without specifying a trimming strategy")
        if not adding and not self.trims:
            raise _syntax(b"XTRIM must be called with a trimming strategy")
        # Redis logs an approximate trim as an exact one, and leaves its LIMIT in.
        if self._limit != _NOT_GIVEN and not self._approximate and not replaying:
            raise _syntax(b"LIMIT cannot be used without the special ~ option")

    def trim(self, stream: Stream) -> i64:
        """Trim the stream, and return how many entries were removed."""
        length = stream.entries.length
        if not self.trims or length <= self._keep:
            return 0
        surplus = length - self._keep
        if self._policy != KEEPREF:
            self._trim_by_policy(stream, surplus)
        elif self._approximate:
            stream.entries.drop_chunks(
                min(surplus, self._most_at_once(stream.limits)), self._highest
            )
        else:
            stream.entries.drop_entries(surplus, self._highest)
        return length - stream.entries.length

    def _read(self, args: list[bytes], at: i64, adding: bool, replaying: bool) -> i64:
        """Returns the number of words in the option at `at`: 0 if it is none."""
        word = args[at]
        if word != b"MAXLEN":
            word = word.upper()
        if at + 1 < len(args):
            if word == b"MAXLEN" or word == b"MINID":
                return self._read_threshold(args, at, word == b"MAXLEN")
            if word == b"LIMIT":
                self._limit = parse_int(args[at + 1])
                if self._limit < 0:
                    raise ReplyError(b"ERR The LIMIT argument must be >= 0.")
                return 2
        if adding and word == b"NOMKSTREAM":
            self.creates = False
            return 1
        if not replaying:
            return 0
        if word in POLICIES:
            self._policy = word
            return 1
        # Redis 8 logs an idempotent XADD only when it added the entry.
        return 3 if word == b"IDMP" else 2 if word == b"IDMPAUTO" else 0

    def _read_threshold(self, args: list[bytes], at: i64, by_length: bool) -> i64:
        if self.trims:
            raise _syntax(b"MAXLEN and MINID options at the same time are not compatible")
        self.trims = True
        words: i64 = 2
        threshold = args[at + 1]
        if at + 2 < len(args) and (threshold == b"~" or threshold == b"="):
            self._approximate = threshold == b"~"
            threshold = args[at + 2]
            words = 3
        if by_length:
            self._keep = parse_int(threshold)
            if self._keep < 0:
                raise ReplyError(b"ERR The MAXLEN argument must be >= 0.")
        else:
            lowest = parse_id(threshold)
            self._highest = zero_id() if lowest == zero_id() else predecessor(lowest)
        return words

    def _most_at_once(self, limits: Limits) -> i64:
        if self._limit != _NOT_GIVEN:
            return self._limit if self._limit else i64(INT64_MAX)
        if limits.stream_node_entries == 0:
            return _DEFAULT_LIMIT
        per_chunk = min(limits.stream_node_entries, i64(_HIGHEST_DEFAULT_LIMIT // _CHUNKS_AT_ONCE))
        return per_chunk * _CHUNKS_AT_ONCE

    def _trim_by_policy(self, stream: Stream, most: i64) -> None:
        doomed: list[StreamId] = []
        cursor = EntryCursor(stream.entries, zero_id(), self._highest)
        while len(doomed) < most and cursor.next():
            if may_delete(stream, cursor.id, self._policy):
                doomed.append(cursor.id)
        for entry_id in doomed:
            stream.entries.delete(entry_id)


def exact_trim(stream: Stream) -> list[bytes]:
    """The options to log, so that a replay trims the same entries whatever its chunks are."""
    return [b"MAXLEN", format_int(stream.entries.length)]


def _syntax(cause: bytes) -> ReplyError:
    return ReplyError(SYNTAX + b", " + cause)

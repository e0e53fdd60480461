"""The options of XADD and XTRIM, and the trimming that they ask for."""

from typing import Final, final

from mypy_extensions import i64, u64

from shardkv.commands.streams.arguments import parse_id
from shardkv.commands.streams.deletion import ACKED, KEEPREF, POLICIES, References
from shardkv.engine.call import Call
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int
from shardkv.store.limits import Limits
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.id import StreamId, before, format_id, max_id, predecessor, zero_id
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

    def __init__(self, args: list[bytes], adding: bool) -> None:
        self.trims = False
        self.creates = True
        self.producer: bytes | None = None
        self.message: bytes | None = None  # The producer's id for it. IDMPAUTO gives none.
        self._approximate = False
        self._keep: i64 = 0
        self._highest: StreamId = max_id()  # The highest id that may be trimmed.
        self._limit: i64 = _NOT_GIVEN
        self._policy: bytes | None = None
        self._references: References | None = None
        self._holes: list[bytes] | None = None  # Ids that were trimmed from behind a spared entry.
        at: i64 = 1
        while at < len(args):
            words = self._read(args, at, adding) if is_option(args[at]) else i64(0)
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
        if self._policy is not None and self._policy != KEEPREF:
            self._trim_by_policy(stream, surplus, self._policy)
        elif self._approximate:
            stream.entries.drop_chunks(
                min(surplus, self._most_at_once(stream.limits)), self._highest
            )
        else:
            stream.entries.drop_entries(surplus, self._highest)
        return length - stream.entries.length

    def is_plain(self) -> bool:
        """Whether `exact_trim` alone repeats what `trim` did."""
        return self._references is None

    def log_trim(self, call: Call, stream: Stream) -> None:
        """Log what `trim` did, in commands that every server has."""
        name = call.args[0]
        if self._references is not None:
            self._references.log(call)
        if self._holes:
            call.log(b"XDEL", [name] + self._holes)
            deleted = [b"MAXDELETEDID", format_id(stream.max_deleted_id)]
            call.log(b"XSETID", [name, format_id(stream.last_id)] + deleted)
        call.log(b"XTRIM", [name] + exact_trim(stream))

    def _read(self, args: list[bytes], at: i64, adding: bool) -> i64:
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
        if word in POLICIES and self._policy is None:
            self._policy = word
            return 1
        if adding and word == b"IDMPAUTO" and at + 1 < len(args):
            self._set_producer(word, args[at + 1], None)
            return 2
        if adding and word == b"IDMP" and at + 2 < len(args):
            self._set_producer(word, args[at + 1], args[at + 2])
            return 3
        return 0

    def _set_producer(self, option: bytes, producer: bytes, message: bytes | None) -> None:
        if self.producer is not None:
            raise _syntax(b"IDMP/IDMPAUTO specified multiple times")
        if len(producer) == 0:
            raise _syntax(option + b" requires a non-empty producer ID")
        if message is not None and len(message) == 0:
            raise _syntax(b"IDMP requires a non-empty idempotent ID")
        self.producer = producer
        self.message = message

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

    def _trim_by_policy(self, stream: Stream, surplus: i64, policy: bytes) -> None:
        references = self._references = References(stream, policy)
        entries = stream.entries
        highest = self._highest
        if policy == ACKED:
            for group in stream.groups.values():
                highest = group.last_id if before(group.last_id, highest) else highest
        limit = self._most_at_once(stream.limits) if self._approximate else i64(INT64_MAX)
        leading: i64 = 0
        holes: list[StreamId] = []
        has_spared = False
        for index in range(entries.chunks.count()):
            chunk = entries.chunks.at(index)
            if leading + len(holes) + chunk.count > limit:
                break
            # As in Redis, trimming ends with the first chunk that could not go as a whole.
            is_last = chunk.count > surplus - leading - len(holes) or before(highest, chunk.last)
            cursor = EntryCursor(
                entries, chunk.base, highest if before(highest, chunk.last) else chunk.last
            )
            while leading + len(holes) < surplus and cursor.next():
                if not references.prepare_deletion(cursor.id):
                    has_spared = True
                elif has_spared:
                    holes.append(cursor.id)
                else:
                    leading += 1
            if is_last:
                break
        entries.drop_entries(leading, highest)
        for entry_id in holes:
            entries.delete(entry_id)
        self._holes = [format_id(entry_id) for entry_id in holes]
        # Trimming leaves the greatest deleted id alone, but the XDEL that is logged for the holes
        # raises it. XSETID can put back any id but 0-0, so the next one takes its place.
        if holes and stream.max_deleted_id == zero_id():
            stream.max_deleted_id = (u64(0), u64(1))


def exact_trim(stream: Stream) -> list[bytes]:
    """The options to log, so that a replay trims the same entries whatever its chunks are."""
    return [b"MAXLEN", format_int(stream.entries.length)]


def _syntax(cause: bytes) -> ReplyError:
    return ReplyError(SYNTAX + b", " + cause)

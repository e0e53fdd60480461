"""Sorted sets: reading, counting, storing and removing ranges."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.commands.zsets.intervals import BY_LEX, BY_RANK, BY_SCORE, parse_interval
from shardkv.commands.zsets.replies import range_form, reply_records
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.store.types.zset.scored_range import ScoredRange
from shardkv.store.types.zset.zset import SortedSet, zset_of, zset_or_new

command: Final = Family("sorted-set", "sortedset")

_BY_OPTION: Final = -1  # As in ZRANGE, the options choose the kind of range and its direction.


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _Query:
    """The arguments `key first last [option ...]`, which start at `key_at`."""

    def __init__(self, args: list[bytes], key_at: i64, by: i64, reverse: bool) -> None:
        self.reverse = reverse
        self.with_scores = False
        self._offset = 0
        self._limit = -1
        may_reverse = by == _BY_OPTION
        at = key_at + 3
        while at < len(args):
            option = upper_case(args[at])
            if option == b"WITHSCORES" and key_at == 0:
                self.with_scores = True
            elif option == b"LIMIT" and at + 2 < len(args):
                self._offset = parse_int(args[at + 1])
                self._limit = parse_int(args[at + 2])
                at += 2
            elif option == b"REV" and may_reverse and not self.reverse:
                self.reverse = True
            elif option == b"BYSCORE" and by == _BY_OPTION:
                by = BY_SCORE
            elif option == b"BYLEX" and by == _BY_OPTION:
                by = BY_LEX
            else:
                raise ReplyError(SYNTAX)
            at += 1
        if by in (_BY_OPTION, BY_RANK):
            if self._limit != -1:
                raise ReplyError(
                    SYNTAX
                    + b", LIMIT is only supported in combination with either BYSCORE or BYLEX"
                )
            by = BY_RANK
            self._offset = 0
        if by == BY_LEX and self.with_scores:
            raise ReplyError(SYNTAX + b", WITHSCORES not supported in combination with BYLEX")
        self._interval = parse_interval(by, args[key_at + 1], args[key_at + 2], self.reverse)

    def records(self, zset: SortedSet) -> ScoredRange:
        """What the query selects, in ascending order."""
        start, stop = self._interval.ranks(zset)
        available: int = stop - start
        if self._offset < 0 or self._offset >= available:
            return ScoredRange()
        available -= self._offset
        count: i64 = available if self._limit < 0 else min(available, self._limit)
        offset: i64 = self._offset
        start = stop - offset - count if self.reverse else start + offset
        return zset.records(start, start + count)


def _reply_range(call: Call, by: i64, reverse: bool) -> None:
    query = _Query(call.args, 0, by, reverse)
    records = query.records(zset_or_new(call.db, call.args[0]))
    reply_records(call.reply, records, range_form(call.reply, query.with_scores), query.reverse)


def _count_range(call: Call, by: i64) -> None:
    name, low, high = call.args
    interval = parse_interval(by, low, high)
    start, stop = interval.ranks(zset_or_new(call.db, name))
    call.reply.integer(stop - start)


def _remove_range(call: Call, by: i64) -> None:
    name, low, high = call.args
    interval = parse_interval(by, low, high)
    zset = zset_or_new(call.db, name)
    start, stop = interval.ranks(zset)
    if start < stop:
        zset.take(start, stop)
        call.db.changed(name, zset, call.command.name, stop - start)
    call.reply.integer(stop - start)


@command(
    "ZRANGESTORE dst src min max [BYSCORE | BYLEX] [REV] [LIMIT offset count]",
    "Stores a range of a sorted set under another key.",
    arity=-5,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + key("RO access", 2),
)
def zrangestore(call: Call) -> None:
    query = _Query(call.args, 1, _BY_OPTION, False)
    result = zset_of(call.db.limits, query.records(zset_or_new(call.db, call.args[1])))
    call.db.replace(call.args[0], result, b"zrangestore")
    call.reply.integer(result.size())


@command(
    "ZRANGE key start stop [BYSCORE | BYLEX] [REV] [LIMIT offset count] [WITHSCORES]",
    "Returns the members in a range of positions, scores or names.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrange(call: Call) -> None:
    _reply_range(call, _BY_OPTION, False)


@command(
    "ZREVRANGE key start stop [WITHSCORES]",
    "Returns the members in a range of positions, counting from the highest score.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrevrange(call: Call) -> None:
    _reply_range(call, BY_RANK, True)


@command(
    "ZRANGEBYSCORE key min max [WITHSCORES] [LIMIT offset count]",
    "Returns the members in a range of scores, lowest first.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrangebyscore(call: Call) -> None:
    _reply_range(call, BY_SCORE, False)


@command(
    "ZREVRANGEBYSCORE key max min [WITHSCORES] [LIMIT offset count]",
    "Returns the members in a range of scores, highest first.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrevrangebyscore(call: Call) -> None:
    _reply_range(call, BY_SCORE, True)


@command(
    "ZRANGEBYLEX key min max [LIMIT offset count]",
    "Returns the members in an alphabetical range.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrangebylex(call: Call) -> None:
    _reply_range(call, BY_LEX, False)


@command(
    "ZREVRANGEBYLEX key max min [LIMIT offset count]",
    "Returns the members in an alphabetical range, last first.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def zrevrangebylex(call: Call) -> None:
    _reply_range(call, BY_LEX, True)


@command(
    "ZCOUNT key min max",
    "Counts the members in a range of scores.",
    arity=4,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zcount(call: Call) -> None:
    _count_range(call, BY_SCORE)


@command(
    "ZLEXCOUNT key min max",
    "Counts the members in an alphabetical range.",
    arity=4,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zlexcount(call: Call) -> None:
    _count_range(call, BY_LEX)


@command(
    "ZREMRANGEBYRANK key start stop",
    "Removes the members in a range of positions.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete"),
)
def zremrangebyrank(call: Call) -> None:
    _remove_range(call, BY_RANK)


@command(
    "ZREMRANGEBYSCORE key min max",
    "Removes the members in a range of scores.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete"),
)
def zremrangebyscore(call: Call) -> None:
    _remove_range(call, BY_SCORE)


@command(
    "ZREMRANGEBYLEX key min max",
    "Removes the members in an alphabetical range.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete"),
)
def zremrangebylex(call: Call) -> None:
    _remove_range(call, BY_LEX)

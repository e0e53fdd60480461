"""Sorted sets: unions, intersections and differences. A plain set counts as scores of 1."""

import math
from typing import Final, cast, final

from mypy_extensions import i64

from shardkv.commands.call import Call
from shardkv.commands.command import ALSO_READS, GROWS, READONLY, WRITE
from shardkv.commands.families.zset_replies import reply_members
from shardkv.commands.keyspec import counted_keys, key
from shardkv.commands.table import Family
from shardkv.protocol.errors import SYNTAX, WRONG_TYPE, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_float, parse_int, parse_int_between
from shardkv.store.database import Database
from shardkv.store.set import Set
from shardkv.store.value import SET, ZSET
from shardkv.store.zset import SortedSet, as_zset, in_order, zset_from

command: Final = Family("sorted-set", "sortedset")

_UNION: Final = 0
_INTERSECTION: Final = 1
_DIFFERENCE: Final = 2
_CARDINALITY: Final = 3  # of the intersection

_SUM: Final = 0
_MIN: Final = 1
_MAX: Final = 2
_AGGREGATES: Final = {b"SUM": _SUM, b"MIN": _MIN, b"MAX": _MAX}

_KEYS: Final = "numkeys key [key ...]"
_SCORING: Final = "[WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX>]"

_Scored = tuple[list[bytes], list[float]]  # distinct members, and their scores


@final
class _Source:
    """One input: a sorted set, a plain set, or a missing key."""

    def __init__(self, db: Database, name: bytes) -> None:
        self.weight = 1.0
        self._plain: Set | None = None
        self._sorted = SortedSet()
        entry = db.entry(name)
        if entry is not None:
            content = entry.content
            if entry.kind == ZSET:
                self._sorted = as_zset(content)
            elif entry.kind == SET:
                self._plain = Set(content) if isinstance(content, bytes) else cast(Set, content)
            else:
                raise ReplyError(WRONG_TYPE)
        self.size: i64 = self._sorted.size() if self._plain is None else self._plain.size()

    def score(self, member: bytes) -> float | None:
        if self._plain is None:
            return self._sorted.score(member)
        return 1.0 if self._plain.has(member) else None

    def chunk(self, cursor: i64) -> tuple[list[bytes], list[float], i64]:
        """Some members, their scores, and the next cursor, which is 0 at the end."""
        members: list[bytes] = []
        scores: list[float] = []
        if self._plain is None:
            return members, scores, self._sorted.scored_chunk(cursor, members, scores)
        cursor = self._plain.chunk(cursor, members)
        return members, [1.0] * len(members), cursor

    def everything(self) -> _Scored:
        if self._plain is not None:
            return self._plain.members(), [1.0] * self.size
        members: list[bytes] = []
        scores: list[float] = []
        self._sorted.read(0, self.size, members, scores)
        return members, scores


def _size(source: _Source) -> int:
    return source.size


def _zero_if_nan(score: float) -> float:
    return 0.0 if math.isnan(score) else score


@final
class _Operation:
    """The arguments `numkeys key [key ...] [option ...]`, and what they come to."""

    def __init__(self, call: Call, kind: i64, stores: bool) -> None:
        args = call.args[1:] if stores else call.args
        count = parse_int(args[0])
        if count < 1:
            name = call.command.name
            raise ReplyError(b"ERR at least 1 input key is needed for '%b' command" % name)
        if count >= len(args):
            raise ReplyError(SYNTAX)
        self.with_scores = False
        self._kind = kind
        self._aggregate: i64 = _SUM
        self._limit = 0
        self._sources = [_Source(call.db, name) for name in args[1 : count + 1]]
        self._parse_options(args, count + 1, stores)

    def result(self) -> _Scored:
        if self._kind == _DIFFERENCE:
            return self._difference()
        # Smallest first, which also fixes the order in which scores are summed.
        self._sources.sort(key=_size)
        return self._union() if self._kind == _UNION else self._intersection()

    def _parse_options(self, args: list[bytes], at: i64, stores: bool) -> None:
        scoring = self._kind in (_UNION, _INTERSECTION)
        counting = self._kind == _CARDINALITY
        while at < len(args):
            option = args[at].upper()
            at += 1
            left = len(args) - at
            if option == b"WEIGHTS" and scoring and left >= len(self._sources):
                for source in self._sources:
                    source.weight = parse_float(args[at], b"ERR weight value is not a float")
                    at += 1
            elif option == b"AGGREGATE" and scoring and left and args[at].upper() in _AGGREGATES:
                self._aggregate = _AGGREGATES[args[at].upper()]
                at += 1
            elif option == b"LIMIT" and counting and left:
                self._limit = parse_int_between(
                    args[at], 0, INT64_MAX, b"ERR LIMIT can't be negative"
                )
                at += 1
            elif option == b"WITHSCORES" and not stores and not counting:
                self.with_scores = True
            else:
                raise ReplyError(SYNTAX)

    def _combine(self, total: float, score: float) -> float:
        if self._aggregate == _SUM:
            return _zero_if_nan(total + score)
        wins = score < total if self._aggregate == _MIN else score > total
        return score if wins else total

    def _union(self) -> _Scored:
        found: list[bytes] = []
        totals: list[float] = []
        places: dict[bytes, int] = {}
        for source in self._sources:
            members, scores = source.everything()
            for at in range(source.size):
                score = _zero_if_nan(scores[at] * source.weight)
                place = places.setdefault(members[at], len(found))
                if place == len(found):
                    found.append(members[at])
                    totals.append(score)
                else:
                    totals[place] = self._combine(totals[place], score)
        return found, totals

    def _intersection(self) -> _Scored:
        found: list[bytes] = []
        totals: list[float] = []
        smallest = self._sources[0]
        others = self._sources[1:]
        cursor: i64 = 0
        while True:
            members, scores, cursor = smallest.chunk(cursor)
            for at in range(i64(len(members))):
                total = _zero_if_nan(scores[at] * smallest.weight)
                for source in others:
                    score = source.score(members[at])
                    if score is None:
                        break
                    total = self._combine(total, score * source.weight)
                else:
                    found.append(members[at])
                    totals.append(total)
                    if len(found) == self._limit:
                        return found, totals
            if cursor == 0:
                return found, totals

    def _difference(self) -> _Scored:
        members, scores = self._sources[0].everything()
        result = dict(zip(members, scores, strict=True))
        for source in self._sources[1:]:
            if source.size <= len(result):
                for member in source.everything()[0]:
                    result.pop(member, None)
            else:
                result = {m: score for m, score in result.items() if source.score(m) is None}
        return list(result), list(result.values())


def _reply_result(call: Call, kind: i64) -> None:
    operation = _Operation(call, kind, False)
    members, scores = operation.result()
    members, scores = in_order(members, scores)
    reply_members(call.reply, members, scores if operation.with_scores else None)


def _store_result(call: Call, kind: i64) -> None:
    members, scores = _Operation(call, kind, True).result()
    result = zset_from(members, scores)
    call.db.replace(call.args[0], result, call.command.name)
    call.reply.integer(result.size())


@command(
    f"ZUNION {_KEYS} {_SCORING} [WITHSCORES]",
    "Returns the members that are in any of the sets.",
    arity=-3,
    flags=READONLY,
    keys=counted_keys("RO access"),
)
def zunion(call: Call) -> None:
    _reply_result(call, _UNION)


@command(
    f"ZUNIONSTORE destination {_KEYS} {_SCORING}",
    "Stores the members that are in any of the sets.",
    arity=-4,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + counted_keys("RO access", 2),
)
def zunionstore(call: Call) -> None:
    _store_result(call, _UNION)


@command(
    f"ZINTER {_KEYS} {_SCORING} [WITHSCORES]",
    "Returns the members that are in all of the sets.",
    arity=-3,
    flags=READONLY,
    keys=counted_keys("RO access"),
)
def zinter(call: Call) -> None:
    _reply_result(call, _INTERSECTION)


@command(
    f"ZINTERSTORE destination {_KEYS} {_SCORING}",
    "Stores the members that are in all of the sets.",
    arity=-4,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + counted_keys("RO access", 2),
)
def zinterstore(call: Call) -> None:
    _store_result(call, _INTERSECTION)


@command(
    f"ZDIFF {_KEYS} [WITHSCORES]",
    "Returns the members of the first set that are in no other.",
    arity=-3,
    flags=READONLY,
    keys=counted_keys("RO access"),
)
def zdiff(call: Call) -> None:
    _reply_result(call, _DIFFERENCE)


@command(
    f"ZDIFFSTORE destination {_KEYS}",
    "Stores the members of the first set that are in no other.",
    arity=-4,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update") + counted_keys("RO access", 2),
)
def zdiffstore(call: Call) -> None:
    _store_result(call, _DIFFERENCE)


@command(
    f"ZINTERCARD {_KEYS} [LIMIT limit]",
    "Counts the members that are in all of the sets.",
    arity=-3,
    flags=READONLY,
    keys=counted_keys("RO access"),
)
def zintercard(call: Call) -> None:
    call.reply.integer(len(_Operation(call, _CARDINALITY, False).result()[0]))

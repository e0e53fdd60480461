"""Sorted sets: unions, intersections and differences. A plain set counts as scores of 1."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.commands.common.effects import log_result
from shardkv.commands.zsets.replies import range_form, reply_records
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import counted_keys, key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, WRONG_TYPE, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_float, parse_int, parse_int_between
from shardkv.store.database import Database
from shardkv.store.types.set.indexed_set import IndexedSet
from shardkv.store.types.set.set import Set, as_set
from shardkv.store.types.zset.scored_range import FIRST, RangeBuilder, ScoredRange
from shardkv.store.types.zset.zset import SortedSet, as_zset, zset_of
from shardkv.store.value import SET, ZSET

command: Final = Family("sorted-set", "sortedset")

_UNION: Final = 0
_INTERSECTION: Final = 1
_DIFFERENCE: Final = 2
_CARDINALITY: Final = 3  # The size of the intersection, for ZINTERCARD.

_SUM: Final = 0
_MIN: Final = 1
_MAX: Final = 2
# COUNT is a sum in which every score is taken to be 1.
_AGGREGATES: Final = {b"SUM": _SUM, b"MIN": _MIN, b"MAX": _MAX, b"COUNT": _SUM}

_KEYS: Final = "numkeys key [key ...]"
_SCORING: Final = "[WEIGHTS weight [weight ...]] [AGGREGATE <SUM | MIN | MAX | COUNT>]"


@final
class _Source:
    """One input: a sorted set, a plain set, or a missing key."""

    def __init__(self, db: Database, name: bytes) -> None:
        self.weight = 1.0
        self._plain: Set | None = None
        self._sorted = SortedSet(db.limits)
        entry = db.entry(name)
        if entry is not None:
            content = entry.content
            if entry.kind == ZSET:
                self._sorted = as_zset(db.limits, content)
            elif entry.kind == SET:
                self._plain = as_set(db.limits, content)
            else:
                raise ReplyError(WRONG_TYPE)
        self.size: i64 = self._sorted.size() if self._plain is None else self._plain.size()

    def score(self, member: bytes) -> float | None:
        if self._plain is None:
            return self._sorted.score(member)
        return 1.0 if self._plain.has(member) else None

    def chunk(self, cursor: i64) -> tuple[ScoredRange, i64]:
        """Some records, and the next cursor, which is 0 at the end."""
        if self._plain is None:
            return self._sorted.chunk(cursor)
        members: list[bytes] = []
        cursor = self._plain.chunk(cursor, members)
        out = RangeBuilder()
        for member in members:
            out.add(1.0, member)
        return out.build(), cursor

    def members(self) -> list[bytes]:
        return self._sorted.members() if self._plain is None else self._plain.members()


@final
class _SourceReader:
    """Each `advance` brings the next member of a source, and its score before weighting."""

    def __init__(self, source: _Source) -> None:
        self.member = b""
        self.score = 0.0
        self._source = source
        self._chunk, self._cursor = source.chunk(0)
        self._position: i64 = FIRST
        self._unread = self._chunk.size

    def advance(self) -> bool:
        while self._unread == 0:
            if self._cursor == 0:
                return False
            self._chunk, self._cursor = self._source.chunk(self._cursor)
            self._position = FIRST
            self._unread = self._chunk.size
        self.score, self.member, self._position = self._chunk.read(self._position)
        self._unread -= 1
        return True


def _size(source: _Source) -> int:
    return source.size


def _zero_if_nan(score: float) -> float:
    return score if score == score else 0.0


@final
class _Operation:
    """Parses `numkeys key [key ...] [option ...]`, and computes the result."""

    def __init__(self, call: Call, kind: i64, stores: bool) -> None:
        args = call.args[1:] if stores else call.args
        count = parse_int(args[0])
        if count < 1:
            name = call.command.name
            raise ReplyError(b"ERR at least 1 input key is needed for '%b' command" % name)
        if count >= len(args):
            raise ReplyError(SYNTAX)
        self.with_scores = False
        self.counts = False
        self.names_count = False  # Even a COUNT that a later AGGREGATE overrides needs Redis 8.8.
        self._kind = kind
        self._aggregate: i64 = _SUM
        self._limit: i64 = 0
        self._sources = [_Source(call.db, name) for name in args[1 : count + 1]]
        self._parse_options(args, count + 1, stores)

    def result(self) -> ScoredRange:
        """The resulting members, not yet sorted."""
        if self._kind == _DIFFERENCE:
            return self._difference()
        # Smallest first, which also fixes the order in which scores are summed.
        self._sources.sort(key=_size)
        return self._union() if self._kind == _UNION else self._intersection()

    def _parse_options(self, args: list[bytes], at: i64, stores: bool) -> None:
        scoring = self._kind in (_UNION, _INTERSECTION)
        counting = self._kind == _CARDINALITY
        while at < len(args):
            option = upper_case(args[at])
            at += 1
            left = len(args) - at
            if option == b"WEIGHTS" and scoring and left >= len(self._sources):
                for source in self._sources:
                    source.weight = parse_float(args[at], b"ERR weight value is not a float")
                    at += 1
            elif (
                option == b"AGGREGATE" and scoring and left and upper_case(args[at]) in _AGGREGATES
            ):
                self._aggregate = _AGGREGATES[upper_case(args[at])]
                self.counts = upper_case(args[at]) == b"COUNT"
                self.names_count = self.names_count or self.counts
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

    def _weighted(self, score: float, source: _Source) -> float:
        return source.weight if self.counts else score * source.weight

    def _combine(self, total: float, score: float) -> float:
        if self._aggregate == _SUM:
            return _zero_if_nan(total + score)
        wins = score < total if self._aggregate == _MIN else score > total
        return score if wins else total

    def _union(self) -> ScoredRange:
        seen = IndexedSet(self._sources[-1].size)
        totals = vec[float]()
        for source in self._sources:
            reader = _SourceReader(source)
            while reader.advance():
                score = _zero_if_nan(self._weighted(reader.score, source))
                place = seen.add_or_find(reader.member)
                if place == len(totals):
                    totals = append(totals, score)
                else:
                    totals[place] = self._combine(totals[place], score)
        out = RangeBuilder()
        for place in range(len(totals)):
            out.add(totals[place], seen.members[place])
        return out.build()

    def _intersection(self) -> ScoredRange:
        smallest = self._sources[0]
        others = self._sources[1:]
        out = RangeBuilder()
        reader = _SourceReader(smallest)
        while reader.advance():
            total = _zero_if_nan(self._weighted(reader.score, smallest))
            for source in others:
                score = source.score(reader.member)
                if score is None:
                    break
                total = self._combine(total, self._weighted(score, source))
            else:
                out.add(total, reader.member)
                if out.size == self._limit:
                    break
        return out.build()

    def _difference(self) -> ScoredRange:
        first = self._sources[0]
        # Small sources are merged into one Python set, and large ones are probed for each member.
        # That is fast both for many sets and for huge ones.
        asked: list[_Source] = []
        listed: set[bytes] = set()
        for source in self._sources[1:]:
            if source.size * 2 < first.size:
                listed.update(source.members())
            else:
                asked.append(source)
        out = RangeBuilder()
        reader = _SourceReader(first)
        while reader.advance():
            for source in asked:
                if source.score(reader.member) is not None:
                    break
            else:
                if len(listed) == 0 or reader.member not in listed:
                    out.add(reader.score, reader.member)
        return out.build()


def _reply_result(call: Call, kind: i64) -> None:
    operation = _Operation(call, kind, False)
    form = range_form(call.reply, operation.with_scores)
    reply_records(call.reply, operation.result().in_order(), form)


def _store_result(call: Call, kind: i64) -> None:
    operation = _Operation(call, kind, True)
    result = zset_of(call.db.limits, operation.result().in_order())
    call.db.replace(call.args[0], result, call.command.name)
    if operation.names_count:
        log_result(call, call.args[0])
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
    call.reply.integer(_Operation(call, _CARDINALITY, False).result().size)

"""Sorted sets: adding, removing, looking up, sampling and scanning members."""

import math
from typing import Final, cast

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.commands.common.sampling import draw, parse_draw
from shardkv.commands.common.scanning import ScanOptions, parse_cursor, reply_scan
from shardkv.commands.zsets.replies import range_form, reply_records, reply_score
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.keywords import Keywords
from shardkv.protocol.numbers import format_double, parse_float
from shardkv.store.types.zset.scored_range import RangeBuilder, ScoredRange
from shardkv.store.types.zset.zset import SortedSet, find_zset, zset_or_new

command: Final = Family("sorted-set", "sortedset")

NX: Final = 1
XX: Final = 2
CH: Final = 4
_GT: Final = 8
_LT: Final = 16
_INCR: Final = 32
_OPTIONS: Final = Keywords(
    {b"NX": NX, b"XX": XX, b"CH": CH, b"GT": _GT, b"LT": _LT, b"INCR": _INCR}
)


def parse_add_options(args: list[bytes], allowed: i64) -> tuple[i64, i64]:
    """The options that follow the key, and the index of the first argument after them."""
    options: i64 = 0
    at: i64 = 1
    while at < len(args):
        option = _OPTIONS.number_of(args[at])
        if option & allowed == 0:
            break
        options |= option
        at += 1
    return options, at


def add_members(call: Call, options: i64, scores: vec[float], first: i64, stride: i64) -> None:
    """Do ZADD's work and reply. The members are every `stride`th argument from `first`."""
    args = call.args
    zset = zset_or_new(call.db, args[0])
    if zset.size() == 0:
        zset.reserve(len(scores))
    added: i64 = 0
    moved: i64 = 0
    score = 0.0
    accepted = False
    for number in range(i64(len(scores))):
        member = args[first + number * stride]
        score = scores[number]
        old = zset.score(member)
        if old is None:
            if options & XX:
                continue
            zset.add(member, score)
            added += 1
        else:
            if options & NX:
                continue
            if options & _INCR:
                score += old
                if math.isnan(score):
                    raise ReplyError(b"ERR resulting score is not a number (NaN)")
            if (options & _GT and score <= old) or (options & _LT and score >= old):
                continue
            if score != old:
                zset.move(member, old, score)
                moved += 1
        accepted = True
    if added + moved:
        call.db.changed(args[0], zset, b"zincr" if options & _INCR else b"zadd", added + moved)
    if options & _INCR:
        reply_score(call.reply, score if accepted else None)
    else:
        call.reply.integer(added + moved if options & CH else added)


def _add(call: Call, implied: i64) -> None:
    args = call.args
    options, first = parse_add_options(args, -1)
    options |= implied
    end: i64 = len(args)
    if first == end or (end - first) & 1:
        raise ReplyError(SYNTAX)
    if options & NX and options & XX:
        raise ReplyError(b"ERR XX and NX options at the same time are not compatible")
    exclusive = options & (NX | _GT | _LT)
    if exclusive & (exclusive - 1):
        raise ReplyError(b"ERR GT, LT, and/or NX options at the same time are not compatible")
    if options & _INCR and end - first > 2:
        raise ReplyError(b"ERR INCR option supports a single increment-element pair")
    scores = vec[float]([parse_float(args[at]) for at in range(first, end, 2)])
    add_members(call, options, scores, first + 1, 2)


@command(
    "ZADD key [NX | XX] [GT | LT] [CH] [INCR] score member [score member ...]",
    "Adds members to a sorted set, or changes their scores.",
    arity=-4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def zadd(call: Call) -> None:
    _add(call, 0)


@command(
    "ZINCRBY key increment member",
    "Adds to a member's score, which starts at zero.",
    arity=4,
    flags=WRITE | GROWS | FAST,
    keys=key("RW access update"),
)
def zincrby(call: Call) -> None:
    _add(call, _INCR)


@command(
    "ZREM key member [member ...]",
    "Removes members from a sorted set.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def zrem(call: Call) -> None:
    args = call.args
    zset = zset_or_new(call.db, args[0])
    removed: i64 = 0
    for at in range(1, len(args)):
        if zset.remove(args[at]):
            removed += 1
    if removed:
        call.db.changed(args[0], zset, b"zrem", removed)
    call.reply.integer(removed)


@command(
    "ZCARD key", "Counts a sorted set's members.", arity=2, flags=READONLY | FAST, keys=key("RO")
)
def zcard(call: Call) -> None:
    zset = find_zset(call.db, call.args[0])
    call.reply.integer(i64(0) if zset is None else zset.size())


@command(
    "ZSCORE key member",
    "Returns a member's score.",
    arity=3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zscore(call: Call) -> None:
    reply_score(call.reply, zset_or_new(call.db, call.args[0]).score(call.args[1]))


@command(
    "ZMSCORE key member [member ...]",
    "Returns the scores of several members.",
    arity=-3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zmscore(call: Call) -> None:
    args = call.args
    zset = zset_or_new(call.db, args[0])
    call.reply.array(len(args) - 1)
    for at in range(1, len(args)):
        reply_score(call.reply, zset.score(args[at]))


def _reply_rank(call: Call, reverse: bool) -> None:
    args = call.args
    reply = call.reply
    if len(args) > 3:
        raise wrong_arity(call.command.name)
    with_score = len(args) == 3
    if with_score and upper_case(args[2]) != b"WITHSCORE":
        raise ReplyError(SYNTAX)
    zset = zset_or_new(call.db, args[0])
    rank = zset.rank(args[1])
    if rank < 0:
        if with_score:
            reply.null_array()
        else:
            reply.null()
        return
    if with_score:
        reply.array(2)
    reply.integer(zset.size() - 1 - rank if reverse else rank)
    if with_score:
        reply_score(reply, zset.score(args[1]))


@command(
    "ZRANK key member [WITHSCORE]",
    "Returns a member's position, counting from the lowest score.",
    arity=-3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zrank(call: Call) -> None:
    _reply_rank(call, False)


@command(
    "ZREVRANK key member [WITHSCORE]",
    "Returns a member's position, counting from the highest score.",
    arity=-3,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def zrevrank(call: Call) -> None:
    _reply_rank(call, True)


def _with_scores(zset: SortedSet, members: list[bytes]) -> ScoredRange:
    """Pair members with their scores. They must all exist, and each is looked up only once."""
    scores = {member: cast(float, zset.score(member)) for member in set(members)}
    out = RangeBuilder()
    for member in members:
        out.add(scores[member], member)
    return out.build()


@command(
    "ZRANDMEMBER key [count [WITHSCORES]]",
    "Returns members chosen by chance; a negative count allows repeats.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def zrandmember(call: Call) -> None:
    args = call.args
    if len(args) == 1:
        zset = find_zset(call.db, args[0])
        call.reply.bulk_or_null(None if zset is None else zset.random_member())
        return
    count, with_scores = parse_draw(args, b"WITHSCORES")
    zset = find_zset(call.db, args[0])
    if zset is None:
        call.reply.array(0)
        return
    members = draw(count, zset.size(), zset.random_member, zset.members)
    if with_scores:
        reply_records(call.reply, _with_scores(zset, members), range_form(call.reply, True))
    else:
        call.reply.bulk_array(members)


@command(
    "ZSCAN key cursor [MATCH pattern] [COUNT count] [NOSCORES]",
    "Returns some members with their scores, and a cursor for the next call.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def zscan(call: Call) -> None:
    cursor = parse_cursor(call.args[1])
    zset = find_zset(call.db, call.args[0])
    items: list[bytes] = []
    if zset is None:
        reply_scan(call.reply, 0, items)
        return
    options = ScanOptions(call.args[2:], b"NOSCORES")
    members: list[bytes] = []
    scores: list[float] = []
    cursor = zset.scan(cursor, options.count, members, scores)
    for at in range(len(members)):
        if options.accepts(members[at]):
            items.append(members[at])
            if not options.names_only:
                items.append(format_double(scores[at]))
    reply_scan(call.reply, cursor, items)

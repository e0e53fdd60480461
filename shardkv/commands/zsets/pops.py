"""Sorted sets: taking members from either end, with or without waiting."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.arguments import parse_multi_pop
from shardkv.commands.zsets.replies import PAIRED, SCORED, reply_records
from shardkv.engine.blocking import block, parse_timeout
from shardkv.engine.call import Call
from shardkv.engine.command import BLOCKING, FAST, WRITE
from shardkv.engine.keyspec import counted_keys, key, key_range
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NOT_POSITIVE, SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int_between
from shardkv.store.types.zset.scored_range import FIRST, ScoredRange
from shardkv.store.types.zset.zset import find_zset
from shardkv.store.value import ZSET

command: Final = Family("sorted-set", "sortedset")

_ACCESS: Final = "RW access delete"


def _take(call: Call, name: bytes, lowest: bool, most: int, has_count: bool) -> ScoredRange:
    """Remove up to `most` members from one end. Every form is logged as a plain pop."""
    zset = find_zset(call.db, name)
    if zset is None or most == 0:
        return ScoredRange()
    size = zset.size()
    count: i64 = min(most, int(size))
    start: i64 = i64(0) if lowest else size - count
    taken = zset.take(start, start + count)
    call.db.changed(name, zset, b"zpopmin" if lowest else b"zpopmax", count)
    if call.is_logging():
        effect = [name, format_int(count)] if has_count else [name]
        call.log(b"ZPOPMIN" if lowest else b"ZPOPMAX", effect)
    return taken


def _pop(call: Call, lowest: bool) -> None:
    args = call.args
    if len(args) > 2:
        raise ReplyError(SYNTAX)
    counted = len(args) == 2
    count = parse_int_between(args[1], 0, INT64_MAX, NOT_POSITIVE) if counted else 1
    taken = _take(call, args[0], lowest, count, counted)
    reply_records(call.reply, taken, PAIRED if counted and call.reply.resp3 else SCORED, not lowest)


def _pop_or_wait(call: Call, lowest: bool) -> None:
    deadline = parse_timeout(call, call.args[-1])
    names = call.args[:-1]
    for name in names:
        taken = _take(call, name, lowest, 1, False)
        if taken.size:
            call.reply.array(3)
            call.reply.bulk(name)
            taken.reply_member(call.reply, FIRST)
            call.reply.double(taken.score(FIRST))
            return
    if not block(call, names, ZSET, deadline):
        call.reply.null_array()


def _pop_from_first(call: Call, names: list[bytes], lowest: bool, count: int) -> bool:
    """Reply as ZMPOP does, unless every key is missing."""
    for name in names:
        taken = _take(call, name, lowest, count, True)
        if taken.size:
            call.reply.array(2)
            call.reply.bulk(name)
            reply_records(call.reply, taken, PAIRED, not lowest)
            return True
    return False


@command(
    "ZPOPMIN key [count]",
    "Removes and returns the members with the lowest scores.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key(_ACCESS),
)
def zpopmin(call: Call) -> None:
    _pop(call, True)


@command(
    "ZPOPMAX key [count]",
    "Removes and returns the members with the highest scores.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key(_ACCESS),
)
def zpopmax(call: Call) -> None:
    _pop(call, False)


@command(
    "BZPOPMIN key [key ...] timeout",
    "Pops the lowest member of the first sorted set that exists, waiting for one if need be.",
    arity=-3,
    flags=WRITE | FAST | BLOCKING,
    keys=key_range(_ACCESS, 1, -2),
)
def bzpopmin(call: Call) -> None:
    _pop_or_wait(call, True)


@command(
    "BZPOPMAX key [key ...] timeout",
    "Pops the highest member of the first sorted set that exists, waiting for one if need be.",
    arity=-3,
    flags=WRITE | FAST | BLOCKING,
    keys=key_range(_ACCESS, 1, -2),
)
def bzpopmax(call: Call) -> None:
    _pop_or_wait(call, False)


@command(
    "ZMPOP numkeys key [key ...] <MIN | MAX> [COUNT count]",
    "Pops members from one end of the first sorted set that exists.",
    arity=-4,
    flags=WRITE,
    keys=counted_keys(_ACCESS),
)
def zmpop(call: Call) -> None:
    names, lowest, count = parse_multi_pop(call.args, b"MIN", b"MAX")
    if not _pop_from_first(call, names, lowest, count):
        call.reply.null_array()


@command(
    "BZMPOP timeout numkeys key [key ...] <MIN | MAX> [COUNT count]",
    "Pops members from one end of the first sorted set that exists, waiting for one if need be.",
    arity=-5,
    flags=WRITE | BLOCKING,
    keys=counted_keys(_ACCESS, 2),
)
def bzmpop(call: Call) -> None:
    names, lowest, count = parse_multi_pop(call.args[1:], b"MIN", b"MAX")
    deadline = parse_timeout(call, call.args[0])
    if not _pop_from_first(call, names, lowest, count) and not block(call, names, ZSET, deadline):
        call.reply.null_array()

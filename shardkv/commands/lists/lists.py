"""Lists: reading, and editing by position or content. Pushes and pops are in push_pop.py."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.arguments import clamp_range, parse_end
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NO_SUCH_KEY, SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between
from shardkv.store.types.list.list import List, find_list

command: Final = Family("list", "list")

_ZERO_RANK: Final = (
    b"ERR RANK can't be zero: use 1 to start from the first match, 2 from the second ... "
    b"or use negative to start from the end of the list"
)


@command("LLEN key", "Returns a list's length.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def llen(call: Call) -> None:
    items = find_list(call.db, call.args[0])
    call.reply.integer(i64(0) if items is None else items.size())


@command(
    "LRANGE key start stop",
    "Returns the items between two indexes, both included.",
    arity=4,
    flags=READONLY,
    keys=key("RO access"),
)
def lrange(call: Call) -> None:
    first = parse_int(call.args[1])
    last = parse_int(call.args[2])
    items = find_list(call.db, call.args[0])
    if items is None:
        call.reply.array(0)
        return
    start, stop = clamp_range(first, last, items.size())
    call.reply.array(stop - start)
    items.write_range(call.reply.buffer, start, stop)


@command(
    "LTRIM key start stop",
    "Keeps only the items between two indexes, both included.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete"),
)
def ltrim(call: Call) -> None:
    name = call.args[0]
    first = parse_int(call.args[1])
    last = parse_int(call.args[2])
    items = find_list(call.db, name)
    if items is not None:
        size = items.size()
        start, stop = clamp_range(first, last, size)
        items.drop(size - stop, False)
        items.drop(start, True)
        call.db.changed(name, items, b"ltrim", size - items.size())
    call.reply.ok()


def _position(items: List, text: bytes) -> i64:
    """The position that an index means, or -1 if that is outside the list."""
    size: int = items.size()
    index = parse_int(text)
    if index < 0:
        index += size
    return index if 0 <= index < size else -1


@command(
    "LINDEX key index",
    "Returns the item at an index.",
    arity=3,
    flags=READONLY,
    keys=key("RO access"),
)
def lindex(call: Call) -> None:
    items = find_list(call.db, call.args[0])
    if items is None:
        call.reply.null()
        return
    position = _position(items, call.args[1])
    call.reply.bulk_or_null(None if position < 0 else items.item(position))


@command(
    "LSET key index element",
    "Replaces the item at an index.",
    arity=4,
    flags=WRITE | GROWS,
    keys=key("RW update"),
)
def lset(call: Call) -> None:
    name, index, item = call.args
    items = find_list(call.db, name)
    if items is None:
        raise ReplyError(NO_SUCH_KEY)
    position = _position(items, index)
    if position < 0:
        raise ReplyError(b"ERR index out of range")
    items.replace(position, item)
    call.db.changed(name, items, b"lset")
    call.reply.ok()


@command(
    "LINSERT key <BEFORE | AFTER> pivot element",
    "Inserts an item beside the first that equals the pivot.",
    arity=5,
    flags=WRITE | GROWS,
    keys=key("RW insert"),
)
def linsert(call: Call) -> None:
    name, side, pivot, item = call.args
    before = parse_end(side, b"BEFORE", b"AFTER")
    items = find_list(call.db, name)
    if items is None:
        call.reply.integer(0)
        return
    found = items.positions(pivot, True, 1, items.size())
    if not found:
        call.reply.integer(-1)
        return
    items.insert(found[0] if before else found[0] + 1, item)
    call.db.changed(name, items, b"linsert")
    call.reply.integer(items.size())


@command(
    "LREM key count element",
    "Removes copies of an item: all, the first few or, for a negative count, the last few.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete"),
)
def lrem(call: Call) -> None:
    name, count_text, item = call.args
    count = parse_int_between(count_text, -INT64_MAX, INT64_MAX)
    items = find_list(call.db, name)
    removed: i64 = 0
    if items is not None:
        removed = items.remove(item, count >= 0, abs(count) or int(items.size()))
        if removed:
            call.db.changed(name, items, b"lrem", removed)
    call.reply.integer(removed)


def _parse_search(args: list[bytes]) -> tuple[int, int, int]:
    """LPOS's rank, count (-1 if not given) and greatest number of items to look at."""
    rank = 1
    count = -1
    reach = 0
    for at in range(2, len(args), 2):
        option = args[at].upper() if at + 1 < len(args) else b""
        if option == b"RANK":
            rank = parse_int_between(args[at + 1], -INT64_MAX, INT64_MAX)
            if rank == 0:
                raise ReplyError(_ZERO_RANK)
        elif option == b"COUNT":
            count = parse_int_between(args[at + 1], 0, INT64_MAX, b"ERR COUNT can't be negative")
        elif option == b"MAXLEN":
            reach = parse_int_between(args[at + 1], 0, INT64_MAX, b"ERR MAXLEN can't be negative")
        else:
            raise ReplyError(SYNTAX)
    return rank, count, reach


@command(
    "LPOS key element [RANK rank] [COUNT num-matches] [MAXLEN len]",
    "Returns the indexes at which an item is found.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def lpos(call: Call) -> None:
    rank, count, reach = _parse_search(call.args)
    items = find_list(call.db, call.args[0])
    found: list[int] = []
    if items is not None:
        size: int = items.size()
        skipped = abs(rank) - 1
        wanted = 1 if count < 0 else count or size
        found = items.positions(call.args[1], rank > 0, skipped + wanted, reach or size)[skipped:]
    if count >= 0:
        call.reply.array(len(found))
    elif not found:
        call.reply.null()
    for position in found:
        call.reply.integer(position)

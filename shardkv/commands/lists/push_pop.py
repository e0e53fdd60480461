"""Lists as queues: pushing, popping and moving items, at once or when some arrive."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.arguments import parse_end, parse_multi_pop
from shardkv.engine.blocking import block, parse_timeout
from shardkv.engine.call import Call
from shardkv.engine.command import BLOCKING, FAST, GROWS, WRITE
from shardkv.engine.keyspec import counted_keys, key, key_range
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NOT_POSITIVE, wrong_arity
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int_between
from shardkv.store.types.list.list import List, find_list, list_or_new
from shardkv.store.value import LIST

command: Final = Family("list", "list")

_LEFT: Final = True
_RIGHT: Final = False
_TAKEN_FROM: Final = "RW access delete"
_MOVE_KEYS: Final = key(_TAKEN_FROM) + key("RW insert", 2)


def _push(call: Call, items: List | None, left: bool) -> None:
    if items is None:
        call.reply.integer(0)
        return
    args = call.args
    words: i64 = len(args)
    items.push_all(args, 1, left)
    call.db.changed(args[0], items, b"lpush" if left else b"rpush", words - 1)
    call.reply.integer(items.size())


@command(
    "LPUSH key element [element ...]",
    "Adds items at the head of a list.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def lpush(call: Call) -> None:
    _push(call, list_or_new(call.db, call.args[0]), _LEFT)


@command(
    "RPUSH key element [element ...]",
    "Adds items at the tail of a list.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def rpush(call: Call) -> None:
    _push(call, list_or_new(call.db, call.args[0]), _RIGHT)


@command(
    "LPUSHX key element [element ...]",
    "Adds items at the head of a list that exists.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def lpushx(call: Call) -> None:
    _push(call, find_list(call.db, call.args[0]), _LEFT)


@command(
    "RPUSHX key element [element ...]",
    "Adds items at the tail of a list that exists.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def rpushx(call: Call) -> None:
    _push(call, find_list(call.db, call.args[0]), _RIGHT)


def _take(call: Call, name: bytes, items: List, left: bool, count: int) -> int:
    """Pop up to `count` items into the reply, with no array header. Returns how many."""
    taken = min(count, int(items.size()))
    for _item in range(taken):
        call.reply.bulk(items.pop(left))
    if taken:
        call.db.changed(name, items, b"lpop" if left else b"rpop", taken)
    return taken


def _take_array(call: Call, name: bytes, items: List, left: bool, count: int) -> int:
    call.reply.array(min(count, int(items.size())))
    return _take(call, name, items, left, count)


def _pop(call: Call, left: bool) -> None:
    args = call.args
    if len(args) > 2:
        raise wrong_arity(call.command.name)
    counted = len(args) == 2
    count = parse_int_between(args[1], 0, INT64_MAX, NOT_POSITIVE) if counted else 1
    items = find_list(call.db, args[0])
    if items is None and counted:
        call.reply.null_array()
    elif items is None:
        call.reply.null()
    elif counted:
        _take_array(call, args[0], items, left, count)
    else:
        _take(call, args[0], items, left, 1)


@command(
    "LPOP key [count]",
    "Removes and returns items from the head of a list.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key(_TAKEN_FROM),
)
def lpop(call: Call) -> None:
    _pop(call, _LEFT)


@command(
    "RPOP key [count]",
    "Removes and returns items from the tail of a list.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key(_TAKEN_FROM),
)
def rpop(call: Call) -> None:
    _pop(call, _RIGHT)


def _pop_first(call: Call, names: list[bytes], left: bool, count: int | None) -> bool:
    """Pop from the first of the lists that exists, and reply with its name and what was popped."""
    for name in names:
        items = find_list(call.db, name)
        if items is None:
            continue
        call.reply.array(2)
        call.reply.bulk(name)
        if count is None:
            _take(call, name, items, left, 1)
            effect = [name]
        else:
            effect = [name, format_int(_take_array(call, name, items, left, count))]
        call.log(b"LPOP" if left else b"RPOP", effect)
        return True
    return False


def _pop_or_wait(
    call: Call, names: list[bytes], left: bool, count: int | None, timeout: bytes
) -> None:
    deadline = parse_timeout(call, timeout)
    if not _pop_first(call, names, left, count) and not block(call, names, LIST, deadline):
        call.reply.null_array()


@command(
    "BLPOP key [key ...] timeout",
    "Pops the head of the first list that has items, waiting for one if need be.",
    arity=-3,
    flags=WRITE | BLOCKING,
    keys=key_range(_TAKEN_FROM, 1, -2),
)
def blpop(call: Call) -> None:
    _pop_or_wait(call, call.args[:-1], _LEFT, None, call.args[-1])


@command(
    "BRPOP key [key ...] timeout",
    "Pops the tail of the first list that has items, waiting for one if need be.",
    arity=-3,
    flags=WRITE | BLOCKING,
    keys=key_range(_TAKEN_FROM, 1, -2),
)
def brpop(call: Call) -> None:
    _pop_or_wait(call, call.args[:-1], _RIGHT, None, call.args[-1])


@command(
    "LMPOP numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
    "Pops items from the first list that has any.",
    arity=-4,
    flags=WRITE,
    keys=counted_keys(_TAKEN_FROM),
)
def lmpop(call: Call) -> None:
    names, left, count = parse_multi_pop(call.args, b"LEFT", b"RIGHT")
    if not _pop_first(call, names, left, count):
        call.reply.null_array()


@command(
    "BLMPOP timeout numkeys key [key ...] <LEFT | RIGHT> [COUNT count]",
    "Pops items from the first list that has any, waiting for one if need be.",
    arity=-5,
    flags=WRITE | BLOCKING,
    keys=counted_keys(_TAKEN_FROM, 2),
)
def blmpop(call: Call) -> None:
    names, left, count = parse_multi_pop(call.args[1:], b"LEFT", b"RIGHT")
    _pop_or_wait(call, names, left, count, call.args[0])


def _is_left(word: bytes) -> bool:
    return parse_end(word, b"LEFT", b"RIGHT")


def _move(call: Call, from_left: bool, to_left: bool) -> bool:
    """Move an item and reply with it. False, with no reply, if the source is missing."""
    source_name = call.args[0]
    target_name = call.args[1]
    source = find_list(call.db, source_name)
    if source is None:
        return False
    target = source if target_name == source_name else list_or_new(call.db, target_name)
    item = source.pop(from_left)
    target.push(item, to_left)
    call.db.changed(target_name, target, b"lpush" if to_left else b"rpush", 0)
    call.db.changed(source_name, source, b"lpop" if from_left else b"rpop")
    call.reply.bulk(item)
    return True


def _move_or_wait(call: Call, from_left: bool, to_left: bool, logged_as: bytes) -> None:
    deadline = parse_timeout(call, call.args[-1])
    if _move(call, from_left, to_left):
        call.log(logged_as, call.args[:-1])
    elif not block(call, call.args[:1], LIST, deadline):
        call.reply.null()


@command(
    "LMOVE source destination <LEFT | RIGHT> <LEFT | RIGHT>",
    "Moves an item from an end of one list to an end of another.",
    arity=5,
    flags=WRITE | GROWS,
    keys=_MOVE_KEYS,
)
def lmove(call: Call) -> None:
    if not _move(call, _is_left(call.args[2]), _is_left(call.args[3])):
        call.reply.null()


@command(
    "BLMOVE source destination <LEFT | RIGHT> <LEFT | RIGHT> timeout",
    "Moves an item from one list to another, waiting for one if need be.",
    arity=6,
    flags=WRITE | GROWS | BLOCKING,
    keys=_MOVE_KEYS,
)
def blmove(call: Call) -> None:
    _move_or_wait(call, _is_left(call.args[2]), _is_left(call.args[3]), b"LMOVE")


@command(
    "RPOPLPUSH source destination",
    "Moves the tail of one list to the head of another.",
    arity=3,
    flags=WRITE | GROWS,
    keys=_MOVE_KEYS,
)
def rpoplpush(call: Call) -> None:
    if not _move(call, _RIGHT, _LEFT):
        call.reply.null()


@command(
    "BRPOPLPUSH source destination timeout",
    "Moves the tail of one list to the head of another, waiting for one if need be.",
    arity=4,
    flags=WRITE | GROWS | BLOCKING,
    keys=_MOVE_KEYS,
)
def brpoplpush(call: Call) -> None:
    _move_or_wait(call, _RIGHT, _LEFT, b"RPOPLPUSH")

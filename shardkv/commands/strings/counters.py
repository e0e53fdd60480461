"""Strings as numbers."""

from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NOT_FLOAT, ReplyError
from shardkv.protocol.long_double import add_long_doubles
from shardkv.protocol.numbers import INT64_MIN, fits_int64, format_int, parse_int
from shardkv.store.database import KEEP_DEADLINE

command: Final = Family("string", "string")

_FLAGS: Final = WRITE | GROWS | FAST
_KEY: Final = key("RW access update")


@command("INCR key", "Adds one to an integer.", arity=2, flags=_FLAGS, keys=_KEY)
def incr(call: Call) -> None:
    _add(call, 1)


@command("DECR key", "Takes one from an integer.", arity=2, flags=_FLAGS, keys=_KEY)
def decr(call: Call) -> None:
    _add(call, -1)


@command("INCRBY key increment", "Adds to an integer.", arity=3, flags=_FLAGS, keys=_KEY)
def incrby(call: Call) -> None:
    _add(call, parse_int(call.args[1]))


@command("DECRBY key decrement", "Takes from an integer.", arity=3, flags=_FLAGS, keys=_KEY)
def decrby(call: Call) -> None:
    decrement = parse_int(call.args[1])
    if decrement == INT64_MIN:
        raise ReplyError(b"ERR decrement would overflow")
    _add(call, -decrement)


def _add(call: Call, increment: int) -> None:
    name = call.args[0]
    current = call.db.string(name)
    total = increment if current is None else parse_int(current) + increment
    if not fits_int64(total):
        raise ReplyError(b"ERR increment or decrement would overflow")
    call.db.set_string(name, format_int(total), b"incrby", KEEP_DEADLINE)
    call.reply.integer(total)


@command("INCRBYFLOAT key increment", "Adds to a decimal number.", arity=3, flags=_FLAGS, keys=_KEY)
def incrbyfloat(call: Call) -> None:
    name, increment = call.args
    current = call.db.string(name)
    total = add_long_doubles(b"0" if current is None else current, increment, NOT_FLOAT)
    call.db.set_string(name, total, b"incrbyfloat", KEEP_DEADLINE)
    call.log(b"SET", [name, total, b"KEEPTTL"])
    call.reply.bulk(total)

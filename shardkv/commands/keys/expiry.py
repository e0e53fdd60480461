"""Setting, reading and removing the deadlines of keys."""

from typing import Final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.command import FAST, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.keywords import Keywords
from shardkv.protocol.numbers import fits_int64, format_int, parse_int
from shardkv.store.value import MISSING, NO_DEADLINE

command: Final = Family("generic", "keyspace")

SECONDS: Final = 1000
MILLISECONDS: Final = 1
TIMES: Final = "EX seconds | PX milliseconds | EXAT unix-time-seconds | PXAT unix-time-milliseconds"

_NX: Final = 1
_XX: Final = 2
_GT: Final = 4
_LT: Final = 8
_CONDITIONS: Final = Keywords({b"NX": _NX, b"XX": _XX, b"GT": _GT, b"LT": _LT})


def parse_deadline(call: Call, text: bytes, unit: i64, since: i64, positive: bool) -> i64:
    """The absolute deadline that is `text` units after `since`. It is never NO_DEADLINE."""
    span = parse_int(text) * int(unit)
    deadline = span + int(since)
    if (positive and span <= 0) or not fits_int64(span) or not fits_int64(deadline):
        raise ReplyError(b"ERR invalid expire time in '" + call.command.name + b"' command")
    return deadline if deadline else -1


def expire_at(call: Call, name: bytes, deadline: i64) -> None:
    """Give a key that exists its deadline, or delete it if that has passed."""
    db = call.db
    if db.execution.has_passed(deadline):
        db.delete(name)
        call.log(b"DEL", [name])
    else:
        db.set_deadline(name, max(deadline, i64(1)))
        if call.is_logging():
            call.log(b"PEXPIREAT", [name, format_int(deadline)])


@command(
    "EXPIRE key seconds [NX | XX | GT | LT]",
    "Has a key expire after some seconds.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def expire(call: Call) -> None:
    _expire(call, SECONDS, call.db.execution.now)


@command(
    "PEXPIRE key milliseconds [NX | XX | GT | LT]",
    "Has a key expire after some milliseconds.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def pexpire(call: Call) -> None:
    _expire(call, MILLISECONDS, call.db.execution.now)


@command(
    "EXPIREAT key unix-time-seconds [NX | XX | GT | LT]",
    "Has a key expire at a Unix time.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def expireat(call: Call) -> None:
    _expire(call, SECONDS, 0)


@command(
    "PEXPIREAT key unix-time-milliseconds [NX | XX | GT | LT]",
    "Has a key expire at a Unix time in milliseconds.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def pexpireat(call: Call) -> None:
    _expire(call, MILLISECONDS, 0)


def _expire(call: Call, unit: i64, since: i64) -> None:
    name = call.args[0]
    conditions = _parse_conditions(call.args[2:]) if len(call.args) > 2 else i64(0)
    deadline = parse_deadline(call, call.args[1], unit, since, False)
    current = call.db.deadline(name)
    if current == MISSING or not _allows(conditions, current, deadline):
        call.reply.integer(0)
    else:
        expire_at(call, name, deadline)
        call.reply.integer(1)


def _parse_conditions(options: list[bytes]) -> i64:
    conditions: i64 = 0
    for option in options:
        condition = _CONDITIONS.number_of(option)
        if condition == 0:
            raise ReplyError(b"ERR Unsupported option " + option.partition(b"\0")[0])
        conditions |= condition
    if conditions & _NX and conditions != _NX:
        raise ReplyError(b"ERR NX and XX, GT or LT options at the same time are not compatible")
    if conditions & _GT and conditions & _LT:
        raise ReplyError(b"ERR GT and LT options at the same time are not compatible")
    return conditions


def _allows(conditions: i64, current: i64, deadline: i64) -> bool:
    """Having no deadline counts as having the latest of all."""
    if current == NO_DEADLINE:
        return conditions & (_XX | _GT) == 0
    if conditions & _GT:
        return deadline > current
    if conditions & _LT:
        return deadline < current
    return conditions & _NX == 0


@command(
    "PERSIST key",
    "Removes a key's deadline.",
    arity=2,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def persist(call: Call) -> None:
    has_deadline = call.db.deadline(call.args[0]) > NO_DEADLINE
    if has_deadline:
        call.db.set_deadline(call.args[0], NO_DEADLINE)
    call.reply.integer(1 if has_deadline else 0)


@command(
    "TTL key",
    "Returns the seconds that a key has left.",
    arity=2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def ttl(call: Call) -> None:
    _report(call, SECONDS, call.db.execution.now)


@command(
    "PTTL key",
    "Returns the milliseconds that a key has left.",
    arity=2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def pttl(call: Call) -> None:
    _report(call, MILLISECONDS, call.db.execution.now)


@command(
    "EXPIRETIME key",
    "Returns a key's deadline as a Unix time.",
    arity=2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def expiretime(call: Call) -> None:
    _report(call, SECONDS, 0)


@command(
    "PEXPIRETIME key",
    "Returns a key's deadline as a Unix time in milliseconds.",
    arity=2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def pexpiretime(call: Call) -> None:
    _report(call, MILLISECONDS, 0)


def _report(call: Call, unit: i64, since: i64) -> None:
    deadline = call.db.deadline(call.args[0])
    if deadline == MISSING:
        call.reply.integer(-2)
    elif deadline == NO_DEADLINE:
        call.reply.integer(-1)
    else:
        span = max(deadline - since, i64(0))
        call.reply.integer(span // unit + i64(span % unit * 2 >= unit))

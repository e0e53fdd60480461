"""Storing and fetching whole strings."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.keys.expiry import MILLISECONDS, SECONDS, expire_at, parse_deadline
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key, key_range, varying_key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.numbers import format_int
from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.observers import GENERIC
from shardkv.store.prefetch import AHEAD
from shardkv.store.value import NO_DEADLINE

command: Final = Family("string", "string")

_NX: Final = 1 << 0
_XX: Final = 1 << 1
_GET: Final = 1 << 2
_KEEPTTL: Final = 1 << 3
_PERSIST: Final = 1 << 4
_EX: Final = 1 << 5
_PX: Final = 1 << 6
_EXAT: Final = 1 << 7
_PXAT: Final = 1 << 8
_TIMED: Final = _EX | _PX | _EXAT | _PXAT
_LIFETIMES: Final = _TIMED | _KEEPTTL | _PERSIST
_CONDITIONS: Final = _NX | _XX
_OPTIONS: Final = {
    b"NX": _NX,
    b"XX": _XX,
    b"GET": _GET,
    b"KEEPTTL": _KEEPTTL,
    b"PERSIST": _PERSIST,
    b"EX": _EX,
    b"PX": _PX,
    b"EXAT": _EXAT,
    b"PXAT": _PXAT,
}


@command("GET key", "Returns a string.", arity=2, flags=READONLY | FAST, keys=key("RO access"))
def get(call: Call) -> None:
    call.reply.bulk_or_null(call.db.string(call.args[0]))


def _set_access(args: list[bytes]) -> list[tuple[int, str]]:
    reads = any(option.upper() == b"GET" for option in args[2:])
    return [(1, "RW access update" if reads else "OW update")]


@command(
    "SET key value [NX | XX] [GET] [EX seconds | PX milliseconds | EXAT unix-time-seconds"
    " | PXAT unix-time-milliseconds | KEEPTTL]",
    "Stores a string, whatever the key held.",
    arity=-3,
    flags=WRITE | GROWS,
    keys=varying_key("RW access update", _set_access),
)
def set_(call: Call) -> None:
    args = call.args
    if len(args) == 2:
        call.db.set_string(args[0], args[1])
        call.reply.ok()
    else:
        _set_with_options(call, args[0], args[1])


def _set_with_options(call: Call, name: bytes, value: bytes) -> None:
    db = call.db
    options, time = _parse_options(call.args, 2, _PERSIST)
    deadline = _deadline(call, options, time) if options & _TIMED else i64(NO_DEADLINE)
    if options & _GET:
        call.reply.bulk_or_null(db.string(name, as_read=True))
    allowed = options & _CONDITIONS == 0 or db.exists(name) == (options & _XX != 0)
    if allowed and deadline:
        _set_until(call, name, value, deadline)
    elif allowed:
        db.set_string(name, value, b"set", KEEP_DEADLINE if options & _KEEPTTL else NO_DEADLINE)
    if options & _GET:
        return
    if allowed:
        call.reply.ok()
    else:
        call.reply.null()


def _parse_options(args: list[bytes], at: i64, refused: i64) -> tuple[i64, bytes]:
    """Parse the options from `at` on. Returns their bits, and the argument of EX or its like."""
    options: i64 = 0
    time = b""
    while at < len(args):
        option: i64 = _OPTIONS.get(args[at]) or _OPTIONS.get(args[at].upper(), 0)
        at += 1
        if option & ~refused == 0:
            raise ReplyError(SYNTAX)
        if option & _TIMED:
            if at == len(args):
                raise ReplyError(SYNTAX)
            time = args[at]
            at += 1
        options |= option
        # An option may be repeated, but it excludes the others of its group.
        if option & _CONDITIONS:
            refused |= _CONDITIONS ^ option
        elif option & _LIFETIMES:
            refused |= _LIFETIMES ^ option
    return options, time


def _deadline(call: Call, options: i64, time: bytes) -> i64:
    unit = SECONDS if options & (_EX | _EXAT) else MILLISECONDS
    since = call.db.execution.now if options & (_EX | _PX) else i64(0)
    return parse_deadline(call, time, unit, since, True)


def _set_until(call: Call, name: bytes, value: bytes, deadline: i64) -> None:
    call.db.set_string(name, value, b"set", deadline)
    call.db.notify(GENERIC, b"expire", name)
    if call.is_logging():
        call.log(b"SET", [name, value, b"PXAT", format_int(deadline)])


@command(
    "SETNX key value",
    "Stores a string unless the key exists.",
    arity=3,
    flags=WRITE | GROWS | FAST,
    keys=key("OW insert"),
)
def setnx(call: Call) -> None:
    msetnx(call)


@command(
    "SETEX key seconds value",
    "Stores a string that expires after some seconds.",
    arity=4,
    flags=WRITE | GROWS,
    keys=key("OW update"),
)
def setex(call: Call) -> None:
    name, time, value = call.args
    _set_until(call, name, value, _deadline(call, _EX, time))
    call.reply.ok()


@command(
    "PSETEX key milliseconds value",
    "Stores a string that expires after some milliseconds.",
    arity=4,
    flags=WRITE | GROWS,
    keys=key("OW update"),
)
def psetex(call: Call) -> None:
    name, time, value = call.args
    _set_until(call, name, value, _deadline(call, _PX, time))
    call.reply.ok()


@command(
    "GETEX key [EX seconds | PX milliseconds | EXAT unix-time-seconds"
    " | PXAT unix-time-milliseconds | PERSIST]",
    "Returns a string, and sets or removes its deadline.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key("RW access update"),
)
def getex(call: Call) -> None:
    db = call.db
    name = call.args[0]
    options, time = _parse_options(call.args, 1, ~_TIMED & ~_PERSIST)
    value = db.string(name, as_read=True)
    call.reply.bulk_or_null(value)
    if value is not None and options & _TIMED:
        expire_at(call, name, _deadline(call, options, time))
    elif options & _PERSIST and db.deadline(name) > NO_DEADLINE:
        db.set_deadline(name, NO_DEADLINE)
        call.log(b"PERSIST", [name])


@command(
    "GETDEL key",
    "Returns a string and deletes it.",
    arity=2,
    flags=WRITE | FAST | ALSO_READS,
    keys=key("RW access delete"),
)
def getdel(call: Call) -> None:
    get(call)
    call.db.delete(call.args[0])


@command(
    "GETSET key value",
    "Replaces a string and returns the old one.",
    arity=3,
    flags=WRITE | GROWS | FAST | ALSO_READS,
    keys=key("RW access update"),
)
def getset(call: Call) -> None:
    get(call)
    call.db.set_string(call.args[0], call.args[1])


@command(
    "MGET key [key ...]",
    "Returns several strings, with null for a key that holds none.",
    arity=-2,
    flags=READONLY | FAST,
    keys=key_range("RO access"),
)
def mget(call: Call) -> None:
    names = call.args
    call.reply.array(len(names))
    for at in range(i64(len(names))):
        if at & (AHEAD - 1) == 0:
            call.db.prefetch_keys(names, at)
        call.reply.bulk_or_null(string_or_none(call, names[at]))


def string_or_none(call: Call, name: bytes) -> bytes | None:
    """A key of another type counts as missing."""
    try:
        return call.db.string(name)
    except ReplyError:
        return None


@command(
    "MSET key value [key value ...]",
    "Stores several strings at once.",
    arity=-3,
    flags=WRITE | GROWS,
    keys=key_range("OW update", step=2),
)
def mset(call: Call) -> None:
    _set_pairs(call, False)
    call.reply.ok()


@command(
    "MSETNX key value [key value ...]",
    "Stores several strings, or none if any of the keys exists.",
    arity=-3,
    flags=WRITE | GROWS,
    keys=key_range("OW insert", step=2),
)
def msetnx(call: Call) -> None:
    call.reply.integer(1 if _set_pairs(call, True) else 0)


def _set_pairs(call: Call, only_new: bool) -> bool:
    args = call.args
    count: i64 = len(args)
    if count & 1:
        raise wrong_arity(call.command.name)
    if only_new:
        for at in range(i64(0), count, 2):
            if call.db.exists(args[at]):
                return False
    for at in range(i64(0), count, 2):
        call.db.set_string(args[at], args[at + 1])
    return True

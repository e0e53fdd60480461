"""Storing and fetching whole strings."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.keys.expiry import MILLISECONDS, SECONDS, TIMES, expire_at, parse_deadline
from shardkv.commands.strings.comparisons import COMPARISONS, satisfies
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import KeySpec, counted_keys, key, key_range, varying_key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.keywords import Keywords
from shardkv.protocol.numbers import as_int, format_int, parse_int_between
from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.observers import GENERIC
from shardkv.store.prefetch import AHEAD
from shardkv.store.value import NO_DEADLINE, STRING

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
_IFEQ: Final = 1 << 9
_IFNE: Final = 1 << 10
_IFDEQ: Final = 1 << 11
_IFDNE: Final = 1 << 12
_COMPARING: Final = _IFEQ | _IFNE | _IFDEQ | _IFDNE
_TIMED: Final = _EX | _PX | _EXAT | _PXAT
_LIFETIMES: Final = _TIMED | _KEEPTTL | _PERSIST
_CONDITIONS: Final = _NX | _XX | _COMPARING
_OPTIONS: Final = Keywords(
    {
        b"NX": _NX,
        b"XX": _XX,
        b"GET": _GET,
        b"KEEPTTL": _KEEPTTL,
        b"PERSIST": _PERSIST,
        b"EX": _EX,
        b"PX": _PX,
        b"EXAT": _EXAT,
        b"PXAT": _PXAT,
        b"IFEQ": _IFEQ,
        b"IFNE": _IFNE,
        b"IFDEQ": _IFDEQ,
        b"IFDNE": _IFDNE,
    }
)
_MOST_PAIRS: Final = (1 << 31) - 1


@command("GET key", "Returns a string.", arity=2, flags=READONLY | FAST, keys=key("RO access"))
def get(call: Call) -> None:
    call.db.reply_string(call.args[0], call.reply)


def _set_access(args: list[bytes]) -> list[tuple[int, str]]:
    options = [option.upper() for option in args[2:]]
    if b"GET" in options:
        return [(1, "RW access update")]
    compares = any(_OPTIONS.number_of(option) & _COMPARING for option in options)
    return [(1, "RW update" if compares else "OW update")]


@command(
    f"SET key value [NX | XX | {COMPARISONS}] [GET] [{TIMES} | KEEPTTL]",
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
    args = call.args
    options, time_at, comparison_at = _parse_options(args, 2, _PERSIST)
    deadline = _deadline(call, options, args[time_at]) if time_at else i64(NO_DEADLINE)
    if options & _GET:
        call.reply.bulk_or_null(db.string(name, as_read=True))
    if comparison_at:
        comparison = upper_case(args[comparison_at])
        allowed = satisfies(db.string(name), comparison, args[comparison_at + 1])
    else:
        allowed = options & _CONDITIONS == 0 or db.exists(name) == (options & _XX != 0)
    if allowed and deadline:
        _set_until(call, name, value, deadline, options == _PXAT)
    elif allowed:
        db.set_string(name, value, b"set", KEEP_DEADLINE if options & _KEEPTTL else NO_DEADLINE)
        if comparison_at:
            _log_untimed(call, name, value, options)
    if options & _GET:
        return
    if allowed:
        call.reply.ok()
    else:
        call.reply.null()


def _parse_options(args: list[bytes], at: i64, refused: i64) -> tuple[i64, i64, i64]:
    """Parse the options from `at` on.

    Returns their bits, the position of the time, and that of IFEQ or its like. 0 means none.
    """
    options: i64 = 0
    time_at: i64 = 0
    comparison_at: i64 = 0
    while at < len(args):
        option = _OPTIONS.number_of(args[at])
        at += 1
        if option & ~refused == 0:
            raise ReplyError(SYNTAX)
        if option & (_TIMED | _COMPARING):
            if at == len(args):
                raise ReplyError(SYNTAX)
            if option & _TIMED:
                time_at = at
            else:
                comparison_at = at - 1
            at += 1
        options |= option
        # An option may be repeated, but it excludes the others of its group.
        if option & _CONDITIONS:
            refused |= _CONDITIONS ^ option
        elif option & _LIFETIMES:
            refused |= _LIFETIMES ^ option
    return options, time_at, comparison_at


def _deadline(call: Call, options: i64, time: bytes) -> i64:
    unit = SECONDS if options & (_EX | _EXAT) else MILLISECONDS
    since = call.db.execution.now if options & (_EX | _PX) else i64(0)
    return parse_deadline(call, time, unit, since, True)


def _set_until(call: Call, name: bytes, value: bytes, deadline: i64, as_sent: bool = False) -> None:
    """With `as_sent`, the request can be logged as it is."""
    call.db.set_string(name, value, b"set", deadline)
    call.db.notify(GENERIC, b"expire", name)
    if not as_sent and call.is_logging():
        call.log(b"SET", [name, value, b"PXAT", format_int(deadline)])


def _log_untimed(call: Call, name: bytes, value: bytes, options: i64) -> None:
    """Log a SET that has only the options that every server knows."""
    if call.is_logging():
        call.log(b"SET", [name, value, b"KEEPTTL"] if options & _KEEPTTL else [name, value])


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
    f"GETEX key [{TIMES} | PERSIST]",
    "Returns a string, and sets or removes its deadline.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key("RW access update"),
)
def getex(call: Call) -> None:
    db = call.db
    name = call.args[0]
    options, time_at, _ = _parse_options(call.args, 1, ~_TIMED & ~_PERSIST)
    value = db.string(name, as_read=True)
    call.reply.bulk_or_null(value)
    if value is not None and options & _TIMED:
        expire_at(call, name, _deadline(call, options, call.args[time_at]))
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
    if call.db.delete(call.args[0]):
        call.log(b"DEL", call.args)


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
    call.log(b"SET", call.args)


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
        try:
            call.db.reply_string(names[at], call.reply)
        except ReplyError:  # The key is of another type.
            call.reply.null()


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


def _locate_pairs(args: list[bytes]) -> list[tuple[int, str]]:
    end = 2 + 2 * (as_int(args[0]) or 0)
    return [(at, "OW update") for at in range(2, end, 2)] if end <= len(args) + 1 else []


def _counted_pairs() -> list[KeySpec]:
    specs = counted_keys("OW update")
    specs[0].step = 2
    specs[0].finder = _locate_pairs
    return specs


@command(
    f"MSETEX numkeys key value [key value ...] [NX | XX] [{TIMES} | KEEPTTL]",
    "Stores several strings with one deadline, or none if a key fails the condition.",
    arity=-4,
    flags=WRITE | GROWS,
    keys=_counted_pairs(),
)
def msetex(call: Call) -> None:
    db = call.db
    args = call.args
    end: i64 = 1 + 2 * parse_int_between(args[0], 1, _MOST_PAIRS, b"ERR invalid numkeys value")
    if end > len(args):
        raise ReplyError(b"ERR wrong number of key-value pairs")
    options, time_at, _ = _parse_options(args, end, _GET | _PERSIST | _COMPARING)
    deadline = _deadline(call, options, args[time_at]) if time_at else i64(NO_DEADLINE)
    if options & _CONDITIONS:
        for at in range(i64(1), end, 2):
            if db.exists(args[at]) != (options & _XX != 0):
                call.reply.integer(0)
                return
    untimed: i64 = KEEP_DEADLINE if options & _KEEPTTL else NO_DEADLINE
    for at in range(i64(1), end, 2):
        if deadline:
            _set_one_of_many_until(call, args[at], args[at + 1], deadline)
        else:
            db.set_string(args[at], args[at + 1], b"set", untimed)
            _log_untimed(call, args[at], args[at + 1], options)
    call.reply.integer(1)


def _set_one_of_many_until(call: Call, name: bytes, value: bytes, deadline: i64) -> None:
    """Like `_set_until`, but Redis's MSETEX announces the deadline before the value."""
    db = call.db
    db.announce_replacement(name, STRING)
    db.set_string(name, value, b"", deadline)
    db.notify(GENERIC, b"expire", name)
    db.notify(1 << STRING, b"set", name)
    if call.is_logging():
        call.log(b"SET", [name, value, b"PXAT", format_int(deadline)])

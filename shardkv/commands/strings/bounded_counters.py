"""INCREX: a counter with bounds and a deadline."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.commands.keys.expiry import MILLISECONDS, SECONDS, TIMES, expire_at, parse_deadline
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import NOT_FLOAT, SYNTAX, ReplyError
from shardkv.protocol.keywords import Keywords
from shardkv.protocol.long_double import (
    Number,
    difference,
    format_long_double,
    is_below,
    is_infinite,
    largest_finite,
    parse_long_double,
    sum_of,
)
from shardkv.protocol.numbers import INT64_MAX, INT64_MIN, fits_int64, format_int, parse_int
from shardkv.protocol.reply import Reply
from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.observers import GENERIC
from shardkv.store.value import NO_DEADLINE

command: Final = Family("string", "string")

_BYINT: Final = 1 << 0
_BYFLOAT: Final = 1 << 1
_LBOUND: Final = 1 << 2
_UBOUND: Final = 1 << 3
_EX: Final = 1 << 4
_PX: Final = 1 << 5
_EXAT: Final = 1 << 6
_PXAT: Final = 1 << 7
_PERSIST: Final = 1 << 8
_ENX: Final = 1 << 9
_SATURATE: Final = 1 << 10
_INCREMENTS: Final = _BYINT | _BYFLOAT
_TIMED: Final = _EX | _PX | _EXAT | _PXAT
_WITH_VALUE: Final = _INCREMENTS | _LBOUND | _UBOUND | _TIMED
_OPTIONS: Final = Keywords(
    {
        b"BYINT": _BYINT,
        b"BYFLOAT": _BYFLOAT,
        b"LBOUND": _LBOUND,
        b"UBOUND": _UBOUND,
        b"EX": _EX,
        b"PX": _PX,
        b"EXAT": _EXAT,
        b"PXAT": _PXAT,
        b"PERSIST": _PERSIST,
        b"ENX": _ENX,
        b"SATURATE": _SATURATE,
    }
)
_CROSSED_BOUNDS: Final = b"ERR LBOUND can't be greater than UBOUND"


def _excluded_by(option: i64) -> i64:
    """The options that may not come before this one."""
    if option & _INCREMENTS:
        return _INCREMENTS
    if option & _TIMED:
        return _TIMED | _PERSIST
    if option == _PERSIST:
        return _TIMED | _PERSIST | _ENX
    return option | _PERSIST if option == _ENX else option


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _Request:
    def __init__(self, args: list[bytes]) -> None:
        self.options: i64 = 0
        self.whole_increment = 1
        self.float_increment: Number = (0, 0)
        # The bounds stay text until it is known which kind of number they are.
        self.lower: bytes | None = None
        self.upper: bytes | None = None
        self._time = b""
        at: i64 = 1
        while at < len(args):
            option = _OPTIONS.number_of(args[at])
            at += 1
            if option == 0 or self.options & _excluded_by(option):
                raise ReplyError(SYNTAX)
            if option & _WITH_VALUE and at == len(args):
                raise ReplyError(SYNTAX)
            self.options |= option
            if option & _WITH_VALUE:
                self._read_value(option, args[at])
                at += 1

    def deadline(self, call: Call) -> i64:
        options = self.options
        if options & _TIMED:
            unit = SECONDS if options & (_EX | _EXAT) else MILLISECONDS
            since = call.db.execution.now if options & (_EX | _PX) else i64(0)
            return parse_deadline(call, self._time, unit, since, True)
        if options & _ENX:
            raise ReplyError(b"ERR ENX flag requires an expiration")
        return NO_DEADLINE

    def _read_value(self, option: i64, text: bytes) -> None:
        if option == _BYINT:
            error = b"ERR Increment is not an integer or out of range"
            self.whole_increment = parse_int(text, error)
        elif option == _BYFLOAT:
            self.float_increment = parse_long_double(text, b"ERR Increment is not a valid float")
            if is_infinite(self.float_increment):
                raise ReplyError(b"ERR BYFLOAT increment cannot be Infinity")
        elif option == _LBOUND:
            self.lower = text
        elif option == _UBOUND:
            self.upper = text
        else:
            self._time = text


@command(
    "INCREX key [BYFLOAT increment | BYINT increment] [SATURATE] [LBOUND lower] [UBOUND upper]"
    f" [{TIMES} | PERSIST] [ENX]",
    "Adds to a number within bounds, and sets its deadline. Returns it, and what was added.",
    arity=-2,
    flags=WRITE | GROWS | FAST,
    keys=key("RW access update"),
)
def increx(call: Call) -> None:
    request = _Request(call.args)
    if request.options & _BYFLOAT:
        _add_float(call, request)
    else:
        _add_integer(call, request)


def _add_integer(call: Call, request: _Request) -> None:
    lower: i64 = INT64_MIN
    upper: i64 = INT64_MAX
    if request.lower is not None:
        lower = parse_int(request.lower, b"ERR LBOUND is not an integer or out of range")
    if request.upper is not None:
        upper = parse_int(request.upper, b"ERR UBOUND is not an integer or out of range")
    if lower > upper:
        raise ReplyError(_CROSSED_BOUNDS)
    deadline = request.deadline(call)
    stored = call.db.string(call.args[0])
    old = 0 if stored is None else parse_int(stored)
    wanted = old + request.whole_increment
    total = _clamped(wanted, lower, upper)
    if total != wanted and not request.options & _SATURATE:
        total = old
    elif fits_int64(total - old):
        _store(call, request.options, format_int(total), b"incrby", deadline)
    else:
        raise ReplyError(b"ERR applied increment would overflow")
    call.reply.array(2)
    call.reply.integer(total)
    call.reply.integer(total - old)


def _clamped(number: int, lower: i64, upper: i64) -> int:
    # As Python's integers, the widest bounds would be slow to compare with.
    if not fits_int64(number):
        return lower if number < 0 else upper
    return min(max(i64(number), lower), upper)


def _add_float(call: Call, request: _Request) -> None:
    lower = _float_bound(request.lower, -1, b"ERR LBOUND is not a valid float")
    upper = _float_bound(request.upper, 1, b"ERR UBOUND is not a valid float")
    if is_below(upper, lower):
        raise ReplyError(_CROSSED_BOUNDS)
    deadline = request.deadline(call)
    stored = call.db.string(call.args[0])
    old = parse_long_double(b"0" if stored is None else stored, NOT_FLOAT)
    if is_infinite(old):
        raise ReplyError(b"ERR value cannot be Infinity")
    total = sum_of(old, request.float_increment)
    is_low = is_below(total, lower)
    is_outside = is_low or is_below(upper, total)
    is_refused = is_outside and not request.options & _SATURATE
    if is_outside:
        total = old if is_refused else lower if is_low else upper
    added = difference(total, old)
    if is_infinite(total) or is_infinite(added):
        raise ReplyError(b"ERR applied increment would be Infinity")
    text = format_long_double(total)
    if not is_refused:
        _store(call, request.options, text, b"incrbyfloat", deadline)
    call.reply.array(2)
    _reply_float(call.reply, text)
    _reply_float(call.reply, format_long_double(added))


def _float_bound(text: bytes | None, sign: int, error: bytes) -> Number:
    return largest_finite(sign) if text is None else parse_long_double(text, error)


def _reply_float(reply: Reply, text: bytes) -> None:
    """Unlike `Reply.double`, it keeps the digits that a 64-bit float would lose."""
    if reply.resp3:
        reply.raw(b"," + text + b"\r\n")
    else:
        reply.bulk(text)


def _store(call: Call, options: i64, text: bytes, event: bytes, deadline: i64) -> None:
    db = call.db
    name = call.args[0]
    was_timed = options & (_ENX | _PERSIST) != 0 and db.deadline(name) > NO_DEADLINE
    if deadline == NO_DEADLINE or was_timed:
        db.set_string(name, text, event, KEEP_DEADLINE)
        if was_timed and options & _PERSIST:
            db.set_deadline(name, NO_DEADLINE)
        if call.is_logging():
            call.log(b"SET", [name, text] if options & _PERSIST else [name, text, b"KEEPTTL"])
    elif not db.execution.has_passed(deadline):
        db.set_string(name, text, event, deadline)
        db.notify(GENERIC, b"expire", name)
        if call.is_logging():
            call.log(b"SET", [name, text, b"PXAT", format_int(deadline)])
    elif db.exists(name):
        expire_at(call, name, deadline)

"""Reading and editing parts of a string."""

from typing import Final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.store.types.string.edited import String, editable, length_of, slice_of

command: Final = Family("string", "string")


def string_or_empty(call: Call, name: bytes) -> String:
    string = call.db.string_as_stored(name)
    return b"" if string is None else string


def is_too_long(call: Call, size: int) -> bool:
    """Whether a string would exceed the limit.

    A replay is exempt: the limit may have been higher.
    """
    return size > int(call.db.limits.string_bytes) and not call.db.execution.replaying


def clamp_span(first: int, last: int, size: i64) -> tuple[i64, i64]:
    """Inclusive indexes, negative from the end, as a half-open range. (0, 0) if it is empty.

    Unlike in a list, a last index that falls before the start means the first element.
    """
    length: int = size
    if first < 0:
        first = max(first + length, 0)
    if last < 0:
        last = max(last + length, 0)
    end = min(last + 1, length)
    if first >= end:
        return 0, 0
    return i64(first), i64(end)


@command("STRLEN key", "Returns a string's length.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def strlen(call: Call) -> None:
    call.reply.integer(length_of(string_or_empty(call, call.args[0])))


@command(
    "GETRANGE key start end",
    "Returns a part of a string.",
    arity=4,
    flags=READONLY,
    keys=key("RO access"),
)
def getrange(call: Call) -> None:
    first = parse_int(call.args[1])
    last = parse_int(call.args[2])
    string = string_or_empty(call, call.args[0])
    start, end = clamp_span(first, last, length_of(string))
    call.reply.bulk(b"" if last < first < 0 else slice_of(string, start, end))


@command(
    "SUBSTR key start end",
    "An older name for GETRANGE.",
    arity=4,
    flags=READONLY,
    keys=key("RO access"),
)
def substr(call: Call) -> None:
    getrange(call)


@command(
    "APPEND key value",
    "Adds to the end of a string.",
    arity=3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW insert"),
)
def append(call: Call) -> None:
    name, piece = call.args
    string = call.db.string_as_stored(name)
    if string is None:
        call.db.set_string(name, piece, b"append")
        call.reply.integer(len(piece))
    else:
        _write(call, string, length_of(string), piece, b"append")


@command(
    "SETRANGE key offset value",
    "Overwrites a part of a string, padding it with zeros if need be.",
    arity=4,
    flags=WRITE | GROWS,
    keys=key("RW update"),
)
def setrange(call: Call) -> None:
    name, offset, piece = call.args
    at = parse_int(offset)
    if at < 0:
        raise ReplyError(b"ERR offset is out of range")
    string = string_or_empty(call, name)
    if piece:
        _write(call, string, at, piece, b"setrange")
    else:
        call.reply.integer(length_of(string))


def _write(call: Call, string: String, at: int, piece: bytes, event: bytes) -> None:
    if is_too_long(call, at + len(piece)):
        raise ReplyError(b"ERR string exceeds maximum allowed size (proto-max-bulk-len)")
    text = editable(string)
    text.write(at, piece)
    call.db.changed(call.args[0], text, event)
    call.reply.integer(text.size())

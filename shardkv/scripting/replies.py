"""A command's reply as Lua values, converted as Redis does."""

from typing import Final

from mypy_extensions import i64

from shardkv.protocol.reply import ARRAY, BULK
from shardkv.scripting import outcomes
from shardkv.scripting.lua_memory import ITEM_OVERHEAD, LuaMemory
from shardkv.scripting.tables import Builder

_INTEGER: Final = ord(":")
_STATUS: Final = ord("+")
_ERROR: Final = ord("-")
_MAP: Final = ord("%")
_SET: Final = ord("~")
_VERBATIM: Final = ord("=")
_DOUBLE: Final = ord(",")
_BOOLEAN: Final = ord("#")
_BIG_NUMBER: Final = ord("(")
_CARRIAGE_RETURN: Final = ord("\r")
_MINUS: Final = ord("-")
_ZERO: Final = ord("0")
_OK: Final[object] = (None, outcomes.OK)


def answer(memory: LuaMemory, reply: bytes) -> object:
    """Convert a RESP reply to what Python returns to Lua (see outcomes.py). Raises NoRoom.

    The reply comes from this server, so its syntax and depth are not checked.
    """
    kind = i64(reply[0])
    if kind == _INTEGER:
        return _read_integer(reply, 1)[0]
    if kind == BULK:
        length, at = _read_integer(reply, 1)
        if length < 0:
            return False
        memory.require(length + ITEM_OVERHEAD)
        return reply[at : at + length]
    if reply == b"+OK\r\n":
        return _OK
    if kind in (_STATUS, _ERROR):
        memory.require(len(reply) + ITEM_OVERHEAD)
        return reply[1:-2], outcomes.STATUS if kind == _STATUS else outcomes.ERROR
    out = Builder(memory)
    _add(out, reply, 0)
    return out.finish()


def _add(out: Builder, reply: bytes, at: i64) -> i64:
    """Adds the value that starts at `at`, and returns where it ends."""
    kind = i64(reply[at])
    if kind not in (BULK, _INTEGER, ARRAY, _MAP, _SET, _VERBATIM):
        end = _line_end(reply, at)
        _add_line(out, kind, reply[at + 1 : end])
        return end + 2
    number, at = _read_integer(reply, at + 1)
    if kind == _INTEGER:
        out.add_number(float(number))
    elif number < 0:
        out.add_boolean(False)
    elif kind == BULK:
        out.add_span(reply, at, at + number)
        at += number + 2
    elif kind == ARRAY:
        out.begin_array(number)
        for _ in range(number):
            at = _add(out, reply, at)
    elif kind == _VERBATIM:
        _add_verbatim(out, reply[at : at + number])
        at += number + 2
    else:
        _begin_special(out, b"map" if kind == _MAP else b"set")
        out.begin_map(number)
        for _ in range(number):
            at = _add(out, reply, at)
            if kind == _MAP:
                at = _add(out, reply, at)
            else:
                out.add_boolean(True)
    return at


def _begin_special(out: Builder, key: bytes) -> None:
    """Begin a table such as {ok=...}, whose one value comes next."""
    out.begin_map(1)
    out.add_text(key)


def _add_line(out: Builder, kind: i64, line: bytes) -> None:
    if kind == _DOUBLE:
        _begin_special(out, b"double")
        out.add_number(float(line))
    elif kind in (_STATUS, _BIG_NUMBER):
        _begin_special(out, b"ok" if kind == _STATUS else b"big_number")
        out.add_text(line)
    elif kind == _ERROR:
        out.begin_map(2)
        for text in (b"err", line, b"ignore_error_stats_update"):
            out.add_text(text)
        out.add_boolean(True)
    elif kind == _BOOLEAN:
        out.add_boolean(line == b"t")
    else:
        out.add_nil()


def _add_verbatim(out: Builder, content: bytes) -> None:
    _begin_special(out, b"verbatim_string")
    out.begin_map(2)
    for text in (b"format", content[:3], b"string", content[4:]):
        out.add_text(text)


def _line_end(reply: bytes, at: i64) -> i64:
    while reply[at] != _CARRIAGE_RETURN:
        at += 1
    return at


def _read_integer(reply: bytes, at: i64) -> tuple[i64, i64]:
    """The number on a line, and where the next line starts."""
    negative = reply[at] == _MINUS
    if negative:
        at += 1
    # Counting downwards reaches the most negative integer without overflow.
    value: i64 = 0
    while reply[at] != _CARRIAGE_RETURN:
        value = value * 10 - (i64(reply[at]) - _ZERO)
        at += 1
    return value if negative else -value, at + 2

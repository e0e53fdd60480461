"""Strings as arrays of bits."""

import operator
from typing import Final

from mypy_extensions import i64

from shardkv.commands.common.arguments import parse_end
from shardkv.commands.common.effects import log_result
from shardkv.commands.strings.substrings import clamp_span, is_too_long, string_or_empty
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key, key_range
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int, parse_int_between
from shardkv.store.types.string.bits import (
    Operation,
    bit_at,
    combine,
    count_bits,
    find_bit,
    first_against_rest,
    in_exactly_one,
    invert,
    set_bit,
)
from shardkv.store.types.string.edited import String, editable, length_of

command: Final = Family("bitmap", "bitmap")

_BAD_OFFSET: Final = b"ERR bit offset is not an integer or out of range"
_HIGHEST_OFFSET: Final = (1 << 62) - 1  # Whatever the settings, sums of offsets must fit in an i64.
_OPERATIONS: Final[dict[bytes, Operation]] = {
    b"AND": operator.iand,
    b"OR": operator.ior,
    b"XOR": operator.ixor,
}
# Whether a bit of the result must be set in the first source, and whether in any of the rest.
_AGAINST_REST: Final = {b"DIFF": (True, False), b"DIFF1": (False, True), b"ANDOR": (True, True)}


def parse_offset(call: Call, text: bytes, unit: int = 1) -> i64:
    offset = parse_int(text, _BAD_OFFSET) * unit
    if offset < 0 or offset > _HIGHEST_OFFSET or is_too_long(call, (i64(offset) >> 3) + 1):
        raise ReplyError(_BAD_OFFSET)
    return offset


@command(
    "SETBIT key offset value",
    "Sets or clears a bit, and returns what it was.",
    arity=4,
    flags=WRITE | GROWS,
    keys=key("RW access update"),
)
def setbit(call: Call) -> None:
    name, place, value = call.args
    offset = parse_offset(call, place)
    bit: i64 = parse_int_between(value, 0, 1, b"ERR bit is not an integer or out of range")
    string = string_or_empty(call, name)
    old = bit_at(string, offset)
    if old != bit or offset >> 3 >= length_of(string):
        text = editable(string)
        set_bit(text, offset, bit)
        call.db.changed(name, text, b"setbit")
    call.reply.integer(old)


@command(
    "GETBIT key offset", "Returns a bit.", arity=3, flags=READONLY | FAST, keys=key("RO access")
)
def getbit(call: Call) -> None:
    offset = parse_offset(call, call.args[1])
    call.reply.integer(bit_at(string_or_empty(call, call.args[0]), offset))


@command(
    "BITCOUNT key [start end [BYTE | BIT]]",
    "Counts the bits that are set.",
    arity=-2,
    flags=READONLY,
    keys=key("RO access"),
)
def bitcount(call: Call) -> None:
    args = call.args
    if len(args) == 2 or len(args) > 4:
        raise ReplyError(SYNTAX)
    first = parse_int(args[1]) if len(args) > 1 else 0
    last = parse_int(args[2]) if len(args) > 1 else -1
    in_bits = len(args) == 4 and parse_end(args[3], b"BIT", b"BYTE")
    string = string_or_empty(call, args[0])
    start, end = _bit_span(string, first, last, in_bits)
    call.reply.integer(0 if last < first < 0 else count_bits(string, start, end))


@command(
    "BITPOS key bit [start [end [BYTE | BIT]]]",
    "Finds the first bit that is set, or that is clear.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def bitpos(call: Call) -> None:
    args = call.args
    bit: i64 = parse_int(args[1])
    if bit & ~1:
        raise ReplyError(b"ERR The bit argument must be 1 or 0.")
    if len(args) > 5:
        raise ReplyError(SYNTAX)
    first = parse_int(args[2]) if len(args) > 2 else 0
    in_bits = len(args) == 5 and parse_end(args[4], b"BIT", b"BYTE")
    last = parse_int(args[3]) if len(args) > 3 else -1
    string = call.db.string_as_stored(args[0])
    if string is None:
        call.reply.integer(-1 if bit else 0)
        return
    start, end = _bit_span(string, first, last, in_bits)
    found = find_bit(string, bit, start, end)
    zeros_follow = len(args) < 4 and start < end
    call.reply.integer(end if found < 0 and bit == 0 and zeros_follow else found)


def _bit_span(string: String, first: int, last: int, in_bits: bool) -> tuple[i64, i64]:
    if in_bits:
        return clamp_span(first, last, length_of(string) * 8)
    start, end = clamp_span(first, last, length_of(string))
    return start * 8, end * 8


@command(
    "BITOP <AND | OR | XOR | NOT | DIFF | DIFF1 | ANDOR | ONE> destkey key [key ...]",
    "Combines strings bit by bit, and stores the result.",
    arity=-4,
    flags=WRITE | GROWS | ALSO_READS,
    keys=key("OW update", 2) + key_range("RO access", 3),
)
def bitop(call: Call) -> None:
    args = call.args
    word = upper_case(args[0])
    operation = _OPERATIONS.get(word)
    if operation is None:
        _check_sources(word, len(args) - 2)
    sources = [string_or_empty(call, args[at]) for at in range(2, len(args))]
    if operation is not None:
        result = combine(sources, operation)
    elif word == b"NOT":
        result = invert(sources[0])
    elif word == b"ONE":
        result = in_exactly_one(sources)
    else:
        in_first, in_rest = _AGAINST_REST[word]
        result = first_against_rest(sources, in_first, in_rest)
    if result.size():
        call.db.replace(args[1], result, b"set")
    else:
        call.db.delete(args[1])
    if operation is None and word != b"NOT":
        log_result(call, args[1])
    call.reply.integer(result.size())


def _check_sources(word: bytes, count: int) -> None:
    if word == b"NOT":
        if count != 1:
            raise ReplyError(b"ERR BITOP NOT must be called with a single source key.")
    elif word in _AGAINST_REST:
        if count < 2:
            raise ReplyError(b"ERR BITOP %b must be called with at least two source keys." % word)
    elif word != b"ONE":
        raise ReplyError(SYNTAX)

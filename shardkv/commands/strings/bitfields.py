"""Strings as arrays of integers of any width."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.commands.strings.bitmaps import parse_offset
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key, varying_key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.keywords import Keywords
from shardkv.protocol.numbers import parse_int
from shardkv.store.types.string.bits import read_field, write_field
from shardkv.store.types.string.edited import String, editable, length_of

command: Final = Family("bitmap", "bitmap")

_GET: Final = 1
_SET: Final = 2
_INCRBY: Final = 3
_OVERFLOW: Final = 4
_VERBS: Final = Keywords({b"GET": _GET, b"SET": _SET, b"INCRBY": _INCRBY, b"OVERFLOW": _OVERFLOW})
_SIGNED: Final = 105  # "i"
_UNSIGNED: Final = 117  # "u"
_ZERO: Final = 48
_BAD_TYPE: Final = (
    b"ERR Invalid bitfield type. Use something like i16 u8."
    b" Note that u64 is not supported but i64 is."
)
_UNSIGNED_64: Final = (1 << 64) - 1


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Step:
    """One GET, SET or INCRBY."""

    def __init__(self, call: Call, verb: i64, at: i64, overflow: bytes) -> None:
        """Its operands are the call's arguments from `at` on."""
        args = call.args
        signed, width = _parse_encoding(args[at])
        self.verb = verb
        self.overflow = overflow
        self.width = width
        self.least = -(1 << int(width - 1)) if signed else 0
        self.most = self.least + (1 << int(width)) - 1
        place = args[at + 1]
        if place.startswith(b"#"):
            self.offset = parse_offset(call, place[1:], width)
        else:
            self.offset = parse_offset(call, place)
        self.operand = 0 if verb == _GET else parse_int(args[at + 2])
        if verb == _SET and not signed and self.operand < 0:
            # A negative value then saturates to the maximum, as in Redis.
            self.operand &= _UNSIGNED_64

    def read(self, string: String) -> int:
        return self._wrap(read_field(string, self.offset, self.width))

    def apply(self, old: int) -> int | None:
        """The field's next value, or None if it overflows under OVERFLOW FAIL."""
        number = self.operand if self.verb == _SET else old + self.operand
        if self.least <= number <= self.most:
            return number
        if self.overflow == b"SAT":
            return self.least if number < self.least else self.most
        return self._wrap(number) if self.overflow == b"WRAP" else None

    def _wrap(self, number: int) -> int:
        return ((number - self.least) & (self.most - self.least)) + self.least


def _parse_encoding(encoding: bytes) -> tuple[bool, i64]:
    """Whether a type such as `i16` is signed, and its width."""
    if not 2 <= len(encoding) <= 3 or encoding[1] == _ZERO:
        raise ReplyError(_BAD_TYPE)
    width: i64 = 0
    for at in range(i64(1), i64(len(encoding))):
        digit = i64(encoding[at]) - _ZERO
        if digit < 0 or digit > 9:
            raise ReplyError(_BAD_TYPE)
        width = width * 10 + digit
    signed = encoding[0] == _SIGNED
    if not (signed or encoding[0] == _UNSIGNED) or width > (64 if signed else 63):
        raise ReplyError(_BAD_TYPE)
    return signed, width


def _parse_verb(word: bytes) -> tuple[i64, i64]:
    """A verb, or 0, and its number of operands."""
    verb = _VERBS.number_of(word)
    return verb, 1 if verb == _OVERFLOW else 2 if verb == _GET else 3


def _bitfield_access(args: list[bytes]) -> list[tuple[int, str]]:
    at: i64 = 1
    while at < len(args):
        verb, count = _parse_verb(args[at])
        if verb != _GET and verb != _OVERFLOW:
            break
        at += 1 + count
    return [(1, "RO access" if at == len(args) else "RW access update")]


@command(
    "BITFIELD key [GET encoding offset | [OVERFLOW <WRAP | SAT | FAIL>]"
    " <SET encoding offset value | INCRBY encoding offset increment> ...]",
    "Reads, sets and adds to integers of any width inside a string.",
    arity=-2,
    flags=WRITE | GROWS,
    keys=varying_key("RW access update", _bitfield_access),
)
def bitfield(call: Call) -> None:
    steps = _parse_steps(call)
    needed: i64 = 0
    for step in steps:
        if step.verb != _GET:
            needed = max(needed, (step.offset + step.width + 7) >> 3)
    if needed and call.command.flags & READONLY:
        raise ReplyError(b"ERR BITFIELD_RO only supports the GET subcommand")
    _run_steps(call, steps, needed)


@command(
    "BITFIELD_RO key [GET encoding offset ...]",
    "Reads integers of any width from a string.",
    arity=-2,
    flags=READONLY | FAST,
    keys=key("RO access"),
)
def bitfield_ro(call: Call) -> None:
    bitfield(call)


def _parse_steps(call: Call) -> list[Step]:
    args = call.args
    steps: list[Step] = []
    overflow = b"WRAP"
    at: i64 = 1
    while at < len(args):
        verb, count = _parse_verb(args[at])
        if verb == 0 or at + count >= len(args):
            raise ReplyError(SYNTAX)
        if verb == _OVERFLOW:
            overflow = upper_case(args[at + 1])
            if overflow not in (b"WRAP", b"SAT", b"FAIL"):
                raise ReplyError(b"ERR Invalid OVERFLOW type specified")
        else:
            steps.append(Step(call, verb, at + 1, overflow))
        at += 1 + count
    return steps


def _run_steps(call: Call, steps: list[Step], needed: i64) -> None:
    """The string grows to `needed` bytes even if every write then fails."""
    name = call.args[0]
    string = call.db.string_as_stored(name, as_read=needed == 0)
    if string is None:
        string = b""
    grew = needed > length_of(string)
    if grew:
        string = editable(string)
        string.grow(needed)
    changes: i64 = 0
    event = b""  # If the string only grows, there is no keyspace event.
    call.reply.array(len(steps))
    for step in steps:
        old = step.read(string)
        new = step.apply(old)
        if new is None:
            call.reply.null()
            continue
        call.reply.integer(new if step.verb == _INCRBY else old)
        if step.verb != _GET:
            event = b"setbit"
        if new != old:
            string = editable(string)
            write_field(string, step.offset, step.width, new)
            changes += 1
    if changes or grew:
        call.db.changed(name, editable(string), event, max(changes, i64(1)))

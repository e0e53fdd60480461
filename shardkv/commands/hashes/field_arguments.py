"""The `FIELDS numfields ...` block and the options of the hash commands that take one."""

from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.engine.call import Call
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between
from shardkv.store.value import NO_DEADLINE

_LATEST_DEADLINE: Final = (1 << 46) - 1
_BAD_COUNT: Final = b"ERR Number of fields must be a positive integer"
_FIELDS_TWICE: Final = b"ERR FIELDS keyword specified multiple times"


def parse_fields(args: list[bytes], at: i64) -> list[bytes]:
    """The fields of a block that starts at `at` and ends the command."""
    if args[at] != b"FIELDS" and args[at].upper() != b"FIELDS":
        raise ReplyError(b"ERR Mandatory argument FIELDS is missing or not at the right position")
    names = args[at + 2 :]
    count = parse_int_between(args[at + 1], 1, INT64_MAX, _BAD_COUNT)
    if count != len(names):
        raise ReplyError(b"ERR The `numfields` parameter must match the number of arguments")
    return names


def parse_expiry_options(args: list[bytes]) -> tuple[list[bytes], bytes]:
    """The fields and the condition of HEXPIRE and its like, which come in either order."""
    names: list[bytes] | None = None
    condition = b""
    at: i64 = 2
    while at < len(args):
        option = args[at]
        at += 1
        if option != b"FIELDS":
            option = upper_case(option)
        if option == b"FIELDS":
            if names is not None:
                raise ReplyError(_FIELDS_TWICE)
            if at + 1 >= len(args):
                raise ReplyError(b"ERR FIELDS requires at least numfields and one field argument")
            names = _counted(args, at, 1, b"ERR Parameter `numFields` should be greater than 0")
            at += 1 + len(names)
        elif option not in (b"NX", b"XX", b"GT", b"LT"):
            raise _unknown(args[at - 1])
        elif len(condition) and option != condition:
            raise ReplyError(b"ERR Multiple condition flags specified")
        else:
            condition = option
    if names is None:
        raise ReplyError(b"ERR missing FIELDS argument")
    return names, condition


def _counted(args: list[bytes], at: i64, width: i64, bad_count: bytes) -> list[bytes]:
    """The words after the count at `at`, which counts groups of `width` words."""
    count: i64 = parse_int_between(args[at], 1, INT64_MAX, bad_count)
    if count > (len(args) - at - 1) // width:
        raise ReplyError(b"ERR wrong number of arguments")
    return args[at + 1 : at + 1 + count * width]


def _unknown(word: bytes) -> ReplyError:
    return ReplyError(b"ERR unknown argument: " + word.partition(b"\0")[0])


def parse_field_deadline(call: Call, text: bytes, unit: int, relative: bool) -> i64:
    """Parse a time, in units of `unit` milliseconds, into an absolute deadline."""
    deadline = parse_int(text) * unit
    if deadline < 0:
        raise ReplyError(b"ERR invalid expire time, must be >= 0")
    if relative:
        deadline += int(call.db.execution.now)
    if deadline > _LATEST_DEADLINE:
        raise ReplyError(b"ERR invalid expire time in '" + call.command.name + b"' command")
    return max(deadline, 1)  # 0 would mean no deadline.


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class FieldOptions:
    """The arguments after the key of HGETEX or, with `setting`, of HSETEX, in any order."""

    def __init__(self, call: Call, setting: bool) -> None:
        self.items: list[bytes] = []  # The fields. When setting, each is followed by its value.
        self.deadline: i64 = NO_DEADLINE
        self.timing = b""  # The option that sets, keeps or removes deadlines.
        self.condition = b""
        self.key_condition = b""
        self._untimed = b"KEEPTTL" if setting else b"PERSIST"
        args = call.args
        at: i64 = 1
        while at < len(args):
            option = upper_case(args[at])
            if option == b"FIELDS":
                at = self._read_fields(call, at + 1, 2 if setting else 1)
            elif option in (b"EX", b"PX", b"EXAT", b"PXAT", self._untimed):
                at = self._read_timing(call, option, at + 1)
            elif setting and option in (b"FNX", b"FXX"):
                if self.condition:
                    raise ReplyError(b"ERR Only one of FXX or FNX arguments can be specified")
                self.condition = option
                at += 1
            elif setting and option in (b"NX", b"XX"):
                if self.key_condition and option != self.key_condition:
                    raise ReplyError(SYNTAX)
                self.key_condition = option
                at += 1
            else:
                raise _unknown(args[at])

    def _read_fields(self, call: Call, at: i64, width: i64) -> i64:
        args = call.args
        if self.items:
            raise ReplyError(_FIELDS_TWICE)
        if at == len(args):
            raise wrong_arity(call.command.name)
        self.items = _counted(args, at, width, b"ERR invalid number of fields")
        return at + 1 + len(self.items)

    def _read_timing(self, call: Call, option: bytes, at: i64) -> i64:
        if len(self.timing):
            raise ReplyError(
                b"ERR Only one of EX, PX, EXAT, PXAT or %b arguments can be specified"
                % self._untimed
            )
        self.timing = option
        if option == self._untimed:
            return at
        if at == len(call.args):
            raise ReplyError(b"ERR missing expire time")
        unit = 1000 if option.startswith(b"E") else 1
        self.deadline = parse_field_deadline(call, call.args[at], unit, len(option) == 2)
        return at + 1

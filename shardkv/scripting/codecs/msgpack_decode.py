"""MessagePack to Lua values, as cmsgpack reads it: without binary and extension types."""

from typing import Final

from librt.strings import read_f32_be, read_f64_be
from librt.vecs import append, pop, vec
from mypy_extensions import i64

from shardkv.scripting.outcomes import BadInput
from shardkv.scripting.tables import Builder

_DEEPEST: Final = 4000
_FIXED_MAP: Final = 0x80
_FIXED_ARRAY: Final = 0x90
_FIXED_STRING: Final = 0xA0
_NIL: Final = 0xC0
_FALSE: Final = 0xC2
_TRUE: Final = 0xC3
_FLOAT: Final = 0xCA
_DOUBLE: Final = 0xCB
# Each of these is the first marker of a group, in which each marker's operand is twice as wide as
# that of the one before.
_UNSIGNED: Final = 0xCC
_SIGNED: Final = 0xD0
_EXTENSION: Final = 0xD4
_STRING: Final = 0xD9
_ARRAY: Final = 0xDC
_MAP: Final = 0xDE
_NEGATIVE: Final = 0xE0


def read_value(data: bytes, at: i64, out: Builder) -> i64:
    """Adds the value that starts at `at`, and returns where it ends. Raises BadInput or NoRoom."""
    # How many values of the innermost table are still to be read. `outer` is a stack of the same.
    left: i64 = 1
    outer = vec[i64]()
    while True:
        _need(data, at + 1)
        marker = i64(data[at])
        at += 1
        left -= 1
        if _FIXED_MAP <= marker < _FIXED_STRING or _ARRAY <= marker < _NEGATIVE:
            outer = append(outer, left)
            left = marker & 15
            if marker >= _ARRAY:
                left, at = _operand(data, at, i64(2) << (marker & 1), False)
            if len(outer) > _DEEPEST:
                raise BadInput(b"stack overflow (input is nested too deeply)")
            if marker < _FIXED_ARRAY or marker >= _MAP:
                out.begin_map(left)
                left *= 2
            else:
                out.begin_array(left)
        else:
            at = _read_scalar(data, at, marker, out)
        while left == 0:
            if not len(outer):
                return at
            outer, left = pop(outer)


def _read_scalar(data: bytes, at: i64, marker: i64, out: Builder) -> i64:
    if marker < _FIXED_MAP or marker >= _NEGATIVE:
        out.add_number(float(marker if marker < _FIXED_MAP else marker - 256))
    elif marker < _NIL or marker >= _STRING:
        length = marker - _FIXED_STRING
        if marker >= _STRING:
            length, at = _operand(data, at, i64(1) << (marker - _STRING), False)
        _need(data, at + length)
        out.add_span(data, at, at + length)
        at += length
    elif _UNSIGNED <= marker < _EXTENSION:
        # Redis reads the widest unsigned form as signed too.
        number, at = _operand(data, at, i64(1) << (marker & 3), marker >= _SIGNED - 1)
        out.add_number(float(number))
    elif marker == _FLOAT:
        _need(data, at + 4)
        out.add_number(read_f32_be(data, at))
        at += 4
    elif marker == _DOUBLE:
        _need(data, at + 8)
        out.add_number(read_f64_be(data, at))
        at += 8
    elif marker == _NIL:
        out.add_nil()
    elif marker in (_FALSE, _TRUE):
        out.add_boolean(marker == _TRUE)
    else:
        raise BadInput(b"Bad data format in input.")
    return at


def _operand(data: bytes, at: i64, width: i64, signed: bool) -> tuple[i64, i64]:
    """A big-endian integer, and where it ends."""
    end = at + width
    _need(data, end)
    number = i64(data[at])
    if signed and number > 127:
        number -= 256
    for index in range(at + 1, end):
        number = number * 256 + i64(data[index])
    return number, end


def _need(data: bytes, end: i64) -> None:
    if end > len(data):
        raise BadInput(b"Missing bytes in input.")

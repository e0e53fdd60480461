"""Integers and doubles, read and written exactly as Redis does."""

import math
import re
import struct
from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_i16_le, write_i32_le
from mypy_extensions import i16, i32, i64, u8

from shardkv.protocol.errors import NOT_FLOAT, NOT_INTEGER, ReplyError
from shardkv.protocol.grisu import decimal_digits

INT64_MAX: Final = 9223372036854775807
INT64_MIN: Final = -9223372036854775808

_MINUS: Final = 45
_POINT: Final = 46
_ZERO: Final = 48
_SAFE_DIGITS: Final = 18  # A number with this many digits cannot overflow an i64.
_SAFE_LIMIT: Final = 1_000_000_000_000_000_000
_NOT_SHORT: Final = _SAFE_LIMIT
_LONG_INT: Final = re.compile(rb"-?[1-9]\d+")
_WHOLE_DOUBLE_LIMIT: Final = 4611686018427387904.0
_LEAST_NORMAL: Final = 2.2250738585072014e-308
_EXACT_DOUBLE_LIMIT: Final = 9007199254740992.0  # every whole number below it is a double
_FEW_PLACES_LIMIT: Final = 1e12
_POWERS_OF_TEN: Final = struct.pack("<19q", *[10**power for power in range(19)])
DECIMAL: Final = re.compile(rb"[+-]?(\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
HEXADECIMAL: Final = re.compile(rb"[+-]?0x([\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)(?:p[+-]?\d+)?", re.I)
INFINITY: Final = re.compile(rb"[+-]?inf(?:inity)?", re.I)
_scratch: Final = BytesWriter()


def as_int(text: bytes) -> int | None:
    """The 64-bit integer that `text` spells canonically: no plus sign, space or leading zero."""
    number = _short_int(text)
    if number != _NOT_SHORT:
        return number
    if _SAFE_DIGITS < len(text) <= 20 and _LONG_INT.fullmatch(text):
        large = int(text)
        return large if fits_int64(large) else None
    return None


def _short_int(text: bytes) -> i64:
    """Parse an integer of up to 18 digits, or return _NOT_SHORT.

    A sentinel is used because returning None would make compiled code box the integer.
    """
    size: i64 = len(text)
    start: i64 = 1 if size and text[0] == _MINUS else 0
    total, end = _read_digits(text, start)
    if end == start or end < size or (text[start] == _ZERO and size > 1):
        return _NOT_SHORT
    return -total if start else total


def fits_int64(number: int) -> bool:
    # Compiled code compares slowly with integers as large as the limits, so try smaller ones first.
    return -_SAFE_LIMIT < number < _SAFE_LIMIT or INT64_MIN <= number <= INT64_MAX


def parse_int(text: bytes, error: bytes = NOT_INTEGER) -> int:
    short = _short_int(text)
    if short != _NOT_SHORT:
        return short
    number = as_int(text)
    if number is None:
        raise ReplyError(error)
    return number


def parse_int_between(text: bytes, least: i64, most: i64, error: bytes = b"") -> int:
    number: i64 = parse_int(text, error if len(error) else NOT_INTEGER)
    if number < least or number > most:
        raise ReplyError(
            error or b"ERR value is out of range, value must between %d and %d" % (least, most)
        )
    return number


def power_of_ten(power: i64) -> i64:
    """10**power, for a power from 0 to 18."""
    return read_i64_le(_POWERS_OF_TEN, power * 8)


def split_decimal(text: bytes) -> tuple[i64, i64, i64]:
    """Split a plain decimal into its whole part, its fraction and its number of decimal places.

    `-1.50` gives (1, 50, 2): the sign is left out. The places are -1 for any other text, and for
    more than 18 digits on either side of the point.
    """
    size: i64 = len(text)
    start: i64 = 1 if size and text[0] == _MINUS else 0
    whole, point = _read_digits(text, start)
    if point == start or (point < size and text[point] != _POINT):
        return 0, 0, -1
    if point == size:
        return whole, 0, 0
    fraction, end = _read_digits(text, point + 1)
    return whole, fraction, end - point - 1 if end == size else i64(-1)


def _read_digits(text: bytes, at: i64) -> tuple[i64, i64]:
    """Read up to 18 digits. Returns their value and the position after them."""
    stop = min(i64(len(text)), at + _SAFE_DIGITS)
    total: i64 = 0
    while at < stop:
        digit = i64(text[at]) - _ZERO
        if digit < 0 or digit > 9:
            break
        total = total * 10 + digit
        at += 1
    return total, at


def as_float(text: bytes) -> float | None:
    """What strtod makes of the whole of `text`; None for NaN, overflow and underflow."""
    whole, fraction, places = split_decimal(text)
    if places >= 0:
        unit = float(power_of_ten(places))
        digits = float(whole) * unit + float(fraction)
        if digits >= _EXACT_DOUBLE_LIMIT:
            return float(text)
        # Both are exact, so the division is the only rounding.
        return -(digits / unit) if text[0] == _MINUS else digits / unit
    if INFINITY.fullmatch(text):
        return float(text)
    if match := DECIMAL.fullmatch(text):
        number = float(text)
    elif match := HEXADECIMAL.fullmatch(text):
        try:
            number = float.fromhex(text.decode())
        except OverflowError:
            return None
    else:
        return None
    underflowed = number == 0.0 and len(match[1].strip(b"0.")) > 0
    return None if math.isinf(number) or underflowed else number


def parse_float(text: bytes, error: bytes = NOT_FLOAT) -> float:
    number = as_float(text)
    if number is None:
        raise ReplyError(error)
    return number


def write_digits(out: BytesWriter, number: i64) -> None:
    """Append a number that is not negative."""
    if number < 10:
        out.append(u8(_ZERO + number))
        return
    if number >= 10000:
        rest = number // 10000
        write_digits(out, rest)
        number -= rest * 10000
        hundreds = (number * 5243) >> 19
        write_i32_le(out, i32(two_digits(hundreds) | two_digits(number - hundreds * 100) << 16))
        return
    if number >= 100:
        hundreds = (number * 5243) >> 19
        write_digits(out, hundreds)
        number -= hundreds * 100
    write_i16_le(out, i16(two_digits(number)))


def two_digits(number: i64) -> i64:
    """The two ASCII digits of a number below 100, as a little-endian 16-bit integer."""
    tens = (number * 103) >> 10
    return 0x3030 + tens + ((number - tens * 10) << 8)


def write_int(out: BytesWriter, number: int) -> None:
    if 0 <= number < _SAFE_LIMIT:
        write_digits(out, number)
    elif -_SAFE_LIMIT < number < 0:
        out.append(_MINUS)
        write_digits(out, -number)
    else:
        out.write(b"%d" % number)


def format_int(number: int) -> bytes:
    _scratch.truncate(0)
    write_int(_scratch, number)
    return _scratch.getvalue()


def write_fraction(out: BytesWriter, fraction: i64, places: i64) -> None:
    """Append a point and a fraction of up to 18 places, without trailing zeros.

    A fraction of 0 appends nothing.
    """
    if fraction == 0:
        return
    while fraction % 10 == 0:
        fraction //= 10
        places -= 1
    # Writing a 1 in front keeps the fraction's leading zeros. The point then overwrites it.
    point: i64 = len(out)
    write_digits(out, power_of_ten(places) + fraction)
    out[point] = _POINT


def format_double(number: float) -> bytes:
    """Text that reads back as `number`, with Redis's choice of digits and notation."""
    size = abs(number)
    if size != 0.0 and not _LEAST_NORMAL <= size < math.inf:
        return repr(number).encode()
    out = _scratch
    out.truncate(0)
    if math.copysign(1.0, number) < 0:
        out.append(_MINUS)
    if size <= _WHOLE_DOUBLE_LIMIT and size == float(int(size)):
        write_digits(out, int(size))
        return out.getvalue()
    # Most scores have at most three decimal places. With at most 15 digits in all, Grisu would give
    # exactly those digits, so it can be skipped.
    thousandths: i64 = int(size * 1000.0 + 0.5) if size < _FEW_PLACES_LIMIT else 0
    if float(thousandths) / 1000.0 == size:
        write_digits(out, thousandths // 1000)
        write_fraction(out, thousandths % 1000, 3)
    else:
        digits, scale = decimal_digits(size)
        _write_scaled(out, digits, scale)
    return out.getvalue()


def _write_scaled(out: BytesWriter, digits: i64, scale: i64) -> None:
    """Append digits * 10**scale, in plain or exponent notation as Redis would choose."""
    start: i64 = len(out)
    write_digits(out, digits)
    before = len(out) - start + scale
    if 0 <= scale < 8:
        out.write(b"0" * scale)
    elif scale < 0 and (scale > -7 or -3 < before < 5):
        if before > 0:
            _insert_point(out, start + before)
        else:
            out.truncate(start)
            out.write(b"0." + b"0" * -before)
            write_digits(out, digits)
    else:
        if digits >= 10:
            _insert_point(out, start + 1)
        out.write(b"e+" if before > 0 else b"e")
        write_int(out, before - 1)


def _insert_point(out: BytesWriter, at: i64) -> None:
    out.append(_POINT)
    for place in range(len(out) - 1, at, -1):
        out[place] = out[place - 1]
    out[at] = _POINT

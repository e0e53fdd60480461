"""Integers and doubles, read and written exactly as Redis does."""

import math
import re
from typing import Final

from librt.strings import BytesWriter, write_i16_le
from mypy_extensions import i16, i64, u8

from shardkv.protocol.errors import NOT_FLOAT, NOT_INTEGER, ReplyError
from shardkv.protocol.grisu import decimal_digits

INT64_MAX: Final = 9223372036854775807
INT64_MIN: Final = -9223372036854775808

_MINUS: Final = 45
_ZERO: Final = 48
_SAFE_DIGITS: Final = 18  # so many digits cannot overflow an i64
_SAFE_LIMIT: Final = 1_000_000_000_000_000_000
_WHOLE_DOUBLE_LIMIT: Final = 4611686018427387904.0
_LEAST_NORMAL: Final = 2.2250738585072014e-308
DECIMAL: Final = re.compile(rb"[+-]?(\d+(?:\.\d*)?|\.\d+)(?:[eE][+-]?\d+)?")
HEXADECIMAL: Final = re.compile(rb"[+-]?0x([\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)(?:p[+-]?\d+)?", re.I)
INFINITY: Final = re.compile(rb"[+-]?inf(?:inity)?", re.I)
_scratch: Final = BytesWriter()


def as_int(text: bytes) -> int | None:
    """The 64-bit integer that `text` spells canonically: no plus sign, space or leading zero."""
    size: i64 = len(text)
    if size == 0 or size > 20:
        return None
    start: i64 = 1 if text[0] == _MINUS else 0
    if start == size or (text[start] == _ZERO and size > 1):
        return None
    total: i64 = 0
    for at in range(start, size):
        digit: i64 = text[at] - _ZERO
        if digit < 0 or digit > 9:
            return None
        if at - start < _SAFE_DIGITS:
            total = total * 10 + digit
    if size - start <= _SAFE_DIGITS:
        return -total if start else total
    large = int(text)
    return large if INT64_MIN <= large <= INT64_MAX else None


def fits_int64(number: int) -> bool:
    # The limits themselves are too large for compiled code to compare quickly.
    return -_SAFE_LIMIT < number < _SAFE_LIMIT or INT64_MIN <= number <= INT64_MAX


def parse_int(text: bytes, error: bytes = NOT_INTEGER) -> int:
    number = as_int(text)
    if number is None:
        raise ReplyError(error)
    return number


def parse_int_between(text: bytes, least: int, most: int, error: bytes = b"") -> int:
    number = parse_int(text, error or NOT_INTEGER)
    if number < least or number > most:
        raise ReplyError(
            error or b"ERR value is out of range, value must between %d and %d" % (least, most)
        )
    return number


def as_float(text: bytes) -> float | None:
    """What strtod makes of the whole of `text`; None for NaN, overflow and underflow."""
    whole = as_int(text)
    if whole is not None:
        return float(whole)
    if _is_plain_decimal(text):
        return float(text)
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


def _is_plain_decimal(text: bytes) -> bool:
    size: i64 = len(text)
    if size < 3 or size > 40:
        return False
    points: i64 = 0
    for at in range(i64(1 if text[0] == _MINUS else 0), size):
        if text[at] == 46:
            points += 1
        elif text[at] < _ZERO or text[at] > _ZERO + 9:
            return False
    return points <= 1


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
    if number >= 100:
        rest = number // 100
        write_digits(out, rest)
        number -= rest * 100
    tens = (number * 103) >> 10
    write_i16_le(out, i16(0x3030 + tens + ((number - tens * 10) << 8)))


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


def format_double(number: float) -> bytes:
    """Text that reads back as `number`, with Redis's choice of digits and notation."""
    if number == 0.0:
        return b"-0" if math.copysign(1.0, number) < 0 else b"0"
    if abs(number) <= _WHOLE_DOUBLE_LIMIT and number == float(int(number)):
        return format_int(int(number))
    size = abs(number)
    if not _LEAST_NORMAL <= size < math.inf:
        return repr(number).encode()
    digits, scale = decimal_digits(size)
    text = _place_point(format_int(digits), scale)
    return b"-" + text if number < 0 else text


def _place_point(digits: bytes, scale: i64) -> bytes:
    """Spell `digits` times ten to the `scale`."""
    before = len(digits) + scale
    if 0 <= scale < 8:
        return digits + b"0" * scale
    if scale < 0 and (scale > -7 or -3 < before < 5):
        if before > 0:
            return digits[:before] + b"." + digits[before:]
        return b"0." + b"0" * -before + digits
    mantissa = digits[:1] + b"." + digits[1:] if len(digits) > 1 else digits
    return mantissa + (b"e+" if before > 0 else b"e") + format_int(before - 1)

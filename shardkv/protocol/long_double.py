"""The x87 80-bit arithmetic of INCRBYFLOAT, done with integers so that every machine agrees."""

from typing import Final

from shardkv.protocol.errors import NOT_FLOAT, ReplyError
from shardkv.protocol.numbers import DECIMAL, HEXADECIMAL, INFINITY, as_int

_PRECISION: Final = 64
_LEAST_EXPONENT: Final = -16445  # of the last bit of the smallest number
_RANGE_BITS: Final = 16384
_LONGEST_TEXT: Final = 5119
_HOPELESS_POWER: Final = 40_000  # no digits that fit bring it back into range
_DECIMALS: Final = 17
_DECIMAL_UNIT: Final = 100_000_000_000_000_000
_DIGITS_AT_ONCE: Final = 4000  # Python refuses to convert many more
_DIGITS_UNIT: Final[int] = 10**_DIGITS_AT_ONCE

# A number is a significand and a power of two. An infinity is one that is out of range.
Number = tuple[int, int]


def add_long_doubles(current: bytes, increment: bytes, bad_current: bytes) -> bytes:
    """The sum as Redis prints it. `bad_current` is the error if `current` is no number."""
    left = _parse(current, bad_current)
    right = _parse(increment, NOT_FLOAT)
    exponent = min(left[1], right[1])
    exact = (left[0] << left[1] - exponent) + (right[0] << right[1] - exponent)
    total = _nearest(exact, 1, exponent)
    if _is_infinite(left) or _is_infinite(right) or _is_infinite(total):
        raise ReplyError(b"ERR increment would produce NaN or Infinity")
    return _format(total)


def check_finite(increment: bytes) -> None:
    """What HINCRBYFLOAT asks of its increment before it looks at the key."""
    if _is_infinite(_parse(increment, NOT_FLOAT)):
        raise ReplyError(b"ERR value is NaN or Infinity")


def _is_infinite(number: Number) -> bool:
    return number[0].bit_length() + number[1] > _RANGE_BITS


def _parse(text: bytes, error: bytes) -> Number:
    whole = as_int(text)
    if whole is not None:
        return whole, 0
    if len(text) > _LONGEST_TEXT:
        raise ReplyError(error)
    decimal = DECIMAL.fullmatch(text)
    match = decimal or HEXADECIMAL.fullmatch(text)
    if match is None:
        if INFINITY.fullmatch(text):
            return 1, _RANGE_BITS
        raise ReplyError(error)
    before, _, after = match[1].partition(b".")
    digits = _read_digits(before + after) if decimal else int(before + after, 16)
    if digits == 0:
        return 0, 0
    suffix = text[match.end(1) + 1 :]
    power = _read_digits(suffix.lstrip(b"+-"))
    if power > _HOPELESS_POWER:
        raise ReplyError(error)
    if suffix.startswith(b"-"):
        power = -power
    if text.startswith(b"-"):
        digits = -digits
    if decimal:
        power -= len(after)
        number = _nearest(digits * 5 ** max(power, 0), 5 ** max(-power, 0), power)
    else:
        number = _nearest(digits, 1, power - 4 * len(after))
    if number[0] == 0 or _is_infinite(number):
        raise ReplyError(error)
    return number


def _nearest(numerator: int, denominator: int, exponent: int) -> Number:
    """Round a fraction times two to the `exponent`."""
    if numerator == 0:
        return 0, 0
    size = abs(numerator)
    bits = size.bit_length() - denominator.bit_length()
    if size << max(-bits, 0) >= denominator << max(bits, 0):
        bits += 1
    shift = max(bits - _PRECISION, _LEAST_EXPONENT - exponent)
    significand = _divide(size << max(-shift, 0), denominator << max(shift, 0))
    return -significand if numerator < 0 else significand, exponent + shift


def _divide(numerator: int, denominator: int) -> int:
    """To the nearest, and a tie to the even one."""
    quotient = numerator // denominator
    twice_left = (numerator - quotient * denominator) * 2
    return quotient + 1 if twice_left + (quotient & 1) > denominator else quotient


def _format(number: Number) -> bytes:
    significand, exponent = number
    scaled = _divide(abs(significand) * _DECIMAL_UNIT << max(exponent, 0), 1 << max(-exponent, 0))
    digits = _write_digits(scaled).rjust(_DECIMALS + 1, b"0")
    text = digits[:-_DECIMALS] + (b"." + digits[-_DECIMALS:]).rstrip(b"0").rstrip(b".")
    return b"-" + text if significand < 0 and scaled else text


def _read_digits(digits: bytes) -> int:
    if len(digits) <= _DIGITS_AT_ONCE:
        return int(digits or b"0")
    return int(digits[:-_DIGITS_AT_ONCE]) * _DIGITS_UNIT + int(digits[-_DIGITS_AT_ONCE:])


def _write_digits(number: int) -> bytes:
    if number < _DIGITS_UNIT:
        return b"%d" % number
    high, low = divmod(number, _DIGITS_UNIT)
    return b"%d" % high + (b"%d" % low).zfill(_DIGITS_AT_ONCE)

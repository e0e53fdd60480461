"""The x87 80-bit arithmetic of float counters, done with integers so that all machines agree."""

from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.protocol.errors import NOT_FLOAT, ReplyError
from shardkv.protocol.numbers import (
    DECIMAL,
    HEXADECIMAL,
    INFINITY,
    power_of_ten,
    split_decimal,
    write_fraction,
    write_int,
)

_PRECISION: Final = 64
_LEAST_EXPONENT: Final = -16445  # The binary exponent of the smallest positive number.
_RANGE_BITS: Final = 16384
_LONGEST_TEXT: Final = 5119
_HOPELESS_POWER: Final = 40_000  # With a larger exponent, any text of legal length is out of range.
_SHORT_WHOLE_LIMIT: Final = 1 << 44
_DECIMALS: Final = 17
_DECIMAL_UNIT: Final = 100_000_000_000_000_000
_FIVES_IN_UNIT: Final = 762_939_453_125  # 5**17
_DIGITS_AT_ONCE: Final = 4000  # Python refuses to convert an integer of more than 4,300 digits.
_DIGITS_UNIT: Final[int] = 10**_DIGITS_AT_ONCE
_scratch: Final = BytesWriter()

# A number is a significand and a binary exponent. Any number out of range stands for infinity.
Number = tuple[int, i64]


def add_long_doubles(current: bytes, increment: bytes, bad_current: bytes) -> bytes:
    """The sum as Redis prints it. `bad_current` is the error if `current` is no number."""
    left = parse_long_double(current, bad_current)
    right = parse_long_double(increment, NOT_FLOAT)
    total = sum_of(left, right)
    if is_infinite(left) or is_infinite(right) or is_infinite(total):
        raise ReplyError(b"ERR increment would produce NaN or Infinity")
    return format_long_double(total)


def sum_of(left: Number, right: Number) -> Number:
    fine, coarse = (left, right) if left[1] < right[1] else (right, left)
    return _rounded(fine[0] + (coarse[0] << int(coarse[1] - fine[1])), fine[1])


def difference(left: Number, right: Number) -> Number:
    return sum_of(left, (-right[0], right[1]))


def is_below(left: Number, right: Number) -> bool:
    if left[0] == 0 or right[0] == 0:
        return left[0] < right[0]
    # Aligning numbers whose sizes are far apart is slow, and then the larger one's sign decides.
    gap = _magnitude(left) - _magnitude(right)
    if gap:
        return left[0] < 0 if gap > 0 else right[0] > 0
    return difference(left, right)[0] < 0


def _magnitude(number: Number) -> i64:
    return i64(number[0].bit_length()) + number[1]


def largest_finite(sign: int) -> Number:
    return sign * ((1 << _PRECISION) - 1), _RANGE_BITS - _PRECISION


def check_finite(increment: bytes) -> None:
    """Raise unless the increment is a finite number. HINCRBYFLOAT checks this before the key."""
    is_plain = split_decimal(increment)[2] >= 0
    if not is_plain and is_infinite(parse_long_double(increment, NOT_FLOAT)):
        raise ReplyError(b"ERR value is NaN or Infinity")


def is_infinite(number: Number) -> bool:
    return _magnitude(number) > _RANGE_BITS


def parse_long_double(text: bytes, error: bytes) -> Number:
    whole, fraction, places = split_decimal(text)
    if places >= 0:
        unit = power_of_ten(places)
        fives = unit >> places
        sign: i64 = -1 if text.startswith(b"-") else 1
        if whole < _SHORT_WHOLE_LIMIT:
            return _nearest_short(
                sign, (whole << places) + fraction // fives, fraction % fives, fives, -places
            )
        return _nearest(int(sign) * (int(whole) * int(unit) + int(fraction)), fives, -places)
    if len(text) > _LONGEST_TEXT:
        raise ReplyError(error)
    decimal = DECIMAL.fullmatch(text)
    match = decimal or HEXADECIMAL.fullmatch(text)
    if match is None:
        if INFINITY.fullmatch(text):
            return -1 if text.startswith(b"-") else 1, _RANGE_BITS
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
        number = _rounded(digits, power - 4 * len(after))
    if number[0] == 0 or is_infinite(number):
        raise ReplyError(error)
    return number


def _nearest(numerator: int, denominator: int, exponent: i64) -> Number:
    """The number nearest to numerator / denominator * 2**exponent. The denominator is odd."""
    if numerator % denominator == 0:
        return _rounded(numerator // denominator, exponent)
    # Compute two more bits than are kept. Setting the last one records that there was a remainder,
    # so that the rounding does not mistake the quotient for a tie.
    shift = max(
        i64(denominator.bit_length()) - i64(numerator.bit_length()) + _PRECISION + 2, i64(0)
    )
    quotient = (numerator << int(shift)) // denominator
    return _rounded(quotient | 1, exponent - shift)


def _nearest_short(sign: i64, quotient: i64, rest: i64, divisor: i64, exponent: i64) -> Number:
    """Like `_nearest`, for `quotient + rest / divisor`, by long division that fits in an i64.

    The quotient has at most 62 bits. The divisor has at most 42 and is odd, so there is no tie.
    """
    if rest == 0:
        return sign * quotient, exponent
    while missing := 62 - i64(int(quotient).bit_length()):
        step = min(missing, i64(21))
        bits = (rest << step) // divisor
        rest = (rest << step) - bits * divisor
        quotient = quotient << step | bits
        exponent -= step
    last_bits = (rest * 4 + (divisor >> 1)) // divisor
    return int(sign * quotient) * 4 + int(sign * last_bits), exponent - 2


def _rounded(significand: int, exponent: i64) -> Number:
    excess = max(i64(significand.bit_length()) - _PRECISION, _LEAST_EXPONENT - exponent)
    if excess <= 0:
        return significand, exponent
    return _drop_bits(significand, excess), exponent + excess


def _drop_bits(number: int, bits: int) -> int:
    """Shift right by `bits`, rounding to the nearest integer and a tie to the even one."""
    kept = number >> bits
    half = 1 << bits - 1
    dropped = number & half + half - 1
    return kept + 1 if dropped > half or (dropped == half and kept & 1) else kept


def format_long_double(number: Number) -> bytes:
    significand, exponent = number
    size = abs(significand)
    fraction: i64 = 0
    if exponent >= 0:
        whole = size << int(exponent)
    else:
        bits = int(-exponent)
        whole = size >> bits
        scaled = (size & (1 << bits) - 1) * _FIVES_IN_UNIT
        bits -= _DECIMALS
        fraction = _drop_bits(scaled, bits) if bits > 0 else scaled << -bits
        if fraction == _DECIMAL_UNIT:
            whole += 1
            fraction = 0
    out = _scratch
    out.truncate(0)
    if significand < 0 and (whole != 0 or fraction != 0):
        out.write(b"-")
    _write_digits(out, whole)
    write_fraction(out, fraction, _DECIMALS)
    return out.getvalue()


def _read_digits(digits: bytes) -> int:
    if len(digits) <= _DIGITS_AT_ONCE:
        return int(digits or b"0")
    return int(digits[:-_DIGITS_AT_ONCE]) * _DIGITS_UNIT + int(digits[-_DIGITS_AT_ONCE:])


def _write_digits(out: BytesWriter, number: int) -> None:
    if number < _DIGITS_UNIT:
        write_int(out, number)
    else:
        high, low = divmod(number, _DIGITS_UNIT)
        out.write(b"%d" % high + (b"%d" % low).zfill(_DIGITS_AT_ONCE))

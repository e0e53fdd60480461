"""Loitsch's Grisu2 algorithm, which gives a double the same decimal digits as Redis does.

The digits always read back as the same double, but they are not always the shortest that would, so
Python's `repr` gives other text. All the arithmetic fits in an i64, which keeps it fast when
compiled.
"""

import math
import struct
from fractions import Fraction
from typing import Final

from librt.strings import BytesWriter, read_i64_le, write_f64_le
from mypy_extensions import i64

_FIRST_POWER: Final = -348
_POWER_STEP: Final = 8
_MOST_FRACTION_BITS: Final = 60
_HIDDEN_BIT: Final = 1 << 52
_LOW_BITS: Final = 5  # A 64-bit product overflows an i64, so its low 5 bits are kept separately.
_scratch: Final = BytesWriter()


def _power_of_ten(power: int) -> tuple[int, int, int]:
    """10**power as the high and low halves of a 64-bit significand, and a binary exponent."""
    exponent = math.floor(power * math.log2(10)) - 63
    significand = round(Fraction(10) ** power / Fraction(2) ** exponent)
    return significand >> 32, significand & 0xFFFFFFFF, exponent


_POWERS: Final = b"".join(
    [struct.pack("<3q", *_power_of_ten(power)) for power in range(_FIRST_POWER, 341, _POWER_STEP)]
)


def _cached_power(index: i64) -> tuple[i64, i64, i64]:
    at = index * 24
    return read_i64_le(_POWERS, at), read_i64_le(_POWERS, at + 8), read_i64_le(_POWERS, at + 16)


def decimal_digits(number: float) -> tuple[i64, i64]:
    """`(digits, scale)` such that digits * 10**scale reads back as this positive, normal double."""
    significand, exponent = _split(number)
    index: i64 = (int(float(-23 - exponent) * 0.30103) - _FIRST_POWER) // _POWER_STEP
    while -exponent - _cached_power(index)[2] > _MOST_FRACTION_BITS:
        index += 1
    high, low, power_exponent = _cached_power(index)
    point: i64 = -exponent - power_exponent
    scale = -(_FIRST_POWER + index * _POWER_STEP)

    # Scale the number, and the two ends of the interval that rounds to it. The unit is a quarter of
    # the significand's last bit.
    middle = significand * 4
    top, top_low = _multiply(middle + 2, high, low, -1)
    exact, exact_low = _multiply(middle, high, low, 0)
    bottom, bottom_low = _multiply(middle - (1 if significand == _HIDDEN_BIT else 2), high, low, 1)
    slack = (top - bottom << _LOW_BITS) + top_low - bottom_low
    excess = (top - exact << _LOW_BITS) + top_low - exact_low
    digits = top >> point - _LOW_BITS
    rest = (top - (digits << point - _LOW_BITS) << _LOW_BITS) + top_low

    if rest <= slack:
        while digits % 10 == 0:
            digits //= 10
            scale += 1
        return digits, scale
    while rest >= slack:
        # Multiplying by five and moving the binary point multiplies by ten without overflow.
        point -= 1
        rest *= 5
        slack *= 5
        excess *= 5
        digit = rest >> point
        rest -= digit << point
        digits = digits * 10 + digit
        scale -= 1
    unit = i64(1) << point
    while slack - rest >= unit and excess - rest > unit >> 1:
        digits -= 1  # This is nearer to the number, and still inside the interval.
        rest += unit
    return digits, scale


def _split(number: float) -> tuple[i64, i64]:
    """Like `math.frexp`, but faster when compiled, and with the significand as a 53-bit integer."""
    _scratch.truncate(0)
    write_f64_le(_scratch, number)
    bits = read_i64_le(_scratch.getvalue(), 0)
    return bits & (_HIDDEN_BIT - 1) | _HIDDEN_BIT, (bits >> 52) - 1022


def _multiply(factor: i64, high: i64, low: i64, nudge: i64) -> tuple[i64, i64]:
    """Multiply a 55-bit factor by the 64-bit number whose halves are `high` and `low`.

    The product is rounded to its top 64 bits, and `nudge` is added. Returns its high bits and its
    _LOW_BITS low bits.
    """
    upper = factor >> 28
    lower = factor & 0xFFFFFFF
    carry = upper * low + (lower * low >> 28) + (1 << 26)
    carry = ((carry >> 4) + lower * high >> 23) + nudge
    return upper * high + (carry >> _LOW_BITS), carry & 31

"""Loitsch's Grisu2, which gives a double the digits that Redis gives it.

They always read back as the same double, but now and then they are not the fewest that would,
so Python's `repr` cannot stand in. Every step stays within an i64.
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
_LOW_BITS: Final = 5  # a 64-bit product is held as its other bits and these
_scratch: Final = BytesWriter()


def _power_of_ten(power: int) -> tuple[int, int, int]:
    """The halves of its 64-bit significand, and its power of two."""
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
    """A positive, normal double as an integer and a power of ten."""
    significand, exponent = _split(number)
    index: i64 = (int(float(-23 - exponent) * 0.30103) - _FIRST_POWER) // _POWER_STEP
    while -exponent - _cached_power(index)[2] > _MOST_FRACTION_BITS:
        index += 1
    high, low, power_exponent = _cached_power(index)
    point: i64 = -exponent - power_exponent
    scale = -(_FIRST_POWER + index * _POWER_STEP)

    # In quarters of the last bit: the number, and the edges of what rounds to it.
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
        # Times ten, as times five with the point moved: that cannot overflow.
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
        digits -= 1  # nearer to the number, and still within the edges
        rest += unit
    return digits, scale


def _split(number: float) -> tuple[i64, i64]:
    """What `math.frexp` gives, with the 53 bits as an integer and no generic call."""
    _scratch.truncate(0)
    write_f64_le(_scratch, number)
    bits = read_i64_le(_scratch.getvalue(), 0)
    return bits & (_HIDDEN_BIT - 1) | _HIDDEN_BIT, (bits >> 52) - 1022


def _multiply(factor: i64, high: i64, low: i64, nudge: i64) -> tuple[i64, i64]:
    """The top 64 bits, rounded and then nudged, of 55 bits times 64."""
    upper = factor >> 28
    lower = factor & 0xFFFFFFF
    carry = upper * low + (lower * low >> 28) + (1 << 26)
    carry = ((carry >> 4) + lower * high >> 23) + nudge
    return upper * high + (carry >> _LOW_BITS), carry & 31

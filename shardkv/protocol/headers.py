"""A fast path for RESP's header lines, such as `*3` and `$16`, that reads 8 bytes at once."""

from typing import Final

from librt.strings import read_i64_le
from mypy_extensions import i64

_CR: Final = 13


def short_header(buffer: bytes, at: i64, marker: i64) -> tuple[i64, i64]:
    """The number in the header line at `at`, and the position after that line.

    The number is -1 unless the line is complete, starts with `marker` and has at most six digits.
    """
    size: i64 = len(buffer)
    if at + 8 <= size:
        word = read_i64_le(buffer, at)
    elif size >= 8 and at < size:
        word = read_i64_le(buffer, size - 8) >> ((at + 8 - size) << 3)
    else:
        return -1, at
    number = ((word >> 8) & 0xFF) - 48
    if word & 0xFF != marker or number < 0 or number > 9:
        return -1, at
    end = at + 4
    word >>= 16
    while word & 0xFF != _CR:
        digit = (word & 0xFF) - 48
        if digit < 0 or digit > 9 or number == 0:
            return -1, at
        number = number * 10 + digit
        word >>= 8
        end += 1
    return number if end <= size else i64(-1), end

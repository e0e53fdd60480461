"""Comparing bytes where they lie."""

from librt.strings import read_i64_le
from mypy_extensions import i64


def equal_at(data: bytes, at: i64, item: bytes) -> bool:
    """Compare without making a slice. `data` must be long enough."""
    size: i64 = len(item)
    if size < 8:
        for offset in range(size):  # noqa: SIM110 (a generator is slow when compiled)
            if data[at + offset] != item[offset]:
                return False
        return True
    # Names tend to differ at their ends.
    offset = size - 8
    while offset > 0:
        if read_i64_le(data, at + offset) != read_i64_le(item, offset):
            return False
        offset -= 8
    return read_i64_le(data, at) == read_i64_le(item, 0)


def upper_case(word: bytes) -> bytes:
    """Options mostly come in upper case, and `upper` is a generic call that makes a copy."""
    for at in range(i64(len(word))):
        if word[at] >= 97:
            return word.upper()
    return word

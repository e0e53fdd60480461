"""Comparing bytes without copying them."""

from librt.strings import read_i32_le, read_i64_le
from mypy_extensions import i64


def equal_at(data: bytes, at: i64, item: bytes) -> bool:
    """Whether `item` is in `data` at position `at`. `data` must be long enough."""
    size: i64 = len(item)
    if size < 4:
        return size == 0 or (
            data[at + size - 1] == item[size - 1]
            and data[at] == item[0]
            and data[at + (size >> 1)] == item[size >> 1]
        )
    if size < 8:
        if read_i32_le(data, at + size - 4) != read_i32_le(item, size - 4):
            return False
        return read_i32_le(data, at) == read_i32_le(item, 0)
    # Compare from the end, where keys that share a prefix differ.
    offset = size - 8
    while offset > 0:
        if read_i64_le(data, at + offset) != read_i64_le(item, offset):
            return False
        offset -= 8
    return read_i64_le(data, at) == read_i64_le(item, 0)


def upper_case(word: bytes) -> bytes:
    """`word.upper()`, without the slow call and the copy if it is in upper case already."""
    for at in range(i64(len(word))):
        if word[at] >= 97:
            return word.upper()
    return word

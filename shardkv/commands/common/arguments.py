"""Arguments that lists and sorted sets read in the same way."""

from mypy_extensions import i64

from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between


def clamp_range(start: int, stop: int, size: i64) -> tuple[i64, i64]:
    """Inclusive indexes, negative from the end, as a half-open range. (0, 0) if it is empty."""
    length: int = size
    if start < 0:
        start = max(start + length, 0)
    if stop < 0:
        stop += length
    if start > stop or start >= length:
        return 0, 0
    return i64(start), i64(min(stop + 1, length))


def parse_end(word: bytes, first_end: bytes, second_end: bytes) -> bool:
    """Whether `word` names the first of two ends, which are given in upper case."""
    if word != first_end and word != second_end:
        word = word.upper()
        if word != first_end and word != second_end:
            raise ReplyError(SYNTAX)
    return word == first_end


def parse_multi_pop(
    args: list[bytes], first_end: bytes, second_end: bytes
) -> tuple[list[bytes], bool, int]:
    """Read `numkeys key [key ...] END [COUNT count]`: the keys, which end, and the count."""
    key_count = parse_int_between(args[0], 1, INT64_MAX, b"ERR numkeys should be greater than 0")
    end_at = key_count + 1
    if end_at >= len(args):
        raise ReplyError(SYNTAX)
    is_first = parse_end(args[end_at], first_end, second_end)
    count = 1
    options = len(args) - end_at - 1
    if options >= 2 and args[end_at + 1].upper() == b"COUNT":
        count = parse_int_between(
            args[end_at + 2], 1, INT64_MAX, b"ERR count should be greater than 0"
        )
        options -= 2
    if options:
        raise ReplyError(SYNTAX)
    return args[1:end_at], is_first, count

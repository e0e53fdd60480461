"""Random picks, for SRANDMEMBER, SPOP, HRANDFIELD and ZRANDMEMBER."""

from collections.abc import Callable
from typing import Final

from librt.random import randrange
from mypy_extensions import i64

from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between

# A negative count can make a reply of any size from a single member, so it needs its own limits.
MOST_REPEATS: Final = 10_000_000
MOST_REPEATED_BYTES: Final = 512 * 1024 * 1024
_TOO_MANY: Final = b"ERR value is out of range, a negative count may ask for at most "


def parse_draw(args: list[bytes], keyword: bytes) -> tuple[i64, bool]:
    """Parse `key count [KEYWORD]` into the count, and whether that upper-case keyword is there."""
    count = parse_count(args[1])
    paired = len(args) > 2
    if len(args) > 3 or (paired and args[2].upper() != keyword):
        raise ReplyError(SYNTAX)
    if paired and abs(count) > INT64_MAX // 2:
        raise ReplyError(b"ERR value is out of range")
    return count, paired


def parse_count(text: bytes) -> int:
    return parse_int_between(text, -INT64_MAX, INT64_MAX)


def draw(
    count: i64, size: i64, pick: Callable[[], bytes], listing: Callable[[], list[bytes]]
) -> list[bytes]:
    """Pick up to `count` distinct members of `size` or, if it is negative, that many with repeats.

    `pick` returns one random member, and `listing` returns a new list of them all.
    """
    if count >= size:
        return listing()
    if count < 0:
        return _draw_with_repeats(-count, size, pick, listing)
    if count * 3 > size:
        members = listing()
        for at in range(count):
            other = randrange(at, size)
            members[at], members[other] = members[other], members[at]
        return members[:count]
    picked: dict[bytes, None] = {}
    while len(picked) < count:
        picked[pick()] = None
    return list(picked)


def check_repeated_size(items: list[bytes]) -> None:
    """Raise if a reply of these items, which were picked with repeats, would be too large."""
    total: i64 = 0
    for item in items:
        total += len(item)
    if total > MOST_REPEATED_BYTES:
        raise ReplyError(_TOO_MANY + b"%d bytes" % MOST_REPEATED_BYTES)


def _draw_with_repeats(
    count: i64, size: i64, pick: Callable[[], bytes], listing: Callable[[], list[bytes]]
) -> list[bytes]:
    if count > MOST_REPEATS:
        raise ReplyError(_TOO_MANY + b"%d elements" % MOST_REPEATS)
    if count * 3 > size:
        members = listing()
        picks = [members[randrange(size)] for _ in range(count)]
    else:
        picks = [pick() for _ in range(count)]
    check_repeated_size(picks)
    return picks

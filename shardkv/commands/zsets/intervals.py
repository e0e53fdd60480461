"""Intervals of a sorted set by rank, score or name. Each is resolved to a range of ranks."""

import math
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.commands.common.arguments import clamp_range
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import as_float, parse_int
from shardkv.store.types.zset.zset import SortedSet

BY_RANK: Final = 0
BY_SCORE: Final = 1
BY_LEX: Final = 2

_BAD_SCORE: Final = b"ERR min or max is not a float"


@mypyc_attr(acyclic=True)
class Interval:
    def ranks(self, zset: SortedSet) -> tuple[i64, i64]:
        """A half-open range of ascending ranks."""
        raise NotImplementedError


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _RankInterval(Interval):
    def __init__(self, start: bytes, stop: bytes, reverse: bool) -> None:
        self._start = parse_int(start)
        self._stop = parse_int(stop)
        self._reverse = reverse

    def ranks(self, zset: SortedSet) -> tuple[i64, i64]:
        size = zset.size()
        start, stop = clamp_range(self._start, self._stop, size)
        return (size - stop, size - start) if self._reverse else (start, stop)


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _ScoreInterval(Interval):
    def __init__(self, low: bytes, high: bytes) -> None:
        self._low_open = low.startswith(b"(")
        self._high_open = high.startswith(b"(")
        self._low = _parse_score_bound(low[1:] if self._low_open else low)
        self._high = _parse_score_bound(high[1:] if self._high_open else high)

    def ranks(self, zset: SortedSet) -> tuple[i64, i64]:
        start = zset.score_rank(self._low, self._low_open)
        return start, max(start, zset.score_rank(self._high, not self._high_open))


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class _LexInterval(Interval):
    def __init__(self, low: bytes, high: bytes) -> None:
        self._low = _check_lex_bound(low)
        self._high = _check_lex_bound(high)

    def ranks(self, zset: SortedSet) -> tuple[i64, i64]:
        start = _lex_rank(zset, self._low, self._low.startswith(b"("))
        return start, max(start, _lex_rank(zset, self._high, self._high.startswith(b"[")))


def parse_interval(by: i64, first: bytes, last: bytes, reverse: bool = False) -> Interval:
    """With `reverse`, the bounds are given from the high end."""
    if by == BY_RANK:
        return _RankInterval(first, last, reverse)
    low, high = (last, first) if reverse else (first, last)
    if by == BY_SCORE:
        return _ScoreInterval(low, high)
    return _LexInterval(low, high)


def _parse_score_bound(text: bytes) -> float:
    """Parse a bound. As in Redis it may be empty, start with spaces or exceed a double's range."""
    if text == b"-inf":
        return -math.inf
    if text == b"+inf":
        return math.inf
    bound = as_float(text)
    if bound is not None:
        return bound
    if b"_" in text or not (text == b"" or text[-1:].isalnum()):
        raise ReplyError(_BAD_SCORE)
    try:
        bound = float(text or b"0")
    except ValueError:
        raise ReplyError(_BAD_SCORE) from None
    if math.isnan(bound):
        raise ReplyError(_BAD_SCORE)
    return bound


def _check_lex_bound(text: bytes) -> bytes:
    if text[:1] in (b"[", b"(") or text in (b"-", b"+"):
        return text
    raise ReplyError(b"ERR min or max not valid string range item")


def _lex_rank(zset: SortedSet, bound: bytes, past: bool) -> i64:
    if bound == b"-":
        return 0
    if bound == b"+":
        return zset.size()
    return zset.lex_rank(bound[1:], past)

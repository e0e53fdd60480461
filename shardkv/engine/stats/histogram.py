"""Buckets of microseconds: one each up to 16, then eight to every doubling."""

import math
from collections.abc import Mapping
from typing import Final

from mypy_extensions import i64

_STEPS: Final = 8


def bucket_of(microseconds: i64) -> i64:
    bucket: i64 = 0
    while microseconds >= 2 * _STEPS:
        microseconds >>= 1
        bucket += _STEPS
    return bucket + microseconds


def upper_edge(bucket: int) -> int:
    """Every duration in the bucket is shorter than this many microseconds."""
    doublings = max(bucket // _STEPS - 1, 0)
    return (bucket - doublings * _STEPS + 1) << doublings


def percentile(counts: Mapping[int, int], percent: float) -> int:
    wanted = max(math.ceil(sum(counts.values()) * percent / 100), 1)
    for bucket in sorted(counts):
        wanted -= counts[bucket]
        if wanted <= 0:
            return upper_edge(bucket)
    return 0


def count_within(counts: Mapping[int, int], microseconds: int) -> int:
    """Exact when the bound is a power of two."""
    return sum([count for bucket, count in counts.items() if upper_edge(bucket) <= microseconds])

"""Brings the buckets that are about to be looked up into the CPU's cache, several at a time.

In a large table each lookup waits for main memory. When the reads are issued together, those
waits overlap. Prefetching is only a hint: a wrong guess costs nothing but time.
"""

from typing import Final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.table.hashing import hash_of
from shardkv.store.table.table import Table

AHEAD: Final = 16  # How many lookups are prefetched together.
FEWEST_BUCKETS: Final = 512  # A smaller table stays in the cache anyway.
_LONGEST_NAME: Final = 256  # Anything longer is probably a value, and not worth hashing whole.
_codes: Final = vec[i64]([0] * AHEAD)


def hash_of_name(buffer: bytes, start: i64, size: i64) -> i64:
    """The hash code by which to prefetch the key or member at `buffer[start : start + size]`."""
    return hash_of(buffer, start, min(size, i64(_LONGEST_NAME)))


def prefetch_keys(table: Table, keys: list[bytes], start: i64, step: i64) -> None:
    """Prefetch up to AHEAD of `keys[start::step]`."""
    if table.bucket_count() < FEWEST_BUCKETS:
        return
    codes = _codes
    count: i64 = 0
    while count < AHEAD and start < len(keys):
        key = keys[start]
        codes[count] = hash_of(key, 0, len(key))
        count += 1
        start += step
    table.prefetch(codes, count)


def prefetch_buckets(table: Table, first: i64) -> None:
    """Prefetch AHEAD consecutive buckets, for a walk in index order."""
    if table.bucket_count() < FEWEST_BUCKETS:
        return
    codes = _codes
    for at in range(i64(AHEAD)):
        codes[at] = first + at
    table.prefetch(codes, AHEAD)

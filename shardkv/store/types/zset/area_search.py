"""Finds the members of a sorted set whose scores, as geohashes, are inside an area."""

from typing import Final

from librt.strings import BytesWriter, read_f64_le
from mypy_extensions import i64

from shardkv.protocol.spans import write_span
from shardkv.store.types.zset.geohash import Area, Sieve
from shardkv.store.types.zset.scored_range import ScoredRange
from shardkv.store.types.zset.scored_run import record_end
from shardkv.store.types.zset.zset import SortedSet

_BATCH: Final = 128


def places_within(places: SortedSet, area: Area, most: i64) -> ScoredRange:
    """The first `most` places that are found, or with 0 all of them."""
    out = BytesWriter()
    found: i64 = 0
    sieve = Sieve(area)
    for low, high in area.score_ranges():
        low, high = sieve.narrow(low, high)
        stop = places.score_rank(high, False)
        for start in range(places.score_rank(low, False), stop, _BATCH):
            run = places.records(start, min(start + _BATCH, stop)).run
            end: i64 = 0
            while end < len(run):
                at = end
                end = record_end(run, at)
                if sieve.passes(read_f64_le(run, at)):
                    write_span(out, run, at, end)
                    found += 1
                    if found == most:
                        return ScoredRange(out.getvalue(), found)
    return ScoredRange(out.getvalue(), found)

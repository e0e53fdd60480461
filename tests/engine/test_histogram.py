from collections import Counter

from shardkv.engine.stats.histogram import bucket_of, count_within, percentile, upper_edge


def test_a_bucket_is_at_most_an_eighth_wider_than_its_durations():
    for duration in [*range(3000), *(2**power + step for power in range(40) for step in (-1, 0))]:
        assert duration < upper_edge(bucket_of(duration)) <= duration * 9 // 8 + 1


def test_percentiles_and_bounds():
    counts = Counter(bucket_of(duration) for duration in [3] * 98 + [100, 5000])
    assert [percentile(counts, point) for point in (0, 50, 99, 100)] == [4, 4, 104, 5120]
    assert [count_within(counts, bound) for bound in (2, 4, 128, 8192)] == [0, 98, 99, 100]

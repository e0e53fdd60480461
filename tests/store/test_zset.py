import bisect
import math
import random
import tracemalloc

import pytest
from librt.strings import BytesWriter

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.zset.scored_range import ScoredRange
from shardkv.store.types.zset.scored_run import in_order, record_at, record_offsets, write_record
from shardkv.store.types.zset.zset import SortedSet, zset_of


def records(zset, start=0, stop=None):
    return unpacked(zset.records(start, zset.size() if stop is None else stop).run)


def unpacked(run):
    return [record_at(run, at)[:2] for at in record_offsets(run)]


def packed(pairs):
    out = BytesWriter()
    for score, member in pairs:
        write_record(out, score, member)
    return out.getvalue()


def filled(ordered):
    return zset_of(DEFAULT_LIMITS, ScoredRange(packed(ordered), len(ordered)))


@pytest.mark.parametrize(
    ("names", "distinct_scores", "padding", "steps"),
    [(20, 4, 0, 1500), (6000, 1, 0, 9000), (6000, 900, 0, 9000), (400, 3, 3000, 1200)],
)
def test_behaves_like_a_sorted_list(names, distinct_scores, padding, steps):
    rng = random.Random(names + distinct_scores)
    zset, scores, order = SortedSet(DEFAULT_LIMITS), {}, []
    choices = [*map(float, range(distinct_scores)), math.inf, -math.inf]
    for step in range(steps):
        number = rng.randrange(names)
        member = b"%d" % number + b"\0" * (padding * (number % 3))
        score = rng.choice(choices)
        growing = step < steps * 0.6
        start = rng.randint(0, len(order))
        stop = min(len(order), start + rng.choice([0, 1, 5, 70]))
        assert zset.score(member) == scores.get(member)
        if member in scores:
            rank = bisect.bisect_left(order, (scores[member], member))
            assert zset.rank(member) == rank
            del order[rank]
        else:
            assert zset.rank(member) == -1
        if rng.random() < (0.9 if growing else 0.3):
            assert zset.put(member, score) == (member not in scores)
            scores[member] = score
            bisect.insort(order, (score, member))
        else:
            assert zset.remove(member) == (scores.pop(member, None) is not None)
        start, stop = min(start, len(order)), min(stop, len(order))
        assert records(zset, start, stop) == order[start:stop]
        if not growing and rng.random() < 0.05:
            zset.take(start, stop)
            for _, gone in order[start:stop]:
                del scores[gone]
            del order[start:stop]
        assert zset.score_rank(score, False) == bisect.bisect_left(order, (score, b""))
        assert zset.score_rank(score, True) == bisect.bisect_left(order, (score, b"z"))
        assert zset.size() == len(order)
    assert records(zset) == order


def test_a_deep_tree_survives_wide_cuts_and_being_emptied():
    rng = random.Random(1)
    order = [(float(n // 3), b"%06d" % n) for n in range(40_000)]
    zset = filled(order)
    while order:
        start = rng.randrange(len(order))
        stop = min(len(order), start + rng.randint(1, 3000))
        zset.take(start, stop)
        del order[start:stop]
        for rank in rng.sample(range(len(order)), min(20, len(order))):
            assert zset.rank(order[rank][1]) == rank
    assert zset.put(b"a", 1.0)
    assert records(zset) == [(1.0, b"a")]


@pytest.mark.parametrize("size", [10, 1000])
@pytest.mark.parametrize("slope", [0, 1])
def test_lex_ranks_wherever_members_are_alphabetical(size, slope):
    members = [b"%04d" % (2 * n) for n in range(size)]
    zset = filled([(float(n * slope), member) for n, member in enumerate(members)])
    for probe in [b"", b"0", b"0004", b"0005", b"0004\0", b"1", b"9"]:
        assert zset.lex_rank(probe, False) == bisect.bisect_left(members, probe)
        assert zset.lex_rank(probe, True) == bisect.bisect_right(members, probe)


@pytest.mark.parametrize("size", [5, 128, 3000])
def test_a_clone_is_independent_and_chunks_give_everything_once(size):
    order = [(float(n), b"m%d" % n) for n in range(size)]
    zset = filled(order)
    twin = zset.clone()
    zset.take(1, size - 1)
    zset.put(b"m0", 99.0)
    members, scores = [], []
    cursor = twin.scored_chunk(0, members, scores)
    while cursor:
        cursor = twin.scored_chunk(cursor, members, scores)
    assert list(zip(scores, members, strict=True)) == order
    assert twin.score(b"m0") == 0.0


def test_the_packed_form_makes_the_same_set():
    zset = filled([(1.0, b""), (1.0, b"a"), (2.5, b"b")])
    assert records(SortedSet(DEFAULT_LIMITS, zset.inline())) == records(zset)
    zset.put(b"x" * 65, 0.0)
    assert (zset.inline(), zset.encoding()) == (None, b"skiplist")


def test_the_footprint_is_near_the_truth_and_it_is_freed_in_slices():
    order = [(float(n), b"member:%09d" % n) for n in range(30_000)]
    tracemalloc.start()
    try:
        zset = filled(order)
        used = tracemalloc.get_traced_memory()[0]
        assert zset.footprint() == pytest.approx(used, rel=0.25)
        slices = sum(1 for _ in iter(zset.free_part, True))
        assert slices > 5
        assert tracemalloc.get_traced_memory()[0] < used / 10
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("size", [0, 1, 2, 7, 64, 1000])
@pytest.mark.parametrize("distinct_scores", [1, 5, 10**6])
def test_records_are_put_in_order(size, distinct_scores):
    rng = random.Random(size)
    pairs = [
        (float(rng.randrange(distinct_scores)), rng.randbytes(rng.choice([0, 3, 9, 70, 300])))
        for _ in range(size)
    ]
    assert unpacked(in_order(packed(pairs))) == sorted(pairs)


@pytest.mark.parametrize("size", [1, 128, 129, 9000])
@pytest.mark.parametrize("arrangement", ["ascending", "descending", "rotated"])
def test_loading_in_chunks_gives_the_same_set_in_any_order(size, arrangement):
    order = sorted((float(n // 3), b"m%d" % n) for n in range(size))
    given = {"ascending": order, "descending": order[::-1], "rotated": order[256:] + order[:256]}
    zset = SortedSet(DEFAULT_LIMITS)
    zset.reserve(size)
    for start in range(0, size, 256):
        scores, members = zip(*given[arrangement][start : start + 256], strict=True)
        assert zset.load(list(members), list(scores))
    assert records(zset) == order
    assert [zset.rank(member) for _, member in order] == list(range(size))
    assert not zset.load([b"m0"], [math.inf])


@pytest.mark.parametrize("size", [2, 200])
def test_loading_refuses_a_member_twice(size):
    members = [b"m%d" % n for n in range(size - 1)] + [b"m0"]
    assert not SortedSet(DEFAULT_LIMITS).load(members, [float(n) for n in range(size)])

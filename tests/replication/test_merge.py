"""The order in which the writes of several processes enter the stream."""

import random

import pytest

from shardkv.ipc.messages import Writes
from shardkv.replication.merge import Merge


def writes(stamp, barrier=b"", parties=()):
    return Writes(stamp, 1, b"%d" % stamp, barrier=barrier, parties=parties)


def taken(merge, horizon):
    return [[part.stamp for part in parts] for parts in merge.take(horizon)]


def test_writes_come_out_by_stamp_up_to_the_horizon():
    merge = Merge()
    for source, stamp in [(0, 2), (0, 5), (1, 1), (1, 3), (-1, 4)]:
        merge.add(source, writes(stamp))
    assert taken(merge, 3) == [[1], [2], [3]]
    assert (merge.oldest_stamp(), merge.size) == (4, 2)


def test_a_missing_part_holds_back_only_the_parties():
    merge = Merge()
    merge.add(0, writes(1, b"hold", [0, 1])), merge.add(0, writes(2)), merge.add(2, writes(3))
    assert taken(merge, 9) == [[3]]
    merge.add(1, writes(4)), merge.add(1, writes(5, b"hold", [0, 1]))
    assert taken(merge, 4) == [[4]]
    assert taken(merge, 9) == [[1, 5], [2]]
    assert (merge.oldest_stamp(), merge.size) == (None, 0)


@pytest.mark.parametrize("seed", range(20))
def test_the_order_does_not_depend_on_when_the_writes_arrive(seed):
    rng = random.Random(seed)
    unsent, expected, stamp = {source: [] for source in range(4)}, [], 0
    for number in range(100):
        parties = sorted(rng.sample(range(4), rng.choice([1, 1, 1, 2, 4])))
        barrier = b"%d" % number if len(parties) > 1 else b""
        stamps = rng.sample(range(stamp + 1, stamp + 5), len(parties))
        for source, each in zip(parties, stamps, strict=True):
            unsent[source].append(writes(each, barrier, parties))
        expected.append(stamps)
        stamp += 4

    merge, found = Merge(), []
    while waiting := [source for source, queue in unsent.items() if queue]:
        source = rng.choice(waiting)
        merge.add(source, unsent[source].pop(0))
        horizon = min((queue[0].stamp - 1 for queue in unsent.values() if queue), default=stamp)
        found += taken(merge, horizon)
    assert found == expected

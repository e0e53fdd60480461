import collections
import random

import pytest

from shardkv.store.table.hashing import hash_of

SHAPES = {
    "numbers": lambda n: b"%d" % n,
    "padded": lambda n: b"key:%012d" % n,
    "prefixed": lambda n: b"%d:the-rest-is-always-the-same" % n,
    "binary": lambda n: n.to_bytes(8, "big"),
    "three bytes": lambda n: n.to_bytes(3, "little"),
    "long": lambda n: b"x" * 300 + b"%d" % n,
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("shift", [0, 14])
def test_regular_keys_spread_over_buckets_and_tags(shape, shift):
    keys = map(SHAPES[shape], range(16_384))
    loads = collections.Counter(hash_of(key, 0, len(key)) >> shift & 2047 for key in keys)
    assert len(loads) > 2000
    assert max(loads.values()) < 40  # the mean is 8


def test_a_key_hashes_the_same_wherever_it_lies():
    rng = random.Random(1)
    for size in (*range(20), 255, 256, 257):
        key = rng.randbytes(size)
        assert hash_of(b"abc" + key + rng.randbytes(9), 3, size) == hash_of(key, 0, size)

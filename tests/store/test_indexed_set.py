import random

from shardkv.store.types.set.indexed_set import IndexedSet


def test_members_keep_their_numbers_as_it_grows():
    rng = random.Random(0)
    indexed, numbers = IndexedSet(0), {}
    for _ in range(5000):
        member = b"x" * rng.choice([0, 300]) + b"%d" % rng.randrange(1500)
        assert indexed.add_or_find(member) == numbers.setdefault(member, len(numbers))
    assert indexed.members == list(numbers)

import random

from shardkv.store.types.set.indexed_set import Roster


def test_members_keep_their_numbers_as_it_grows():
    rng = random.Random(0)
    roster, numbers = Roster(0), {}
    for _ in range(5000):
        member = b"x" * rng.choice([0, 300]) + b"%d" % rng.randrange(1500)
        assert roster.enrol(member) == numbers.setdefault(member, len(numbers))
    assert roster.members == list(numbers)

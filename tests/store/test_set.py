import random

import pytest

from shardkv.store.types.set.set import Set

SMALL = [b"%d" % number for number in range(-150, 150)]
EDGES = [b"%d" % (sign * 2**bits - one) for sign in (1, -1) for bits in (15, 31) for one in (0, 1)]
NUMBERS = [*SMALL, *EDGES, b"9223372036854775807", b"-9223372036854775808"]
WORDS = [b"", b"\0", b"\0\0", b"01", b"-0", b"9223372036854775808"]


def chunked(members):
    items = []
    cursor = members.chunk(0, items)
    while cursor:
        cursor = members.chunk(cursor, items)
    return items


@pytest.mark.parametrize(
    ("pool", "limit", "encoding"),
    [
        (NUMBERS, 400, b"intset"),
        (NUMBERS, 20, b"hashtable"),
        (NUMBERS + WORDS, 400, b"listpack"),
        (NUMBERS + WORDS, 20, b"hashtable"),
    ],
)
@pytest.mark.parametrize("seed", range(2))
def test_behaves_like_a_set(local, pool, limit, encoding, seed):
    local.configure(set_max_intset_entries=limit, set_max_listpack_entries=limit)
    rng = random.Random(seed)
    members, model = Set(local.keyspace.limits), set()
    for _ in range(300):
        some = rng.choices(pool, k=rng.choice([1, 3, 30]))
        if rng.random() < 0.6:
            assert members.add_all(some) == len(set(some) - model)
            model |= set(some)
        else:
            assert members.remove_all(some) == len(set(some) & model)
            model -= set(some)

        assert members.size() == len(model)
        assert all(members.has(member) == (member in model) for member in some + WORDS)
        assert sorted(chunked(members)) == sorted(model)
        if members.encoding() == b"intset":
            assert members.members() == sorted(model, key=int)
        if model:
            assert members.random_member() in model
        packed = members.inline()
        members = members.clone() if packed is None else Set(local.keyspace.limits, packed)
    assert members.encoding() == encoding


@pytest.mark.parametrize("seed", range(20))
def test_adding_together_gives_the_order_of_adding_in_turn(local, seed):
    some = random.Random(seed).choices(SMALL[:30] + WORDS[:3], k=20)
    together, in_turn = Set(local.keyspace.limits), Set(local.keyspace.limits)
    together.add_all(some)
    for member in some:
        in_turn.add(member)
    assert together.members() == in_turn.members()

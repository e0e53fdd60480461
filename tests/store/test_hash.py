import random

import pytest

from shardkv.store.database import KEEP_DEADLINE
from shardkv.store.types.hash import Hash
from shardkv.store.value import EVERYTHING, NEVER, NO_DEADLINE


def chunked(fields):
    items = []
    cursor = fields.chunk(0, items)
    while cursor:
        cursor = fields.chunk(cursor, items)
    return list(zip(items[::2], items[1::2], strict=True))


@pytest.mark.parametrize("limit", [0, 10, 400])
@pytest.mark.parametrize("seed", range(3))
def test_behaves_like_a_dict_with_deadlines(local, limit, seed):
    local.configure(hash_max_listpack_entries=limit)
    rng = random.Random(seed)
    fields, model, deadlines = Hash(local.keyspace.limits), {}, {}
    for now in range(1, 400):
        names = [b"f%d" % rng.randrange(200) for _ in range(rng.choice([1, 3, 30]))]
        deadline = rng.choice([NO_DEADLINE, KEEP_DEADLINE, now + rng.randrange(40)])
        action = rng.randrange(5)
        gone = []
        if action < 2:
            value = b"v" * rng.randrange(20)
            pairs = [item for name in names for item in (name, value)]
            assert fields.put_all(pairs, 0, deadline) == len(set(names) - set(model))
            model |= dict.fromkeys(names, value)
            if deadline != KEEP_DEADLINE:
                deadlines |= dict.fromkeys(names, deadline)
        elif action == 2:
            gone = set(names) & set(model)
            assert fields.remove_all(names) == len(gone)
        elif action == 3 and names[0] in model:
            deadlines[names[0]] = max(deadline, NO_DEADLINE)
            fields.set_field_deadline(names[0], deadlines[names[0]])
        else:
            gone = [name for name, due in deadlines.items() if 0 < due < now]
            assert sorted(fields.expire_parts(now, EVERYTHING)) == sorted(gone)
            assert fields.next_deadline() >= now
        for name in gone:
            del model[name]
            deadlines.pop(name, None)

        assert fields.size() == len(model)
        assert fields.get_all(names) == [model.get(name) for name in names]
        assert list(map(fields.field_deadline, names)) == [deadlines.get(n, 0) for n in names]
        assert fields.has_deadlines() == any(deadlines.values())
        assert fields.next_deadline() <= min(filter(None, deadlines.values()), default=NEVER)
        order = sorted if fields.encoding() == b"hashtable" else list
        assert order(chunked(fields)) == order(model.items())
        packed = fields.inline()
        fields = fields.clone() if packed is None else Hash(local.keyspace.limits, packed)


@pytest.mark.parametrize("size", [3, 1000])
def test_a_clone_is_independent(local, size):
    fields = Hash(local.keyspace.limits)
    for number in range(size):
        fields.put(b"%d" % number, b"v", 10)
    twin = fields.clone()
    fields.expire_parts(11, EVERYTHING)
    assert fields.is_gone()
    assert len(twin.expire_parts(11, EVERYTHING)) == size

import random

import pytest

from shardkv.store.table.table import Table


def random_bytes(rng):
    return rng.randbytes(rng.choice([0, 1, 3, 8, 9, 16, 160, 161, 255, 256, 700]))


def contents(table):
    found = {}
    for index in range(table.bucket_count()):
        table.enter(index)
        while table.advance():
            assert table.key() not in found
            found[table.key()] = (table.content(), table.deadline())
    return found


def mutate(rng, table, model, keys, growing):
    key = rng.choice(keys)
    if rng.random() < (0.8 if growing else 0.02):
        record = (random_bytes(rng), rng.choice([0, rng.randrange(1, 1000)]))
        assert table.put(key, *record) == (key not in model)
        model[key] = record
    else:
        assert table.remove(key) == (model.pop(key, None) is not None)


@pytest.mark.parametrize("seed", range(3))
def test_behaves_like_a_dict_while_growing_and_shrinking(seed):
    rng = random.Random(seed)
    table, model = Table(), {}
    keys = [random_bytes(rng) for _ in range(1500)]
    for growing in (True, False, True, False):
        for _ in range(5000):
            mutate(rng, table, model, keys, growing)
            key = rng.choice(keys)
            assert table.find(key) == (key in model)
        assert contents(table) == model
        assert table.count == len(model)
        assert table.deadline_count == sum(1 for _, deadline in model.values() if deadline)
    for key in model:
        table.remove(key)
    assert table.footprint() == 0


def test_keys_are_found_after_splits_that_use_the_tag():
    table = Table()
    keys = [b"%d" % number for number in range(25_000)]
    for key in keys:
        table.put(key, key)
    assert all(table.find(key) and table.content() == key for key in keys)


@pytest.mark.parametrize("seed", range(8))
def test_scan_returns_every_key_that_stays(seed):
    rng = random.Random(seed)
    table, model = Table(), {}
    stable = {b"stable:%d" % number for number in range(50)}
    passing = [b"passing:%d" % number for number in range(1500)]
    for key in stable:
        table.put(key, b"")
    seen, cursor, growing = set(), 0, True
    while True:
        growing ^= rng.random() < 0.1
        for _ in range(300):
            mutate(rng, table, model, passing, growing)
        table.enter(table.bucket_of(cursor))
        while table.advance():
            seen.add(table.key())
        cursor = table.next_cursor(cursor)
        if cursor == 0:
            break
    assert seen >= stable


@pytest.mark.parametrize("seed", range(6))
def test_a_sweep_sees_the_table_as_it_was(seed):
    rng = random.Random(seed)
    table, model = Table(), {}
    keys = [random_bytes(rng) for _ in range(1500)]
    for _ in range(1000):
        mutate(rng, table, model, keys, True)
    before, swept = dict(model), []
    table.begin_snapshot()
    while table.snapshot_cursor.read_some(swept):
        for _ in range(rng.randrange(12)):
            mutate(rng, table, model, keys, seed % 2)
    assert len(swept) == len(before)
    assert {entry.key: (entry.content, entry.deadline) for entry in swept} == before
    assert contents(table) == model


@pytest.mark.parametrize("seed", range(3))
def test_exactly_the_due_keys_are_found(seed):
    rng = random.Random(seed)
    table, model = Table(), {}
    keys = [b"%d" % number for number in range(8000)]
    for now in range(100, 1100, 100):
        for _ in range(2500):
            mutate(rng, table, model, keys, now < 700)
        due = {key for key, (_, deadline) in model.items() if 0 < deadline < now}
        while (found := table.due_keys(now)) is not None:
            for key in found:
                due.remove(key)
                table.remove(key)
                del model[key]
        assert not due


def test_sampling_reaches_every_key_about_equally():
    table = Table()
    counts = dict.fromkeys((b"%d" % number for number in range(40)), 0)
    for key in counts:
        table.put(key, b"")
    for _ in range(20_000):
        table.sample()
        counts[table.key()] += 1
    assert min(counts.values()) > 200
    assert max(counts.values()) < 800

import random

import pytest

from shardkv.store.defrag.regions import ARENAS, HEAP, POOLS, Regions, Space
from shardkv.store.defrag.relocation import Round
from shardkv.store.snapshot import Snapshot
from support.mixed import mixed_keys

# No region counts as well filled, and one is taken to be enough for everything.
ALL_POOLS, ALL_HEAP = Space(True, 14, 1 << 30, False), Space(False, 14, 1 << 30, False)


def steps_over(dbs):
    for space in (ALL_POOLS, ALL_HEAP):
        packing = Round(dbs, space)
        yield from packing.survey()
        yield from packing.evacuate()
        yield from packing.release()


def contents(db):
    snapshot, entries = Snapshot([db]), []
    while snapshot.read(entries, len(entries) + 256):
        pass
    for entry in entries:
        if not isinstance(entry.content, bytes):
            entry.content.shared = False
    return {entry.key: entry.content for entry in entries}


READS = {
    b"SET": ("GET",),
    b"HSET": ("HGETALL",),
    b"RPUSH": ("LRANGE", 0, -1),
    b"SADD": ("SMEMBERS",),
    b"ZADD": ("ZRANGE", 0, -1, "WITHSCORES"),
    b"XADD": ("XRANGE", "-", "+"),
}


def read_all(r, commands):
    reads = {words[1]: READS[words[0]] for words in commands}
    return {key: r(name, key, *rest) for key, (name, *rest) in reads.items()}


def condemned(space, fills):
    regions, size = Regions(space), 1 << space.shift
    for number, fill in enumerate(fills):
        regions.count(number * size, int(size * fill))
    list(regions.condemn())
    return [number for number in range(len(fills)) if regions.is_condemned(number * size)]


@pytest.mark.parametrize("space", [POOLS, HEAP])
def test_the_sparsest_regions_are_condemned_as_far_as_the_others_have_room(space):
    assert condemned(space, [0.9, 0.1, 0, 0.5, 0.2, 0.6, 0.3]) == [1, 4, 6]
    assert condemned(space, [0.99] * 7) == []


def test_arenas_are_condemned_from_the_lowest_address():
    assert condemned(ARENAS, [0.9, 0.1, 0, 0.5, 0.2, 0.6, 0.3]) == [0, 1, 3]


def test_values_of_every_type_move_and_stay_the_same(local, r):
    commands = list(mixed_keys(300))
    for words in commands:
        r(*words)
    r("XGROUP", "CREATE", "collection:4", "group", 0)
    r("XREADGROUP", "GROUP", "group", "reader", "STREAMS", "collection:4", ">")
    db = local.keyspace.database(0)
    before, pending = read_all(r, commands), r("XPENDING", "collection:4", "group")
    size, objects = db.used_memory(), contents(db)
    list(steps_over([db]))
    moved = {type(new).__name__ for key, new in contents(db).items() if new is not objects[key]}
    assert moved >= {"Hash", "List", "Set", "SortedSet", "Stream"}
    assert read_all(r, commands) == before
    assert r("XPENDING", "collection:4", "group") == pending
    assert db.used_memory() == size
    r("DEL", *before)
    assert db.used_memory() == 0


def test_commands_between_the_steps_lose_nothing(local, r):
    first, later = list(mixed_keys(300)), list(mixed_keys(300, seed=1))
    later = [words for words in later if words[0] != b"XADD"]
    later += [(b"DEL", words[1]) for words in first[::7]]
    random.Random(0).shuffle(later)
    for words in first + later:
        r(*words)
    expected = read_all(r, first)
    r("FLUSHDB")
    for words in first:
        r(*words)
    db = local.keyspace.database(0)
    steps = iter(())
    for words in later:
        r(*words)
        if next(steps, "ended") == "ended":
            steps = steps_over([db])
    assert read_all(r, first) == expected


def test_a_snapshot_does_not_notice(local, r):
    values = {b"%d" % number: b"x" * (number % 600) for number in range(3000)}
    r("MSET", *(word for pair in values.items() for word in pair))
    db = local.keyspace.database(0)
    snapshot, entries = Snapshot([db]), []
    snapshot.read(entries)
    for number, _ in enumerate(steps_over([db])):
        r("SET", number, "changed")
    while snapshot.read(entries, len(entries) + 256):
        pass
    assert {entry.key: entry.content for entry in entries} == values


def test_a_value_that_a_snapshot_has_yet_to_write_is_not_replaced(local, r):
    for number in range(200):
        r("RPUSH", number, "x" * 200)
    db = local.keyspace.database(0)
    entries = []
    Snapshot([db]).read(entries, 1000)
    list(steps_over([db]))
    assert contents(db) == {entry.key: entry.content for entry in entries}


def test_a_db_may_be_flushed_and_freed_at_any_step(local, r):
    for steps_before in range(0, 40, 8):
        for words in mixed_keys(100):
            r(*words)
        for number, _ in enumerate(steps_over([local.keyspace.database(0)])):
            if number >= steps_before:
                r("FLUSHDB", "ASYNC")
                local.keyspace.lazyfree.free_some()
        assert r("DBSIZE") == 0

import random

import pytest

from shardkv.store.value import NEVER
from support.local import LocalServer

ARRIVALS = ["MOVE k 7", "COPY k k DB 7", "SWAPDB 0 7"]


@pytest.mark.parametrize("arrival", ARRIVALS)
def test_a_db_counts_and_expires_however_its_first_key_came(arrival):
    local = LocalServer(databases=1000)
    r, keyspace = local.client(), local.keyspace
    empty = keyspace.footprint()
    r("SET", "k", "x" * 10_000, "PX", 100)
    r(arrival)
    r("DEL k")
    assert keyspace.footprint() > empty + 10_000
    local.advance(101)
    local.run_expiry_cycle()
    assert keyspace.database(7).size() == 0


CHANGES = [
    "SET {key} {text}",
    "SET {key} {text} PX {n}",
    "APPEND {key} {text}",
    "RPUSH {key} {text} {text}",
    "LPOP {key}",
    "HSET {key} {n} {text}",
    "HPEXPIRE {key} {n} FIELDS 1 {n}",
    "XADD {key} * a {text}",
    "XGROUP CREATE {key} {text} 0",
    "PEXPIRE {key} {n}",
    "PERSIST {key}",
    "GET {key}",
    "DEL {key}",
    "RENAME {key} a",
    "MOVE {key} {db}",
    "COPY {key} b DB {db} REPLACE",
    "SWAPDB 0 {db}",
    "SELECT {db}",
    "FLUSHDB",
]


@pytest.mark.parametrize("seed", range(3))
def test_the_running_totals_equal_a_walk_over_the_dbs(seed):
    chance = random.Random(seed)
    policies = {0: "allkeys-lru", 1: "volatile-ttl"}
    local = LocalServer(databases=3, db_maxmemory_policy=policies)
    r, keyspace, eviction = local.client(), local.keyspace, local.context.eviction
    for _ in range(3000):
        text = "x" * chance.choice([1, 50, 300])
        words = {"key": chance.choice("abcd"), "db": chance.randrange(3), "text": text}
        r(chance.choice(CHANGES).format(n=chance.randrange(1, 30), **words))
        local.advance(1)
        if chance.random() < 0.2:
            local.run_expiry_cycle()
            assert keyspace.next_deadline() >= keyspace.execution.now
        sizes = [db.used_memory() for db in keyspace.owned]
        evictable = [size * eviction.by_index[db].can_evict() for db, size in enumerate(sizes)]
        assert keyspace.footprint() == keyspace.overhead() + sum(sizes)
        assert eviction.evictable() == sum(evictable)
        assert eviction.fixed_beside(keyspace.owned[1]) == sum(sizes[::2]) - sum(evictable[::2])
        deadlines = [entry.deadline or NEVER for db in keyspace.owned for entry in db.entries()]
        assert keyspace.next_deadline() <= min(deadlines, default=NEVER)


def test_a_backlog_of_due_keys_in_one_db_does_not_hold_up_the_others():
    local = LocalServer(databases=2000)
    r = local.client()
    for n in range(20_000):
        r("SET", n, "v", "PX", 1)
    others = [1, 40, 1999]
    for db in others:
        r("SELECT", db)
        r("SET k v PX 2")
    local.advance(3)
    while any(local.keyspace.database(db).size() for db in others):
        assert local.keyspace.expire_some()
    assert local.keyspace.database(0).size() > 0


def test_each_keyspace_has_limits_of_its_own():
    strict = LocalServer(hash_max_listpack_entries=1).client()
    usual = LocalServer().client()
    for client in (strict, usual):
        client("HSET h a 1 b 2")
    assert strict("OBJECT ENCODING h") == b"hashtable"
    assert usual("OBJECT ENCODING h") == b"listpack"


def test_a_value_from_another_keyspace_follows_the_limits_of_its_new_one():
    old, new = LocalServer(), LocalServer(hash_max_listpack_entries=50)
    old.client()("HSET", "h", *range(100))
    new.keyspace.database(0).take_keys_of(old.keyspace.database(0))
    new.client()("HSET h one more")
    assert new.client()("OBJECT ENCODING h") == b"hashtable"

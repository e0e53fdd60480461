"""MOVE across workers without the log, where it usually needs no hold.

On a slow machine any one of them may take a hold all the same, so each case is repeated.
"""

from concurrent.futures import ThreadPoolExecutor

import pytest

from support.disks import info, kill_worker, wait_for_worker
from support.listening import is_answered, settle, worker_pid
from support.processes import wait_until
from support.usage import stopped

ROUNDS = range(5)


@pytest.fixture
def server(make_server):
    return make_server("--appendonly", "no", "--save", "", "--workers", 3).start()


def linked(server, db, target):
    """A client whose worker has a link to the target's, or soon will."""
    wire = settle(server.wire(db))
    for _ in ROUNDS:
        wire("SET first 1"), wire("MOVE", "first", target)
    server.wire(target)("DEL first"), wire("DEL first")
    return wire


def test_a_key_arrives_whole_unless_it_is_there(server):
    source, target = linked(server, 0, 1), server.wire(1)
    for fields in (1, 300, 20_000):
        source("HSET", "key", *(word for n in range(fields) for word in (n, n)))
        source("EXPIRE key 1000")
        assert [source("MOVE key 1"), source("MOVE key 1"), source("DBSIZE")] == [1, 0, 0]
        assert target("HLEN key") == fields and 0 < target("TTL key") <= 1000
        source("SET key other")
        assert (source("MOVE key 1"), source("GETDEL key")) == (0, b"other")
        target("DEL key")


def test_it_wakes_waiters_and_spoils_watches(server):
    source, waiter = linked(server, 0, 1), server.wire(1)
    watchers = [server.wire(db) for db in (0, 1)]
    for _ in ROUNDS:
        source("RPUSH queue job")
        waiter.send("BLPOP queue 0")
        wait_until(lambda: info(source, "clients")["blocked_clients"] == 1)
        for watcher in watchers:
            watcher("WATCH queue"), watcher("MULTI")
        assert source("MOVE queue 1") == 1
        assert waiter.read() == [b"queue", b"job"]
        assert [watcher("EXEC") for watcher in watchers] == [None, None]


def test_a_full_db_refuses_it(server):
    source = linked(server, 0, 1)
    server.wire(1)("SET", "large", "x" * 50_000)
    assert source("CONFIG", "SET", "db-maxmemory", "1 10kb") == source("SET key 1") == "OK"
    for _ in ROUNDS:
        assert source("MOVE key 1").text.startswith("OOM")
    assert source("GET key") == b"1"


def test_a_stuck_target_delays_only_that_client_and_gets_the_key_once(server):
    source, bystander = linked(server, 0, 1), settle(server.wire(0))
    source("SET key 1")
    with stopped(worker_pid(bystander, 1)):
        source.send("MOVE key 1")
        for _ in range(50):
            assert bystander("INCR key") > 1
        assert not is_answered(source)
    assert source.read() == 1
    assert (bystander("EXISTS key"), server.wire(1)("GET key")) == (0, b"51")


def test_a_moved_key_is_in_one_db_after_either_worker_dies(server):
    source, admin = linked(server, 0, 1), server.wire(2)
    source("MSET", *(word for n in ROUNDS for word in (n, n)))
    assert source("SAVE") == "OK"
    assert [source("MOVE", n, 1) for n in ROUNDS] == [1] * len(ROUNDS)
    for worker in (1, 0):
        wait_for_worker(admin, worker, kill_worker(admin, worker))
    assert [server.wire(db)("DBSIZE") for db in (0, 1)] == [0, len(ROUNDS)]
    assert [linked(server, 1, 0)("MOVE", n, 0) for n in ROUNDS] == [1] * len(ROUNDS)


def test_keys_that_cross_in_every_direction_are_neither_lost_nor_doubled(server):
    keys = range(4)
    server.wire(0)("MSET", *(word for key in keys for word in (key, key)))

    def pass_on(db, step):
        wire = server.wire(db)
        for turn in range(300):
            wire("MOVE", turn % len(keys), (db + step) % 3)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(pass_on, [0, 1, 2] * 2, [1, 1, 1, 2, 2, 2]))
    found = [int(key) for db in range(3) for key in server.wire(db)("KEYS *")]
    assert sorted(found) == list(keys)

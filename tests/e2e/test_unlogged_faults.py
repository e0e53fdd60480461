"""Dbs with `db-appendfsync off`, beside a disk that is full."""

import os

import pytest

from support.disks import WatchedDisk, limit_file_size, shard_info, wait_for_jobs
from support.listening import worker_pid
from support.processes import wait_until
from support.usage import stopped

OFF = ("--db-appendfsync", 2, "off", "--db-appendfsync", 3, "off")
ROOM = 6 << 20  # More than the log reserves, and less than `fill` takes.


def fill(wire):
    for number in range(100):
        assert wire("SET", number, os.urandom(100_000)) == "OK"


def is_misconf(reply):
    return "MISCONF" in getattr(reply, "text", "")


@pytest.mark.parametrize("words", ["SWAPDB 0 2", "SWAPDB 2 0"])
def test_a_swap_into_a_db_with_always_is_synced(make_server, words):
    disk = WatchedDisk(make_server("--appendfsync", "no", "--db-appendfsync", 2, "always"))
    wire = disk.start().wire()
    assert wire("SET k v") == "OK"
    before = disk.syncs_of("shard-0/log")
    assert wire(words) == "OK" and disk.syncs_of("shard-0/log") > before


@pytest.mark.parametrize("logged", [0, 1])
def test_what_does_not_fit_stays_in_the_unlogged_db(make_server, logged):
    server = make_server(*OFF).start()
    cache, kept = server.wire(2), server.wire(logged)
    fill(cache)
    assert [cache("SET", "large", os.urandom(ROOM + 1)), kept("SET queue job")] == ["OK", "OK"]
    limit_file_size(kept, logged, ROOM)
    assert is_misconf(kept("SWAPDB", logged, 2)) and is_misconf(cache("SWAPDB", 2, logged))
    assert is_misconf(cache("MOVE", "large", logged))
    assert [cache("DBSIZE"), kept("KEYS *"), kept("SET more v")] == [101, [b"queue"], "OK"]


def test_a_db_that_does_not_fit_in_the_log_stays_off(make_server):
    server = make_server(*OFF).start()
    cache, kept = server.wire(2), server.wire()
    fill(cache)
    limit_file_size(kept, 0, ROOM)
    assert is_misconf(cache("CONFIG", "SET", "db-appendfsync", "2 always"))
    assert [cache("MULTI"), cache("CONFIG", "SET", "db-appendfsync", "2 no")] == ["OK", "QUEUED"]
    assert is_misconf(cache("EXEC")[0])
    assert [cache("SET early v"), kept("SET k v")] == ["OK", "OK"]
    limit_file_size(kept, 0)
    assert cache("CONFIG", "SET", "db-appendfsync", "2 always") == "OK"
    server.kill()
    assert server.start("--db-appendfsync", 2, "default").wire(2)("DBSIZE") == 101


def test_a_write_after_config_set_in_one_transaction_is_logged_or_refused(make_server):
    server = make_server(*OFF).start()
    cache, kept = server.wire(2), server.wire()
    assert [cache("SET old v"), cache("MULTI")] == ["OK", "OK"]
    cache("CONFIG", "SET", "db-appendfsync", "2 always")
    cache("SET", "large", os.urandom(ROOM + 1))
    limit_file_size(kept, 0, ROOM)
    assert is_misconf(cache("EXEC"))
    wait_until(lambda: cache("KEYS *") == [b"old"])
    server.kill()
    assert server.start("--db-appendfsync", 2, "default").wire(2)("KEYS *") == [b"old"]


def test_a_db_that_outgrows_the_disk_as_it_joins_is_refused_alone(make_server):
    server = make_server(*OFF, "--busy-reply-threshold", 10).start()
    cache, kept, admin = server.wire(2), server.wire(), server.wire(1)
    limit_file_size(kept, 0, ROOM)
    # The script keeps the db from joining, and fills it once the setting has been accepted.
    wait = "while redis.call('pubsub', 'numsub', 'go')[2] == 0 do end"
    cache.send(
        "EVAL", wait + " return redis.call('set', 'large', ARGV[1])", 0, os.urandom(ROOM + 1)
    )
    wait_until(lambda: shard_info(admin, 0)["state"] == "busy")
    assert admin("CONFIG", "SET", "db-appendfsync", "2 always") == "OK"
    admin("SUBSCRIBE go")
    assert cache.read() == "OK"
    assert is_misconf(cache("SET early v")) and kept("SET k v") == "OK"
    limit_file_size(kept, 0)
    wait_until(lambda: cache("SET late v") == "OK")
    server.kill()
    assert server.start("--db-appendfsync", 2, "default").wire(2)("DBSIZE") == 2


def test_a_db_stays_off_while_its_worker_is_stopped(make_server):
    wire = make_server(*OFF).start().wire()
    with stopped(worker_pid(wire, 1)):
        assert "not answering" in wire("CONFIG", "SET", "db-appendfsync", "3 always").text


def test_config_set_waits_until_the_db_is_logged(make_server):
    server = make_server(*OFF).start()
    assert server.wire(3)("EVAL", "for i = 1, 50000 do redis.call('set', i, i) end", 0) is None
    assert server.wire()("CONFIG", "SET", "db-appendfsync", "3 always") == "OK"
    server.kill()
    assert server.start("--db-appendfsync", 3, "default").wire(3)("DBSIZE") == 50000


def test_a_move_after_config_set_in_one_transaction_is_kept(make_server):
    server = make_server(*OFF).start()
    wire = server.wire()
    assert server.wire(3)("EVAL", "for i = 1, 50000 do redis.call('set', i, i) end", 0) is None
    assert [wire("SET k v"), wire("MULTI")] == ["OK", "OK"]
    wire("CONFIG", "SET", "db-appendfsync", "3 always")
    assert [wire("MOVE k 3"), wire("EXEC")] == ["QUEUED", ["OK", 1]]
    server.kill()
    assert server.start("--db-appendfsync", 3, "default").wire(3)("DBSIZE") == 50001


def test_a_script_cannot_reach_a_refused_db_through_an_unlogged_one(make_server):
    server = make_server(*OFF, "--appendonly", "no", "--save", "1000 1").start()
    cache, kept = server.wire(2), server.wire()
    assert kept("SET", "large", os.urandom(100_000)) == "OK"
    limit_file_size(kept, 0, 50_000)
    kept("BGSAVE")
    wait_for_jobs(kept)
    wait_until(lambda: is_misconf(kept("SET k v")))
    for rest in ("redis.call('select', 0) redis.call('set', 'x', 1)", "redis.call('move', 'x', 0)"):
        assert is_misconf(cache("EVAL", "redis.call('set', 'x', 1) " + rest, 0))
    assert kept("EXISTS x") == 0


def test_keys_move_between_unlogged_dbs_while_a_log_fails(make_server):
    server = make_server(*OFF).start()
    cache, other, logged = server.wire(2), server.wire(3), server.wire(1)
    limit_file_size(cache, 1, 1)
    assert is_misconf(logged("SET lost v"))
    wait_until(lambda: "worker-1 is ready again" in server.log())
    wait_until(lambda: other("DBSIZE") == 0)
    assert [cache("SET k v"), cache("MOVE k 3"), cache("SWAPDB 2 3")] == ["OK", 1, "OK"]
    assert cache("GET k") == b"v"


def test_waitaof_promises_nothing_for_an_unlogged_db(make_server):
    cache = make_server(*OFF).start().wire(2)
    assert [cache("SET k v"), cache("WAITAOF 0 0 0")] == ["OK", [0, 0]]
    assert "the db is off" in cache("WAITAOF 1 0 0").text

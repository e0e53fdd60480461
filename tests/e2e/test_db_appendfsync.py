"""`db-appendfsync`: a sync policy for one db, and dbs that are never on disk."""

import pytest

from shardkv_supervisor.tools.check import main as check
from support.datasets import FIXTURES
from support.disks import (
    WatchedDisk,
    files_in,
    info,
    kill_worker,
    limit_file_size,
    manifest_of,
    wait_for_jobs,
    wait_for_worker,
)
from support.processes import wait_until

OFF = ("--db-appendfsync", 2, "off")


def on_disk(server, text):
    try:
        return any(text in content for content in files_in(server.directory).values())
    except FileNotFoundError:  # A job has just removed it.
        return on_disk(server, text)


def keys(server, *dbs):
    return [sorted(server.wire(db)("KEYS *")) for db in dbs]


def restart(server, *flags):
    server.kill()
    return server.start(*flags)


def test_only_a_db_with_always_waits_for_the_disk(make_server):
    disk = WatchedDisk(make_server("--appendfsync", "always", "--db-appendfsync", 2, "no"))
    server = disk.start()
    for db, is_synced in [(0, True), (2, False)]:
        wire, before = server.wire(db), disk.syncs_of("shard-0/log")
        assert [wire("INCR n") for _ in range(50)][-1] == 50
        assert (disk.syncs_of("shard-0/log") - before >= 50) == is_synced
    wire("CONFIG", "SET", "appendfsync", "no", "db-appendfsync", "2 always")
    before = disk.syncs_of("shard-0/log")
    assert wire("INCR n") == 51 and disk.syncs_of("shard-0/log") > before


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_an_unlogged_db_is_in_no_file(make_server, appendonly):
    server = make_server(*OFF, "--appendonly", appendonly).start()
    cache, kept = server.wire(2), server.wire()
    assert [cache("SET secret v"), kept("SET kept v"), kept("SAVE")] == ["OK"] * 3
    assert cache("EVAL", "return redis.call('rpush', 'secret2', 1)", 0) == 1
    assert not on_disk(server, b"secret")
    kept("BGREWRITEAOF")
    wait_for_jobs(kept)
    assert "db-appendfsync off" in cache("DUMPDB").text
    assert server.stop() == 0
    assert not on_disk(server, b"secret")
    assert keys(server.start(), 0, 2) == [[b"kept"], []]


@pytest.mark.parametrize("appendonly", ["yes", "no"])
@pytest.mark.parametrize("other", [0, 1])
def test_keys_that_leave_an_unlogged_db_are_kept(make_server, other, appendonly):
    server = make_server(*OFF, "--appendonly", appendonly).start()
    cache, kept = server.wire(2), server.wire(other)
    assert [kept("SET gone v"), kept("SET swapped-out v"), kept("SAVE")] == ["OK"] * 3
    assert [cache("RPUSH swapped a"), kept("MOVE gone 2"), cache("DEL gone")] == [1, 1, 1]
    assert kept("SWAPDB", 2, other) == "OK"
    assert [cache("HSET moved f v"), cache("MOVE", "moved", other)] == [1, 1]
    assert cache("COPY", "swapped-out", "copied", "DB", other) == 1
    assert kept("LSET swapped 0 b") == "OK"
    bystander = server.wire(5 - other)
    wait_for_worker(bystander, other, kill_worker(bystander, other))
    copied = [b"copied"] if appendonly == "yes" else []
    assert keys(server, other) == [[*copied, b"moved", b"swapped"]]


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_turning_it_off_keeps_the_keys_in_memory_and_purges_the_files(make_server, appendonly):
    server = make_server("--appendonly", appendonly).start()
    cache = server.wire(2)
    assert [cache("SET secret v"), server.wire()("SET kept v"), cache("SAVE")] == ["OK"] * 3
    assert cache("CONFIG", "SET", "db-appendfsync", "2 off") == "OK"
    wait_until(lambda: not on_disk(server, b"secret"))
    assert cache("GET secret") == b"v"
    assert keys(restart(server), 0, 2) == [[b"kept"], []]


def test_no_stale_key_comes_back_before_the_purge(server):
    cache = server.wire(2)
    assert [cache("SET stale v"), server.wire()("SET kept v")] == ["OK", "OK"]
    cache("CONFIG", "SET", "rdb-key-save-delay", 100000000, "db-appendfsync", "2 off")
    assert cache("DEL stale") == 1
    assert keys(restart(server), 0, 2) == [[b"kept"], []]


@pytest.mark.parametrize("how", ["killed while purging", "emptied before it was off"])
def test_the_next_start_finishes_a_purge_and_the_one_after_needs_none(make_server, how):
    server = make_server("--save", "").start()
    cache = server.wire(2)
    assert [cache("SET secret v"), server.wire()("SET kept v"), cache("SAVE")] == ["OK"] * 3
    if how == "killed while purging":
        cache("CONFIG", "SET", "rdb-key-save-delay", 100000000, "db-appendfsync", "2 off")
        assert cache("SET other v") == "OK"
    else:
        assert cache("FLUSHDB") == "OK"
    assert on_disk(server, b"secret")
    restart(server, *OFF)
    wait_until(lambda: manifest_of(server.directory).purged == [2])
    assert not on_disk(server, b"secret")
    before = manifest_of(server.directory)
    wire = restart(server, *OFF).wire()
    wait_for_jobs(wire)
    assert manifest_of(server.directory) == before and keys(server, 0) == [[b"kept"]]
    assert wire("CONFIG", "SET", "db-appendfsync", "2 default") == "OK"
    assert manifest_of(server.directory).purged == []


def test_a_start_with_it_off_loads_the_db_once(server):
    assert server.wire(2)("SET secret v") == "OK"
    assert keys(restart(server, *OFF), 2) == [[b"secret"]]
    wait_until(lambda: not on_disk(server, b"secret"))
    assert keys(restart(server, *OFF), 2) == [[]]


def test_turning_it_on_logs_the_whole_db(make_server):
    server = make_server(*OFF).start()
    cache = server.wire(2)
    fill = "for i = 1, 3000 do redis.call('set', i, string.rep('v', 1000)) end"
    assert [cache("EVAL", fill, 0), cache("RPUSH list a")] == [None, 1]
    assert cache("CONFIG", "SET", "db-appendfsync", "2 default") == "OK"
    assert cache("LSET list 0 b") == "OK"
    server.kill()
    check([str(server.directory)])
    cache = server.start("--db-appendfsync", 2, "default").wire(2)
    assert [cache("DBSIZE"), cache("LRANGE list 0 -1")] == [3001, [b"b"]]


def test_a_failing_log_leaves_an_unlogged_db_alone(server):
    cache, logged, admin = server.wire(2), server.wire(), server.wire(1)
    assert [cache("SET before v"), logged("SET kept v")] == ["OK", "OK"]
    cache("CONFIG", "SET", "rdb-key-save-delay", 100000000, "db-appendfsync", "2 off")
    assert cache("SET after v") == "OK"
    limit_file_size(admin, 0, 1)
    assert logged("SET lost v").text.startswith("MISCONF")
    wait_until(lambda: "worker-0 is ready again" in server.log())
    assert logged("SET lost v").text.startswith("MISCONF")
    wait_until(lambda: not info(admin)["loading"])
    assert [cache("SET during v"), cache("PING")] == ["OK", "PONG"]
    assert cache("EVAL", "return redis.call('incr', 'n')", 0) == 1
    assert [cache("MULTI"), cache("DEL n"), cache("EXEC")] == ["OK", "QUEUED", [1]]
    assert cache("MOVE after 0").text.startswith("MISCONF")
    assert keys(server, 0, 2) == [[b"kept"], [b"after", b"before", b"during"]]


def test_undoing_a_hold_leaves_an_unlogged_db_alone(make_server):
    disk = WatchedDisk(make_server(*OFF))
    server = disk.start()
    server.incidents.deaths_are_expected = True
    wire = server.wire()
    assert [server.wire(2)("SET cached v"), wire("SET k v")] == ["OK", "OK"]
    disk.order("shard-1-dies-before-its-part")
    assert "worker died" in wire("MOVE k 1").text
    wait_for_worker(wire, 1)
    assert keys(server, 0, 1, 2) == [[b"k"], [], [b"cached"]]


def test_a_restore_into_an_unlogged_db_is_not_logged(make_server):
    server = make_server(*OFF).start()
    data, wire = (FIXTURES / "redis-4.0.9-one-key.rdb").read_bytes(), server.wire(2)
    assert wire("RESTOREDB", len(data), "FROM", 0) == "CONTINUE"
    wire.socket.sendall(data)
    while isinstance(reply := wire.read(), int):
        pass
    assert reply[:2] == [b"keys", 1] and keys(server, 2) == [[b"tao"]]
    assert not on_disk(server, b"okamoto")

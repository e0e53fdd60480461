"""SWAPDB across workers as a change of placement. Kills at every step are in tests/simulation."""

import subprocess

import pytest

from shardkv_supervisor.swaps import LEAST_SIZE
from support.disks import info, kill_worker, manifest_of, wait_for_jobs, wait_for_worker
from support.listening import is_answered, pushes, resp3, settle
from support.moving import SlowMove, make_large, move, worker_of
from support.processes import SHARDKV, wait_until

UNLOGGED = ("--appendonly", "no", "--save", "")


def prepared(server):
    """A client of db 2. Db 0 is large, and each of dbs 0 and 1 has its number under `was`."""
    make_large(server.wire(0))
    for db in (0, 1):
        server.wire(db)("SET", "was", db)
    return server.wire(2)


def origins(server):
    return [int(server.wire(db)("GET was")) for db in (0, 1)]


def workers(server):
    return [worker_of(server, db) for db in (0, 1)]


def log_size(server):
    return sum(path.stat().st_size for path in server.directory.glob("shard-*/*.aof"))


def check(server, *options):
    return subprocess.run([*SHARDKV, "check", *options, server.directory], capture_output=True)


@pytest.mark.parametrize("asked_in", [0, 1, 2])
def test_the_dbs_exchange_workers_and_survive_kills(make_server, asked_in):
    server = make_server("--workers", 3).start()
    admin, wire = prepared(server), settle(server.wire(asked_in))
    before = log_size(server)
    assert wire("SWAPDB 0 1") == wire("SET later 1") == "OK"
    assert log_size(server) - before < LEAST_SIZE // 100
    assert (origins(server), workers(server)) == ([1, 0], [1, 0])
    for worker in (0, 1):
        wait_for_worker(admin, worker, kill_worker(admin, worker))
    assert origins(server) == [1, 0]
    server.kill()
    assert check(server).returncode == 0
    server.start()
    assert (origins(server), workers(server)) == ([1, 0], [1, 0])
    assert server.wire(asked_in)("GET later") == b"1"
    assert [server.wire(db)("EXISTS large") for db in (0, 1)] == [0, 1]


def test_watches_caches_and_counters_stay_with_the_number(server):
    admin = prepared(server)
    server.wire(1)("SET small 1")
    keys = ["large", "small", "absent", "written"]
    watchers = [settle(server.wire(0)) for _ in keys]
    for watcher, key in zip(watchers, keys, strict=True):
        assert watcher("WATCH", key) == watcher("MULTI") == "OK"
        assert watcher("GET was") == "QUEUED"
    cache = resp3(server, 1)
    cache("CLIENT TRACKING on")
    cache("GET was")
    hits = info(admin, "stats")["keyspace_hits"]

    assert admin("SWAPDB 0 1") == "OK"
    assert workers(server) == [1, 0]
    assert info(admin, "stats")["keyspace_hits"] == hits
    assert [b"invalidate", None] in pushes(cache)
    server.wire(0)("SET written 1")
    assert [each("EXEC") for each in watchers] == [None, None, [b"1"], None]


def test_a_cursor_goes_on_in_the_other_db(server):
    wire = prepared(server)
    wire("SELECT 0")
    wire("MSET", *(word for n in range(500) for word in (n, n)))
    cursor, keys = wire("SCAN 0 COUNT 200")
    assert wire("SWAPDB 0 1") == wire("SELECT 1") == "OK"
    while cursor != b"0":
        cursor, more = wire("SCAN", cursor, "COUNT", 200)
        keys += more
    assert len(set(keys)) == 502


@pytest.mark.parametrize("is_woken", [False, True])
def test_a_blocked_client_is_served_first_or_goes_on_waiting(server, is_woken):
    admin, waiter = prepared(server), server.wire(0)
    server.wire(1)("RPUSH", "queue" if is_woken else "another", "job")
    waiter.send("BLPOP queue 0")
    wait_until(lambda: info(admin, "clients")["blocked_clients"] == 1)
    assert admin("SWAPDB 0 1") == admin("SELECT 0") == "OK"
    assert admin("LLEN queue") == 0
    assert workers(server) == ([0, 1] if is_woken else [1, 0])
    if not is_woken:
        assert not is_answered(waiter)
        admin("RPUSH queue job")
    assert waiter.read() == [b"queue", b"job"]


@pytest.mark.parametrize(
    "lines",
    [
        ["CONFIG SET db-shard 1|1", "SWAPDB 0 1"],
        ["CONFIG SET db-appendfsync 1|off", "SWAPDB 0 1"],
        ["MULTI", "SWAPDB 0 1", "EXEC"],
        ["EVAL redis.call('SWAPDB',0,1) 0"],
        ["SELECT 0", "DEL large", "SWAPDB 0 1"],
    ],
)
def test_otherwise_the_keys_are_copied(server, lines):
    wire = prepared(server)
    for line in lines:
        wire(*(word.replace("|", " ") for word in line.split()))
    assert (origins(server), workers(server)) == ([1, 0], [0, 1])


def test_a_tenants_dbs_stay_where_they_are(server):
    assert prepared(server)("TENANT SET shop password=shop-secret dbs=0,1") == "OK"
    before, shop = workers(server), server.login("shop")
    assert shop("SWAPDB 0 1") == "OK"
    assert (shop("GET was"), workers(server)) == (b"1", before)


def test_beside_a_move_the_keys_are_copied(server):
    wire = prepared(server)
    server.wire(3)("SET key 1")
    moving = SlowMove(server, 3, 0)
    assert wire("SWAPDB 0 1") == moving.finish() == "OK"
    assert (origins(server), workers(server)) == ([1, 0], [0, 1])


@pytest.mark.parametrize(("job", "placed"), [("BGREWRITEAOF", [1, 0]), ("BGSAVE", [0, 1])])
def test_a_job_that_is_under_way_keeps_its_instant(server, job, placed):
    wire = prepared(server)
    wire("CONFIG SET rdb-key-save-delay 1000000000")
    assert "started" in wire(job)
    assert wire("SWAPDB 0 1") == wire("CONFIG SET rdb-key-save-delay 0") == "OK"
    wait_for_jobs(wire)
    server.kill()
    server.start()
    assert (origins(server), workers(server)) == ([1, 0], placed)


def test_many_swaps_bring_a_rewrite_that_shortens_the_manifest(make_server):
    server = make_server("--workers", 3, "--auto-aof-rewrite-min-size", "1mb").start()
    wire = prepared(server)
    for _ in range(20):
        assert wire("SWAPDB 0 1") == "OK"
    wait_until(lambda: len(manifest_of(server.directory).timeline.departures) < 10)
    server.kill()
    assert origins(server.start()) == workers(server) == [0, 1]


def test_a_db_that_once_lived_there_leaves_nothing_behind(server):
    wire = prepared(server)
    move(wire, 1, 0), move(wire, 1, 1), move(wire, 1, "default")
    for expected in ([1, 0], [0, 1], [1, 0]):
        assert wire("SWAPDB 0 1") == "OK"
        server.kill()
        wire = server.start().wire(2)
        assert origins(server) == workers(server) == expected


def test_a_manifest_that_cannot_be_written_leaves_the_swap_to_a_copy(server):
    wire = prepared(server)
    (server.directory / "manifest.new").mkdir()
    assert wire("SWAPDB 0 1") == "OK"
    assert (origins(server), workers(server)) == ([1, 0], [0, 1])
    (server.directory / "manifest.new").rmdir()
    assert wire("SWAPDB 0 1") == "OK"
    server.kill()
    server.start()
    assert (origins(server), workers(server)) == ([0, 1], [1, 0])


def test_a_swap_that_the_manifest_lacks_is_undone(server):
    wire, path = prepared(server), server.directory / "manifest"
    manifest = path.read_bytes()
    assert wire("SWAPDB 0 1") == "OK"
    server.kill()
    path.write_bytes(manifest)
    assert origins(server.start()) == workers(server) == [0, 1]
    assert server.wire()("SWAPDB 0 1") == "OK"
    server.kill()
    assert origins(server.start()) == workers(server) == [1, 0]


def test_a_repair_without_the_manifest_keeps_the_swap(server):
    assert prepared(server)("SWAPDB 0 1") == "OK"
    server.kill()
    (server.directory / "manifest").unlink()
    assert check(server, "--repair").returncode == 0
    assert origins(server.start()) == [1, 0]


def test_with_the_log_off_only_a_start_goes_back_to_the_snapshot(make_server):
    server = make_server(*UNLOGGED, "--workers", 3).start()
    wire = prepared(server)
    assert wire("SAVE") == wire("SWAPDB 0 1") == "OK"
    for worker in (0, 1):
        wait_for_worker(wire, worker, kill_worker(wire, worker))
    assert origins(server) == workers(server) == [1, 0]
    server.kill()
    wire = server.start().wire(2)
    assert origins(server) == [0, 1]
    assert wire("SWAPDB 0 1") == wire("SAVE") == "OK"
    assert not manifest_of(server.directory).saved_in
    server.kill()
    assert origins(server.start()) == [1, 0]

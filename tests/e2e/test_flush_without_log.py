"""With `appendonly no` and save points, what FLUSHALL removed stays gone, and nothing else goes."""

import pytest

from support.disks import (
    info,
    kill_worker,
    manifest_of,
    stray_files,
    wait_for_jobs,
    wait_for_worker,
)
from support.processes import wait_until

SLOW = "CONFIG SET rdb-key-save-delay 100000000"
FAST = "CONFIG SET rdb-key-save-delay 0"


@pytest.fixture
def server(make_server):
    server = make_server("--appendonly", "no").start()
    assert server.wire()("TENANT SET shop password=secret worker=1") == "OK"
    return server


def shop_of(server):
    wire = server.wire()
    assert wire("AUTH shop secret") == "OK"
    return wire


def fill(server):
    wires = server.wire(), server.wire(1), shop_of(server)
    assert [wire("SET k v") for wire in wires] == ["OK"] * 3
    return wires


def sizes(server):
    return [wire("DBSIZE") for wire in (server.wire(), server.wire(1), shop_of(server))]


@pytest.mark.parametrize("restart", [(), ("--appendonly", "yes"), ("--workers", 3)])
def test_a_tenants_flush_is_durable_and_starts_no_save(server, restart):
    host, _, shop = fill(server)
    assert host("SAVE") == "OK"
    assert [shop("FLUSHALL"), shop("SET k v"), shop("FLUSHALL")] == ["OK"] * 3
    assert info(host)["rdb_saves"] == 1 and not info(host)["current_save_keys_processed"]
    assert [len(files.moves) for files in manifest_of(server.directory).shards] == [0, 1]
    server.kill()
    assert sizes(server.start(*restart)) == [1, 1, 0]


def test_the_hosts_flush_is_durable_and_spares_tenants(server):
    host, _, _ = fill(server)
    assert [host("SAVE"), host(SLOW), host("FLUSHALL")] == ["OK"] * 3
    server.kill()
    assert sizes(server.start()) == [0, 0, 1]


@pytest.mark.parametrize("job", ["BGSAVE", "BGREWRITEAOF"])
def test_a_job_from_before_the_flush_finishes_and_brings_nothing_back(server, job):
    host, _, shop = fill(server)
    assert [shop("FLUSHALL"), shop("SET k v"), host(SLOW)] == ["OK"] * 3
    assert "started" in host(job)
    assert [shop("FLUSHALL"), host(FAST)] == ["OK", "OK"]
    wait_for_jobs(host)
    server.kill()
    assert sizes(server.start()) == [1, 1, 0]


def test_a_later_snapshot_replaces_the_record(server):
    host, _, shop = fill(server)
    assert [host("SAVE"), shop("FLUSHALL"), shop("SET new v"), host("SAVE")] == ["OK"] * 4
    wait_until(lambda: not stray_files(server.directory))
    server.kill()
    assert shop_of(server.start())("KEYS *") == [b"new"]


def test_a_worker_that_dies_repeats_only_the_moves_after_the_flush(server):
    server.incidents.deaths_are_expected = True
    host, _, _ = fill(server)
    assert [host("SAVE"), host(SLOW), host("SET early v"), host("MOVE early 1")] == ["OK"] * 3 + [1]
    assert host("MULTI") == "OK"  # The snapshot that follows the flush is too slow to finish.
    host("FLUSHALL"), host("SET later v"), host("MOVE later 1")
    assert host("EXEC") == ["OK", "OK", 1]
    wait_for_worker(host, 1, kill_worker(host, 1))
    assert server.wire(1)("KEYS *") == [b"later"]


def test_old_logs_are_not_continued_after_a_flush(server):
    host = server.wire()
    assert host("CONFIG SET appendonly yes") == "OK"
    wait_for_jobs(host)
    _, _, shop = fill(server)
    assert [host("CONFIG SET appendonly no"), shop("FLUSHALL")] == ["OK", "OK"]
    server.kill()
    assert shop_of(server.start("--appendonly", "yes"))("SET new v") == "OK"
    wait_until(lambda: not stray_files(server.directory))
    server.kill()
    assert sizes(server.start("--appendonly", "yes")) == [1, 1, 1]
    assert shop_of(server)("KEYS *") == [b"new"]


def test_a_flush_while_the_log_is_being_turned_on_spares_later_writes(server):
    host, _, shop = fill(server)
    assert [host("SAVE"), host(SLOW), host("CONFIG SET appendonly yes")] == ["OK"] * 3
    assert [shop("FLUSHALL"), shop("SET new v"), host(FAST)] == ["OK"] * 3
    wait_for_jobs(host)
    server.kill()
    assert shop_of(server.start("--appendonly", "yes"))("KEYS *") == [b"new"]

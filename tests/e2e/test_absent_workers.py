"""Rewrites and the final save beside a worker that is down or stuck, and the record of moves."""

import os
import signal
from pathlib import Path

import pytest

from shardkv_supervisor.tools.check import main as check
from support.datasets import load_rdb
from support.disks import (
    WatchedDisk,
    info,
    kill_worker,
    limit_file_size,
    manifest_of,
    shard_info,
    stray_files,
    wait_for_jobs,
    wait_for_worker,
)
from support.local import LocalServer
from support.processes import wait_until


def bases(server):
    return [files.base for files in manifest_of(server.directory).shards]


def keys(server, dbs=(0, 1)):
    return [sorted(server.wire(db)("KEYS *")) for db in dbs]


def get_stuck(server, db):
    server.wire(db).send("EVAL", "while true do end", 0)
    admin = server.wire(1 - db)
    wait_until(lambda: shard_info(admin, db)["state"] == "busy")


@pytest.mark.parametrize("ending", ["kill", "kill and lose the manifest", "script kill"])
def test_a_log_is_rewritten_beside_a_stuck_worker_and_their_hold_stands(make_server, ending):
    server = make_server("--busy-reply-threshold", 1).start()
    wire = server.wire()
    assert [wire("SET k v"), wire("MOVE k 1")] == ["OK", 1]
    get_stuck(server, 1)
    for _ in range(2):
        before = bases(server)
        assert "started" in wire("BGREWRITEAOF")
        wait_for_jobs(wire)
        assert bases(server)[0] != before[0] and bases(server)[1] is None
    assert info(wire)["aof_last_bgrewrite_status"] == "err"
    wait_until(lambda: not stray_files(server.directory))
    if ending == "script kill":
        rewritten = bases(server)[0]
        assert wire("SCRIPT KILL") == "OK"
        wait_until(lambda: info(wire)["aof_last_bgrewrite_status"] == "ok")
        assert bases(server)[0] == rewritten and bases(server)[1]
    server.kill()
    if "manifest" in ending:
        (server.directory / "manifest").unlink()
        check(["--repair", str(server.directory)])
    assert keys(server.start()) == [[], [b"k"]]


def test_a_hold_from_before_a_restart_stands_when_a_peer_drops_its_log(make_server):
    disk = WatchedDisk(make_server())
    server = disk.start()
    server.incidents.deaths_are_expected = True
    assert [server.wire()("SET k v"), server.wire()("MOVE k 1")] == ["OK", 1]
    server.kill()
    wire = disk.start().wire()
    disk.order("workers-cannot-start")
    kill_worker(wire, 1)
    wait_until(lambda: shard_info(wire, 1)["state"] == "down")
    assert [wire("CONFIG SET auto-aof-rewrite-min-size 1"), wire("SET", "j", "v" * 999)] == [
        "OK"
    ] * 2
    wait_until(lambda: bases(server)[0])
    server.kill()
    assert keys(server.start()) == [[b"j"], [b"k"]]


def test_a_hold_that_ends_a_log_once_a_later_one_is_undone_stands(make_server):
    server = make_server("--busy-reply-threshold", 1).start()
    even, odd = server.wire(), server.wire(1)
    assert [even("SET k v"), even("MOVE k 1"), odd("SET j v")] == ["OK", 1, "OK"]
    (log,) = server.directory.glob("shard-1/log-*")
    size = log.stat().st_size
    assert odd("MOVE j 0") == 1
    server.kill()
    os.truncate(log, size)  # As if the crash had come before worker 1 logged its part.
    get_stuck(server.start(), 0)
    server.wire(1)("BGREWRITEAOF")
    wait_until(lambda: bases(server)[1])
    server.kill()
    assert keys(server.start()) == [[], [b"j", b"k"]]


def test_a_death_ends_only_that_workers_part_of_a_rewrite(server):
    wire = server.wire()
    assert [wire("SET k v"), wire("SET j v"), wire("MOVE k 1")] == ["OK", "OK", 1]
    wire("CONFIG SET rdb-key-save-delay 100000000")
    wire("BGREWRITEAOF")
    wait_for_worker(wire, 1, kill_worker(wire, 1))
    assert info(wire)["aof_rewrite_in_progress"]
    wire("CONFIG SET rdb-key-save-delay 0")
    wait_until(lambda: all(bases(server)))
    server.kill()
    assert keys(server.start()) == [[b"j"], [b"k"]]


def test_a_stalled_snapshot_gives_way_to_a_rewrite_that_gives_up_the_stalled_worker(server):
    wire = server.wire()
    assert [wire("SET j v"), server.wire(1)("SET k v")] == ["OK", "OK"]
    wire("CONFIG SET rdb-key-save-delay 100000000")
    wire("BGSAVE")
    pid = int(shard_info(wire, 1)["pid"])
    os.kill(pid, signal.SIGSTOP)
    wire("CONFIG SET rdb-key-save-delay 0")
    assert "scheduled" in wire("BGREWRITEAOF")
    wait_until(lambda: bases(server)[0])
    wait_for_jobs(wire)
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: bases(server)[1])
    server.kill()
    assert keys(server.start()) == [[b"j"], [b"k"]]


def test_a_stopped_worker_is_left_out_of_a_rewrite_from_the_start(server):
    odd = server.wire(1)
    pid, logs = int(shard_info(odd, 0)["pid"]), manifest_of(server.directory).shards[0].logs
    os.kill(pid, signal.SIGSTOP)
    wait_until(lambda: Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "T")
    odd("BGREWRITEAOF")
    wait_for_jobs(odd)
    assert bases(server)[1] and manifest_of(server.directory).shards[0].logs == logs
    os.kill(pid, signal.SIGCONT)
    wait_until(lambda: bases(server)[0])


@pytest.mark.parametrize("cause", ["script", "signal"])
def test_a_worker_that_falls_silent_after_its_instant_holds_up_one_rewrite_only(make_server, cause):
    server = make_server("--busy-reply-threshold", 0).start()
    even, odd = server.wire(), server.wire(1)
    assert even("SET k v") == "OK"
    odd("CONFIG SET rdb-key-save-delay 100000000")
    odd("BGREWRITEAOF")
    if cause == "script":
        even.send("EVAL", "while true do end", 0)
    else:
        os.kill(int(shard_info(odd, 0)["pid"]), signal.SIGSTOP)
    wait_for_jobs(odd)
    assert info(odd)["aof_last_bgrewrite_status"] == "err"
    first, logs = bases(server)[1], manifest_of(server.directory).shards[0].logs
    odd("BGREWRITEAOF")
    wait_for_jobs(odd)
    assert bases(server)[1] != first
    assert manifest_of(server.directory).shards[0].logs == logs  # Its part was not even tried.


@pytest.mark.parametrize("publishes", ["yes", "no"])
def test_the_final_save_keeps_a_stuck_workers_moves(make_server, publishes):
    flags = ["--appendonly", "no", "--busy-reply-threshold", 1, "--publish-snapshot", publishes]
    server = make_server(*flags).start()
    even, odd = server.wire(), server.wire(1)
    assert [even("SET k v"), odd("SET j v"), even("SAVE")] == ["OK"] * 3
    assert [even("MOVE k 1"), odd("MOVE j 0")] == [1, 1]
    get_stuck(server, 1)
    server.process.terminate()
    wait_until(lambda: "waiting to save worker-1" in server.log())
    server.kill()
    if publishes == "yes":
        local = LocalServer()
        load_rdb(local, (server.directory / "dump.rdb").read_bytes())
        found = [[entry.key for entry in db.entries()] for db in local.keyspace.owned[:2]]
        assert found == [[b"j"], [b"k"]]
    for appendonly in ("no", "yes", "yes"):
        assert keys(server.start("--appendonly", appendonly)) == [[b"j"], [b"k"]]
        server.kill()


@pytest.mark.parametrize("full", [0, 1])
def test_without_a_log_a_move_that_cannot_be_recorded_is_refused(make_server, full):
    server = make_server("--appendonly", "no").start()
    even, odd = server.wire(), server.wire(1)
    name = b"k" * 40_000
    assert [even("SET", name, "v"), odd("SET", name + b"2", "v"), even("SAVE")] == ["OK"] * 3
    limit_file_size(even, full, 1000)
    for refused in (even("MOVE", name, 1), even("SWAPDB 0 1")):
        assert refused.text.startswith("MISCONF")
    assert keys(server) == [[name], [name + b"2"]]
    limit_file_size(even, full)
    assert even("MOVE", name, 1) == 1
    wait_for_worker(even, 1, kill_worker(even, 1))
    assert keys(server) == [[], [name, name + b"2"]]

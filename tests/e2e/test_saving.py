"""Snapshots and rewrites, and restarts with other settings."""

import os
import random
import shutil
import signal
import subprocess

import pytest

from support.datasets import dataset, populate
from support.disks import (
    WatchedDisk,
    info,
    living_processes,
    manifest_of,
    stray_files,
    wait_for_jobs,
)
from support.processes import wait_until
from support.resp import Error
from support.workload import read

SLOW = "CONFIG SET rdb-key-save-delay 100000000"
FAST = "CONFIG SET rdb-key-save-delay 0"
SAVING = Error("ERR Background save already in progress")


def test_jobs_exclude_each_other_across_the_server(server):
    wires = [server.wire(db) for db in range(6)]
    even, odd = wires[:2]
    assert [odd("SET k v"), even(SLOW)] == ["OK", "OK"]
    for wire in wires:
        wire.send("BGSAVE")
    replies = [wire.read() for wire in wires]
    assert (replies.count("Background saving started"), replies.count(SAVING)) == (1, 5)
    assert [even("SAVE"), odd("BGSAVE SCHEDULE")] == [SAVING, SAVING]
    assert odd("BGREWRITEAOF") == "Background append only file rewriting scheduled"
    assert even("SET during save") == "OK"
    even(FAST)
    wait_for_jobs(even)
    figures = info(even)
    assert (figures["rdb_saves"], figures["aof_rewrites"]) == (1, 1)
    assert figures["rdb_changes_since_last_save"] == 1
    assert even("LASTSAVE") == figures["rdb_last_save_time"]

    even(SLOW)
    assert even("BGREWRITEAOF") == "Background append only file rewriting started"
    assert "already in progress" in odd("BGREWRITEAOF").text
    assert "Use BGSAVE SCHEDULE" in odd("BGSAVE").text
    assert odd("BGSAVE SCHEDULE") == "Background saving scheduled"
    even(FAST)
    wait_until(lambda: info(even)["rdb_saves"] == 2)
    wait_for_jobs(even)

    even(SLOW)
    even("BGREWRITEAOF")
    odd.send("SAVE")
    assert info(even)["rdb_saves"] == 2
    even(FAST)
    assert odd.read() == "OK"
    assert (info(even)["rdb_saves"], info(even)["aof_rewrites"]) == (3, 3)
    wait_until(lambda: not stray_files(server.directory))


def test_flushall_aborts_a_background_save_and_is_saved_itself(make_server):
    server = make_server("--appendonly", "no").start()
    wire = server.wire()
    assert [wire("SET k v"), wire("SAVE"), wire(SLOW)] == ["OK"] * 3
    wire("BGSAVE")
    assert wire("FLUSHALL") == "OK"
    wait_until(lambda: info(wire)["rdb_saves"] == 2)
    assert [wire("FLUSHALL"), wire("BGSAVE")] == ["OK", "Background saving started"]
    server.kill()
    assert server.start().wire()("DBSIZE") == 0


def test_a_save_point_counts_the_changes_of_every_db(make_server):
    server = make_server("--save", "1 6").start()
    wires = [server.wire(db) for db in range(6)]
    for wire in wires:
        wire("SET k v")
    wait_until(lambda: info(wires[0])["rdb_saves"] == 1)
    assert info(wires[0])["rdb_changes_since_last_save"] == 0


def test_a_rewrite_merges_and_chunks_and_keeps_later_writes_once(make_server):
    server = make_server("--aof-use-rdb-preamble", "no").start()
    wire = server.wire(1)
    for number in range(100):
        wire("INCR count")
        wire("RPUSH", "list", number)
    wire(SLOW)
    wire("BGREWRITEAOF")
    assert [wire("INCR count"), wire("RPUSH list last")] == [101, 101]
    wire(FAST)
    wait_for_jobs(wire)
    base = (
        server.directory / "shard-1" / manifest_of(server.directory).shards[1].base
    ).read_bytes()
    assert (base.count(b"RPUSH"), base.count(b"INCR")) == (2, 0)

    wire("CONFIG SET auto-aof-rewrite-min-size 10kb")
    wire("SET", "large", "x" * 20_000)
    wait_until(lambda: info(wire)["aof_rewrites"] == 2)
    server.kill()
    wire = server.start().wire(1)
    assert [wire("GET count"), wire("LLEN list"), wire("STRLEN large")] == [b"101", 101, 20_000]


def test_restarts_with_other_settings_keep_every_key_and_deadline(server):
    wire = server.wire()
    populate(wire, random.Random(1), sizes=(1, 200))
    wire("SAVE")
    restarts = [
        (signal.SIGKILL, "--appendonly no --workers 3"),
        (signal.SIGINT, "--appendonly yes --workers 3"),
        (signal.SIGKILL, "--appendonly no --workers 3"),
        (signal.SIGTERM, "--appendonly yes --workers 1"),
        (signal.SIGKILL, "--workers 1 --databases 32"),
    ]
    for number, (how, flags) in enumerate(restarts):
        assert read(wire, number, "SET", "latest", number, "EX", 10_000) == "OK"
        expected = dataset(wire)
        os.killpg(server.process.pid, how)  # a terminal sends Ctrl-C to the whole group
        assert server.process.wait(30) == (-how if how == signal.SIGKILL else 0)
        assert how == signal.SIGKILL or not living_processes(server)
        wire = server.start(*flags.split()).wire()
        assert dataset(wire) == expected, flags
        wait_until(lambda: not stray_files(server.directory))


def test_appendonly_switches_while_serving(make_server):
    server = make_server("--appendonly", "no", "--save", "").start()
    wire = server.wire(1)
    wire("INCR count")
    wire(SLOW)
    assert wire("CONFIG SET appendonly yes") == "OK"
    wire("INCR count")
    wire(FAST)
    wait_for_jobs(wire)
    wire("INCR count")
    server.kill()
    wire = server.start("--appendonly", "yes").wire(1)
    assert wire("GET count") == b"3"

    assert [wire("CONFIG SET appendonly no"), wire("INCR count"), wire("SAVE")] == ["OK", 4, "OK"]
    server.kill()
    assert server.start("--appendonly", "yes").wire(1)("GET count") == b"4"


def test_deadlines_are_absolute_across_a_restart(server):
    wire = server.wire()
    for command in ["SET short v PX 300", "SET renewed v PX 60000", "EXPIRE renewed 90000"]:
        wire(command)
    deadline = wire("PEXPIRETIME renewed")
    server.kill()
    wire = server.start().wire()
    wait_until(lambda: wire("DBSIZE") == 1)
    assert wire("PEXPIRETIME renewed") == deadline


def test_appendfsync_says_when_the_log_is_synced(make_server):
    disk = WatchedDisk(make_server("--appendfsync", "no"))
    wire = disk.start().wire()

    def syncs_for_ten_writes():
        before = disk.syncs_of("shard-0/log")
        for _ in range(10):
            wire("INCR count")
        return disk.syncs_of("shard-0/log") - before

    assert syncs_for_ten_writes() == 0
    before = disk.syncs_of("shard-0/log")
    wire("CONFIG SET appendfsync everysec")
    wait_until(lambda: disk.syncs_of("shard-0/log") > before)
    wire("CONFIG SET appendfsync always")
    assert syncs_for_ten_writes() == 10
    wire("CONFIG SET no-appendfsync-on-rewrite yes")
    wire(SLOW)
    wire("BGSAVE")
    wait_until(lambda: info(wire)["current_save_keys_processed"])
    assert syncs_for_ten_writes() == 0
    wire(FAST)
    wait_for_jobs(wire)
    assert syncs_for_ten_writes() >= 10


@pytest.mark.skipif(not shutil.which("redis-check-rdb"), reason="Redis is not on PATH")
def test_redis_checkers_accept_each_shards_files(server):
    wire = server.wire()
    populate(wire, random.Random(2), ["string", "list", "set", "zset", "hash"], sizes=(1, 200))
    wire("SAVE")
    manifest = manifest_of(server.directory)
    for checker, name in [("rdb", manifest.snapshot), ("aof", manifest.shards[0].logs[0])]:
        for shard in ("shard-0", "shard-1"):
            subprocess.run([f"redis-check-{checker}", server.directory / shard / name], check=True)

"""One worker's trouble shows in INFO, and keeps no other worker's db from being backed up."""

import contextlib
import os
import signal
from pathlib import Path

from support.datasets import load_rdb
from support.disks import info, kill_worker, shard_info, wait_for_jobs, wait_for_worker
from support.local import LocalServer
from support.processes import wait_until

SLOW = "CONFIG SET rdb-key-save-delay 100000000"
FAST = "CONFIG SET rdb-key-save-delay 0"
STATUSES = ("rdb_last_bgsave_status", "aof_last_bgrewrite_status")


def begin_backup(server, db):
    wire = server.wire(db)
    wire.send("DUMPDB")
    return wire


def backup_files(wire, worker):
    """A backup's file has no name, so it shows only among its worker's descriptors."""
    names = set()
    for descriptor in Path(f"/proc/{shard_info(wire, worker)['pid']}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            names.add(os.readlink(descriptor))
    return {name for name in names if name.endswith("(deleted)") and "memfd:" not in name}


def download(wire):
    while (size := wire.read()) == "WAIT":
        pass
    assert isinstance(size, int), size
    data = b""
    while len(data) < size:
        data += wire.read()
    return data


def keys_in(data):
    local = LocalServer()
    load_rdb(local, data)
    return {entry.key for db in local.context.keyspace.owned for entry in db.entries()}


def restore(server, db, data):
    wire = server.wire(db)
    assert wire("RESTOREDB", len(data), "REPLACE") == "CONTINUE"
    wire.socket.sendall(data)
    while isinstance(reply := wire.read(), int):
        pass
    return reply


def test_an_endless_script_shows_in_info_and_refuses_no_other_write(make_server):
    server = make_server("--busy-reply-threshold", 10).start()
    wire = server.wire(1)
    server.wire().send("EVAL", "while true do end", 0)
    wait_until(lambda: shard_info(wire, 0)["state"] == "busy")
    wire("CONFIG", "SET", "save", "1 1", "auto-aof-rewrite-min-size", 1)
    assert wire("SET k v") == "OK"
    wait_until(lambda: [*map(info(wire).get, STATUSES)] == ["err", "err"])
    assert wire("SET k v") == "OK"
    assert restore(server, 1, download(begin_backup(server, 1)))[:2] == [b"keys", 1]
    assert wire("SCRIPT KILL") == "OK"
    wait_until(lambda: [*map(info(wire).get, STATUSES)] == ["ok", "ok"])
    assert info(wire)["rdb_saves"] and info(wire)["aof_rewrites"]


def test_one_db_goes_out_and_back_while_another_worker_stalls_a_job(server):
    wire = server.wire(1)
    assert [server.wire()("SET even v"), wire("SET odd v")] == ["OK", "OK"]
    pid = int(shard_info(wire, 0)["pid"])
    wire(SLOW)
    wire("BGREWRITEAOF")
    os.kill(pid, signal.SIGSTOP)
    wire(FAST)
    data = download(begin_backup(server, 1))
    wire("SET later v")
    assert restore(server, 1, data)[:2] == [b"keys", 1]
    assert info(wire)["aof_rewrite_in_progress"] == 1
    os.kill(pid, signal.SIGCONT)
    wait_for_jobs(wire)
    assert info(wire)["aof_rewrites"] == 1

    os.kill(pid, signal.SIGSTOP)  # this job does not even get its instant
    server.wire(1).send("BGSAVE")
    wait_until(lambda: info(wire)["rdb_bgsave_in_progress"])
    assert keys_in(download(begin_backup(server, 1))) == {b"odd"}
    server.kill()
    assert server.start().wire(1)("KEYS *") == [b"odd"]


def test_a_backup_outlives_another_worker(server):
    wire = server.wire(1)
    assert [wire("SET odd v"), wire(SLOW)] == ["OK", "OK"]
    backup = begin_backup(server, 1)
    wait_until(lambda: backup_files(wire, 1))
    wait_for_worker(wire, 0, kill_worker(wire, 0))
    wire(FAST)
    assert keys_in(download(backup)) == {b"odd"}


def test_a_backup_that_a_save_interrupts_starts_again(server):
    wire = server.wire(1)
    assert [server.wire()("SET even v"), wire("SET odd v"), wire(SLOW)] == ["OK"] * 3
    earlier = begin_backup(server, 0)
    wait_until(lambda: backup_files(wire, 0))
    assert wire("BGSAVE SCHEDULE") == "Background saving scheduled"
    later = begin_backup(server, 1)
    wait_until(lambda: backup_files(wire, 1))
    earlier.close()
    wait_until(lambda: list(server.directory.glob("shard-1/dump-*")))
    assert [wire("SET meanwhile v"), wire(FAST)] == ["OK", "OK"]
    assert keys_in(download(later)) == {b"odd", b"meanwhile"}
    wait_for_jobs(wire)
    assert keys_in((server.directory / "dump.rdb").read_bytes()) == {b"even", b"odd"}

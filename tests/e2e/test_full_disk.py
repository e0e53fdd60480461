"""Disks that fill up or fail. The limits are the kernel's own."""

import itertools
import signal
import subprocess

import pytest

from support.disks import (
    WatchedDisk,
    files_in,
    info,
    limit_file_size,
    manifest_of,
    shard_info,
    stray_files,
    wait_for_jobs,
    wait_for_worker,
)
from support.listening import settle, unsettle
from support.processes import wait_until
from support.resp import Error, encode


def is_misconf(reply):
    return isinstance(reply, Error) and reply.text.startswith("MISCONF")


def write_until_refused(wire):
    """Gives the keys that were acknowledged."""
    for count in itertools.count():
        if (reply := wire("SET", count, "x" * 10_000)) != "OK":
            assert is_misconf(reply)
            return list(range(count))


@pytest.mark.parametrize("policy", ["always", "everysec"])
def test_a_full_log_refuses_writes_serves_reads_and_recovers(make_server, policy):
    server = make_server("--appendfsync", policy).start()
    wire = server.wire(1)
    limit_file_size(wire, 1, 55_000)
    keys = write_until_refused(wire)
    assert len(keys) == 5
    assert [is_misconf(wire("SET k v")), wire("STRLEN 0")] == [True, 10_000]
    assert info(wire)["aof_last_write_status"] == "err"

    limit_file_size(wire, 1, 200_000)
    wait_until(lambda: wire("SET k v") == "OK", 5)
    assert info(wire)["aof_last_write_status"] == "ok"
    keys = write_until_refused(wire)
    server.kill()
    assert server.start().wire(1)("EXISTS", "k", *keys) == len(keys) + 1


@pytest.mark.parametrize("prepare", [unsettle, settle], ids=["relayed", "lent"])
@pytest.mark.parametrize(
    "requests",
    [
        [("LPOP", "q")],
        [("LPOP", "q"), ("RPOP", "q"), ("INCR", "n")],
        [("BLPOP", "q", 0)],
        [("EVAL", "return redis.call('lpop', 'q')", 0)],
        [("MOVE", "q", 3)],
        [("FLUSHDB",)],
    ],
    ids=lambda requests: "-".join(words[0] for words in requests),
)
def test_a_write_that_the_log_refuses_has_changed_nothing(server, prepare, requests):
    wire = prepare(server.wire(1))
    assert wire("RPUSH q first second") == 2
    limit_file_size(wire, 1, 10)
    wire.socket.sendall(b"".join(encode(*words) for words in requests))
    assert all(is_misconf(wire.read()) for _ in requests)
    wait_for_worker(server.wire(), 1, -1)
    assert [wire("LRANGE q 0 -1"), wire("DBSIZE")] == [[b"first", b"second"], 1]
    assert is_misconf(wire("LPOP q"))
    assert server.log().count("is ready again") == 1
    limit_file_size(wire, 1)
    wait_until(lambda: wire("LPOP q") == b"first", 5)
    server.kill()
    assert server.start().wire(1)("LRANGE q 0 -1") == [b"second"]


@pytest.fixture
def small_disk(make_server):
    server = make_server()
    mount = ["mount", "-t", "tmpfs", "-o", "size=512k", "tmpfs", server.directory]
    try:
        subprocess.run(mount, check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("mounting is not allowed here")
    yield server
    server.kill()
    subprocess.run(["umount", "--lazy", server.directory], check=True)


def test_a_file_system_that_is_really_full(small_disk):
    ballast = small_disk.directory / "ballast"
    ballast.write_bytes(bytes(200_000))
    wire = small_disk.start("--rdbcompression", "no").wire()
    keys = write_until_refused(wire)
    assert wire("DBSIZE") == len(keys)
    assert "is ready again" not in small_disk.log()  # it was refused in time, not taken back
    assert isinstance(wire("SAVE"), Error)
    small_disk.kill()
    wire = small_disk.start().wire()
    assert wire("EXISTS", *keys) == len(keys) > 0
    write_until_refused(wire)
    ballast.unlink()
    wait_until(lambda: wire("SET k v") == "OK", 5)


def test_work_across_workers_on_a_full_disk_is_refused_without_reloads(server):
    even, odd = server.wire(), server.wire(1)
    assert [even("SET small v"), even("SET", "large", "x" * 300_000)] == ["OK", "OK"]
    limit_file_size(even, 1, 10)
    assert is_misconf(even("MOVE small 1"))
    assert [even("EXISTS small"), odd("EXISTS small")] == [1, 0]

    limit_file_size(even, 1, 200_000)
    assert is_misconf(even("MOVE large 1")) and "is ready again" not in server.log()
    # For a script, only the attempt can show that there is too little room.
    script = "redis.call('copy', 'large', 'large', 'db', 1) redis.call('del', 'large')"
    assert is_misconf(even("EVAL", script, 0))
    wait_until(lambda: server.log().count("is ready again") == 2)
    for _ in range(3):
        assert is_misconf(even("MOVE large 1"))
        assert [even("EXISTS large"), odd("EXISTS large")] == [1, 0]

    limit_file_size(even, 1)
    wait_until(lambda: even("MOVE large 1") == 1, 5)
    assert shard_info(even, 1)["restarts"] == "0"
    server.kill()
    server.start()
    assert [server.wire(db)("KEYS *") for db in (0, 1)] == [[b"small"], [b"large"]]


def test_a_failed_save_keeps_the_old_set_stops_all_writes_and_keeps_the_server_up(make_server):
    server = make_server("--appendonly", "no", "--rdbcompression", "no").start()
    even, odd = server.wire(), server.wire(1)
    assert [odd("SET old v"), odd("SAVE"), odd("SET", "new", "x" * 100_000)] == ["OK"] * 3
    before = files_in(server.directory)
    limit_file_size(even, 1, 50_000)
    assert "File too large" in even("SAVE").text
    assert files_in(server.directory) == before

    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: "the final save failed, so the server stays up" in server.log())
    assert even("SET k v") == "OK"

    even("BGSAVE")
    wait_until(lambda: info(even)["rdb_last_bgsave_status"] == "err")
    assert [is_misconf(wire("SET k v")) for wire in (even, odd)] == [True, True]
    assert odd("GET old") == b"v"
    limit_file_size(even, 1)
    wait_until(lambda: even("SET k v") == "OK", 5)
    assert server.stop() == 0


def test_a_failed_rewrite_keeps_the_old_set(make_server):
    server = make_server("--rdbcompression", "no").start()
    wire = server.wire(1)
    wire("SET", "large", "x" * 100_000)
    limit_file_size(wire, 1, 50_000)
    wire("BGREWRITEAOF")
    wait_for_jobs(wire)
    assert info(wire)["aof_last_bgrewrite_status"] == "err"
    assert manifest_of(server.directory).shards[1].base is None
    wait_until(lambda: not stray_files(server.directory))
    assert wire("SET later v") == "OK"
    server.kill()
    assert server.start().wire(1)("EXISTS large later") == 2


def test_after_a_failed_sync_writes_wait_for_a_rewrite(make_server):
    disk = WatchedDisk(make_server())
    server = disk.start()
    wire = server.wire(1)
    wire("CONFIG SET rdb-key-save-delay 100000000")
    disk.order("fail-a-sync")
    assert wire("SET k v") == "OK"
    wait_until(lambda: info(wire)["current_save_keys_processed"])
    assert is_misconf(wire("SET k w"))
    assert info(wire)["aof_last_write_status"] == "err"
    wire("CONFIG SET rdb-key-save-delay 0")
    wait_until(lambda: wire("SET other v") == "OK")
    assert manifest_of(server.directory).shards[1].logs == ["log-2.aof"]
    server.kill()
    assert server.start().wire(1)("MGET k other") == [b"v", b"v"]

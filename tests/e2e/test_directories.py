"""Directories that are absent, read-only, shared, or on an unusual file system."""

import fcntl
import os
import shutil
import subprocess

import pytest

from support.datasets import FIXTURES, dataset
from support.disks import (
    WatchedDisk,
    copy_sample,
    files_in,
    kill_worker,
    wait_for_jobs,
    wait_for_worker,
)
from support.resp import encode

NO_FILES = ("--save", "", "--appendonly", "no")
LIBRARY = "#!lua name=lib\nredis.register_function('one', function() return 1 end)"


def read_only(server):
    """Have the server start with a read-only mount of its directory, in a namespace of its own."""
    if subprocess.run(["unshare", "-rm", "true"], capture_output=True).returncode:
        pytest.skip("mount namespaces are not allowed here")
    script = 'mount --bind -o ro "$0" "$0" && exec "$@"'
    server.program = ["unshare", "-rm", "sh", "-c", script, server.directory, *server.program]
    return server


def test_a_server_without_files_makes_its_directory_only_when_asked(make_server):
    server, other = make_server(*NO_FILES), make_server(*NO_FILES)
    folder = server.directory / "later"
    wire, other_wire = (each.start("--dir", folder).wire(1) for each in (server, other))
    assert [wire("SET k v"), wire("FUNCTION", "LOAD", LIBRARY)] == ["OK", b"lib"]
    wait_for_worker(wire, 0, kill_worker(wire, 0))
    assert not folder.exists()
    assert wire("CONFIG SET appendonly yes") == "OK"
    wait_for_jobs(wire)
    assert "in use by another shardkv" in other_wire("SAVE").text
    wire("SET logged v")
    server.kill()
    assert "has put its data there" in other_wire("SAVE").text
    wire = server.start("--dir", folder).wire(1)
    assert [wire("DBSIZE"), wire("FCALL one 0")] == [2, 1]


def test_what_needs_a_directory_fails_clearly_without_one(make_server):
    server = read_only(make_server(*NO_FILES))
    wire = server.start("--dir", server.directory / "absent").wire()
    for command in ("SAVE", "DUMPDB", "DUMPALL", "RESTOREDB 9", "CONFIG SET appendonly yes"):
        assert "absent: Read-only file system" in server.wire()(command).text
    assert wire("SET k v") == "OK"
    assert server.stop() == 0


@pytest.mark.parametrize("source", ["same-placement", "other-placement", "snapshot", "log"])
def test_data_on_a_read_only_file_system_is_loaded(make_server, source):
    server, twin = make_server(*NO_FILES), make_server(*NO_FILES)
    if source == "snapshot":
        shutil.copy(FIXTURES / "redis-7.4.7/dump.rdb", server.directory)
    elif source == "log":
        log = encode("SET", "a", 1) + encode("COPY", "a", "b", "DB", 1)
        (server.directory / "appendonly.aof").write_bytes(log)
    else:
        with (copy_sample(server.directory) / "shard-1/log-4.aof").open("ab") as log:
            log.write(bytes(10))  # an unfinished write, which cannot be cut off
    shutil.copytree(server.directory, twin.directory, dirs_exist_ok=True)
    expected, before = dataset(twin.start().wire()), files_in(server.directory)
    wire = read_only(server).start("--workers", 2 if source == "same-placement" else 3).wire()
    wait_for_worker(wire, 1, kill_worker(wire, 1))
    assert wire("FUNCTION LIST") == twin.wire()("FUNCTION LIST")
    assert dataset(wire) == expected != {}
    assert "not writable" in wire("SAVE").text
    assert files_in(server.directory) == before


@pytest.mark.parametrize("name", [".", "lock"], ids=["as-0.2.0-does", "as-over-nfs"])
def test_either_lock_keeps_a_server_out(make_server, name):
    server = make_server()
    (server.directory / "lock").touch()
    held = os.open(server.directory / name, os.O_RDONLY)
    fcntl.flock(held, fcntl.LOCK_EX)
    assert server.launch().process.wait(30) == 1
    assert "already in use" in server.log()
    fcntl.flock(held, fcntl.LOCK_UN)
    server.start()
    with pytest.raises(BlockingIOError):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(held)


def test_a_file_system_need_not_sync_directories(make_server):
    disk = WatchedDisk(make_server())
    disk.order("directories-cannot-be-synced")
    wire = disk.start().wire()
    assert [wire("SET k v"), wire("SAVE")] == ["OK", "OK"]


def test_format_2_opens_with_its_own_and_with_redis_files(make_server):
    server = make_server()
    shutil.copytree(FIXTURES / "shardkv-format-2", server.directory, dirs_exist_ok=True)
    server.start()
    assert sorted(server.wire()("KEYS *")) == [b"imported", b"saved"]
    assert [server.wire(1)("KEYS *"), server.wire()("SAVE")] == [[b"logged"], "OK"]

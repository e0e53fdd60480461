"""A power cut at every point of a server's life."""

import pytest

from shardkv.engine.registry import load_commands
from support.datasets import FIXTURES, load_rdb
from support.disks import WatchedDisk, wait_for_jobs
from support.local import LocalServer
from support.power_cuts import disks_after_each, keys_after_start

ORIGINAL = (FIXTURES / "redis-4.0.9-one-key.rdb").read_bytes()


@pytest.mark.timeout(360)  # It loads the files once for each cut.
def test_a_power_cut_at_any_point_loses_nothing_that_was_promised(make_server, tmp_path):
    server = make_server("--appendfsync", "always")
    dump = server.directory / "dump.rdb"
    dump.write_bytes(ORIGINAL)
    disk = WatchedDisk(server)
    inode = dump.stat().st_ino
    entries = {"dump.rdb": inode}
    disk.note(
        inode=inode, content=ORIGINAL.hex(), folder=".", entries=entries, names={".": entries}
    )
    wire = disk.start().wire()
    count = 0

    def do(*commands):
        for command in commands:
            wire(command)

    def write(promised=True):
        nonlocal count
        count += 1
        do("MULTI", "SELECT 1", "INCR both", "SELECT 0", "INCR both", "EXEC", "INCR alone")
        if promised:
            disk.note(promised=count)

    write()
    do("SAVE")
    write()
    do("CONFIG SET rdb-key-save-delay 100000000", "BGREWRITEAOF")
    write()
    do("CONFIG SET rdb-key-save-delay 0")
    wait_for_jobs(wire)

    do("CONFIG SET appendfsync no")
    write(promised=False)
    do("SAVE")
    disk.note(promised=count)

    # Unsynced writes outlive kill -9, so the next server must sync them before it builds on them.
    do("CONFIG SET rdb-key-save-delay 100000000", "BGREWRITEAOF")
    write(promised=False)
    server.kill()
    wire = disk.start().wire()
    disk.note(promised=count)
    write()
    server.kill()
    wire = disk.start("--workers", 1).wire()
    write()

    do("CONFIG SET appendonly no")
    write(promised=False)
    do("SAVE")
    disk.note(promised=count)
    do("CONFIG SET appendonly yes")
    wait_for_jobs(wire)
    write()
    do("CONFIG SET appendfsync no")
    write(promised=False)
    wire("CONFIG", "SET", "save", "")
    assert server.stop() == 0
    disk.note(promised=count)

    load_commands()
    outcomes = set()
    for files, promised in disks_after_each(disk.events()):
        assert ORIGINAL in (files["./dump.rdb"], files.get("./dump.rdb.original"))
        load_rdb(LocalServer(), files["./dump.rdb"])
        strings = keys_after_start(files, tmp_path / "after")
        if strings is None:
            assert promised == 0
            continue
        both, other, alone = (
            int(strings.get(place, 0)) for place in [(0, b"both"), (1, b"both"), (0, b"alone")]
        )
        assert strings[0, b"tao"] == b"okamoto"
        assert both == other and both - 1 <= alone <= both and alone >= promised
        outcomes.add(alone)
    assert outcomes == set(range(count + 1))

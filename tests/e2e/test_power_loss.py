"""A real server's file operations are recorded, then cut at every point.

A file keeps only what had been synced. Each directory is tried both with the names that had been
synced and with those that it had at the time, since a rename can reach the disk unasked.
"""

import itertools
import shutil

import trio

from shardkv.config.settings import Settings
from shardkv.engine.registry import load_commands
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.redis_files import RedisFiles
from shardkv_supervisor.tools.offline_load import Examiner
from support.datasets import FIXTURES, load_rdb
from support.disks import WatchedDisk, wait_for_jobs
from support.local import LocalServer

ORIGINAL = (FIXTURES / "redis-4.0.9-one-key.rdb").read_bytes()


def disks_after_each(events):
    """Every distinct outcome of a power cut, with the count that had been promised by then."""
    contents, synced_names, names, promised = {}, {}, {}, 0
    seen = set()
    for event in events:
        if "inode" in event:
            contents[event["inode"]] = bytes.fromhex(event["content"])
        if "folder" in event:
            synced_names[event["folder"]] = event["entries"]
        names = event.get("names", names)
        promised = event.get("promised", promised)
        for sources in itertools.product([synced_names, names], repeat=len(names)):
            chosen = {f: source.get(f, {}) for f, source in zip(names, sources, strict=True)}
            files = frozenset(
                (f"{folder}/{name}", contents.get(inode, b""))
                for folder, entries in chosen.items()
                if folder == "." or folder in chosen["."]
                for name, inode in entries.items()
                if inode is not None
            )
            if (files, promised) not in seen:
                seen.add((files, promised))
                yield dict(files), promised


def load(files, folder):
    """The strings that a start would find, by db and key. None if it would start afresh."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, content in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)
    with DataDirectory.locked(folder) as directory:
        if not directory.read_manifest() or directory.manifest.importing:
            return None
        trio.run(RedisFiles.find, Settings(dir=str(folder))).refuse_news(directory.manifest)
        strings = {}
        for shard in range(directory.manifest.workers):
            finding = Examiner(directory, lambda count: None).shard(shard)
            assert not finding.damage, sorted(files)
            for db in finding.host.keyspace.owned:
                strings |= {(db.index, entry.key): entry.content for entry in db.entries()}
    return strings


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
        strings = load(files, tmp_path / "after")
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

"""Directories that 0.2.0 left, each with the same data, open whole and are converted safely."""

import json
import shutil

import pytest

from shardkv.engine.registry import load_commands
from support.datasets import FIXTURES
from support.disks import WatchedDisk, stray_files, wait_for_jobs
from support.power_cuts import disks_after_each, keys_after_start
from support.processes import wait_until

CASES = sorted(path.name for path in (FIXTURES / "shardkv-0.2.0").iterdir())
KEYS = [[b"even"], [b"moved", b"odd"], [b"swapped"], [], []]


def assert_whole(server):
    assert [sorted(server.wire(db)("KEYS *")) for db in range(5)] == KEYS
    odd = server.wire(1)
    assert [odd("LRANGE odd 0 -1"), odd("HGET moved f")] == [[b"a", b"b"], b"v"]
    assert odd("FCALL hello 0") == b"hello"


@pytest.mark.parametrize("case", CASES)
def test_it_opens_whole_and_is_converted(make_server, case):
    server = make_server()
    shutil.copytree(FIXTURES / "shardkv-0.2.0" / case, server.directory, dirs_exist_ok=True)
    assert_whole(server.start("--appendonly", "no" if "no-log" in case else "yes"))
    assert json.loads((server.directory / "manifest").read_bytes())["format"] == 2
    wait_until(lambda: not stray_files(server.directory))
    server.kill()
    assert_whole(server.start())


@pytest.mark.timeout(360)  # It loads the files once for each cut.
@pytest.mark.parametrize("workers", [2, 3])
@pytest.mark.parametrize("case", ["hold-in-doubt", "mid-rewrite", "no-log-killed"])
def test_a_power_cut_at_any_point_of_the_first_start_loses_nothing(
    make_server, tmp_path, case, workers
):
    """The rewrite that follows drops one shard's log before another's."""
    server = make_server()
    shutil.copytree(FIXTURES / "shardkv-0.2.0" / case, server.directory, dirs_exist_ok=True)
    disk = WatchedDisk(server)
    disk.note_present_files()
    wire = disk.start("--workers", workers).wire()
    wire("BGREWRITEAOF")
    wait_for_jobs(wire)
    assert_whole(server)
    server.kill()
    load_commands()
    expected = {(db, key) for db, keys in enumerate(KEYS) for key in keys}
    outcomes = [
        set(keys_after_start(files, tmp_path / "after"))
        for files, promised in disks_after_each(disk.events())
        if promised
    ]
    assert len(outcomes) > 5 and all(outcome == expected for outcome in outcomes)

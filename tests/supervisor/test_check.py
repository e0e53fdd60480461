import re
import shutil
from unittest import mock

import pytest

from shardkv.formats.errors import Fault
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.tools.check import main
from shardkv_supervisor.tools.offline_load import Examiner
from support.damage import BASE, DAMAGE, LAST_LOG, LOG
from support.disks import SAMPLE, copy_sample, edit, files_in, manifest_of
from support.moving import SlowMove
from support.processes import wait_until

IN_BASE = {b"in-base", b"hash"}
IN_SNAPSHOT = IN_BASE | {b"before-snapshot", b"moved"}
ALL = IN_SNAPSHOT | {b"after-snapshot", b"count", b"in-sequel"}
# Of shard 1. Where nothing is said, the snapshot and the logs after it make up for the damage.
KEPT = {
    "log cut between batches": ALL - {b"in-sequel", b"count"},
    "log emptied": IN_SNAPSHOT,
    "log missing": ALL - {b"in-sequel"},
    "shard missing": set(),
}


@pytest.fixture
def folder(tmp_path):
    return copy_sample(tmp_path / "data")


def keys_of(folder, shard):
    with DataDirectory.locked(folder) as directory:
        directory.read_manifest()
        finding = Examiner(directory, lambda count: None).shard(shard)
    assert not finding.damage
    return {entry.key for db in finding.context.keyspace.owned for entry in db.entries()}


def test_a_sound_directory_is_left_alone(folder, capsys):
    edit(folder / LAST_LOG, lambda data: data[:-3])
    before = files_in(folder)
    main(["--repair", str(folder)])
    assert re.search(r"shard-0: 6 keys.*unfinished write.*is sound", capsys.readouterr().out, re.S)
    assert files_in(folder) == before


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_is_named_and_repaired_with_nothing_deleted(folder, capsys, kind):
    damage, name, cause = DAMAGE[kind]
    even_keys = keys_of(folder, 0)
    damage(folder)
    before = files_in(folder)
    with pytest.raises(SystemExit, match="1"):
        main([str(folder)])
    assert re.search(f"{name}: .*{cause}", capsys.readouterr().out)
    assert files_in(folder) == before

    main(["--repair", str(folder)])
    (aside,) = folder.glob("set-aside-*")
    assert files_in(aside) == before
    assert [keys_of(folder, 0), keys_of(folder, 1)] == [even_keys, KEPT.get(kind, ALL)]
    assert manifest_of(folder).functions == manifest_of(SAMPLE).functions
    assert manifest_of(folder).placement == manifest_of(SAMPLE).placement
    main([str(folder)])


@pytest.mark.parametrize(
    ("kind", "kept"), [("middle of a log", IN_BASE), ("RDB cut", IN_BASE), ("RDB value", set())]
)
def test_without_a_snapshot_only_what_precedes_the_damage_is_kept(folder, kind, kept):
    (folder / "shard-1/dump-3.rdb").unlink()
    DAMAGE[kind][0](folder)
    main(["--repair", str(folder)])
    assert keys_of(folder, 1) == kept


def test_damage_has_a_kind_whatever_words_are_in_the_path(tmp_path):
    folder = copy_sample(tmp_path / "checksum: missing")
    DAMAGE["RDB cut"][0](folder)
    with DataDirectory.locked(folder) as directory:
        directory.read_manifest()
        damage = Examiner(directory, lambda count: None).shard(1).damage
    assert (damage.kind, damage.path) == (Fault.CORRUPT, str(folder / BASE))
    assert 0 < damage.offset <= (folder / BASE).stat().st_size


def test_a_rebuilt_manifest_passes_over_the_base_of_a_killed_rewrite(folder):
    (folder / "manifest").unlink()
    shutil.copy(folder / "shard-0/base-2.rdb", folder / "shard-0/base-4.rdb")
    (folder / "shard-1/base-4.rdb").write_bytes((folder / BASE).read_bytes()[:20])
    main(["--repair", str(folder)])
    assert keys_of(folder, 1) == ALL


def repair_without_manifest(server):
    server.kill()
    (server.directory / "manifest").unlink()
    with mock.patch("shardkv_supervisor.tools.repair.MAX_DATABASES", 64):  # All would take seconds.
        main(["--repair", str(server.directory)])


def test_a_rebuilt_manifest_gives_an_added_shard_no_base_of_the_others(make_server):
    server = make_server("--appendonly", "no").start()
    server.wire()("SET old 1"), server.stop()
    host = server.start("--appendonly", "yes").wire()  # The snapshot is now the logs' base.
    assert host("SAVE") == host("TENANT SET shop password=shop-secret worker=own") == "OK"
    shop = server.login("shop")
    assert shop("SET saved 1") == host("SAVE") == shop("SET logged 1") == "OK"
    repair_without_manifest(server)
    assert keys_of(server.directory, 0) == {b"old"}
    assert keys_of(server.directory, 2) == {b"saved", b"logged"}


def test_a_rebuilt_manifest_keeps_the_moves_of_a_worker_that_missed_the_last_save(make_server):
    flags = ["--appendonly", "no", "--busy-reply-threshold", 1, "--publish-snapshot", "no"]
    server = make_server(*flags).start()
    even, odd = server.wire(), server.wire(1)
    assert even("SET k v") == odd("SET j v") == even("SAVE") == "OK"
    assert even("MOVE k 1") == odd("MOVE j 0") == 1
    odd.send("EVAL", "while true do end", 0)
    wait_until(lambda: "KILL [FORCE] ends it" in server.log())
    server.process.terminate()
    wait_until(lambda: "waiting to save worker-1" in server.log())
    repair_without_manifest(server)
    assert [keys_of(server.directory, shard) for shard in (0, 1)] == [{b"j"}, {b"k"}]


def test_a_rebuilt_manifest_passes_over_the_copy_of_an_unfinished_move(server):
    assert server.wire(1)("MSET", *range(40_000)) == "OK"
    SlowMove(server, 1, 0)
    repair_without_manifest(server)
    assert server.start().wire(1)("DBSIZE") == 20_000


def test_a_server_starts_on_what_was_repaired(make_server):
    server = make_server()
    (copy_sample(server.directory) / LOG).unlink()
    main(["--repair", str(server.directory)])
    assert set(server.start().wire(1)("KEYS *")) == IN_SNAPSHOT - {b"moved"}
    assert files_in(next(server.directory.glob("set-aside-*")))


def test_it_touches_no_directory_that_it_does_not_understand(folder, tmp_path):
    (folder / "manifest").write_text('{"format": 3}')
    cases = {folder: "newer", tmp_path: "no shardkv data set", tmp_path / "typo": "No such file"}
    before = files_in(tmp_path)
    for path, cause in cases.items():
        with pytest.raises(SystemExit, match=cause):
            main(["--repair", str(path)])
    assert files_in(tmp_path) == before and not (tmp_path / "typo").exists()

"""The file that `dir` and `dbfilename` name, and other people's files beside the manifest."""

import re
import shutil
import subprocess

import pytest

from support.datasets import FIXTURES, load_rdb
from support.disks import copy_sample, files_in, info, wait_for_jobs
from support.local import LocalServer
from support.resp import encode

ONE_KEY = FIXTURES / "redis-4.0.9-one-key.rdb"
OTHER = b"REDIS0011\xfe\0\0\5other\1v\xff" + bytes(8)
LOG = encode("SET", "logged", "v")


def keys_in(path):
    local = LocalServer()
    load_rdb(local, path.read_bytes())
    return {entry.key for db in local.context.keyspace.owned for entry in db.entries()}


def refusal(server, *flags):
    before = files_in(server.directory)
    assert server.launch(*flags).process.wait(30) == 1
    assert files_in(server.directory) == before
    return server.log().splitlines()[-1]


def test_every_snapshot_is_published_and_the_original_is_kept(make_server):
    server = make_server()
    dump = server.directory / "dump.rdb"
    shutil.copy(ONE_KEY, dump)
    dump.chmod(0o640)
    (server.directory / "dump.rdb.original").write_bytes(b"taken")
    wire = server.start().wire(1)
    assert [wire("SET saved v"), wire("SAVE")] == ["OK", "OK"]
    assert keys_in(dump) == {b"tao", b"saved"}
    assert dump.stat().st_mode & 0o777 == 0o640
    wire("SET background v")
    wire("BGSAVE")
    wait_for_jobs(wire)
    assert b"background" in keys_in(dump)
    wire("CONFIG SET publish-snapshot no")
    assert [wire("SET final v"), wire("SAVE")] == ["OK", "OK"]
    assert b"final" not in keys_in(dump)
    wire("CONFIG SET publish-snapshot yes")
    assert server.stop() == 0
    assert b"final" in keys_in(dump)
    assert (server.directory / "dump.rdb.original").read_bytes() == b"taken"
    assert (server.directory / "dump.rdb.original-2").read_bytes() == ONE_KEY.read_bytes()
    assert server.start("--workers", 3).wire(1)("DBSIZE") == 3


def test_a_file_that_someone_has_changed_is_never_overwritten(server):
    wire, dump = server.wire(), server.directory / "dump.rdb"
    assert [wire("SET k value"), wire("SAVE")] == ["OK", "OK"]
    changed = dump.read_bytes().replace(b"value", b"VALUE")
    dump.write_bytes(changed)
    assert "dump.rdb was written by someone else" in wire("SAVE").text
    wire("BGSAVE")
    wait_for_jobs(wire)
    assert info(wire)["rdb_last_bgsave_status"] == "err"
    assert wire("SET later v") == "OK"
    assert dump.read_bytes() == changed
    dump.unlink()
    assert wire("SAVE") == "OK"
    assert info(wire)["rdb_last_bgsave_status"] == "ok"
    dump.write_bytes(changed)
    assert server.stop() == 0
    assert dump.read_bytes() == changed


@pytest.mark.parametrize(("flag", "key"), [("yes", b"logged"), ("no", b"tao")])
def test_the_operator_chooses_between_a_log_and_a_snapshot(make_server, flag, key):
    server = make_server()
    shutil.copy(ONE_KEY, server.directory / "dump.rdb")
    (server.directory / "appendonly.aof").write_bytes(LOG)
    choice = "--appendonly yes to import appendonly.aof or --appendonly no to import dump.rdb"
    assert choice in refusal(server)
    assert server.start("--appendonly", flag).wire()("KEYS *") == [key]
    server.kill()
    assert server.start().wire()("KEYS *") == [key]


@pytest.mark.parametrize(
    ("name", "content", "flags", "imported"),
    [
        ("dump.rdb", OTHER, [], {b"other"}),
        ("other.rdb", OTHER, ["--dbfilename", "other.rdb"], {b"other"}),
        ("appendonly.aof", LOG + encode("SET", "more", "v"), [], {b"logged", b"more"}),
    ],
    ids=["put-in-place", "another-name", "redis-wrote-again"],
)
def test_a_new_file_is_refused_and_both_ways_on_work(make_server, name, content, flags, imported):
    first = make_server("--appendonly", "yes")
    shutil.copy(ONE_KEY, first.directory / "dump.rdb")
    (first.directory / "appendonly.aof").write_bytes(LOG)
    assert first.start().wire()("SET mine v") == "OK"
    assert first.stop() == 0
    (first.directory / name).write_bytes(content)
    for way, keys in enumerate([{b"logged", b"mine"}, imported]):
        server = make_server("--appendonly", "yes", *flags)
        shutil.copytree(
            first.directory, server.directory, copy_function=shutil.copy, dirs_exist_ok=True
        )
        commands = re.findall("`(.*?)`", refusal(server))
        subprocess.run(commands[way], shell=True, check=True)
        assert set(server.start().wire()("KEYS *")) == keys
        server.kill()


def test_an_earlier_publication_that_is_put_back_is_refused(server):
    wire, dump = server.wire(), server.directory / "dump.rdb"
    assert [wire("SET k 1"), wire("SAVE")] == ["OK", "OK"]
    earlier = dump.read_bytes()
    assert [wire("SET k 2"), wire("SAVE")] == ["OK", "OK"]
    server.kill()
    dump.write_bytes(earlier)
    assert "someone else has since written" in refusal(server)


def test_a_directory_of_format_1_opens_with_the_files_that_redis_left(make_server):
    server = make_server()
    dump = copy_sample(server.directory) / "dump.rdb"
    shutil.copy(ONE_KEY, dump)
    (server.directory / "appendonly.aof").write_bytes(LOG)
    wire = server.start().wire()
    assert [wire("DBSIZE"), wire("EXISTS tao logged"), wire("SAVE")] == [6, 0, "OK"]
    assert keys_in(dump.with_suffix(".rdb.original")) == {b"tao"}
    server.kill()
    assert server.start().wire()("DBSIZE") == 6
    server.kill()
    (server.directory / "appendonly.aof").write_bytes(LOG * 2)
    assert "someone else has since written" in refusal(server)


def test_an_empty_publication_is_not_imported(server):
    assert server.stop() == 0
    (server.directory / "appendonly.aof").write_bytes(LOG)
    assert server.start().wire()("KEYS *") == [b"logged"]

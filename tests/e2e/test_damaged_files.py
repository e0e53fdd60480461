"""What loads, and what refuses the start."""

import pytest

from support.damage import DAMAGE, LAST_LOG
from support.datasets import YEAR_2100
from support.disks import copy_sample, edit, files_in, manifest_of
from support.workload import read


@pytest.fixture
def sample(make_server):
    server = make_server()
    copy_sample(server.directory)
    return server


def refusal(server, *flags):
    before = files_in(server.directory)
    assert server.launch(*flags).process.wait(30) == 1
    assert files_in(server.directory) == before
    assert "Traceback" not in server.log()
    return server.log().splitlines()[-1]


def test_format_1_opens(sample):
    wire = sample.start().wire()
    for db, value in enumerate([b"even", b"odd"]):
        keys = "in-base before-snapshot after-snapshot in-sequel count"
        assert read(wire, db, f"MGET {keys}") == [value] * 4 + [b"2"]
    assert wire("HGETALL hash") == [b"field", b"value"]
    assert [read(wire, db, "GET moved") for db in (15, 0)] == [b"here", None]
    assert [wire("LRANGE list 0 -1"), wire("PEXPIRETIME in-base")] == [[b"a", b"b"], YEAR_2100]
    assert wire("FCALL hello 0") == b"hello"


@pytest.mark.parametrize("kind", DAMAGE)
def test_damage_refuses_the_start(sample, kind):
    damage, name, cause = DAMAGE[kind]
    damage(sample.directory)
    line = refusal(sample, "--databases", 20)
    assert cause in line.partition(str(sample.directory / name))[2]
    assert "Nothing was changed. Restore it from a backup, or run `shardkv check --repair" in line


def test_data_beyond_databases_refuses_the_start(sample):
    line = refusal(sample, "--databases", 8)
    assert "shard-1 holds data in db 15" in line
    assert line.endswith("Start with --databases 16 or more.")


def test_a_newer_format_refuses_the_start(sample):
    edit(sample.directory / "manifest", lambda data: data.replace(b'"format": 1', b'"format": 3'))
    assert refusal(sample).endswith("newer than 2. Nothing was changed. Run a newer shardkv.")


def test_a_directory_in_use_refuses_the_start(server, make_server):
    second = make_server()
    second.directory = server.directory
    assert f"{server.directory} is already in use" in refusal(second)
    assert server.wire()("SET k v") == "OK"


def test_a_base_of_commands_that_lost_its_end_refuses_the_start(make_server):
    server = make_server("--aof-use-rdb-preamble", "no", "--appendonly", "no").start()
    wire = server.wire()
    assert [wire("SET k v"), wire("CONFIG SET appendonly yes")] == ["OK", "OK"]
    assert wire("SAVE") == "OK"  # it waits for the rewrite
    server.kill()
    base = server.directory / "shard-0" / manifest_of(server.directory).shards[0].base
    edit(base, lambda data: b"")
    assert f"{base}: truncated" in refusal(server)


def test_torn_and_padded_tails_load_and_later_writes_survive(sample):
    even, odd = sample.start().wire(), sample.wire(1)
    for command in ["MULTI", "INCR count", "SET torn 1", "EXEC"]:
        odd(command)
    even("INCR count")
    sample.kill()
    edit(sample.directory / LAST_LOG, lambda data: data[: data.rindex(b"*1\r\n$4\r\nEXEC")])
    edit(sample.directory / "shard-0/log-4.aof", lambda data: data + bytes(5000))
    assert "--aof-load-truncated yes" in refusal(sample, "--aof-load-truncated", "no")

    even, odd = sample.start().wire(), sample.wire(1)
    assert [even("INCR count"), odd("INCR count"), odd("EXISTS torn")] == [4, 3, 0]
    sample.kill()
    sample.start()
    assert [sample.wire(db)("GET count") for db in (0, 1)] == [b"4", b"3"]

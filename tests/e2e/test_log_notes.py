"""What the log's batch headers record: when each batch was made, and which holds have committed."""

import time

import pytest

from shardkv.formats.aof.batches import BatchReader, read_stamp
from shardkv.persistence.loader import open_source
from shardkv_supervisor.tools.check import main as check
from support.disks import edit, kill_worker, manifest_of, wait_for_jobs, wait_for_worker
from support.processes import wait_until


def last_log(server, shard):
    return (
        server.directory / f"shard-{shard}" / manifest_of(server.directory).shards[shard].logs[-1]
    )


def stamps_in(path):
    with open_source(str(path)) as source:
        reader = BatchReader(source)
        return [read_stamp(reader.stamp) for _ in iter(reader.next, None)]


def move_between_the_switches(server):
    """Shard 1's part of the MOVE ends its new log, and shard 0's is in its new base."""
    wire, backup = server.wire(), server.wire()
    assert [wire("SET k v"), wire("CONFIG SET rdb-key-save-delay 100000000")] == ["OK", "OK"]
    assert backup("DUMPDB") == "WAIT"  # Shard 0's part of the rewrite has to wait for it.
    wire("BGREWRITEAOF")
    wait_until(lambda: manifest_of(server.directory).shards[1].base)
    assert [wire("MOVE k 1"), wire("CONFIG SET rdb-key-save-delay 0")] == [1, "OK"]
    wait_for_jobs(wire)
    assert last_log(server, 0).name == last_log(server, 1).name


def test_each_batch_has_its_number_and_time(make_server):
    server = make_server().start()
    wire = server.wire()
    before = int(time.time() * 1000)
    assert [wire("SET a 1"), wire("SET b 2"), wire("MOVE a 1")] == ["OK", "OK", 1]
    numbers, times = zip(*stamps_in(last_log(server, 0)), strict=True)
    assert numbers == (1, 2, 3)
    assert before <= times[0] <= times[1] <= times[2] <= time.time() * 1000
    assert stamps_in(last_log(server, 1)) == [(1, times[2])]


def test_a_db_that_joins_the_log_is_stamped_too(make_server):
    server = make_server("--db-appendfsync", 2, "off").start()
    before = int(time.time() * 1000)
    wire = server.wire(2)
    assert [wire("SET a 1"), wire("CONFIG", "SET", "db-appendfsync", "2 no")] == ["OK", "OK"]
    assert stamps_in(last_log(server, 0))[-1][1] >= before


def test_a_repair_says_up_to_when_it_kept_the_writes(make_server, capsys):
    server = make_server("--save", "").start()
    assert [server.wire()("SET", key, "value") for key in "abc"] == ["OK"] * 3
    server.kill()
    (_, first), *_ = stamps_in(last_log(server, 0))
    edit(last_log(server, 0), lambda data: data.replace(b"\nb\r", b"\nx\r"))
    check(["--repair", str(server.directory)])
    assert time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(first // 1000)) in capsys.readouterr().out


def test_a_repair_without_the_manifest_keeps_a_hold_between_two_switches(make_server):
    server = make_server().start()
    move_between_the_switches(server)
    server.kill()
    (server.directory / "manifest").unlink()
    check(["--repair", str(server.directory)])
    server.start()
    assert [server.wire()("KEYS *"), server.wire(1)("KEYS *")] == [[], [b"k"]]


@pytest.mark.parametrize("dying", [0, 1])
def test_a_hold_still_counts_after_a_reload_and_more_rewrites(make_server, dying):
    server = make_server().start()
    move_between_the_switches(server)
    wire = server.wire(1 - dying)
    wait_for_worker(wire, dying, kill_worker(wire, dying))
    assert server.wire(1)("KEYS *") == [b"k"]
    wire("BGREWRITEAOF")
    wait_for_jobs(wire)
    assert last_log(server, 0).read_bytes().count(b" committed ") == 1

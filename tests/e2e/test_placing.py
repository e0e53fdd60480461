"""Changing the placement, the workers and the number of dbs while the server serves."""

import json
import os
import re
import signal
import subprocess
import threading

import pytest

from support.disks import info
from support.monitoring import top
from support.moving import SlowMove
from support.processes import SHARDKV, wait_until
from support.replication import assert_same, follow, syncs
from support.resp import Error
from support.usage import is_running

LOG, SNAPSHOTS = ("--appendonly", "yes"), ("--appendonly", "no", "--save", "3600 1")
STALL = "local n = 0 for i = 1, 1e7 do n = n + i end return 1"


def shards(wire):
    """Each worker's pid and its dbs of the host."""
    rows = re.findall(rb"shard\d+:pid=(\d+),state=\w+,dbs=([\d;]*)", wire("INFO shards"))
    return [(int(pid), [int(db) for db in dbs.split(b";") if db]) for pid, dbs in rows]


def worker_of(wire, db):
    return next(number for number, (_, dbs) in enumerate(shards(wire)) if db in dbs)


def worker_of_tenant(wire, name):
    return int(info(wire, "tenants")[f"tenant_{name}"].split(",")[0].removeprefix("shard="))


def fill(server):
    wires = [server.wire(db) for db in range(16)]
    assert {wire("SET", "k", db) for db, wire in enumerate(wires)} == {"OK"}
    return wires


def assert_filled(wires):
    assert [wire("GET k") for wire in wires] == [b"%d" % db for db in range(16)]


def restart(server, *flags):
    server.kill()
    server.start(*flags)
    return [server.wire(db) for db in range(16)]


@pytest.mark.parametrize("flags", [LOG, SNAPSHOTS], ids=["log", "snapshots"])
def test_workers_come_and_go_and_a_crash_loses_nothing(make_server, flags):
    server = make_server(*flags).start()
    wires, host = fill(server), server.wire()
    assert [host("SAVE"), host("CONFIG SET workers 4")] == ["OK", "OK"]
    before = shards(host)
    assert [len(dbs) for _, dbs in before] == [4] * 4
    # This hold ends worker 0's log, and only the log of a worker that is to go confirms it.
    last = server.wire(before[3][1][0])
    assert [last("SET moved v"), last("MOVE moved 0")] == ["OK", 1]
    commands = int(info(host, "stats")["total_commands_processed"])
    assert host("CONFIG SET workers 2") == "OK"
    wait_until(lambda: not any(is_running(pid) for pid, _ in before[2:]))
    assert [pid for pid, _ in shards(host)] == [pid for pid, _ in before[:2]]
    assert int(info(host, "stats")["total_commands_processed"]) > commands
    wait_until(lambda: len(list(server.directory.glob("shard-*"))) == 2)
    assert_filled(wires)
    assert host("CONFIG SET workers 3") == "OK"
    placement = [dbs for _, dbs in shards(host)]
    server.kill()
    assert subprocess.run([*SHARDKV, "check", server.directory]).returncode == 0
    wires = restart(server, "--workers", 3)
    assert_filled(wires)
    assert [dbs for _, dbs in shards(wires[0])] == placement
    if flags == LOG:  # Without it the snapshot is loaded, whose dbs are where they were then.
        assert [wires[0]("GET moved"), "converting" in server.log()] == [b"v", False]


def test_a_hold_that_ends_a_log_outlives_the_worker_that_shared_it(server):
    host, three = server.wire(), server.wire(3)
    assert [host("CONFIG", "SET", "db-shard", "3 own"), three("SET k v")] == ["OK", "OK"]
    assert three("MOVE k 0") == 1
    assert host("CONFIG", "SET", "db-shard", "3 1") == "OK"
    wait_until(lambda: len(shards(host)) == 2)
    assert restart(server)[0]("GET k") == b"v"


def test_pins_are_followed_written_and_kept(make_server, tmp_path):
    path = tmp_path / "shardkv.conf"
    path.write_text("")
    server = make_server()
    server.program = [*server.program, path]
    wires, host = fill(server.start()), server.wire()
    assert host("CONFIG", "SET", "db-shard", "3 0 5 own") == "OK"
    assert [worker_of(host, 3), shards(host)[2][1]] == [0, [5]]
    assert host("CONFIG SET workers 3") == "OK"
    assert [worker_of(host, 3), shards(host)[3][1]] == [0, [5]]
    assert host("CONFIG REWRITE") == "OK"
    assert {"db-shard 3 0", "db-shard 5 own", "workers 3"} <= set(path.read_text().splitlines())
    assert_filled(wires)
    wires = restart(server, "--workers", 2)
    assert_filled(wires)
    assert [worker_of(wires[0], 3), shards(wires[0])[2][1]] == [0, [5]]


def test_a_refusal_changes_nothing(server):
    host = server.wire()
    assert host("TENANT SET legacy dbs=7 worker=1") == "OK"
    before = shards(host), host("CONFIG GET workers db-shard databases")
    for words, cause in [
        (("db-shard", "3 2"), "there is no worker 2"),
        (("db-shard", "7 0"), "TENANT SET legacy worker=0"),
        (("workers", 1), "tenant legacy is pinned to worker 1"),
        (("workers", 1, "db-shard", "3 1"), "there is no worker 1"),
        (("databases", 15), "can only grow"),
    ]:
        assert cause in host("CONFIG", "SET", *words).text
    assert [host("MULTI"), host("CONFIG SET workers 3")] == ["OK", "QUEUED"]
    assert "in a transaction" in host("EXEC")[0].text
    # The tenant has moved by the time that its port is refused.
    assert "cannot listen" in host(f"TENANT SET legacy worker=0 port={server.port}").text
    assert (shards(host), host("CONFIG GET workers db-shard databases")) == before


def test_a_tenant_goes_to_its_own_worker_and_back(server):
    host = server.wire()
    assert host("TENANT SET shop password=shop-secret worker=1") == "OK"
    shop = server.login("shop")
    for option, workers in [("0", {0}), ("own", {2}), ("own", {2}), ("", {0, 1})]:
        assert shop("RPUSH", "steps", option) > 0
        assert host(f"TENANT SET shop worker={option}") == "OK"
        assert worker_of_tenant(host, "shop") in workers
    wait_until(lambda: len(shards(host)) == 2)
    restart(server)
    assert server.login("shop")("LLEN steps") == 4


def test_a_worker_is_not_retired_under_a_client(server):
    host, three = server.wire(), server.wire(3)
    assert host("CONFIG", "SET", "db-shard", "3 own") == "OK"
    assert {three("SET", "k", "v" * (1 << 20)) for _ in range(4)} == {"OK"}
    three.send("MGET", *["k"] * 32)  # The rest of this reply takes a while to follow its db.
    three.stream.peek(1)
    host.send("CONFIG", "SET", "db-shard", "3 1")
    watcher = server.wire()
    wait_until(lambda: worker_of(watcher, 3) == 1)
    assert [len(three.read()), three("STRLEN k"), host.read()] == [32, 1 << 20, "OK"]
    wait_until(lambda: len(shards(host)) == 2)


def test_a_move_shows_in_info_and_top(server):
    host = server.wire()
    assert server.wire(3)("MSET", *range(400)) == "OK"
    slow = SlowMove(server, 3, 0)
    assert info(host, "shards")["move0"].startswith("dbs=3,tenants=,from=1,to=0,phase=copying")
    (move,) = json.loads(top("-p", server.port, "--json").stdout)["moves"]
    assert (move["dbs"], move["from"], move["to"]) == ([3], 1, 0)
    assert slow.finish() == "OK"
    fields = info(host, "shards")
    assert (fields["moves_in_progress"], fields["moves_completed"]) == (0, 1)


def test_databases_grow_round_the_tenants_and_outlive_a_restart(server):
    host = server.wire()
    for name in ("shop", "gone"):
        assert host(f"TENANT SET {name} password={name}-secret databases=2") == "OK"
        assert server.login(name)("SET", "k", name) == "OK"
    assert "Choose more than 20" in host("CONFIG SET databases 18").text
    assert host("TENANT DELETE gone FORCE") == "OK"
    wait_until(lambda: host("CONFIG SET databases 22") == "OK")
    assert "belongs to tenant shop" in host("SELECT 16").text
    for db in range(18, 22):
        assert [host("SELECT", db), host("DBSIZE"), host("SET", "k", db)] == ["OK", 0, "OK"]
    assert [host("SWAPDB 20 21"), host("SELECT 22")] == [
        "OK",
        Error("ERR DB index is out of range"),
    ]
    assert host("TENANT SET blog password=blog-secret") == "OK"
    assert server.login("blog")("DBSIZE") == 0
    restart(server)
    assert [server.wire(db)("GET k") for db in range(18, 22)] == [b"18", b"19", b"21", b"20"]
    assert server.login("shop")("GET k") == b"shop"


def test_databases_outlive_a_restart_when_they_have_grown_again_since_a_rewrite(server):
    host = server.wire()
    assert host("CONFIG SET databases 20") == host("CONFIG SET databases 24") == "OK"
    assert server.wire(23)("SET k v") == "OK"
    server.kill()
    assert server.start("--databases", 20).wire(23)("GET k") == b"v"


def test_replication_goes_on_while_both_sides_change(server, make_server):
    master, standby = server.wire(), make_server().start()
    replica = standby.wire()
    follow(replica, server.port)
    assert master("TENANT SET shop password=shop-secret") == "OK"
    wires = fill(server)
    for change in ("workers 3", "workers 1", "workers 2", "databases 40"):
        for side in (replica, master):
            assert side(f"CONFIG SET {change}") == "OK"
            assert not any(isinstance(wire("INCR n"), Error) for wire in wires)
    assert [server.wire(39)("SET k v"), master("TENANT SET shop worker=own")] == ["OK", "OK"]
    assert_same(master, replica, [*range(16), 39])
    assert worker_of_tenant(replica, "shop") < 2  # Each server places its own.
    assert syncs(master)[0] == 1


def test_a_replica_moves_its_tenants_and_changes_nothing_else(server, make_server):
    master, standby = server.wire(), make_server().start()
    replica, shop = standby.wire(), server.wire()
    follow(replica, server.port)
    assert master("TENANT SET shop password=shop-secret worker=1") == "OK"
    assert [shop("AUTH shop shop-secret"), shop("INCR n"), shop("WAIT 1 0")] == ["OK", 1, 1]
    for words in ("shop worker=0 weight=2", "shop", "other worker=0"):
        assert replica(f"TENANT SET {words}").text.startswith("READONLY")
    assert [replica("TENANT SET shop worker=0"), replica("CONFIG SET workers 1")] == ["OK", "OK"]
    assert replica("TENANT SET shop worker=own") == "OK"
    assert [master("TENANT SET shop weight=2 worker=0"), shop("INCR n")] == ["OK", 2]
    assert [shop("WAIT 1 0"), worker_of_tenant(replica, "shop"), syncs(master)[0]] == [1, 1, 1]
    assert [replica("AUTH shop shop-secret"), replica("GET n")] == ["OK", b"2"]


def test_new_dbs_reach_and_come_from_redis(server, make_server):
    source = make_server("--databases", 20, "--repl-diskless-sync-delay", 0, real=True).start()
    small, middle = make_server(real=True).start(), server.wire()
    follow(middle, source.port), follow(small.wire(), server.port)
    assert [middle("CONFIG SET databases 20"), source.wire(19)("SET k v")] == ["OK", "OK"]
    assert_same(source.wire(), middle, [19])
    assert small.process.wait(30) == 1  # It must not take db 19's keys for another db's.
    assert "more than 16 databases" in small.log()


def test_a_db_that_keeps_delaying_another_is_separated(make_server):
    server = make_server("--auto-isolate", 2, "--workers", 1, "--busy-reply-threshold", 0).start()
    host, noisy, quiet = server.wire(), server.wire(1), server.wire(3)
    assert quiet("SET", "k", "v" * 10_000) == "OK"
    is_over, replies = threading.Event(), set()

    def repeat(wire, *words):
        while not is_over.is_set():
            replies.add(wire(*words))

    loops = [(noisy, "EVAL", STALL, 0), (quiet, "STRLEN k")]
    threads = [threading.Thread(target=repeat, args=loop) for loop in loops]
    for thread in threads:
        thread.start()
    try:
        wait_until(lambda: worker_of(host, 1) == 1, 120)
    finally:
        is_over.set()
        for thread in threads:
            thread.join()
    assert replies == {1, 10_000}
    assert "moving db 1 to worker 1: db 1 has delayed db 3 on worker 0" in server.log()
    assert host("CONFIG SET auto-isolate 0") == "OK"
    wait_until(lambda: len(shards(host)) == 1)


def test_a_tenant_that_runs_at_each_death_is_separated(make_server):
    server = make_server("--auto-isolate", 2, "--workers", 1, "--busy-reply-threshold", 1).start()
    host = server.wire()
    assert [host("SET k v"), host("TENANT SET shop password=shop-secret")] == ["OK", "OK"]
    assert server.login("shop")("SET k v") == "OK"
    for deaths in (1, 2):
        server.login("shop").send("EVAL", "while true do end", 0)
        wait_until(lambda: isinstance(server.wire()("GET k"), Error))
        os.kill(shards(server.wire())[0][0], signal.SIGKILL)
        wait_until(lambda n=deaths: server.log().count("worker-0 is ready again") == n)
    host = server.wire()
    wait_until(lambda: worker_of_tenant(host, "shop") == 1)
    assert "tenant shop was running each time that worker 0 died, 2 times" in server.log()
    assert server.login("shop")("GET k") == b"v"

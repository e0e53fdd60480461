"""kill -9 of everything, and of each kind of process."""

import contextlib
import os
import random
import signal
import time

import pytest

from support.disks import (
    WatchedDisk,
    info,
    kill_worker,
    living_processes,
    shard_info,
    stray_files,
    wait_for_jobs,
    wait_for_worker,
)
from support.processes import wait_until
from support.resp import Error
from support.workload import Workload, read, verify_atomicity

SLOW = "CONFIG SET rdb-key-save-delay 100000000"


@pytest.mark.parametrize("policy", ["always", "everysec"])
def test_killing_everything_loses_no_acknowledged_write(make_server, policy):
    rng = random.Random(policy)
    server = make_server("--appendfsync", policy).start()
    workload = Workload(server)
    for job in ["PING", "BGSAVE", "BGREWRITEAOF"]:
        wire = server.wire()
        with workload.running():
            workload.wait_for(rng.randrange(1, 10))
            wire("CONFIG", "SET", "rdb-key-save-delay", rng.choice([0, 1000, 10_000]))
            assert not isinstance(wire(job), Error)
            time.sleep(rng.uniform(0, 0.02))  # this picks the moment; it waits for nothing
            server.kill()
        workload.verify(server.start().wire())
        wait_until(lambda: not stray_files(server.directory))


def test_killing_a_conversion_loses_nothing(server):
    workload = Workload(server)
    with workload.running():
        workload.wait_for(5)
        server.kill()
    for workers, step in [(3, "shard-0/dump"), (1, "shard-0/dump"), (3, "shard-2/dump")]:
        server.launch("--workers", workers)
        wait_until(lambda step=step: step in server.log() or "Ready" in server.log())
        server.kill()
    workload.verify(server.start().wire())
    wait_until(lambda: not stray_files(server.directory))


def test_a_snapshot_is_one_instant_and_a_killed_save_leaves_it_whole(make_server):
    server = make_server("--appendonly", "no").start()
    wire = server.wire()
    workload = Workload(server)
    with workload.running():
        workload.wait_for(3)
        wire("CONFIG SET rdb-key-save-delay 10000")
        before = workload.acknowledged.copy()
        assert wire("SAVE") == "OK"
        wire("SET unsaved v")
        wire(SLOW)
        wire("BGSAVE")
        wait_until(lambda: sum("/dump-" in name for name in stray_files(server.directory)) == 2)
        server.kill()
    wire = server.start().wire()
    assert wire("EXISTS unsaved") == 0
    assert all(count >= before[name] for name, count in verify_atomicity(wire).items())
    wait_until(lambda: not stray_files(server.directory))


def test_workers_killed_under_load_come_back_with_everything(server):
    rng = random.Random(4)
    workload = Workload(server)
    for victim, job in [(1, "PING"), (0, "BGREWRITEAOF"), (1, "BGSAVE")]:
        bystander, own = server.wire(9 - victim), server.wire(8 + victim)
        assert own("SET k v") == "OK"
        bystander("CONFIG SET rdb-key-save-delay 20000")
        with workload.running():
            workload.wait_for(rng.randrange(1, 10))
            bystander(job)
            restarts = kill_worker(bystander, victim)
            with contextlib.suppress(ConnectionError):
                assert own("GET k") is not None
            wait_for_worker(bystander, victim, restarts)
            workload.wait_for(2)
        workload.verify(server.wire())
    wait_for_jobs(bystander)
    assert bystander("SAVE") == "OK"
    server.kill()
    workload.verify(server.start().wire())


def test_a_dead_worker_does_not_pause_the_others(make_server):
    disk = WatchedDisk(make_server())
    server = disk.start()
    server.incidents.deaths_are_expected = True
    even = server.wire()
    disk.order("workers-cannot-start")
    kill_worker(even, 1)
    wait_until(lambda: shard_info(even, 1)["state"] == "down")
    assert [even("INCR count"), server.wire(2)("INCR count")] == [1, 1]
    for refused in (server.wire(1)("GET k"), even("MOVE count 1"), even("BGSAVE")):
        assert refused.text.startswith("LOADING")


def test_a_death_inside_a_hold_is_settled_one_way_for_all(make_server):
    disk = WatchedDisk(make_server())
    server = disk.start()
    server.incidents.deaths_are_expected = True
    workload = Workload(server)
    for victim, moment in [(0, "before"), (1, "before"), (1, "after")]:
        bystander, waiter, wire = server.wire(1 - victim), server.wire(8), server.wire(8)
        waiter.send("BLPOP queue 0")
        wait_until(lambda wire=wire: info(wire, "clients")["blocked_clients"])
        restarts = int(shard_info(bystander, victim)["restarts"])
        disk.order(f"shard-{victim}-dies-{moment}-its-part")
        for command in ["MULTI", "RPUSH queue job", "SWAPDB 6 7", "SET done 1"]:
            wire(command)
        wire.send("EXEC")
        if moment == "after":
            assert [wire.read(), waiter.read()] == [[1, "OK", "OK"], [b"queue", b"job"]]
        elif victim:
            assert all("worker died" in client.read().text for client in (wire, waiter))
        wait_for_worker(bystander, victim, restarts)
        wire = server.wire()
        workload.verify(wire)
        outcome = [read(wire, 6, "GET side"), read(wire, 8, "KEYS *")]
        assert outcome == ([b"right", [b"done"]] if moment == "after" else [b"left", []])


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    ("moves", "home"),
    [
        ([(0, "MOVE k 1")], 1),
        ([(0, "MOVE k 2"), (2, "MOVE k 1"), (1, "MOVE k 3")], 3),
        ([(0, "SWAPDB 0 1"), (0, "SWAPDB 1 3"), (3, "MOVE k 2")], 2),
        ([(0, "MOVE k 1"), (0, "SAVE"), (1, "MOVE k 0")], 0),
    ],
)
def test_without_a_log_a_moved_key_outlives_a_worker_in_one_db(make_server, victim, moves, home):
    server = make_server("--appendonly", "no").start()
    assert [server.wire()("RPUSH k job"), server.wire()("SAVE")] == [1, "OK"]
    for db, command in moves:
        assert server.wire(db)(command) in (1, "OK")
    bystander = server.wire(5 - victim)
    assert [bystander("SET kept 1"), server.wire(4 + victim)("SET unsaved 1")] == ["OK", "OK"]
    for deaths in (1, 2):
        wait_for_worker(bystander, victim, kill_worker(bystander, victim))
        lists = [server.wire(db)("LRANGE k 0 -1") for db in range(4)]
        assert lists == [[b"job"] * (db == home) for db in range(4)]
        assert [bystander("KEYS *"), server.wire(4 + victim)("KEYS *")] == [[b"kept"], []]
        assert info(bystander)["shard_rollbacks"] == deaths
    assert f"worker-{victim} goes back to its last snapshot" in server.log()
    assert bystander("SAVE") == "OK"
    wait_until(lambda: not stray_files(server.directory))


def test_without_a_log_a_deleted_key_does_not_get_in_a_moved_ones_way(make_server):
    server = make_server("--appendonly", "no").start()
    zero, one, two = (server.wire(db) for db in range(3))
    assert [zero("SET k moved"), two("SET k deleted"), two("SAVE")] == ["OK"] * 3
    assert [two("DEL k"), zero("MOVE k 2"), two("MOVE k 1")] == [1, 1, 1]
    wait_for_worker(one, 0, kill_worker(one, 0))
    assert [server.wire(db)("GET k") for db in range(3)] == [None, b"moved", None]


def test_without_a_log_what_flushall_removed_stays_gone(make_server):
    server = make_server("--appendonly", "no").start()
    wire = server.wire(1)
    assert [wire("SET k v"), wire("SAVE"), wire(SLOW), wire("MULTI")] == ["OK"] * 4
    assert [wire("FLUSHALL"), wire("SET later v"), wire("EXEC")] == ["QUEUED"] * 2 + [["OK"] * 2]
    server.kill()
    assert server.start().wire(1)("EXISTS k") == 0


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_a_worker_that_cannot_start_costs_the_others_nothing_at_a_stop(make_server, appendonly):
    disk = WatchedDisk(make_server("--appendonly", appendonly))
    server = disk.start()
    server.incidents.deaths_are_expected = True
    even = server.wire()
    assert [server.wire(1)("SET saved 1"), even("SAVE"), even("SET unsaved 1")] == ["OK"] * 3
    disk.order("workers-cannot-start")
    kill_worker(even, 1)
    wait_until(lambda: "died of exit status 3" in server.log())
    assert server.stop() == 0
    server.start()
    assert [server.wire(db)("KEYS *") for db in (0, 1)] == [[b"unsaved"], [b"saved"]]


def test_sigterm_during_a_busy_script_is_obeyed_with_the_log_on(make_server):
    server = make_server("--busy-reply-threshold", 1).start()
    admin, runner = server.wire(), server.wire(1)
    assert runner("SET k v") == "OK"
    runner.send("EVAL", "redis.call('del', 'k') while true do end", 0)
    wait_until(lambda: shard_info(admin, 1)["state"] == "busy")
    assert server.stop() == 0
    assert server.start().wire(1)("GET k") == b"v"


def test_sigterm_during_a_busy_script_saves_the_others_and_is_remembered(make_server):
    server = make_server("--busy-reply-threshold", 1, "--appendonly", "no").start()
    admin, runner = server.wire(), server.wire(1)
    assert [admin("SET k v"), runner("SET k v")] == ["OK", "OK"]
    runner.send("EVAL", "while true do end", 0)
    wait_until(lambda: shard_info(admin, 1)["state"] == "busy")
    server.process.send_signal(signal.SIGTERM)
    wait_until(lambda: "waiting to save worker-1" in server.log())
    assert "the data of the other workers has been saved" in server.log()
    assert admin("SCRIPT KILL") == "OK"
    assert server.process.wait(60) == 0
    server.start()
    assert [server.wire(db)("GET k") for db in (0, 1)] == [b"v", b"v"]


def test_the_proxy_is_replaced_and_the_supervisor_takes_everyone_with_it(server):
    workload = Workload(server)
    before = info(server.wire(), "shards")
    with workload.running():
        workload.wait_for(3)
        os.kill(before["proxy_pid"], signal.SIGKILL)
        wait_until(lambda: "starting another" in server.log())
        workload.wait_for(3)
        wire = server.wire()
        assert info(wire, "shards")["proxy_pid"] != before["proxy_pid"]
        assert [shard_info(wire, number)["restarts"] for number in (0, 1)] == ["0", "0"]
        wire(SLOW)
        wire("BGSAVE")
        assert server.stop(signal.SIGKILL) == -signal.SIGKILL
        wait_until(lambda: not living_processes(server), 5)
    workload.verify(server.start().wire())

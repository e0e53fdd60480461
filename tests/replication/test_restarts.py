"""Either side stops, is killed, or loses one process."""

import mmap
import os
import resource
import signal
from pathlib import Path

import pytest

from support.disks import info, wait_for_jobs
from support.processes import HOST, wait_until
from support.replication import (
    LIBRARY,
    NO_DELAY,
    assert_same,
    catch_up,
    follow,
    is_linked,
    pid_of,
    state,
    syncs,
)
from support.resp import encode
from support.usage import stopped
from support.workload import Workload

WITHOUT_LOG = ("--appendonly", "no")


def restart_as_replica(standby, server, *flags):
    return standby.start("--replicaof", HOST, server.port, *flags).wire()


@pytest.mark.parametrize("flags", [(), WITHOUT_LOG], ids=["log", "snapshot"])
def test_clean_restarts_need_no_full_sync(make_server, flags):
    server, standby = make_server(*flags).start(), make_server(*flags).start()
    master = server.wire(3)
    follow(standby.wire(), server.port)
    master("INCR n"), master("WAIT 1 0")
    assert standby.stop() == 0
    master("INCR n")
    replica = restart_as_replica(standby, server)
    assert_same(master, replica)
    assert syncs(master) == (1, 1)

    master("SET brief 1 PX 200")
    assert server.stop() == 0
    wait_until(lambda: replica("GET brief") is None)
    master = server.start().wire(3)
    master("INCR n")
    assert_same(master, replica)
    wait_until(lambda: replica("DBSIZE") == 0)
    assert syncs(master) == (0, 1)


def test_a_replica_tries_a_library_again_if_its_trial_cannot_start(standby, master, replica):
    pid = standby.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_NOFILE)
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (3, limits[1]))
    assert master("FUNCTION", "LOAD", LIBRARY % 1) == b"lib"
    assert "Too many open files" in wait_until(lambda: state(replica)["master_link_error"])
    resource.prlimit(pid, resource.RLIMIT_NOFILE, limits)
    catch_up(master, replica)
    assert replica("FCALL_RO f 0") == 1


def test_a_killed_replica_continues_from_its_log(server, standby, master, replica):
    workload = Workload(server)
    with workload.running():
        for rewrites in (False, True, False):
            workload.wait_for(20)
            if rewrites:
                replica("BGREWRITEAOF"), wait_for_jobs(replica)
            standby.kill()
            replica = restart_as_replica(standby, server)
            wait_until(lambda wire=replica: is_linked(wire))
    assert_same(master, replica)
    assert syncs(master)[0] == 1


def test_a_replica_that_took_writes_as_a_master_does_not_continue(server, standby, master, replica):
    master("SET a 1"), master("WAIT 1 0")
    replica("REPLICAOF NO ONE"), replica("SET a 2")
    standby.kill()
    assert_same(master, restart_as_replica(standby, server))


def test_a_replica_that_is_ahead_on_one_worker_does_not_continue_another_branch(
    make_server, server, standby, master, replica
):
    heir = make_server().start()
    follow(heir.wire(), server.port)
    master("SET a 1"), master("WAIT 2 0")
    with stopped(pid_of(standby, "worker-1")):
        heir.wire()("REPLICAOF NO ONE")
        master("SET only-here 1")
        wait_until(lambda: replica("GET only-here"))
        standby.kill()
    for _ in range(10):
        heir.wire()("INCR only-there")
    assert_same(heir.wire(), restart_as_replica(standby, heir))


def test_a_restart_with_a_db_that_is_off_gets_it_back(server, standby, master, replica):
    master("SELECT 1"), master("SET cached 1"), master("WAIT 1 0")
    replica("CONFIG", "SET", "db-appendfsync", "1 off")
    standby.kill()
    assert_same(master, restart_as_replica(standby, server))


def test_after_a_promotion_the_others_continue(make_server, server, standby, master, replica):
    other = make_server().start().wire()
    follow(other, server.port)
    master("SELECT 1"), master("INCR n"), master("WAIT 2 0")
    server.kill()
    replica("REPLICAOF NO ONE"), replica("INCR n")
    follow(other, standby.port)
    assert_same(replica, other)
    assert syncs(replica) == (0, 1)


@pytest.mark.parametrize("side", ["master", "replica"])
@pytest.mark.parametrize("flags", [(), WITHOUT_LOG], ids=["log", "no-log"])
def test_the_two_converge_after_each_process_is_killed(make_server, side, flags):
    server, standby = make_server(*flags).start(), make_server("--workers", 3, *flags).start()
    workload = Workload(server)
    follow(standby.wire(), server.port)
    victim = server if side == "master" else standby
    with workload.running():
        for name in ("worker-1", "replicator", "proxy", "worker-0"):
            workload.wait_for(10)
            pid = pid_of(victim, name)
            os.kill(pid, signal.SIGKILL)
            wait_until(lambda name=name, pid=pid: pid_of(victim, name) != pid)
            replica = standby.wire()
            wait_until(lambda wire=replica: is_linked(wire))
        workload.wait_for(10)
    master = server.wire()
    wait_until(lambda: not info(replica)["loading"])
    assert_same(master, replica)
    if side == "replica" and not flags:
        assert syncs(master)[0] == 1


@pytest.mark.parametrize("flags", [(), WITHOUT_LOG], ids=["log", "no-log"])
def test_a_worker_that_dies_in_a_transaction_does_not_halt_the_replica(make_server, flags):
    source, standby = make_server(*NO_DELAY, real=True).start(), make_server(*flags).start()
    master, replica = source.wire(), standby.wire()
    follow(replica, source.port)
    master("SET a 1"), master("SELECT 1"), master("SET a 1"), master("WAIT 1 0")
    pid = pid_of(standby, "worker-1")

    def wakeups():
        status = Path(f"/proc/{pid}/status").read_text()
        return int(status.split("voluntary_ctxt_switches:")[1].split()[0])

    before = wakeups()
    across = "redis.call('incr', 'a') redis.call('select', 1)"
    across += " for i = 1, 3000 do redis.call('incr', 'a') end"
    master("SELECT 0"), master("EVAL", across, 0)
    wait_until(lambda: wakeups() > before + 100)
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: pid_of(standby, "worker-1") != pid and not info(replica)["loading"])
    assert_same(master, replica)
    assert syncs(master)[0] == (2 if flags else 1)


def test_a_restore_on_the_master_reaches_the_replica(server, master, replica):
    master("SET a old")
    dumper = server.wire()
    dumper("REPLCONF rdb-only 1"), dumper.send("SYNC")
    rdb = dumper.stream.read().lstrip(b"\n").partition(b"\n")[2]
    master("SET a new"), catch_up(master, replica)
    restorer = server.wire()
    assert restorer("RESTOREDB", len(rdb), "REPLACE") == "CONTINUE"
    restorer.socket.sendall(rdb)
    wait_until(lambda: replica("GET a") == b"old")


def test_a_stalled_replica_costs_disk_and_then_its_link(server, standby, master, replica):
    master("CONFIG SET repl-backlog-size 1mb repl-backlog-disk-size 40mb")
    value = bytes(1 << 20)
    with stopped(pid_of(standby, "replicator")):
        for number in range(30):
            master("SET", number % 3, value + b"%d" % number)
        wait_until(lambda: state(master)["repl_backlog_on_disk"] > 10 << 20)
    assert_same(master, replica)
    assert syncs(master) == (1, 0)
    wait_until(lambda: not state(master)["repl_backlog_on_disk"])

    with stopped(pid_of(standby, "replicator")):
        for number in range(70):
            master("SET", number % 3, value + b"%d" % number)
        wait_until(lambda: not state(master)["connected_slaves"])
    assert "repl-backlog-disk-size" in server.log()
    assert_same(master, replica)


def test_the_replicator_returns_the_memory_of_a_stalled_workers_writes(standby, master, replica):
    def resident():
        return int(statm.read_text().split()[1]) * mmap.PAGESIZE

    statm = Path(f"/proc/{pid_of(standby, 'replicator')}/statm")
    replica("CONFIG SET repl-backlog-size 1mb")
    before = resident()
    with stopped(pid_of(standby, "worker-0")):
        for _ in range(200):
            master("SET", "a", bytes(800_000))
        wait_until(lambda: resident() > before + (140 << 20))
    # The trimmer leaves up to 48 MB in the middle of the heap alone.
    wait_until(lambda: resident() < before + (56 << 20))


def test_messages_that_wait_for_a_stalled_worker_take_bounded_memory(standby, scripted):
    replica, message = standby.wire(), encode("PUBLISH", "news", bytes(1 << 20))
    replica("CONFIG SET repl-backlog-size 1mb"), replica("REPLICAOF", HOST, scripted.port)
    scripted.accept(), scripted.send_snapshot()
    assert 0 in scripted.acks()
    with stopped(pid_of(standby, "worker-0")):
        end = scripted.send_commands("SET a 1") + 80 * len(message)
        for _ in range(80):
            scripted.send(message)
        wait_until(lambda: state(replica)["repl_backlog_on_disk"])
    assert end in scripted.acks()


def test_a_stalled_worker_on_the_master_holds_back_no_other(server, master, replica):
    server.wire(1)("SET a 1")
    with stopped(pid_of(server, "worker-1")):
        master("SET b 1")
        assert master("WAIT 1 0") == 1
        assert replica("GET b") == b"1"

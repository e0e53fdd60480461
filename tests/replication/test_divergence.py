"""Ways in which a replica could come to differ from its master, and nobody be told."""

import contextlib
import os
import signal

import pytest

from support.disks import info
from support.processes import HOST, wait_until
from support.replication import assert_same, follow, is_linked, pid_of, state, syncs
from support.usage import stopped


@pytest.fixture
def linked(standby, scripted):
    """A wire to an empty replica of `scripted`."""
    wire = standby.wire()
    wire("REPLICAOF", HOST, scripted.port)
    scripted.accept(), scripted.send_snapshot()
    wait_until(lambda: is_linked(wire))
    return wire


def apply(scripted, *commands):
    """These must be the first commands of the stream."""
    end = scripted.send_commands(*commands)
    scripted.send_commands("REPLCONF GETACK *")
    assert any(offset >= end for offset in scripted.acks())


def test_a_tenants_master_flushes_that_tenant_whichever_db_it_has_selected(
    server, master, scripted
):
    master("SET hosts 1")
    master("TENANT", "SET", "shop", "password=shop-secret", "databases=2")
    master("TENANT", "SET", "shop", f"replicaof=redis://{HOST}:{scripted.port}")
    scripted.accept()
    scripted.send_snapshot(b"REDIS0011\xfe\x00\x00\x01a\x011\xff" + bytes(8))
    apply(scripted, "SELECT 9", "FLUSHALL")
    assert (master("DBSIZE"), server.login("shop")("DBSIZE")) == (1, 0)


def test_a_redis_master_flushes_and_swaps_no_tenants_dbs(standby, scripted):
    host = standby.wire()
    host("TENANT SET shop password=shop-secret databases=1 worker=0")
    shop = standby.login("shop")
    shop("SET own 1"), host("REPLICAOF", HOST, scripted.port)
    scripted.accept(), scripted.send_snapshot()
    apply(scripted, "SET a 1", "SELECT 16", "FLUSHALL")
    assert (host("DBSIZE"), shop("DBSIZE")) == (0, 1)

    scripted.send_commands("SWAPDB 0 -1")
    wait_until(lambda: state(host)["master_link_halted"])
    assert shop("KEYS *") == [b"own"]


def test_nothing_expires_in_a_transaction_that_goes_back_and_forth(linked, scripted):
    there_and_back = ["SELECT 1", "SET b 1", "MOVE b 0", "SELECT 0"]
    apply(scripted, "MULTI", "SET a 1 PXAT 5", *there_and_back, "PERSIST a", "EXEC")
    assert linked("MGET a b") == [b"1", b"1"]


def test_wait_does_not_count_a_write_that_a_stalled_worker_has_yet_to_send(server, master, replica):
    writer = server.wire(1)
    assert master("WAIT 1 0") == 1
    worker = pid_of(server, "worker-1")
    with stopped(pid_of(server, "replicator")):
        writer("SET", "large", bytes(16 << 20))  # More than its link holds.
        os.kill(worker, signal.SIGSTOP)
    with stopped(worker):
        assert master("WAIT 1 1500") == 0
    assert master("WAIT 1 0") == 1
    assert_same(master, replica)


def test_a_worker_hands_over_a_large_write_within_its_turn(server, master, replica):
    """It sends no more in a turn than its link holds, so a small link would fall behind."""
    writer, value = server.wire(1), bytes(300_000)
    assert master("WAIT 1 0") == 1
    worker = pid_of(server, "worker-1")
    with stopped(pid_of(server, "replicator")):
        writer("SET", "large", value)
        os.kill(worker, signal.SIGSTOP)
    with stopped(worker):
        replica("SELECT 1")
        wait_until(lambda: replica("GET large") == value)


def test_a_failed_full_sync_that_has_deleted_a_tenant_is_not_continued_from(
    make_server, server, standby, master, replica
):
    master("TENANT SET shop password=shop-secret dbs=3")
    server.login("shop")("SET a 1"), master("WAIT 1 0")
    other = make_server("--databases", 32).start()
    other.wire()("TENANT SET blog dbs=3"), other.wire(31)("SET beyond 1")
    replica("REPLICAOF", HOST, other.port)
    wait_until(lambda: state(replica)["master_link_halted"])
    follow(replica, server.port)
    assert standby.login("shop")("GET a") == b"1"


def test_a_command_that_is_larger_than_the_backlog_is_applied(master, replica):
    replica("CONFIG SET repl-backlog-size 1mb repl-backlog-disk-size 1mb")
    master("SET", "large", bytes(5 << 20))
    assert master("WAIT 1 20000") == 1
    assert syncs(master) == (1, 0)


def test_a_waiting_reader_does_not_expire_its_key(standby, linked, scripted):
    reader = standby.wire()
    reader.send("XREAD BLOCK 0 STREAMS s $")
    wait_until(lambda: info(linked, "clients")["blocked_clients"])
    end = scripted.send_commands("MULTI", "XADD s 1-1 f v", "PEXPIREAT s 5", "EXEC")
    assert end in scripted.acks()
    assert end + scripted.send_commands("PERSIST s") in scripted.acks()
    assert linked("XLEN s") == 1


def test_a_worker_that_dies_just_after_a_full_sync_causes_another(make_server, scripted):
    standby = make_server("--appendonly", "no", "--save", "").start()
    standby.wire()("REPLICAOF", HOST, scripted.port)
    scripted.accept()
    worker = pid_of(standby, "worker-1")
    with contextlib.ExitStack() as replicator_stopped:
        with stopped(worker):
            scripted.send_snapshot(b"REDIS0011\xfe\x01\x00\x01a\x011\xff" + bytes(8))
            assert scripted.link.recv(1) == b"\n"  # It has asked for the snapshot to be loaded.
            replicator_stopped.enter_context(stopped(pid_of(standby, "replicator")))
        reader = standby.wire(1)
        wait_until(lambda: reader("GET a"))
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: pid_of(standby, "worker-1") != worker)
    assert next(scripted.acks(), None) is None  # It ends the link, and acknowledges nothing.
    assert scripted.accept() == [b"?", b"-1"]

"""shardkv follows Redis and Valkey, and they follow it."""

import pytest

from support.certificates import Certificates
from support.differential import MIXED, VALKEY_ONLY, Workload
from support.moving import make_large, worker_of
from support.processes import HOST, REDIS, REDIS_7_2, VALKEY, wait_until
from support.replication import (
    LIBRARY,
    NO_DELAY,
    assert_same,
    catch_up,
    everything,
    follow,
    is_linked,
    state,
    syncs,
)
from support.resp import encode

ACROSS = [
    "SELECT 2", "SET moved 1", "MOVE moved 3", "SET copied 2 EX 1000", "COPY copied copied DB 5",
    "MULTI", "INCR a", "SELECT 3", "INCR a", "SWAPDB 2 7", "INCR a", "EXEC", "SELECT 0",
]  # fmt: skip
every_server = pytest.mark.parametrize("program", [REDIS, REDIS_7_2, VALKEY])


def write(wire, seed, family=MIXED, count=600, without=()):
    for number, command in enumerate(Workload(family).commands(seed, count)):
        if number % 100 == 0:
            wire("SELECT", number // 100 % 3)
        # Redis grows a string for a BITFIELD that then overflows, and tells its replicas nothing.
        if not command[0].upper().startswith(without) and b"FAIL" not in map(bytes.upper, command):
            wire(*command)
    for command in ACROSS:
        wire(command)


@every_server
@pytest.mark.parametrize("diskless", ["yes", "no"])
def test_it_follows(make_server, server, program, diskless):
    source = make_server("--repl-diskless-sync", diskless, *NO_DELAY, real=program).start()
    master, replica = source.wire(), server.wire()
    replica("SET stale 1")
    master("FUNCTION", "LOAD", LIBRARY % 1)
    write(master, seed=1)
    follow(replica, source.port)
    assert_same(master, replica)
    assert replica("FCALL_RO f 0") == 1

    write(master, seed=2, family=VALKEY_ONLY if program == VALKEY else MIXED)
    master("FUNCTION", "LOAD", "REPLACE", LIBRARY % 2)
    assert master("WAIT 1 0") == 1
    assert everything(replica) == everything(master)
    assert replica("FCALL_RO f 0") == 2

    assert master("CLIENT KILL TYPE replica") == 1
    master("FLUSHALL"), write(master, seed=3, count=100)
    assert_same(master, replica)
    assert syncs(master) == (1, 1)


@pytest.mark.parametrize("program", [REDIS, False])
def test_a_swap_of_placements_reaches_a_replica_in_order(make_server, server, master, program):
    replica = make_server(real=program).start().wire()
    make_large(master)
    follow(replica, server.port)
    writers = [server.wire(db) for db in (0, 1)]
    for number in range(5):
        for db, writer in enumerate(writers):
            writer.socket.sendall(encode("RPUSH", "list", f"{db}:{number}") * 200)
        assert master("SWAPDB 0 1") == "OK"
    for writer in writers:
        assert all(isinstance(writer.read(), int) for _ in range(1000))
    assert master("SWAPDB 1 0") == master("SWAPDB 0 1") == "OK"
    assert master("WAIT 1 0") == 1
    assert everything(replica) == everything(master)
    assert worker_of(server, 0) == 1
    assert syncs(master) == (1, 0)


@every_server
def test_it_is_followed(make_server, server, master, program):
    replica = make_server(real=program).start().wire()
    # Only Redis 7.4 and later load a snapshot that has a field's deadline.
    without = () if program == REDIS else (b"HEXPIRE", b"HPEXPIRE", b"HSETEX", b"HGETEX")
    without += () if program == REDIS else (b"XADD", b"XNACK", b"XCFGSET", b"GEO", b"EVAL")
    master("FUNCTION", "LOAD", LIBRARY % 1)
    write(master, seed=4, without=without)
    follow(replica, server.port)
    assert_same(master, replica)

    write(master, seed=5, without=without)
    master("FUNCTION", "LOAD", "REPLACE", LIBRARY % 2)
    assert master("WAIT 1 0") == 1
    assert everything(replica) == everything(master)
    assert replica("FCALL_RO f 0") == 2

    assert master("CLIENT KILL TYPE replica") == 1
    master("FLUSHALL"), write(master, seed=6, count=100, without=without)
    assert_same(master, replica)
    assert syncs(master) == (1, 1)
    assert b"errorstat" not in replica("INFO errorstats").replace(b"errorstat_LOADING", b"")


def test_a_chain_passes_the_stream_on_unchanged(make_server, server, standby):
    first, last = (make_server(*NO_DELAY, real=True).start() for _ in range(2))
    wires = [each.wire() for each in (first, server, standby, last)]
    follow(wires[1], first.port)
    wires[0]("SELECT 3"), wires[0]("SET selected 1")
    catch_up(wires[0], wires[1])
    follow(wires[2], server.port), follow(wires[3], standby.port)
    wires[0]("SET still-selected 1")
    write(wires[0], seed=7)
    for wire in wires[1:]:
        assert_same(wires[0], wire)

    follow(wires[3], first.port)
    assert syncs(wires[0]) == (1, 1)


def test_roles_change_with_redis_without_a_full_sync(make_server, server, master):
    real = make_server(*NO_DELAY, real=True).start()
    other = real.wire()
    follow(other, server.port)
    write(master, seed=8, count=100)
    assert master("FAILOVER") == "OK"
    wait_until(lambda: is_linked(master))
    write(other, seed=9, count=100)
    assert_same(other, master)
    assert syncs(other) == (0, 1)

    assert other("FAILOVER") == "OK"
    wait_until(lambda: is_linked(other))
    write(master, seed=10, count=100)
    assert_same(master, other)
    assert syncs(master) == (1, 1)


def test_a_user_and_a_password(make_server, server):
    source = make_server(*NO_DELAY, real=True).start()
    master, replica = source.wire(), server.wire()
    master("ACL SETUSER copier on >secret +psync +replconf +ping"), master("SET a 1")
    master("CONFIG SET requirepass other")
    (
        replica("CONFIG SET masteruser copier masterauth wrong"),
        replica("REPLICAOF", HOST, source.port),
    )
    wait_until(lambda: "WRONGPASS" in state(replica)["master_link_error"])
    replica("CONFIG SET masterauth secret")
    assert_same(master, replica)
    assert "secret" not in server.log()


def test_tls_in_both_directions(make_server, tmp_path):
    certificates = Certificates(tmp_path / "tls")
    source = make_server(*certificates.server_flags()).start()
    files = certificates.server_flags()[2:]
    master, replica = source.wire(), make_server(*files, "--tls-replication", "yes").start().wire()
    master("SET a 1")
    follow(replica, certificates.port)
    master("SET", "b", b"x" * 3_000_000)
    assert master("WAIT 1 0") == 1
    assert_same(master, replica)

    stranger = Certificates(tmp_path / "other").server_flags()[2:]
    refused = make_server(*stranger, "--tls-replication", "yes").start().wire()
    refused("REPLICAOF", HOST, certificates.port)
    wait_until(lambda: "CERTIFICATE_VERIFY_FAILED" in state(refused)["master_link_error"])

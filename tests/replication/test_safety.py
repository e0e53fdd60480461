"""A master that fails, or sends what cannot be applied, costs its replica nothing."""

import random
import socket

import pytest

from support.certificates import Certificates
from support.disks import info
from support.processes import HOST, wait_until
from support.replication import EMPTY_RDB, assert_same, attach, everything, is_linked, pid_of, state
from support.resp import encode

RDB = b"REDIS0011\xfe\x00\x00\x03new\x011\xff" + bytes(8)


def error_of(replica):
    return wait_until(lambda: state(replica)["master_link_error"])


@pytest.fixture
def pointed(standby, scripted):
    """A wire to a server that has a key, and has just been told to follow `scripted`."""
    wire = standby.wire()
    wire("SET old 1"), wire("REPLICAOF", HOST, scripted.port)
    assert scripted.accept() == [b"?", b"-1"]
    return wire


@pytest.mark.parametrize(
    ("sent", "cause", "is_halted"),
    [
        (b"$%d\r\n%b" % (len(RDB) + 1, RDB), "closed the connection", 0),
        (b"$%d\r\n%b" % (len(RDB), RDB[:-1] + b"x"), "checksum mismatch", 0),
        (b"$%d\r\n%b" % (len(RDB), RDB.replace(b"\xfe\x00", b"\xfe\x20")), "has db 32", 1),
        (b"$%d\r\n%b" % (len(RDB), RDB.replace(b"0011", b"0070")), "newer", 1),
        (b"$EOF:" + b"m" * 40 + b"\r\n" + RDB[:12] + b"m" * 40, "truncated", 0),
        (b"$999999999999999999\r\nREDIS", "free space", 0),
        (b"-ERR no\r\n", "in place of a snapshot", 0),
    ],
    ids=["cut", "damaged", "db", "version", "short", "huge", "error"],
)
def test_a_failed_full_sync_leaves_the_old_data(pointed, scripted, sent, cause, is_halted):
    scripted.send(b"+FULLRESYNC %b 0\r\n%b" % (scripted.ID, sent))
    if cause == "closed the connection":
        scripted.hang_up()
    assert cause in error_of(pointed)
    assert pointed("KEYS *") == [b"old"]
    assert (state(pointed)["slave_priority"], state(pointed)["master_link_halted"]) == (
        0,
        is_halted,
    )


@pytest.mark.parametrize(
    "bad",
    [
        ["JSON.SET a $ 1"],
        ["MULTI", "SET half 1", "VADD v x", "EXEC"],
        ["LPUSH a x"],
        ["MULTI", "SET half 1", "LPUSH a x", "EXEC"],
        ["MULTI", "SELECT 1", "SET half 1", "SELECT 0", "SET half 1", "LPUSH a x", "EXEC"],
        ["SELECT 99", "SET a 2"],
        ["SHUTDOWN"],
        ["EVAL return 0"],
        ["FUNCTION LOAD nonsense"],
    ],
    ids=lambda commands: commands[-1],
)
def test_what_cannot_be_applied_halts_the_link_and_is_not_acknowledged(pointed, scripted, bad):
    scripted.send_snapshot()
    good = scripted.send_commands("SELECT 0", "SET a 1")
    assert good in scripted.acks()
    scripted.send_commands(*bad, "SET after 1", "REPLCONF GETACK *")
    assert all(offset <= good + len(encode("SELECT", 99)) for offset in scripted.acks())
    wait_until(lambda: state(pointed)["master_link_halted"])
    assert error_of(pointed).startswith("its stream ")
    wait_until(lambda: not info(pointed)["loading"])
    assert {db: list(keys) for db, keys in everything(pointed).items() if keys} == {0: [b"a"]}

    pointed("REPLICAOF", HOST, scripted.port)
    assert scripted.accept() == [b"?", b"-1"]
    scripted.send_snapshot(RDB)
    wait_until(lambda: pointed("KEYS *") == [b"new"])


def test_a_burst_of_work_across_workers_is_applied_whole_even_if_its_end_fails(pointed, scripted):
    scripted.send_snapshot()
    both = ["MULTI", "SELECT 0", "INCR n", "SELECT 1", "INCR n", "EXEC"]
    others = ["SELECT 0", "INCR own", "MOVE own 1", "SWAPDB 0 1", "MOVE own 3", "SELECT 3"]
    good = scripted.send_commands(*[*both, *others, "MOVE own 2", "SELECT 2", "FLUSHDB"] * 8)
    assert good in scripted.acks()
    assert (pointed("GET n"), pointed("DBSIZE")) == (b"8", 1)

    scripted.send_commands(*both * 8, *both[:-1], "LPUSH n x", "EXEC")
    wait_until(lambda: state(pointed)["master_link_halted"])
    wait_until(lambda: not info(pointed)["loading"])
    first, _, second = pointed("GET n"), pointed("SELECT 1"), pointed("GET n")
    assert first == second
    assert 8 <= int(first) <= 16


def test_half_a_transaction_is_asked_for_again(pointed, scripted):
    scripted.send_snapshot(offset=100)
    good = 100 + scripted.send_commands("SELECT 1", "SET a 1")
    scripted.send_commands("MULTI", "SELECT 2", "SET b 1"), scripted.send(b"*1\r\n$4\r\nEX")
    assert good in scripted.acks()
    assert scripted.accept() == [scripted.ID, b"%d" % (good + 1)]
    scripted.send(b"+CONTINUE\r\n")
    assert good + scripted.send_commands("SET c 1") in scripted.acks()
    pointed("SELECT 1")
    assert sorted(pointed("KEYS *")) == [b"a", b"c"]


def test_a_master_that_comes_back_empty_does_not_wipe_its_replica(
    server, master, replica, make_server
):
    for number in range(50):
        master("SET", number, 1)
    master("WAIT 1 0")
    server.kill()
    empty = make_server()
    empty.port = server.port
    master = empty.start().wire()
    master("SET written-since 1")
    wait_until(lambda: state(replica)["master_link_halted"])
    assert "where this replica has 50" in error_of(replica)
    assert (replica("DBSIZE"), state(replica)["slave_priority"]) == (50, 100)

    replica("REPLICAOF", HOST, server.port)
    assert_same(master, replica)


def test_a_client_of_redis_cannot_make_a_tenant(pointed, scripted):
    scripted.send_snapshot()
    message = encode("PUBLISH", "__shardkv__:tenant", b"\x93\xc4\x01x\x91\x10\x80")
    scripted.send(message)
    assert len(message) in scripted.acks()
    assert pointed("TENANT LIST") == []


def test_damaged_streams_end_only_the_link(standby, pointed, scripted):
    commands = [
        "SELECT 1",
        "MULTI",
        "SET a 1",
        "SWAPDB 1 2",
        "PUBLISH c m",
        "EXEC",
        "COPY a b DB 3",
    ]
    stream = b"+FULLRESYNC %b 0\r\n$%d\r\n%b" % (scripted.ID, len(RDB), RDB)
    stream += b"".join(encode(*command.split()) for command in commands)
    rng = random.Random(1)
    for _ in range(30):
        damaged = bytearray(stream)
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 2)] = rng.choice(
                [b"", b"9", b"-1", b"\r\n", b"*", b"\xff"]
            )
        scripted.send(damaged), scripted.hang_up()
        wait_until(lambda: state(pointed)["master_link_error"])
        pointed("REPLICAOF NO ONE"), pointed("REPLICAOF", HOST, scripted.port)
        scripted.accept()
    scripted.send_snapshot(EMPTY_RDB)
    wait_until(lambda: is_linked(pointed))


@pytest.mark.parametrize(
    "sent",
    [
        encode("REPLCONF", "ACK", 10**9),
        encode("REPLCONF", "ACK", "x"),
        b"*99\r\n",
        b"*1\r\n$99999\r\n",
        b"x" * 70_000,
    ],
    ids=["ahead", "word", "count", "length", "line"],
)
def test_a_replicas_bad_bytes_end_only_its_link(server, master, sent):
    bad, good = server.wire(), server.wire()
    attach(bad), attach(good)
    bad.socket.sendall(sent)
    wait_until(lambda: state(master)["connected_slaves"] == 1)
    master("SET a 1")
    assert [good.read(), good.read()] == [[b"SELECT", b"0"], [b"SET", b"a", b"1"]]


def test_a_master_that_quotes_the_password_does_not_get_it_into_the_log(standby):
    with socket.create_server((HOST, 0)) as listener:
        wire = standby.wire()
        wire("CONFIG SET masterauth hunter2"), wire("REPLICAOF", *listener.getsockname())
        with listener.accept()[0] as link:
            link.sendall(b"-ERR unknown command 'AUTH', with args beginning with: 'hunter2'\r\n")
            assert "unknown command" in error_of(wire)
    assert "hunter2" not in error_of(wire) + standby.log()


def test_a_master_that_hangs_in_the_tls_handshake_delays_no_promotion(make_server, tmp_path):
    files = Certificates(tmp_path / "tls").server_flags()[2:]
    standby = make_server(*files, "--tls-replication", "yes").start()
    with socket.create_server((HOST, 0)) as listener:
        wire = standby.wire()
        wire("REPLICAOF", *listener.getsockname())
        with listener.accept()[0] as link:
            link.recv(1)
            replicator = pid_of(standby, "replicator")
            assert wire("REPLICAOF NO ONE") == "OK"
    assert state(wire)["role"] == "master"
    assert pid_of(standby, "replicator") == replicator  # It did not have to be killed.

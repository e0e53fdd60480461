import socket
import threading

import pytest

from shardkv.engine.outbound import Target
from shardkv.engine.timers import Timers
from shardkv.protocol.errors import ReplyError
from shardkv.worker.outbound import SocketOutbound
from support.differential import contents
from support.disks import info
from support.processes import HOST, REDIS_7_2, VALKEY, wait_until
from support.resp import Error, encode, read_reply

PATIENT = 30_000


def migrate(wire, port, *words, db=0, timeout=PATIENT):
    return wire("MIGRATE", HOST, port, "", db, timeout, *words)


@pytest.fixture
def listener():
    """It completes connections, and says nothing unless a test accepts one."""
    with socket.create_server((HOST, 0)) as listening:
        listening.settimeout(30)
        yield listening


def port_of(listener):
    return listener.getsockname()[1]


@pytest.mark.parametrize("program", [False, True, REDIS_7_2, VALKEY])
def test_keys_of_every_type_move(reused_server, make_server, program):
    source, target = reused_server.wire(1), make_server(real=program).start()
    for command in ("RPUSH l a b", "SADD t 1", "ZADD z 1 a", "HSET h f v", "XADD x 1 f v"):
        source(command)
    source("SET", "s", bytes(range(256)) * 20_000, "EX", 1000)
    before = contents(source)
    assert migrate(source, target.port, "KEYS", "none", "l", *before, db=3) == "OK"
    assert (contents(source), contents(target.wire(3))) == ({}, before)
    assert 900 < target.wire(3)("TTL s") <= 1000


def test_replies_and_outcomes_are_those_of_redis(reused_server, make_server):
    theirs, their_target, our_target = (make_server(real=True).start() for _ in range(3))
    for target in (their_target, our_target):
        target.wire()("ACL SETUSER ann on >secret ~* +@all")
    pairs = [(reused_server.wire(), our_target), (theirs.wire(), their_target)]
    for words in [
        ["none", 0, PATIENT],
        ["a", 0, PATIENT, "COPY"],
        ["a", 0, PATIENT],
        ["", 0, PATIENT, "KEYS", "a", "b"],
        ["a", 0, 0, "replace"],
        ["", 1, PATIENT, "AUTH2", "ann", "secret", "keys", "c", "keys"],
        ["", 0, PATIENT, "KEYS"],
        ["a", 0, PATIENT, "KEYS", "b"],
        ["a", "x", PATIENT],
        ["a", 0, "x"],
        ["a", 0, PATIENT, "AUTH2", "ann"],
        ["a", 0, PATIENT, "x"],
    ]:
        outcomes = []
        for wire, target in pairs:
            wire("MSET a 1 b 2 c 3 keys 4")
            reply = wire("MIGRATE", HOST, target.port, *words)
            outcomes.append((reply, contents(wire), [contents(target.wire(n)) for n in (0, 1)]))
        assert outcomes[0] == outcomes[1], words


@pytest.mark.parametrize(("db", "login"), [(99, []), (0, ["AUTH2", "nobody", "wrong"])])
def test_nothing_is_sent_if_the_login_or_the_db_is_refused(reused_server, reference, db, login):
    wire = reused_server.wire()
    wire("SET k v")
    reply = migrate(wire, reference.port, *login, "KEYS", "k", db=db)
    assert reply.text.startswith("ERR Target instance replied with error: ")
    assert (wire("GET k"), reference.wire()("DBSIZE")) == (b"v", 0)


def test_a_connection_is_reused_and_replaced_once_closed(reused_server, reference):
    wire, target = reused_server.wire(), reference.wire()
    wire("MSET a 1 b 2 c 3")
    for name in "ab":
        assert migrate(wire, reference.port, "KEYS", name) == "OK"
    assert info(wire, "stats")["migrate_cached_sockets"] >= 1
    assert target("CLIENT KILL TYPE normal") == 1
    assert migrate(wire, reference.port, "KEYS", "c") == "OK"
    assert target("DBSIZE") == 3


def test_only_the_keys_that_moved_are_gone_after_a_restart(make_server, reference):
    server = make_server("--appendonly", "yes").start()
    wire = server.wire()
    wire("MSET a 1 b 2 c 3")
    reference.wire()("SET b taken")
    assert "BUSYKEY" in migrate(wire, reference.port, "KEYS", "a", "b").text
    wire("MULTI")
    migrate(wire, reference.port, "COPY", "KEYS", "c")
    assert wire("EXEC") == ["OK"]
    server.kill()
    assert sorted(server.start().wire()("KEYS *")) == [b"b", b"c"]


def test_a_silent_target_times_out(reused_server, listener):
    wire = reused_server.wire()
    wire("SET k v")
    assert migrate(wire, port_of(listener), "KEYS", "k", timeout=50).text.startswith("IOERR")
    assert wire("GET k") == b"v"


def test_a_port_that_refuses_is_an_error(reused_server):
    wire = reused_server.wire()
    wire("SET k v")
    with socket.socket() as deaf:
        deaf.bind((HOST, 0))
        assert "connecting" in migrate(wire, port_of(deaf), "KEYS", "k").text
        assert "port must be" in migrate(wire, port_of(deaf) + 65536, "KEYS", "k").text


def test_a_target_that_stops_reading_times_out(reused_server, listener):
    wire = reused_server.wire()
    wire("SET", "k", b"".join(b"%x" % hash(str(n)) for n in range(1_500_000)))
    wire.send("MIGRATE", HOST, port_of(listener), "k", 0, 1000)
    with listener.accept()[0] as target:
        target.sendall(b"+OK\r\n")
        assert wire.read() == Error("IOERR error or timeout writing to target instance")
    assert wire("EXISTS k") == 1


@pytest.mark.parametrize("second", [b"", b"HTTP/1.1 400 Bad Request\r\n", b"+QUEUED\r\n"])
def test_only_an_acknowledged_key_is_deleted_and_other_workers_go_on(
    reused_server, listener, second
):
    wire, other = reused_server.wire(), reused_server.wire(1)
    wire("MSET a 1 b 2")
    wire.send("MIGRATE", HOST, port_of(listener), "", 0, PATIENT, "KEYS", "a", "b")
    with listener.accept()[0] as target, target.makefile("rb") as requests:
        assert read_reply(requests) == [b"SELECT", b"0"]
        assert other("SET k v") == "OK"
        target.sendall(b"+OK\r\n")
        assert [read_reply(requests)[1] for _ in range(2)] == [b"a", b"b"]
        target.sendall(b"+OK\r\n" + second)
    assert isinstance(wire.read(), Error)
    assert wire("KEYS *") == [b"b"]


def test_access_rules_see_the_real_keys(reused_server, listener):
    wire = reused_server.wire()
    wire("ACL SETUSER ann on nopass ~own* +@all")
    wire("AUTH ann x")
    port = port_of(listener)
    assert migrate(wire, port, "AUTH", "keys", "KEYS", "own") == "NOKEY"
    assert migrate(wire, port, "KEYS", "other", "keys", "own").text.startswith("NOPERM")
    assert wire("MIGRATE", HOST, port, "other", 0, 1, "AUTH2", "keys", "own").text[:6] == "NOPERM"


def test_scripts_and_tenants_may_not_migrate(server, listener):
    wire = server.wire()
    words = ["MIGRATE", HOST, port_of(listener), "k", 0, 1]
    assert "not allowed" in wire("EVAL", "return redis.call(unpack(ARGV))", 0, *words).text
    assert wire("TENANT SET shop password=secret") == "OK"
    assert wire("AUTH shop secret") == "OK"
    assert wire(*words).text.startswith("NOPERM")


def test_a_resolver_that_hangs_is_left_behind(monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_, **__: released.wait())
    with pytest.raises(ReplyError, match="connecting"):
        SocketOutbound(Timers()).exchange(Target(b"localhost", 1, [], 0.01), iter([]), [])
    released.set()


def test_an_idle_connection_is_closed(reference):
    timers, answers = Timers(), []
    timers.clock = lambda: 0
    target = Target(HOST.encode(), reference.port, [], 30)
    outbound = SocketOutbound(timers)
    outbound.exchange(target, iter([encode("CLIENT", "SETNAME", "mover")]), answers)
    wire = reference.wire()
    assert answers == [b"+OK"] and b"name=mover" in wire("CLIENT LIST")
    timers.clock = lambda: 10_000
    timers.run_due()
    wait_until(lambda: b"name=mover" not in wire("CLIENT LIST"))

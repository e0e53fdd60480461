"""CLIENT. Even dbs are on one worker, and odd dbs on the other."""

import os
import signal

import pytest

from support.listening import (
    EVERYTHING,
    figure,
    resp3,
    settle,
    unsettle,
    wait_for_close,
    worker_pid,
)
from support.processes import wait_until
from support.resp import Error, encode


@pytest.fixture
def server(reused_server):
    return reused_server


def rows(wire, command="CLIENT LIST"):
    lines = wire(command).decode().splitlines()
    parsed = [dict(field.split("=", 1) for field in line.split()) for line in lines]
    return {int(row["id"]): row for row in parsed}


def wait_for_blocked(admin, count=1):
    wait_until(lambda: figure(admin, "blocked_clients") == str(count))


def test_identity_survives_every_move_between_processes(server):
    wire = resp3(server)
    client_id = wire("CLIENT ID")
    assert wire("CLIENT SETNAME mover") == wire("CLIENT SETINFO lib-name lib") == "OK"
    address = "{}:{}".format(*wire.socket.getsockname())
    for db, visits in [(0, 1), (0, 20), (1, 1), (1, 60), (2, 1), (3, 1)]:
        wire("SELECT", db)
        for _ in range(visits):
            assert wire("HGETALL missing") == {}
        assert [wire("CLIENT ID"), wire("CLIENT GETNAME")] == [client_id, b"mover"]
        row = rows(wire, "CLIENT INFO")[client_id]
        seen = [row[name] for name in ("addr", "name", "db", "resp", "lib-name", "cmd")]
        assert seen == [address, "mover", str(db), "3", "lib", "client|info"]


@pytest.mark.parametrize(
    ("command", "error"),
    [
        (["MAINT_NOTIFICATIONS", "on"], "ERR unknown subcommand 'MAINT_NOTIFICATIONS'."),
        (["SETNAME", "a b"], "ERR Client names cannot contain spaces"),
        (["SETINFO", "lib-ver", "a\n"], "ERR lib-ver cannot contain spaces"),
        (["SETINFO", "colour", "red"], "ERR Unrecognized option 'colour'"),
        (["LIST", "TYPE", "odd"], "ERR Unknown client type 'odd'"),
        (["LIST", "ID", "x"], "ERR Invalid client ID"),
        (["KILL", "ID", "1", "SKIPME"], "ERR syntax error"),
        (["KILL", "MAXAGE", "0"], "ERR maxage should be greater than 0"),
        (["KILL", "nowhere:1"], "ERR No such client"),
        (["PAUSE", "-1"], "ERR timeout is negative"),
        (["PAUSE", 2**63 - 1], "ERR timeout is out of range"),
        (["UNBLOCK", "1", "ERROR", "x"], "ERR unknown subcommand or wrong number"),
    ],
)
def test_bad_input_is_refused(server, command, error):
    assert server.wire()("CLIENT", *command).text.startswith(error)


def test_the_list_has_what_only_the_workers_know(server):
    admin, waiter, watcher, listener = (server.wire(db) for db in (0, 1, 2, 0))
    ids = [wire("CLIENT ID") for wire in (waiter, watcher, listener)]
    waiter.send("BLPOP q 0")
    settle(watcher)
    for command in ["CLIENT SETNAME lodger", "WATCH a b", "MULTI", "GET a"]:
        watcher(command)
    listener("PSUBSCRIBE a*")
    wait_for_blocked(admin)
    blocked, watching, listening = (rows(admin)[each] for each in ids)
    assert (blocked["flags"], blocked["cmd"]) == ("b", "blpop")
    assert [watching[name] for name in ("name", "flags", "multi", "watch")] == [
        "lodger",
        "x",
        "1",
        "2",
    ]
    assert (listening["flags"], listening["psub"]) == ("P", "1")
    assert list(rows(admin, "CLIENT LIST TYPE pubsub")) == ids[2:]
    assert list(rows(admin, f"CLIENT LIST ID {ids[1]} 999999 {ids[0]}")) == [ids[1], ids[0]]


def test_a_busy_worker_does_not_hold_up_the_list(server):
    admin = server.wire()
    lodger_id = settle(server.wire(1))("CLIENT ID")
    pid = worker_pid(admin, 1)
    os.kill(pid, signal.SIGSTOP)
    try:
        assert lodger_id in rows(admin)
    finally:
        os.kill(pid, signal.SIGCONT)


def test_a_command_for_a_busy_worker_is_not_queued(server):
    admin, spinner, fresh = server.wire(), server.wire(1), server.wire(1)
    admin("CONFIG SET busy-reply-threshold 1")
    spinner.send("EVAL", "while true do end", 0)
    wait_until(lambda: "state=busy" in figure(admin, "shard1"))
    fresh("MULTI")
    refusal = fresh("INCR n")
    assert admin("SCRIPT KILL") == "OK"
    spinner.read()
    assert refusal.text.startswith("BUSY")
    assert fresh("EXEC").text.startswith("EXECABORT")


def test_kill_reaches_clients_wherever_they_are(server):
    admin = server.wire()
    admin("ACL", "SETUSER", "doomed", *EVERYTHING)
    idle, lodger, waiter = server.wire(), settle(server.wire(1)), server.wire(2)
    for wire in (idle, lodger, waiter):
        assert wire("AUTH doomed x") == "OK"
    waiter.send("BLPOP q 0")
    wait_for_blocked(admin)
    assert admin("CLIENT KILL USER doomed MAXAGE 1000") == 0
    assert admin("CLIENT KILL USER doomed") == 3
    assert list(rows(admin)) == [admin("CLIENT ID")]
    for wire in (idle, lodger, waiter):
        wait_for_close(wire)
    assert admin("CLIENT", "KILL", "{}:{}".format(*admin.socket.getsockname())) == "OK"
    wait_for_close(admin)


def test_unblock(server):
    admin, waiter = server.wire(), server.wire(1)
    waiter_id = waiter("CLIENT ID")
    assert admin("CLIENT", "UNBLOCK", waiter_id) == 0
    error = Error("UNBLOCKED client unblocked via CLIENT UNBLOCK")
    for reason, reply in [("TIMEOUT", None), ("ERROR", error)]:
        waiter.send("BLPOP q 0")
        wait_for_blocked(admin)
        assert admin("CLIENT", "UNBLOCK", waiter_id, reason) == 1
        assert waiter.read() == reply


def test_a_pause_holds_back_writes_on_every_worker(server):
    admin, writers = server.wire(), [server.wire(), settle(server.wire(1))]
    assert admin("CLIENT PAUSE 60000 WRITE") == admin("CLIENT PAUSE 1 WRITE") == "OK"
    for wire in writers:
        assert wire("GET k") is None
        wire.send("INCR k")
    wait_for_blocked(admin, 2)
    assert (admin("GET k"), figure(admin, "paused_actions")) == (None, "write")
    assert admin("CLIENT UNPAUSE") == "OK"
    assert [wire.read() for wire in writers] == [1, 1]


@pytest.mark.parametrize("prepare", [unsettle, settle], ids=["relayed", "lent"])
def test_replies_are_dropped_whoever_makes_them(server, prepare):
    wire = prepare(server.wire())
    silent = ["INCR n", "NONSENSE", "CONFIG GET port", "BLPOP q 0.01", "COPY n m DB 1", "SELECT 1"]
    commands = ["CLIENT REPLY OFF", *silent, "CLIENT REPLY ON", "CLIENT REPLY SKIP", "INCR m"]
    wire.socket.sendall(b"".join(encode(*command.split()) for command in commands))
    assert wire.read() == "OK"
    assert wire("GET m") == b"2"


def test_the_largest_client_is_evicted_when_all_together_pass_the_limit(server):
    admin = server.wire()
    admin("CONFIG SET maxmemory-clients 1mb")
    large, small, exempt = settle(server.wire()), settle(server.wire(1)), server.wire()
    exempt("CLIENT NO-EVICT on")
    for wire, size in [(exempt, 2_000_000), (large, 700_000), (small, 200_000), (small, 200_000)]:
        assert figure(admin, "evicted_clients") == "0"
        wire("MULTI")
        assert wire("SET", "k", b"x" * size) == "QUEUED"
    wait_for_close(large)
    assert (small("EXEC"), exempt("EXEC")) == (["OK", "OK"], ["OK"])
    assert figure(admin, "evicted_clients") == "1"

"""A worker that does not run delays no client of another."""

import contextlib

import pytest

from support.listening import figure, is_answered, settle, unsettle, worker_pid
from support.processes import wait_until
from support.resp import Error, encode
from support.usage import MB, Peak, stopped


@contextlib.contextmanager
def stopped_worker(server):
    with stopped(worker_pid(server.wire(), 1)):
        yield


@contextlib.contextmanager
def busy_worker(server):
    runner, admin = server.wire(1), server.wire()
    assert admin("CONFIG SET busy-reply-threshold 1") == "OK"
    runner.send("EVAL", "while true do end", 0)
    wait_until(lambda: "state=busy" in figure(admin, "shard1"))
    yield
    wait_until(lambda: admin("SCRIPT KILL") == "OK")
    assert isinstance(runner.read(), Error)


@pytest.mark.parametrize("hindrance", [stopped_worker, busy_worker])
def test_the_other_workers_clients_go_on(reused_server, hindrance):
    server = reused_server
    lent, relayed, subscriber = settle(server.wire()), server.wire(2), server.wire(1)
    unsettle(relayed)
    with hindrance(server):
        newcomer = server.client(4, client_name="new")
        assert newcomer.ping()
        for number in range(1, 20):
            assert lent("INCR n") == relayed("INCR n") == newcomer.incr("n") == number
        assert lent("MOVE n 6") == 1
        assert lent("SWAPDB 2 4") == lent("CONFIG SET maxmemory-samples 7") == "OK"
        assert relayed("CONFIG GET maxmemory-samples")[1] == b"7"
        assert newcomer.evalsha(newcomer.script_load("return 5"), 0) == 5
        assert subscriber("SUBSCRIBE news") == [b"subscribe", b"news", 1]
        assert lent("PUBLISH news hello") == 1
        assert subscriber.read() == [b"message", b"news", b"hello"]
        assert "state=busy" in figure(lent, "shard1")
        assert b"name=new" in lent("CLIENT LIST")
        relayed.send("BLPOP q 0")
        lent("RPUSH q job")
        assert lent("MOVE q 2") == 1
        assert relayed.read() == [b"q", b"job"]


def test_work_that_waits_for_a_stopped_worker_holds_up_nobody_else(reused_server):
    server = reused_server
    bystander = settle(server.wire())
    bystander("MSET a 1 b 2")
    waiting = {
        "GET k": (server.wire(1), None),
        "INCR n": (settle(server.wire(1)), 1),
        "MOVE a 1": (server.wire(), 1),
        "COPY b b DB 3": (settle(server.wire()), 1),
    }
    with stopped_worker(server):
        for command, (wire, _) in waiting.items():
            wire.send(command)
        for number in range(1, 300):
            assert bystander("INCR n") == number
        assert server.wire(2)("DBSIZE") == 0
        assert not any(is_answered(wire) for wire, _ in waiting.values())
    for wire, reply in waiting.values():
        assert wire.read() == reply


@pytest.mark.parametrize("command", ["GET k", "BLPOP q 0"])
def test_clients_that_give_up_on_a_stopped_worker_do_not_pile_up(reused_server, command):
    server = reused_server
    admin = server.wire()
    admin("CONFIG SET maxclients 1000")

    def is_turned_away():
        wire = server.wire(1)
        wire.send(command)
        admin("DBSIZE")
        reply = is_answered(wire) and wire.read()
        wire.close()
        return reply

    with stopped_worker(server):
        assert wait_until(is_turned_away).text.startswith("BUSY The worker of this db")
        assert server.wire(2)("DBSIZE") == 0
    wait_until(lambda: figure(admin, "connected_clients") == "3")
    assert server.wire(1)("DBSIZE") == 0


def test_a_flood_for_a_stopped_worker_waits_in_its_clients(reused_server):
    server = reused_server
    flooders = [server.wire(1) for _ in range(40)]
    request = encode("SET", "k", b"v" * 1000)
    with stopped_worker(server):
        peak = Peak(server)
        for wire in flooders:
            wire.socket.setblocking(False)
            with contextlib.suppress(BlockingIOError):
                for _ in range(20):
                    wire.socket.sendall(request * 1000)
        bystander = server.wire()
        for number in range(1, 300):
            assert bystander("INCR n") == number
        assert peak.growth() < 30 * MB
        for wire in flooders:
            wire.close()
    assert server.wire(1)("STRLEN k") == 1000

"""Relay and lending, which no client may notice."""

import random
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.listening import figure, proxy_pid, resp3, settle, wait_for_close, worker_pid
from support.processes import wait_until
from support.resp import encode
from support.usage import stopped

BIG = bytes(range(256)) * 4096


@pytest.fixture
def server(any_reused_server):
    return any_reused_server


def wander(rng, count):
    """Commands with their replies, in runs of any length on one db."""
    values = {}
    script = []
    while len(script) < count:
        db = rng.randrange(4)
        script.append((("SELECT", db), "OK"))
        for _ in range(rng.choice([0, 1, 1, 2, 5, 60])):
            value = rng.randbytes(rng.choices([3, 5000, 20_000, 300_000], [100, 4, 2, 0.5])[0])
            kind = rng.choices(range(8), [8, 8, 2, 1, 1, 1, 1, 0.5])[0]
            if kind == 0:
                script.append((("SET", "k", value, "GET"), values.get(db)))
                values[db] = value
            elif kind == 1:
                script.append((("GET", "k"), values.get(db)))
            elif kind == 2:
                script.append((("ECHO", value), value))
            elif kind == 3:
                script.append((("CONFIG", "GET", "databases"), [b"databases", b"16"]))
            elif kind == 4:
                script += [(("RPUSH", "q", value), 1), (("BLPOP", "q", 0), [b"q", value])]
            elif kind == 5:
                script.append((("BLPOP", "q", 0.001), None))
            elif kind == 6:
                other = rng.randrange(4)
                steps = [("SELECT", other), ("GET", "k"), ("SELECT", db)]
                script += [(("MULTI",), "OK"), *((step, "QUEUED") for step in steps)]
                script.append((("EXEC",), ["OK", values.get(other), "OK"]))
            else:
                script += [(("RESET",), "RESET"), (("SELECT", db), "OK")]
    return script


def blocked_clients(wire):
    return int(figure(wire, "blocked_clients"))


@pytest.mark.parametrize("piece", [7, 3000, 1 << 30], ids="pieces-of-{}".format)
def test_a_pipeline_split_anywhere_is_answered_in_order(server, piece):
    rng = random.Random(piece)
    script = wander(rng, 150 if piece < 100 else 3000)
    data = b"".join(encode(*words) for words, _ in script)
    wire = server.wire()
    at = 0
    while at < len(data):
        size = rng.randint(1, piece) if at < 20_000 or piece > 100 else 5000
        wire.socket.sendall(data[at : at + size])
        at += size
    for number, (words, reply) in enumerate(script):
        assert wire.read() == reply, (number, words[0])


def test_effects_keep_their_order_across_workers(server):
    rounds = 600
    writer = server.wire()
    first, second = server.wire(1), server.wire(2)
    writer.socket.sendall(b"SELECT 1\r\nINCR n\r\nSELECT 2\r\nINCR n\r\n" * rounds)
    later = 0
    while later < rounds:
        later = int(second("GET n") or 0)
        earlier = int(first("GET n") or 0)
        assert later <= earlier <= int(second("GET n") or 0) + 1


def test_hopping_clients_lose_no_command(server):
    def hop(seed):
        rng = random.Random(seed)
        wire = server.wire()
        for _ in range(30):
            wire("SELECT", rng.randrange(3))
            for _ in range(rng.choice([1, 1, 15])):
                assert wire("INCR total") > 0
                counts[seed] += 1

    counts = [0] * 4
    with ThreadPoolExecutor() as pool:
        list(pool.map(hop, range(4)))
    assert sum(int(server.wire(db)("GET total")) for db in range(3)) == sum(counts)


def test_a_new_client_is_lent_at_its_first_command_for_a_db(server):
    proxy, wire = proxy_pid(server.wire()), server.wire(1)
    assert wire("INCR n") == 1
    with stopped(proxy):
        assert wire("INCR n") == 2


def test_the_proxy_forgets_lent_clients_that_close_while_it_is_stopped(server):
    admin, wires = server.wire(), [server.wire(1) for _ in range(40)]
    for wire in wires:
        wire("DBSIZE")
    before = int(figure(admin, "connected_clients"))
    with stopped(proxy_pid(admin)):
        for wire in wires:
            assert wire("QUIT") == "OK"
            wait_for_close(wire)
    wait_until(lambda: int(figure(admin, "connected_clients")) <= before - len(wires))


@pytest.mark.parametrize("pinned", [False, True])
def test_large_requests_and_replies(server, pinned):
    wire = resp3(server)
    if pinned:
        wire("SUBSCRIBE unused")
    for db in range(3):
        wire("SELECT", db)
        assert wire("SET", "big", BIG * (db + 1)) == "OK"
        assert wire("RPUSH", "long", *range(20_000)) == 20_000
    for db in range(3):
        wire.socket.sendall(encode("SELECT", db) + b"GET big\r\nLLEN long\r\n")
    for db in range(3):
        assert [wire.read() for _ in range(3)] == ["OK", BIG * (db + 1), 20_000]


def test_a_transaction_and_its_watch_survive_being_lent(server):
    wire = server.wire(1)
    wire("WATCH k")
    wire("SELECT 2")
    wire("MULTI")
    wire("SET small 1")
    assert wire("SET", "big", BIG) == "QUEUED"
    assert wire("EXEC") == ["OK", "OK"]
    wire("WATCH small")
    wire("SELECT 1")
    settle(wire)
    server.wire(2)("DEL small")
    wire("MULTI")
    wire("SET k 1")
    assert wire("EXEC") is None


def test_unread_replies_travel_with_the_socket(server):
    wire = settle(server.wire())
    wire("SET", "big", BIG)
    wire.socket.sendall(b"GET big\r\n" * 20 + b"SELECT 1\r\nBLPOP q 0\r\nSELECT 2\r\nINCR n\r\n")
    other = server.wire(1)
    wait_until(lambda: blocked_clients(other) == 1)
    other("RPUSH q job")
    assert [wire.read() for _ in range(24)] == [*[BIG] * 20, "OK", [b"q", b"job"], "OK", 1]


def test_waiters_are_served_oldest_first_from_wherever_they_came(server):
    admin = server.wire(1)
    waiters = [server.wire(), settle(server.wire()), settle(server.wire(1)), resp3(server)]
    waiters[3]("CLIENT TRACKING on")
    for count, waiter in enumerate(waiters, 1):
        waiter.socket.sendall(b"SELECT 1\r\nEXISTS x\r\nBLPOP q 0\r\nSELECT 0\r\n")
        wait_until(lambda count=count: blocked_clients(admin) == count)
    assert admin("RPUSH q 0 1 2 3") == 4
    for number, waiter in enumerate(waiters):
        assert [waiter.read() for _ in range(4)] == ["OK", 0, [b"q", b"%d" % number], "OK"]


@pytest.mark.parametrize(
    "commands",
    [
        ["RPUSH q job", "MOVE q 1"],
        ["RPUSH q job", "COPY q q DB 1"],
        ["RPUSH q job", "SWAPDB 0 1"],
        ["MULTI", "SELECT 1", "RPUSH q job", "EXEC"],
    ],
    ids=lambda commands: commands[-1].split()[0],
)
def test_work_from_another_db_wakes_a_waiter(server, commands):
    waiter, wire = server.wire(1), server.wire()
    waiter.send("BLPOP q 0")
    wait_until(lambda: blocked_clients(wire) == 1)
    for command in commands:
        wire(command)
    assert waiter.read() == [b"q", b"job"]
    assert waiter("EXISTS q") == 0


@pytest.mark.parametrize("before", [b"", b"SUBSCRIBE unused\r\n"], ids=["lent", "relayed"])
@pytest.mark.parametrize("after", [b"", b"PING\r\n" * 200_000], ids=["quiet", "talking"])
def test_a_waiter_that_leaves_takes_nothing(server, before, after):
    waiter, wire = resp3(server, 1), server.wire(1)
    waiter.socket.sendall(before + b"BLPOP q 0\r\n" + after)
    wait_until(lambda: blocked_clients(wire) == 1)
    waiter.close()
    wait_until(lambda: blocked_clients(wire) == 0)
    wire("RPUSH q job")
    assert wire("LLEN q") == 1


@pytest.mark.parametrize("before", [b"", b"SUBSCRIBE unused\r\n"], ids=["lent", "relayed"])
def test_nothing_runs_after_a_wait_that_its_client_has_given_up(make_server, before):
    server = make_server().start()
    admin, waiter = server.wire(), resp3(server, 1)
    with stopped(worker_pid(admin, 1)):
        waiter.socket.sendall(before + b"BLPOP q 0\r\nSET after 1\r\n")
        waiter.socket.shutdown(socket.SHUT_WR)
        admin("PING"), admin("PING")  # By now the proxy has passed the requests on.
    assert b"+OK" not in waiter.stream.read()
    assert server.wire(1)("EXISTS after") == 0


def test_a_waiter_that_left_before_its_worker_saw_it_takes_nothing(server):
    admin, waiter, pusher = server.wire(), server.wire(), server.wire()
    with stopped(worker_pid(admin, 0)):
        waiter.send("BLPOP q 0")
        wait_until(lambda: b"cmd=blpop" in admin("CLIENT LIST"))
        waiter.close()
        pusher.send("RPUSH q job")
        wait_until(lambda: b"cmd=rpush" in admin("CLIENT LIST"))
    assert pusher.read() == 1
    assert pusher("LLEN q") == 1

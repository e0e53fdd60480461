"""Clients that send nonsense, too much, too slowly, or never read."""

import contextlib
import random
import resource
import select
import socket

import pytest

from support.disks import shard_info
from support.listening import figure, settle, unsettle, wait_for_close, worker_pid
from support.processes import HOST, wait_until
from support.resp import Error, encode
from support.usage import MB, Peak, cpu_seconds, descriptors, stopped

VALUE = b"v" * MB
everywhere = pytest.mark.parametrize("prepare", [unsettle, settle], ids=["relayed", "lent"])


@pytest.fixture
def server(reused_server):
    yield reused_server
    assert reused_server.wire(1)("PING") == "PONG"


def send_until_closed(wire, data):
    with contextlib.suppress(ConnectionError):
        wire.socket.sendall(data)


def row_of(admin, client_id):
    fields = admin("CLIENT", "LIST", "ID", client_id).decode().split()
    return dict(field.split("=") for field in fields)


@everywhere
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"*x\r\n", "invalid multibulk length"),
        (b"*3000000000\r\n", "invalid multibulk length"),
        (b"*1\r\n+PING\r\n", "expected '$', got '+'"),
        (b"*1\r\n$-5\r\n", "invalid bulk length"),
        (b"*2\r\n$3\r\nGET\r\n$536870913\r\n", "invalid bulk length"),
        (b'GET "open\r\n', "unbalanced quotes in request"),
        (b"*" + b"1" * 70_000, "too big mbulk count string"),
        (b"*1\r\n$" + b"1" * 70_000, "too big bulk count string"),
        (b"GET " + b"k" * 70_000, "too big inline request"),
        (b"\0" * 70_000, "too big inline request"),
    ],
    ids=lambda value: value[:12] if isinstance(value, bytes) else "",
)
def test_malformed_input_ends_the_connection_after_earlier_replies(server, prepare, data, cause):
    wire = prepare(server.wire(1))
    send_until_closed(wire, b"INCR n\r\nINCR n\r\n" + data)
    assert [wire.read() for _ in range(3)] == [1, 2, Error(f"ERR Protocol error: {cause}")]
    wait_for_close(wire)


def test_a_header_allocates_nothing(server):
    peak = Peak(server)
    for header in [b"*2000000000\r\n", b"*2\r\n$3\r\nGET\r\n$500000000\r\n"] * 10:
        wire = settle(server.wire())
        wire.socket.sendall(b"PING\r\n" + header)
        assert wire.read() == "PONG"
    assert peak.growth() < 10 * MB


@everywhere
def test_proto_max_bulk_len_applies_at_once(server, prepare):
    wire = prepare(server.wire(1))
    server.wire()("CONFIG SET proto-max-bulk-len 1mb")
    assert wire("SET", "k", VALUE) == "OK"
    send_until_closed(wire, encode("SET", "k", VALUE + b"!"))
    assert wire.read() == Error("ERR Protocol error: invalid bulk length")


def test_limits_are_tighter_before_auth(server):
    admin = server.wire()
    admin("CONFIG SET requirepass sesame")
    for data, what in [(b"*11\r\n", "multibulk"), (b"*1\r\n$16385\r\n", "bulk")]:
        wire = server.wire()
        wire.socket.sendall(data)
        assert wire.read() == Error(f"ERR Protocol error: unauthenticated {what} length")
    peak = Peak(server)
    deaf = server.wire()
    with pytest.raises(ConnectionError):
        for _ in range(100):
            deaf.socket.sendall((b"x" * 100 + b"\r\n") * 10_000)
    assert peak.growth() < 20 * MB
    admin("CONFIG", "SET", "requirepass", "")


@pytest.mark.parametrize(
    "hop", [b"", b"SELECT 1\r\nDBSIZE\r\nSELECT 0\r\n"], ids=["still", "hopping"]
)
def test_a_client_that_never_reads_costs_little_more_than_its_input(make_server, hop):
    server = make_server("--client-query-buffer-limit", "80mb").start()
    deaf, bystander = settle(server.wire()), server.wire()
    deaf("SET", "big", VALUE)
    peak = Peak(server)
    with pytest.raises(ConnectionError):
        for _ in range(400):
            deaf.socket.sendall((b"GET big\r\n" * 60 + hop) * 1000)
    assert bystander("STRLEN big") == MB
    # Its input, and after a hop the 60 replies before it, in the worker and then in the proxy.
    assert peak.growth() < (80 + (2 * 60 if hop else 0) + 30) * MB
    deaf.close()
    wait_until(lambda: figure(bystander, "connected_clients") == "1")


def test_a_pipeline_sent_before_any_read_does_not_deadlock(server):
    wire = server.wire(1)
    wire("SET", "big", VALUE)
    wire.socket.sendall(b"GET big\r\n" * 90 + encode("SET", "k", b"v" * 40_000) * 1000)
    assert all(wire.read() == VALUE for _ in range(90))
    assert [wire.read() for _ in range(1000)] == ["OK"] * 1000


def test_unread_replies_do_not_hold_up_a_huge_request(server):
    wire = settle(server.wire())
    wire("SET", "big", VALUE)
    wire.socket.sendall(b"GET big\r\n" * 20 + encode("EXISTS", VALUE * 80))
    assert [wire.read() for _ in range(21)] == [*[VALUE] * 20, 0]


@everywhere
def test_the_hard_output_limit(server, prepare):
    admin, wire = server.wire(), prepare(server.wire())
    admin("SET", "big", VALUE)
    admin("CONFIG", "SET", "client-output-buffer-limit", "normal 500kb 0 0")
    assert len(wire("GETRANGE big 0 99999")) == 100_000
    wire.send("GET big")
    assert wire.stream.read() == b""
    assert figure(admin, "client_output_buffer_limit_disconnections") == "1"


def test_the_soft_output_limit(server):
    admin, wire = server.wire(), server.wire()
    admin("SET", "big", VALUE)
    admin("CONFIG", "SET", "client-output-buffer-limit", "normal 0 1mb 1")
    client_id = wire("CLIENT ID")
    wire.socket.sendall(b"GET big\r\n" * 30)
    wait_until(lambda: int(row_of(admin, client_id)["omem"]) > MB)
    wait_until(lambda: not row_of(admin, client_id))
    assert figure(admin, "client_output_buffer_limit_disconnections") == "1"


@everywhere
@pytest.mark.parametrize(
    "data",
    [
        encode("SET", "k", VALUE * 2),
        b"*1000000\r\n" + b"$1\r\nx\r\n" * 400_000,
        b"MULTI\r\n" + encode("SET", "k", b"v" * 10_000) * 300,
        b"BLPOP q 0\r\n" + b"PING\r\n" * 400_000,
    ],
    ids=["value", "words", "transaction", "while-blocked"],
)
def test_the_query_buffer_limit(server, prepare, data):
    admin, wire = server.wire(), prepare(server.wire(1))
    admin("CONFIG SET client-query-buffer-limit 1mb")
    send_until_closed(wire, data)
    wait_for_close(wire)
    assert figure(admin, "client_query_buffer_limit_disconnections") == "1"


def test_a_long_pipeline_is_not_taken_for_a_large_request(server):
    server.wire()("CONFIG SET client-query-buffer-limit 1mb")
    wire = server.wire()
    wire.socket.sendall(
        b"".join(encode("SELECT", n % 2) + encode("SET", "k", b"v" * 5000) for n in range(2000))
    )
    assert [wire.read() for _ in range(4000)] == ["OK"] * 4000


def test_timeout_closes_only_the_idle(server):
    admin, uploader, waiter, subscriber = (server.wire() for _ in range(4))
    subscriber("SUBSCRIBE news")
    waiter.send("BLPOP q 0")
    uploader.socket.sendall(b"*2\r\n$4\r\nECHO\r\n$100000\r\n")
    idlers = [server.wire(), settle(server.wire(1))]
    admin("CONFIG SET timeout 1")
    sent = 0

    def idlers_are_gone():
        nonlocal sent
        sent += uploader.socket.send(b"x")
        return figure(admin, "connected_clients") == "4"

    wait_until(idlers_are_gone)
    uploader.socket.sendall(b"x" * (100_000 - sent) + b"\r\n")
    assert uploader.read() == b"x" * 100_000
    assert [idler.stream.read() for idler in idlers] == [b"", b""]
    assert admin("PUBLISH news hello") == admin("RPUSH q job") == 1
    assert waiter.read() == [b"q", b"job"]
    assert row_of(admin, waiter("CLIENT ID"))["idle"] == "0"


def test_tcp_keepalive(server):
    def seconds_to_probe():
        wire = server.wire()
        ends = f"0100007F:{server.port:04X} 0100007F:{wire.socket.getsockname()[1]:04X}"
        with open("/proc/net/tcp") as table:
            (row,) = [line.split() for line in table if ends in line]
        timer, hundredths = row[5].split(":")
        return round(int(hundredths, 16) / 100, -2) if timer == "02" else None

    assert seconds_to_probe() == 300
    server.wire()("CONFIG SET tcp-keepalive 1000")
    assert seconds_to_probe() == 1000
    server.wire()("CONFIG SET tcp-keepalive 0")
    assert seconds_to_probe() is None


def test_maxclients_counts_the_whole_server(server):
    admin, *others = (settle(server.wire(db)) for db in (0, 0, 1, 1))
    wait_until(lambda: figure(admin, "connected_clients") == "4")
    admin("CONFIG SET maxclients 4")
    assert server.wire().stream.read() == b"-ERR max number of clients reached\r\n"
    assert figure(admin, "rejected_connections") == "1"
    others.pop().close()
    wait_until(lambda: figure(admin, "connected_clients") == "3")
    assert server.wire()("PING") == "PONG"
    admin("CONFIG SET maxclients 100")


@everywhere
def test_a_half_closed_client_gets_all_its_replies(server, prepare):
    wire = prepare(server.wire())
    server.wire()("SET", "big", VALUE)
    round_trip = b"GET big\r\nSELECT 1\r\nINCR n\r\nMOVE none 0\r\nCONFIG GET hz\r\nSELECT 0\r\n"
    wire.socket.sendall(round_trip * 30 + b"GET unfinish")
    wire.socket.shutdown(socket.SHUT_WR)
    for number in range(1, 31):
        assert [wire.read() for _ in range(6)] == [VALUE, "OK", number, 0, [b"hz", b"10"], "OK"]
    assert wire.stream.read() == b""


@everywhere
def test_requests_run_even_if_their_client_does_not_wait(server, prepare):
    wire, admin = prepare(server.wire()), server.wire()
    wire.socket.sendall(b"INCR n\r\nSELECT 1\r\nINCR n\r\nSELECT 0\r\n" * 50)
    wire.close()
    wait_until(lambda: figure(admin, "connected_clients") == "1")
    assert [server.wire(db)("GET n") for db in (0, 1)] == [b"50", b"50"]


def test_a_reset_connection_that_must_wait_costs_no_cpu(server):
    admin, wire = server.wire(), server.wire()
    with stopped(worker_pid(admin, 1)):
        wire.socket.sendall(b"SELECT 1\r\nGET k\r\n")
        select.select([wire.socket], [], [])
        wire.close()  # with a reply unread, which resets it
        assert_idle(server)


def assert_idle(server):
    before = cpu_seconds(server)
    assert server.wire()("BLPOP nothing 1") is None
    assert cpu_seconds(server) - before < 0.15


@everywhere
def test_one_byte_at_a_time(server, prepare):
    wire, bystander = prepare(server.wire()), server.wire()
    data = encode("SELECT", 1) + encode("SET", "k", b"a\r\nb") + b"GET k\r\n" + encode("SELECT", 0)
    for byte in data:
        wire.socket.sendall(bytes([byte]))
        assert bystander("DBSIZE") == 0  # so the byte has been read
    assert [wire.read() for _ in range(4)] == ["OK", "OK", b"a\r\nb", "OK"]


def test_a_large_value_takes_under_seven_times_its_size(make_server):
    server = make_server().start()
    value = VALUE * 40
    peak = Peak(server)
    assert server.wire(1)("SET", "k", value) == "OK"
    assert server.wire(1)("GET k") == value
    assert peak.growth() < 7 * len(value)


def test_short_connections_leak_no_descriptor(server):
    endings = [
        b"",
        b"PING\r\n",
        b"GET k\r\nQUIT\r\n",
        b"*2\r\n$3\r\nGE",
        b"*bad\r\n",
        b"BLPOP q 0\r\n",
        b"SELECT 1\r\nWATCH k\r\nBLPOP q 0.001\r\nSELECT 0\r\nWAIT 1 0\r\n",
        b"SUBSCRIBE news\r\n",
        b"MOVE k 1\r\nTIME\r\nCONFIG GET hz\r\n",
    ]
    admin = server.wire()
    wait_until(lambda: figure(admin, "connected_clients") == "1")
    before = descriptors(server)
    for _ in range(150):
        for ending in endings:
            with socket.create_connection((HOST, server.port)) as connection:
                connection.sendall(ending)
        assert server.client().ping()
    wait_until(lambda: figure(admin, "connected_clients") == "1")
    wait_until(lambda: descriptors(server) <= before)
    assert figure(admin, "blocked_clients") == figure(admin, "watching_clients") == "0"


@pytest.mark.parametrize("command", ["LPOP q", "BLPOP q 0"])
def test_a_pipeline_that_switches_db_on_every_command_takes_linear_time(server, command):
    def cost(padding):
        for db in (0, 1):
            server.wire(db)("RPUSH", "q", *range(300))
        hops = f"SELECT 0\r\n{command}\r\nSELECT 1\r\n{command}\r\n".encode() * 300
        wire, admin = server.wire(), server.wire()
        wire.socket.sendall(b"BLPOP gate 0\r\n" + hops + encode("EXISTS", padding))
        wait_until(lambda: figure(admin, "blocked_clients") == "1")
        before = cpu_seconds(server)
        admin("RPUSH gate open")
        replies = [wire.read() for _ in range(1202)]
        assert replies[-1] == 0 and replies[1:-1:2] == ["OK"] * 600
        return cpu_seconds(server) - before

    assert cost(VALUE * 30) < 3 * cost(b"") + 1


def test_idle_connections_cost_next_to_no_cpu(make_server):
    count = 2000
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    if most < 2 * count:
        pytest.skip("the open-file limit is too low")
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    server = make_server().start(
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (256, most))
    )
    for number in range(count):
        wire = server.wire(1 + number % 2)
        if number % 4 == 0:
            wire.send("BLPOP nothing 0")
    admin = server.wire()
    assert figure(admin, "connected_clients") == str(count + 1)
    assert_idle(server)


def test_patterns_and_nested_replies_are_bounded(server):
    wire = server.wire()
    wire("SET", "a" * 2000, 1)
    assert wire("KEYS", "a*" * 100 + "b") == []
    wire.send("EVAL", "local t = {} t[1] = t return t", 0)
    while (line := wire.stream.readline()) == b"*1\r\n":
        pass
    assert line.startswith(b"-ERR")
    assert wire("PING") == "PONG"


def test_garbled_requests_never_break_the_server(server):
    rng = random.Random(1)
    requests = [
        *(encode(*line.split()) for line in ["SET k v", "SELECT 1", "MULTI", "EXEC", "MOVE k 2"]),
        b"RPUSH \"l\\x00\" 'a b'\r\n",
        b"HELLO 3\r\n",
    ]
    scraps = [b"*", b"$", b"\r", b"\n", b"-1", b"0", b"9" * 19, b'"', b"\0", b"\xff", b""]
    for _ in range(300):
        data = bytearray(b"".join(rng.choices(requests, k=12)))
        for _ in range(rng.randint(1, 3)):
            at = rng.randrange(len(data))
            data[at : at + rng.randrange(3)] = rng.choice(scraps)
        wire = server.wire()
        wire.socket.sendall(data)
        wire.socket.shutdown(socket.SHUT_WR)
        wait_for_close(wire)
        wire.close()
    admin = server.wire()
    assert [shard_info(admin, number)["restarts"] for number in (0, 1)] == ["0", "0"]

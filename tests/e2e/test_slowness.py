import pytest

from support.resp import Error


@pytest.fixture
def wire(shared_server):
    wire = shared_server.wire()
    wire("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 128 latency-monitor-threshold 0")
    wire("CONFIG RESETSTAT"), wire("LATENCY RESET"), wire("SLOWLOG RESET")
    return wire


def logged(wire, name):
    """Oldest first."""
    return [entry for entry in reversed(wire("SLOWLOG GET -1")) if entry[3][0] == name]


def test_one_list_holds_every_workers_commands_in_order(shared_server, wire):
    wires = [shared_server.wire(db) for db in (0, 1)]
    for number in range(10):
        wires[number % 2]("SET", "k", number)
        if number == 4:
            wire("SLOWLOG LEN")
    entries = logged(wire, b"SET")
    assert [int(entry[3][2]) for entry in entries] == list(range(10))
    ids = [entry[0] for entry in entries]
    assert ids == sorted(set(ids))


def test_ids_count_the_entries_that_did_not_fit(wire):
    wire("CONFIG SET slowlog-max-len 2")
    first = wire("SLOWLOG GET 1")[0][0]
    for _ in range(20):
        wire("GET k")
    assert [entry[0] - first for entry in wire("SLOWLOG GET")] == [21, 20]


def test_long_commands_are_trimmed_and_secrets_hidden(wire):
    wire("RPUSH", "list", "x" * 130, *range(40))
    wire("AUTH someone secret")
    words = logged(wire, b"RPUSH")[0][3]
    assert (len(words), words[-1]) == (32, b"... (12 more arguments)")
    assert words[2] == b"x" * 128 + b"... (2 more bytes)"
    assert logged(wire, b"AUTH")[0][3] == [b"AUTH", b"(redacted)", b"(redacted)"]


def test_a_scripts_command_is_put_down_to_its_caller(wire):
    wire("CLIENT SETNAME caller")
    wire("EVAL", "return redis.call('strlen', 'k')", 0)
    address, name = logged(wire, b"strlen")[0][4:]
    assert (address, name) == (b"127.0.0.1:%d" % wire.socket.getsockname()[1], b"caller")


def test_a_confined_user_sees_only_its_own_dbs(shared_server, wire):
    wire("ACL SETUSER tenant on nopass +@all ~* db=1")
    wire("SET theirs secret")
    tenant = shared_server.wire(1)
    tenant("AUTH tenant x"), tenant("SET own value")
    assert [entry[3][1] for entry in logged(tenant, b"SET")] == [b"own"]
    assert len(logged(wire, b"SET")) == 2
    visitor = shared_server.wire(1)
    visitor("COPY own secret DB 0")
    visitor("EVAL", "redis.call('select', 0) redis.call('get', KEYS[1])", 1, "secret")
    assert "secret" not in repr(tenant("SLOWLOG GET -1"))
    assert len(logged(wire, b"COPY") + logged(wire, b"EVAL")) == 2


def test_the_threshold_decides(wire):
    wire("CONFIG SET slowlog-log-slower-than 200000"), wire("SLOWLOG RESET")
    wire("DEBUG SLEEP 0"), wire("DEBUG SLEEP 0.21")
    (entry,) = logged(wire, b"DEBUG")
    assert entry[2] >= 210_000
    wire("CONFIG SET slowlog-log-slower-than -1"), wire("SLOWLOG RESET")
    wire("DEBUG SLEEP 0.21")
    assert wire("SLOWLOG LEN") == 0


def test_spikes_are_gathered_from_any_worker_and_forgotten_everywhere(shared_server, wire):
    wire("CONFIG SET latency-monitor-threshold 250")
    shared_server.wire(1)("DEBUG SLEEP 0.26")
    _, second, last, worst = next(e for e in wire("LATENCY LATEST") if e[0] == b"command")
    assert worst >= 260
    assert [second, last] in wire("LATENCY HISTORY command")
    assert wire("LATENCY GRAPH command").startswith(b"command - high ")
    assert b"SLOWLOG GET" in wire("LATENCY DOCTOR")
    assert wire("LATENCY RESET command nonesuch") == 1
    assert wire("LATENCY GRAPH command") == Error("ERR No samples available for event 'command'")


def test_histograms_are_cumulative(shared_server, wire):
    wire("DEBUG SLEEP 0"), shared_server.wire(1)("DEBUG SLEEP 0.04")
    name, (_, calls, _, steps) = wire("LATENCY HISTOGRAM Debug nonesuch")
    assert (name, calls, steps[-1]) == (b"debug", 2, 2)
    assert steps[-2] >= 65536

import os
import signal

import pytest

from support.processes import wait_until
from support.resp import Error, encode


@pytest.fixture
def fresh(shared_server):
    wire = shared_server.wire()
    assert [wire("FLUSHALL"), wire("CONFIG RESETSTAT")] == ["OK", "OK"]
    return shared_server


def titles(wire, *sections):
    text = wire("INFO", *sections).decode()
    return [line[2:] for line in text.split("\r\n") if line.startswith("# ")]


def test_sections_are_chosen_by_name_or_group(fresh):
    wire = fresh.wire()
    assert titles(wire, "KEYSPACE", "cpu", "cpu", "nonesuch") == ["CPU", "Keyspace"]
    default = set(titles(wire))
    assert {"Server", "Shards", "Keyspace"} < default
    assert set(titles(wire, "all")) - default == {"Commandstats", "Latencystats"}
    assert set(titles(wire, "everything")) - set(titles(wire, "all")) == {"Databases"}


def test_figures_are_summed_over_the_workers(fresh):
    for db in (0, 1):
        wire = fresh.wire(db)
        wire("SET k v EX 100"), wire("GET k"), wire("GET missing"), wire("LPOP k")
    info = fresh.client().info("all")
    assert (info["keyspace_hits"], info["keyspace_misses"]) == (2, 2)
    assert (info["cmdstat_get"]["calls"], info["cmdstat_lpop"]["failed_calls"]) == (4, 2)
    assert info["errorstat_WRONGTYPE"] == {"count": 2}
    assert list(info["db1"]) == ["keys", "expires", "avg_ttl", "subexpiry"]
    assert 50_000 < info["db1"]["avg_ttl"] <= 100_000
    assert (info["shard1"]["keys"], info["shard1"]["state"]) == (1, "ready")
    assert info["latency_percentiles_usec_get"]["p50"] > 0


def test_subexpiry_counts_hashes_with_field_deadlines(fresh):
    wire, client = fresh.wire(), fresh.client()
    for key in "abc":
        wire("HSET", key, "f", 1, "g", 2), wire("HEXPIRE", key, 100, "FIELDS", 1, "f")
    wire("HSET a h 3"), wire("RENAME b d")
    assert client.info()["db0"]["subexpiry"] == 3
    wire("HPERSIST a FIELDS 1 f"), wire("DEL d")
    assert client.info()["db0"]["subexpiry"] == 1


def test_each_client_counts_once_wherever_its_socket_is(server):
    lent, waiting, idle = server.wire(1), server.wire(2), server.wire(3)
    for _ in range(10):
        lent("GET k")
    lent("SELECT 5")
    waiting.send("BLPOP list 100")
    idle("PING")
    client = server.client()
    wait_until(lambda: client.info()["blocked_clients"] == 1)
    wait_until(lambda: client.info()["connected_clients"] == 4)
    clients = {name: row["clients"] for name, row in client.info("databases").items()}
    assert clients == {"db0": 1, "db1": 0, "db2": 1, "db3": 1, "db5": 1}


def test_databases_lists_those_in_use_or_configured(make_server):
    server = make_server("--db-name", 7, "the cache", "--db-maxmemory", 7, "1mb").start()
    server.wire(1)("GET k")
    lines = server.wire(1)("INFO databases").decode().split("\r\n")
    assert lines[-2] == (
        "db7:name=the cache,shard=1,keys=0,expires=0,used_memory=0,saved_memory=0,"
        "maxmemory=1048576,commands=0,usec=0,hits=0,misses=0,expired=0,evicted=0,clients=0"
    )
    assert ",commands=3," in lines[-3]  # Each SELECT counts too.


def test_used_memory_is_what_maxmemory_limits(server):
    client, wire = server.client(), server.wire(1)
    wire("SET", "k", "x" * 100_000)
    used = client.info()["used_memory"]
    client.config_set("maxmemory", used - 1)
    assert wire("SET a b").text.startswith("OOM")
    client.config_set("maxmemory", used)
    assert wire("SET a b") == "OK"


def test_a_stalled_worker_shows_as_busy_with_its_last_figures(fresh):
    client, sleeper = fresh.client(), fresh.wire(1)
    sleeper("SET k v")
    wait_until(lambda: client.info()["shard1"]["keys"] == 1)
    sleeper.send("DEBUG SLEEP 2")
    info = wait_until(lambda: (i := client.info())["shard1"]["state"] == "busy" and i)
    assert info["db1"]["keys"] == 1
    assert sleeper.read() == "OK"
    wait_until(lambda: client.info()["shard1"]["state"] == "ready")


def test_counters_outlive_a_worker_until_they_are_reset(server):
    client = server.client()
    server.wire(1)("GET missing")
    os.kill(client.info()["shard1"]["pid"], signal.SIGKILL)
    wait_until(lambda: (s := client.info()["shard1"])["restarts"] and s["state"] == "ready")
    server.wire(1)("GET missing")
    assert client.info()["keyspace_misses"] == 2
    client.config_resetstat()
    assert client.info()["keyspace_misses"] == 0


def test_info_inside_a_transaction_sees_its_writes(fresh):
    wire = fresh.wire(1)
    wire("MULTI"), wire("SET k v"), wire("INFO keyspace")
    assert b"db1:keys=1," in wire("EXEC")[1]


def test_an_error_code_cannot_forge_a_field(fresh):
    wire = fresh.wire()
    wire("EVAL", "return redis.error_reply('a:b#c d')", 0)
    assert b"errorstat_a_b_c:count=1\r\n" in wire("INFO errorstats")


def test_the_expiry_cycle_can_be_stopped_on_every_worker(fresh):
    wire = fresh.wire(1)
    assert fresh.wire(0)("DEBUG SET-ACTIVE-EXPIRE 0") == "OK"
    wire("SET k v PX 1")
    assert wire("BLPOP nothing 0.3") is None
    assert wire("DBSIZE") == 1
    wire("DEBUG SET-ACTIVE-EXPIRE 1")
    wait_until(lambda: wire("DBSIZE") == 0)


def test_debug_is_off_by_default(server):
    assert server.wire()("DEBUG SLEEP 0").text.startswith("ERR DEBUG command not allowed")


@pytest.mark.parametrize("words", ["RELOAD", "SLEEP", "SLEEP -1", "SLEEP inf", "SLEEP soon"])
def test_debug_refuses_what_it_cannot_do(fresh, words):
    assert isinstance(fresh.wire()(f"DEBUG {words}"), Error)


def test_memory_reports(fresh):
    client = fresh.client(3)
    client.set("k", "x" * 100_000)
    stats = client.memory_stats()
    assert stats["total.allocated"] == client.info()["used_memory"]
    assert stats["db.3"]["dataset.bytes"] > 100_000
    wire = fresh.wire()
    assert wire("MEMORY PURGE") == "OK"
    assert wire("MEMORY DOCTOR") == b"Nothing looks wrong.\n"
    client.config_set("db-maxmemory", "3 100kb")
    assert wire("MEMORY DOCTOR").startswith(b"Db 3 uses ")
    client.config_set("db-maxmemory", "3 0")


def test_wait_finds_no_replicas(fresh):
    wire = fresh.wire()
    assert wire("ROLE") == [b"master", 0, []]
    assert [wire("WAIT 0 0"), wire("WAIT 1 20")] == [0, 0]
    assert wire("WAIT 1 -1") == Error("ERR timeout is negative")


def test_waitaof_counts_the_log_only_when_it_holds_the_writes(server):
    wire = server.wire(1)
    for _ in range(5):
        wire.socket.sendall(encode("INCR", "n") + encode("WAITAOF", 1, 0, 0))
        assert wire.read() > 0
        assert wire.read() == [1, 0]
    wire("MULTI"), wire("SET k v"), wire("WAITAOF 1 0 0")
    assert wire("EXEC") == ["OK", [0, 0]]
    assert wire("WAITAOF 0 1 20")[1] == 0
    wire("CONFIG SET appendonly no")
    assert "appendonly is disabled" in wire("WAITAOF 1 0 0").text
    assert wire("WAITAOF 0 0 0") == [0, 0]


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("CLUSTER SLOTS", "cluster support disabled"),
        ("MODULE LOAD x.so", "Modules are not supported"),
    ],
)
def test_what_is_not_supported_says_so(fresh, words, complaint):
    assert complaint in fresh.wire()(words).text

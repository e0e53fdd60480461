"""INFO, MEMORY, SLOWLOG and LATENCY inside a tenant, and what the host sees of tenants."""

import os
import signal

import pytest

from shardkv_supervisor.tools.activity import parse_info
from support.processes import wait_until
from support.resp import Error

LIBRARY = "#!lua name=lib\nredis.register_function('f', function() return 1 end)"
SPIN = """
local function now() local t = redis.call("time") return t[1] * 1e6 + t[2] end
local began = now()
while now() - began < tonumber(ARGV[1]) do end
"""


def info(wire, *sections):
    """The fields of all sections together."""
    parsed = parse_info(wire("INFO", *(sections or ["all"])).decode())
    return {name: value for fields in parsed.values() for name, value in fields.items()}


def row(line):
    return dict(pair.split("=") for pair in line.split(","))


def slow(wire, name=b"SET"):
    return [entry for entry in reversed(wire("SLOWLOG GET -1")) if entry[3][0] == name]


def test_a_tenant_is_shown_its_own_figures_in_its_own_db_numbers(server, host, shop, blog):
    for other in (host, blog):
        other("SELECT 1"), other("MSET a 1 b 2"), other("GET a"), other("LPOP a")
        other("SCRIPT", "LOAD", "return 1"), other("FUNCTION", "LOAD", LIBRARY)
    server.login("blog")("SUBSCRIBE news")
    shop("SELECT 2"), shop("SET k v EX 100"), shop("GET missing"), shop("INCR k")
    own = info(shop)
    assert [name for name in own if name.startswith("db")] == ["db2"]
    assert own["db2"].startswith("keys=1,expires=1,")
    assert (own["keyspace_hits"], own["keyspace_misses"]) == ("0", "1")
    assert own["connected_clients"] == own["total_connections_received"] == "1"
    assert own["pubsub_channels"] == own["number_of_libraries"] == "0"
    assert own["number_of_cached_scripts"] == "0"
    assert [name for name in own if name.startswith("errorstat_")] == ["errorstat_ERR"]
    assert "cmdstat_set" in own
    assert "cmdstat_mset" not in own
    assert own["run_id"] == info(shop)["run_id"] != info(host)["run_id"]
    assert own["run_id"] != info(blog)["run_id"]


def test_nothing_of_the_host_shows(server, host, shop):
    host("SET k v"), host("SAVE"), host("SET k w")
    text = shop("INFO everything shards tenants").decode()
    assert "shard" not in text.replace("shardkv_", "").replace("pubsubshard", "")
    assert "tenant" not in text
    assert "/" not in text
    own = info(shop)
    assert own["process_id"] != info(host)["process_id"]
    assert own["rdb_saves"] == own["rdb_changes_since_last_save"] == own["aof_current_size"] == "0"


def test_a_tenant_has_every_field_of_redis_that_the_host_has(host, shop):
    of_shardkv = ("shard", "move", "proxy_", "tenant", "python_", "cmdstat_", "latency_")
    missing = info(host).keys() - info(shop).keys()
    assert [name for name in missing if not name.startswith(of_shardkv)] == []


def test_memory_is_the_tenants_own_with_its_code(server, add_tenant, host):
    limits = ("maxmemory=1mb", "maxmemory-policy=allkeys-lru", "maxclients=7", "appendfsync=off")
    shop = add_tenant(server, "shop", *limits)
    host("SET", "large", "x" * 5_000_000)
    empty = info(shop)
    assert (empty["maxmemory"], empty["maxmemory_policy"]) == ("1048576", "allkeys-lru")
    assert (empty["maxclients"], empty["aof_enabled"]) == ("7", "0")
    assert int(empty["used_memory"]) > 0
    shop("SELECT 3"), shop("SET", "k", "x" * 100_000)
    shop("SCRIPT", "LOAD", "--" + "x" * 50_000)
    own = info(shop)
    assert 150_000 < int(own["used_memory"]) < 160_000
    assert own["mem_fragmentation_ratio"] == empty["mem_fragmentation_ratio"] == "1.00"
    stats = server.client(username="shop", password="shop-secret").memory_stats()
    assert [name for name in stats if name.startswith("db.")] == ["db.3"]
    assert (stats["total.allocated"], stats["keys.count"]) == (int(own["used_memory"]), 1)
    assert shop("MEMORY DOCTOR") == b"Nothing looks wrong.\n"
    shop("SET", "more", "x" * 850_000)
    assert b"of its limit of 1.00M" in shop("MEMORY DOCTOR")


def test_a_tenant_with_dbs_on_two_workers_is_added_up(server, add_tenant, host):
    for db in (3, 4):
        server.wire(db)("SET k v")
    legacy = add_tenant(server, "legacy", "dbs=4,3")
    assert list(info(legacy, "keyspace")) == ["db0", "db1"]
    assert row(info(host, "tenants")["tenant_legacy"])["keys"] == "2"
    assert info(host, "keyspace") == {}
    assert list(info(host, "databases")) == ["db0"]


def test_the_hosts_totals_include_tenants_and_its_default_info_names_none(host, shop, blog):
    shop("SET k v"), shop("GET k"), blog("GET k"), host("SET k v")
    default = info(host, "default")
    assert (default["keyspace_hits"], default["keyspace_misses"]) == ("1", "1")
    assert (default["tenants"], default["tenants_keys"]) == ("2", "1")
    assert "shop" not in repr(default)
    line = row(info(host, "tenants")["tenant_shop"])
    assert [line[name] for name in ("shard", "keys", "clients", "hits")] == ["1"] * 4
    assert min(int(line[name]) for name in ("net_input_bytes", "net_output_bytes")) > 0


def test_refusals_are_shown_by_limit(server, add_tenant, host):
    shop = add_tenant(server, "shop", "maxmemory=100kb", "maxclients=1")
    shop("SET", "k", "x" * 200_000)
    assert shop("SET a b").text.startswith("OOM")
    assert isinstance(server.wire()("AUTH shop shop-secret"), Error)
    line = row(info(host, "tenants")["tenant_shop"])
    assert (line["refusals"], line["refused_maxclients"]) == ("2", "1")
    assert info(shop)["refused_maxmemory"] == line["refused_maxmemory"] == "1"


def test_the_host_can_ask_for_a_tenants_view_and_a_neighbour_cannot(host, shop, blog):
    shop("SET k v")
    assert host("INFO tenant=shop keyspace") == shop("INFO tenant=shop keyspace")
    assert "db0" in info(host, "tenant=shop")
    assert blog("INFO tenant=shop") == Error("ERR there is no tenant shop")
    assert host("INFO tenant=none") == Error("ERR there is no tenant none")


def test_a_tenants_counters_outlive_its_worker_until_they_are_reset(host, shop):
    shop("GET missing")
    assert info(shop)["keyspace_misses"] == "1"
    os.kill(int(row(info(host)["shard1"])["pid"]), signal.SIGKILL)
    wait_until(
        lambda: (s := row(info(host)["shard1"]))["restarts"] == "1" and s["state"] == "ready"
    )
    assert info(host, "tenant=shop")["keyspace_misses"] == "1"
    host("CONFIG RESETSTAT")
    assert info(host, "tenant=shop")["keyspace_misses"] == "0"


def test_a_new_tenant_of_the_same_name_starts_afresh(server, add_tenant, host, shop):
    host("CONFIG SET slowlog-log-slower-than 0")
    shop("SET k v")
    run_id = info(shop)["run_id"]
    assert len(slow(shop)) == 1
    host("TENANT DELETE shop FORCE")
    again = add_tenant(server, "shop", "worker=1")
    assert info(again)["run_id"] != run_id
    assert "cmdstat_set" not in info(again)
    assert slow(again) == []
    assert slow(host)[0][5].startswith(b"tenant=(deleted) ")


class TestSlowLog:
    @pytest.fixture(autouse=True)
    def log_everything(self, host):
        host("CONFIG SET slowlog-log-slower-than 0 slowlog-max-len 20")

    def test_nobody_else_can_empty_a_tenants(self, host, shop, blog):
        shop("SET own v")
        for _ in range(30):
            blog("SET theirs v")
        blog("SLOWLOG RESET"), host("SLOWLOG RESET")
        assert [(entry[0], entry[3][1]) for entry in slow(shop)] == [(1, b"own")]

    def test_a_tenants_reset_empties_only_its_own(self, host, shop, blog):
        shop("SET k v"), blog("SET k v")
        shop("SLOWLOG RESET")
        assert [len(slow(wire)) for wire in (shop, blog, host)] == [0, 1, 2]
        assert shop("SLOWLOG LEN") == 2  # The reset itself, and the reading above.

    def test_the_host_is_told_each_entrys_origin_within_six_fields(self, host, shop):
        shop("CLIENT SETNAME web"), shop("SELECT 2"), shop("SET k v"), host("SET k v")
        assert [entry[5:] for entry in slow(host)] == [
            [b"web tenant=shop db=2 user=shop"],
            [b"db=0 user=default"],
        ]
        assert slow(shop)[0][5:] == [b"web"]

    def test_confined_users_see_only_their_dbs(self, server, add_tenant, host):
        legacy = add_tenant(server, "legacy", "dbs=3,4")
        host("ACL SETUSER inner on >inner-secret +@all ~* tenant=legacy db=1")
        host("ACL SETUSER outer on >outer-secret +@all ~* db=0,3,4")
        legacy("SET first v"), legacy("SELECT 1"), legacy("SET second v")
        assert [entry[3][1] for entry in slow(server.login("inner"))] == [b"second"]
        assert slow(server.login("outer")) == []


def test_histograms_cover_the_tenant_alone(shop, blog):
    blog("SET k v"), shop("GET k")
    assert shop("LATENCY HISTOGRAM get set")[::2] == [b"get"]


def test_spikes_belong_to_the_tenant_whose_command_was_slow(host, shop, blog):
    def has_spike(wire):
        return any(worst >= 300 for *_, worst in wire("LATENCY LATEST"))

    host("CONFIG SET latency-monitor-threshold 300")
    shop("EVAL", SPIN, 0, 310_000)
    assert [has_spike(wire) for wire in (shop, blog, host)] == [True, False, True]
    blog("LATENCY RESET"), host("LATENCY RESET")
    assert [has_spike(wire) for wire in (shop, host)] == [True, False]
    assert shop("LATENCY GRAPH command").startswith(b"command - high ")
    shop("EVAL", SPIN, 0, 310_000)
    assert shop("LATENCY RESET command") == 1
    assert [has_spike(wire) for wire in (shop, host)] == [False, True]

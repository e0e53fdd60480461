"""The shortcuts that make many tenants cheap leave nothing out. tenant_cost.py has the timings."""

from shardkv_supervisor.tools.activity import parse_info
from support.processes import wait_until

GARBAGE = "for n = 1, 20 do string.rep('x', 1000 + n) end"


def figure(wire, section, name):
    return int(parse_info(wire("INFO", section).decode())[section][name])


def test_the_hosts_info_collects_no_tenants_lua_garbage(host, shop):
    shop("EVAL", GARBAGE, 0)
    unswept = figure(host, "memory", "used_memory_lua")
    assert figure(shop, "memory", "used_memory_lua") < unswept


def test_the_hosts_info_counts_what_happens_in_empty_dbs(server, host, shop, blog):
    shop("WATCH k"), blog.send("BLPOP k 0"), server.login("blog")("SUBSCRIBE news")
    wait_until(lambda: figure(host, "clients", "total_blocking_keys") == 1)
    assert figure(host, "clients", "total_watched_keys") == 1
    assert figure(host, "stats", "pubsub_channels") == 1
    assert b" watch=1 " in host("CLIENT LIST")


def test_a_tenant_follows_the_servers_settings(host, shop):
    assert host("CONFIG SET latency-tracking no maxmemory-policy allkeys-lfu") == "OK"
    assert [shop("SET k v"), shop("OBJECT FREQ k")] == ["OK", 5]
    assert host("CONFIG SET latency-tracking yes") == "OK"
    shop("GET k")
    timed = parse_info(shop("INFO latencystats").decode())["latencystats"]
    assert "latency_percentiles_usec_get" in timed
    assert "latency_percentiles_usec_set" not in timed

"""Tenants in `shardkv top` and in the metrics."""

import json

import pytest
from rich.console import Console

from shardkv_supervisor.tools.activity import activity, parse_info
from shardkv_supervisor.tools.top import render
from support.monitoring import scrape, top, value
from support.processes import free_port, wait_until


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def server(make_server, port):
    return make_server("--metrics-port", port).start()


def frame_of(wire, work, *sections):
    """What `top` would show, had the work taken one second."""
    before = parse_info(wire("INFO", "everything", *sections).decode())
    work()
    after = parse_info(wire("INFO", "everything", *sections).decode())
    before["server"]["server_time_usec"], after["server"]["server_time_usec"] = "0", "1000000"
    return activity(before, after)


def text_of(frame):
    console = Console(width=100)
    with console.capture() as captured:
        console.print(render(frame))
    return captured.get()


def test_top_shows_what_each_tenant_did(server, add_tenant, host, blog):
    shop = add_tenant(server, "shop", "maxmemory=100kb")
    shop("SETRANGE k 200000 x")

    def work():
        shop("PUBLISH", "news", "x" * 5000), shop("SET refused v")

    quiet, noisy = frame_of(host, work)["tenants"]
    assert (quiet["tenant"], quiet["ops_per_second"], quiet["input_per_second"]) == ("blog", 0, 0)
    assert (noisy["ops_per_second"], noisy["clients"]) == (1, 1)
    assert noisy["refusals_per_second"] == {"maxmemory": 1}
    assert noisy["input_per_second"] > 5000
    assert "maxmemory refuses 1/s" in text_of(frame_of(host, work, "tenant=shop"))


def test_top_lists_the_busiest_of_many_tenants(server, add_tenant, host):
    *_, last = [add_tenant(server, f"app{number:02}") for number in range(12)]
    text = text_of(frame_of(host, lambda: [last("SET k v") for _ in range(50)]))
    assert text.index("app11") < text.index("app00")
    assert "and 2 quieter tenants" in text


def test_top_shows_one_tenant_to_the_host_or_to_itself(server, shop, blog):
    shop("SELECT 2"), shop("SET k v"), blog("SET k v")
    login = ("--user", "shop", "-a", "shop-secret")
    for options in (("--tenant", "shop"), login):
        frame = json.loads(top("-p", server.port, "--json", "--db", 2, *options).stdout)
        assert [(db["db"], db["keys"]) for db in frame["dbs"]] == [(2, 1)]
        assert frame["workers"] == frame["tenants"] == []
    assert "load" in top("-p", server.port, "--once", *login).stdout
    refused = top("-p", server.port, "--tenant", "blog", *login)
    assert refused.stderr == "shardkv top: there is no tenant blog\n"


def test_a_busy_script_counts_while_it_runs(host, port, shop, blog):
    def seconds_of(tenant):
        return value(scrape(port), "shardkv_tenant_cpu_seconds_total", tenant=tenant)

    host("CONFIG SET busy-reply-threshold 10")
    shop.send("EVAL", "while true do end", 0)
    shown = wait_until(lambda: (seconds := seconds_of("shop")) > 0.7 and seconds)
    assert seconds_of("blog") < 0.5
    assert host("SCRIPT KILL") == "OK"
    shop.read()
    assert seconds_of("shop") >= shown


def test_a_tenants_series_do_not_depend_on_its_dbs(server, add_tenant, port):
    shop = add_tenant(server, "shop", "maxmemory=100kb", "worker=1")
    for db in range(16):
        shop("SELECT", db), shop("SET k v")
    shop("SETRANGE k 200000 x"), shop("SET refused v")
    samples = scrape(port)
    assert value(samples, "shardkv_tenant_keys", tenant="shop") == 16
    assert value(samples, "shardkv_worker_keys", worker="1") == 16
    assert value(samples, "shardkv_tenant_info", tenant="shop", worker="1") == 1
    assert value(samples, "shardkv_tenant_memory_limit_bytes") == 102400
    assert value(samples, "shardkv_tenant_limit_refusals_total", limit="maxmemory") == 1
    assert {sample.labels["db"] for sample in samples if "db" in sample.labels} <= {"0"}
    server.wire()("TENANT DELETE shop FORCE")
    assert [sample for sample in scrape(port) if sample.labels.get("tenant")] == []

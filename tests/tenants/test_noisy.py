"""A tenant that holds up its worker, or breaks a limit, is named."""

import os
import signal

from shardkv_supervisor.tools.activity import parse_info
from support.processes import wait_until

STUCK = "return string.find(string.rep('a', 100000), string.rep('a*', 8) .. 'b')"


def figure(wire, section, line, name):
    pairs = parse_info(wire("INFO", section).decode())[section][line]
    return int(dict(pair.split("=") for pair in pairs.split(","))[name])


def cpu_of(host, tenant):
    return figure(host, "tenants", f"tenant_{tenant}", "cpu_usec")


def test_a_tenants_reports_do_not_wait_for_another_worker(make_server, add_tenant):
    """They come while that worker sleeps for less long than a tenant's first INFO would wait."""
    server = make_server("--enable-debug-command", "yes").start()
    shop, host, sleeper = add_tenant(server, "shop", "worker=1"), server.wire(), server.wire()
    sleeper.send("DEBUG SLEEP 4")
    wait_until(lambda: b"state=busy" in host("INFO shards"))
    for line in ("INFO", "SLOWLOG LEN", "LATENCY LATEST"):
        shop(line)
    assert b"state=busy" in host("INFO shards")


def test_a_script_that_stops_its_worker_from_answering_counts_as_it_runs(server, host, shop, blog):
    pid = figure(host, "shards", "shard1", "pid")
    shop("SELECT 2"), shop.send("EVAL", STUCK, 0)
    shown = wait_until(lambda: (used := cpu_of(host, "shop")) > 700_000 and used)
    assert cpu_of(host, "blog") < 500_000
    os.kill(pid, signal.SIGKILL)
    wait_until(lambda: "while running EVAL on db 2 of tenant shop" in server.log())
    assert cpu_of(host, "shop") >= shown


def test_a_stuck_script_of_the_host_counts_for_its_db(server, host):
    server.wire(3).send("EVAL", STUCK, 0)
    wait_until(lambda: b"db3:" in host("INFO databases"))
    wait_until(lambda: figure(host, "databases", "db3", "usec") > 500_000)


def test_a_client_that_is_closed_for_a_limit_is_named(server, host, shop):
    host("CONFIG", "SET", "client-output-buffer-limit", "normal 1mb 0 0")
    shop("SELECT 2"), shop("SETRANGE k 20000000 x"), shop.send("GET k")
    line = "(tenant=shop db=2 user=shop): over client-output-buffer-limit"
    wait_until(lambda: line in server.log())


def test_time_counts_once_for_the_db_that_was_selected_and_for_its_tenant(make_server, add_tenant):
    server = make_server("--workers", 1).start()
    host, shop, blog = server.wire(), add_tenant(server, "shop"), add_tenant(server, "blog")
    blog("GET k")
    slow = "for i = 1, 10000 do redis.call('set', 'k', i) end"
    shop("SELECT 2"), shop("MULTI"), shop("EVAL", slow, 0), shop("EXEC"), shop("SELECT 3")
    of_exec = figure(shop, "commandstats", "cmdstat_exec", "usec")
    of_db = figure(shop, "databases", "db2", "usec")
    assert of_exec <= of_db <= cpu_of(host, "shop") < 2 * of_exec
    assert cpu_of(host, "blog") < of_exec
    host("CONFIG", "RESETSTAT")
    assert cpu_of(host, "shop") < of_exec

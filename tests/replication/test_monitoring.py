"""Links and lag in INFO, the metrics, `shardkv top` and redis_exporter."""

import json
import os
import signal

import pytest

from support.disks import info
from support.monitoring import EXPORTER, running, scrape, top, value
from support.processes import HOST, free_port, wait_until
from support.replication import catch_up, follow, pid_of


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def server(make_server, port):
    return make_server("--metrics-port", port).start()


def test_a_master_shows_how_far_its_replica_is_behind(make_server, server, master, port):
    assert value(scrape(port), "shardkv_replicas", tenant="") == 0
    assert "replication of" not in top("-p", server.port).stdout
    standby = make_server(real=True).start()
    follow(standby.wire(), server.port)
    master("SET a 1"), master("WAIT 1 0")
    os.kill(standby.process.pid, signal.SIGSTOP)
    master("SET", "b", "x" * 100_000)
    samples = scrape(port)
    assert value(samples, "shardkv_replicas") == value(samples, "shardkv_full_syncs_total") == 1
    assert 100_000 < value(samples, "shardkv_replica_lag_bytes") < 101_000
    (row,) = json.loads(top("-p", server.port, "--json").stdout)["replication"]
    assert (row["tenant"], row["link"], row["replicas"]) == (None, None, 1)
    assert row["replica_lag_bytes"] > 100_000

    backlog = int(info(master, "memory")["mem_replication_backlog"])
    stats = master("MEMORY STATS")
    assert 100_000 < backlog <= stats[stats.index(b"replication.backlog") + 1] < 101_000

    def total_and_parts(field, series):
        parts = {s.labels["process"]: s.value for s in scrape(port) if s.name == series}
        return sum(float(info(master, "default")[name]) for name in field), parts

    total, parts = total_and_parts(["used_memory_rss"], "shardkv_process_resident_bytes")
    assert total == pytest.approx(sum(parts.values()), abs=parts["replicator"] / 2)
    cpu = ["used_cpu_user", "used_cpu_sys"]
    total, parts = total_and_parts(cpu, "shardkv_process_cpu_seconds_total")
    assert total >= sum(parts.values()) - 1e-3 and parts["replicator"] > 0
    os.kill(pid_of(server, "replicator"), signal.SIGKILL)
    wait_until(lambda: info(master, "memory")["mem_replication_backlog"] == 0)
    assert total_and_parts(cpu, "")[0] >= total


def test_tenants_show_their_own_links(server, master, port):
    for name in ("shop", "blog"):
        master("TENANT", "SET", name, f"password={name}-secret")
    url = f"redis://shop:shop-secret@{HOST}:{server.port}"
    master("TENANT", "SET", "copy", "password=copy-secret", f"replicaof={url}")
    master("TENANT", "SET", "lost", f"replicaof=redis://blog:wrong@{HOST}:{server.port}")
    shop, blog = server.login("shop"), server.login("blog")
    catch_up(shop, server.login("copy"))
    shop("SET a 1"), shop("WAIT 1 0")
    samples = scrape(port)
    assert value(samples, "shardkv_master_link_state", tenant="copy", state="up") == 1
    assert value(samples, "shardkv_master_link_state", tenant="lost", state="down") == 1
    assert value(samples, "shardkv_master_link_unapplied_bytes", tenant="copy") == 0
    assert value(samples, "shardkv_replicas", tenant="shop") == 1
    assert value(samples, "shardkv_replicas", tenant="") == 0
    assert info(shop, "memory")["mem_replication_backlog"] > 0
    assert info(blog, "memory")["mem_replication_backlog"] == 0

    lines = [line.split()[:2] for line in top("-p", server.port).stdout.splitlines()]
    assert lines.index(["down", "lost"]) < lines.index(["up", "copy"])
    (row,) = json.loads(top("-p", server.port, "--tenant", "copy", "--json").stdout)["replication"]
    assert row["link"] == "up"


def test_redis_exporter_reads_a_master_and_a_replica(server, standby, master, replica):
    master("SET a 1"), master("WAIT 1 0")

    def exported(port):
        web_port = free_port()
        flags = (f"-redis.addr=redis://{HOST}:{port}", f"-web.listen-address={HOST}:{web_port}")
        with running(EXPORTER, *flags):
            samples = wait_until(lambda: scrape(web_port))
        assert value(samples, "redis_exporter_last_scrape_error") == 0
        return samples

    ours, theirs = exported(server.port), exported(standby.port)
    assert value(ours, "redis_instance_info", role="master") == 1
    assert value(ours, "redis_connected_slaves") == 1
    labels = {"slave_port": str(standby.port), "slave_state": "online"}
    acknowledged = value(ours, "redis_connected_slave_offset_bytes", **labels)
    assert 0 < acknowledged <= value(ours, "redis_master_repl_offset")
    assert value(ours, "redis_connected_slave_lag_seconds", **labels) >= 0
    assert value(theirs, "redis_instance_info", role="slave") == 1
    assert value(theirs, "redis_master_link_up", master_port=str(server.port)) == 1
    assert value(theirs, "redis_slave_repl_offset") >= acknowledged

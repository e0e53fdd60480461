import json
import os
import signal
import socket
from contextlib import ExitStack
from pathlib import Path
from urllib.parse import urlencode

import pytest

from support.monitoring import EXPORTER, get, running, scrape, value
from support.processes import HOST, free_port, wait_until

DEPLOY = Path(__file__).parents[2] / "deploy"
AWKWARD_NAME = 'a"} 1 \\n {b'


@pytest.fixture
def port():
    return free_port()


@pytest.fixture
def server(make_server, port):
    flags = ("--db-name", 1, AWKWARD_NAME, "--db-maxmemory", 1, "1mb")
    return make_server("--metrics-port", port, *flags).start()


@pytest.fixture
def run_program(tmp_path):
    """Starts a program if it is installed, and ends it after the test."""
    with ExitStack() as stack:
        yield lambda names, *flags: stack.enter_context(running(names, *flags, cwd=tmp_path))


def test_the_series_are_infos_figures(server, port):
    wire = server.wire(1)
    wire("SET k v"), wire("GET k"), wire("GET missing")
    wire("EVAL", "return redis.error_reply('\\255\"} bad')", 0)
    samples = scrape(port)
    assert value(samples, "shardkv_db_hits_total", db="1", name=AWKWARD_NAME, worker="1") == 1
    assert value(samples, "shardkv_db_memory_limit_bytes", db="1") == 2**20
    assert value(samples, "shardkv_errors_total", code='\\xff"}') == 1
    assert value(samples, "shardkv_worker_keys", worker="1") == 1
    assert value(samples, "shardkv_worker_state", worker="0", state="ready") == 1
    assert value(samples, "shardkv_command_duration_seconds_count", command="get") == 2
    assert value(samples, "shardkv_memory_used_bytes") == server.client().info()["used_memory"]
    assert value(samples, "shardkv_aof_write_ok") == value(samples, "shardkv_unsaved_changes") == 1


def test_health_fails_while_a_worker_is_down(server, port):
    wait_until(lambda: get(port, "/healthz") == (200, "OK\n"))
    os.kill(server.client().info()["shard1"]["pid"], signal.SIGKILL)
    wait_until(lambda: get(port, "/healthz") == (503, "worker-1 is down\n"))
    wait_until(lambda: get(port, "/healthz")[0] == 200)


def test_health_fails_until_the_server_has_loaded(make_server, port):
    server = make_server("--metrics-port", port).launch()
    assert wait_until(lambda: get(port, "/healthz")[0]) == 503
    wait_until(lambda: get(port, "/healthz")[0] == 200)
    assert server.wire()("GET k") is None


def test_bad_requests_are_refused(server, port):
    for request, status in [
        (b"GET /other HTTP/1.1\r\n\r\n", b"404"),
        (b"POST /metrics HTTP/1.1\r\n\r\n", b"501"),
        (b"PING\r\n\r\n", b"400"),
        (b"GET /" + b"x" * 9000, b"431"),
    ]:
        with socket.create_connection((HOST, port), timeout=30) as connection:
            connection.sendall(request)
            assert connection.recv(100).split()[1] == status


def test_idle_connections_are_closed_and_shut_nobody_out(server, port):
    idle = [socket.create_connection((HOST, port), timeout=30) for _ in range(40)]
    assert get(port, "/metrics")[0] == 200
    for connection in idle:
        with connection:
            assert connection.recv(1) == b""


def test_prometheus_answers_every_query_of_the_dashboard(server, port, run_program, tmp_path):
    config = (DEPLOY / "prometheus.yml").read_text().replace("15s", "200ms")
    (tmp_path / "prometheus.yml").write_text(config.replace("shardkv:9121", f"{HOST}:{port}"))
    web_port = free_port()
    run_program(
        ["prometheus"],
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=series",
        f"--web.listen-address={HOST}:{web_port}",
    )
    wire = server.wire(1)
    wire("TENANT SET shop password=shop-secret maxmemory=100kb")
    wire("TENANT", "SET", "copy", f"replicaof=redis://shop:shop-secret@{HOST}:{server.port}")
    shop = server.login("shop")
    shop("EVAL", "redis.call('setrange', 'k', 200000, 'x')", 0)

    def has_numbers(query):
        wire("SET k v"), wire("GET k"), wire("LPOP k"), shop("SET refused v")
        query = query.replace("$instance", f"{HOST}:{port}").replace("$__rate_interval", "1m")
        status, body = get(web_port, "/api/v1/query?" + urlencode({"query": query}))
        assert status != 400, body
        rows = json.loads(body)["data"]["result"] if status == 200 else []
        return any(row["value"][1] != "NaN" for row in rows)

    dashboard = json.loads((DEPLOY / "grafana/dashboards/shardkv.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    for query in ["shardkv_info", *queries]:
        wait_until(lambda query=query: has_numbers(query), 60)
    assert len(queries) > 20


def test_redis_exporter_notices_nothing(server, run_program):
    web_port = free_port()
    run_program(
        EXPORTER,
        f"-redis.addr=redis://{HOST}:{server.port}",
        f"-web.listen-address={HOST}:{web_port}",
        "-check-keys=db1=list",
        "-check-streams=db2=stream",
        "-export-client-list",
    )
    server.wire(1)("RPUSH list a b c"), server.wire(2)("XADD stream * f v")
    samples = wait_until(lambda: scrape(web_port))
    assert value(samples, "redis_up") == 1
    assert value(samples, "redis_exporter_last_scrape_error") == 0
    assert value(samples, "redis_db_keys", db="db1") == 1
    assert value(samples, "redis_key_size", key="list") == 3
    assert value(samples, "redis_stream_length", stream="stream") == 1
    assert value(samples, "redis_commands_total", cmd="rpush") == 1
    assert value(samples, "redis_config_maxclients") == server.client().info()["maxclients"]

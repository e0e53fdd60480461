"""Tenants with `worker=own`: adding their workers while the server serves, and restarts."""

import os
import re
import signal
import subprocess
import threading

import pytest

from support.processes import SHARDKV, wait_until
from support.resp import Error

KEYS = 50_000
LOG, SNAPSHOTS, NO_FILES = (
    ("--appendonly", "yes"),
    ("--appendonly", "no", "--save", "3600 1"),
    ("--appendonly", "no", "--save", ""),
)


def pids(wire):
    return [int(pid) for pid in re.findall(rb"shard\d+:pid=(\d+)", wire("INFO shards"))]


def workers_of(wire, name):
    rows = [dict(zip(row[::2], row[1::2], strict=True)) for row in wire("TENANT LIST")]
    return next((row[b"workers"] for row in rows if row[b"name"] == name.encode()), None)


def persistence(wire, field):
    return re.search(rb"\b%b:(\w+)" % field.encode(), wire("INFO persistence"))[1].decode()


def fill(wire):
    """With enough keys for a test to stop the worker while it writes them."""
    for start in range(0, KEYS, 1000):
        pairs = [word for number in range(start, start + 1000) for word in (number, "v")]
        assert wire("MSET", *pairs) == "OK"


def child_count(server):
    pid = server.process.pid
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        return len(file.read().split())


@pytest.fixture
def suspend():
    """Stops a process, and returns the function that lets it go on."""
    stopped = []

    def resume():
        while stopped:
            os.kill(stopped.pop(), signal.SIGCONT)

    def stop(pid):
        os.kill(pid, signal.SIGSTOP)
        stopped.append(pid)
        return resume

    yield stop
    resume()


@pytest.mark.parametrize("has_snapshot", [False, True])
@pytest.mark.parametrize("flags", [LOG, SNAPSHOTS, NO_FILES], ids=["log", "snapshots", "no files"])
def test_a_worker_is_added_and_outlives_a_crash(make_server, add_tenant, flags, has_snapshot):
    server = make_server(*flags).start()
    host = server.wire()
    assert host("SET k host") == "OK"
    assert not has_snapshot or host("SAVE") == "OK"
    before = pids(host)
    billing = add_tenant(server, "billing", "worker=own")
    assert [billing("SET k billing"), workers_of(host, "billing")] == ["OK", [2]]
    assert pids(host)[:2] == before
    server.kill()
    assert subprocess.run([*SHARDKV, "check", server.directory]).returncode == 0
    billing = server.start().login("billing")
    assert billing("GET k") == (b"billing" if flags == LOG else None)
    assert server.wire()("GET k") == (b"host" if flags == LOG or has_snapshot else None)
    assert [billing("SET k saved"), server.wire()("SAVE")] == ["OK", "OK"]
    server.kill()
    assert server.start().login("billing")("GET k") == b"saved"
    assert "converting" not in server.log()


def test_an_added_worker_is_replaced_and_outlives_the_proxy(server, host, add_tenant):
    assert add_tenant(server, "billing", "worker=own")("SET k v") == "OK"
    os.kill(pids(host)[2], signal.SIGKILL)
    wait_until(lambda: "worker-2 is ready again" in server.log())
    os.kill(int(re.search(rb"proxy_pid:(\d+)", host("INFO shards"))[1]), signal.SIGKILL)
    wait_until(lambda: server.log().count("starting another") == 2)
    assert server.login("billing")("GET k") == b"v"


def test_other_clients_see_no_error(server, host, add_tenant):
    replies, done = [], threading.Event()

    def use(wire, commands):
        while not done.is_set():
            replies.extend(wire(command) for command in commands)

    work = [
        ("SET k v", "MOVE k 1", "FLUSHALL"),
        ("SAVE",),
        ("INFO", "CLIENT LIST", "MEMORY STATS", "SLOWLOG GET"),
    ]
    threads = [threading.Thread(target=use, args=(server.wire(), each)) for each in work]
    for thread in threads:
        thread.start()
    try:
        for number in range(4):
            assert add_tenant(server, f"t{number}", "worker=own")("SET", "k", number) == "OK"
    finally:
        done.set()
        for thread in threads:
            thread.join()
    assert not [reply for reply in replies if isinstance(reply, Error)]
    assert not [reply for reply in replies if isinstance(reply, bytes) and b"\nloading:1" in reply]
    server.kill()
    server.start()
    assert [server.login(f"t{number}")("GET k") for number in range(4)] == [b"0", b"1", b"2", b"3"]


@pytest.mark.parametrize(
    ("flags", "job"),
    [
        (LOG, "BGSAVE"),
        (LOG, "BGREWRITEAOF"),
        (SNAPSHOTS, "BGSAVE"),
        (SNAPSHOTS, "BGREWRITEAOF"),
        (SNAPSHOTS, "CONFIG SET appendonly yes"),
    ],
)
def test_a_job_that_waits_for_a_stuck_worker_is_no_obstacle(
    make_server, add_tenant, suspend, flags, job
):
    server = make_server(*flags).start()
    host, one = server.wire(), server.wire(1)
    fill(one)
    worker = pids(host)[1]
    assert not isinstance(host(job), Error)
    wait_until(lambda: list(server.directory.glob("shard-1/*.rdb")))
    resume = suspend(worker)
    running = ("rdb_bgsave_in_progress", "aof_rewrite_in_progress")
    assert "1" in [persistence(host, field) for field in running]
    assert add_tenant(server, "billing", "worker=own")("SET k v") == "OK"
    resume()
    wait_until(lambda: [persistence(host, field) for field in running] == ["0", "0"])
    assert persistence(host, "rdb_last_bgsave_status") == "ok"
    assert persistence(host, "aof_last_bgrewrite_status") == "ok"
    assert server.login("billing")("SET later v") == "OK"
    is_logged = persistence(host, "aof_enabled") == "1"
    server.kill()
    server.start()
    assert server.wire(1)("DBSIZE") == KEYS
    keys = server.login("billing")("MGET k later")
    assert keys == [b"v", b"v"] if is_logged else keys[1] is None


def test_a_backup_that_is_under_way_is_whole(server, host, add_tenant, suspend, tmp_path):
    fill(host)
    worker, path = pids(host)[0], tmp_path / "backup.rdb"
    with subprocess.Popen([*SHARDKV, "backup", "-p", str(server.port), path]) as backup:
        wait_until(lambda: list(server.directory.glob("shard-0/dump-*.rdb")))
        resume = suspend(worker)
        add_tenant(server, "billing", "worker=own")
        resume()
    assert backup.returncode == 0
    assert path.stat().st_size > KEYS


def test_a_refusal_changes_nothing(server, host, add_tenant):
    assert host("SAVE") == "OK"
    manifest, children = (server.directory / "manifest").read_bytes(), child_count(server)
    (server.directory / "manifest.new").mkdir()
    assert host("TENANT SET billing worker=own").text.startswith("MISCONF")
    (server.directory / "manifest.new").rmdir()
    assert "port: cannot listen" in host(f"TENANT SET billing worker=own port={server.port}").text
    assert [workers_of(host, "billing"), len(pids(host))] == [None, 2]
    assert child_count(server) == children
    assert (server.directory / "manifest").read_bytes() == manifest
    assert host("SAVE") == "OK"
    assert add_tenant(server, "billing", "worker=own")("SET k v") == "OK"


def test_an_own_worker_cannot_be_named_in_a_pin(server, host, add_tenant):
    add_tenant(server, "billing", "worker=own")
    assert "no shared worker 2" in host("TENANT SET blog worker=2").text
    assert host("TENANT SET billing databases=20") == "OK"
    assert [workers_of(host, "billing"), len(pids(host))] == [[2], 3]


def test_the_host_does_not_wait_for_an_own_worker(server, host, add_tenant, suspend):
    assert add_tenant(server, "billing", "worker=own")("SET k v") == "OK"
    resume = suspend(pids(host)[2])
    script = "redis.call('set', 'a', 1) redis.call('select', 1) return redis.call('flushall')"
    assert [host("FLUSHALL"), host("EVAL", script, 0), host("SWAPDB 0 1")] == ["OK"] * 3
    assert add_tenant(server, "blog")("SET k v") == "OK"
    resume()
    assert server.login("billing")("GET k") == b"v"


def test_the_worker_of_a_deleted_tenant_goes_to_the_next(server, host, add_tenant):
    assert add_tenant(server, "billing", "worker=own")("SET k v") == "OK"
    before = pids(host)
    assert host("TENANT DELETE billing FORCE") == "OK"
    assert add_tenant(server, "ledger", "worker=own")("DBSIZE") == 0
    assert [workers_of(host, "ledger"), pids(host)] == [[2], before]


@pytest.mark.parametrize("flags", [LOG, SNAPSHOTS], ids=["log", "snapshots"])
def test_own_workers_come_and_go_at_restarts_without_a_conversion(make_server, flags):
    def restart(*lines):
        server.stop()
        server.start(*(word for line in lines for word in ("--tenant", line)))
        assert "converting" not in server.log()
        assert server.wire()("GET k") == b"host"
        return server.wire()

    server = make_server(*flags).start()
    assert [server.wire()("SET k host"), server.wire()("SAVE")] == ["OK", "OK"]
    host = restart("a password=a-secret worker=own", "b password=b-secret worker=own")
    assert [server.login(name)("SET", "k", name) for name in "ab"] == ["OK", "OK"]
    assert host("TENANT DELETE a FORCE") == "OK"
    host = restart()
    assert [workers_of(host, "b"), server.login("b")("GET k")] == [[3], b"b"]
    host = restart("c password=c-secret worker=own")
    assert [workers_of(host, "c"), server.login("c")("DBSIZE")] == [[2], 0]
    assert [host("TENANT DELETE b FORCE"), host("TENANT DELETE c")] == ["OK", "OK"]
    host = restart()
    wait_until(lambda: len(pids(host)) == 2)
    wait_until(lambda: len(list(server.directory.glob("shard-*"))) == 2)


def test_own_workers_follow_the_shared_ones_when_their_number_changes(server, host, add_tenant):
    for name in "ab":
        assert add_tenant(server, name, "worker=own")("SET", "k", name) == "OK"
    assert host("TENANT DELETE a FORCE") == "OK"
    for workers in (3, 1):
        server.kill()
        host = server.start("--workers", workers).wire()
        assert [workers_of(host, "b"), len(pids(host))] == [[workers], workers + 1]
        assert server.login("b")("GET k") == b"b"


def test_the_log_of_a_start_names_each_workers_tenants(make_server):
    server = make_server("--tenant", "shop worker=own", "--tenant", "blog worker=1").start()
    wait_until(lambda: "worker-2 has tenants shop, with 0 keys" in server.log())
    assert " 13 15 and tenants blog, with 0 keys" in server.log()

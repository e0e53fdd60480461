import os
import pty
import random
import resource
import shutil
import signal
import subprocess
import threading
from pathlib import Path

import pytest

from shardkv_supervisor.persistence.backup_socket import MOST_PER_USER
from support.certificates import Certificates
from support.datasets import dataset, load_rdb, populate, save_rdb
from support.local import LocalServer
from support.processes import SHARDKV, ServerProcess, wait_until
from support.resp import Error

FIXTURES = Path(__file__).parents[1] / "fixtures"
LARGE = 40_000


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    server = ServerProcess(
        SHARDKV, tmp_path_factory.mktemp("backup") / "data", "--workers", 2, "--auto-isolate", 0
    )
    yield server.start()
    server.kill()


@pytest.fixture
def shared(running):
    yield running
    admin = running.wire()
    admin("CONFIG", "SET", "rdb-key-save-delay", 0, "db-maxmemory", "1 0", "maxmemory", 0)
    admin("CONFIG", "SET", "db-maxmemory-policy", "1 default")
    admin("FLUSHALL")


def rdb_with(keys, db=1):
    local = LocalServer()
    client = local.client()
    client("SELECT", db)
    for start in range(0, keys, 100):
        numbers = range(start, min(start + 100, keys))
        client("MSET", *(word for n in numbers for word in (f"new:{n}", "v" * 20)))
    return save_rdb(local)


@pytest.fixture(scope="module")
def large():
    return rdb_with(LARGE)


def tool(server, name, *arguments, **options):
    command = [*SHARDKV, name, "-p", server.port, *arguments]
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


def upload(wire, data, *options):
    assert wire("RESTOREDB", len(data), *options) == "CONTINUE"
    wire.socket.sendall(data)
    return wire


def outcome(wire):
    while isinstance(reply := wire.read(), int):
        pass
    return reply


def read_sync(wire):
    while (line := wire.stream.readline()) == b"\n":
        pass
    data = wire.stream.read()
    assert line == b"$%d\r\n" % len(data)
    return data


def loaded(data):
    local = LocalServer()
    load_rdb(local, data)
    return local.client()


def strays(server):
    """Files that the manifest does not name, and nameless ones that are still open."""
    manifest = (server.directory / "manifest").read_text()
    found = [path for path in server.directory.glob("*/*") if path.name not in manifest]
    pids = [server.process.pid, *(shard["pid"] for shard in shards(server))]
    links = [os.path.realpath(fd) for pid in pids for fd in Path(f"/proc/{pid}/fd").iterdir()]
    return found + [link for link in links if str(server.directory) in link and "deleted" in link]


def shards(server):
    with server.client() as client:
        info = client.info("shards")
    return [info["shard0"], info["shard1"]]


def test_sync_is_one_instant_over_all_workers(shared):
    admin = shared.wire()
    admin("MSET", *(word for n in range(200) for word in (n, n)))
    admin("CONFIG SET rdb-key-save-delay 2000")
    done = threading.Event()

    def count_in_both():
        wire = shared.wire()
        while not done.is_set():
            for step in ("MULTI", "INCR n", "SELECT 1", "INCR n", "SELECT 0", "EXEC"):
                wire(step)

    counter = threading.Thread(target=count_in_both)
    counter.start()
    try:
        wait_until(lambda: admin("GET n"))
        wire = shared.wire()
        wire("REPLCONF rdb-only 1"), wire.socket.sendall(b"SYNC\r\n")
        copy = loaded(read_sync(wire))
    finally:
        done.set()
        counter.join()
    first = copy("GET n")
    assert int(first) < int(admin("GET n"))
    copy("SELECT 1")
    assert copy("GET n") == first
    wait_until(lambda: not strays(shared))


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")
def test_redis_loads_what_redis_cli_takes(shared, make_server):
    populate(shared.wire(), random.Random(1))
    code = "#!lua name=lib\nredis.register_function('one', function() return 1 end)"
    shared.wire()("FUNCTION", "LOAD", "REPLACE", code)
    real = make_server(real=True)
    command = ["redis-cli", "-p", str(shared.port), "--rdb", real.directory / "dump.rdb"]
    subprocess.run(command, check=True, capture_output=True)
    assert dataset(real.start().wire()) == dataset(shared.wire())
    assert real.wire()("FCALL one 0") == 1


def test_pipelined_transfers_are_turned_away(shared):
    wire = shared.wire()
    wire.socket.sendall(b"PING\r\nSYNC\r\n")
    assert wire.read() == "PONG"
    assert "cannot be pipelined" in wire.read().text


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_every_type_goes_out_and_back_and_survives_a_kill(make_server, tmp_path, appendonly):
    server = make_server("--appendonly", appendonly).start()
    populate(server.wire(), random.Random(2), dbs=(0, 1))
    before = dataset(server.wire())
    file = tmp_path / "one.rdb"
    assert tool(server, "backup", "--db", 1, file).returncode == 0
    assert file.stat().st_mode & 0o777 == 0o600
    assert loaded(file.read_bytes())("DBSIZE") == 0
    server.wire(1)("SET later 1")
    assert "--replace" in tool(server, "restore", "--db", 1, file).stderr
    assert (
        "it has db 1. Choose one with --from-db" in tool(server, "restore", "--db", 2, file).stderr
    )
    assert tool(server, "restore", "--db", 1, "--replace", file).returncode == 0
    assert dataset(server.wire()) == before
    assert tool(server, "restore", "--db", 2, "--from-db", 1, file).returncode == 0
    after = dataset(server.wire())
    assert server.wire(2)("DBSIZE") == server.wire(1)("DBSIZE") > 0
    server.kill()
    assert dataset(server.start("--workers", 3).wire()) == after


def test_a_file_of_redis_is_restored_with_a_bar_on_a_terminal(shared):
    screen, terminal = pty.openpty()
    file = FIXTURES / "redis-7.4.7" / "dump.rdb"
    command = [*SHARDKV, "restore", "-u", f"redis://127.0.0.1:{shared.port}/0", file]
    environment = {"TERM": "xterm"}
    said = subprocess.check_output(command, stderr=terminal, env=environment, text=True)
    assert b"Uploading" in os.read(screen, 65536)
    os.close(screen)
    os.close(terminal)
    keys = shared.wire()("DBSIZE")
    assert keys > 0 and said.startswith(f"Restored db 0: {keys} keys")


def test_clients_see_old_or_new_and_their_writes_are_kept_meanwhile(server, large):
    reader, neighbour, waiter = server.wire(1), server.wire(3), server.wire(1)
    reader("SET old 1")
    waiter("WATCH old")
    restore = upload(server.wire(1), large, "REPLACE")
    writes = 0
    while (size := reader("DBSIZE")) == 1:
        writes = neighbour("INCR n")
    assert size == LARGE and writes > 10
    assert outcome(restore) == [b"keys", LARGE, b"expired", 0, b"evicted", 0]
    assert [waiter(step) for step in ("MULTI", "PING", "EXEC")][-1] is None
    reader("DEL new:0")
    server.kill()
    server.start()
    assert server.wire(1)("DBSIZE") == LARGE - 1
    assert server.wire(3)("GET n") == b"%d" % writes


def test_a_crash_midway_changes_nothing(server, large):
    server.wire(1)("SET old 1")
    (log,) = server.directory.glob("shard-1/log-*")
    for whole_server in (False, True):
        size = log.stat().st_size
        worker = shards(server)[1]["pid"]
        restore = upload(server.wire(1), large, "REPLACE")
        wait_until(lambda: log.stat().st_size > size + 1000)  # noqa: B023
        if whole_server:
            server.kill()
            server.start()
        else:
            os.kill(worker, signal.SIGKILL)
            assert isinstance(outcome(restore), Error)
            wait_until(lambda: (now := shards(server)[1])["restarts"] and now["state"] == "ready")
        assert server.wire(1)("KEYS *") == [b"old"]
        assert not strays(server)
    assert outcome(upload(server.wire(1), rdb_with(3), "REPLACE"))[1] == 3
    server.kill()
    assert server.start().wire(1)("DBSIZE") == 3


def test_a_bad_file_or_a_disconnect_changes_nothing(shared, large):
    db = shared.wire(1)
    db("SET old 1")
    good = rdb_with(100)
    for bad in (b"", b"not an RDB file", good[:-20], good.replace(b"new:7", b"new:x", 1)):
        assert outcome(upload(shared.wire(1), bad, "REPLACE")).text.startswith("ERR Bad RDB file")
    for sent in (len(large) // 2, len(large)):
        wire = shared.wire(1)
        assert wire("RESTOREDB", len(large), "REPLACE") == "CONTINUE"
        wire.socket.sendall(large[:sent])
        wire.close()
    wait_until(lambda: b"restoredb" not in db("CLIENT LIST"))
    assert db("KEYS *") == [b"old"]
    wait_until(lambda: not strays(shared))
    assert "disk space" in shared.wire(1)("RESTOREDB", 2**62).text


def test_a_log_without_room_changes_nothing(server, large):
    db = server.wire(1)
    db("SET old 1")
    resource.prlimit(shards(server)[1]["pid"], resource.RLIMIT_FSIZE, (100_000, 100_000))
    assert "no room" in outcome(upload(server.wire(1), large, "REPLACE")).text
    assert db("INCR old") == 2


def test_memory_limits_hold(shared):
    db, data = shared.wire(1), rdb_with(5000)
    db("CONFIG SET maxmemory 100000")
    assert outcome(upload(shared.wire(1), data)).text.startswith("OOM")
    db("CONFIG", "SET", "maxmemory", 0, "db-maxmemory", "1 100000")
    assert outcome(upload(shared.wire(1), data)).text.startswith("OOM")
    assert db("DBSIZE") == 0
    db("CONFIG", "SET", "db-maxmemory-policy", "1 allkeys-lru")
    _, keys, _, _, _, evicted = outcome(upload(shared.wire(1), data))
    assert keys + evicted == 5000 and 0 < keys == db("DBSIZE") < 5000
    assert shared.client().info("databases")["db1"]["used_memory"] <= 100000


def test_a_confined_user_reaches_its_own_db_and_no_other(shared, tmp_path):
    admin = shared.wire()
    admin("SET secret 1")
    shared.wire(1)("SET mine 1")
    admin("ACL SETUSER tenant reset on >pw db=1 ~* +select +dumpdb +restoredb +dumpall +sync")
    file = tmp_path / "mine.rdb"

    def run(*arguments):
        environment = {"REDISCLI_AUTH": "pw"}
        return tool(shared, *arguments, "--user", "tenant", file, env=environment).stderr

    assert run("backup", "--db", 1) == run("restore", "--db", 1, "--replace") == ""
    kept = file.read_bytes()
    assert b"mine" in kept and b"secret" not in kept
    assert "No permissions to access database" in run("backup")
    assert (file.read_bytes(), os.listdir(tmp_path)) == (kept, ["mine.rdb"])
    wire = shared.wire()
    wire("AUTH tenant pw")
    for command in ("SYNC", "DUMPDB", "RESTOREDB 9 REPLACE"):
        assert wire(command).text == "NOPERM No permissions to access database"
    wire("SELECT 1")
    admin("ACL SETUSER tenant resetkeys ~mine*")
    for command in ("DUMPDB", "RESTOREDB 9 REPLACE"):
        assert wire(command).text == "NOPERM No permissions to access a key"


def test_transfers_are_bounded_and_can_be_killed(shared):
    wires = [shared.wire(1) for _ in range(MOST_PER_USER)]
    ids = [wire("CLIENT ID") for wire in wires]
    assert all(wire("RESTOREDB 100") == "CONTINUE" for wire in wires)
    assert "too many" in shared.wire()("DUMPDB").text
    admin = shared.wire()
    assert admin("SAVE") == "OK"  # an upload holds up no job
    for wire, client_id in zip(wires, ids, strict=True):
        assert admin("CLIENT", "KILL", "ID", client_id) == 1
        assert wire.stream.read() == b""


def test_a_backup_waits_for_a_save_and_a_shutdown_ends_it(server):
    admin = server.wire()
    admin("SET key value")
    admin("CONFIG SET rdb-key-save-delay 60000000")
    admin("BGSAVE")
    wire = server.wire()
    assert wire("DUMPDB") == "WAIT"
    assert server.client().info("persistence")["rdb_bgsave_in_progress"] == 1
    admin.send("SHUTDOWN NOSAVE")
    assert server.process.wait(30) == 0
    assert b"REDIS" not in wire.stream.read()


def test_both_tools_work_over_tls(make_server, tmp_path):
    tls = Certificates(tmp_path / "certificates")
    server = make_server(*tls.server_flags()).start()
    value = os.urandom(2 << 20)
    server.wire(1)("SET", "key", value)
    file = tmp_path / "all.rdb"
    assert tool(server, "backup", *tls.client_flags(), file).stderr == ""
    assert (
        tool(server, "restore", *tls.client_flags(), "--db", 4, "--from-db", 1, file).stderr == ""
    )
    assert server.wire(4)("GET key") == value


def test_another_db_of_the_file_may_hold_a_type_that_we_lack(shared):
    data = (FIXTURES / "redis-8.8.0" / "array.rdb").read_bytes()[:-9]
    data += b"\xfe\3\0\4mine\1v\xff" + bytes(8)
    assert outcome(upload(shared.wire(3), data))[:2] == [b"keys", 1]
    assert "type array" in outcome(upload(shared.wire(), data)).text

import os
import re
import signal
import socket
import subprocess
from pathlib import Path

import pytest
import redis

from support.listening import figure, resp3, wait_for_close
from support.processes import HOST, SHARDKV, wait_until
from support.resp import Error
from support.usage import is_running, pids


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


def complaint_of(server):
    assert server.process.wait(60) != 0
    (line,) = server.log().splitlines()
    return line


@pytest.mark.parametrize("protocol", [2, 3])
def test_each_db_keeps_its_own_values(any_reused_server, protocol):
    clients = [any_reused_server.client(db, protocol=protocol) for db in range(16)]
    for db, client in enumerate(clients):
        client.set("k", db)
        client.hset("h", mapping={"f": db})
        client.zadd("z", {"m": db + 0.5})
    for db, client in enumerate(clients):
        assert client.get("k") == b"%d" % db
        assert client.hgetall("h") == {b"f": b"%d" % db}
        assert client.zscore("z", "m") == db + 0.5
        assert client.dbsize() == 3


def test_inline_commands_mix_with_resp(any_reused_server):
    wire = any_reused_server.wire()
    wire.socket.sendall(
        b'PING\r\n\r\nselect 1\nSET k "a b\\x21"\r\n*2\r\n$3\r\nGET\r\n$1\r\nk\r\n'
        b"SELECT 2\r\n  GET 'k'  \r\nQUIT\r\nSET never 1\r\n"
    )
    assert [wire.read() for _ in range(7)] == ["PONG", "OK", "OK", b"a b!", "OK", None, "OK"]
    assert wire.stream.read() == b""
    assert any_reused_server.wire(2)("DBSIZE") == 0


def test_the_protocol_version_holds_in_every_process(any_reused_server):
    wire = resp3(any_reused_server)
    for db in (0, 1, 2, 0):
        wire("SELECT", db)
        wire("HSET h f v")
        for _ in range(20):
            assert wire("HGETALL h") == {b"f": b"v"}
        assert wire("CONFIG GET databases") == {b"databases": b"16"}
    assert wire("RESET") == "RESET"
    assert wire("HGETALL h") == [b"f", b"v"]


def test_the_summary_and_the_titles_say_who_does_what(any_shared_server):
    server = any_shared_server
    workers = int(server.flags[-1])
    log = server.log()
    assert f"listens on {HOST}:{server.port}" in log
    for number in range(workers):
        (dbs,) = re.findall(rf"worker.{number} has dbs (.*), with 0 keys", log)
        assert re.findall(r"\d+", dbs) == [str(db) for db in range(number, 16, workers)]
    titles = {Path(f"/proc/{pid}/cmdline").read_text().strip("\0 ") for pid in pids(server)}
    assert titles == {
        f"shardkv: supervisor, port {server.port}",
        "shardkv: proxy",
        *(f"shardkv: worker-{number}" for number in range(workers)),
    }


def test_keys_expire_with_nobody_touching_them(any_reused_server):
    admin = any_reused_server.wire()
    before = int(figure(admin, "expired_keys"))
    for db in range(3):
        pipeline = any_reused_server.client(db).pipeline(transaction=False)
        for number in range(500):
            pipeline.set(f"due-{number}", "v", px=20 + number % 50)
        pipeline.set("stays", "v", ex=1000).execute()
    wait_until(lambda: int(figure(admin, "expired_keys")) == before + 1500)
    assert [any_reused_server.wire(db)("DBSIZE") for db in range(3)] == [1, 1, 1]


def test_a_unix_socket_serves_and_is_removed(make_server, tmp_path_factory):
    path = tmp_path_factory.mktemp("s") / "s"
    server = make_server("--unixsocket", path, "--unixsocketperm", 700).start()
    assert path.stat().st_mode & 0o777 == 0o700
    client = redis.Redis(unix_socket_path=str(path), db=1)
    assert [client.incr("n") for _ in range(10)] == list(range(1, 11))
    assert client.client_info()["flags"] == "U"
    assert server.stop() == 0
    assert not path.exists()


@pytest.mark.skipif(not has_ipv6(), reason="there is no IPv6 loopback")
def test_ipv6(make_server):
    server = make_server("--bind", HOST, "::1").start()
    client = redis.Redis("::1", server.port, 1)
    assert [client.incr("n") for _ in range(10)] == list(range(1, 11))
    assert client.client_info()["laddr"] == f"[::1]:{server.port}"


def test_a_password_guards_every_db(make_server):
    server = make_server("--requirepass", "sesame").start()
    admin = server.wire()
    admin("AUTH sesame")
    wait_until(lambda: admin("PING") == "PONG")
    wire = server.wire()
    for command in ("GET k", "SELECT 1", "INFO"):
        assert wire(command) == Error("NOAUTH Authentication required.")
    assert wire("AUTH wrong").text.startswith("WRONGPASS")
    for protocol in (2, 3):
        client = server.client(1, password="sesame", protocol=protocol)
        assert client.set("k", b"v" * 300_000)
    wire.socket.sendall(b"AUTH sesame\r\n" + b"INCR n\r\n" * 20_000 + b"RESET\r\nGET n\r\n")
    assert [wire.read() for _ in range(20_002)] == ["OK", *range(1, 20_001), "RESET"]
    assert wire.read() == Error("NOAUTH Authentication required.")


def test_a_taken_port_gives_one_line(make_server):
    server = make_server()
    with socket.create_server((HOST, server.port)):
        line = complaint_of(server.launch())
    assert f"cannot listen on {HOST}:{server.port}: Address already in use" in line


@pytest.mark.parametrize("obstacle", ["file", "mode"])
def test_an_unusable_directory_gives_one_line(make_server, tmp_path, obstacle):
    place = tmp_path / "place"
    if obstacle == "file":
        place.touch()
    else:
        place.mkdir(0o500)
        if os.access(place, os.W_OK):
            pytest.skip("this user may write anywhere")
    assert str(place) in complaint_of(make_server("--dir", place).launch())


@pytest.mark.parametrize(("flag", "text"), [("--help", "--workers"), ("--version", "shardkv ")])
def test_help_and_version(flag, text):
    assert (
        text in subprocess.run([*SHARDKV, flag], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.parametrize("how", ["SIGTERM", "Ctrl-C", "SHUTDOWN"])
def test_stopping_saves_and_leaves_no_process(make_server, how):
    server = make_server("--appendonly", "no", "--save", "3600 1").start()
    family = pids(server)
    waiter = server.wire(1)
    waiter("SET k v")
    waiter.send("BLPOP nothing 0")
    if how == "SIGTERM":
        server.process.terminate()
    elif how == "Ctrl-C":
        os.killpg(server.process.pid, signal.SIGINT)  # as a terminal does
    else:
        server.wire().send("SHUTDOWN")
    assert server.process.wait(60) == 0
    assert not any(map(is_running, family))
    wait_for_close(waiter)
    assert "Traceback" not in server.log()
    assert server.start().wire(1)("GET k") == b"v"

"""Ordinary use at sizes that a server must survive, in bounded memory."""

import os
import shutil
import signal
import sys
from pathlib import Path

import pytest

import shardkv
import shardkv_supervisor
from support.disks import info, kill_worker, wait_for_worker
from support.listening import figure, is_answered, settle, wait_for_close, worker_pid
from support.processes import Wire, wait_until
from support.resp import Error, encode
from support.usage import MB, Peak, pids, resident, stopped

RESERVED = "ERR max number of clients reached: the last tenth"


def test_a_reply_of_over_2_gib_crosses_workers_in_pieces(make_server):
    server = make_server("--appendonly", "no", "--save", "").start()
    value = b"v" * (100 * MB)
    assert server.wire(1)("SET", "k", value) == "OK"
    wire = settle(server.wire())
    peak = Peak(server, pids(server)[:1])
    assert [wire("MULTI"), wire("SELECT 1"), wire("MGET", *"k" * 21)] == ["OK"] + ["QUEUED"] * 2
    wire.socket.settimeout(None)  # On a busy machine the first byte can take over a minute.
    wire.send("EXEC")
    assert [wire.stream.readline() for _ in range(3)] == [b"*2\r\n", b"+OK\r\n", b"*21\r\n"]
    assert all(wire.read() == value for _ in range(21))
    assert peak.growth() < 50 * MB


def test_a_pipeline_that_is_sent_before_any_read_completes_or_is_closed(server):
    value = b"v" * 100_000
    pairs = (encode("SET", "k", value) + encode("GET", "k")) * 1600
    wire = server.wire(1)
    wire.socket.sendall(pairs)
    assert all([wire.read(), wire.read()] == ["OK", value] for _ in range(1600))
    assert wire("CONFIG SET client-query-buffer-limit 70mb") == "OK"
    with pytest.raises(ConnectionError):
        wire.socket.sendall(pairs * 2)
    assert "over client-query-buffer-limit" in server.log()


def test_garbage_does_not_outrun_freeing(make_server):
    server = make_server(
        "--appendonly", "no", "--maxmemory", "100mb", "--compression", "no"
    ).start()
    wire = server.wire()
    wire("SADD", "first", *(f"a{n:200}" for n in range(1000)))
    wire("SADD", "second", *(f"b{n:200}" for n in range(1000)))
    peak = Peak(server)
    body = "for _ = 1, 150 do redis.call('sunionstore', 'all', 'first', 'second') end"
    assert wire("EVAL", body, 0) is None  # no slice of freeing can run meanwhile
    assert 150 * wire("MEMORY USAGE all") > 60 * MB
    assert peak.growth() < 30 * MB


def test_script_text_is_kept_once_and_counted(server):
    wire = server.wire()
    before, used = resident(server), int(figure(wire, "used_memory"))
    bodies = [f"return {number} --".ljust(MB, "x") for number in range(100)]
    shas = [wire("SCRIPT", "LOAD", body) for body in bodies]
    for db in (1, 0):
        caller = server.wire(db)
        assert [caller("EVALSHA", sha, 0) for sha in shas] == list(range(100))
    assert resident(server) - before < 180 * MB
    assert int(figure(wire, "used_memory")) - used >= 100 * MB
    wire("SCRIPT FLUSH")
    assert int(figure(wire, "used_memory")) == used


def test_a_flood_of_messages_is_held_back_and_keeps_its_order(server):
    subscribers = [server.wire() for _ in range(200)]
    for subscriber in subscribers:
        subscriber("SUBSCRIBE news")
    for publisher in (settle(server.wire(1)), server.wire()):
        publisher.socket.sendall(b"".join(encode("PUBLISH", "news", n) for n in range(1500)))
        assert [publisher.read() for _ in range(1500)] == [200] * 1500
        latecomer = server.wire()
        assert latecomer("SUBSCRIBE news") == [b"subscribe", b"news", 1]
        assert latecomer("UNSUBSCRIBE") == [b"unsubscribe", b"news", 0]
        for subscriber in (subscribers[0], subscribers[-1]):
            subscriber.send("PING")
            assert [int(subscriber.read()[2]) for _ in range(1500)] == list(range(1500))
            assert subscriber.read() == [b"pong", b""]


def test_subscriptions_do_not_pile_up_for_a_stopped_worker(server):
    subscriber, publisher = server.wire(), settle(server.wire(1))
    subscriber("SUBSCRIBE old")
    with stopped(worker_pid(server.wire(), 1)):
        peak = Peak(server)
        for number in range(600):
            channel = f"{number}".ljust(60_000, "x")
            subscriber("SUBSCRIBE", channel)
            subscriber("UNSUBSCRIBE", channel)
        subscriber("SUBSCRIBE new")
        subscriber("UNSUBSCRIBE old")
        assert peak.growth() < 15 * MB
    assert publisher("PUBSUB CHANNELS") == [b"new"]


@pytest.mark.parametrize("login", ["AUTH app secret", "HELLO 3 AUTH app secret"])
def test_a_confined_user_cannot_take_the_last_tenth_of_maxclients(make_server, login):
    server = make_server("--maxclients", 50).start()
    admin = server.wire()
    admin("ACL SETUSER app on >secret db=0 ~* +@all")
    wait_until(lambda: figure(admin, "connected_clients") == "1")
    for _ in range(44):
        assert not isinstance(server.wire()(login), Error)
    for _ in range(20):
        wire = server.wire()
        assert wire(login).text.startswith(RESERVED)
        wait_for_close(wire)
    assert server.wire()("PING") == "PONG"
    assert figure(admin, "rejected_connections") == "20"
    assert server.log().count("may not take the last tenth of maxclients") == 1


def test_connections_that_say_nothing_do_not_keep_the_operator_out(make_server):
    server = make_server("--maxclients", 20).start()
    admin = server.wire()
    admin("ACL SETUSER operator on >secret ~* +@all")
    admin("ACL SETUSER default db=0")
    wait_until(lambda: figure(admin, "connected_clients") == "1")
    leaked = [server.wire() for _ in range(19)]
    assert leaked[-1]("GET k").text.startswith(RESERVED)
    server.wire()

    def operator_gets_in():
        try:
            return server.wire()("AUTH operator secret") == "OK"
        except ConnectionError:
            return False

    wait_until(operator_gets_in)
    assert "maxclients is reached" in server.log() or "last tenth" in server.log()


def test_the_first_clients_of_an_empty_server_are_not_told_that_it_loads(make_server):
    server = make_server().launch()

    def connect():
        try:
            return Wire(server.port)
        except OSError:
            return None

    wire = wait_until(connect)
    assert wire("SET k v") == "OK"
    wire.close()


def test_a_worker_that_keeps_dying_is_retried_and_the_log_says_what_it_ran(server):
    admin = server.wire()
    admin("CONFIG SET busy-reply-threshold 0")
    server.wire(3).send("EVAL", "while true do end", 0)
    wait_until(lambda: "state=busy" in figure(admin, "shard1"))
    for death in range(14):
        wait_for_worker(admin, 1, kill_worker(admin, 1))
        assert admin("INCR count") == death + 1
    assert "died of signal 9 (Killed) while running EVAL on db 3" in server.log()
    assert server.wire(1)("SET k v") == "OK"


def test_replacements_run_the_code_that_the_server_started_with(make_server, tmp_path):
    installed = tmp_path / "installed"
    for package in (shardkv, shardkv_supervisor):
        shutil.copytree(Path(package.__file__).parent, installed / package.__name__)
    server = make_server()
    server.program = [sys.executable, "-m", "shardkv_supervisor"]
    admin = settle(server.start(cwd=installed).wire())
    shutil.rmtree(installed)
    for package in (shardkv, shardkv_supervisor):
        (installed / package.__name__).mkdir(parents=True)
        (installed / package.__name__ / "__init__.py").write_text("raise SystemExit")
    wait_for_worker(admin, 1, kill_worker(admin, 1))
    os.kill(info(admin, "shards")["proxy_pid"], signal.SIGKILL)
    wait_until(lambda: "proxy (pid" in server.log())
    assert server.wire(1)("EVAL", "return cjson.encode({1})", 0) == b"[1]"
    assert not is_answered(admin)

"""Failover under three real Sentinels."""

import contextlib
import os
import signal

import pytest
import redis
from celery import Celery

from support import jobs
from support.append_history import AppendHistory
from support.disks import limit_file_size, shard_info
from support.processes import HOST, Wire, wait_until
from support.replication import assert_same, catch_up, is_linked, pid_of, state, syncs
from support.resp import Error
from support.sentinels import NAME, Cluster, ask_once, fields
from support.usage import stopped

PATIENCE = 90
ENDLESS = "while true do end"


@pytest.fixture
def cluster(make_server):
    cluster = Cluster(make_server)
    yield cluster
    cluster.relay.close()


@pytest.fixture
def history():
    return AppendHistory()


def through_sentinel(cluster):
    def find_port():
        with contextlib.closing(Wire(cluster.sentinels[0].port)) as wire:
            return int(wire(f"SENTINEL GET-MASTER-ADDR-BY-NAME {NAME}")[1])

    return find_port


def follows(node, port):
    role = ask_once(node, "ROLE")
    return role is not None and role[:4] == [b"slave", HOST.encode(), port, b"connected"]


def has_sentinels(node):
    clients = ask_once(node, "CLIENT LIST")
    return clients is None or b"name=sentinel-" in clients


def assert_converged(cluster, master):
    """The Sentinels are stopped first, or they could close the connections that compare."""
    replicas = [node for node in cluster.nodes if node is not master]
    wait_until(lambda: all(follows(node, master.port) for node in replicas), PATIENCE)
    for sentinel in cluster.sentinels:
        sentinel.kill()
    for node in cluster.nodes:  # What they had sent still runs.
        wait_until(lambda node=node: not has_sentinels(node), PATIENCE)
    for node in replicas:
        assert_same(master.wire(), node.wire(), dbs=(0, 1))


@contextlib.contextmanager
def unable_to_load(server, worker):
    server.incidents.deaths_are_expected = True
    shard = server.directory / f"shard-{worker}"
    hidden = shard.rename(server.directory.with_suffix(".hidden"))
    os.kill(pid_of(server, f"worker-{worker}"), signal.SIGKILL)
    yield
    hidden.rename(shard)


def outcome(result):
    try:
        # A message is not kept for a subscriber that is connecting again, but the result is.
        wait_until(result.ready, PATIENCE)
        return result.get(PATIENCE)
    finally:
        result.backend = None  # Or its finalizer would look for the Sentinels during a later test.


def as_sentinel(wire):
    assert wire("CLIENT SETNAME sentinel-0123abcd-cmd") == "OK"
    return wire


def reconfigure(wire, master):
    for command in ("MULTI", f"SLAVEOF {master}", "CONFIG REWRITE", "CLIENT KILL TYPE normal"):
        assert wire(command) in ("OK", "QUEUED")
    return wire("EXEC")


# With Sentinels


def test_a_killed_master_is_replaced_and_rejoins(cluster, history):
    old = cluster.start(replicas=2).first
    with history.running(through_sentinel(cluster)):
        history.wait_for(cluster.relay.port)
        old.kill()
        new = cluster.await_failover()
        history.wait_for(new.port)
        assert syncs(new.wire())[0] == 0  # The other replica has continued.
        old.start()
        wait_until(lambda: follows(old, new.port), PATIENCE)
        history.wait_for(new.port)
    assert_converged(cluster, new)
    history.check(new.wire())
    for node in (old, new):
        assert node.stop() == 0
    assert [state(node.start().wire())["role"] for node in (new, old)] == ["master", "slave"]


def test_a_master_that_is_cut_off_loses_only_what_wait_did_not_confirm(cluster, history):
    old = cluster.start(replicas=2).first
    with history.running(through_sentinel(cluster)), history.running(lambda: old.port):
        history.wait_for(cluster.relay.port), history.wait_for(old.port)
        cluster.relay.cut()
        new = cluster.await_failover()
        history.wait_for(new.port)
        history.wait_for(old.port, confirmed=False, count=1)

        stranded = old.wire()
        assert stranded("CONFIG SET min-replicas-to-write 1 min-replicas-max-lag 1") == "OK"
        wait_until(lambda: "NOREPLICAS" in str(stranded("SET stranded 1")))
        cluster.relay.heal()
        wait_until(lambda: follows(old, new.port), PATIENCE)
        with pytest.raises(ConnectionError):
            stranded("PING")
        history.wait_for(new.port)
    assert_converged(cluster, new)
    assert old.port in {lost.port for lost in history.check(new.wire())}


def test_redis_py_and_celery_carry_on(cluster, run_worker, tmp_path, monkeypatch):
    old = cluster.start(replicas=1).first
    assert old.wire()("TENANT SET shop password=shop-secret") == "OK"
    addresses = [(HOST, sentinel.port) for sentinel in cluster.sentinels]
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    applications = []
    for name, login in [("host", {}), ("shop", {"username": "shop", "password": "shop-secret"})]:
        prefix = "shop:shop-secret@" if login else ""
        urls = ";".join(f"sentinel://{prefix}{host}:{port}/1" for host, port in addresses)
        settings = {
            **dict.fromkeys(["broker_url", "result_backend"], urls),
            "broker_transport_options": {"master_name": NAME},
            "result_backend_transport_options": {"master_name": NAME},
        }
        (tmp_path / f"{name}_settings.py").write_text(f"globals().update({settings})")
        monkeypatch.setenv("CELERY_CONFIG_MODULE", f"{name}_settings")
        worker = run_worker(
            *("celery", "--app", "support.jobs", "worker"),
            *("--concurrency", "1", "--without-mingle", "--queues", "celery"),
        )
        monkeypatch.delenv("CELERY_CONFIG_MODULE")
        celery = Celery(set_as_current=False, changes=settings)
        client = redis.Sentinel(addresses, **login).master_for(NAME)
        applications.append((name, client, celery, jobs.register(celery)[0], worker))

    waiting = {}
    for name, client, _, add, _ in applications:
        assert outcome(add.delay(1, 2)) == 3
        sent = add.apply_async((70, 7), queue="later")
        waiting[name] = sent.id
        sent.backend.remove_pending_result(sent)
        sent.backend = None
        assert client.set("owner", name) and client.wait(1, 0) == 1
    old.kill()
    cluster.await_failover()
    for name, client, celery, add, worker in applications:
        assert (client.get("owner"), client.incr("visits")) == (name.encode(), 1)
        assert outcome(add.delay(20, 22)) == 42
        wait_until(lambda app=celery: app.control.add_consumer("later", reply=True, limit=1), 90)
        assert outcome(celery.AsyncResult(waiting[name])) == 77
        assert worker.poll() is None
        celery.close()


def test_a_slow_db_causes_no_failover(cluster):
    master = cluster.start(replicas=1).first
    sentinel = cluster.sentinels[0].wire()
    admin, runner = master.wire(1), master.wire()
    assert admin("CONFIG SET busy-reply-threshold 1") == "OK"
    cluster.suspect_after(3000)

    def silence():
        return int(fields(sentinel(f"SENTINEL MASTER {NAME}"))["last-ok-ping-reply"])

    def wait_for_pings(count):
        for _ in range(count):
            wait_until(lambda: silence() > 500)
            wait_until(lambda: silence() < 500)

    runner.send("EVAL", ENDLESS, 0)
    wait_until(lambda: shard_info(admin, 0)["state"] == "busy")
    wait_for_pings(2)
    with stopped(pid_of(master, "worker-0")):
        wait_for_pings(4)
        assert admin("INCR n") == 1
    assert shard_info(admin, 0)["state"] == "busy"  # Sentinel has sent no SCRIPT KILL.
    assert "+sdown" not in cluster.events()


def test_a_worker_that_stays_dead_causes_a_failover_to_a_sound_replica(cluster, history):
    old, sound, damaged = cluster.start(replicas=2).nodes
    assert damaged.wire()("CONFIG SET replica-priority 1") == "OK"
    cluster.wait_for_replica(damaged, "slave-priority", "1")
    with history.running(through_sentinel(cluster)):
        history.wait_for(cluster.relay.port)
        with unable_to_load(damaged, 1):
            cluster.wait_for_replica(damaged, "slave-priority", "0")
            with unable_to_load(old, 0):
                unsynced = cluster.add_replica("--replica-priority", 1)
                cluster.wait_for_replica(unsynced, "slave-priority", "0")
                assert cluster.await_failover() is sound
                damaged.kill()
                # Its clients on db 1 must leave it, although its worker 0 is still dead.
                wait_until(lambda: (ask_once(old, "ROLE") or [0])[0] == b"slave", PATIENCE)
                history.wait_for(sound.port)
        damaged.start()
    assert_converged(cluster, sound)
    history.check(sound.wire())


def test_an_upgrade_loses_no_write(cluster, history):
    """The steps of docs/failover.md."""
    old, new, other = cluster.start(replicas=2).nodes
    with history.running(through_sentinel(cluster)):
        for replica in (new, other):
            assert replica.stop() == 0
            wait_until(lambda wire=replica.start().wire(): is_linked(wire))  # noqa: B008
        history.wait_for(cluster.relay.port)

        assert new.wire()("CONFIG SET replica-priority 1") == "OK"
        cluster.wait_for_replica(new, "slave-priority", "1")
        cluster.wait_for_replica(new, "flags", "slave")
        assert old.wire()(f"FAILOVER TO {HOST} {new.port} TIMEOUT 30000") == "OK"
        wait_until(lambda: follows(old, new.port))
        wait_until(lambda: ask_once(cluster.sentinels[0], f"SENTINEL FAILOVER {NAME}"))
        wait_until(lambda: cluster.master() is new)
        history.wait_for(new.port)

        wait_until(lambda: ask_once(old, "CONFIG REWRITE"))
        assert old.stop() == 0
        assert state(old.start().wire())["role"] == "slave"
        history.wait_for(new.port)
    assert_converged(cluster, new)
    assert history.check(new.wire()) == []
    assert syncs(new.wire())[0] == 0


# Sentinel's connection by itself


def test_sentinel_reconfigures_a_server_whose_first_worker_is_busy(make_server, server):
    standby = make_server("--busy-reply-threshold", 1).start()
    sentinel, lent, runner = standby.wire(), standby.wire(1), standby.wire()
    for wire in [sentinel, lent] * 4:
        wire("GET k")
    as_sentinel(sentinel)
    assert sentinel("PING") == "PONG"
    runner.send("EVAL", ENDLESS, 0)
    wait_until(lambda: shard_info(lent, 0)["state"] == "busy")
    with stopped(pid_of(standby, "worker-0")):
        no_file = Error("ERR The server is running without a config file")
        assert reconfigure(sentinel, f"{HOST} {server.port}")[:2] == ["OK", no_file]
        assert (sentinel("PING"), state(sentinel)["role"]) == ("PONG", "slave")
        with pytest.raises(ConnectionError):
            lent("PING")


def test_other_transactions_of_such_a_connection_are_ordinary(server):
    wire = as_sentinel(server.wire())
    for queue, outcome in [
        (["INCR n", "CONFIG GET hz"], [1, [b"hz", b"10"]]),
        (["CONFIG SET hz 11", "NONSENSE"], "EXECABORT"),
        (["CONFIG GET hz"], [[b"hz", b"10"]]),
        ([], []),
    ]:
        for command in ["MULTI", *queue]:
            wire(command)
        reply = wire("EXEC")
        assert (reply.text.split()[0] if isinstance(reply, Error) else reply) == outcome


def test_a_master_is_down_only_while_a_worker_keeps_dying_and_a_replica_could_take_over(
    server, standby, master, replica
):
    sentinel, other = as_sentinel(server.wire()), server.wire()
    os.kill(pid_of(server, "worker-0"), signal.SIGKILL)
    wait_until(lambda: "worker-0 is ready again" in server.log())
    catch_up(other, replica)
    assert "told that this server is down" not in server.log()

    unfit = Error("UNFIT worker 1 keeps dying")
    with unable_to_load(server, 1):
        wait_until(lambda: sentinel("PING") == unfit)
        assert server.wire()("PING") == "PONG"
        assert replica("REPLICAOF NO ONE") == "OK"
        wait_until(lambda: sentinel("PING") == "PONG")
        assert replica("REPLICAOF", HOST, server.port) == "OK"
        wait_until(lambda: sentinel("PING") == unfit)
    wait_until(lambda: sentinel("PING") == "PONG")
    wait_until(lambda: is_linked(replica))


def test_a_master_is_down_while_a_worker_cannot_write_its_log(server, replica):
    sentinel, writer = as_sentinel(server.wire()), server.wire(1)
    limit_file_size(writer, 1, 55_000)
    wait_until(lambda: isinstance(writer("SET", "k", "x" * 10_000), Error))
    wait_until(lambda: sentinel("PING") == Error("UNFIT worker 1 cannot write its log"))
    limit_file_size(writer, 1)
    wait_until(lambda: sentinel("PING") == "PONG")

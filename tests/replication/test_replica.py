"""What the clients of a replica and of its master see."""

import pytest

from support.disks import info
from support.processes import HOST, wait_until
from support.replication import (
    assert_same,
    attach,
    catch_up,
    follow,
    is_linked,
    pid_of,
    state,
    streamed,
    syncs,
)
from support.resp import Error, encode
from support.usage import pids, stopped
from support.workload import Workload, verify_atomicity

READ_ONLY = Error("READONLY You can't write against a read only replica.")


def test_a_server_without_replication_has_no_replicator(server, master):
    master("SET a 1"), master("PUBLISH c m"), master("WAIT 0 0"), master("REPLICAOF NO ONE")
    assert master("ROLE") == [b"master", 0, []]
    assert master("WAIT 1 1") == 0
    assert len(pids(server)) == 4


def test_a_replica_refuses_every_kind_of_write(master, replica):
    master(
        "FUNCTION", "LOAD", "#!lua name=l\nredis.register_function('f', function() return 1 end)"
    )
    catch_up(master, replica)
    for command in [
        "SET a 1",
        "BLPOP q 0",
        "FLUSHALL",
        "FUNCTION FLUSH",
        "TENANT SET shop",
        "RESTOREDB 9",
    ]:
        assert replica(command) == READ_ONLY, command
    assert replica("FCALL f 0").text.startswith("READONLY")
    assert "READONLY" in replica("EVAL", "return redis.call('set', 'a', 1)", 0).text
    assert replica("EVAL", "return redis.call('get', 'a')", 0) is None
    assert replica("WAIT 0 0").text.startswith("ERR WAIT cannot be used with replica")
    assert replica("HELLO 3")[b"role"] == b"replica"
    replica("CONFIG SET replica-read-only no")
    assert replica("SET a 1") == "OK"


def test_becoming_a_replica_ends_waits_and_transactions(server, standby):
    blocked, queued, admin = standby.wire(), standby.wire(), standby.wire()
    blocked.send("BLPOP q 0")
    queued("MULTI"), queued("SET a 1")
    wait_until(lambda: info(admin, "clients")["blocked_clients"])
    follow(admin, server.port)
    assert blocked.read().text.startswith("UNBLOCKED")
    assert "READONLY" in queued("EXEC").text


def test_a_replica_hides_due_keys_until_its_master_or_a_promotion_deletes_them(standby, scripted):
    replica = standby.wire()
    replica("REPLICAOF", HOST, scripted.port)
    scripted.accept(), scripted.send_snapshot()
    size = scripted.send_commands(
        "SET due 1 PXAT 1", "SET kept 1 PXAT 1", "HSET h due 1 kept 1 other 1",
        "HPEXPIREAT h 1 FIELDS 2 due kept", "INCR kept", "PERSIST kept", "HPERSIST h FIELDS 1 kept",
    )  # fmt: skip
    assert size in scripted.acks()
    assert [replica("GET due"), replica("GET kept"), replica("DBSIZE")] == [None, b"2", 3]
    assert sorted(replica("HKEYS h")) == [b"kept", b"other"]
    replica("CONFIG SET maxmemory 1 maxmemory-policy allkeys-random")
    assert (replica("KEYS d*"), replica("DBSIZE")) == ([], 3)
    replica("CONFIG SET maxmemory 0"), replica("REPLICAOF NO ONE")
    wait_until(lambda: replica("DBSIZE") == 2)


def test_messages_events_and_waiting_readers_work_on_a_replica(server, standby, master, replica):
    replica("CONFIG SET notify-keyspace-events E$")
    subscriber, reader = standby.wire(), standby.wire(1)
    (
        subscriber("SUBSCRIBE c"),
        subscriber("SUBSCRIBE __keyevent@1__:set"),
        subscriber("SSUBSCRIBE s"),
    )
    reader.send("XREAD BLOCK 0 STREAMS log 0")
    other = server.wire(1)
    other("SET a 1"), other("XADD log 1-1 f v"), other("SPUBLISH s first")
    for number in range(50):
        (master, other)[number % 2]("PUBLISH", "c", number)
    assert reader.read() == [[b"log", [[b"1-1", [b"f", b"v"]]]]]
    assert [subscriber.read()[2] for _ in range(52)] == [
        b"a",
        b"first",
        *(b"%d" % n for n in range(50)),
    ]


def test_a_replica_never_shows_half_of_a_transaction(server, master, replica):
    workload = Workload(server)
    with workload.running():
        for _ in range(150):
            replica("MULTI")
            for db, command in [
                (2, "GET count"),
                (3, "GET count"),
                (4, "EXISTS token"),
                (5, "EXISTS token"),
            ]:
                replica("SELECT", db), replica(command)
            _, two, _, three, _, here, _, there = replica("EXEC")
            assert two == three
            assert here + there == 1 or not int(two or 0)
    assert_same(master, replica)
    assert verify_atomicity(replica)["across"] > 0


def test_the_stream_keeps_the_order_of_acknowledged_writes(server):
    stream, writers = server.wire(), [server.wire(0), server.wire(1)]
    attach(stream)
    for number in range(200):
        writers[number % 2]("SET", "n", number)
    expected = [each for n in range(200) for each in (f"SELECT {n % 2}", f"SET n {n}")]
    assert streamed(stream, 400) == expected
    (
        writers[0]("MOVE n 2"),
        writers[1]("MULTI"),
        writers[1]("DEL n"),
        writers[1]("SET a 1"),
        writers[1]("EXEC"),
    )
    moved, transaction = streamed(stream, 6), streamed(stream, 5)
    assert (moved[0], moved[-2:]) == ("MULTI", ["DEL n", "EXEC"])
    assert transaction == ["MULTI", "SELECT 1", "DEL n", "SET a 1", "EXEC"]


def test_only_work_with_several_effects_is_streamed_as_a_transaction(make_server):
    server = make_server("--enable-debug-command", "local").start()
    master, stream = server.wire(), server.wire()
    assert master("DEBUG SET-ACTIVE-EXPIRE 0") == "OK"
    master("XADD s 1 f v"), master("XGROUP CREATE s g 0"), master("SET n 5 PX 1")
    attach(stream)
    master("MULTI"), master("SET a 1"), master("GET a"), master("EXEC")
    master("EVAL", "redis.call('GETSET', 'a', 2)", 0), master("GETDEL a"), master("GETDEL a")
    assert streamed(stream, 4) == ["SELECT 0", "SET a 1", "SET a 2", "DEL a"]
    master.send("SET b 1"), master.send("INCR n"), master.send("SET b 2")
    assert streamed(stream, 6) == ["SET b 1", "MULTI", "DEL n", "INCR n", "EXEC", "SET b 2"]
    master.send("XREADGROUP GROUP g c STREAMS s >")
    names = [command.split()[0] for command in iter(lambda: streamed(stream, 1)[0], "EXEC")]
    assert names[:3] == ["MULTI", "XGROUP", "XCLAIM"]


def test_transactions_that_follow_each_other_in_one_batch_are_each_streamed_whole(server, master):
    stream = server.wire()
    attach(stream)
    transaction = ["MULTI", "INCR a", "INCR b", "EXEC"]
    commands = ["SET c 1", *transaction * 3, "SET c 2", *transaction]
    master.socket.sendall(b"".join(encode(*command.split()) for command in commands))
    assert streamed(stream, 1 + len(commands)) == ["SELECT 0", *commands]


@pytest.mark.parametrize("is_script", [False, True])
def test_work_that_writes_only_on_another_worker_is_streamed_whole(server, master, is_script):
    stream = server.wire()
    attach(stream)
    commands = ["SELECT 1", "INCR a", "SELECT 3", "INCR b"]
    if is_script:
        master("EVAL", " ".join("redis.call('{}', '{}')".format(*c.split()) for c in commands), 0)
    else:
        master("MULTI"), [master(command) for command in commands], master("EXEC")
    master("SELECT 3"), master("SET c 1"), master("SET c 2")
    assert streamed(stream, 6) == ["MULTI", *commands, "EXEC"]
    assert streamed(stream, 2) == ["SET c 1", "SET c 2"]


def test_wait_counts_only_replicas_that_have_applied_the_writes(standby, master, replica):
    master("SELECT 1"), master("SET a 1")
    assert master("WAIT 1 0") == 1
    assert master("WAITAOF 1 1 0") == [1, 1]
    with stopped(pid_of(standby, "worker-1")):
        master("SET a 2")
        assert master("WAIT 1 50") == 0
        master("MULTI"), master("WAIT 1 0")
        assert master("EXEC") == [0]
        master("SELECT 0"), master("SET b 1")
        wait_until(lambda: replica("GET b"))
        master.send("WAIT 1 0")
    assert master.read() == 1


def test_a_full_sync_counts_for_waitaof_whatever_the_replicas_policy(server, standby, master):
    replica = standby.wire()
    replica("CONFIG SET appendfsync no"), master("SET a 1")
    master.send("WAITAOF 1 1 0")
    follow(replica, server.port)
    assert master.read() == [1, 1]
    master("SET a 2")
    assert master("WAITAOF 1 1 20")[1] == 0
    assert info(master, "memory")["mem_replication_backlog"] > 0


def test_a_replica_without_a_log_does_not_count_for_waitaof(master, replica):
    replica("CONFIG SET appendonly no")
    master("SET a 1")
    assert (master("WAIT 1 0"), master("WAITAOF 0 1 50")) == (1, [1, 0])


def test_min_replicas(server, standby, master):
    master("CONFIG SET min-replicas-to-write 1")
    assert master("SET a 1").text.startswith("NOREPLICAS")
    assert "NOREPLICAS" in master("EVAL", "return redis.call('set', 'a', 1)", 0).text
    assert master("GET a") is None
    follow(standby.wire(), server.port)
    wait_until(lambda: master("SET a 1") == "OK")
    standby.kill()
    wait_until(lambda: isinstance(master("SET a 1"), Error))


def test_stale_data_can_be_refused(server, replica):
    replica("CONFIG SET replica-serve-stale-data no")
    wait_until(lambda: replica("GET a") is None)
    server.kill()
    wait_until(lambda: isinstance(replica("GET a"), Error))
    assert replica("PING").text.startswith("MASTERDOWN")
    assert state(replica)["master_link_down_since_seconds"] >= 0


def test_a_transaction_is_refused_if_its_reads_have_become_stale(server, master, scripted):
    reader, watcher = server.wire(), server.wire()
    master("CONFIG SET replica-serve-stale-data no")
    reader("MULTI"), reader("GET a"), watcher("MULTI"), watcher("TIME")
    master("REPLICAOF", HOST, scripted.port)
    assert "because of: MASTERDOWN" in reader("EXEC").text
    assert len(watcher("EXEC")) == 1


def test_role_info_and_client_list(server, standby, master, replica):
    master("SET a 1"), master("WAIT 1 0")
    ((ip, port, _),) = master("ROLE")[2]
    assert (ip, int(port)) == (HOST.encode(), standby.port)
    assert replica("ROLE")[:4] == [b"slave", HOST.encode(), server.port, b"connected"]
    assert state(master)["slave0"].startswith(f"ip={HOST},port={standby.port},state=online,")
    assert state(replica)["slave_priority"] == 100
    assert b"flags=S" in master("CLIENT LIST TYPE replica")
    assert master("CLIENT KILL TYPE normal") == replica("CLIENT KILL TYPE normal") == 0
    assert replica("REPLICAOF", HOST, server.port) == "OK Already connected to specified master"
    assert replica("CLIENT KILL TYPE master") == 1
    wait_until(lambda: syncs(master) == (1, 1))


def test_sentinels_transaction_promotes_and_is_written_to_the_file(make_server, server, tmp_path):
    config = tmp_path / "shardkv.conf"
    config.write_text(f"replicaof {HOST} {server.port}\n")
    standby = make_server()
    standby.program = [*standby.program, config]
    replica = standby.start().wire()
    wait_until(lambda: is_linked(replica))
    history = state(replica)["master_replid"]
    for command in ("MULTI", "SLAVEOF NO ONE", "CONFIG REWRITE", "CLIENT KILL TYPE normal"):
        replica(command)
    assert replica("EXEC") == ["OK", "OK", 0]
    wait_until(lambda: replica("SET a 1") == "OK")
    assert state(replica)["master_replid2"] == history
    assert "replicaof" not in config.read_text()


def test_failover_loses_no_write(server, standby, master, replica):
    workload = Workload(server)
    with workload.running():
        workload.wait_for(20)
        assert master("FAILOVER", "TO", HOST, standby.port) == "OK"
        wait_until(lambda: is_linked(master))
    workload.verify(replica)
    assert_same(replica, master)
    assert syncs(replica) == (0, 1)
    assert state(master)["master_failover_state"] == "no-failover"


@pytest.mark.parametrize("ending", ["timeout", "abort"])
def test_a_failover_that_ends_early_leaves_a_master(standby, server, master, replica, ending):
    writer = server.wire()
    with stopped(pid_of(standby, "replicator")):
        master("SET a 1")
        assert master("FAILOVER TIMEOUT 100" if ending == "timeout" else "FAILOVER") == "OK"
        writer.send("SET a 2")
        if ending == "abort":
            assert state(master)["master_failover_state"] == "waiting-for-sync"
            assert master("REPLICAOF NO ONE").text.endswith("while failing over.")
            assert master("FAILOVER ABORT") == "OK"
        assert writer.read() == "OK"
    assert_same(master, replica)


def test_resetstat_forgets_the_syncs(server, master):
    attach(server.wire())
    assert syncs(master) == (1, 0)
    master("CONFIG RESETSTAT")
    assert syncs(master) == (0, 0)


def test_a_refused_failover_costs_no_full_sync(master, replica):
    master("SET a 1"), replica("ACL SETUSER default -psync")
    assert master("FAILOVER") == "OK"
    wait_until(lambda: state(master)["master_failover_state"] == "no-failover")
    replica("ACL SETUSER default +psync")
    assert master("SET a 2") == "OK"
    assert_same(master, replica)
    assert syncs(master) == (1, 1)


def test_a_stop_that_does_not_wait_adds_nothing_to_the_stream(server, master):
    stream = server.wire()
    attach(stream)
    master("SET a 1"), master.send("SHUTDOWN NOW")
    assert server.process.wait(30) == 0
    assert b"GETACK" not in stream.stream.read()


def test_a_stop_waits_for_replicas_and_can_be_aborted(server, standby, master, replica):
    admin = server.wire()
    with stopped(pid_of(standby, "replicator")):
        master("SET a 1")
        master.send("SHUTDOWN")
        wait_until(lambda: admin("SHUTDOWN ABORT") == "OK")
        assert master.read().text.startswith("ERR Errors trying to SHUTDOWN")
        master("SET a 2")
        master.send("SHUTDOWN")
    assert server.process.wait(30) == 0
    assert replica("GET a") == b"2"

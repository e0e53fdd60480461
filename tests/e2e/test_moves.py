"""Moving dbs between running workers. Kills at every step are in tests/simulation."""

import os
import random
import signal
import subprocess
import threading

import pytest

from support.datasets import dataset, populate
from support.disks import (
    info,
    kill_worker,
    limit_file_size,
    manifest_of,
    shard_info,
    wait_for_jobs,
    wait_for_worker,
)
from support.listening import is_answered, pushes, resp3, settle
from support.moving import SlowMove, move, move_tenant, worker_of
from support.processes import SHARDKV, free_port, wait_until
from support.replication import assert_same, follow, syncs
from support.resp import Error, encode
from support.usage import stopped


def fill(wire, count, size=10):
    wire.socket.sendall(b"".join(encode("SET", f"key:{n}", "v" * size) for n in range(count)))
    assert [wire.read() for _ in range(count)] == ["OK"] * count


def blocked(wire, count):
    wait_until(lambda: info(wire, "clients")["blocked_clients"] == count)


class Counting:
    """Clients that increment a counter each, and check every reply, until the block ends."""

    def __init__(self, *wires):
        self.counts = [0] * len(wires)
        self._wrong = []
        self._stop = threading.Event()
        self._threads = [threading.Thread(target=self._run, args=each) for each in enumerate(wires)]

    def __enter__(self):
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *failure):
        self._stop.set()
        for thread in self._threads:
            thread.join()
        assert not self._wrong

    def wait_for_more(self):
        before = self.counts.copy()
        wait_until(lambda: self._wrong or all(map(int.__lt__, before, self.counts)))

    def _run(self, number, wire):
        try:
            while not self._stop.is_set():
                wire.socket.sendall(encode("INCR", f"count:{number}") * 8)
                for _ in range(8):
                    self.counts[number] += 1
                    assert (reply := wire.read()) == self.counts[number], reply
        except Exception as error:
            self._wrong.append(error)


def test_every_type_moves_and_survives_kills(server):
    wire = server.wire()
    populate(wire, random.Random(1), dbs=(1, 1, 3), sizes=(7, 200))
    before = dataset(wire)
    assert wire("SAVE") == "OK"
    move(wire, 1, 0)
    assert worker_of(server, 1) == 0
    assert dataset(wire) == before
    wire("SELECT 0")
    wait_for_worker(wire, 1, kill_worker(wire, 1))
    assert dataset(wire) == before
    server.kill()
    checked = subprocess.run([*SHARDKV, "check", server.directory], capture_output=True)
    assert checked.returncode == 0, checked
    assert dataset(server.start("--db-shard", 1, 0).wire()) == before


def test_writers_notice_nothing_and_replicas_need_no_resync(make_server):
    master, replica = make_server().start(), make_server().start()
    admin, follower = master.wire(), replica.wire()
    fill(master.wire(1), 50)
    follow(follower, master.port)
    with Counting(master.wire(1), master.wire(1), master.wire(3), master.wire(2)) as counting:
        for wire, worker in [(admin, 0), (follower, 0), (admin, 1), (follower, 1), (follower, 0)]:
            counting.wait_for_more()
            move(wire, 1, worker)
        counting.wait_for_more()
    assert_same(admin, follower)
    replica.kill()
    follower = replica.start("--db-shard", 1, 0, "--replicaof", "127.0.0.1", master.port).wire()
    assert_same(admin, follower)
    assert syncs(admin)[0] == 1


def test_a_tenant_that_follows_a_master_moves_without_a_resync(make_server):
    master, replica = make_server().start(), make_server().start()
    admin = replica.wire()
    url = f"replicaof=redis://127.0.0.1:{master.port}"
    assert admin("TENANT", "SET", "shop", "password=shop-secret", "worker=0", url) == "OK"
    shop = replica.login("shop")
    wait_until(lambda: info(shop, "replication")["master_link_status"] == "up")
    with Counting(master.wire(1)) as counting:
        for worker in (1, 0, 1):
            counting.wait_for_more()
            move_tenant(admin, "shop", worker)
    assert_same(master.wire(), shop)
    assert syncs(master.wire())[0] == 1


def test_the_tail_has_swaps_flushes_and_transactions(server):
    wire, other = server.wire(1), server.wire(3)
    fill(wire, 200)
    other("RPUSH list a b")
    slow = SlowMove(server, 1, 0)
    assert wire("SWAPDB 1 3") == "OK"
    assert other("MOVE key:7 1") == 1
    for command in ["MULTI", "LPOP list", "SELECT 0", "SET zero 0", "SELECT 1", "EXEC"]:
        wire(command)
    assert slow.finish() == "OK"
    for _ in range(2):
        assert sorted(wire("KEYS *")) == [b"key:7", b"list"]
        assert (wire("LRANGE list 0 -1"), other("DBSIZE")) == ([b"b"], 199)
        server.kill()
        wire, other = server.start("--db-shard", 1, 0).wire(1), server.wire(3)


def test_blocked_clients_keep_their_order_and_their_positions(server):
    admin, wire = server.wire(), server.wire(1)
    wire("XADD stream 1-1 old entry")
    reader, poppers = server.wire(1), [server.wire(1) for _ in range(3)]
    for count, popper in enumerate(poppers, 1):
        popper.send("BLPOP list 0")
        blocked(admin, count)
    reader.send("XREAD BLOCK 0 STREAMS stream $")
    blocked(admin, 4)
    move(admin, 1, 0)
    assert wire("XADD stream 2-1 new entry") == b"2-1"
    assert reader.read() == [[b"stream", [[b"2-1", [b"new", b"entry"]]]]]
    wait_until(lambda: admin("CLIENT LIST").count(b"flags=b") == 3)
    wait_for_worker(admin, 1, kill_worker(admin, 1))  # It has none of them any more.
    wire("RPUSH list a b c")
    assert [popper.read()[1] for popper in poppers] == [b"a", b"b", b"c"]


def test_a_blocked_client_keeps_its_deadline(server):
    """If each move began its wait again, it would never end."""
    admin, popper = server.wire(), server.wire(1)
    popper.send("BLPOP list 0.7")
    for count in range(2000):
        move(admin, 1, count % 2)
        if is_answered(popper):
            break
    assert is_answered(popper)
    assert popper.read() is None
    popper.send("BLPOP list 0")
    blocked(admin, 1)


def test_watches_transactions_tracking_and_cursors_carry_on(server):
    admin, wire = server.wire(), settle(server.wire(1))
    fill(wire, 500)
    intact, spoiled_before, spoiled_after = (settle(server.wire(1)) for _ in range(3))
    for number, watcher in enumerate([intact, spoiled_before, spoiled_after]):
        assert watcher(f"WATCH key:{number}") == watcher("MULTI") == "OK"
        assert watcher("INCR runs") == "QUEUED"
    wire("SET key:1 changed")
    cache = resp3(server, 1)
    cache("CLIENT TRACKING on")
    cache("GET key:2")
    admin("CONFIG SET notify-keyspace-events K$")
    cache.send("SUBSCRIBE __keyspace@1__:key:3")
    cache.read()
    cursor, keys = wire("SCAN 0 COUNT 200")
    hits = info(admin, "stats")["keyspace_hits"]

    move(admin, 1, 0)
    assert info(admin, "stats")["keyspace_hits"] == hits
    assert pushes(cache) == []
    wire("MSET key:2 changed key:3 changed")
    assert pushes(cache) == [
        [b"invalidate", [b"key:2"]],
        [b"message", b"__keyspace@1__:key:3", b"set"],
    ]
    assert [each("EXEC") for each in (intact, spoiled_before, spoiled_after)] == [[1], None, None]
    while cursor != b"0":
        cursor, more = wire("SCAN", cursor, "COUNT", 200)
        keys += more
    assert {b"key:%d" % number for number in range(500)} <= set(keys)


def test_a_tenant_takes_its_code_counters_and_limits_along(server):
    admin = server.wire()
    assert admin("TENANT SET shop password=shop-secret worker=1 maxmemory=1mb") == "OK"
    shop = settle(server.login("shop"))
    sha = shop("SCRIPT", "LOAD", "return redis.call('INCR', 'n')")
    shop("FUNCTION", "LOAD", "#!lua name=lib\nredis.register_function('f',function() return 7 end)")
    assert shop("EVALSHA", sha, 0) == 1
    shop("SELECT 5")
    shop("SET five 5 EX 1000")
    move_tenant(admin, "shop", 0)
    assert info(shop, "commandstats")["cmdstat_set"].startswith("calls=1,")
    assert info(admin, "commandstats")["cmdstat_set"].startswith("calls=1,")
    wait_for_worker(admin, 1, kill_worker(admin, 1))
    assert 0 < shop("TTL five") <= 1000
    assert shop("SWAPDB 0 5") == "OK"
    assert (shop("EVALSHA", sha, 0), shop("FCALL f 0")) == (2, 7)
    shop("SET", "large", "x" * 2_000_000)
    assert shop("SET more 1").text.startswith("OOM")


def test_a_cache_remembers_which_keys_are_used(make_server):
    server = make_server("--maxmemory-policy", "allkeys-lfu", "--lfu-decay-time", 0).start()
    wire = server.wire(1)
    fill(wire, 1000)
    wire("RESTORE", "hot", 0, wire("DUMP key:1"), "FREQ", 200)
    move(wire, 1, 0)
    assert (wire("OBJECT FREQ hot"), wire("OBJECT FREQ key:2")) == (200, 5)


def test_with_the_log_off_a_moved_db_is_on_exactly_one_worker(make_server):
    server = make_server("--appendonly", "no", "--save", "").start()
    admin, wire = server.wire(3), server.wire(1)
    wire("SET saved 1")
    assert admin("SAVE") == "OK"
    wire("SET moved 1")
    move(admin, 1, 0)
    wait_for_worker(admin, 0, kill_worker(admin, 0))
    assert sorted(server.wire(1)("KEYS *")) == [b"moved", b"saved"]
    server.kill()
    wire = server.start("--db-shard", 1, 0).wire(1)
    assert wire("KEYS *") == [b"saved"]
    move(wire, 1, 1)
    wire("SET later 1")
    assert wire("SAVE") == "OK"
    assert not manifest_of(server.directory).saved_in
    server.kill()
    assert sorted(server.start().wire(1)("KEYS *")) == [b"later", b"saved"]


def test_with_the_log_off_a_flush_after_a_move_is_durable(make_server):
    server = make_server("--appendonly", "no", "--save", "3600 1").start()
    admin = server.wire()
    assert admin("TENANT SET shop password=shop-secret worker=1") == "OK"
    shop = server.login("shop")
    shop("SET key 1")
    assert admin("SAVE") == "OK"
    move_tenant(admin, "shop", 0)
    assert shop("FLUSHALL") == "OK"
    server.kill()
    assert server.start().login("shop")("DBSIZE") == 0


def test_a_db_that_is_never_on_disk_stays_off_it(make_server):
    server = make_server("--db-appendfsync", 1, "off").start()
    wire = server.wire(1)
    wire("SET key a-secret")
    move(wire, 1, 0)
    assert wire("APPEND key a-secret") == 16
    files = [path for path in server.directory.rglob("*") if path.is_file()]
    assert not any(b"a-secret" in path.read_bytes() for path in files)


def test_jobs_and_backups_wait_for_a_move(server):
    admin, wire, saver = server.wire(), server.wire(1), server.wire()
    fill(wire, 200)
    slow = SlowMove(server, 1, 0)
    admin("BGREWRITEAOF")
    saver.send("SAVE")
    wire("SET late 1")
    assert slow.finish() == saver.read() == "OK"
    wait_for_jobs(admin)
    server.kill()
    assert server.start("--db-shard", 1, 0).wire(1)("DBSIZE") == 201


def test_a_move_behind_a_stalled_save_does_not_hold_up_tenants(make_server):
    server = make_server("--workers", 3).start()
    admin, saver, asker = (server.wire() for _ in range(3))
    assert admin("TENANT SET shop password=shop-secret worker=0") == "OK"
    shop = server.login("shop")
    with stopped(int(shard_info(admin, 2)["pid"])):
        saver.send("BGSAVE")
        wait_until(lambda: info(admin, "persistence")["rdb_bgsave_in_progress"])
        asker.send("CONFIG", "SET", "db-shard", "1 0")
        wait_until(lambda: "switching" in info(admin, "shards").get("move0", ""))
        assert shop("CONFIG SET notify-keyspace-events KEA") == "OK"
    assert asker.read() == "OK"


def test_writers_that_outrun_a_move_wait_and_their_neighbours_do_not(server):
    admin, wire, neighbour = server.wire(), server.wire(1), server.wire(3)
    fill(wire, 200)
    slow = SlowMove(server, 1, 0)
    assert wire("SET", "large", bytes(17 << 20)) == "OK"
    wire.send("SET next 1")
    blocked(admin, 1)
    assert (neighbour("INCR n"), server.wire(1)("EXISTS large next")) == (1, 1)
    assert slow.finish() == wire.read() == "OK"
    assert wire("STRLEN large") == 17 << 20


@pytest.mark.parametrize("victim", [0, 1])
def test_a_move_fails_if_a_worker_dies(make_server, victim):
    server = make_server("--workers", 3).start()
    admin = server.wire(2)
    fill(server.wire(1), 200)
    slow = SlowMove(server, 1, 0)
    restarts = kill_worker(admin, victim)
    wait_for_worker(admin, victim, restarts)
    assert isinstance(slow.finish(), Error)
    assert (worker_of(server, 1), server.wire(1)("DBSIZE")) == (1, 200)
    move(admin, 1, 0)
    assert server.wire(1)("DBSIZE") == 200


def test_a_move_that_the_targets_log_has_no_room_for_is_refused(server):
    admin, wire = server.wire(), server.wire(1)
    wire("SET", "large", bytes(20 << 20))
    limit_file_size(admin, 0, 10 << 20)
    assert "its log has no room" in admin("CONFIG", "SET", "db-shard", "1 0").text
    assert (worker_of(server, 1), wire("EXISTS large"), admin("SET key 1")) == (1, 1, "OK")


def test_a_tenants_port_and_its_own_replica_carry_on(make_server):
    master, replica, port = make_server().start(), make_server().start(), free_port()
    admin, follower = master.wire(), replica.wire()
    assert admin("TENANT", "SET", "shop", f"port={port}", "worker=0") == "OK"
    follow(follower, port)
    with Counting(master.wire(port=port)) as counting:
        for worker in (1, 0, 1):
            counting.wait_for_more()
            move_tenant(admin, "shop", worker)
        counting.wait_for_more()
    shop = master.wire(port=port)
    assert_same(shop, follower)
    assert syncs(shop)[0] == 1


def test_a_backup_and_a_restore_that_waited_for_a_move_find_the_db(server, tmp_path):
    wire, file = server.wire(1), tmp_path / "one.rdb"
    fill(wire, 200)

    def begin(tool, *words):
        flags = ["-h", "127.0.0.1", "-p", str(server.port), "--db", "1"]
        return subprocess.Popen([*SHARDKV, tool, *flags, *words, file])

    slow = SlowMove(server, 1, 0)
    with begin("backup") as backup:
        wait_until(lambda: b"cmd=dumpdb" in wire("CLIENT LIST"))
        assert slow.finish() == "OK"
    assert backup.returncode == 0
    wire("SET later 1")
    slow = SlowMove(server, 1, 1)
    with begin("restore", "--replace") as restore:
        wait_until(lambda: b"cmd=restoredb" in wire("CLIENT LIST"))
        assert slow.finish() == "OK"
    assert (restore.returncode, wire("DBSIZE"), wire("EXISTS later")) == (0, 200, 0)


def test_a_stop_beside_a_stuck_target_keeps_a_db_that_moved_without_the_log(make_server):
    server = make_server("--appendonly", "no", "--save", "3600 1").start()
    admin, wire = server.wire(3), server.wire(1)
    wire("SET saved 1")
    assert admin("SAVE") == "OK"
    wire("SET moved 1")
    move(admin, 1, 0)
    os.kill(int(shard_info(admin, 0)["pid"]), signal.SIGSTOP)
    server.process.terminate()
    wait_until(lambda: "waiting to save" in server.log())
    server.kill()
    assert sorted(server.start().wire(1)("KEYS *")) == [b"moved", b"saved"]


def test_a_stop_beside_a_stuck_source_publishes_a_moved_db_once(make_server):
    server = make_server("--appendonly", "no", "--save", "3600 1").start()
    admin, wire = server.wire(), server.wire(1)
    wire("MSET kept 1 deleted 1")
    assert admin("SAVE") == "OK"
    move(admin, 1, 0)
    wire("DEL deleted")
    os.kill(int(shard_info(admin, 1)["pid"]), signal.SIGSTOP)
    server.process.terminate()
    wait_until(lambda: "waiting to save" in server.log())
    server.kill()
    check = [*SHARDKV, "check", server.directory / "dump.rdb"]
    assert b"db 1: 1 key\n" in subprocess.run(check, capture_output=True).stdout


def test_the_client_that_asks_for_a_move_follows_its_own_db(server):
    wire, admin = settle(server.wire(1)), server.wire()
    pid = shard_info(admin, 1)["pid"]
    own = os.listdir(f"/proc/{pid}/fd")
    move(wire, 1, 0)
    wait_until(lambda: len(os.listdir(f"/proc/{pid}/fd")) < len(own))
    assert wire("INCR n") == 1

"""Client-side caching, across workers."""

import os
import signal

import pytest
from redis.cache import CacheConfig

from support.listening import (
    EVERYTHING,
    figure,
    proxy_pid,
    pushes,
    resp3,
    settle,
    unsettle,
    wait_for_close,
    worker_pid,
)
from support.processes import wait_until
from support.usage import stopped


@pytest.fixture
def server(reused_server):
    return reused_server


def relayed_tracker(server, options="", db=0):
    wire = unsettle(resp3(server, db))
    assert wire(f"CLIENT TRACKING on {options}") == "OK"
    return wire


def lent_tracker(server, options="", db=0):
    wire = resp3(server, db)
    assert wire(f"CLIENT TRACKING on {options}") == "OK"
    return settle(wire)


@pytest.fixture(params=[relayed_tracker, lent_tracker], ids=["relayed", "lent"])
def tracker(request):
    return request.param


def invalidated(wire):
    return [keys for _, keys in pushes(wire)]


def test_a_key_that_was_read_is_invalidated_once(server, tracker):
    reader, writer = tracker(server, db=1), server.wire(1)
    reader("MGET a b")
    assert [figure(writer, f"tracking_{name}") for name in ("clients", "total_keys")] == ["1", "2"]
    for command in ["SET a 1", "SET a 2", "SET unread 1"]:
        writer(command)
    server.wire(3)("SET b 1")
    assert invalidated(reader) == [[b"a"]]


def test_reads_count_in_scripts_and_in_transactions_across_workers(server, tracker):
    reader = tracker(server)
    reader("EVAL_RO", "redis.call('get', 'read')", 1, "declared")
    for command in ["MULTI", "GET own", "SET own 1", "SELECT 1", "GET far"]:
        reader(command)
    assert reader("EXEC") == [None, "OK", "OK", None]
    server.wire()("MSET read 1 declared 1")
    server.wire(1)("SET far 1")
    assert invalidated(reader) == [[b"own"], [b"read"], [b"far"]]


def test_a_woken_command_is_answered_before_its_own_invalidation(server, tracker):
    reader, writer = tracker(server), server.wire()
    reader("LLEN to")
    reader.send("BLMOVE from to LEFT LEFT 0")
    wait_until(lambda: figure(writer, "blocked_clients") == "1")
    writer("RPUSH from x")
    assert [reader.read(), reader.read()] == [b"x", [b"invalidate", [b"to"]]]


@pytest.mark.parametrize(
    ("mode", "answer", "key"), [("OPTIN", "yes", b"a"), ("OPTOUT", "no", b"b")]
)
def test_caching_holds_for_one_command(server, mode, answer, key, tracker):
    reader = tracker(server, mode)
    for command in [f"CLIENT CACHING {answer}", "GET a", "GET b"]:
        reader(command)
    server.wire()("MSET a 1 b 1")
    assert invalidated(reader) == [[key]]


def test_noloop_hides_own_writes_but_not_expiry(server, tracker):
    reader = tracker(server, "NOLOOP")
    for command in ["GET a", "SET a 1", "MULTI", "SET b 1 PX 1", "GET b", "EXEC"]:
        reader(command)
    assert reader.read() == [b"invalidate", [b"b"]]
    assert invalidated(reader) == []


@pytest.mark.parametrize("command", ["COPY k k DB 1", "MOVE k 1"])
def test_noloop_hears_of_a_key_that_arrives_from_another_worker(server, command, tracker):
    reader, writer = tracker(server, "NOLOOP", db=1), server.wire(0)
    writer("SET k v")
    reader("GET k")
    assert writer(command) == 1
    assert invalidated(reader) == [[b"k"]]


def test_broadcast_groups_keys_by_prefix(server):
    reader = relayed_tracker(server, "BCAST PREFIX a: PREFIX b: NOLOOP")
    server.wire(1)("MSET b:1 x a:2 x c:1 x a:1 x")
    assert invalidated(reader) == [[b"a:1", b"a:2"], [b"b:1"]]
    reader("SET a:own x")
    assert invalidated(reader) == []
    assert "overlaps with an existing" in reader("CLIENT TRACKING on BCAST PREFIX a").text
    assert reader("CLIENT TRACKINGINFO") == {
        b"flags": {b"on", b"bcast", b"noloop"},
        b"redirect": 0,
        b"prefixes": [b"a:", b"b:"],
    }


@pytest.mark.parametrize("command", ["FLUSHDB", "FLUSHALL"])
def test_a_flush_is_announced_once(server, command, tracker):
    reader, writer = tracker(server, db=1), server.wire(1)
    reader("GET a")
    writer(command)
    writer("SET a 1")
    assert invalidated(reader) == [None]


def test_redirection_to_a_subscriber_and_to_a_lent_client(server, tracker):
    subscriber, lodger, writer = server.wire(), settle(server.wire(1)), server.wire()
    ids = [subscriber("CLIENT ID"), lodger("HELLO 3")[b"id"]]
    subscriber("SUBSCRIBE __redis__:invalidate")
    readers = [tracker(server, f"REDIRECT {each}") for each in ids]
    assert [(wire("GET k"), wire("CLIENT GETREDIR"))[1] for wire in readers] == ids
    writer("SET k 1")
    assert subscriber.read() == [b"message", b"__redis__:invalidate", [b"k"]]
    assert lodger.read() == [b"invalidate", [b"k"]]
    assert subscriber("QUIT") == "OK"
    readers[0]("GET k")
    writer("SET k 2")
    assert pushes(readers[0]) == [[b"tracking-redir-broken", ids[0]]]


def test_the_oldest_keys_go_when_the_table_is_full(server, tracker):
    reader, admin = tracker(server), server.wire()
    admin("CONFIG SET tracking-table-max-keys 2")
    reader("MGET a b c")
    assert invalidated(reader) == [[b"a"]]
    admin("CONFIG SET tracking-table-max-keys 1")
    assert reader.read() == [b"invalidate", [b"b"]]


def test_an_eviction_is_announced_before_the_next_reply(make_server, tracker):
    flags = ("--db-maxmemory", 0, "100kb", "--db-maxmemory-policy", 0, "volatile-random")
    reader = tracker(make_server(*flags).start())
    for command in ["SET cached 1 EX 1000", "GET cached", "SETBIT large 2000000 1"]:
        reader(command)
    assert [reader("GET cached"), reader.read()] == [[b"invalidate", [b"cached"]], None]


def test_a_confined_user_is_told_no_key_of_another_db(server):
    admin, confined = server.wire(), resp3(server, 1)
    admin("ACL", "SETUSER", "u", *EVERYTHING, "db=1")
    confined("AUTH u x")
    confined("CLIENT TRACKING on BCAST")
    admin("SET secret 1")
    admin("FLUSHDB")
    server.wire(1)("SET own 1")
    assert invalidated(confined) == [[b"own"]]


def test_a_tracker_that_logs_in_again_hears_of_its_new_users_dbs(server):
    admin, reader = server.wire(), resp3(server, 1)
    admin("ACL", "SETUSER", "u", *EVERYTHING, "db=1")
    admin("ACL", "SETUSER", "all", *EVERYTHING)
    assert reader("AUTH u x") == reader("CLIENT TRACKING on") == "OK"
    assert settle(reader)("AUTH all x") == "OK"
    for command in ["MULTI", "SELECT 0", "GET far", "SELECT 1", "EXEC"]:
        reader(command)
    admin("SET far 1")
    assert invalidated(reader) == [[b"far"]]


def test_the_cache_of_redis_py_stays_right(server):
    writer = server.wire(1)
    with server.client(1, protocol=3, cache_config=CacheConfig()) as cached:
        writer("SET k old")
        assert cached.get("k") == cached.get("k") == b"old"
        assert figure(writer, "keyspace_hits") == "1"
        writer("SET k new")
        wait_until(lambda: cached.get("k") == b"new")
        writer("FLUSHDB")
        wait_until(lambda: cached.get("k") is None)


def test_caches_are_emptied_when_a_worker_dies(make_server):
    reader = relayed_tracker(make_server().start(), db=1)
    reader("GET k")
    os.kill(worker_pid(reader, 1), signal.SIGKILL)
    assert reader.read() == [b"invalidate", None]


def test_a_lent_tracker_needs_no_proxy_for_its_own_workers_keys(server):
    reader, writer = lent_tracker(server), settle(server.wire())
    with stopped(proxy_pid(writer)):
        reader("MGET a b")
        writer("SET a 1")
        assert reader.read() == [b"invalidate", [b"a"]]
        reader.socket.sendall(b"SET b 1\r\nPING\r\n")
        assert [reader.read() for _ in range(3)] == ["OK", [b"invalidate", [b"b"]], "PONG"]
    assert b" flags=t " in (info := reader("CLIENT INFO")) and b" redir=0 " in info


def test_another_workers_push_precedes_later_pushes_and_replies(server):
    reader, near, far = lent_tracker(server), settle(server.wire()), settle(server.wire(1))
    for command in ["MULTI", "GET near", "SELECT 1", "GET far", "SELECT 0", "EXEC"]:
        reader(command)
    with stopped(proxy_pid(near)):
        far("SET far 1")
        near("SET near 1")
        reader.send("PING")
        near("PING"), near("PING")  # By now the worker has read the reader's request.
    expected = [[b"invalidate", [b"far"]], [b"invalidate", [b"near"]], "PONG"]
    assert [reader.read() for _ in expected] == expected


def test_a_flush_on_another_worker_precedes_the_next_reply(server):
    reader, near, far = lent_tracker(server), settle(server.wire()), settle(server.wire(1))
    with stopped(proxy_pid(near)):
        far("FLUSHDB")
        reader.send("PING")
        near("PING"), near("PING")
    assert [reader.read(), reader.read()] == [[b"invalidate", None], "PONG"]


def test_its_own_flush_is_announced_before_its_next_reply(server, tracker):
    reader = tracker(server)
    reader.socket.sendall(b"FLUSHDB\r\nPING\r\n")
    replies = [reader.read() for _ in range(3)]
    assert replies[0] == "OK" and [b"invalidate", None] in replies
    if tracker is lent_tracker:  # A relayed batch's replies stay together.
        assert replies[2] == "PONG"


def test_a_blocked_tracker_gets_pushes_from_every_worker(server, tracker):
    reader, near, far = tracker(server), server.wire(), server.wire(1)
    reader("GET k")
    reader.send("BLPOP q 0")
    wait_until(lambda: figure(near, "blocked_clients") == "1")
    near("SET k 1")
    assert reader.read() == [b"invalidate", [b"k"]]
    far("FLUSHDB")
    assert reader.read() == [b"invalidate", None]
    near("RPUSH q job")
    assert reader.read() == [b"q", b"job"]


def test_no_invalidation_is_lost_or_reordered_as_the_socket_moves(server):
    reader, writer = resp3(server), server.wire()
    reader("CLIENT TRACKING on")
    for number in range(80):
        keys = [b"a%d" % number, b"b%d" % number]
        assert reader("MGET", *keys) == [None, None]
        writer.socket.sendall(b"SET %b 1\r\nSET %b 1\r\n" % tuple(keys))
        reader.send("CLIENT GETREDIR" if number in (5, 20) else "DBSIZE")
        seen = []
        while not isinstance(reply := reader.read(), int):
            seen.append(reply[1])
        assert [writer.read(), writer.read()] == ["OK", "OK"]
        assert seen + invalidated(reader) == [[key] for key in keys]


def test_a_stopped_worker_delays_no_invalidation_from_another(server):
    reader, writer = lent_tracker(server, db=1), server.wire(1)
    for command in ["GET k", "SELECT 0", *["DBSIZE"] * 20]:
        reader(command)
    with stopped(worker_pid(writer, 0)):
        writer("SET k 1")
        assert reader.read() == [b"invalidate", [b"k"]]


def test_a_lent_tracker_is_closed_when_the_proxy_dies(make_server):
    server = make_server().start()
    reader, plain = lent_tracker(server), settle(server.wire())
    os.kill(proxy_pid(plain), signal.SIGKILL)
    wait_for_close(reader)
    assert plain("SET k 1") == "OK"

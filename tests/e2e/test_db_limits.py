"""Several applications on one server, each in its own db."""

import os

import pytest

from support.processes import wait_until
from support.resp import Error, encode

NO_DB = Error("NOPERM No permissions to access database")
OOM = Error("OOM command not allowed when used memory > 'maxmemory'.")


def flags(text):
    return text.split()


def log_in(server, user, password, db):
    wire = server.wire()
    assert wire("AUTH", user, password) == "OK"
    assert wire("SELECT", db) == "OK"
    wait_until(lambda: wire("PING") == "PONG")  # only a user who has logged in sees LOADING
    return wire


def fill(wire, prefix, count):
    """The distinct replies to that many writes of a kilobyte that does not compress."""
    replies = set()
    for start in range(0, count, 100):
        batch = [encode("SET", f"{prefix}{n}", os.urandom(1000)) for n in range(start, start + 100)]
        wire.socket.sendall(b"".join(batch))
        replies.update(wire.read() for _ in batch)
    return replies


def is_closed(wire):
    try:
        wire.read()
    except ConnectionError:
        return True
    return False


def denials(wire):
    return [dict(zip(entry[::2], entry[1::2], strict=True)) for entry in wire("ACL LOG")]


@pytest.fixture(params=[1, 2], ids="{}-workers".format)
def scene(request, make_server):
    """A queue on db 0 that must lose nothing, next to a cache on db 1."""
    settings = flags("""
        --db-maxmemory-policy 0 noeviction
        --db-maxmemory 1 1mb --db-maxmemory-policy 1 allkeys-lru
        --user default off
        --user celery on >queue-secret db=0 ~* &* +@all -@admin
        --user cache on >cache-secret db=1 ~* +@all -@admin
    """)
    return make_server("--workers", request.param, *settings).start()


def test_a_cache_fills_up_and_the_queue_loses_no_job(scene):
    queue = log_in(scene, "celery", "queue-secret", 0)
    cache = log_in(scene, "cache", "cache-secret", 1)
    jobs = [b"job %d" % number for number in range(500)]
    assert queue("RPUSH", "celery", *jobs) == 500
    assert fill(cache, "page:", 5000) == {"OK"}
    kept = cache("DBSIZE")
    assert 800 < kept < 1100
    assert queue("LRANGE celery 0 -1") == jobs

    scene.kill()
    scene.start()
    assert log_in(scene, "celery", "queue-secret", 0)("LRANGE celery 0 -1") == jobs
    assert log_in(scene, "cache", "cache-secret", 1)("DBSIZE") <= kept
    assert "secret" not in scene.log()


def test_a_tenant_reaches_no_other_db(scene):
    log_in(scene, "cache", "cache-secret", 1)
    assert scene.wire()("GET k") == Error("NOAUTH Authentication required.")
    cache = scene.wire()
    assert cache("AUTH cache queue-secret").text.startswith("WRONGPASS")
    assert cache("AUTH cache cache-secret") == "OK"
    assert cache("LLEN celery") == NO_DB
    assert cache("SELECT 1") == cache("SET k v") == "OK"
    for line in ("SELECT 0", "MOVE k 0", "COPY k k DB 0", "SWAPDB 1 0", "FLUSHALL"):
        assert cache(line) == NO_DB, line
        assert "No permissions" in cache("EVAL", "redis.call(unpack(ARGV))", 0, *line.split()).text


def test_an_idle_cache_gives_way_to_a_queue_on_another_worker(make_server):
    limits = "--maxmemory 2mb --maxmemory-policy allkeys-lru --db-maxmemory-policy 0 noeviction"
    server = make_server(*flags(limits)).start()
    queue, cache = server.wire(0), server.wire(1)
    assert fill(cache, "page:", 3000) == {"OK"}
    assert fill(queue, "job:", 1500) == {"OK"}
    wait_until(lambda: cache("DBSIZE") < 500)
    assert OOM in fill(queue, "more:", 1000)
    wait_until(lambda: cache("DBSIZE") == 0)
    assert queue("EXISTS", *[f"job:{n}" for n in range(1500)]) == 1500


def test_a_full_db_takes_nothing_from_another_worker(make_server):
    server = make_server(*flags("--db-maxmemory 1 100kb")).start()
    other, full = server.wire(0), server.wire(1)
    assert OOM in fill(full, "k", 200)
    assert other("SET k v") == "OK"
    assert other("MOVE k 1") == other("COPY k k DB 1") == OOM
    assert other("GET k") == b"v"


def test_changes_to_a_user_apply_at_once_on_every_worker(server):
    admin = server.wire()
    assert admin("ACL SETUSER u on >pw ~* +@all") == "OK"
    wires = [log_in(server, "u", "pw", db) for db in (0, 1)]
    assert [wire("SET k v") for wire in wires] == ["OK", "OK"]
    assert admin("ACL SETUSER u -set") == "OK"
    assert all(wire("SET k v").text.startswith("NOPERM") for wire in wires)
    [entry] = denials(admin)
    assert (entry[b"count"], entry[b"object"], entry[b"username"]) == (2, b"set", b"u")

    assert admin("ACL SETUSER u +set +nosuch").text.startswith("ERR Error in ACL SETUSER")
    assert admin("ACL DRYRUN u SET k v") == b"User u has no permissions to run the 'set' command"
    wires[1].send("BLPOP q 0")
    wait_until(lambda: b"blocked_clients:1" in admin("INFO clients"))
    assert admin("ACL DELUSER u") == 1
    assert all(is_closed(wire) for wire in wires)


def test_a_user_who_deletes_itself_gets_the_reply(server):
    assert server.wire()("ACL SETUSER u on >pw ~* +@all") == "OK"
    wire = log_in(server, "u", "pw", 1)
    assert wire("ACL DELUSER u") == 1
    assert is_closed(wire)


def test_users_are_saved_to_and_loaded_from_a_file(make_server, tmp_path):
    path = tmp_path / "users.acl"
    path.write_text("user a on >pw db=1 ~* +@all\n")
    server = make_server("--aclfile", path).start()
    admin = server.wire()
    assert admin("ACL SETUSER b on >other (+get ~k)") == admin("ACL SAVE") == "OK"
    users = admin("ACL LIST")
    assert path.read_bytes().splitlines() == users

    path.write_text("user a on +nosuch\n")
    assert "users.acl:1" in admin("ACL LOAD").text
    assert admin("ACL LIST") == users

    gone = log_in(server, "a", "pw", 1)
    path.write_bytes(users[1])
    assert admin("ACL LOAD") == "OK"
    assert admin("ACL LIST") == users[1:]
    assert is_closed(gone)


def test_a_subscriber_is_closed_when_it_loses_a_channel(server):
    admin = server.wire()
    assert admin("ACL SETUSER u on >pw &a* &b* +@all") == "OK"
    kept, by_name, by_pattern = (log_in(server, "u", "pw", 0) for _ in range(3))
    assert kept("SUBSCRIBE a1")[2] == by_name("SUBSCRIBE b1")[2] == 1
    assert by_pattern("PSUBSCRIBE b*")[2] == 1
    assert admin("ACL SETUSER u resetchannels &a*") == "OK"
    assert is_closed(by_name)
    assert is_closed(by_pattern)
    assert admin("PUBLISH a1 hello") == 1
    assert kept.read() == [b"message", b"a1", b"hello"]


@pytest.mark.parametrize("megabytes", [18, 8])
def test_workers_of_one_size_finish_evicting(make_server, megabytes):
    server = make_server("--maxmemory-policy", "allkeys-lru").start()
    for db in (0, 1):
        fill(server.wire(db), "key", 10_000)
    admin, limit = server.client(), megabytes << 20
    admin.config_set("maxmemory", limit)
    wait_until(lambda: admin.info("memory")["used_memory"] <= limit, 10)
    assert admin.info("memory")["used_memory"] > 0.85 * limit

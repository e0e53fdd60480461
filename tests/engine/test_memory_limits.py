import pytest

from shardkv.engine.memory_limits import relieve
from shardkv.engine.shared_state import CONDITIONS
from support.local import LocalServer
from support.resp import Error

OOM = Error("OOM command not allowed when used memory > 'maxmemory'.")
LIMIT = 64 * 1024
VALUE = "x" * 100
EVICTING = ["allkeys-lru", "allkeys-lfu", "allkeys-random"]
EVICTING += ["volatile-lru", "volatile-lfu", "volatile-random", "volatile-ttl"]
EVICTING += ["allkeys-lrm", "volatile-lrm"]


def fill(client, prefix, count, *options):
    return [client("SET", f"{prefix}{n}", VALUE, *options) for n in range(count)]


def survivors(client, prefix, count):
    return client("EXISTS", *[f"{prefix}{n}" for n in range(count)])


def in_db(local, index):
    client = local.client()
    client("SELECT", index)
    return client


def settle(local):
    while relieve(local.context):
        pass


@pytest.mark.parametrize("policy", EVICTING)
def test_churn_stays_at_the_limit(policy):
    local = LocalServer(maxmemory=LIMIT, maxmemory_policy=policy)
    r = local.client()
    fill(r, "kept", 100)
    assert set(fill(r, "k", 1500, "EX", 100)) == {"OK"}
    assert local.keyspace.footprint() == pytest.approx(LIMIT, rel=0.02)
    settle(local)
    evicted = local.keyspace.database(0).stats.evicted
    assert evicted == 1600 - r("DBSIZE") == sum(e[0] == b"DEL" for e in local.effects())
    assert (survivors(r, "kept", 100) == 100) == policy.startswith("volatile")


@pytest.mark.parametrize("policy", ["allkeys-lru", "allkeys-lfu"])
def test_keys_in_use_stay(policy):
    local = LocalServer(maxmemory=LIMIT, maxmemory_policy=policy)
    r = local.client()
    fill(r, "hot", 50)
    for round_ in range(30):
        local.advance(1000)
        r("MGET", *[f"hot{n}" for n in range(50)])
        fill(r, f"cold{round_}:", 50)
    assert survivors(r, "hot", 50) == 50


def test_volatile_ttl_takes_the_soonest():
    local = LocalServer(maxmemory=LIMIT, maxmemory_policy="volatile-ttl")
    r = local.client()
    fill(r, "late", 100, "EX", 1000)
    fill(r, "soon", 1000, "EX", 10)
    assert survivors(r, "late", 100) == 100


def test_a_few_deadlines_among_many_keys_are_found_and_then_writes_stop(local, r):
    fill(r, "kept", 3000)
    fill(r, "timed", 20, "EX", 100)
    local.configure(maxmemory=LIMIT, maxmemory_policy="volatile-lru")
    settle(local)
    assert r("DBSIZE") == survivors(r, "kept", 3000) == 3000
    assert r("SET k v") == OOM


def test_the_servers_limit_takes_the_idlest_keys_of_any_db():
    local = LocalServer(maxmemory=LIMIT, maxmemory_policy="allkeys-lru")
    idle, busy = in_db(local, 1), in_db(local, 2)
    fill(idle, "k", 50)
    local.advance(10_000)
    fill(busy, "k", 500)
    assert idle("DBSIZE") == 0


def test_a_full_db_refuses_only_its_own_growth():
    local = LocalServer(db_maxmemory={1: LIMIT})
    other, full = in_db(local, 0), in_db(local, 1)
    assert fill(full, "k", 1000)[-1] == OOM
    assert other("SET k v") == "OK"
    assert full("GET k0") == VALUE.encode()
    assert full("EVAL", "return redis.pcall('set', 'k', 'v')", 0) == OOM
    assert [other(line) for line in ("MULTI", "SELECT 1", "SET k v")] == ["OK", "QUEUED", OOM]
    assert full("DEL k0 k1 k2 k3") == 4
    assert full("SET k v") == "OK"


@pytest.mark.parametrize("limit", [{"maxmemory": LIMIT}, {"db_maxmemory": {1: LIMIT}}])
def test_a_cache_never_evicts_from_its_neighbour(limit):
    local = LocalServer(
        maxmemory_policy="allkeys-lru", db_maxmemory_policy={0: "noeviction"}, **limit
    )
    queue, cache = in_db(local, 0), in_db(local, 1)
    fill(queue, "job", 200)
    local.advance(10_000)
    assert set(fill(cache, "k", 1500)) == {"OK"}
    assert cache("DBSIZE") < 600
    assert queue("DBSIZE") == 200


def test_exec_is_refused_whole_if_it_would_grow(local, r):
    for line in ("SET a 1", "MULTI", "DEL a", "SET b 1"):
        r(line)
    local.configure(maxmemory=1)
    assert r("EXEC") == Error("EXECABORT Transaction discarded because of: " + OOM.text)
    assert [r(line) for line in ("MULTI", "GET a", "EXEC")] == ["OK", "QUEUED", [b"1"]]


def test_a_backlog_goes_in_slices_and_waits_out_a_pause(local, r):
    r("MSET", *[word for n in range(20_000) for word in (n, VALUE)])
    local.configure(maxmemory=LIMIT, maxmemory_policy="allkeys-lru")
    local.context.supervisor.share(CONDITIONS, b"pause", [local.keyspace.execution.now + 10, False])
    assert not relieve(local.context)
    assert r("DBSIZE") == 20_000
    local.advance(10)
    assert relieve(local.context)
    assert r("SET k v") == "OK"
    settle(local)
    assert local.keyspace.footprint() <= LIMIT


@pytest.mark.parametrize("policy", ["allkeys-lrm", "volatile-lrm"])
def test_lrm_keeps_the_keys_that_are_written_and_not_those_that_are_read(policy):
    local = LocalServer(maxmemory=LIMIT, maxmemory_policy=policy)
    r = local.client()
    fill(r, "read", 30, "EX", 100)
    for round_ in range(30):
        local.advance(1000)
        r("MGET", *[f"read{n}" for n in range(30)])
        fill(r, "written", 30, "EX", 100, "GET")
        fill(r, f"cold{round_}:", 50, "EX", 100)
    assert (survivors(r, "read", 30), survivors(r, "written", 30)) == (0, 30)


def test_the_idlest_keys_go_first_among_hundreds_of_dbs():
    local = LocalServer(databases=300, maxmemory_policy="allkeys-lru")
    clients = [in_db(local, db) for db in range(300)]
    for group in (clients[1::2], clients[::2]):
        for client in group:
            fill(client, "k", 5)
        local.advance(10_000)
    local.configure(maxmemory=local.keyspace.footprint())
    assert set(fill(clients[0], "new", 500)) == {"OK"}
    assert local.keyspace.footprint() == pytest.approx(local.context.eviction.limit, rel=0.01)
    recent = sum(client("DBSIZE") for client in clients[::2])
    assert recent == pytest.approx(150 * 5 + 500, rel=0.05)  # A blind choice would take a fifth.


def test_every_db_comes_under_a_lowered_limit_without_a_write():
    local = LocalServer(databases=50, maxmemory_policy="allkeys-random")
    for db in range(50):
        fill(in_db(local, db), "k", 20)
    local.configure(db_maxmemory=dict.fromkeys(range(50), 1000))
    settle(local)
    assert all(0 < db.used_memory() <= 1000 for db in local.keyspace.owned)

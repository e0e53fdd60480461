import random
from types import SimpleNamespace

import pytest

from support.differential import compare
from support.generators import hashes
from support.local import START
from support.resp import Error, word


@pytest.fixture(params=[0, 128], ids=["table", "packed"], autouse=True)
def _hash(request, local, r):
    local.configure(hash_max_listpack_entries=request.param)
    r("HSET h a 1 b 2 c 3")
    local.effects()


def logged(local):
    return [b" ".join(effect).decode() for effect in local.effects()]


def test_deadlines_are_reported_in_every_unit(r):
    assert r("HPEXPIRE h 1500 FIELDS 2 a absent") == [1, -2]
    assert r("HTTL h FIELDS 3 a b absent") == [2, -1, -2]
    assert r("HPTTL h FIELDS 1 a") == [1500]
    assert r("HEXPIRETIME h FIELDS 1 a") == [START // 1000 + 2]
    assert r("HPEXPIRETIME h FIELDS 1 a") == [START + 1500]


def test_the_log_has_absolute_deadlines_and_only_what_changed(r, local):
    r("HEXPIRE h 10 FIELDS 2 a absent")
    r("HEXPIRE h 20 NX FIELDS 2 a b")
    r("HEXPIRE h 5 GT FIELDS 1 a")
    r("HINCRBYFLOAT h a 0.5")
    r("HGETEX h PX 7 FIELDS 1 c")
    r("HGETEX h PERSIST FIELDS 2 c absent")
    r("HSETEX h FNX EX 1 FIELDS 1 d 4")
    r("HEXPIRE h 0 FIELDS 1 b")
    assert logged(local) == [
        f"HPEXPIREAT h {START + 10_000} FIELDS 1 a",
        f"HPEXPIREAT h {START + 20_000} FIELDS 1 b",
        "HSET h a 1.5",
        f"HPEXPIREAT h {START + 10_000} FIELDS 1 a",
        f"HPEXPIREAT h {START + 7} FIELDS 1 c",
        "HPERSIST h FIELDS 1 c",
        f"HSETEX h PXAT {START + 1000} FIELDS 1 d 4",
        "HDEL h b",
    ]


def test_a_due_field_goes_when_its_hash_is_used(r, local):
    r("HPEXPIRE h 10 FIELDS 1 a")
    local.effects()
    local.advance(10)
    assert r("HGET h a") == b"1"
    local.advance(1)
    assert r("HINCRBY h a 5") == 5
    assert logged(local) == ["HDEL h a", "HINCRBY h a 5"]


def test_the_cycle_removes_due_fields_and_then_the_key(r, local):
    r("HPEXPIRE h 10 FIELDS 2 a b")
    r("HPEXPIRE h 30 FIELDS 1 c")
    r("HPEXPIRE h 20 FIELDS 1 b")
    r("RENAME h g")
    local.effects()
    for name in "abc":
        local.advance(11)
        local.run_expiry_cycle()
        assert logged(local) == [f"HDEL g {name}"]
    assert local.keyspace.database(0).size() == 0


def test_only_overwriting_a_field_drops_its_deadline(r):
    r("HEXPIRE h 9 FIELDS 3 a b c")
    r("HSET h a 1")
    r("HINCRBY h b 1")
    r("HSETEX h KEEPTTL FIELDS 1 c 1")
    assert r("HTTL h FIELDS 3 a b c") == [-1, 9, 9]


def test_deadlines_survive_growth(r, local):
    r("HEXPIRE h 1 FIELDS 1 a")
    r("HSET", "h", *range(600))
    local.advance(1001)
    assert r("HMGET h a b") == [None, b"2"]


def test_due_fields_look_gone_but_stay_while_writes_are_paused(r, local):
    r("HPEXPIRE h 1 FIELDS 1 a")
    local.effects()
    local.advance(5)
    local.keyspace.execution.paused = True
    assert r("HMGET h a b") == [None, b"2"]
    assert logged(local) == []
    local.keyspace.execution.paused = False
    local.run_expiry_cycle()
    assert logged(local) == ["HDEL h a"]


def test_nothing_expires_in_a_replay(r, local):
    local.keyspace.execution.set_loading(True)
    assert r("HPEXPIREAT h 5 FIELDS 1 a") == [1]
    assert r("HINCRBY h a 1") == 2
    local.keyspace.execution.set_loading(False)
    assert r("HGET h a") is None


def test_getting_and_deleting(r):
    assert r("HGETDEL h FIELDS 3 a a absent") == [b"1", None, None]
    assert r("HGETEX h EX 0 FIELDS 2 b c") == [b"2", b"3"]
    assert r("EXISTS h") == 0


def test_hsetex_sets_all_or_nothing(r):
    assert r("HSETEX h FNX FIELDS 2 new 1 a 9") == 0
    assert r("HSETEX h FXX FIELDS 2 a 9 new 1") == 0
    assert r("HMGET h a new") == [b"1", None]


@pytest.mark.parametrize(
    ("request_", "error"),
    [
        ("HEXPIRE h -1 FIELDS 1 a", "invalid expire time, must be >= 0"),
        (f"HEXPIRE h {2**63 - 1} FIELDS 1 a", "invalid expire time in 'hexpire' command"),
        ("HEXPIRE h 1 NX FIELDS 0 a", "Parameter `numFields` should be greater than 0"),
        ("HPERSIST h FIELDS 2 a", "The `numfields` parameter must match the number of arguments"),
        (f"HSETEX h FIELDS {2**63 - 1} a b", "wrong number of arguments"),
        ("HGETEX h FIELDS 1 a EX", "missing expire time"),
    ],
)
def test_bad_requests_change_nothing(r, local, request_, error):
    assert r(request_) == Error("ERR " + error)
    assert logged(local) == []


def newer_commands(seed, count):
    rng = random.Random(seed)
    times = [["EXAT", hashes.FUTURE], ["pxat", 1], ["EX", 0], ["PX", -1], ["KEEPTTL"], ["PERSIST"]]
    for _ in range(count):
        name = rng.choice(["HSETEX", "HSETEX", "HGETEX", "HGETDEL", "HEXPIRETIME"])
        items = hashes.pairs(rng) if name == "HSETEX" else hashes.fields(rng)
        block = ["FIELDS", len(items) // 2 if name == "HSETEX" else len(items), *items]
        parts = [block]
        if name.endswith("EX"):
            parts += rng.sample([*times, ["FNX"], ["FXX"]], rng.choice([0, 1, 1, 2]))
            rng.shuffle(parts)
        yield [word(item) for part in [[name, rng.choice("xyz")], *parts] for item in part]


def test_the_newer_commands_answer_as_redis_does(r, reference):
    theirs = reference.wire()
    if theirs("COMMAND", "INFO", "HSETEX") == [None]:
        pytest.skip("this Redis has no HSETEX")
    r("DEL h")
    compare(r, theirs, SimpleNamespace(commands=newer_commands, unordered=set()), 1, 1500)


def test_the_cycle_removes_many_due_fields_in_short_steps(r, local):
    names = [b"field%d" % number for number in range(6000)]
    r("HSET", "big", "kept", "v", *[word for name in names for word in (name, "v")])
    r("HPEXPIRE", "big", 10, "FIELDS", len(names), *names)
    local.effects()
    local.advance(11)
    removed = []
    while local.keyspace.expire_some():
        step = [name for effect in local.effects() for name in effect[2:]]
        assert len(step) < 2500
        removed += step
    assert sorted(removed) == sorted(names)
    assert r("HKEYS big") == [b"kept"]


def test_a_write_that_a_pause_has_overtaken_logs_the_expiry_first(r, local):
    r("HPEXPIRE h 1 FIELDS 1 a")
    r("SET k v PX 1")
    local.effects()
    local.advance(5)
    local.keyspace.execution.paused = True  # as by CLIENT PAUSE earlier in a transaction
    assert (r("HINCRBY h a 5"), r("RPUSH k x"), r("LLEN k")) == (5, 1, 1)
    assert logged(local) == ["HDEL h a", "HINCRBY h a 5", "DEL k", "RPUSH k x"]

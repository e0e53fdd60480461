"""XNACK, XREADGROUP's CLAIM and idempotent XADD, whose replies and state depend on the time."""

import random
import time

import pytest

from shardkv.commands.streams.idempotence import content_id
from shardkv.store.types.stream.stream import find_stream
from support.generators.streams import counted_ids
from support.local import START, WAITING, LocalServer
from support.processes import REDIS_7_2, wait_until
from support.resp import Error
from support.streams import stream_state

HOUR = 3_600_000
_REWRITTEN = b"aof_rewrite_in_progress:0"


def fill(client, count):
    for number in range(1, count + 1):
        client("XADD", "s", number, "n", number)
    client("XGROUP CREATE s g 0")


def claimed(reply):
    """Each entry's milliseconds, idle time and deliveries."""
    return [(int(entry[0].split(b"-")[0]), *entry[2:]) for entry in reply[0][1]]


def info(client):
    flat = client("XINFO STREAM s")
    return {n: v for n, v in zip(flat[::2], flat[1::2], strict=True) if b"id" in n.split(b"-")[0]}


def version_of(payload):
    return int.from_bytes(payload[-10:-8], "little")


def releasing_commands(seed, count):
    rng = random.Random(seed)
    yield ["XGROUP", "CREATE", "s", "g", 0, "MKSTREAM"]
    for _ in range(count):
        consumer = rng.choice(["ann", "bob"])
        mode = rng.choice(["SILENT", "fail", "FAIL", "x"])
        extra = rng.choice([[]] * 5 + [["FORCE"], ["RETRYCOUNT", rng.randrange(-1, 4)], ["x"]])
        options = rng.choice([[], ["COUNT", 1], ["COUNT", 3]]) + rng.choice([[]] * 4 + [["NOACK"]])
        reader = ["XREADGROUP", "GROUP", "g", consumer, *options]
        some_id = f"{rng.randrange(1, 4)}-{rng.randrange(12)}"
        yield rng.choice(
            [
                *[["XADD", "s", some_id[0] + "-*", "f", "v"]] * 2,
                *[["XNACK", "s", "g", mode, *counted_ids(rng), *extra]] * 4,
                [*reader, "CLAIM", rng.choice([HOUR] * 9 + [-1, "x"]), "STREAMS", "s", ">"],
                [*reader, "STREAMS", "s", rng.choice([0, ">"])],
                ["XCLAIM", "s", "g", consumer, HOUR, some_id],
                ["XAUTOCLAIM", "s", "g", consumer, HOUR, some_id, "COUNT", 1],
                rng.choice([["XACK", "s", "g", some_id], ["XDEL", "s", some_id]]),
                rng.choice([["XINFO", "GROUPS", "s"], ["XGROUP", "DELCONSUMER", "s", "g", "bob"]]),
                ["XPENDING", "s", "g"],
                ["XPENDING", "s", "g", "IDLE", HOUR, "-", "+", 99],
            ]
        )


def without_clock(reply):
    """A released entry has been idle since the epoch, which two clocks tell differently."""
    if isinstance(reply, list):
        return [without_clock(item) for item in reply]
    return "long" if isinstance(reply, int) and reply > HOUR else reply


@pytest.mark.parametrize("seed", range(4))
def test_releasing_and_claiming_reply_as_in_redis(r, reference, seed):
    theirs = reference.wire()
    for command in releasing_commands(seed, 600):
        assert without_clock(r(*command)) == without_clock(theirs(*command)), command


def test_releases_and_claims_replay_and_restore_the_same(r, local):
    replica = LocalServer()
    replica.keyspace.execution.set_loading(True)
    replayer, restorer = replica.client(), LocalServer().client()
    for command in releasing_commands(9, 600):
        local.advance(HOUR // 20)
        r(*command)
        for effect in local.effects():
            assert not isinstance(replayer(*effect), Error), (command, effect)
        assert stream_state(replayer, "s") == stream_state(r, "s"), command
        payload = r("DUMP s")
        assert restorer("RESTORE", "s", 0, payload, "REPLACE") == "OK"
        assert restorer("DUMP s") == payload


def test_released_entries_come_first_and_then_the_longest_idle(r, local):
    fill(r, 6)
    r("XREADGROUP GROUP g a COUNT 5 STREAMS s >")
    local.advance(10)
    r("XCLAIM s g a 0 1")
    r("XNACK s g FATAL IDS 1 5")
    r("XNACK s g SILENT IDS 1 4")
    r("XDEL s 2")
    local.advance(10)
    assert claimed(r("XREADGROUP GROUP g b CLAIM 10 STREAMS s >")) == [
        (5, START + 20, 2**63 - 1),
        (4, START + 20, 0),
        (3, 20, 1),
        (1, 10, 2),
        (6, 0, 0),
    ]
    assert r("XPENDING s g")[3] == [[b"a", b"1"], [b"b", b"5"]]


def test_claim_0_takes_each_entry_once(r):
    fill(r, 300)
    r("XREADGROUP GROUP g a STREAMS s >")
    for deliveries in (1, 2):
        reply = r("XREADGROUP GROUP g b CLAIM 0 STREAMS s >")
        assert claimed(reply) == [(number, 0, deliveries) for number in range(1, 301)]


def test_a_blocked_claim_is_served_once_an_entry_is_idle_enough(r, local):
    fill(r, 2)
    r("XREADGROUP GROUP g a STREAMS s >")
    patient, eager = local.client(), local.client()
    assert patient("XREADGROUP GROUP g b BLOCK 0 CLAIM 100000 STREAMS s >") is WAITING
    assert eager("XREADGROUP GROUP g c BLOCK 0 COUNT 1 CLAIM 50 STREAMS s >") is WAITING
    local.advance(49)
    assert eager.read() is WAITING
    local.advance(1)
    assert claimed(eager.read()) == [(1, 50, 1)]
    local.advance(60_000)
    assert patient.read() is WAITING
    local.advance(39_950)
    assert claimed(patient.read()) == [(2, 100_000, 1)]


def test_a_blocked_claim_is_served_by_a_release_and_keeps_its_timeout(r, local):
    fill(r, 1)
    r("XREADGROUP GROUP g a STREAMS s >")
    first, second = local.client(), local.client()
    for waiter in (first, second):
        assert waiter(f"XREADGROUP GROUP g b BLOCK 100 CLAIM {HOUR} STREAMS s >") is WAITING
    local.advance(50)
    r("XNACK s g FAIL IDS 1 1")
    assert (claimed(first.read()), second.read()) == ([(1, START + 50, 1)], WAITING)
    local.advance(51)
    assert second.read() is None


def test_a_blocked_claim_waits_for_a_pause_to_end(r, local):
    fill(r, 1)
    r("XREADGROUP GROUP g a STREAMS s >")
    assert r("XREADGROUP GROUP g b BLOCK 0 CLAIM 50 STREAMS s >") is WAITING
    local.keyspace.execution.paused = True
    local.advance(100)
    assert r.read() is WAITING
    local.keyspace.execution.paused = False
    local.advance(100)
    assert claimed(r.read()) == [(1, 200, 1)]


def test_a_timed_claim_is_logged_by_a_running_server(make_server):
    server = make_server("--appendonly", "yes").start()
    wire = server.wire()
    fill(wire, 1)
    wire("XREADGROUP GROUP g a STREAMS s >")
    assert claimed(wire("XREADGROUP GROUP g b BLOCK 0 CLAIM 200 STREAMS s >"))[0][0] == 1
    server.kill()
    assert server.start().wire()("XPENDING s g")[3] == [[b"b", b"1"]]


def test_idempotent_adds_reply_as_in_redis(r, reference):
    rng = random.Random(1)
    theirs = reference.wire()
    their_ids = {}
    for _ in range(2000):
        producer, message = rng.choice(["p", "q"] * 9 + [""]), rng.choice([*"abcdef", ""])
        mark = rng.choice([["IDMP", producer, message], ["idmpauto", producer]])
        mark += rng.choice([[]] * 12 + [["MAXLEN", 3], ["NOMKSTREAM"], ["IDMPAUTO", "p"]])
        fields = [word for name in rng.choices("ab", k=rng.randint(1, 2)) for word in (name, 1)]
        setting = rng.choice(
            [["IDMP-MAXSIZE", rng.randrange(5)], ["idmp-duration", 500], ["x"], []]
        )
        command = rng.choice(
            [["XADD", "s", *mark, rng.choice(["*"] * 20 + ["1-*"]), *fields]] * 20
            + [["XCFGSET", "s", *setting], ["XIDMPRECORD", "s", producer, message, "1"]]
        )
        got, expected = r(*command), theirs(*command)
        assert (their_ids.setdefault(got, expected) if isinstance(got, bytes) else got) == expected
        assert r("XLEN s") == theirs("XLEN s")
    assert info(r) == info(theirs) != {}


def test_a_record_lasts_for_its_duration_and_its_memory_is_freed(r, local):
    r("XADD s 1 a 1")
    r("XCFGSET s IDMP-DURATION 5")
    first = r("XADD s IDMP p i * a 1")
    local.advance(4999)
    assert r("XADD s IDMP p i * a 1") == first
    local.advance(1)
    assert info(r)[b"iids-tracked"] == 0
    assert r("XADD s IDMP p i * a 1") != first
    r("XCFGSET s IDMP-DURATION 100")
    r("XADD s MAXLEN 0 * a 1")
    empty = r("MEMORY USAGE s")
    r("XADD s IDMP p i MAXLEN 0 * a 1")
    assert r("MEMORY USAGE s") > empty
    local.advance(100_000)
    r("XADD s MAXLEN 0 * a 1")
    assert r("MEMORY USAGE s") == empty
    assert version_of(r("DUMP s")) == 11


def test_the_memory_of_a_claiming_group_is_counted_and_freed(r, local):
    r("XADD s MAXLEN 0 0-1 a 1")
    empty = r("MEMORY USAGE s")
    fill(r, 2000)
    r("XREADGROUP GROUP g a STREAMS s >")
    without_index = r("MEMORY USAGE s")
    assert r(f"XREADGROUP GROUP g a CLAIM {HOUR} STREAMS s >") is None
    r("XNACK s g FAIL IDS 2 7 9")
    assert r("MEMORY USAGE s") > without_index
    stream = find_stream(local.keyspace.database(0), b"s")
    assert stream.clone().footprint() == stream.footprint()
    r("XGROUP DESTROY s g")
    r("XTRIM s MAXLEN 0")
    assert r("MEMORY USAGE s") == empty


def test_a_duplicate_in_a_log_of_redis_adds_nothing(r, local):
    local.keyspace.execution.set_loading(True)
    r("XADD s IDMP p i 5-0 a 1")  # By now its record has expired.
    assert not isinstance(r("XADD s IDMP p i * a 1"), Error)
    assert r("XLEN s") == 1


def test_content_ids_tell_where_a_name_ends():
    assert content_id([b"ab", b"c"], 0) != content_id([b"a", b"bc"], 0)


def add_state(client):
    """Gives the stream settings, records and released entries. Returns the recorded ids."""
    fill(client, 3)
    client("XCFGSET s IDMP-DURATION 1000 IDMP-MAXSIZE 7")
    ids = [client("XADD s IDMP p i * a 1"), client("XADD s IDMPAUTO q * a 1 bb 22 a 1")]
    client("XREADGROUP GROUP g a COUNT 3 STREAMS s >")
    client("XNACK s g FAIL IDS 3 3 1 2")
    client("XDEL", "s", 2, ids[0])
    return ids


def check_state(client, ids):
    assert [client("XADD s IDMP p i * a 2"), client("XADD s IDMPAUTO q * bb 22 a 1 a 1")] == ids
    assert (info(client)[b"idmp-duration"], info(client)[b"idmp-maxsize"]) == (1000, 7)
    assert client("XPENDING s g - + 9") == [[b"%d-0" % n, b"", -1, 1] for n in (1, 2, 3)]
    assert client("XINFO GROUPS s")[0][3] == 1
    reply = client(f"XREADGROUP GROUP g b COUNT 2 CLAIM {HOUR} STREAMS s >")
    assert [entry[0] for entry in claimed(reply)] == [3, 1]


@pytest.mark.parametrize("to_redis", [True, False])
def test_dumps_carry_the_state_to_and_from_redis(r, local, reference, to_redis):
    local.keyspace.execution.now = int(time.time() * 1000)
    source, target = (r, reference.wire()) if to_redis else (reference.wire(), r)
    ids = add_state(source)
    assert target("RESTORE", "s", 0, source("DUMP s")) == "OK"
    check_state(target, ids)


def test_a_copy_has_the_state_and_shares_none(r):
    ids = add_state(r)
    r("COPY s twin")
    check_state(r, ids)
    r("XCFGSET s IDMP-MAXSIZE 1")
    r("RENAME twin s")
    check_state(r, ids)


def test_redis_7_2_reads_a_stream_again_once_the_state_is_gone(r, make_server):
    old = make_server(real=REDIS_7_2).start().wire()
    add_state(r)
    r("XCFGSET s IDMP-DURATION 100 IDMP-MAXSIZE 100")
    assert version_of(r("DUMP s")) == 14
    r("XACK s g 1 2 3")
    assert old("RESTORE", "s", 0, r("DUMP s")) == "OK"


@pytest.mark.parametrize("how", ["log", "save", "rewrite"])
def test_the_state_survives_a_restart(make_server, how):
    server = make_server("--appendonly", "no" if how == "save" else "yes").start()
    wire = server.wire()
    ids = add_state(wire)
    if how == "save":
        assert wire("SAVE") == "OK"
    elif how == "rewrite":
        wire("BGREWRITEAOF")
        wait_until(lambda: b"aof_rewrites:1" in (text := wire("INFO")) and _REWRITTEN in text)
    server.kill()
    check_state(server.start().wire(), ids)

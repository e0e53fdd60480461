import random

import pytest

from shardkv.engine.registry import COMMANDS
from shardkv.store.types.string.edited import Text
from support.local import START
from support.resp import Error

SYNTAX = Error("ERR syntax error")
NOT_INTEGER = Error("ERR value is not an integer or out of range")


def test_set_conditions(r):
    assert r("SET k a XX") is None
    assert r("SET k a nx") == "OK"
    assert r("SET k b NX") is None
    assert r("SET k b NX GET") == b"a"
    assert r("SET k c XX GET") == b"a"
    assert r("GET k") == b"c"


@pytest.mark.parametrize("options", ["NX XX", "EX 1 PX 1", "KEEPTTL EX 1", "EX", "PERSIST", "NO"])
def test_set_refuses_options_that_clash(r, options):
    assert r(f"SET k v {options}") == SYNTAX
    assert r("EXISTS k") == 0


def test_set_get_leaves_another_type_alone(r):
    r("SADD k m")
    assert r("SET k v GET").text.startswith("WRONGTYPE")
    assert r("MGET k") == [None]
    assert r("TYPE k") == "set"


@pytest.mark.parametrize(
    "request_",
    [
        "SET k v EX 5",
        "SET k v PX 5000 NX GET",
        f"SET k v EXAT {START // 1000 + 5}",
        "SETEX k 5 v",
        "PSETEX k 5000 v",
    ],
)
def test_a_lifetime_is_logged_as_a_deadline(local, r, request_):
    r(request_)
    assert r("PTTL k") == 5000
    assert local.effects()[-1] == [b"SET", b"k", b"v", b"PXAT", b"%d" % (START + 5000)]


@pytest.mark.parametrize("seconds", [0, -1, 2**63 // 1000])
def test_a_lifetime_must_be_positive_and_fit(r, seconds):
    assert r("SETEX", "k", seconds, "v") == Error("ERR invalid expire time in 'setex' command")


@pytest.mark.parametrize(
    ("edit", "ttl"),
    [
        ("SET k 2", -1),
        ("GETSET k 2", -1),
        ("MSET k 2", -1),
        ("SET k 2 KEEPTTL", 9),
        ("INCR k", 9),
        ("INCRBYFLOAT k 1.5", 9),
        ("APPEND k 2", 9),
        ("SETRANGE k 500 x", 9),
        ("SETBIT k 0 1", 9),
    ],
)
def test_replacing_drops_the_deadline_and_editing_keeps_it(r, edit, ttl):
    r("SET k 1 EX 9")
    r(edit)
    assert r("TTL k") == ttl


def test_getex_logs_only_what_it_changes(local, r):
    r("SET k v")
    local.effects()
    for options in ["", "PERSIST", "EX 2", "PERSIST", "PXAT 1"]:
        assert r(f"GETEX k {options}") == b"v"
    assert local.effects() == [
        [b"PEXPIREAT", b"k", b"%d" % (START + 2000)],
        [b"PERSIST", b"k"],
        [b"DEL", b"k"],
    ]


def test_only_writes_that_return_the_value_count_as_hits(local, r):
    for request in ["SET k 1", "SET k 1 XX", "INCR k", "SET k 1 GET", "GETEX k PERSIST"]:
        r(request)
    stats = local.keyspace.database(0).stats
    assert (stats.hits, stats.misses) == (2, 0)


def test_msetnx_is_all_or_nothing(r):
    assert r("MSETNX a 1 b 2") == 1
    assert r("MSETNX c 3 b 4") == 0
    assert r("MGET a b c") == [b"1", b"2", None]
    assert r("MSET a 1 b") == Error("ERR wrong number of arguments for 'mset' command")


def test_counters_stay_within_64_bits(r):
    assert r("INCRBY", "k", 2**63 - 1) == 2**63 - 1
    assert r("INCR k") == Error("ERR increment or decrement would overflow")
    assert r("DECRBY", "k", -(2**63)) == Error("ERR decrement would overflow")
    assert r("DECR k") == 2**63 - 2
    r("SET", "k", "")
    assert r("INCR k") == NOT_INTEGER


def test_incrbyfloat_logs_its_result(local, r):
    r("SET k 10.5")
    assert r("INCRBYFLOAT k 0.1") == b"10.6"
    assert local.effects()[-1] == [b"SET", b"k", b"10.6", b"KEEPTTL"]


def test_a_long_string_is_edited_in_place(local, r):
    db = local.keyspace.database(0)
    r("SETRANGE k 1000 ab")
    text = db.entry(b"k").content
    assert isinstance(text, Text)
    assert r("APPEND k cd") == r("STRLEN k") == 1004
    assert r("SETRANGE k 1001 X") == 1004
    assert db.entry(b"k").content is text
    assert r("GETRANGE k -5 -1") == b"\0aXcd"
    assert r("GET k") == bytes(1000) + b"aXcd"


def test_strings_stay_within_proto_max_bulk_len(local, r):
    limit = 1 << 20
    local.configure(proto_max_bulk_len=limit)
    too_long = Error("ERR string exceeds maximum allowed size (proto-max-bulk-len)")
    assert r("SETRANGE", "k", 2**63 - 1, "x") == too_long
    assert r("SETRANGE", "k", limit - 1, "x") == limit
    assert r("APPEND k x") == too_long
    assert "exceeds proto-max-bulk-len" in r("LCS k k").text
    local.keyspace.execution.set_loading(True)
    assert r("APPEND k x") == limit + 1


def test_lcs_reports_its_matches(r):
    r("MSET a shardkeys b hardkiss")
    assert r("LCS a b") == b"hardks"
    assert r("LCS a b IDX MINMATCHLEN 2 WITHMATCHLEN") == [
        *(b"matches", [[[1, 5], [0, 4], 5]]),
        *(b"len", 6),
    ]
    assert r("LCS a missing LEN") == 0


def test_lcs_is_as_long_as_the_textbook_says(r):
    rng = random.Random(1)
    for _ in range(100):
        first, second = ("".join(rng.choices("abc", k=rng.randrange(140))) for _ in range(2))
        row = [0] * (len(second) + 1)
        for letter in first:
            above, row = row, [0]
            for at, other in enumerate(second):
                row.append(above[at] + 1 if letter == other else max(above[at + 1], row[at]))
        r("MSET", "a", first, "b", second)
        assert r("LCS a b LEN") == row[-1]


def test_set_needs_read_access_only_with_get(r):
    locate = COMMANDS[b"set"].locate_keys
    assert locate([b"k", b"get"]) == [(b"k", "OW update")]
    assert locate([b"k", b"v", b"get"]) == [(b"k", "RW access update")]


def test_a_rate_limit_keeps_its_window_and_stops_at_its_bound(r, local):
    limit = "INCREX n UBOUND 2 EX 60 ENX"
    assert r(limit) == [1, 1]
    local.advance(20_000)
    assert [r(limit), r(limit), r("TTL n")] == [[2, 1], [2, 0], 40]
    local.advance(40_001)
    assert [r(limit), r("TTL n")] == [[1, 1], 60]


def test_msetex_gives_every_key_its_lifetime(r):
    assert r("MSETEX 2 a 1 b 2 PX 1500") == 1
    assert [r("PTTL a"), r("PTTL b")] == [1500, 1500]
    keys = COMMANDS[b"msetex"].locate_keys(b"2 a 1 b 2 PX 1500".split())
    assert keys == [(b"a", "OW update"), (b"b", "OW update")]

from shardkv.engine.registry import COMMANDS
from support.resp import Error


def test_numbers_and_words(r):
    r("RPUSH k 10 9 -1.5 1e1")
    assert r("SORT k") == b"-1.5 9 10 1e1".split()
    assert r("SORT_RO k DESC LIMIT 1 2") == b"10 9".split()
    assert r("SORT k ALPHA") == b"-1.5 10 1e1 9".split()
    r("RPUSH k word")
    assert r("SORT k") == Error("ERR One or more scores can't be converted into double")


def test_patterns_reach_strings_and_hash_fields(r):
    r("SADD k a b c")
    r("MSET weight:a 2 weight:b 1")
    r("HSET item:a name first")
    r("SET item:b no-hash")
    assert r("SORT k BY weight:* GET # GET item:*->name") == [
        b"c",
        None,
        b"b",
        None,
        b"a",
        b"first",
    ]


def test_alpha_puts_missing_weights_first_and_keeps_ties_in_order(r):
    r("RPUSH k d c b a")
    r("MSET", "wd", "x", "wc", "", "wa", "x")
    assert r("SORT k BY w* ALPHA") == b"b c d a".split()


def test_nosort_keeps_the_order_of_the_source(r):
    r("RPUSH", "list", *range(1000))
    r("ZADD zset 1 c 2 b 3 a")
    assert r("SORT list BY nosort DESC LIMIT 500 2") == [b"499", b"498"]
    assert r("SORT zset BY nosort LIMIT 1 -1") == [b"b", b"a"]
    assert r("SORT zset BY nosort LIMIT 9 9") == []


def test_a_stored_set_has_an_order_that_a_replay_repeats(r):
    members = [b"m%03d" % number for number in range(300)]
    r("SADD", "k", *reversed(members))
    for options in ["BY nosort", "BY missing:* ALPHA"]:
        assert r(f"SORT k {options} STORE out") == 300
        assert r("LRANGE out 0 -1") == members


def test_storing_nothing_deletes_the_destination(r):
    r("SET out v")
    assert r("SORT_RO k STORE out") == Error("ERR syntax error")
    assert r("SORT out").text.startswith("WRONGTYPE")
    assert r("SORT k STORE out") == r("EXISTS out") == 0


def test_the_last_store_names_the_destination(r):
    keys = COMMANDS[b"sort"].locate_keys(b"k STORE a GET store STORE store LIMIT 0 1".split())
    assert keys == [(b"k", "RO access"), (b"store", "OW update")]

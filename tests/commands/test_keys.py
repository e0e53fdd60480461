import pytest

from support.resp import Error


def fill(r, prefix, count, *options):
    names = {b"%b%d" % (prefix, number) for number in range(count)}
    for name in names:
        r("SET", name, "v", *options)
    return names


def scan_all(r, *options, between=lambda: None):
    found, cursor = [], 0
    while True:
        cursor, names = r("SCAN", cursor, *options)
        found += names
        if cursor == b"0":
            return found
        between()


def test_exists_counts_repeats_and_del_does_not(r):
    r("MSET a 1 b 2")
    assert r("EXISTS a a c") == 2
    assert r("DEL a a c") == 1
    assert r("UNLINK b") == 1
    assert r("DBSIZE") == 0


def test_rename_carries_the_deadline_and_replaces_the_target(r):
    r("SET a 1 EX 5")
    r("SADD b m")
    assert r("RENAMENX a b") == 0
    assert r("RENAME a a") == "OK"
    assert r("RENAME a b") == "OK"
    assert (r("GET b"), r("TTL b"), r("TYPE a")) == (b"1", 5, "none")
    assert r("RENAME a b") == Error("ERR no such key")


def test_listing_skips_due_keys(local, r):
    lasting = fill(r, b"lasting", 50)
    for listing in [lambda: r("KEYS *"), lambda: scan_all(r)]:
        fill(r, b"brief", 500, "PX", 1)
        r("HSET hash f v")
        r("HPEXPIRE hash 1 FIELDS 1 f")
        local.advance(2)
        assert set(listing()) == lasting


def test_scan_misses_nothing_while_the_db_shrinks(r):
    lasting, doomed = fill(r, b"lasting", 100), fill(r, b"doomed", 2000)

    def delete_some():
        for _ in range(min(len(doomed), 40)):
            r("DEL", doomed.pop())

    assert set(scan_all(r, between=delete_some)) >= lasting


def test_scan_filters(r):
    fill(r, b"k", 30)
    r("SADD kset m")
    assert scan_all(r, "TYPE", "SET") == [b"kset"]
    assert scan_all(r, "TYPE", "nothing") == []
    assert sorted(scan_all(r, "MATCH", "k?9", "COUNT", 2**63 - 1)) == [b"k19", b"k29"]


@pytest.mark.parametrize("cursor", ["-1", "x", "", "1.0", 2**64])
def test_scan_refuses_a_bad_cursor(r, cursor):
    assert r("SCAN", cursor) == Error("ERR invalid cursor")


@pytest.mark.parametrize("cursor", ["007", "+1", 2**64 - 1])
def test_scan_takes_any_unsigned_cursor(r, cursor):
    assert r("SCAN", cursor) == [b"0", []]


def test_randomkey_picks_among_live_keys(local, r):
    assert r("RANDOMKEY") is None
    lasting = fill(r, b"lasting", 3)
    fill(r, b"brief", 100, "PX", 1)
    local.advance(2)
    assert {r("RANDOMKEY") for _ in range(200)} == lasting


def test_randomkey_ends_when_due_keys_cannot_be_deleted(local, r):
    r("SET k v PX 1")
    local.advance(2)
    local.keyspace.execution.paused = True
    assert r("RANDOMKEY") == b"k"

import pytest

from support.resp import Error


@pytest.mark.parametrize(
    ("request_", "encoding"),
    [
        ("SET k -12", b"int"),
        ("SET k " + "x" * 44, b"embstr"),
        ("SET k " + "x" * 45, b"raw"),
        ("SETRANGE k 500 x", b"raw"),
        ("RPUSH k a", b"listpack"),
        ("SADD k 1", b"intset"),
        ("HSET k f " + "x" * 65, b"hashtable"),
        ("ZADD k 1 m", b"listpack"),
    ],
)
def test_encoding(r, request_, encoding):
    r(request_)
    assert r("OBJECT ENCODING k") == encoding


def test_a_short_string_is_raw_from_an_edit_until_it_is_replaced(r):
    for request, encoding in [
        ("APPEND k 1", b"int"),
        ("APPEND k 2", b"raw"),
        ("EXPIRE k 9", b"raw"),
        ("INCR k", b"int"),
    ]:
        r(request)
        assert (r("TYPE k"), r("OBJECT ENCODING k")) == ("string", encoding)


@pytest.mark.parametrize("question", ["ENCODING", "FREQ", "IDLETIME", "REFCOUNT"])
def test_a_missing_key_is_null(r, question):
    assert r("OBJECT", question, "k") is None


def test_only_use_resets_the_idle_time(local, r):
    r("SET k v")
    local.advance(7000)
    for request in ["EXISTS k", "TYPE k", "TTL k", "OBJECT ENCODING k", "MEMORY USAGE k", "SCAN 0"]:
        r(request)
    assert r("OBJECT IDLETIME k") == 7
    assert r("TOUCH k missing") == 1
    assert r("OBJECT IDLETIME k") == 0
    assert "not selected" in r("OBJECT FREQ k").text


def test_frequency_survives_a_rename(local, r):
    access = local.keyspace.database(0).access
    access.by_frequency, access.log_factor = True, 0
    r("SET k v")
    for _ in range(10):
        r("GET k")
    assert r("OBJECT FREQ k") == 15
    r("RENAME k other")
    assert r("OBJECT FREQ other") == 16
    assert "idle time not tracked" in r("OBJECT IDLETIME other").text


def test_memory_usage_follows_the_value(r):
    assert r("MEMORY USAGE k") is None
    r("SET", "k", "x" * 10_000)
    assert 10_000 < r("MEMORY USAGE k SAMPLES 0") < 10_200
    assert (
        r("MEMORY USAGE k SAMPLES -1") == r("MEMORY USAGE k SAMPLES") == Error("ERR syntax error")
    )

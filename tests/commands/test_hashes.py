import pytest

from support.resp import Error


@pytest.mark.parametrize("size", [3, 100])
def test_a_small_hash_keeps_the_order_of_arrival(r, size):
    names = [b"f%d" % number for number in range(size, 0, -1)]
    assert r("HSET", "h", *[word for name in names for word in (name, "v")]) == size
    assert r("HSET", "h", names[1], "other", "last", "v") == 1
    assert r("HDEL", "h", names[0], "absent") == 1
    assert r("HKEYS h") == [*names[1:], b"last"]
    assert r("HVALS h")[:2] == [b"other", b"v"]


def test_removing_the_last_field_removes_the_key(r):
    r("HSET h a 1")
    assert r("HDEL h a") == 1
    assert r("EXISTS h") == 0


def test_a_failed_increment_changes_nothing(r, local):
    r("HSET", "h", "most", 2**63 - 1, "word", "x", "empty", "")
    local.effects()
    assert r("HINCRBY h most 1") == Error("ERR increment or decrement would overflow")
    assert r("HINCRBY h word 1") == Error("ERR hash value is not an integer")
    assert r("HINCRBYFLOAT h empty 1") == Error("ERR hash value is not a float")
    assert r("HINCRBYFLOAT new f inf") == Error("ERR value is NaN or Infinity")
    assert r("EXISTS new") == 0
    assert local.effects() == []


def test_hscan_reaches_every_field_of_a_large_hash(r):
    r("HSET", "h", *range(4000))
    cursor, seen, steps = None, [], 0
    while cursor != b"0":
        cursor, names = r("HSCAN", "h", cursor or 0, "NOVALUES")
        seen += names
        steps += 1
    assert sorted(map(int, seen)) == list(range(0, 4000, 2))
    assert steps > 100


def test_random_fields_come_with_their_own_values(r, local):
    r("HSET h a a b b c c")
    flat = r("HRANDFIELD h -40 WITHVALUES")
    assert len(flat) == 80
    assert flat[::2] == flat[1::2]
    nested = local.client(resp3=True)("HRANDFIELD h 5 WITHVALUES")
    assert nested == [[b"a", b"a"], [b"b", b"b"], [b"c", b"c"]]


def test_repeats_of_a_large_value_are_bounded(r):
    r("HSET", "h", "f", b"v" * 2**20)
    assert "at most 536870912 bytes" in r("HRANDFIELD h -1000 WITHVALUES").text

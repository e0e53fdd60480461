from collections import Counter

import pytest


def test_small_sets_of_integers_are_in_numeric_order(r):
    r("SADD a 10 -3 70000 2")
    r("SADD b 5 1")
    assert r("SMEMBERS a") == [b"-3", b"2", b"10", b"70000"]
    assert r("SUNION a b") == [b"-3", b"1", b"2", b"5", b"10", b"70000"]


def test_other_small_sets_keep_the_order_of_arrival(r):
    r("SADD s z a 3 1")
    assert r("SMEMBERS s") == [b"z", b"a", b"3", b"1"]


def test_moving_within_one_set_changes_nothing(r, local):
    r("SADD s a")
    local.effects()
    assert r("SMOVE s s a") == 1
    assert r("SMEMBERS s") == [b"a"]
    assert local.effects() == []


@pytest.mark.parametrize("size", [20, 1000])
def test_a_source_may_be_the_destination(r, size):
    r("SADD", "s", *range(size))
    r("SADD few 1 2 x")
    assert r("SINTERSTORE s s s") == size
    assert r("SINTERCARD 2 s s LIMIT 15") == 15
    assert r("SDIFFSTORE s s few") == size - 2
    assert r("SDIFFSTORE s s s") == 0
    assert r("EXISTS s") == 0


@pytest.mark.parametrize("size", [20, 1000])
def test_pops_are_logged_as_removals(r, local, size):
    r("SADD", "s", *range(size))
    local.effects()
    one, few, rest = r("SPOP s"), r("SPOP s 10"), r("SPOP s 5000")
    assert sorted(map(int, [one, *few, *rest])) == list(range(size))
    assert local.effects() == [[b"SREM", b"s", one], [b"SREM", b"s", *few], [b"DEL", b"s"]]
    assert r("EXISTS s") == 0


@pytest.mark.parametrize("limit", [0, 512])
@pytest.mark.parametrize("count", [2, 8, -2, -30])
def test_draws_favour_no_member(r, local, limit, count):
    local.configure(set_max_intset_entries=limit)
    r("SADD", "s", *range(10))
    seen = Counter()
    for _ in range(3000 // abs(count)):
        picks = r("SRANDMEMBER", "s", count)
        assert len(set(picks) if count > 0 else picks) == abs(count)
        seen.update(picks)
    assert len(seen) == 10
    assert all(180 < times < 420 for times in seen.values())  # seven standard deviations


def test_an_absurd_number_of_repeats_is_refused(r):
    r("SADD s a")
    assert "at most 10000000 elements" in r("SRANDMEMBER", "s", -(2**62)).text


@pytest.mark.parametrize("size", [3, 250, 400])
def test_a_union_of_integers_is_an_intset_while_it_fits(r, size):
    narrow, wide = range(-size, size, 2), range(-(10**12), 10**12, 2 * 10**12 // size)
    r("SADD", "a", *narrow)
    r("SADD", "b", *wide)
    expected = {b"%d" % number for number in [*narrow, *wide]}
    assert r("SUNIONSTORE both a missing b a") == len(expected)
    assert set(r("SMEMBERS both")) == expected
    assert r("OBJECT ENCODING both") == (b"intset" if len(expected) <= 512 else b"hashtable")


def test_a_union_takes_in_the_copy_of_a_large_set(r):
    r("SADD", "large", *range(1000))
    r("COPY large copy")
    assert len(r("SUNION copy missing")) == 1000
    assert r("SUNIONSTORE copy copy") == 1000

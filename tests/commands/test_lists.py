import pytest

from shardkv.store.types.list.list import find_list
from support.resp import Error


def words(text):
    return text.encode().split()


def test_pushes_and_pops_work_at_both_ends(r):
    assert r("LPUSH k b a") == 2
    assert r("RPUSH k c d e") == 5
    assert r("LPOP k") == b"a"
    assert r("RPOP k 2") == words("e d")
    assert r("LPOP k 0") == []
    assert r("LPOP k 9") == words("b c")
    assert r("LPUSHX k a") == r("RPUSHX k a") == r("EXISTS k") == 0


def test_a_missing_list_pops_the_null_of_the_expected_type(r):
    assert r.raw("LPOP k") == r.raw("RPOPLPUSH k j") == b"$-1\r\n"
    assert r.raw("LPOP k 1") == r.raw("LMPOP 1 k LEFT") == b"*-1\r\n"


@pytest.mark.parametrize(
    ("bounds", "expected"),
    [("0 -1", "a b c"), ("-9 1", "a b"), ("2 9", "c"), ("2 1", ""), ("3 3", ""), ("0 -4", "")],
)
def test_ranges_are_clamped(r, bounds, expected):
    r("RPUSH k a b c")
    assert r(f"LRANGE k {bounds}") == words(expected)
    assert r(f"LTRIM k {bounds}") == "OK"
    assert r("LRANGE k 0 -1") == words(expected)


def test_edits_by_position_and_content(r):
    r("RPUSH k a x b x c x")
    assert r("LPOS k x RANK -2 COUNT 0") == [3, 1]
    assert r("LPOS k c MAXLEN 4") is None
    assert r("LREM k -2 x") == 2
    assert r("LINSERT k AFTER b y") == 5
    assert r("LINSERT k BEFORE nothing y") == -1
    assert r("LSET k -1 z") == "OK"
    assert r("LSET k 5 z") == Error("ERR index out of range")
    assert r("LINDEX k -6") is None
    assert r("LRANGE k 0 -1") == words("a x b y z")


def test_rotating_a_list_of_one_keeps_its_deadline(r):
    r("RPUSH k a")
    r("EXPIRE k 100")
    assert r("LMOVE k k LEFT RIGHT") == b"a"
    assert r("TTL k") == 100


def test_a_move_to_another_type_takes_nothing(r):
    r("RPUSH k a")
    r("SET text x")
    assert r("RPOPLPUSH k text").text.startswith("WRONGTYPE")
    assert r("LLEN k") == 1


def test_a_multi_pop_is_logged_as_the_pop_that_it_made(r, local):
    r("RPUSH second a b")
    local.effects()
    assert r("LMPOP 2 first second RIGHT COUNT 5") == [b"second", words("b a")]
    assert local.effects() == [words("RPOP second 2")]


def test_the_encoding_goes_back_at_half_the_limit(r, local):
    local.configure(list_max_listpack_size=4)
    r("RPUSH k 1 2 3 4")
    encodings = []
    for command in ["RPUSH k 5", "LPOP k 2", "LPOP k"]:
        r(command)
        encodings.append(find_list(local.keyspace.database(0), b"k").encoding())
    assert encodings == words("quicklist quicklist listpack")

import pytest

from support.local import WAITING
from support.resp import Error


@pytest.fixture(params=[128, 0], ids=["packed", "tree"], autouse=True)
def abcd(request, local, r):
    local.configure(zset_max_listpack_entries=request.param)
    assert r("ZADD z 1 a 2 b 3 c 4 d") == 4
    local.effects()


def words(text):
    return text.encode().split()


@pytest.mark.parametrize(
    ("command", "reply", "score"),
    [
        ("ZADD z 5 b", 0, b"5"),
        ("ZADD z CH 5 b 9 e", 2, b"5"),
        ("ZADD z NX 5 b", 0, b"2"),
        ("ZADD z XX CH 5 b 9 e", 1, b"5"),
        ("ZADD z GT CH 1 b", 0, b"2"),
        ("ZADD z lt ch 1 b", 1, b"1"),
        ("ZADD z INCR 0.5 b", b"2.5", b"2.5"),
        ("ZADD z INCR GT -1 b", None, b"2"),
        ("ZINCRBY z inf b", b"inf", b"inf"),
        ("ZADD z 5 b nan c", Error("ERR value is not a valid float"), b"2"),
        ("ZADD z 5 b 6", Error("ERR syntax error"), b"2"),
        ("ZREM z b x", 1, None),
    ],
)
def test_updates(r, command, reply, score):
    assert r(command) == reply
    assert r("ZSCORE z b") == score


def test_an_increment_may_not_make_nan(r):
    r("ZADD z inf a")
    assert r("ZINCRBY z -inf a") == Error("ERR resulting score is not a number (NaN)")
    assert r("ZMSCORE z a x") == [b"inf", None]


def test_an_update_that_changes_nothing_is_not_logged(r, local):
    r("ZADD z 1 a")
    r("ZADD missing XX 1 a")
    r("ZREMRANGEBYSCORE z 8 9")
    assert local.effects() == []
    assert r("EXISTS missing") == 0


def test_ranks(r):
    assert r("ZRANK z b") == 1
    assert r("ZREVRANK z b WITHSCORE") == [2, b"2"]
    assert r.raw("ZRANK z x") == b"$-1\r\n"
    assert r.raw("ZRANK z x WITHSCORE") == b"*-1\r\n"


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ZRANGE z 1 -2 WITHSCORES", "b 2 c 3"),
        ("ZREVRANGE z 0 1", "d c"),
        ("ZRANGE z (1 +inf BYSCORE LIMIT 1 5", "c d"),
        ("ZRANGE z (4 -inf BYSCORE REV LIMIT 1 1", "b"),
        ("ZRANGEBYSCORE z -1e999 1e999 LIMIT 0 9223372036854775807", "a b c d"),
        ("ZRANGEBYSCORE z -inf +inf LIMIT -1 2", ""),
        ("ZRANGEBYSCORE z 3 2", ""),
        ("ZRANGEBYLEX z (a [c", "b c"),
        ("ZREVRANGEBYLEX z + (b", "d c"),
        ("ZRANGEBYLEX z + -", ""),
    ],
)
def test_ranges(r, command, expected):
    assert r(command) == words(expected)


@pytest.mark.parametrize("bound", ["nan", "(nan", "1_0", "x", "1 ", "[1"])
def test_a_bad_score_bound_is_refused(r, bound):
    assert r("ZCOUNT", "z", bound, 5) == Error("ERR min or max is not a float")


def test_removing_ranges_ends_by_deleting_the_key(r):
    assert r("ZREMRANGEBYRANK z -1 -1") == 1
    assert r("ZREMRANGEBYSCORE z (1 2") == 1
    assert r("ZRANGE z 0 -1") == words("a c")
    assert r("ZREMRANGEBYLEX z - +") == 2
    assert r("EXISTS z") == 0


def test_a_range_can_be_stored_over_its_source(r):
    assert r("ZRANGESTORE z z 0 1 REV") == 2
    assert r("ZRANGE z 0 -1 WITHSCORES") == words("c 3 d 4")
    assert r("ZRANGESTORE z missing 0 -1") == 0
    assert r("EXISTS z") == 0


def test_resp3_pairs_members_with_scores(local):
    r = local.client(resp3=True)
    assert r("ZRANGE z 0 0 WITHSCORES") == [[b"a", 1.0]]
    assert r("ZPOPMIN z") == [b"a", 1.0]
    assert r("ZPOPMAX z 2") == [[b"d", 4.0], [b"c", 3.0]]


def test_pops_are_logged_as_plain_pops(r, local):
    assert r("BZPOPMAX missing z 0") == words("z d 4")
    assert r("BZMPOP 0 2 missing z MIN COUNT 9") == [b"z", [*map(words, ["a 1", "b 2", "c 3"])]]
    assert local.effects() == [words("ZPOPMAX z"), words("ZPOPMIN z 3")]
    assert r("ZMPOP 1 z MIN") is None


def test_waiting_clients_are_served_in_order_or_time_out(r, local):
    first, second, third = (local.client() for _ in range(3))
    assert first("BZPOPMIN q 0") is WAITING
    assert second("BZMPOP 0 1 q MAX COUNT 5") is WAITING
    assert third("BZPOPMAX q 0.5") is WAITING
    r("ZADD q 1 a 2 b")
    assert first.read() == words("q a 1")
    assert second.read() == [b"q", [words("b 2")]]
    assert third.read() is WAITING
    local.advance(502)
    assert third.read() is None


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("ZUNION 2 z s WITHSCORES", "e 1 a 2 b 2 c 4 d 4"),
        ("ZUNION 2 z s WEIGHTS 1 10 AGGREGATE MAX WITHSCORES", "b 2 d 4 a 10 c 10 e 10"),
        ("ZINTER 2 z s WEIGHTS 2 1 WITHSCORES", "a 3 c 7"),
        ("ZINTER 2 z z WEIGHTS inf -inf WITHSCORES", "a 0 b 0 c 0 d 0"),
        ("ZINTER 2 z missing", ""),
        ("ZDIFF 2 z s WITHSCORES", "b 2 d 4"),
        ("ZDIFF 2 s z", "e"),
    ],
)
def test_algebra_takes_plain_sets_too(r, command, expected):
    r("SADD s a c e")
    assert r(command) == words(expected)


def test_storing_and_counting_combinations(r):
    r("SET text x")
    assert r("ZUNIONSTORE z 2 z text").text.startswith("WRONGTYPE")
    assert r("ZUNIONSTORE text 2 z z") == 4
    assert r("ZSCORE text d") == b"8"
    assert r("ZINTERCARD 2 z text") == 4
    assert r("ZINTERCARD 2 z text LIMIT 3") == 3
    assert r("ZDIFFSTORE z 2 z text") == 0
    assert r("EXISTS z") == 0


def test_random_members(r):
    assert {r("ZRANDMEMBER z") for _ in range(200)} == set(words("a b c d"))
    assert len(set(r("ZRANDMEMBER z 3"))) == 3
    drawn = r("ZRANDMEMBER z -9 WITHSCORES")
    assert len(drawn) == 18
    assert r("ZMSCORE", "z", *drawn[::2]) == drawn[1::2]
    assert "out of range" in r("ZRANDMEMBER", "z", -(2**62)).text


def test_a_scan_gives_every_matching_member_with_its_score(r):
    r("ZADD", "z", *(word for n in range(300) for word in (n + 0.5, f"m{n}")))
    found, cursor = {}, None
    while cursor != b"0":
        cursor, items = r("ZSCAN", "z", cursor or 0, "MATCH", "m*")
        found.update(zip(items[::2], items[1::2], strict=True))
    assert found == {b"m%d" % n: b"%d.5" % n for n in range(300)}


def test_long_members_come_back_whole(r):
    r("DEL z")
    members = [b"a" * size for size in (0, 64, 65, 255, 256, 20_000)]
    r("ZADD", "z", *[word for member in members for word in (1, member)])
    assert r("ZRANGE z 0 -1") == members
    assert r("ZUNION 2 z z") == members
    assert r("ZPOPMAX z 6")[::2] == members[::-1]

import pytest

from shardkv.engine.registry import COMMANDS
from support.differential import Workload
from support.local import START, WAITING, LocalServer
from support.resp import Error
from support.streams import all_streams

TOP = 2**64 - 1


def entry(number):
    return [b"%d-0" % number, [b"n", b"%d" % number]]


def fill(r, count):
    for number in range(1, count + 1):
        r("XADD", "s", number, "n", number)
    r("XGROUP CREATE s g 0 MKSTREAM")


def test_ids_follow_the_clock_and_never_go_back(r, local):
    assert r("XADD s * a 1") == b"%d-0" % START
    assert r("XADD s * a 1") == b"%d-1" % START
    local.advance(5)
    assert r("XADD s * a 1") == b"%d-0" % (START + 5)
    r(f"XADD s {TOP - 1}-{TOP} a 1")
    assert "equal or smaller" in r(f"XADD s {TOP - 1}-* a 1").text
    assert r("XADD s * a 1") == b"%d-0" % TOP
    r(f"XADD s {TOP}-{TOP} a 1")
    assert "exhausted" in r("XADD s * a 1").text


def test_an_empty_stream_stays(r):
    r("XADD s MAXLEN 0 1 a 1")
    assert (r("XLEN s"), r("TYPE s")) == (0, "stream")
    assert r("XADD other NOMKSTREAM * a 1") is None
    assert r("EXISTS other") == 0


def test_an_entry_over_a_gigabyte_is_refused(r):
    assert "too large" in r("XADD", "s", "*", *[bytes(1 << 20)] * 1026).text
    assert r("EXISTS s") == 0


def test_approximate_trims_take_whole_chunks_and_are_logged_exactly(r, local):
    fill(r, 450)
    local.effects()
    assert r("XTRIM s MINID ~ 100") == 0
    assert r("XTRIM s MINID ~ 150") == 100
    assert r("XTRIM s MAXLEN ~ 0 LIMIT 199") == 100
    r("XADD s MAXLEN ~ 200 451-* a 1")
    r("XADD s MAXLEN ~ 100 452-* a 1")
    assert [b" ".join(effect) for effect in local.effects()] == [
        b"XTRIM s MAXLEN 350",
        b"XTRIM s MAXLEN 250",
        b"XADD s 451-0 a 1",
        b"XADD s MAXLEN 152 452-0 a 1",
    ]


def test_a_blocked_read_keeps_the_end_that_it_saw(r, local):
    fill(r, 1)
    reader = local.client()
    assert reader("XREAD BLOCK 0 STREAMS other s $ $") is WAITING
    r("XDEL s 1")
    assert reader.read() is WAITING
    r("XADD s 2 n 2")
    assert reader.read() == [[b"s", [entry(2)]]]


def test_a_blocked_read_times_out(r, local):
    assert r("XREAD BLOCK 50 STREAMS s 0") is WAITING
    local.advance(51)
    assert r.read() is None


def test_blocked_consumers_take_turns(r, local):
    fill(r, 0)
    first, second = local.client(), local.client(resp3=True)
    assert first("XREADGROUP GROUP g a BLOCK 0 STREAMS s >") is WAITING
    assert second("XREADGROUP GROUP g b BLOCK 0 STREAMS s >") is WAITING
    r("XADD s 1 n 1")
    assert (first.read(), second.read()) == ([[b"s", [entry(1)]]], WAITING)
    r("XADD s 2 n 2")
    assert second.read() == {b"s": [entry(2)]}


@pytest.mark.parametrize(
    ("change", "code"),
    [("DEL s", "NOGROUP"), ("XGROUP DESTROY s g", "NOGROUP"), ("SET s 1", "WRONGTYPE")],
)
def test_blocked_consumers_hear_that_their_group_is_gone(r, local, change, code):
    fill(r, 0)
    readers = [local.client(), local.client()]
    for reader in readers:
        assert reader("XREADGROUP GROUP g a BLOCK 0 STREAMS s >") is WAITING
    r(change)
    assert [reader.read().text.split()[0] for reader in readers] == [code, code]


def test_a_groups_progress_spoils_no_watch(r, local):
    fill(r, 1)
    watcher = local.client()
    watcher("WATCH s")
    r("XREADGROUP GROUP g a STREAMS s >")
    r("XACK s g 1")
    watcher("MULTI")
    assert watcher("EXEC") == []


def test_idle_times_and_delivery_counts(r, local):
    fill(r, 3)
    r("XREADGROUP GROUP g a STREAMS s >")
    local.advance(100)
    assert r("XREADGROUP GROUP g a COUNT 1 STREAMS s 0") == [[b"s", [entry(1)]]]
    r("XDEL s 3")
    assert r("XPENDING s g IDLE 50 - + 1") == [[b"2-0", b"a", 100, 1]]
    assert r("XAUTOCLAIM s g b 50 0") == [b"0-0", [entry(2)], [b"3-0"]]
    local.advance(7)
    assert r("XPENDING s g - + 9") == [[b"1-0", b"a", 7, 2], [b"2-0", b"b", 7, 2]]
    assert r("XCLAIM s g a 8 2") == []
    assert r("XCLAIM s g a 7 2 IDLE 30 JUSTID") == [b"2-0"]
    assert r("XPENDING s g 2 2 9 a") == [[b"2-0", b"a", 30, 2]]
    assert r("XPENDING s g - + 9 nobody") == []
    local.advance(1)
    assert local.client(resp3=True)("XINFO CONSUMERS s g") == [
        {b"name": b"a", b"pending": 2, b"idle": 1, b"inactive": 1},
        {b"name": b"b", b"pending": 0, b"idle": 8, b"inactive": 8},
    ]


def test_counters_stop_at_the_top(r):
    most = 2**63 - 1
    fill(r, 1)
    r(f"XSETID s 1 ENTRIESADDED {most}")
    r(f"XCLAIM s g a 0 1 FORCE RETRYCOUNT {most}")
    r("XADD s 2 n 2")
    r("XCLAIM s g a 0 1")
    state = all_streams(r)[b"s"]
    assert state[b"entries-added"] == state[b"groups"][0][b"pending"][0][3] == most


def test_a_group_named_streams_hides_no_key():
    args = b"COUNT 1 GROUP streams streams STREAMS secret >".split()
    LocalServer()
    assert COMMANDS[b"xreadgroup"].locate_keys(args) == [(b"secret", "RO access")]


def test_a_replay_gives_the_same_groups():
    replica, original = LocalServer(), LocalServer(stream_node_max_entries=4)
    client, replayer = original.client(), replica.client()
    replica.keyspace.execution.set_loading(True)
    for number, command in enumerate(Workload("streams").commands(seed=5, count=3000)):
        original.advance(3)
        client(*command)
        for effect in original.effects():
            assert not isinstance(replayer(*effect), Error), effect
        if number % 10 == 0:
            assert all_streams(replayer) == all_streams(client)


@pytest.mark.parametrize(
    ("logged", "left", "pending"),
    [
        ("xtrim s maxlen = 3 limit 1", [3, 4, 5], [1, 3]),
        ("xtrim s maxlen = 3 delref", [3, 4, 5], [3]),
        ("xtrim s maxlen = 4 acked", [1, 3, 4, 5], [1, 3]),
        ("xadd s idmp p i 6-0 n 6", [1, 2, 3, 4, 5, 6], [1, 3]),
        ("xadd s keepref idmpauto p 6-0 n 6", [1, 2, 3, 4, 5, 6], [1, 3]),
        ("xdelex s ids 2 1 2", [3, 4, 5], [1, 3]),
        ("xdelex s ids 1 1 delref", [2, 3, 4, 5], [3]),
        ("xdelex s acked ids 3 1 2 4", [1, 3, 4, 5], [1, 3]),
        ("xackdel s g acked ids 2 1 2", [2, 3, 4, 5], [3]),
        ("xnack s g fail ids 1 5 retrycount 2 force", [1, 2, 3, 4, 5], [1, 3, 5]),
        ("xcfgset s idmp-duration 5", [1, 2, 3, 4, 5], [1, 3]),
        ("xidmprecord s p i 1-0", [1, 2, 3, 4, 5], [1, 3]),
    ],
)
def test_what_redis_8_logs_is_replayed(r, local, logged, left, pending):
    fill(r, 5)
    r("XREADGROUP GROUP g a COUNT 3 STREAMS s >")
    r("XACK s g 2")
    local.keyspace.execution.set_loading(True)
    assert not isinstance(r(logged), Error)
    assert r("XRANGE s - +") == [entry(number) for number in left]
    assert [row[0] for row in r("XPENDING s g - + 9")] == [b"%d-0" % n for n in pending]

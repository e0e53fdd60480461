import pytest

from shardkv.engine.blocking import stop_waiting, unblock
from support.local import WAITING
from support.resp import Error


@pytest.fixture
def waiter(local):
    def start(command):
        client = local.client()
        assert client(command) is WAITING
        return client

    return start


def test_the_longest_waiting_is_served_first(r, waiter):
    first, second, third = (waiter("BLPOP q 0") for _ in range(3))
    assert r("RPUSH q a b") == 2
    assert [first.read(), second.read(), third.read()] == [[b"q", b"a"], [b"q", b"b"], WAITING]
    assert first("BLPOP q 0") is WAITING
    r("RPUSH q c")
    assert [first.read(), third.read()] == [WAITING, [b"q", b"c"]]


def test_a_client_that_waits_on_several_keys_is_served_once(r, local, waiter):
    client = waiter("BLPOP a b b 0")
    for command in ["MULTI", "RPUSH b 1 2", "RPUSH a 3", "EXEC"]:
        r(command)
    assert client.read() == [b"a", b"3"]
    assert r("LLEN b") == 2
    assert not client.call.is_blocked()
    assert not local.keyspace.database(0).waiters


@pytest.mark.parametrize(
    ("command", "effect"),
    [
        ("BLPOP other q 0", "LPOP q"),
        ("BRPOP q 0", "RPOP q"),
        ("BLMPOP 0 1 q RIGHT COUNT 9", "RPOP q 2"),
        ("BLMOVE q to LEFT RIGHT 0", "LMOVE q to LEFT RIGHT"),
        ("BRPOPLPUSH q to 0", "RPOPLPUSH q to"),
    ],
)
def test_the_log_has_the_effect_after_the_push(r, local, waiter, command, effect):
    waiter(command)
    assert local.effects() == []
    r("RPUSH q a b")
    assert local.effects()[1:] == [b"RPUSH q a b".split(), effect.encode().split()]


def test_a_timeout_is_never_early_and_survives_a_false_alarm(r, local, waiter):
    client = waiter("BLPOP q 0.25")
    local.advance(250)
    for command in ["MULTI", "RPUSH q a", "DEL q", "EXEC", "SET q text"]:
        r(command)
    assert client.read() is WAITING
    local.advance(1)
    assert client.call.reply.take() == b"*-1\r\n"


def test_a_served_client_does_not_time_out_later(r, local, waiter):
    client = waiter("BLPOP q 1")
    r("RPUSH q a")
    client.read()
    assert client("BLPOP q 0") is WAITING
    local.advance(5000)
    assert client.read() is WAITING


def test_a_move_wakes_those_who_wait_on_its_destination(r, waiter):
    last = waiter("BLPOP c 0")
    movers = [waiter("BRPOPLPUSH b c 0"), waiter("BLMOVE a b LEFT LEFT 0")]
    r("RPUSH a item")
    assert [mover.read() for mover in movers] == [b"item", b"item"]
    assert last.read() == [b"c", b"item"]


def test_a_failed_move_leaves_the_item_to_the_next(r, waiter):
    mover, popper = waiter("BRPOPLPUSH q text 0"), waiter("BLPOP q 0")
    r("SET text x")
    r("RPUSH q a")
    assert mover.read().text.startswith("WRONGTYPE")
    assert popper.read() == [b"q", b"a"]


def test_a_renamed_list_wakes_its_new_name(r, waiter):
    client = waiter("BLPOP q 0")
    r("RPUSH other a")
    r("RENAME other q")
    assert client.read() == [b"q", b"a"]


def test_those_who_stopped_waiting_take_nothing(r, waiter):
    gone, unblocked = waiter("BLPOP q 0"), waiter("BLPOP q 0")
    stop_waiting(gone.call)
    unblock(unblocked.call, b"UNBLOCKED by hand")
    r("RPUSH q a")
    assert unblocked.read() == Error("UNBLOCKED by hand")
    assert r("LLEN q") == 1


def test_nothing_waits_inside_a_transaction(r):
    for command in ["MULTI", "BLPOP q 0", "BRPOPLPUSH q to 0"]:
        r(command)
    assert r.raw("EXEC") == b"*2\r\n*-1\r\n$-1\r\n"


@pytest.mark.parametrize(
    ("timeout", "problem"),
    [("-1", "negative"), ("soon", "not a float or out of range"), ("1e17", "out of range")],
)
def test_a_bad_timeout_is_refused(r, timeout, problem):
    assert r("BLPOP", "q", timeout) == Error(f"ERR timeout is {problem}")

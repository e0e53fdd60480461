"""Pub/sub, keyspace notifications and MONITOR, across workers."""

import re

import pytest

from support.differential import FAMILIES, Workload
from support.listening import EVERYTHING, figure, pushes, resp3, settle, wait_for_close
from support.processes import wait_until
from support.resp import encode


@pytest.fixture
def server(reused_server):
    return reused_server


def test_messages_arrive_in_the_order_acknowledged_from_any_process(server):
    listener = server.wire()
    assert listener("SUBSCRIBE news") == [b"subscribe", b"news", 1]
    publishers = [server.wire(), settle(server.wire()), settle(server.wire(1))]
    for number in range(300):
        assert publishers[number % 3]("PUBLISH", "news", number) == 1
    assert [listener.read() for _ in range(300)] == [
        [b"message", b"news", b"%d" % number] for number in range(300)
    ]


def test_a_transaction_across_workers_publishes_in_order(server):
    listener, wire = resp3(server), server.wire()
    listener("SUBSCRIBE c")
    script = "return redis.call('publish', 'c', ARGV[1])"
    wire("MULTI")
    for number in range(4):
        wire("SELECT", number)
        wire("EVAL", script, 0, number)
    assert wire("EXEC") == ["OK", 1] * 4
    assert [push[2] for push in pushes(listener)] == [b"0", b"1", b"2", b"3"]


def test_a_subscription_counts_everywhere_as_soon_as_it_is_confirmed(server):
    listener, publisher = server.wire(), settle(server.wire(1))
    for number in range(50):
        listener("SUBSCRIBE", number)
        assert publisher("PUBLISH", number, "done") == 1
        assert listener.read()[2] == b"done"
        assert listener("UNSUBSCRIBE", number)[2] == 0
        assert publisher("PUBLISH", number, "late") == 0


def test_a_new_subscriber_gets_nothing_from_before(server):
    old, new = resp3(server), resp3(server)
    old("SUBSCRIBE c")
    new.socket.sendall(encode("PUBLISH", "c", "early") + encode("SUBSCRIBE", "c"))
    assert [new.read(), new.read()] == [1, [b"subscribe", b"c", 1]]
    assert (pushes(new), len(pushes(old))) == ([], 1)


def test_the_three_kinds_are_apart(server):
    listener, wire = resp3(server), server.wire()
    confirmed = [listener(each)[2] for each in ("SUBSCRIBE ab", "PSUBSCRIBE a*", "SSUBSCRIBE ab")]
    assert confirmed == [1, 2, 1]
    assert (wire("PUBLISH ab x"), wire("SPUBLISH ab y")) == (2, 1)
    assert pushes(listener) == [
        [b"message", b"ab", b"x"],
        [b"pmessage", b"a*", b"ab", b"x"],
        [b"smessage", b"ab", b"y"],
    ]
    assert wire("PUBSUB CHANNELS a?") == wire("PUBSUB SHARDCHANNELS") == [b"ab"]
    assert (wire("PUBSUB NUMSUB ab b"), wire("PUBSUB NUMPAT")) == ([b"ab", 1, b"b", 0], 1)
    assert (figure(wire, "pubsub_clients"), figure(wire, "pubsub_channels")) == ("1", "1")


def test_a_lent_client_can_subscribe_inside_multi(server):
    wire = settle(server.wire(1))
    for command in ["HELLO 3", "MULTI", "SUBSCRIBE c", "PUBLISH c own"]:
        wire(command)
    assert wire("EXEC") == [[b"subscribe", b"c", 1], 1]
    assert pushes(wire) == [[b"message", b"c", b"own"]]


@pytest.mark.parametrize("leave", [lambda wire: wire("RESET"), lambda wire: wire.close()])
def test_subscriptions_end_with_the_connection(server, leave):
    listener, publisher = server.wire(), settle(server.wire())
    for command in ["SUBSCRIBE c", "PSUBSCRIBE *", "SSUBSCRIBE c"]:
        listener(command)
    leave(listener)
    wait_until(lambda: publisher("PUBLISH c x") + publisher("SPUBLISH c x") == 0)


def test_a_slow_subscriber_is_dropped_at_its_limit(server):
    slow, quick, publisher = server.wire(), server.wire(), settle(server.wire(1))
    publisher("CONFIG", "SET", "client-output-buffer-limit", "pubsub 1mb 0 0")
    for wire in (slow, quick):
        wire("SUBSCRIBE c")
    message = b"x" * 200_000

    def only_one_is_left():
        receivers = publisher("PUBLISH", "c", message)
        assert quick.read()[2] == message
        return receivers == 1

    wait_until(only_one_is_left)
    wait_for_close(slow)
    assert figure(publisher, "client_output_buffer_limit_disconnections") == "1"


@pytest.mark.parametrize("command", ["SUBSCRIBE", "PSUBSCRIBE", "SSUBSCRIBE"])
def test_channel_rules_hold_and_their_loss_ends_the_connection(server, command):
    admin, losing, keeping = server.wire(), resp3(server), resp3(server)
    admin("ACL SETUSER u on nopass +@all resetchannels &a &b")
    for wire, channel in [(losing, "a"), (keeping, "b")]:
        wire("AUTH u x")
        assert wire(command, "c").text.startswith("NOPERM")
        assert wire("PUBLISH c x").text.startswith("NOPERM")
        assert wire(command, channel)[2] == 1
    admin("ACL SETUSER u resetchannels &b")
    wait_for_close(losing)
    assert pushes(keeping) == []


# Keyspace notifications


def test_a_key_that_expires_unread_is_announced(server):
    listener, wire = server.wire(), server.wire(1)
    wire("CONFIG SET notify-keyspace-events KEx")
    listener("PSUBSCRIBE __key*")
    wire("SET k v PX 1")
    assert listener.read()[2:] == [b"__keyspace@1__:k", b"expired"]
    assert listener.read()[2:] == [b"__keyevent@1__:expired", b"k"]


def test_a_confined_user_hears_only_of_its_dbs(server):
    admin, confined, other = server.wire(), resp3(server), server.wire()
    admin("CONFIG SET notify-keyspace-events KA")
    admin("ACL", "SETUSER", "u", *EVERYTHING, "db=1")
    confined("AUTH u x")
    confined("PSUBSCRIBE *")
    other("SUBSCRIBE __keyspace@0__:secret")
    admin("SET secret 1")
    server.wire(1)("SET own 1")
    assert [push[2] for push in pushes(confined)] == [b"__keyspace@1__:own"]
    assert confined("PUBSUB CHANNELS") == []


@pytest.mark.parametrize("family", FAMILIES)
def test_events_are_those_of_redis(server, reference, family):
    workload = Workload(family)
    pairs = [(each.wire(), resp3(each)) for each in (server, reference)]
    for wire, listener in pairs:
        workload.configure(wire)
        wire("CONFIG SET notify-keyspace-events EAn")
        listener("PSUBSCRIBE *")
    for command in workload.commands(seed=1, count=300):
        heard = []
        for wire, listener in pairs:
            wire(*command)
            heard.append([push[2:] for push in pushes(listener)])
        assert heard[0] == heard[1], command


# MONITOR


def shown(monitor, count):
    lines = [monitor.read() for _ in range(count)]
    matched = [re.fullmatch(r"\d+\.\d{6} \[(\d+) ([a-z]*)[\d.:]*\] (.*)", line) for line in lines]
    return [" ".join(filter(None, found.groups())) for found in matched]


def test_monitor_shows_every_process_in_order(server):
    monitor, fresh, even, odd = (server.wire(db) for db in (0, 0, 0, 1))
    settle(even), settle(odd)
    assert monitor("MONITOR") == "OK"
    even("SET", "k", b"a\r\n\xff")
    fresh("AUTH user secret")
    fresh("CONFIG GET port")
    odd("EVAL", "redis.call('get', 'k')", 0)
    even("BLPOP q 0.01")
    for command in ["MULTI", "INCR n", "EXEC"]:
        odd(command)
    assert shown(monitor, 8) == [
        r'0 "SET" "k" "a\r\n\xff"',
        '0 "AUTH" "(redacted)" "(redacted)"',
        '''1 "EVAL" "redis.call('get', 'k')" "0"''',
        '1 lua "get" "k"',
        '0 "BLPOP" "q" "0.01"',
        '1 "MULTI"',
        '1 "INCR" "n"',
        '1 "EXEC"',
    ]
    assert monitor("RESET") == "RESET"
    even("GET k")
    assert monitor("PING") == "PONG"


def test_a_confined_monitor_sees_only_its_dbs(server):
    monitor, admin, own = server.wire(), server.wire(), server.wire(1)
    admin("ACL", "SETUSER", "u", *EVERYTHING, "db=1")
    monitor("AUTH u x")
    monitor("MONITOR")
    admin("SET secret 1")
    own("EVAL", "redis.call('select', 0) redis.call('get', 'secret')", 0)
    own("COPY own secret DB 0")
    own("GET own")
    assert shown(monitor, 1) == ['1 "GET" "own"']


def test_the_kernel_hides_little_of_a_stalled_subscribers_output(server):
    publisher, stalled = server.wire(), server.wire()
    publisher("CONFIG", "SET", "client-output-buffer-limit", "pubsub 100kb 0 0")
    stalled("SUBSCRIBE news")
    receivers = [publisher("PUBLISH", "news", b"x" * 10_000) for _ in range(150)]
    assert (receivers[0], receivers[-1]) == (1, 0)

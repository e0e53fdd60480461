import random

import pytest

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.dump import dump_functions
from shardkv.persistence.replay import Replayer
from shardkv.scripting.source import sha1hex
from support.datasets import dataset, load_redis_logs, populate
from support.local import LocalServer
from support.resp import encode


def log_of(*commands):
    return b"".join(encode(*command.split()) for command in commands)


def library(name, version=1):
    return b"#!lua name=%b\n-- %d" % (name.encode(), version)


def test_a_journal_split_anywhere_gives_the_same_data(local, r):
    rng = random.Random(1)
    populate(r, rng, sizes=[1, 20])
    log = local.keyspace.journal.take()
    twin = LocalServer()
    twin.keyspace.execution.set_loading(True)
    replayer = Replayer(twin.context)
    while log:
        cut = rng.randrange(1, 50)
        replayer.run(log[:cut])
        log = log[cut:]
    assert not replayer.incomplete
    assert dataset(twin.client()) == dataset(r)


def test_a_transaction_waits_for_its_exec(local, r):
    replayer = Replayer(local.context)
    replayer.run(log_of("MULTI", "SET a 1", "SELECT 1", "SET b 2"))
    assert replayer.incomplete
    assert not dataset(r)
    replayer.run(log_of("EXEC"))
    assert (replayer.incomplete, replayer.commands) == (False, 5)
    assert list(dataset(r)) == [(0, b"a"), (1, b"b")]


def test_renamed_commands_keep_their_names_in_a_log():
    server = LocalServer(rename_command={"set": ""})
    Replayer(server.context).run(log_of("set a 1"))
    assert server.client()("GET a") == b"1"


def test_flushall_empties_every_db(local, r):
    Replayer(local.context).run(log_of("SET a 1", "SELECT 3", "SET b 1", "FLUSHALL", "SET c 1"))
    assert list(dataset(r)) == [(3, b"c")]


def test_libraries_are_collected(local):
    replayer = Replayer(local.context)
    for words in [
        ["LOAD", library("flushed")],
        ["FLUSH"],
        ["RESTORE", dump_functions([library("kept"), library("deleted")])],
        ["DELETE", "deleted"],
        ["load", "REPLACE", library("kept", 2)],
    ]:
        replayer.run(encode("FUNCTION", *words))
    assert replayer.functions == [library("kept", 2)]


@pytest.mark.parametrize(
    ("commands", "cause"),
    [
        (["SET a x", "INCR a"], "'INCR a', which fails with 'ERR value is not an integer"),
        (["SET a 1", "SET a"], "'SET a', which fails with .ERR wrong number"),
        (["JSON.SET a $ 1"], "'JSON.SET a', which fails with .ERR unknown command"),
        (["EVAL return( 0"], "'EVAL return.', which fails with .ERR Error compiling"),
        (["EVAL redis.call('nope') 0"], "Unknown Redis command"),
        (["EVALSHA abc 0"], "NOSCRIPT"),
        (["FCALL f 0"], r"a function's call \(FCALL\)"),
        (["QUIT"], "the logged command 'QUIT'"),
        (["SELECT 16"], "db 16, but `databases` is 16"),
        (["EXEC"], "MULTI and EXEC do not pair up"),
        (["FUNCTION LOAD nameless"], "library 'nameless'"),
    ],
)
def test_what_cannot_be_repeated_is_named(local, commands, cause):
    with pytest.raises(FormatError, match=cause):
        Replayer(local.context).run(log_of(*commands))


@pytest.mark.parametrize("padding", [0, 2, 3000])
def test_the_torn_tail_of_a_redis_log_is_dropped_whole(padding):
    head = b"#TS:1700000000\r\n" + log_of("SET a 1")
    tail = b"#TS:1700000001\r\n" + log_of("MULTI", "SET b 2", "SET c some-value", "EXEC")
    for cut in range(len(tail)):
        server = LocalServer()
        load_redis_logs(server, head + tail[:cut] + bytes(padding))
        assert server.client()("KEYS *") == [b"a"]


def test_only_the_last_redis_log_may_be_torn(local):
    with pytest.raises(FormatError, match="truncated"):
        load_redis_logs(local, log_of("SET a 1")[:-3], log_of("SET b 2"))


@pytest.mark.parametrize("length", [b"$4", b"$6", b"$500", b"$-1", b"\0\0"])
def test_a_damaged_length_in_a_redis_log_is_refused(local, length):
    log = log_of("SET a 1", "SET b value", "SET c 3").replace(b"$5", length)
    with pytest.raises(FormatError, match="corrupt: the command at byte 27"):
        load_redis_logs(local, log)


def test_each_redis_log_starts_in_db_0(local, r):
    load_redis_logs(local, log_of("SELECT 1", "SET a 1"), log_of("SET b 2"))
    assert list(dataset(r)) == [(0, b"b"), (1, b"a")]


def test_whole_scripts_are_repeated_as_redis_4_ran_them(local, r):
    copy = "redis.call('rpush', KEYS[2], unpack(redis.call('smembers', KEYS[1])))"
    draw = "redis.call('rpush', 'draws', math.random(1000000))"
    half = "redis.call('select', 1) redis.call('incr', 'n') redis.call('publish', 'c', 'm') nope()"
    commands = [
        ("SADD", "set", *"qwertyuiop"),
        ("SCRIPT", "LOAD", copy),
        ("EVALSHA", sha1hex(copy.encode()).upper(), 2, "set", "list"),
        ("EVAL", draw, 0),
        ("EVALSHA", sha1hex(draw.encode()), 0),
        ("EVAL", half, 0),
        ("EVAL", "return redis.call('set', 'none', #redis.call('hkeys', 'absent'))", 0),
    ]
    Replayer(local.context).run(b"".join(encode(*command) for command in commands))
    assert b"".join(r("LRANGE list 0 -1")) == b"eiopqrtuwy"
    assert r("LRANGE draws 0 -1") == [b"170829"] * 2
    assert [r("GET none"), r("SELECT 1"), r("GET n")] == [b"0", "OK", b"1"]

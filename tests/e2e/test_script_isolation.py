"""What one user's Lua does must not stall the server, or change what others' scripts do."""

import json
from pathlib import Path

import pytest

from shardkv_supervisor.persistence.manifest import Manifest
from support.processes import wait_until

ENDLESS_MATCH = "local a = ('a'):rep(200):find(('.-'):rep(8) .. 'b')"
ENCODE = "return cjson.encode({1.23456})"
RANDOM = "return math.random(1e9)"


def library(name, top_level="local a = 1"):
    register = f"redis.register_function('{name}', function() return a end)"
    return f"#!lua name={name}\n{top_level} {register}"


@pytest.fixture
def server(make_server):
    users = [("--user", f"db{db} on nopass db={db} ~* +@all -@admin") for db in (0, 1)]
    return make_server("--workers", 1, *users[0], *users[1]).start()


def log_in(server, db):
    wire = server.wire()
    assert wire("AUTH", f"db{db}", "") == wire("SELECT", db) == "OK"
    return wire


@pytest.mark.parametrize("top_level", [ENDLESS_MATCH, "while true do end"])
def test_a_library_that_never_ends_is_refused(server, top_level):
    wire = log_in(server, 1)
    refusal = wire("FUNCTION", "LOAD", library("slow", top_level))
    assert refusal.text == "ERR Error registering functions: ERR FUNCTION LOAD timeout"
    assert wire("FUNCTION LIST") == []
    assert wire("FUNCTION", "LOAD", library("quick")) == b"quick"


def test_the_server_stops_while_a_library_is_being_tried(server):
    def children():
        pid = server.process.pid
        return Path(f"/proc/{pid}/task/{pid}/children").read_text().split()

    before = len(children())
    wire = log_in(server, 1)
    for _ in range(200):
        wire.send("FUNCTION", "LOAD", library("slow", ENDLESS_MATCH))
    wait_until(lambda: len(children()) > before)
    assert server.wire()("FUNCTION LIST") == []
    assert server.stop() == 0


def test_a_top_level_may_use_string_methods_as_in_redis(server):
    wire = log_in(server, 1)
    assert wire("FUNCTION", "LOAD", library("f", "local a = ('ab'):rep(2):find('ba')")) == b"f"
    assert wire("FCALL f 0") == 2


def test_a_stored_library_that_does_not_load_leaves_the_others_working(server):
    wire = server.wire()
    for name in "abc":
        assert wire("FUNCTION", "LOAD", library(name, f"local a = '{name}'")) == name.encode()
    server.stop()
    path = server.directory / "manifest"
    manifest = Manifest.decode(path.read_bytes())
    libraries = manifest.libraries() | {b"b": library("b", "missing()").encode()}
    path.write_bytes(manifest.with_functions(libraries).encode())
    wire = server.start().wire()
    assert (wire("FCALL a 0"), wire("FCALL c 0")) == (b"a", b"c")
    assert wire("FCALL b 0").text == "ERR Function not found"
    assert len(wire("FUNCTION LIST")) == 3


def test_cjson_settings_reach_only_the_users_of_the_same_dbs(server):
    operator, first, second = server.wire(), log_in(server, 0), log_in(server, 1)
    first("EVAL", "cjson.encode_number_precision(2) cjson.decode_max_depth(1)", 0)
    operator("EVAL", "cjson.encode_number_precision(3)", 0)
    wires = (log_in(server, 0), second, server.wire())
    assert [json.loads(wire("EVAL", ENCODE, 0)) for wire in wires] == [[1.2], [1.23456], [1.23]]
    assert "too many nested" in first("EVAL", "return cjson.decode('[[1]]')", 0).text
    assert second("EVAL", "return cjson.decode('[[1]]')", 0) == [[1]]


def test_a_function_uses_its_callers_cjson_settings(server):
    operator, confined = server.wire(), log_in(server, 0)
    body = "function(_, args) return cjson.encode_number_precision(args[1]) end"
    operator("FUNCTION", "LOAD", f"#!lua name=lib\nredis.register_function('digits', {body})")
    assert confined("FCALL digits 0 2") == 2
    assert (operator("FCALL digits 0"), confined("FCALL digits 0")) == (14, 2)


def test_a_confined_user_neither_seeds_nor_advances_others_random_numbers(server):
    operator, confined = server.wire(), log_in(server, 0)
    expected = operator("EVAL", "math.randomseed(7) " + RANDOM, 0)
    operator("EVAL", "math.randomseed(7)", 0)
    confined("EVAL", "math.randomseed(8) " + RANDOM, 0)
    assert operator("EVAL", RANDOM, 0) == expected

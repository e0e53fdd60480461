"""Scripts and functions across workers. Even dbs are on one worker, and odd dbs on the other."""

import hashlib
import select

import pytest

from support.processes import wait_until
from support.resp import Error

SPIN = "while true do end"


def library(name, function, body="return redis.call('get', keys[1])"):
    return f"#!lua name={name}\nredis.register_function('{function}', function(keys) {body} end)"


def wait_until_busy(wire):
    wait_until(lambda: isinstance(reply := wire("GET k"), Error) and "BUSY" in reply.text)


def test_scripts_are_known_to_every_worker(server):
    even, odd = server.wire(), server.wire(1)
    loaded = even("SCRIPT", "LOAD", "return 1")
    assert odd("EVALSHA", loaded, 0) == 1
    assert odd("EVAL", "return 2", 0) == 2
    seen = hashlib.sha1(b"return 2").hexdigest()
    assert even("EVALSHA", seen, 0) == 2
    assert odd("SCRIPT FLUSH") == "OK"
    for sha in (loaded, seen):
        assert even("EVALSHA", sha, 0).text.startswith("NOSCRIPT")


def test_what_a_transaction_loads_it_can_call(server):
    wire = server.wire(1)
    sha = hashlib.sha1(b"return 1").hexdigest()
    wire("MULTI")
    wire("SCRIPT", "LOAD", "return 1")
    wire("EVALSHA", sha, 0)
    wire("FUNCTION", "LOAD", library("lib", "f", "return 2"))
    wire("FCALL f 0")
    assert wire("EXEC") == [sha.encode(), 1, b"lib", 2]


@pytest.mark.parametrize("kind", ["SCRIPT", "FUNCTION"])
def test_a_busy_script_holds_up_one_worker_and_dies_from_any(make_server, kind):
    server = make_server("--busy-reply-threshold", 10).start()
    runner, neighbour, other = server.wire(1), server.wire(3), server.wire(0)
    assert other(kind, "KILL").text.startswith("NOTBUSY")
    other("FUNCTION", "LOAD", library("lib", "spin", SPIN))
    runner.send(*(("EVAL", SPIN, 0) if kind == "SCRIPT" else ("FCALL", "spin", 0)))
    wait_until_busy(neighbour)
    assert other("SET k v") == "OK"
    running = neighbour("FUNCTION STATS")[1]
    assert running is None if kind == "SCRIPT" else running[3] == [b"FCALL", b"spin", b"0"]
    assert (other if kind == "SCRIPT" else neighbour)(kind, "KILL") == "OK"
    assert "killed by user" in runner.read().text
    assert neighbour("GET k") is None


def test_a_confined_users_script_holds_no_other_worker(make_server):
    server = make_server("--busy-reply-threshold", 10).start()
    runner, neighbour, other = server.wire(1), server.wire(3), server.wire(0)
    assert other("ACL SETUSER cache on nopass db=1 ~* +@all") == "OK"
    assert runner("AUTH cache any") == "OK"
    runner.send("EVAL", "redis.call('select', 1) " + SPIN, 0)
    wait_until_busy(neighbour)
    assert other("SET k v") == "OK"


def test_shutdown_nosave_ends_a_script_that_has_written_and_keeps_none_of_it(make_server):
    server = make_server("--busy-reply-threshold", 10).start()
    runner, neighbour = server.wire(), server.wire()
    runner.send("EVAL", "redis.call('set', 'k', 1) " + SPIN, 0)
    wait_until_busy(neighbour)
    assert neighbour("SCRIPT KILL").text.startswith("UNKILLABLE")
    neighbour.send("SHUTDOWN NOSAVE")
    assert server.process.wait(30) == 0
    assert server.start().wire()("GET k") is None


def test_libraries_and_a_scripts_writes_survive_a_crash(server):
    wire = server.wire(1)
    assert server.wire()("FUNCTION", "LOAD", library("lib", "read")) == b"lib"
    assert wire("EVAL", "return redis.call('set', 'k', 'v')", 0) == "OK"
    server.kill()
    assert server.start().wire(1)("FCALL read 1 k") == b"v"


def test_loading_listing_and_deleting(server):
    wire = server.wire()
    code = library("lib", "f", "return 1")
    wire("FUNCTION", "LOAD", code)
    assert wire("FUNCTION", "LOAD", code).text == "ERR Library 'lib' already exists"
    assert wire("FUNCTION", "LOAD", library("other", "F")).text == "ERR Function F already exists"
    assert "compiling" in wire("FUNCTION", "LOAD", "REPLACE", library("lib", "f", "x x")).text
    assert wire("FCALL f 0") == 1
    functions = [[b"name", b"f", b"description", None, b"flags", []]]
    described = [b"library_name", b"lib", b"engine", b"LUA", b"functions", functions]
    assert wire("FUNCTION LIST LIBRARYNAME L* WITHCODE") == [
        [*described, b"library_code", code.encode()]
    ]
    assert wire("FUNCTION LIST LIBRARYNAME x") == []
    assert wire("FUNCTION DELETE lib") == "OK"
    assert wire("FCALL f 0").text == "ERR Function not found"


def test_dump_and_restore(server):
    wire = server.wire()
    wire("FUNCTION", "LOAD", library("first", "a", "return 1"))
    wire("FUNCTION", "LOAD", library("second", "b", "return 2"))
    payload = wire("FUNCTION DUMP")
    assert wire("FUNCTION", "RESTORE", payload).text == "ERR Library first already exists"
    assert "checksum" in wire("FUNCTION", "RESTORE", payload[1:], "FLUSH").text
    wire("FUNCTION FLUSH")
    wire("FUNCTION", "LOAD", library("third", "b", "return 3"))
    assert "Function b already" in wire("FUNCTION", "RESTORE", payload, "REPLACE").text
    assert wire("FCALL a 0").text == "ERR Function not found"
    assert wire("FUNCTION", "RESTORE", payload, "FLUSH") == "OK"
    assert [server.wire(1)("FCALL", name, 0) for name in "ab"] == [1, 2]


def test_dumps_pass_to_and_from_redis(server, reference):
    ours, theirs = server.wire(), reference.wire()
    ours("FUNCTION", "LOAD", library("lib", "f", "return 7"))
    assert theirs("FUNCTION", "RESTORE", ours("FUNCTION DUMP")) == "OK"
    assert theirs("FCALL f 0") == 7
    assert ours("FUNCTION", "RESTORE", theirs("FUNCTION DUMP"), "FLUSH") == "OK"
    assert ours("FCALL f 0") == 7


def test_a_change_that_cannot_be_stored_does_not_happen(server):
    wire = server.wire()
    wire("FUNCTION", "LOAD", library("lib", "f", "return 1"))
    obstacle = server.directory / "manifest.new"
    obstacle.mkdir()
    for change in (
        ("LOAD", "REPLACE", library("lib", "f", "return 2")),
        ("DELETE", "lib"),
        ("FLUSH",),
    ):
        assert wire("FUNCTION", *change).text.startswith("MISCONF")
        assert wire("FCALL f 0") == 1
    assert wire("FUNCTION", "LOAD", "REPLACE", library("lib", "f", "return 1")) == b"lib"
    obstacle.rmdir()
    assert wire("FUNCTION DELETE lib") == "OK"


def test_libraries_loaded_at_once_are_all_stored(server):
    wires = [server.wire(db) for db in range(4)]
    for number, wire in enumerate(wires):
        wire.send("FUNCTION", "LOAD", library(f"lib{number}", f"f{number}"))
    assert [wire.read() for wire in wires] == [b"lib0", b"lib1", b"lib2", b"lib3"]
    server.kill()
    assert len(server.start().wire()("FUNCTION LIST")) == 4


def test_the_supervisor_answers_while_a_library_loops(server):
    loader, other = server.wire(), server.wire()
    loader.send("FUNCTION", "LOAD", f"#!lua name=lib\nredis.log(3, 'looping') {SPIN}")
    wait_until(lambda: "looping" in server.log())
    assert other("CONFIG GET databases") == [b"databases", b"16"]
    assert not select.select([loader.socket], [], [], 0)[0]
    assert "FUNCTION LOAD timeout" in loader.read().text


def test_a_script_that_writes_and_fails_leaves_memory_and_log_alike(server):
    wire = server.wire()
    endings = ["error('x')", "redis.call('incr', KEYS[1])", "local function f() f() end f()"]
    for key, ending in enumerate(endings):
        assert isinstance(wire("EVAL", "redis.call('set', KEYS[1], 'v') " + ending, 1, key), Error)
    assert wire("MGET 0 1 2") == [b"v"] * 3
    server.kill()
    assert server.start().wire()("MGET 0 1 2") == [b"v"] * 3


def test_a_pause_that_ends_during_a_busy_script_leaves_it_killable(make_server):
    server = make_server("--busy-reply-threshold", 10).start()
    runner, neighbour, other = server.wire(1), server.wire(3), server.wire(0)
    runner.send("EVAL", SPIN, 0)
    wait_until_busy(neighbour)
    assert other("CLIENT PAUSE 50 WRITE") == "OK"
    assert other("SET k v") == "OK"  # once the pause is over
    assert neighbour("GET k").text.startswith("BUSY")
    assert other("SCRIPT KILL") == "OK"
    assert "killed by user" in runner.read().text
    assert neighbour("SET k v") == "OK"

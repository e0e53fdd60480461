"""A user without `alldbs` cannot change, read or flush others' code."""

import pytest

from support.processes import wait_until
from support.resp import Error

USERS = {"queue": 0, "queue-too": 0, "cache": 1}
FLAGS = [
    word
    for name, db in USERS.items()
    for word in ("--user", f"{name} on nopass db={db} ~* +@all -@admin")
]


def library(name, result=1):
    return f"#!lua name={name}\nredis.register_function('{name}', function() return {result} end)"


def log_in(server, user):
    wire = server.wire()
    assert wire("AUTH", user, "") == wire("SELECT", USERS[user]) == "OK"
    return wire


def load(wire, code):
    return wire("FUNCTION", "LOAD", "REPLACE", code)


def listed(wire, *options):
    return sorted(entry[1] for entry in wire("FUNCTION", "LIST", *options))


def is_refused(reply):
    return isinstance(reply, Error) and reply.text.startswith("NOPERM")


@pytest.fixture
def server(make_server):
    """It has a library of the queue's, one of the cache's and one of the operator's."""
    server = make_server(*FLAGS).start()
    assert load(log_in(server, "queue"), library("jobs")) == b"jobs"
    assert load(log_in(server, "cache"), library("pages")) == b"pages"
    assert load(server.wire(), library("common")) == b"common"
    return server


def test_only_an_owner_changes_a_library_also_after_a_restart(server):
    for result in (2, 3):
        queue, cache = log_in(server, "queue-too"), log_in(server, "cache")
        for name in ("jobs", "common"):
            assert is_refused(load(cache, library(name, 9)))
            assert is_refused(cache("FUNCTION", "DELETE", name))
        assert load(queue, library("jobs", result)) == b"jobs"
        assert (queue("FCALL jobs 0"), queue("FCALL common 0")) == (result, 1)
        server.kill()
        server.start("--workers", result + 1)


def test_a_user_reads_only_its_own_code(server):
    cache = log_in(server, "cache")
    assert listed(cache) == [b"common", b"pages"]
    assert [entry[-1] for entry in cache("FUNCTION LIST WITHCODE")] == [library("pages").encode()]
    assert cache("FUNCTION STATS")[3][1] == [b"libraries_count", 2, b"functions_count", 2]
    admin = server.wire()
    assert admin("FUNCTION", "RESTORE", cache("FUNCTION DUMP"), "FLUSH") == "OK"
    assert listed(admin) == [b"pages"]


def test_a_user_flushes_and_restores_only_its_own(server):
    admin, cache = server.wire(), log_in(server, "cache")
    own = cache("FUNCTION DUMP")
    assert cache("FUNCTION FLUSH") == "OK"
    assert listed(admin) == [b"common", b"jobs"]
    assert cache("FUNCTION", "RESTORE", own, "FLUSH") == "OK"
    assert listed(admin) == [b"common", b"jobs", b"pages"]
    old = admin("FUNCTION DUMP")
    load(log_in(server, "queue"), library("jobs", 2))
    assert is_refused(cache("FUNCTION", "RESTORE", old, "REPLACE"))
    assert is_refused(cache("SCRIPT FLUSH"))


def test_the_same_code_may_be_loaded_by_anyone_and_is_then_changed_by_nobody_alone(server):
    queue, cache = log_in(server, "queue"), log_in(server, "cache")
    assert load(cache, library("common")) == b"common"
    assert is_refused(load(cache, library("common", 2)))
    assert cache("FUNCTION", "LOAD", library("jobs")) == b"jobs"
    assert is_refused(load(cache, library("jobs", 2)))
    assert is_refused(load(queue, library("jobs", 2)))
    assert queue("FUNCTION DELETE jobs") == "OK"
    assert cache("FCALL jobs 0") == 1
    assert load(cache, library("jobs", 2)) == b"jobs"


def test_owners_are_kept_by_the_operators_dump_and_set_only_by_the_operator(server):
    admin, queue, cache = server.wire(), log_in(server, "queue"), log_in(server, "cache")
    assert admin("FUNCTION", "RESTORE", admin("FUNCTION DUMP"), "FLUSH") == "OK"
    for_the_queue = library("gift") + "\n-- shardkv owners: db=0"
    load(cache, for_the_queue)
    assert listed(queue, "WITHCODE") == [b"jobs"]
    load(admin, for_the_queue)
    assert listed(queue, "WITHCODE") == [b"gift", b"jobs"]
    assert listed(cache, "WITHCODE") == [b"pages"]


def test_a_selector_for_other_commands_gives_no_say_over_libraries(server):
    assert server.wire()("ACL", "SETUSER", "cache", "(alldbs +info)") == "OK"
    assert is_refused(load(log_in(server, "cache"), library("jobs", 2)))


def test_scripts_can_be_loaded_before_select(server):
    cache = server.wire()
    cache("AUTH", "cache", "")
    sha = cache("SCRIPT", "LOAD", "return 7")
    assert (cache("SCRIPT", "EXISTS", sha), cache("WAIT 0 0")) == ([1], 0)
    assert is_refused(cache("EVALSHA", sha, 0))
    cache("SELECT 1")
    assert cache("EVALSHA", sha, 0) == 7


def test_a_user_is_not_led_to_call_a_strangers_function(server):
    assert is_refused(log_in(server, "queue")("FCALL pages 0"))
    assert server.wire()("FCALL pages 0") == 1


@pytest.mark.parametrize("kind", ["SCRIPT", "FUNCTION"])
def test_a_user_sees_and_kills_only_its_own_busy_code(server, kind):
    queue, colleague, cache = (log_in(server, user) for user in USERS)
    server.wire()("CONFIG SET busy-reply-threshold 1")
    load(queue, library("spin", "(function() while true do end end)()"))
    queue.send(*(["FCALL", "spin"] if kind == "FUNCTION" else ["EVAL", "while true do end"]), 0)
    wait_until(lambda: isinstance(colleague("GET k"), Error))
    assert is_refused(cache(kind, "KILL"))
    assert cache("FUNCTION STATS")[1] is None
    assert (colleague("FUNCTION STATS")[1] is None) == (kind == "SCRIPT")
    assert colleague(kind, "KILL") == "OK"
    assert "killed by user" in queue.read().text

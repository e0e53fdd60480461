import gc
import hashlib

import pytest

from shardkv.engine.procedures import IMPLEMENTATIONS, KILL_SCRIPT
from shardkv.engine.scripts.script_cache import MOST_SEEN, Program
from shardkv.engine.shared_state import CONDITIONS, FUNCTIONS
from shardkv.scripting.sandbox import Sandbox
from shardkv.scripting.source import UNDECLARED
from support.local import LocalServer

LIBRARY = b"""#!lua name=lib
redis.register_function('Put', function(keys, args) return redis.call('set', keys[1], args[1]) end)
redis.register_function{function_name='peek', flags={'no-writes'},
  callback=function(keys) return redis.call('get', keys[1]) end}
"""


def shared(code):
    """A library as the supervisor shares it."""
    sandbox = Sandbox(for_functions=True)
    functions = sandbox.load_library(sandbox.compile_library(code), 60.0)
    return code, [function[1:] for function in functions]


def sha(body):
    return hashlib.sha1(body.encode()).hexdigest()


def test_eval_caches_its_script_for_evalsha(r):
    body = "local old = redis.call('get', KEYS[1]) redis.call('set', KEYS[1], ARGV[1]) return old"
    assert r("EVAL", body, 1, "n", 2) is None
    assert r("EVALSHA", sha(body).upper(), 1, "n", 3) == b"2"
    assert r("SCRIPT", "EXISTS", sha(body), sha("other")) == [1, 0]
    assert r("SCRIPT FLUSH") == "OK"
    assert r("EVALSHA", sha(body), 1, "n", 3).text.startswith("NOSCRIPT")


def test_a_script_that_does_not_compile_is_not_cached(r):
    assert r("SCRIPT", "LOAD", "x x").text.startswith("ERR Error compiling script")
    assert r("EVAL", "x x", 0).text.startswith("ERR Error compiling script")
    assert r("SCRIPT", "EXISTS", sha("x x")) == [0]


def test_only_the_least_recent_of_evals_scripts_is_evicted(r):
    r("SCRIPT", "LOAD", "return 'loaded'")
    for number in range(MOST_SEEN):
        r("EVAL", f"return {number}", 0)
    r("EVALSHA", sha("return 0"), 0)
    r("EVAL", "return 'new'", 0)
    bodies = ["return 'loaded'", "return 0", "return 1", "return 2", "return 'new'"]
    assert r("SCRIPT", "EXISTS", *map(sha, bodies)) == [1, 1, 0, 1, 1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (("EVAL", "return 1", -1), "can't be negative"),
        (("EVAL", "return 1", 2, "k"), "can't be greater"),
        (("EVAL", "redis.call('what')", 0), "Unknown Redis command called from script"),
        (("EVAL", "redis.call('get')", 0), "Wrong number of args"),
        (("EVAL", "redis.call('multi')", 0), "not allowed from script"),
        (("EVAL", "redis.call('eval', 'return 1', 0)", 0), "not allowed from script"),
        (("EVAL_RO", "redis.call('set', 'k', 1)", 0), "not allowed from read-only scripts"),
        (("EVAL", "#!lua flags=no-writes\nredis.call('set', 'k', 1)", 0), "read-only scripts"),
        (("EVAL_RO", "#!lua\nreturn 1", 0), "with write flag using *_ro"),
        (("FCALL", "none", 0), "Function not found"),
        (("SCRIPT", "DEBUG", "YES"), "not supported"),
    ],
)
def test_refusals(r, words, message):
    assert message in r(*words).text
    assert r("GET k") is None


@pytest.mark.parametrize(
    ("read", "after"), [("'xread'", "0"), ("'xreadgroup', 'group', 'g', 'me'", "'>'")]
)
def test_a_blocking_stream_read_does_not_wait_in_a_script(r, read, after):
    body = f"return redis.call({read}, 'block', 0, 'streams', 's', {after})"
    r("XGROUP CREATE s g $ MKSTREAM")
    assert r("EVAL", body, 0) is None
    r("XADD s 1-1 f v")
    assert r("EVAL", body, 0) == [[b"s", [[b"1-1", [b"f", b"v"]]]]]


def test_effects_are_logged_as_one_group_whatever_set_repl_says(r, local):
    body = """
        redis.call('set', 'a', 1) redis.call('get', 'a')
        redis.set_repl(redis.REPL_NONE) redis.call('set', 'b', 1)
        redis.set_repl(redis.REPL_ALL) redis.call('set', 'c', 1) error('halfway')
    """
    assert "halfway" in r("EVAL", body, 0).text
    logged = [b" ".join(words) for words in local.effects()]
    assert logged == [b"SELECT 0", b"MULTI", b"SET a 1", b"SET b 1", b"SET c 1", b"EXEC"]


def test_select_and_setresp_stay_inside_the_script(r):
    r("EVAL", "redis.setresp(3) redis.call('select', 1) redis.call('set', 'k', 1)", 0)
    assert r.raw("GET k") == b"$-1\r\n"
    assert r("EVAL", "return redis.call('get', 'k') == false", 0) == 1


def test_a_script_inside_multi(r):
    r("MULTI")
    r("EVAL", "return redis.call('set', 'n', 1)", 0)
    r("EVAL", "return redis.error_reply('MY own')", 0)
    r("GET n")
    assert r.raw("EXEC") == b"*3\r\n+OK\r\n-MY own\r\n$1\r\n1\r\n"


@pytest.mark.parametrize("call", ["redis.call", "return redis.pcall"])
def test_a_commands_error_is_counted_once(r, local, call):
    r("EVAL", call + "('select', 99)", 0)
    stats = local.context.namespaces.host.stats
    assert stats.errors == {b"ERR": 1}
    for name in (b"eval", b"select"):
        assert stats.by_command[local.context.commands[name].number].failed == 1


def test_writes_are_refused_when_they_cannot_be_logged(r, local):
    local.context.conditions.set_log_failure(b"MISCONF disk full")
    assert r("EVAL", "return redis.call('get', 'k')", 0) is None
    assert r("EVAL", "redis.call('set', 'k', 1)", 0).text.startswith("MISCONF")
    assert r("EVAL", "#!lua\nreturn 1", 0).text.startswith("MISCONF")


def test_a_declared_reader_runs_while_writes_are_paused(r, local):
    local.context.supervisor.share(FUNCTIONS, b"lib", shared(LIBRARY))
    local.context.supervisor.share(
        CONDITIONS, b"pause", [local.keyspace.execution.now + 1000, False]
    )
    assert r("EVAL", "#!lua flags=no-writes\nreturn 1", 0) == 1
    assert r("FCALL peek 1 k") is None


def test_functions_follow_the_shared_libraries(r, local):
    local.context.supervisor.share(FUNCTIONS, b"lib", shared(LIBRARY))
    assert r("FCALL put 1 k v") == "OK"
    assert r("FCALL_RO peek 1 k") == b"v"
    assert "write flag" in r("FCALL_RO put 1 k v").text
    local.context.supervisor.share(FUNCTIONS, b"lib", shared(LIBRARY.replace(b"peek", b"look")))
    assert r("FCALL look 1 k") == b"v"
    assert r("FCALL peek 1 k").text == "ERR Function not found"
    local.context.supervisor.share(FUNCTIONS, None, None)
    assert r("FCALL look 1 k").text == "ERR Function not found"


def run_busy(body, meanwhile):
    local = LocalServer(busy_reply_threshold=1)
    context = local.context
    other = local.client()
    context.serve_while_busy = lambda: meanwhile(
        other, lambda kind: IMPLEMENTATIONS[KILL_SCRIPT.name](context, kind, False, 0, None)
    )
    reply = local.client()("EVAL", body, 0)
    assert other("PING") == "PONG"
    return reply


def test_a_slow_script_makes_others_busy_until_it_is_killed():
    heard = []

    def meanwhile(other, kill):
        heard.extend([other("GET k").text.encode(), kill(b"FUNCTION"), kill(b"SCRIPT")])

    assert "killed by user" in run_busy("while true do end", meanwhile).text
    busy = b"BUSY Redis is busy running a script. You can only call SCRIPT KILL or SHUTDOWN NOSAVE."
    assert [text[: len(busy)] for text in heard] == [busy, busy, b""]


def test_a_script_that_has_written_cannot_be_killed():
    heard = set()
    body = "redis.call('set', 'k', 1) for i = 1, 3e6 do end return 'done'"
    assert run_busy(body, lambda other, kill: heard.add(kill(b"SCRIPT")[:10])) == b"done"
    assert heard == {b"UNKILLABLE"}


def test_one_change_moves_a_function_between_libraries(r, local):
    local.context.supervisor.share(FUNCTIONS, b"lib", shared(LIBRARY))
    assert r("FCALL put 1 k v") == "OK"
    local.context.supervisor.share(
        FUNCTIONS, None, {b"lib": None, b"new": shared(LIBRARY.replace(b"=lib", b"=new"))}
    )
    assert b"=new" in local.context.namespaces.host.libraries.find(b"put").code
    assert r("FCALL peek 1 k") == b"v"


def test_a_call_loads_only_its_own_library(r, local, caplog):
    local.context.supervisor.share(FUNCTIONS, b"lib", shared(LIBRARY))
    broken = (b"#!lua name=broken\nmissing()", [(b"other", None, 0)])
    local.context.supervisor.share(FUNCTIONS, b"broken", broken)
    assert r("FCALL put 1 k v") == "OK"
    assert r("FCALL unknown 0").text == "ERR Function not found"
    assert "does not load" not in caplog.text
    assert r("FCALL other 0").text == "ERR Function not found"
    assert "does not load" in caplog.text


def test_writes_before_lua_runs_out_of_memory_are_logged(r, local):
    body = b"redis.call('set', 'k', 1) return string.rep('x', 2^30)"
    sandbox = Sandbox(memory_limit=8 * 1024**2)
    program = Program(sandbox, sandbox.compile(body), b"name", body, UNDECLARED, False)
    local.context.namespaces.host.scripts.by_body[body] = program
    assert "not enough memory" in r("EVAL", body, 0).text
    assert r("GET k") == b"1"
    logged = [b" ".join(words) for words in local.effects()]
    assert logged == [b"SELECT 0", b"MULTI", b"SET k 1", b"EXEC"]


def test_a_flush_frees_the_lua_state_without_the_cycle_collector(r):
    def states():
        return sum(type(each).__name__ == "LuaRuntime" for each in gc.get_objects())

    gc.collect()
    gc.disable()  # a server never runs a full collection
    try:
        before = states()
        r("EVAL", "return cjson.decode('[null]')", 0)
        assert states() > before
        r("SCRIPT FLUSH")
        assert states() == before
    finally:
        gc.enable()


def test_a_flush_forgets_the_script_that_ran_last(r):
    sha = r("SCRIPT", "LOAD", "return 1")
    assert r("EVALSHA", sha, 0) == 1
    r("SCRIPT FLUSH")
    assert r.raw("EVALSHA", sha, 0).startswith(b"-NOSCRIPT")

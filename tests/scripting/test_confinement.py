"""A script reaches no file, no Python object and no unbounded memory or time."""

import subprocess
import sys
import tracemalloc

import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import Reply
from shardkv.scripting.runner import AbortScript


@pytest.mark.parametrize(
    "name",
    [
        "io",
        "dofile",
        "loadfile",
        "require",
        "package",
        "module",
        "print",
        "debug",
        "python",
        "getfenv",
        "setfenv",
        "newproxy",
        "jit",
        "ffi",
    ],
)
def test_no_way_out_by_name(lua, name):
    missing = b"nonexistent global variable '%b'" % name.encode()
    assert missing in lua(f"return {name}")
    assert missing in lua(f"return loadstring('return {name}')()")
    assert missing in lua(f"return coroutine.wrap(function() return {name} end)()")


def test_os_has_only_a_clock(lua):
    assert lua.text("next(os) .. tostring(next(os, 'clock'))") == b"clocknil"


def test_nothing_reachable_is_a_python_object(lua):
    lua.reply = b"%2\r\n:1\r\n_\r\n+a\r\n*1\r\n_\r\n"
    walk = """
        local seen, count = {}, 0
        local function walk(value)
          if value == nil or seen[value] then return end
          seen[value], count = true, count + 1
          assert(type(value) ~= 'userdata' or value == cjson.null)
          walk(getmetatable(value))
          if type(value) == 'table' then for k, v in pairs(value) do walk(k) walk(v) end end
        end
        walk({_G, '', redis.call('x'), {pairs(_G)}, cjson.new()})
        return count > 200
    """
    assert lua(walk) == b":1\r\n"


def test_a_fault_in_the_host_ends_the_script_unseen(lua):
    lua.reply = KeyError("fault")
    with pytest.raises(KeyError, match="fault"):
        lua("pcall(redis.call, 'first') redis.call('second')")
    assert lua.commands == [[b"first"]]
    assert lua("return 1") == b":1\r\n"


@pytest.mark.parametrize(
    "body",
    [
        "return redis.call('first')",
        "redis.pcall('first') redis.call('second')",
        "pcall(redis.call, 'first') while true do end",
        "xpcall(function() redis.call('first') end, function() redis.call('second') end)",
        "coroutine.resume(coroutine.create(redis.call), 'first') while true do end",
        "pcall(coroutine.wrap(function() pcall(redis.pcall, 'first') end)) return {1}",
        "load(function() redis.call('first') end) while true do end",
    ],
)
def test_the_host_can_abort_a_script(lua, body):
    lua.reply, lua.seconds, reply = AbortScript(), 60.0, Reply(False)
    with pytest.raises(AbortScript) as raised:
        lua.sandbox.runner.run(lua, lua.sandbox.compile(body.encode()), b"", [b"", b""], 0, reply)
    assert raised.value is lua.reply
    assert lua.commands == [[b"first"]]
    assert reply.take() == b""
    assert lua("return 1") == b":1\r\n"


def test_a_key_that_lua_cannot_have_is_an_error(lua):
    assert b"table index is nil" in lua(r"cmsgpack.unpack('\129\192\1')")
    assert b"table index is NaN" in lua(r"cmsgpack.unpack('\129\202\127\192\0\0\1')")


def test_no_bytecode(lua):
    dump = "string.dump(function() return 1 end)"
    assert b"near 'char(27)'" in lua.text(f"select(2, loadstring({dump}))")
    reader = f"coroutine.wrap(function() coroutine.yield({dump}) end)"
    assert b"near 'char(27)'" in lua.text(f"select(2, load({reader}))")
    with pytest.raises(ReplyError, match="unexpected symbol"):
        lua.sandbox.compile(lua.text(dump))


@pytest.mark.parametrize(
    "body",
    [
        "x = 1",
        "redis = nil",
        "redis.call = 1",
        "string.rep = 1",
        "cjson.encode = 1",
        "rawset(_G, 'x', 1)",
        "table.insert(math, 1)",
        "setmetatable(_G, {})",
        "getmetatable(_G).__index = {}",
        "getmetatable('').__index.rep = 1",
        "select(2, pairs(redis)).call = 1",
        "loadstring('x = 1')()",
    ],
)
def test_shared_tables_are_read_only(lua, body):
    assert b"Attempt to modify a readonly table" in lua(body)


@pytest.mark.parametrize(
    "body",
    [
        "return string.rep('x', 2^30)",
        "local t = {} for i = 1, 1e9 do t[i] = {} end",
        "local t = {} for i = 1, 1e9 do t[i] = i end",
        "local s = 'x' while true do s = s .. s end",
        "local s, t = ('x'):rep(1e6), {} for i = 1, 1e9 do t[i] = s .. i end",
        "local t = {} while true do pcall(function() t[#t + 1] = ('x'):rep(1e5) .. #t end) end",
        "local t = {} coroutine.wrap(function() while true do t = {t} end end)()",
        "collectgarbage('stop') collectgarbage('setpause', 1e6) local t while 1 do t = {t} end",
        "local t = {1} for i = 1, 15 do t = {t, t, t, t} end return cmsgpack.pack(t)",
        "local t = {} for i = 1, 1e9 do t[i] = redis.sha1hex(i) end",
        "local t = {} for i = 1, 1e9 do t[i] = redis.call('x') end",
        "local t = {1} for i = 1, 100 do t = {t, t} end return t",
        "local t = {('x'):rep(1e5)} for i = 2, 1000 do t[i] = t[1] end return t",
        "local t = {('x'):rep(1e5)} for i = 2, 1000 do t[i] = t[1] end redis.call(unpack(t))",
        "local t = {('x'):rep(1e5)} for i = 2, 1000 do t[i] = t[1] end return {t}",
        r"cjson.encode(('\0'):rep(1e6))",
        r"cmsgpack.unpack('\221\0\16\0\0' .. ('\144'):rep(2^20))",
        "cjson.decode('[' .. ('[],'):rep(3e5) .. '0]')",
        "cjson.decode('[' .. ('0,'):rep(6e5) .. '0]')",
        "local json = cjson.new() json.decode_max_depth(1e9) json.decode(('['):rep(1e6))",
        "local t = {1} for i = 1, 100 do t = {t, t} end return cjson.encode(t)",
    ],
)
def test_memory_is_bounded_and_comes_back(small_lua, body):
    small_lua.reply = b"*100\r\n" + b"$1\r\na\r\n" * 100
    assert small_lua(body).startswith(b"-ERR not enough memory")
    assert small_lua.sandbox.used_memory() < 1024**2
    assert small_lua("return 1") == b":1\r\n"


def test_garbage_does_not_count_against_the_limit(small_lua):
    body = "local s = ('x'):rep(5e5) for i = 1, 200 do local t = {s .. i} end return 1"
    assert small_lua(body) == b":1\r\n"


@pytest.mark.parametrize(
    ("header", "items", "size"), [(b"*18\r\n", 18, 10**5), (b"", 1, 3 * 10**6)]
)
def test_garbage_does_not_keep_a_reply_out(small_lua, header, items, size):
    small_lua.reply = header + b"".join(
        b"$%d\r\n%b\r\n" % (size, bytes([item]) * size) for item in range(items)
    )
    for _ in range(4):
        body = "for i = 1, 4 do tostring(i):rep(15e5) redis.call('x') end return 1"
        assert small_lua(body) == b":1\r\n"


def test_a_library_cannot_hoard_memory_across_calls(new_lua):
    lua = new_lua(for_functions=True, memory_limit=8 * 1024**2)
    program = lua.sandbox.compile_library(
        b"local t = {} redis.register_function('f', function()"
        b" t[#t + 1] = ('x'):rep(5e4) .. #t end)"
    )
    (hoard,) = lua.sandbox.load_library(program, 60.0)
    replies = [lua.run(hoard.program) for _ in range(400)]
    assert replies[-1].startswith(b"-ERR not enough memory")
    assert lua.sandbox.used_memory() < 9 * 1024**2
    lua.sandbox.forget(hoard.program)
    assert lua("return 1") == b":1\r\n"


@pytest.mark.parametrize("call", ["redis.call", "return redis.call", "redis.acl_check_cmd"])
@pytest.mark.parametrize("count", [10, 24, 25, 100])
def test_one_string_many_times_is_too_large_a_command(small_lua, call, count):
    body = f"local s = ARGV[1] {call}('get'{', s' * (count - 1)})"
    argument = b"x" * 1024**2
    tracemalloc.start()
    try:
        reply = small_lua(body, argument)
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert reply.startswith(b"-ERR not enough memory")
    assert small_lua.commands == []
    assert peak < 10 * 1024**2


def test_a_large_command_within_the_limit(small_lua):
    small_lua(f"redis.call('x', ARGV[1]{', 1' * 18})", b"y" * 1024**2)
    assert small_lua.commands == [[b"x", b"y" * 1024**2] + [b"1"] * 18]


def test_calls_with_the_heap_full_to_the_brim(small_lua):
    small_lua.reply = b"$1000\r\n" + b"x" * 1000 + b"\r\n"
    body = """
        local held
        local function fill() while true do held = {held} end end
        for i = 1, 20 do
          pcall(fill) pcall(redis.call, 'x') pcall(redis.call, _G, math, os, type, held)
        end
    """
    assert small_lua(body).startswith((b"$-1", b"-ERR not enough memory"))
    assert small_lua("return 1") == b":1\r\n"


def test_values_too_large_to_come_in(small_lua):
    huge = b"x" * 9 * 1024**2
    assert small_lua("return 1", huge) == b"-ERR not enough memory\r\n"
    small_lua.reply = b"$%d\r\n%b\r\n" % (len(huge), huge)
    assert small_lua("redis.call('x')").startswith(b"-ERR not enough memory")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("local t = {} t[1] = t return t", b"reached lua stack limit"),
        ("local function f() return 1 + f() end f()", b"stack overflow"),
        ("local function f() ('a'):gsub('a', f) end f()", b"stack overflow"),
        ("local function f() coroutine.wrap(f)() end f()", b"stack overflow"),
        ("local function f() table.sort({1, 2}, f) end f()", b"C stack overflow"),
        ("local function f() assert(pcall(f)) end f()", b"C stack overflow"),
        (
            "local t = setmetatable({}, {__index=function(t) ('a'):gsub('a', t) end}) return t.a",
            b"C stack overflow",
        ),
        (
            "local m = {__lt=function(a) table.sort({a, a}) end} m.__lt(setmetatable({}, m))",
            b"C stack overflow",
        ),
        ("assert(loadstring(('('):rep(1e5)))", b"too many syntax levels"),
        ("string.find(('a'):rep(1e6), ('a?'):rep(1e6))", b"pattern too complex"),
        ("cjson.decode(('['):rep(1e6))", b"too many nested"),
        ("local t = {} t[1] = t cjson.encode(t)", b"excessive nesting"),
        (r"cmsgpack.unpack(('\145'):rep(1e6))", b"nested too deeply"),
    ],
)
def test_nesting_is_bounded(lua, body, message):
    assert message in lua(body)
    assert lua.text("(select(2, pcall(string.gsub, 'a', 'a', string.upper)))") == b"A"


@pytest.mark.parametrize(
    "body",
    [
        "spin()",
        "while true do pcall(spin) end",
        "while true do xpcall(spin, spin) end",
        "while true do xpcall(error, spin) end",
        "while true do coroutine.resume(coroutine.create(spin)) end",
        "while true do pcall(coroutine.wrap(spin)) end",
        "while true do redis.pcall('x') end",
        "local s = '[' .. ('[],'):rep(1e5) .. '0]' while true do pcall(cjson.decode, s) end",
        "local function dive() while true do pcall(dive) end end dive()",
        "local t = {} for i = 1, 100 do t = {t, t} end return t",
    ],
)
def test_a_kill_cannot_be_swallowed(lua, body):
    lua.kill_at_pulse = 3
    reply = lua("local function spin() while true do end end " + body, time_limit=0.0)
    assert reply.startswith(b"-ERR Script killed by user with SCRIPT KILL... script: NAME")
    assert lua.pulses == 3
    assert lua("return 1") == b":1\r\n"


def test_no_pulse_within_the_time_limit(lua):
    lua("for i = 1, 1e6 do end")
    assert lua.pulses == 0


def test_lupa_is_imported_at_the_first_script():
    check = "import sys, shardkv.scripting.sandbox; sys.exit('lupa' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", check]).returncode == 0

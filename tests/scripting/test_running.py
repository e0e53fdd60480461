import logging

import pytest

from shardkv.protocol.errors import ReplyError


@pytest.mark.parametrize(
    ("value", "resp2", "resp3"),
    [
        ("'a'", b"$1\r\na\r\n", None),
        ("-3.9", b":-3\r\n", None),
        ("1e30", b":-9223372036854775808\r\n", None),
        ("true", b":1\r\n", None),
        ("false", b"$-1\r\n", b"_\r\n"),
        ("nil", b"$-1\r\n", b"_\r\n"),
        ("type", b"$-1\r\n", b"_\r\n"),
        ("{1.5, {'x'}, nil, 4}", b"*2\r\n:1\r\n*1\r\n$1\r\nx\r\n", None),
        (r"{ok='a\r\nb'}", b"+a  b\r\n", None),
        (r"{err='MINE a\nb'}", b"-MINE a b\r\n", None),
        ("{double=3.5}", b"$3\r\n3.5\r\n", b",3.5\r\n"),
        ("{big_number='12'}", b"$2\r\n12\r\n", b"(12\r\n"),
        ("{map={a=1}}", b"*2\r\n$1\r\na\r\n:1\r\n", b"%1\r\n$1\r\na\r\n:1\r\n"),
        ("{set={a=1}}", b"*1\r\n$1\r\na\r\n", b"~1\r\n$1\r\na\r\n"),
        ("{verbatim_string={format='txt', string='a'}}", b"$1\r\na\r\n", b"=5\r\ntxt:a\r\n"),
        ("setmetatable({}, {__index=function() error('ran') end})", b"*0\r\n", None),
        ("redis.error_reply('oops')", b"-ERR oops\r\n", None),
        ("redis.status_reply('FINE')", b"+FINE\r\n", None),
    ],
)
def test_results(lua, value, resp2, resp3):
    assert lua("return " + value) == resp2
    assert lua("return " + value, protocol=3) == (resp3 or resp2)


@pytest.mark.parametrize(
    ("reply", "as_json"),
    [
        (b"$3\r\na\r\n\r\n", rb'"a\r\n"'),
        (b"$-1\r\n", b"false"),
        (b"*-1\r\n", b"false"),
        (b"_\r\n", b"null"),
        (b":-12\r\n", b"-12"),
        (b"+PONG\r\n", b'{"ok":"PONG"}'),
        (b"*3\r\n:1\r\n*1\r\n+OK\r\n$-1\r\n", b'[1,[{"ok":"OK"}],false]'),
        (b"%1\r\n$1\r\na\r\n,1.5\r\n", b'{"map":{"a":{"double":1.5}}}'),
        (b"~1\r\n$1\r\na\r\n", b'{"set":{"a":true}}'),
        (b"#t\r\n", b"true"),
        (b"(12\r\n", b'{"big_number":"12"}'),
        (b"*0\r\n", b"{}"),
        (b"*4\r\n*0\r\n*0\r\n_\r\n:1\r\n", b"[{},{},null,1]"),
        (b"=5\r\ntxt:a\r\n", b'{"verbatim_string":{"format":"txt","string":"a"}}'),
    ],
)
def test_replies_become_lua_values(lua, reply, as_json):
    lua.reply = reply
    assert lua.text("cjson.encode(redis.call('x'))") == as_json


@pytest.mark.parametrize("count", [3999, 4000, 4001, 9000])
@pytest.mark.parametrize("item", [b":1\r\n", b"*0\r\n", b"*1\r\n+a\r\n", b"*2\r\n$-1\r\n:2\r\n"])
def test_long_replies_come_in_and_go_out(lua, item, count):
    lua.reply = b"*%d\r\n" % count + item * count
    assert lua("return (redis.call('x'))") == lua.reply
    assert lua("return {1, redis.call('x')}") == b"*2\r\n:1\r\n" + lua.reply


@pytest.mark.parametrize(
    "body",
    [
        "got = select(2, pcall(redis.call, 'x', 1))",
        "got = setmetatable({}, {__index=function(_, name) return redis.call(name, 1) end}).x",
        "for reply in function() return redis.call('x', 1) end do got = reply break end",
        "table.sort({1, 2}, function() got = got or redis.call('x', 1) end)",
        "('x'):gsub('.', function(name) got = redis.call(name, 1) end)",
        "table.foreach({x=1}, function(...) got = redis.call(...) end)",
        "load(function() got = redis.call('x', 1) end)",
        "xpcall(error, function() got = redis.call('x', 1) end)",
        "got = coroutine.wrap(redis.call)('x', 1)",
    ],
)
def test_a_command_can_be_called_from_anywhere(lua, body):
    lua.reply = b"*2\r\n:1\r\n$1\r\na\r\n"
    assert lua(f"local got; {body} return got") == lua.reply
    assert lua.commands == [[b"x", b"1"]]


@pytest.mark.parametrize("name", ["call", "pcall"])
def test_a_call_without_words_does_not_leave_the_script_for_the_next_one(lua, name):
    assert b"at least one argument" in lua(f"return redis.{name}()")
    assert lua(f"pcall(redis.{name}) redis.call('x') return 1") == b":1\r\n"
    assert (lua("return 2"), lua.commands) == (b":2\r\n", [[b"x"]])


def test_a_script_seems_to_run_in_luas_main_thread(lua):
    assert lua.text("tostring(coroutine.running())") == b"nil"
    assert lua.text("type(coroutine.wrap(coroutine.running)())") == b"thread"
    assert b"attempt to yield across" in lua("coroutine.yield(6, 'x')")
    assert b"attempt to yield across" in lua.text("select(2, pcall(coroutine.yield, 6, 'x'))")
    assert lua.commands == []


def test_a_stack_overflow_in_resume_does_not_let_a_script_wait_for_the_next_one(lua):
    body = """
        local deepest
        local function descend(level, stop)
            deepest = level
            if level == stop then coroutine.wrap(function() return unpack({}, 1, 7000) end)() end
            return (descend(level + 1, stop))
        end
        pcall(descend, 1)
        pcall(descend, 1, deepest - 100)
        return select(3, pcall(pcall, coroutine.yield, 'suspended'))
    """
    assert b"attempt to yield across" in lua(body)
    assert lua("return 2") == b":2\r\n"


@pytest.mark.parametrize("size", [0, 191, 192, 8127, 8128, 70000])
def test_strings_of_any_length_come_in_tables(lua, size):
    lua.reply = b"*2\r\n$%d\r\n%b\r\n:1\r\n" % (size, b"x" * size)
    assert lua("return (redis.call('x'))") == lua.reply


def test_tables_come_into_a_coroutine(lua):
    lua.reply = b"*2\r\n*1\r\n:1\r\n:2\r\n"
    body = """
        local function inner() collectgarbage() coroutine.yield(redis.call('x')) end
        return coroutine.wrap(function()
          for i = 1, 2e4 do cjson.decode('[[1], {"a": [2]}]') end
          return coroutine.wrap(inner)()
        end)()
    """
    assert lua(body) == lua.reply


@pytest.mark.parametrize(("keys", "total"), [(0, 0), (0, 2), (1, 3), (3, 5), (9000, 20000)])
def test_keys_and_arguments(lua, keys, total):
    words = [b"%d" % number for number in range(total)]
    joined = b",".join(words[:keys]) + b"|" + b",".join(words[keys:])
    reply = lua(
        "return table.concat(KEYS, ',') .. '|' .. table.concat(ARGV, ',')", *words, keys=keys
    )
    assert reply == b"$%d\r\n%b\r\n" % (len(joined), joined)


def test_numbers_become_words(lua):
    lua("redis.call('x', 3, -0.25, 2^53 - 1, 1e100)")
    assert lua.commands == [[b"x", b"3", b"-0.25", b"9007199254740991", b"1e+100"]]


@pytest.mark.parametrize("count", [22, 23, 24, 7999])
def test_long_commands(lua, count):
    lua(f"local t = {{}} for i = 1, {count} do t[i] = i end redis.call('x', unpack(t))")
    assert lua.commands == [[b"x"] + [b"%d" % (number + 1) for number in range(count)]]


def test_unpack_fails_catchably_at_its_limit(lua):
    assert b"too many results" in lua.text("select(2, pcall(unpack, {}, 1, 8001))")
    assert b"too many results" in lua.text("select(2, pcall(unpack, {}, -2, 2^31 - 1))")


@pytest.mark.parametrize("word", ["{}", "true", "nil", "type", "cjson.null"])
def test_only_strings_and_numbers_are_words(lua, word):
    assert b"must be strings or integers" in lua(f"redis.call('x', {word})")
    assert b"must be strings or integers" in lua(f"redis.call({'1, ' * 40} {word})")
    assert lua.commands == []


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("\nreturn redis.call('x')", b"WRONGTYPE no"),
        ("local function f()\nreturn redis.call('x') end\nf()", b"WRONGTYPE no"),
        ("#!lua\nredis.call('x')", b"WRONGTYPE no"),
        ("\nerror('mine')", b"ERR user_script:2: mine"),
        ("\nerror({err='MY own'})", b"MY own"),
        ("\nerror({})", b"ERR unknown error"),
        ("\nredis.setresp(4)", b"ERR RESP version must be 2 or 3."),
        ("\nlocal x = ('a'):find('(')", b"ERR user_script:2: unfinished capture"),
    ],
)
def test_errors_name_the_line(lua, body, message):
    lua.reply = b"-WRONGTYPE no\r\n"
    assert lua(body) == b"-" + message + b" script: NAME, on @user_script:2.\r\n"
    assert lua.error_counted == message.startswith(b"WRONGTYPE")


def test_caught_errors(lua):
    lua.reply = b"-WRONGTYPE no\r\n"
    assert lua.text("redis.pcall('x').err") == b"WRONGTYPE no"
    assert lua.text("select(2, pcall(redis.call, 'x'))") == b"WRONGTYPE no"
    caught = "xpcall(function() redis.call('x') end, function(problem) return problem.err end)"
    assert lua.text(f"select(2, {caught})") == b"WRONGTYPE no"
    assert lua("return redis.pcall('x')") == b"-WRONGTYPE no\r\n"
    assert lua.error_counted


def test_syntax_error(lua):
    with pytest.raises(ReplyError, match=r"compiling script \(new function\): user_script:1: "):
        lua("x x")


def test_setresp_lasts_for_one_run(lua):
    assert lua("redis.setresp(3) redis.call('x') return false", protocol=3) == b"#f\r\n"
    lua("redis.call('x')")
    assert lua.protocols == [3, 2]


def test_acl_check_cmd(lua):
    check = "redis.acl_check_cmd"
    assert lua(f"return {{{check}('get', 'k'), {check}('set')}}") == b"*2\r\n:1\r\n$-1\r\n"
    assert b"Invalid command passed" in lua(f"{check}('what')")


def test_sha1hex(lua):
    assert lua.text("redis.sha1hex('abc')") == b"a9993e364706816aba3e25717850c26c9cd0d89d"


def test_log_cannot_forge_a_line(lua, caplog):
    lua(r"redis.log(redis.LOG_WARNING, 'a\nb', 2)")
    assert [(entry.levelno, entry.message) for entry in caplog.records] == [
        (logging.WARNING, r'script says "a\nb 2" for no client')
    ]


def test_a_seed_gives_rand48s_numbers(lua):
    state = ((10 << 16 | 0x330E) * 0x5DEECE66D + 0xB) % 2**48
    expected = int((state >> 17) / (2**31 - 1) * 10**9) + 1
    assert lua("math.randomseed(10) return math.random(1e9)") == b":%d\r\n" % expected


def test_forgotten_programs_are_freed(lua):
    before = lua.sandbox.used_memory()
    for number in range(100):
        lua.sandbox.forget(lua.sandbox.compile(b"return '%d%b'" % (number, b"x" * 20_000)))
    lua("collectgarbage()")
    assert lua.sandbox.used_memory() < before + 200_000


@pytest.mark.parametrize("count", [0, 1, 3999, 4000, 4001, 9000])
def test_an_array_reply_of_any_length_arrives_whole(lua, count):
    lua.reply = b"*%d\r\n" % count + b"".join(b":%d\r\n" % item for item in range(count))
    assert lua("return redis.call('lrange')") == lua.reply
    in_coroutine = "return coroutine.wrap(function() return redis.pcall('lrange') end)()"
    assert lua(in_coroutine) == lua.reply

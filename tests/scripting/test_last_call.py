"""A script's closing command gives what it would give by way of Lua."""

import pytest

from shardkv.scripting import last_call


@pytest.mark.parametrize("protocol", [2, 3])
@pytest.mark.parametrize(
    "reply",
    [
        b"+OK\r\n",
        b"-WRONGTYPE no\r\n",
        b":-7\r\n",
        b":9007199254740993\r\n",
        b":9223372036854775807\r\n",
        b"$-1\r\n",
        b"*-1\r\n",
        b"*0\r\n",
        b"$10\r\n*-1\r\n$-1\r\n\r\n",
        b"*5\r\n$-1\r\n*2\r\n*-1\r\n+a\r\n:-9007199254740993\r\n-ERR b\r\n$0\r\n\r\n",
        pytest.param(b"*2\r\n$20000\r\n" + b"x" * 20000 + b"\r\n$-1\r\n", id="large"),
    ],
)
def test_replies(lua, reply, protocol):
    lua.reply = reply
    expected = lua("return (redis.call('x'))", protocol=protocol)
    assert lua("return redis.call('x')", protocol=protocol) == expected


@pytest.mark.parametrize(
    "words",
    ["'x', 1.5, 2^60", "unpack(ARGV)", "'x', nil", "'x', {}", "unpack({})", "1, " * 40 + "2"],
)
def test_words(lua, words):
    arguments = [b"%d" % number for number in range(100)]
    expected = lua(f"return (redis.call({words}))", *arguments), lua.commands
    lua.commands = []
    assert (lua(f"return redis.call({words})", *arguments), lua.commands) == expected


def test_an_error_names_its_line(lua):
    lua.reply = b"-ERR no\r\n"
    body = "if #ARGV == 1 then\r\nreturn redis.call('a')\nend --[[\n]] return redis.call(\n'b')"
    assert lua(body, b"") == b"-ERR no script: NAME, on @user_script:2.\r\n"
    assert lua(body) == b"-ERR no script: NAME, on @user_script:4.\r\n"


@pytest.mark.parametrize(
    "body",
    [
        b"return redis.call('x', (1 + 2) * 3, ')')",
        b"if a then return redis.call('x', redis.call('y')) else return 0 end",
        b"-- a function\nreturn redis.call('function');",
    ],
)
def test_closing_commands_are_found(body):
    assert last_call.delegate(body).count(last_call.NAME) == 1


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("return redis.call('x') + 1", b":8\r\n"),
        ("return redis.call('x') == (7)", b":1\r\n"),
        ("return redis.call('x') --\n * 2", b":14\r\n"),
        ("local function f() return redis.call('x') end return f() + 1", b":8\r\n"),
        ("local redis = {call = string.len} return redis.call('x')", b":1\r\n"),
        ("""return #"return redis.call('x');" """, b":23\r\n"),
    ],
)
def test_other_calls_are_left_alone(lua, body, expected):
    lua.reply = b":7\r\n"
    assert lua(body) == expected


@pytest.mark.parametrize(
    "switch",
    [
        "redis.setresp(3)",
        "redis['set' .. 'resp'](3)",
        "_G['redis']['setresp'](3)",
        "loadstring('redis.setresp(3)')()",
    ],
)
def test_setresp_applies_to_it(lua, switch):
    lua(switch + " return redis.call('x')")
    assert lua.protocols == [3]


def test_its_name_is_not_listed(lua):
    assert b"last_call" not in lua("local t = {} for k in pairs(_G) do t[#t + 1] = k end return t")

"""Scripts see Redis's Lua 5.1, though LuaJIT runs them. The expected values are Redis's."""

import json

import pytest

from shardkv.protocol.errors import ReplyError


def test_a_vararg_function_with_many_parameters_and_no_arguments(lua):
    parameters = ", ".join(f"p{number}" for number in range(60))
    body = f"""
        local function f({parameters}, ...) return p59 == nil and select('#', ...) end
        local function nest(n) if n == 0 then return f() end return nest(n - 1) + f() end
        local total = 0
        for depth = 0, 200 do total = total + coroutine.wrap(nest)(depth) + 1 end
        collectgarbage()
        return total
    """
    assert lua(body) == b":201\r\n"


def test_many_long_strings_that_differ_in_a_few_bytes(lua):
    jobs = [
        json.dumps({"class": "Mailer" * 30, "id": f"{number:05}", "args": "x" * 900}).encode()
        for number in range(30_000)
    ]
    lua.reply = b"*30000\r\n" + b"".join(b"$%d\r\n%b\r\n" % (len(job), job) for job in jobs)
    body = """
        local jobs, places = redis.call('lrange', 'q', 0, -1), {}
        for place, job in ipairs(jobs) do places[job] = place end
        return {#jobs, places[ARGV[1]]}
    """
    assert lua(body, jobs[12344]) == b"*2\r\n:30000\r\n:12345\r\n"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return 1LL", "malformed number near '1LL'"),
        ("return 2i", "malformed number near '2i'"),
        ("return 0b11", "malformed number near '0b11'"),
        ("goto x ::x::", "'=' expected near 'x'"),
        ("for i = 1, 2 do continue end", "'=' expected near 'end'"),
        ("return 1 != 2", "'<eof>' expected near '!'"),
        ("local a = 1 a += 1", "'=' expected near '+'"),
        ("return 1 << 2", "unexpected symbol near '<'"),
    ],
)
def test_luajits_own_syntax_is_refused(lua, body, message):
    with pytest.raises(ReplyError) as raised:
        lua(body)
    assert raised.value.text.endswith(b"user_script:1: " + message.encode())
    assert lua.text("select(2, loadstring(ARGV[1], '=text'))", body.encode()) == (
        b"text:1: " + message.encode()
    )


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("local goto, continue, const = 1, 2, 3 goto = goto + 1 return goto .. const", b"23"),
        (r"return '\x41\z \u{41}\-\065\\x'", rb"x41z u{41}-A\x"),
        (r"return loadstring([[return '\x']])()", b"x"),
        ("return 0xA..'a'..1e2..'b'", b"10a100b"),
        ("local function f(...) return arg.n .. arg[3] .. #arg end return f(1, nil, 5)", b"353"),
        ("local function f(...) local a = ... return type(arg) end return f(1)", b"nil"),
        ("local arg = 'a' local function f(x --[[ ...) ]]) return arg end return f()", b"a"),
        ("local function f(...) local t = {...} return #t .. '' end return f(1, nil, 3)", b"3"),
        ("local function f(...) return table.concat{...} end return f(1, 2)", b"12"),
        ("local function f() return string.find('ab', 'b') end return table.concat{f()}", b"22"),
        ("if not KEYS then return error() else return tostring(#{1; 2}); end", b"2"),
        ("repeat return tostring(function() return next({}) end):sub(1, 3) until 1", b"fun"),
        ("return string.upper('a') -- end", b"A"),
        (
            "local function f(n) if n > 0 then return f(n - 1) end return 'a' end return f(1e6)",
            b"a",
        ),
        ("return 1e15 .. ' ' .. 2^53 .. ' ' .. 0.1 + 0.2", b"1e+15 9.007199254741e+15 0.3"),
        ("return ('%.0f %.2f %d %x'):format(2.5, 0.125, 3.7, -1)", b"2 0.12 3 ffffffffffffffff"),
        (r"return ('%q'):format('\r\0\1\n')", b'"\\r\\000\x01\\\n"'),
        (r"return tostring(tonumber('0b11')) .. tonumber('12\0') .. tonumber('0x1F')", b"nil1231"),
        ("return ('abc'):sub(2^32 + 1) .. ('abc'):sub(2, '9999999999')", b"bc"),
        ("return tostring(('abc'):find('b', 2^32)) .. ('abc'):find('', 2^32)", b"nil4"),
        ("return ('a'):rep(2, ',') .. ('abc'):sub(2, 1e10)", b"aabc"),
        ("return math.mod(7, 4) .. math.floor(math.log(100, 10)) .. table.getn({1})", b"341"),
        ("return string.gfind('a b', '%a')()", b"a"),
        ("return bit.tohex(1, 12)", b"00000001"),
        ("return type(table.move or table.new or string.buffer or coroutine.isyieldable)", b"nil"),
        ("return select(2, pcall(function() table.sort(1) end)):sub(1, 18)", b"user_script:1: bad"),
        (
            "return select(2, coroutine.wrap(function() return pcall(coroutine.yield) end)())",
            b"attempt to yield across metamethod/C-call boundary",
        ),
    ],
)
def test_values(lua, body, expected):
    assert lua(body) == b"$%d\r\n%b\r\n" % (len(expected), expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("return error('mine')", "mine"),
        ("return assert(false, 'mine')", "mine"),
        ("return math.floor('a')", "bad argument #1 to 'floor' (number expected, got string)"),
        ("return ('a'):rep({})", "bad argument #1 to 'rep' (number expected, got table)"),
        ("string.format('%s', nil)", "bad argument #2 to 'format' (string expected, got nil)"),
        ("string.format('%p', 1)", "invalid option '%p' to 'format'"),
        ("string.gsub('a', 'a', {a={}})", "invalid replacement value (a table)"),
        ("table.setn({}, 1)", "'setn' is obsolete"),
    ],
)
def test_errors(lua, body, message):
    expected = f"-ERR user_script:2: {message} script: NAME, on @user_script:2.\r\n"
    assert lua("\n" + body) == expected.encode()


@pytest.mark.parametrize("form", ["'%s'", '"%s"', "[[%s]]", "[==[%s]==]", "--[[ ' ]] '%s'"])
def test_strings_are_compiled_as_written(lua, form):
    text = "function(...) return redis.call(arg, {...}, 0xA..b) end"
    assert lua.text(form % text) == text.encode()

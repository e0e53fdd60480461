import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.scripting import source


def load(functions, code, time_limit=60.0):
    program = functions.sandbox.compile_library(b"#!lua name=lib\n" + code.encode())
    return functions.sandbox.load_library(program, time_limit)


def test_functions_share_their_librarys_locals(functions):
    add, total = load(
        functions,
        """
        local sum = 0
        redis.register_function('add', function(keys, args) sum = sum + #keys + args[1] end)
        redis.register_function{function_name='Total', description='so far',
          flags={'no-writes', 'ALLOW-OOM', 'no-writes'}, callback=function() return sum end}
        """,
    )
    functions.run(add.program, b"k", b"5", keys=1)
    assert functions.run(total.program) == b":6\r\n"
    assert add[1:] == (b"add", None, 0)
    assert total[1:] == (b"Total", b"so far", source.NO_WRITES | source.ALLOW_OOM)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("x x", "Error compiling function: user_function:2"),
        ("return 1", "No functions registered"),
        ("redis.call('ping')", "nonexistent global variable 'call'"),
        ("math.random()", "nonexistent global variable 'math'"),
        ("x = 1", "readonly table"),
        ("register()", "wrong number of arguments"),
        ("register('f')", "only applicable to Lua table"),
        ("register('f', 1)", "second argument to redis.register_function must be a function"),
        ("register('a b', f)", "can only contain letters"),
        ("register('f', f) register('F', f)", "already exists in the library"),
        ("register{callback=f}", "must get a function name"),
        ("register{function_name='f'}", "must get a callback"),
        ("register{function_name='f', callback=f, flags={'x'}}", "unknown flag given"),
        ("register{function_name='f', callback=f, colour=1}", "unknown argument given"),
    ],
)
def test_refused_libraries(functions, code, message):
    with pytest.raises(ReplyError, match=message):
        load(functions, "local register, f = redis.register_function, function() end " + code)


def test_a_slow_load_times_out_and_harms_no_other_library(functions):
    (before,) = load(functions, "redis.register_function('f', function() return math.abs(-1) end)")
    with pytest.raises(ReplyError, match="FUNCTION LOAD timeout"):
        load(functions, "while true do end", time_limit=0.0)
    assert functions.run(before.program) == b":1\r\n"


def test_no_registering_after_the_load(functions):
    (late,) = load(
        functions, "local add = redis.register_function add('f', function() add('g', add) end)"
    )
    assert functions.run(late.program) == (
        b"-ERR redis.register_function can only be called on FUNCTION LOAD command"
        b" script: NAME, on @user_function:2.\r\n"
    )

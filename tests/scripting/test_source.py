import pytest

from shardkv.protocol.errors import ReplyError
from shardkv.scripting import source


def test_script_flags():
    assert source.script_flags(b"return 1") == source.UNDECLARED
    assert source.script_flags(b"#!lua flags=\n") == 0
    both = source.NO_WRITES | source.ALLOW_OOM
    assert source.script_flags(b"#!lua flags=no-writes,allow-oom\n") == both


def test_library_name():
    assert source.library_name(b'#!LUA NAME="my_lib"\n') == b"my_lib"


@pytest.mark.parametrize(
    ("read", "text", "message"),
    [
        (source.script_flags, b"#!lua", "Invalid script shebang"),
        (source.script_flags, b"#!js\n", "Unexpected engine in script shebang: #!js"),
        (source.script_flags, b"#!lua a=b\n", "Unknown lua shebang option: a=b"),
        (source.script_flags, b"#!lua flags=x\n", "Unexpected flag in script shebang: x"),
        (source.library_name, b"return 1", "Missing library metadata"),
        (source.library_name, b"#!lua 'a\n", "Invalid library metadata"),
        (source.library_name, b"#!lua\n", "name was not given"),
        (source.library_name, b"#!lua name=a name=b\n", "multiple times"),
        (source.library_name, b"#!lua name=a-b\n", "can only contain"),
        (source.library_name, b"#!js name=a\n", "Engine 'js' not found"),
    ],
)
def test_bad_shebangs(read, text, message):
    with pytest.raises(ReplyError, match=message):
        read(text)

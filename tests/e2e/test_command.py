import shutil
import subprocess

import pytest

from support.processes import HOST
from support.resp import Error

# Redis has these for its clusters and replicas.
FLAGS_WITHOUT_MEANING = {"no_async_loading", "no_mandatory_keys", "asking"}
# Redis finds its keys by searching backwards. Here they follow the options.
KEYS_DIFFER = {b"migrate"}


def as_map(items):
    return dict(zip(items[::2], items[1::2], strict=True))


def declarations(wire):
    found = {}
    pending = wire("COMMAND")
    while pending:
        name, arity, flags, first, last, step, categories, _, specs, subcommands = pending.pop()
        pending += subcommands
        specs = [as_map(spec) for spec in specs if name not in KEYS_DIFFER]
        found[name.decode()] = {
            "arity": arity,
            "flags": set(flags) - FLAGS_WITHOUT_MEANING,
            "span": (first, last, step),
            "categories": set(categories),
            "keys": [(set(s[b"flags"]), s[b"begin_search"], s[b"find_keys"]) for s in specs],
        }
    return found


def test_every_declaration_is_redis_7_4s(shared_server, reference):
    theirs = declarations(reference.wire())
    ours = declarations(shared_server.wire())
    is_7_4 = reference.client().info()["redis_version"].startswith("7.4.")
    # Later versions have added flags, categories and options, but have moved no key.
    aspects = ["arity", "flags", "span", "categories", "keys"] if is_7_4 else ["span"]
    differences = [
        (name, aspect, ours[name][aspect], theirs[name][aspect])
        for name in sorted(ours.keys() & theirs.keys())
        for aspect in aspects
        if ours[name][aspect] != theirs[name][aspect]
    ]
    assert len(ours.keys() & theirs.keys()) > 300
    assert not differences, "\n".join(map(str, differences))


@pytest.mark.parametrize(
    ("request_line", "keys"),
    [
        ("MSET a 1 b 2", [b"a", b"b"]),
        ("EVAL script 0", []),
        ("XREAD COUNT 1 STREAMS a b 0 0", [b"a", b"b"]),
        ("GEORADIUS a 0 0 1 km STORE b", [b"a", b"b"]),
        ("MEMORY USAGE a", [b"a"]),
        ("PING a", Error("ERR The command has no key arguments")),
        ("NONESUCH a", Error("ERR Invalid command specified")),
        ("GET a b", Error("ERR Invalid number of arguments specified for command")),
        ("ZUNION 3 a", Error("ERR Invalid arguments specified for command")),
    ],
)
def test_getkeys(shared_server, request_line, keys):
    assert shared_server.wire()(f"COMMAND GETKEYS {request_line}") == keys


def test_getkeysandflags(shared_server):
    assert shared_server.wire()("COMMAND GETKEYSANDFLAGS LMOVE a b LEFT LEFT") == [
        [b"a", ["RW", "access", "delete"]],
        [b"b", ["RW", "insert"]],
    ]


def test_list_filters(shared_server):
    wire = shared_server.wire()
    assert wire("COMMAND LIST FILTERBY PATTERN SLOWLOG|?E?") == [b"slowlog|get", b"slowlog|len"]
    assert b"pfadd" in wire("COMMAND LIST FILTERBY ACLCAT hyperloglog")
    assert wire("COMMAND LIST FILTERBY MODULE x") == []
    assert wire("COMMAND LIST FILTERBY") == Error("ERR syntax error")
    assert wire("COMMAND COUNT") == len(wire("COMMAND"))


def test_info_of_what_does_not_exist_is_null(shared_server):
    known, *unknown = shared_server.wire()("COMMAND INFO config|GET get|x nonesuch")
    assert (known[0], unknown) == (b"config|get", [None, None])


def test_a_removed_command_is_not_listed(make_server):
    wire = make_server("--rename-command", "KEYS", "").start().wire()
    assert wire("COMMAND INFO keys") == [None]
    assert b"keys" not in wire("COMMAND LIST")


@pytest.mark.parametrize("protocol", [2, 3])
def test_redis_py_reads_the_declarations(shared_server, protocol):
    assert shared_server.client(protocol=protocol).command()["mset"]["step_count"] == 2


@pytest.mark.skipif(not shutil.which("redis-cli"), reason="redis-cli is not on PATH")
def test_redis_cli_hints_at_what_may_follow(shared_server):
    argv = ["redis-cli", "-h", HOST, "-p", str(shared_server.port), "--test_hint", "zadd k NX "]
    hint = subprocess.run(argv, capture_output=True, text=True, check=True).stdout
    assert hint.strip() == "[GT|LT] [CH] [INCR] score member [score member ...]"

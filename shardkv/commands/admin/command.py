"""COMMAND and LOLWUT. Every reply of COMMAND is derived from the declarations."""

import itertools
from collections.abc import Callable, Iterator
from functools import cache
from typing import Any

from shardkv.commands.admin.server import ServerCall
from shardkv.commands.admin.syntax import Argument, parse_syntax
from shardkv.engine.call import Call
from shardkv.engine.command import (
    ANY_TIME,
    CONNECTION,
    FAST,
    FLAG_NAMES,
    OWN,
    READONLY,
    SERVER,
    Command,
)
from shardkv.engine.keyspec import KeySpec
from shardkv.engine.registry import Family, commands_by_word, look_up
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.glob import matches
from shardkv.protocol.reply import Reply
from shardkv.version import REDIS_VERSION, version

command = Family("server", "connection", SERVER)
here = Family("server", "connection", CONNECTION)

_KEY_NAMES = {"key", "key1", "key2", "newkey", "source", "sourcekey", "src"} | {
    "destination",
    "destkey",
    "dst",
}
_TAKE_NO_KEYS_TOO = {b"eval", b"eval_ro", b"evalsha", b"evalsha_ro", b"fcall", b"fcall_ro"}


class _Words(list[str]):
    """A list that is sent as a set of simple strings."""


class _Members(list[Any]):
    """A list that is sent as a set."""


def _write(reply: Reply, item: Any) -> None:
    if isinstance(item, _Words):
        reply.set(len(item))
        for word in item:
            reply.simple(word.encode())
    elif isinstance(item, dict):
        reply.map(len(item))
        for part in itertools.chain(*item.items()):
            _write(reply, part)
    elif isinstance(item, list):
        (reply.set if isinstance(item, _Members) else reply.array)(len(item))
        for part in item:
            _write(reply, part)
    else:
        reply.tree(item)


@cache
def _encoded(describe: Callable[[Command], Any], described: Command, resp3: bool) -> bytes:
    """The result is cached, since interactive clients ask for every command when they connect."""
    reply = Reply(resp3)
    _write(reply, describe(described))
    return reply.take()


# Finding commands


def _table(call: ServerCall) -> dict[bytes, Command]:
    return commands_by_word(call.server.shared.settings.rename_command)


def _offered(call: ServerCall) -> list[Command]:
    return list(dict.fromkeys(_table(call).values()))


def _named(call: ServerCall) -> list[Command | None]:
    """The commands that the arguments name, or all if they name none."""
    table = _table(call)

    def find(name: bytes) -> Command | None:
        word, bar, subcommand = name.lower().partition(b"|")
        found = table.get(word)
        return found.subcommands.get(subcommand) if found and bar else found

    return [find(name) for name in call.args[1:]] or [*_offered(call)]


# COMMAND INFO


def _information(described: Command) -> list[Any]:
    flags = _Words(name for flag, name in FLAG_NAMES.items() if described.flags & flag)
    span, movable = _key_span(described.keys)
    if movable:
        flags.append("movablekeys")
    return [
        described.name,
        described.arity,
        flags,
        *span,
        _Words(f"@{category}" for category in described.categories),
        _Members(),  # Command tips, which only cluster clients use.
        _Members(map(_key_spec, described.keys)),
        [_information(subcommand) for subcommand in described.subcommands.values()] or _Members(),
    ]


def _key_span(specs: list[KeySpec]) -> tuple[list[int], bool]:
    """The first key, last key and step that old clients use, and whether those miss any keys."""
    fixed = [spec for spec in specs if spec.first and not spec.keyword and not spec.counted]
    movable = len(fixed) < len(specs)
    if not fixed:
        return [0, 0, 0], movable
    last = fixed[-1]
    end = last.last if last.last < 0 else last.first + last.last
    return [fixed[0].first, end, last.step], movable


def _key_spec(spec: KeySpec) -> dict[str, Any]:
    def method(kind: str, **details: Any) -> dict[str, Any]:
        return {"type": kind, "spec": details}

    begin = method("index", index=spec.first)
    find = method("range", lastkey=spec.last, keystep=spec.step, limit=spec.share)
    if spec.keyword:
        begin = method("keyword", keyword=spec.keyword, startfrom=spec.first)
    elif not spec.first:
        begin = find = method("unknown")
    elif spec.counted:
        find = method("keynum", keynumidx=0, firstkey=1, keystep=spec.step)
    return {"flags": _Words(spec.access.split()), "begin_search": begin, "find_keys": find}


@command(
    "COMMAND", "Returns the declaration of every command.", arity=-1, flags=ANY_TIME, in_tenant=OWN
)
@command(
    "COMMAND|INFO [command-name [command-name ...]]",
    "Returns the arity, flags, keys and ACL categories of commands.",
    arity=-2,
    flags=ANY_TIME,
    in_tenant=OWN,
)
async def command_info(call: ServerCall) -> None:
    named = _named(call)
    call.reply.array(len(named))
    for found in named:
        if found is None:
            call.reply.null()
        else:
            call.reply.raw(_encoded(_information, found, call.client.resp3))


# COMMAND DOCS


def _documentation(described: Command) -> dict[str, Any]:
    page: dict[str, Any] = {"summary": described.summary, "group": described.family}
    specs = len(described.keys)
    spec_numbers = (min(number, specs - 1) for number in itertools.count()) if specs else None
    if described.syntax:
        page["arguments"] = [_argument(a, spec_numbers) for a in parse_syntax(described.syntax)]
    if described.subcommands:
        page["subcommands"] = {c.name: _documentation(c) for c in described.subcommands.values()}
    return page


def _argument(argument: Argument, spec_numbers: Iterator[int] | None) -> dict[str, Any]:
    fields: dict[str, Any] = {"name": argument.name, "type": argument.kind}
    if not argument.parts:
        fields["display_text"] = argument.name
    if spec_numbers and argument.kind == "string" and argument.name in _KEY_NAMES:
        fields |= {"type": "key", "key_spec_index": next(spec_numbers)}
    if argument.token:
        fields["token"] = argument.token
    flags = {
        "optional": argument.optional,
        "multiple": argument.multiple,
        "multiple_token": argument.token_repeats,
    }
    if any(flags.values()):
        fields["flags"] = _Words(name for name, is_set in flags.items() if is_set)
    if argument.parts:
        fields["arguments"] = [_argument(part, spec_numbers) for part in argument.parts]
    return fields


@command(
    "COMMAND|DOCS [command-name [command-name ...]]",
    "Returns the summary and the arguments of commands.",
    arity=-2,
    flags=ANY_TIME,
    in_tenant=OWN,
)
async def command_docs(call: ServerCall) -> None:
    known = [found for found in dict.fromkeys(_named(call)) if found is not None]
    call.reply.map(len(known))
    for found in known:
        call.reply.bulk(found.name)
        call.reply.raw(_encoded(_documentation, found, call.client.resp3))


# The rest


@command("COMMAND|COUNT", "Counts the commands.", arity=2, flags=ANY_TIME, in_tenant=OWN)
async def command_count(call: ServerCall) -> None:
    call.reply.integer(len(_offered(call)))


@command(
    "COMMAND|LIST [FILTERBY <MODULE module-name | ACLCAT category | PATTERN pattern>]",
    "Returns the names of commands and subcommands.",
    arity=-2,
    flags=ANY_TIME,
    in_tenant=OWN,
)
async def command_list(call: ServerCall) -> None:
    listed = [each for top in _offered(call) for each in (top, *top.subcommands.values())]
    match [arg.lower() for arg in call.args[1:]]:
        case []:
            pass
        case [b"filterby", b"module", _]:
            listed = []
        case [b"filterby", b"aclcat", category]:
            listed = [each for each in listed if category in map(str.encode, each.categories)]
        case [b"filterby", b"pattern", pattern]:
            listed = [each for each in listed if matches(pattern, each.name)]
        case _:
            raise ReplyError(SYNTAX)
    call.reply.bulk_array([each.name for each in listed])


def _keys_of_request(call: Call) -> list[tuple[bytes, str]]:
    args = call.args[2:]
    try:
        named = look_up(call.context.commands, call.args[1], args)
    except ReplyError:
        raise ReplyError(b"ERR Invalid command specified") from None
    if all("not_key" in spec.access for spec in named.keys):
        raise ReplyError(b"ERR The command has no key arguments")
    if not named.accepts(args):
        raise ReplyError(b"ERR Invalid number of arguments specified for command")
    keys = named.locate_keys(args)
    if not keys and named.name not in _TAKE_NO_KEYS_TOO:
        raise ReplyError(b"ERR Invalid arguments specified for command")
    return keys


@here(
    "COMMAND|GETKEYS command [arg [arg ...]]",
    "Returns the keys in a request.",
    arity=-3,
    flags=ANY_TIME,
    in_tenant=OWN,
)
def command_getkeys(call: Call) -> None:
    call.reply.bulk_array([key for key, _ in _keys_of_request(call)])


@here(
    "COMMAND|GETKEYSANDFLAGS command [arg [arg ...]]",
    "Returns the keys in a request, with what it does to each.",
    arity=-3,
    flags=ANY_TIME,
    in_tenant=OWN,
)
def command_getkeysandflags(call: Call) -> None:
    _write(call.reply, [[key, _Words(access.split())] for key, access in _keys_of_request(call)])


@Family("server", scope=CONNECTION)(
    "LOLWUT [VERSION version]",
    "Returns the version.",
    arity=-1,
    flags=READONLY | FAST,
    in_tenant=OWN,
)
def lolwut(call: Call) -> None:
    call.reply.verbatim(f"shardkv {version()}, speaking as Redis ver. {REDIS_VERSION}\n".encode())

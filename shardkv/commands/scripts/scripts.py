"""EVAL, EVALSHA, FCALL, their read-only forms, and the script cache's commands."""

from collections.abc import Callable
from typing import Any, Final

from mypy_extensions import i64

from shardkv.engine.access.confinement import may_call_library, may_see_db
from shardkv.engine.argspec import shared_by_all_dbs
from shardkv.engine.call import Call
from shardkv.engine.client import Client
from shardkv.engine.command import (
    CONNECTION,
    GROWS,
    MAY_WRITE,
    NO_SCRIPT,
    REACHES_LATE,
    READONLY,
    SKIP_MONITOR,
    STALE_OK,
    WRITE,
)
from shardkv.engine.context import ServerContext
from shardkv.engine.events.monitor_feed import show_script
from shardkv.engine.keyspec import counted_keys
from shardkv.engine.registry import Family, Handler
from shardkv.engine.scripts.script_cache import FLAGS, Program, names_other_dbs
from shardkv.engine.scripts.script_run import script_run
from shardkv.engine.shared_state import LOADED_SCRIPTS, SEEN_SCRIPTS
from shardkv.protocol.errors import NOT_INTEGER, ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.scripting.source import ALLOW_OOM, NO_WRITES, UNDECLARED, script_flags

command: Final = Family("scripting", "scripting")
_NO_DBS: Final[list[int]] = []


def _all_dbs_if(crosses: bool, context: ServerContext, client: Client) -> list[int]:
    """If a script may use other dbs, all those of its user. EXEC holds them before it starts."""
    if not crosses:
        return _NO_DBS
    return [
        db for db in range(len(context.keyspace.by_index)) if may_see_db(context, client.user, db)
    ]


def _eval_reach(context: ServerContext, client: Client, db: int, args: list[bytes]) -> list[int]:
    program = context.scripts.by_body.get(args[0])
    return _all_dbs_if(
        names_other_dbs(args[0]) if program is None else program.may_cross(), context, client
    )


def _evalsha_reach(context: ServerContext, client: Client, db: int, args: list[bytes]) -> list[int]:
    try:
        program = context.scripts.find(args[0])
    except ReplyError:
        return _NO_DBS  # The command reports the error when it runs.
    return _all_dbs_if(program is not None and program.may_cross(), context, client)


def _fcall_reach(context: ServerContext, client: Client, db: int, args: list[bytes]) -> list[int]:
    function = context.libraries.find(args[0])
    return _all_dbs_if(function is not None and function.may_cross(), context, client)


def _as_command_flags(flags: int, declared: int) -> int:
    """A script with a shebang passes the gates as a write or as a read, as its flags say."""
    if declared & UNDECLARED:
        return flags
    flags &= ~MAY_WRITE
    if declared & NO_WRITES:
        return flags
    return flags | WRITE if declared & ALLOW_OOM else flags | WRITE | GROWS


def _eval_flags(context: ServerContext, flags: int, args: list[bytes]) -> int:
    try:
        return _as_command_flags(flags, script_flags(args[0]))
    except ReplyError:
        return flags


def _evalsha_flags(context: ServerContext, flags: int, args: list[bytes]) -> int:
    listing = context.scripts.listing_of(args[0].lower())
    return flags if listing is None else _as_command_flags(flags, listing[FLAGS])


def _fcall_flags(context: ServerContext, flags: int, args: list[bytes]) -> int:
    function = context.libraries.find(args[0])
    return flags if function is None else _as_command_flags(flags, function.flags)


def _with_read_only_form(
    name: str,
    subject: str,
    what: str,
    reach: Callable[[Any, Any, int, list[bytes]], list[int]],
    adjust_flags: Callable[[Any, int, list[bytes]], int],
) -> Callable[[Handler], Handler]:
    forms = [
        ("", f"Runs {what}.", MAY_WRITE, "RW access update"),
        ("_RO", f"Runs {what}, and refuses its writes.", READONLY, "RO access"),
    ]

    def attach(handler: Handler) -> Handler:
        for suffix, summary, flags, access in forms:
            command(
                f"{name}{suffix} {subject} numkeys [key [key ...]] [arg [arg ...]]",
                summary,
                arity=-3,
                flags=NO_SCRIPT | REACHES_LATE | SKIP_MONITOR | STALE_OK | flags,
                keys=counted_keys(access, 2),
                reach=reach,
                adjust_flags=adjust_flags,
            )(handler)
        return handler

    return attach


def _key_count(call: Call, if_no_number: bytes) -> i64:
    count = parse_int(call.args[1], if_no_number)
    if count > len(call.args) - 2:
        raise ReplyError(b"ERR Number of keys can't be greater than number of args")
    if count < 0:
        raise ReplyError(b"ERR Number of keys can't be negative")
    return count


def _run(call: Call, program: Program, kind: bytes, key_count: i64) -> None:
    # A script that starts again under a hold was shown at its first start.
    if not call.context.peers.holding or not call.may_block:
        show_script(call)
    scripts = call.context.scripts
    scripts.uses += 1
    program.last_use = scripts.uses
    script_run(call.context).run(call, program, kind, key_count, call.command.flags & READONLY != 0)


def _share_seen(context: ServerContext, body: bytes) -> Program:
    scripts = context.scripts
    program = scripts.compile(body)
    if scripts.listing_of(program.name) is None:
        evicted = scripts.next_to_evict()
        if evicted is not None:
            scripts.evicted += 1
            context.supervisor.share(SEEN_SCRIPTS, evicted, None)
        listing: list[int] = [len(body), program.flags, context.number]
        context.supervisor.share_script(SEEN_SCRIPTS, program.name, listing, body)
    return program


@_with_read_only_form("EVAL", "script", "a Lua script", _eval_reach, _eval_flags)
def eval_(call: Call) -> None:
    key_count = _key_count(call, NOT_INTEGER)
    program = call.context.scripts.by_body.get(call.args[0])
    if program is None:
        program = _share_seen(call.context, call.args[0])
    _run(call, program, b"SCRIPT", key_count)


@_with_read_only_form("EVALSHA", "sha1", "a cached script", _evalsha_reach, _evalsha_flags)
def evalsha(call: Call) -> None:
    key_count = _key_count(call, NOT_INTEGER) if len(call.args[0]) == 40 else i64(0)
    program = call.context.scripts.find(call.args[0])
    if program is None:
        raise ReplyError(b"NOSCRIPT No matching script. Please use EVAL.")
    _run(call, program, b"SCRIPT", key_count)


@_with_read_only_form("FCALL", "function", "a library's function", _fcall_reach, _fcall_flags)
def fcall(call: Call) -> None:
    function = call.context.libraries.find(call.args[0])
    if function is None:
        raise ReplyError(b"ERR Function not found")
    if not may_call_library(call, function.code):
        raise ReplyError(b"NOPERM That function belongs to the users of other dbs")
    _run(call, function, b"FUNCTION", _key_count(call, b"ERR Bad number of keys provided"))


@command(
    "SCRIPT|LOAD script",
    "Caches a script until the next SCRIPT FLUSH, and returns its SHA-1.",
    arity=3,
    flags=NO_SCRIPT | STALE_OK,
)
def script_load(call: Call) -> None:
    context = call.context
    program = context.scripts.compile(call.args[1])
    if program.name not in context.shared.topic(LOADED_SCRIPTS):
        listing: list[int] = [len(program.code), program.flags]
        context.supervisor.share_script(LOADED_SCRIPTS, program.name, listing, program.code)
    call.reply.bulk(program.name)


@command(
    "SCRIPT|EXISTS sha1 [sha1 ...]", "Tells which scripts are cached.", arity=-3, flags=NO_SCRIPT
)
def script_exists(call: Call) -> None:
    call.reply.array(len(call.args) - 1)
    for sha in call.args[1:]:
        call.reply.integer(0 if call.context.scripts.listing_of(sha.lower()) is None else 1)


@command(
    "SCRIPT|FLUSH [ASYNC | SYNC]",
    "Empties the script cache.",
    arity=-2,
    flags=NO_SCRIPT,
    dbs=shared_by_all_dbs(),
)
def script_flush(call: Call) -> None:
    if [option.upper() for option in call.args[1:]] not in ([], [b"SYNC"], [b"ASYNC"]):
        raise ReplyError(b"ERR SCRIPT FLUSH only support SYNC|ASYNC option")
    call.context.supervisor.share(LOADED_SCRIPTS, None, None)
    call.context.supervisor.share(SEEN_SCRIPTS, None, None)
    call.reply.ok()


@command(
    "SCRIPT|DEBUG YES | SYNC | NO",
    "Accepts only NO, since there is no Lua debugger.",
    arity=3,
    flags=NO_SCRIPT,
    scope=CONNECTION,
)
def script_debug(call: Call) -> None:
    mode = call.args[1].upper()
    if mode in (b"YES", b"SYNC"):
        raise ReplyError(b"ERR The Lua debugger is not supported")
    if mode != b"NO":
        raise ReplyError(b"ERR Use SCRIPT DEBUG YES/SYNC/NO")
    call.reply.ok()

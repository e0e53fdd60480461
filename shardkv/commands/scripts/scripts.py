"""EVAL, EVALSHA, FCALL, their read-only forms, and the script cache's commands."""

from collections.abc import Callable
from typing import Any, Final

from mypy_extensions import i64

from shardkv.engine.access.confinement import dbs_of_user, may_call_library
from shardkv.engine.argspec import shared_by_all_dbs
from shardkv.engine.call import Call
from shardkv.engine.command import (
    CONNECTION,
    GROWS,
    MAY_WRITE,
    NO_SCRIPT,
    OWN,
    REACHES_LATE,
    READONLY,
    SKIP_MONITOR,
    STALE_OK,
    WRITE,
)
from shardkv.engine.events.monitor_feed import show_script
from shardkv.engine.keyspec import counted_keys
from shardkv.engine.registry import Family, Handler
from shardkv.engine.scripts.script_cache import CODE_OVERHEAD, FLAGS, Program, names_other_dbs
from shardkv.engine.scripts.script_run import script_run
from shardkv.engine.shared_state import LOADED_SCRIPTS, SEEN_SCRIPTS, scoped
from shardkv.protocol.errors import NOT_INTEGER, TOO_MUCH_CODE, ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.scripting.source import ALLOW_OOM, NO_WRITES, UNDECLARED, script_flags, sha1hex

command: Final = Family("scripting", "scripting")
_NO_DBS: Final[list[int]] = []


def _all_dbs_if(crosses: bool, call: Call) -> list[int]:
    """If a script may use other dbs, all those of its user. EXEC holds them before it starts."""
    return dbs_of_user(call) if crosses else _NO_DBS


def _eval_reach(call: Call, db: int, args: list[bytes]) -> list[int]:
    program = call.namespace.scripts.by_body.get(args[0])
    return _all_dbs_if(names_other_dbs(args[0]) if program is None else program.may_cross(), call)


def _evalsha_reach(call: Call, db: int, args: list[bytes]) -> list[int]:
    try:
        program = call.namespace.scripts.find(args[0])
    except ReplyError:
        return _NO_DBS  # The command reports the error when it runs.
    return _all_dbs_if(program is not None and program.may_cross(), call)


def _fcall_reach(call: Call, db: int, args: list[bytes]) -> list[int]:
    function = call.namespace.libraries.find(args[0])
    return _all_dbs_if(function is not None and function.may_cross(), call)


def _as_command_flags(flags: int, declared: int) -> int:
    """A script with a shebang passes the gates as a write or as a read, as its flags say."""
    if declared & UNDECLARED:
        return flags
    flags &= ~MAY_WRITE
    if declared & NO_WRITES:
        return flags
    return flags | WRITE if declared & ALLOW_OOM else flags | WRITE | GROWS


def _eval_flags(call: Call, flags: int, args: list[bytes]) -> int:
    try:
        return _as_command_flags(flags, script_flags(args[0]))
    except ReplyError:
        return flags


def _evalsha_flags(call: Call, flags: int, args: list[bytes]) -> int:
    listing = call.namespace.scripts.listing_of(args[0].lower())
    return flags if listing is None else _as_command_flags(flags, listing[FLAGS])


def _fcall_flags(call: Call, flags: int, args: list[bytes]) -> int:
    declared = call.namespace.libraries.flags_of(args[0])
    return flags if declared is None else _as_command_flags(flags, declared)


def _with_read_only_form(
    name: str,
    subject: str,
    what: str,
    reach: Callable[[Any, int, list[bytes]], list[int]],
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
    scripts = call.namespace.scripts
    scripts.uses += 1
    program.last_use = scripts.uses
    script_run(call.context).run(call, program, kind, key_count, call.command.flags & READONLY != 0)


def _share_seen(call: Call, body: bytes) -> Program:
    scripts = call.namespace.scripts
    if scripts.listing_of(sha1hex(body)) is not None:
        return scripts.compile(body)
    _make_room(call, body)
    program = scripts.compile(body)
    _evict(call, scripts.next_to_evict())
    listing: list[int] = [len(body), program.flags, call.context.number]
    call.context.supervisor.share_script(
        call.namespace.id, SEEN_SCRIPTS, program.name, listing, body
    )
    return program


def _make_room(call: Call, body: bytes) -> None:
    """Keep a tenant's code within its limit. Only scripts that came by EVAL can be evicted."""
    namespace = call.namespace
    tenant = namespace.definition
    if tenant is None:
        return
    limit = tenant.code_limit()
    size = len(body) + CODE_OVERHEAD
    while namespace.code_size() + size > limit:
        if size > limit or not _evict(call, namespace.scripts.next_to_evict(1)):
            namespace.note_refusal(b"code-size", "refusing a script")
            raise ReplyError(TOO_MUCH_CODE % limit)


def _evict(call: Call, sha: bytes | None) -> bool:
    if sha is not None:
        call.namespace.scripts.evicted += 1
        call.context.supervisor.share(scoped(SEEN_SCRIPTS, call.namespace.id), sha, None)
    return sha is not None


@_with_read_only_form("EVAL", "script", "a Lua script", _eval_reach, _eval_flags)
def eval_(call: Call) -> None:
    key_count = _key_count(call, NOT_INTEGER)
    program = call.namespace.scripts.by_body.get(call.args[0])
    if program is None:
        program = _share_seen(call, call.args[0])
    _run(call, program, b"SCRIPT", key_count)


@_with_read_only_form("EVALSHA", "sha1", "a cached script", _evalsha_reach, _evalsha_flags)
def evalsha(call: Call) -> None:
    key_count = _key_count(call, NOT_INTEGER) if len(call.args[0]) == 40 else i64(0)
    program = call.namespace.scripts.find(call.args[0])
    if program is None:
        raise ReplyError(b"NOSCRIPT No matching script. Please use EVAL.")
    _run(call, program, b"SCRIPT", key_count)


@_with_read_only_form("FCALL", "function", "a library's function", _fcall_reach, _fcall_flags)
def fcall(call: Call) -> None:
    function = call.namespace.libraries.find(call.args[0])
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
    in_tenant=OWN,
)
def script_load(call: Call) -> None:
    namespace, body = call.namespace, call.args[1]
    if namespace.scripts.listing_of(sha1hex(body)) is None:
        _make_room(call, body)
    program = namespace.scripts.compile(body)
    if program.name not in namespace.scripts.loaded:
        listing: list[int] = [len(body), program.flags]
        call.context.supervisor.share_script(
            namespace.id, LOADED_SCRIPTS, program.name, listing, body
        )
    call.reply.bulk(program.name)


@command(
    "SCRIPT|EXISTS sha1 [sha1 ...]",
    "Tells which scripts are cached.",
    arity=-3,
    flags=NO_SCRIPT,
    in_tenant=OWN,
)
def script_exists(call: Call) -> None:
    call.reply.array(len(call.args) - 1)
    for sha in call.args[1:]:
        call.reply.integer(0 if call.namespace.scripts.listing_of(sha.lower()) is None else 1)


@command(
    "SCRIPT|FLUSH [ASYNC | SYNC]",
    "Empties the script cache.",
    arity=-2,
    flags=NO_SCRIPT,
    dbs=shared_by_all_dbs(),
    in_tenant=OWN,
)
def script_flush(call: Call) -> None:
    if [option.upper() for option in call.args[1:]] not in ([], [b"SYNC"], [b"ASYNC"]):
        raise ReplyError(b"ERR SCRIPT FLUSH only support SYNC|ASYNC option")
    for topic in (LOADED_SCRIPTS, SEEN_SCRIPTS):
        call.context.supervisor.share(scoped(topic, call.namespace.id), None, None)
    call.reply.ok()


@command(
    "SCRIPT|DEBUG YES | SYNC | NO",
    "Accepts only NO, since there is no Lua debugger.",
    arity=3,
    flags=NO_SCRIPT,
    scope=CONNECTION,
    in_tenant=OWN,
)
def script_debug(call: Call) -> None:
    mode = call.args[1].upper()
    if mode in (b"YES", b"SYNC"):
        raise ReplyError(b"ERR The Lua debugger is not supported")
    if mode != b"NO":
        raise ReplyError(b"ERR Use SCRIPT DEBUG YES/SYNC/NO")
    call.reply.ok()

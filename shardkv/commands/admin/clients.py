"""The CLIENT subcommands that concern every client, wherever it is."""

import time
from collections.abc import Callable
from typing import Final

from shardkv.acl.user import DEFAULT_USER
from shardkv.commands.admin.server import ServerCall
from shardkv.config.tenant import HOST
from shardkv.engine.blocking import unblock
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, OWN, REFUSED, SERVER
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.procedures import DESCRIBE_CLIENTS, UNBLOCK_CLIENT
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import CONDITIONS, KILLED, TENANTS, USERS
from shardkv.engine.stats.client_rows import FLAG_ORDER, Row
from shardkv.engine.timers import monotonic_milliseconds
from shardkv.protocol.errors import BAD_TIMEOUT, SYNTAX, ReplyError, misused_subcommand
from shardkv.protocol.numbers import INT64_MAX, parse_int, parse_int_between

command: Final = Family("connection", "connection", SERVER)

_ANYONE: Final = NO_SCRIPT | ANY_TIME
_ADMINS: Final = ADMIN | _ANYONE
# Seconds to wait, on each attempt. A busy worker gets only the first attempt. The proxy gets them
# all, because only it has the whole list.
_PATIENCES: Final = (0.1, 0.5, 5.0)
_UNBLOCK_PATIENCE: Final = 0.5
_TYPES: Final = (b"normal", b"pubsub", b"master", b"slave", b"replica")
_UNBLOCKED: Final = b"UNBLOCKED client unblocked via CLIENT UNBLOCK"

Filter = Callable[[Row], bool]


# Listing


@command("CLIENT|INFO", "Describes the connection.", arity=2, flags=_ANYONE, in_tenant=OWN)
async def info(call: ServerCall) -> None:
    rows = await _gather(call, [call.client.id])
    call.reply.verbatim(b"".join(map(_line, rows)))


@command(
    "CLIENT|LIST [TYPE <NORMAL | MASTER | REPLICA | PUBSUB>] [ID client-id [client-id ...]]",
    "Describes the connections.",
    arity=-2,
    flags=_ADMINS,
    in_tenant=OWN,
)
async def list_(call: ServerCall) -> None:
    args = call.args[1:]
    if not args:
        rows = await _gather(call)
    elif len(args) == 2 and args[0].lower() == b"type":
        rows = list(filter(_of_type(args[1]), await _gather(call)))
    elif len(args) >= 2 and args[0].lower() == b"id":
        ids = [parse_int(word, b"ERR Invalid client ID") for word in args[1:]]
        rows = await _gather(call, ids)
    else:
        raise ReplyError(SYNTAX)
    call.reply.verbatim(b"".join(map(_line, rows)))


async def _gather(call: ServerCall, ids: list[int] | None = None) -> list[Row]:
    """The proxy's list of clients, updated with what the workers know about them."""
    for patience in _PATIENCES:
        views = await call.server.broadcast(
            DESCRIBE_CLIENTS, call.client.tenant, ids, patience=patience
        )
        if PROXY_NUMBER in views:
            break
    else:
        raise ReplyError(b"TRYAGAIN The proxy is not answering")
    rows: dict[int, Row] = {row["id"]: row for row in views.pop(PROXY_NUMBER)[0]}
    for on_worker, _ in views.values():
        for row in on_worker:
            if row["fd"] >= 0:
                rows[row["id"]] = row
            elif row["id"] in rows:  # The worker has only a relayed batch of its commands.
                rows[row["id"]]["cmd"] = row["cmd"]
                rows[row["id"]]["flags"] += row["flags"]
    for _, watched in views.values():
        for client_id in watched.keys() & rows.keys():
            rows[client_id]["watch"] += watched[client_id]
    for row in rows.values():
        if call.client.tenant != HOST or not row["tenant"]:
            del row["tenant"]  # Only the host is told, and only of tenants' clients.
    return [rows[each] for each in (sorted(rows) if ids is None else ids) if each in rows]


def _line(row: Row) -> bytes:
    flags = bytes(letter for letter in FLAG_ORDER if letter in row["flags"])
    fields = [
        name.encode() + b"=" + (value if isinstance(value, bytes) else b"%d" % value)
        for name, value in {**row, "flags": flags or b"N"}.items()
    ]
    return b" ".join(fields) + b"\n"


def _of_type(name: bytes) -> Filter:
    wanted = name.lower()
    if wanted not in _TYPES:
        raise ReplyError(b"ERR Unknown client type '%b'" % name[:128])
    return lambda row: wanted == (b"pubsub" if b"P" in row["flags"] else b"normal")


# Killing


@command(
    "CLIENT|KILL <ip:port | <ID client-id | TYPE <NORMAL | MASTER | REPLICA | PUBSUB>"
    " | USER username | ADDR ip:port | LADDR ip:port | SKIPME <YES | NO> | MAXAGE seconds ...>>",
    "Closes connections.",
    arity=-3,
    flags=_ADMINS,
    in_tenant=OWN,
)
async def kill(call: ServerCall) -> None:
    args = call.args[1:]
    by_address = len(args) == 1
    filters = [_having("addr", args[0])] if by_address else _kill_filters(call, args)
    rows = await _gather(call)
    ids = [row["id"] for row in rows if all(accepts(row) for accepts in filters)]
    if ids:
        call.server.share(KILLED, b"", ids)
    if not by_address:
        call.reply.integer(len(ids))
    elif ids:
        call.reply.ok()
    else:
        raise ReplyError(b"ERR No such client")


def _kill_filters(call: ServerCall, args: list[bytes]) -> list[Filter]:
    filters = {b"skipme": _kill_filter(call, b"skipme", b"yes")}
    for option, value in zip(args[::2], args[1::2], strict=False):
        filters[option.lower()] = _kill_filter(call, option.lower(), value)
    if len(args) % 2:
        raise ReplyError(SYNTAX)
    return list(filters.values())


def _kill_filter(call: ServerCall, option: bytes, value: bytes) -> Filter:
    match option:
        case b"id":
            error = b"ERR client-id should be greater than 0"
            return _having("id", parse_int_between(value, 1, INT64_MAX, error))
        case b"maxage":
            age = parse_int(value, b"ERR maxage is not an integer or out of range")
            if age <= 0:
                raise ReplyError(b"ERR maxage should be greater than 0")
            return lambda row: row["age"] >= age
        case b"type":
            return _of_type(value)
        case b"addr" | b"laddr":
            return _having(option.decode(), value)
        case b"user":
            if not _is_known_user(call, value):
                raise ReplyError(b"ERR No such user '%b'" % value[:128])
            return _having("user", value)
        case b"skipme" if value.lower() in (b"yes", b"no"):
            return lambda row: value.lower() == b"no" or row["id"] != call.client.id
    raise ReplyError(SYNTAX)


def _is_known_user(call: ServerCall, name: bytes) -> bool:
    """A tenant must not learn which other users exist."""
    shared, tenant = call.server.shared, call.tenant
    if tenant is None:
        return name in shared.topic(USERS) or name in shared.topic(TENANTS)
    own = tenant.name.encode()
    return name in (own, DEFAULT_USER) or b"tenant=" + own in shared.topic(USERS).get(name, [])


def _having(field: str, value: bytes | int) -> Filter:
    return lambda row: row[field] == value


# Waking and pausing


@command(
    "CLIENT|UNBLOCK client-id [TIMEOUT | ERROR]",
    "Ends a client's wait for a key.",
    arity=-3,
    flags=_ADMINS,
    in_tenant=OWN,
)
async def unblock_(call: ServerCall) -> None:
    reason = _last_option(call, b"timeout")
    if reason not in (b"timeout", b"error"):
        raise ReplyError(b"ERR CLIENT UNBLOCK reason should be TIMEOUT or ERROR")
    client_id, error = parse_int(call.args[1]), _UNBLOCKED if reason == b"error" else None
    answers = await call.server.broadcast(
        UNBLOCK_CLIENT, call.client.tenant, client_id, error, patience=_UNBLOCK_PATIENCE
    )
    call.reply.integer(int(any(answers.values())))


@UNBLOCK_CLIENT.implement
def _unblock_here(context: ServerContext, tenant: int, client_id: int, error: bytes | None) -> bool:
    call = context.clients.find(client_id)
    if call is None or call.waiter is None or tenant not in (HOST, call.client.tenant):
        return False
    unblock(call, error)
    return True


@command(
    "CLIENT|PAUSE timeout [WRITE | ALL]",
    "Holds back all commands, or all writes, for some milliseconds.",
    arity=-3,
    flags=_ADMINS,
    in_tenant=REFUSED,
)
async def pause(call: ServerCall) -> None:
    extent = _last_option(call, b"all")
    if extent not in (b"write", b"all"):
        raise ReplyError(b"ERR CLIENT PAUSE mode must be WRITE or ALL")
    timeout = parse_int(call.args[1], BAD_TIMEOUT)
    now = monotonic_milliseconds()
    if timeout < 0:
        raise ReplyError(b"ERR timeout is negative")
    if timeout > INT64_MAX - int(time.time() * 1000):
        raise ReplyError(b"ERR timeout is out of range")
    # A new pause cannot shorten the current one, or relax it from ALL to WRITE.
    until, of_reads = call.server.shared.topic(CONDITIONS).get(b"pause", (0, False))
    of_reads = extent == b"all" or (of_reads and until > now)
    call.server.share(CONDITIONS, b"pause", [max(until, now + timeout), of_reads])
    call.reply.ok()


@command("CLIENT|UNPAUSE", "Ends a pause.", arity=2, flags=_ADMINS, in_tenant=REFUSED)
async def unpause(call: ServerCall) -> None:
    call.server.share(CONDITIONS, b"pause", None)
    call.reply.ok()


def _last_option(call: ServerCall, default: bytes) -> bytes:
    """The word that may follow a subcommand's one argument."""
    if len(call.args) > 3:
        raise misused_subcommand(b"CLIENT", call.args[0])
    return call.args[2].lower() if len(call.args) == 3 else default

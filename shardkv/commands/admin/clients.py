"""The CLIENT subcommands that concern every client, wherever it is."""

import time
from typing import Final

from shardkv.commands.admin.client_filters import FILTER_NAMES, FILTER_SYNTAX, parse_filters
from shardkv.commands.admin.replication import scope_of
from shardkv.commands.admin.server import ServerCall
from shardkv.config.tenant import HOST
from shardkv.engine.blocking import unblock
from shardkv.engine.command import ADMIN, ANY_TIME, NO_SCRIPT, OWN, SERVER
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.procedures import DESCRIBE_CLIENTS, UNBLOCK_CLIENT
from shardkv.engine.registry import Family
from shardkv.engine.roles import role_of
from shardkv.engine.shared_state import CONDITIONS, KILLED, PAUSES
from shardkv.engine.stats.client_rows import FLAG_ORDER, Row
from shardkv.engine.timers import monotonic_milliseconds
from shardkv.protocol.errors import BAD_TIMEOUT, ReplyError, misused_subcommand
from shardkv.protocol.numbers import INT64_MAX, parse_int

command: Final = Family("connection", "connection", SERVER)

_ANYONE: Final = NO_SCRIPT | ANY_TIME
_ADMINS: Final = ADMIN | _ANYONE
# Seconds to wait, on each attempt. A busy worker gets only the first attempt. The proxy gets them
# all, because only it has the whole list.
_PATIENCES: Final = (0.1, 0.5, 5.0)
_MASTERS_ID: Final = INT64_MAX
_UNBLOCK_PATIENCE: Final = 0.5
_UNBLOCKED: Final = b"UNBLOCKED client unblocked via CLIENT UNBLOCK"


# Listing


@command("CLIENT|INFO", "Describes the connection.", arity=2, flags=_ANYONE, in_tenant=OWN)
async def info(call: ServerCall) -> None:
    rows = await _gather(call, [call.client.id])
    call.reply.verbatim(b"".join(map(_line, rows)))


@command(
    f"CLIENT|LIST [<{FILTER_SYNTAX}> ...]",
    "Describes the connections.",
    arity=-2,
    flags=_ADMINS,
    in_tenant=OWN,
)
async def list_(call: ServerCall) -> None:
    args = call.args[1:]
    words = [word.upper() for word in args]
    if len(words) >= 2 and words[0] == b"ID" and FILTER_NAMES.isdisjoint(words[1:]):
        # In Redis's form, the clients come in the order in which they are named.
        ids = [parse_int(word, b"ERR Invalid client ID") for word in args[1:]]
        rows = await _gather(call, ids)
    else:
        rows = list(filter(parse_filters(call, args), await _gather(call)))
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
    if ids is None and rows:
        rows |= await _masters_row(call, next(iter(rows.values())))
    for row in rows.values():
        if call.client.tenant != HOST or not row["tenant"]:
            del row["tenant"]  # Only the host is told, and only of tenants' clients.
    return [rows[each] for each in (sorted(rows) if ids is None else ids) if each in rows]


async def _masters_row(call: ServerCall, model: Row) -> dict[int, Row]:
    """The link to the master is the replicator's, but tools look for it among the clients."""
    if not role_of(call.server.shared, scope_of(call)).link_is_up:
        return {}
    link = (await call.server.replication.report(scope_of(call))).link
    if link is None:
        return {}
    row = {name: type(value)() for name, value in model.items()}
    row |= {"id": _MASTERS_ID, "addr": f"{link.host}:{link.port}".encode(), "flags": b"M"}
    row |= {"idle": max(link.silence, 0), "fd": -1, "multi": -1, "redir": -1, "resp": 2}
    return {_MASTERS_ID: row | {"events": b"r", "cmd": b"NULL", "user": b"(superuser)"}}


def _line(row: Row) -> bytes:
    flags = bytes(letter for letter in FLAG_ORDER if letter in row["flags"])
    fields = [
        name.encode() + b"=" + (value if isinstance(value, bytes) else b"%d" % value)
        for name, value in {**row, "flags": flags or b"N"}.items()
    ]
    return b" ".join(fields) + b"\n"


# Killing


@command(
    f"CLIENT|KILL <ip:port | <{FILTER_SYNTAX}> ...>",
    "Closes connections.",
    arity=-3,
    flags=_ADMINS,
    in_tenant=OWN,
)
async def kill(call: ServerCall) -> None:
    args = call.args[1:]
    by_address = len(args) == 1
    accepts = parse_filters(call, [b"ADDR", *args] if by_address else [b"SKIPME", b"yes", *args])
    ids = [row["id"] for row in await _gather(call) if accepts(row)]
    if _MASTERS_ID in ids:
        call.server.replication.drop_master_link(scope_of(call))
    if ids:
        call.server.share(KILLED, b"", ids)
    if not by_address:
        call.reply.integer(len(ids))
    elif ids:
        call.reply.ok()
    else:
        raise ReplyError(b"ERR No such client")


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
    in_tenant=OWN,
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
    topic, key = _place_of_pause(call)
    until, of_reads = call.server.shared.topic(topic).get(key, (0, False))
    of_reads = extent == b"all" or (of_reads and until > now)
    call.server.share(topic, key, [max(until, now + timeout), of_reads])
    call.reply.ok()


@command("CLIENT|UNPAUSE", "Ends a pause.", arity=2, flags=_ADMINS, in_tenant=OWN)
async def unpause(call: ServerCall) -> None:
    """The host ends tenants' pauses too, since one that has paused ALL cannot end its own."""
    call.server.share(*_place_of_pause(call), None)
    if call.tenant is None and call.server.shared.topic(PAUSES):
        call.server.share(PAUSES, None, None)
    call.reply.ok()


def _place_of_pause(call: ServerCall) -> tuple[str, bytes]:
    """The topic and key, in shared state, of the pause that the caller may set."""
    return (CONDITIONS, b"pause") if call.tenant is None else (PAUSES, scope_of(call))


def pause_fields(call: ServerCall) -> dict[str, object]:
    """For INFO. Redis 7.4 has none, so the names are Valkey's."""
    now, shared = monotonic_milliseconds(), call.server.shared
    places = [(CONDITIONS, b"pause"), _place_of_pause(call)]
    pauses = [shared.topic(topic).get(key, (0, False)) for topic, key in places]
    left = max(0, *(until - now for until, _ in pauses))
    actions = "all" if any(of_reads and until > now for until, of_reads in pauses) else "write"
    return {"paused_actions": actions if left else "none", "paused_timeout_milliseconds": left}


def _last_option(call: ServerCall, default: bytes) -> bytes:
    """The word that may follow a subcommand's one argument."""
    if len(call.args) > 3:
        raise misused_subcommand(b"CLIENT", call.args[0])
    return call.args[2].lower() if len(call.args) == 3 else default

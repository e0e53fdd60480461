"""SLOWLOG. Each process keeps its own slow commands, and they are merged when the log is read."""

import os
import time
from dataclasses import dataclass
from typing import Any

from shardkv.acl.user import User
from shardkv.commands.admin.per_namespace import PerNamespace, processes_of
from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.admin.stats_collector import PATIENCE
from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.access.users import UserTable
from shardkv.engine.command import ADMIN, ANY_TIME, OWN, SERVER
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import SLOW_COMMANDS
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import TENANTS
from shardkv.engine.stats.origin import origin
from shardkv.protocol.errors import ReplyError, misused_subcommand
from shardkv.protocol.numbers import INT64_MAX, parse_int_between

command = Family("server", scope=SERVER)

_FLAGS = ADMIN | ANY_TIME


@dataclass(frozen=True)
class _Entry:
    id: int
    stamp: int
    tenant: int
    user: bytes
    dbs: list[int]  # Server-wide numbers. The first is the db that was selected.
    fields: list[Any]  # Redis's, after the id.


class _SlowLog:
    """The host's, or one tenant's."""

    def __init__(self, server: Server) -> None:
        self.entries: list[_Entry] = []  # oldest first
        self._server = server
        self._next_id = 0
        self._reset_at = 0
        # By process number: its pid, and the last serial number gathered from it.
        self._gathered: dict[int, list[int]] = {}

    async def gather(self, tenant: Tenant | None) -> None:
        answers = await self._server.broadcast(
            SLOW_COMMANDS,
            HOST if tenant is None else tenant.id,
            self._gathered,
            patience=PATIENCE,
            among=processes_of(tenant),
        )
        arrivals = []
        for number, (pid, commands) in answers.items():
            seen = _last_seen(self._gathered, number, pid)
            # Concurrent broadcasts may return the same entries.
            fresh = [serial for serial in commands if serial > seen]
            if fresh:
                # Skip the ids of the entries that the process had no room to keep.
                self._next_id += fresh[0] - seen - 1
                self._gathered[number] = [pid, fresh[-1]]
                arrivals += [commands[serial] for serial in fresh]
        known = {entry.stamp for entry in self.entries}  # A tenant that moves takes its own along.
        for stamp, *details in sorted(arrivals, key=lambda arrival: arrival[0]):
            if stamp in known:
                continue
            if stamp > self._reset_at:
                self.entries.append(_Entry(self._next_id, stamp, *details))
            self._next_id += 1
        del self.entries[: max(len(self.entries) - self._server.shared.settings.slowlog_max_len, 0)]

    def reset(self) -> None:
        self._reset_at = time.monotonic_ns()
        self.entries.clear()


_slowlog_of = PerNamespace(_SlowLog)


def _last_seen(gathered: dict[int, list[int]], number: int, pid: int) -> int:
    known_pid, serial = gathered.get(number, (0, 0))
    return serial if known_pid == pid else 0


@SLOW_COMMANDS.implement
def _slow_commands(
    context: ServerContext, tenant: int, gathered: dict[int, list[int]]
) -> list[Any]:
    seen = _last_seen(gathered, context.number, os.getpid())
    commands = context.slowlog.of(tenant).commands
    return [os.getpid(), {serial: commands[serial] for serial in commands if serial > seen}]


async def _visible_entries(call: ServerCall) -> list[_Entry]:
    """Newest first, and only those from dbs that the caller may use."""
    slowlog = _slowlog_of(call.server, call.tenant)
    await slowlog.gather(call.tenant)
    user_table = UserTable(call.server.shared)
    user_table.refresh(call.client.user)
    user = user_table.find(call.client.user)
    newest_first = reversed(slowlog.entries)
    return [entry for entry in newest_first if user and _may_see(user, call.tenant, entry)]


def _may_see(user: User, tenant: Tenant | None, entry: _Entry) -> bool:
    if any(selector.all_dbs for selector in user.selectors):
        return True
    if tenant is None:
        return entry.tenant == HOST and all(map(user.allows_db, entry.dbs))
    return all(db in tenant.dbs and user.allows_db(tenant.dbs.index(db)) for db in entry.dbs)


def _shown(call: ServerCall, entry: _Entry) -> list[Any]:
    """On a server that has tenants, the host finds each entry's origin after the client's name.

    Some clients lose their place in a reply that has more than Redis's six fields.
    """
    *fields, name = entry.fields
    if call.tenant is None and (entry.tenant != HOST or call.server.shared.topic(TENANTS)):
        name = (name + b" " + _origin_of(call.server, entry).encode()).lstrip()
    return [entry.id, *fields, name]


def _origin_of(server: Server, entry: _Entry) -> str:
    db = entry.dbs[0]
    try:
        tenant = server.tenants.with_id(entry.tenant)
    except ReplyError:
        return origin(b"(deleted)", db, entry.user)
    if tenant is None:
        return origin(b"", db, entry.user)
    return origin(tenant.name.encode(), tenant.dbs.index(db), entry.user)


@command(
    "SLOWLOG|GET [count]",
    "Returns the newest slow commands: 10, or with -1 all.",
    arity=-2,
    flags=_FLAGS,
    in_tenant=OWN,
)
async def slowlog_get(call: ServerCall) -> None:
    if len(call.args) > 2:
        raise misused_subcommand(b"SLOWLOG", call.args[0])
    complaint = b"ERR count should be greater than or equal to -1"
    count = parse_int_between(call.args[1], -1, INT64_MAX, complaint) if call.args[1:] else 10
    entries = await _visible_entries(call)
    call.reply.tree([_shown(call, entry) for entry in entries[: None if count < 0 else count]])


@command("SLOWLOG|LEN", "Counts the slow commands.", arity=2, flags=_FLAGS, in_tenant=OWN)
async def slowlog_len(call: ServerCall) -> None:
    call.reply.integer(len(await _visible_entries(call)))


@command("SLOWLOG|RESET", "Forgets the slow commands.", arity=2, flags=_FLAGS, in_tenant=OWN)
async def slowlog_reset(call: ServerCall) -> None:
    _slowlog_of(call.server, call.tenant).reset()
    call.reply.ok()

"""SLOWLOG. Each process keeps its own slow commands, and they are merged when the log is read."""

import os
import time
from dataclasses import dataclass
from functools import cache
from typing import Any

from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.admin.stats_collector import PATIENCE
from shardkv.engine.access.users import UserTable
from shardkv.engine.command import ADMIN, ANY_TIME, SERVER
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import SLOW_COMMANDS
from shardkv.engine.registry import Family
from shardkv.protocol.errors import misused_subcommand
from shardkv.protocol.numbers import INT64_MAX, parse_int_between

command = Family("server", scope=SERVER)


@dataclass(frozen=True)
class _Entry:
    id: int
    dbs: list[int]
    fields: list[Any]


class _SlowLog:
    def __init__(self, server: Server) -> None:
        self.entries: list[_Entry] = []  # oldest first
        self._server = server
        self._next_id = 0
        self._reset_at = 0
        # By process number: its pid, and the last serial number gathered from it.
        self._gathered: dict[int, list[int]] = {}

    async def gather(self) -> None:
        answers = await self._server.broadcast(SLOW_COMMANDS, self._gathered, patience=PATIENCE)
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
        for stamp, dbs, fields in sorted(arrivals, key=lambda arrival: arrival[0]):
            if stamp > self._reset_at:
                self.entries.append(_Entry(self._next_id, dbs, fields))
            self._next_id += 1
        del self.entries[: max(len(self.entries) - self._server.shared.settings.slowlog_max_len, 0)]

    def reset(self) -> None:
        self._reset_at = time.monotonic_ns()
        self.entries.clear()


@cache
def _slowlog_of(server: Server) -> _SlowLog:
    return _SlowLog(server)


def _last_seen(gathered: dict[int, list[int]], number: int, pid: int) -> int:
    known_pid, serial = gathered.get(number, (0, 0))
    return serial if known_pid == pid else 0


@SLOW_COMMANDS.implement
def _slow_commands(context: ServerContext, gathered: dict[int, list[int]]) -> list[Any]:
    seen = _last_seen(gathered, context.number, os.getpid())
    commands = context.slowlog.commands
    return [os.getpid(), {serial: commands[serial] for serial in commands if serial > seen}]


async def _visible_entries(call: ServerCall) -> list[_Entry]:
    """Newest first, and only those from dbs that the caller may use."""
    slowlog = _slowlog_of(call.server)
    await slowlog.gather()
    user_table = UserTable(call.server.shared)
    user_table.refresh(call.client.user)
    user = user_table.users.get(call.client.user)
    newest_first = reversed(slowlog.entries)
    return [entry for entry in newest_first if user and all(map(user.allows_db, entry.dbs))]


@command(
    "SLOWLOG|GET [count]",
    "Returns the newest slow commands: 10, or with -1 all.",
    arity=-2,
    flags=ADMIN | ANY_TIME,
)
async def slowlog_get(call: ServerCall) -> None:
    if len(call.args) > 2:
        raise misused_subcommand(b"SLOWLOG", call.args[0])
    complaint = b"ERR count should be greater than or equal to -1"
    count = parse_int_between(call.args[1], -1, INT64_MAX, complaint) if call.args[1:] else 10
    entries = await _visible_entries(call)
    call.reply.tree(
        [[entry.id, *entry.fields] for entry in entries[: None if count < 0 else count]]
    )


@command("SLOWLOG|LEN", "Counts the slow commands.", arity=2, flags=ADMIN | ANY_TIME)
async def slowlog_len(call: ServerCall) -> None:
    call.reply.integer(len(await _visible_entries(call)))


@command("SLOWLOG|RESET", "Forgets the slow commands.", arity=2, flags=ADMIN | ANY_TIME)
async def slowlog_reset(call: ServerCall) -> None:
    _slowlog_of(call.server).reset()
    call.reply.ok()

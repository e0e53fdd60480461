"""The parts of a process that a command may use. It wires them together and does no I/O."""

from collections.abc import Iterable
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.acl.denials import DenialLog
from shardkv.engine.access.users import UserTable
from shardkv.engine.command import Command
from shardkv.engine.conditions import LIMITED, RESTRICTED, Conditions
from shardkv.engine.namespace import Namespace
from shardkv.engine.namespaces import Namespaces
from shardkv.engine.procedures import IMPLEMENTATIONS, Args, Procedure, Result
from shardkv.engine.registry import commands_by_word
from shardkv.engine.shared_state import SETTINGS, STATS_EPOCH, TENANTS, USERS
from shardkv.engine.stats.resident import resident_bytes
from shardkv.engine.stats.slowlog import SlowLog
from shardkv.engine.surroundings import OUT_OF_REACH, Runaways, Surroundings
from shardkv.protocol.errors import ReplyError
from shardkv.store.database import DbStats
from shardkv.store.eviction import Eviction
from shardkv.store.keyspace import Keyspace

PROXY_NUMBER: Final = -1  # Workers count from 0.
REPLICATOR_NUMBER: Final = -2


@final
class ServerContext:
    def __init__(self, surroundings: Surroundings, owned: Iterable[int], number: i64 = 0) -> None:
        shared = self.shared = surroundings.shared
        self.number = number
        self.mode: i64 = 0  # The bits are in conditions.py.
        self.instant = 0.0  # Seconds since the epoch, as of the end of the last command.

        self.timers = surroundings.timers
        self.supervisor = surroundings.supervisor
        self.peers = surroundings.peers
        self.events = surroundings.events
        self.clients = surroundings.clients
        self.outbound = surroundings.outbound
        self.replicas = surroundings.replicas
        self.serve_while_busy = surroundings.serve_while_busy
        self.publish_stats = surroundings.publish_stats

        host = Namespace(surroundings, number)
        databases = shared.settings.databases
        self.keyspace = Keyspace(databases, owned, host.notifier, surroundings.execution)
        self.eviction = Eviction(self.keyspace)
        self.namespaces = Namespaces(surroundings, number, host, self.keyspace, self.eviction)

        self.commands: dict[bytes, Command] = commands_by_word(shared.settings.rename_command)
        self.user_table = UserTable(shared)
        self.denials = DenialLog()
        self.slowlog = SlowLog(shared)
        self.resident_at_start = resident_bytes()
        self.next_refusal_logged = 0  # When a refused connection may next be logged.
        self.runaways = Runaways()  # A worker replaces it.
        self.script_run: Any = None  # A ScriptRun, made when the first script runs.

        shared.listen(SETTINGS, self._apply_settings)
        shared.listen(STATS_EPOCH, self._reset_counts)
        shared.listen(USERS, self._users_changed)
        shared.listen(TENANTS, self._users_changed)
        self.conditions = Conditions(surroundings, self.keyspace, self._set_mode)
        self._users_changed(None)
        self._apply_settings(None)

    def owns(self, db: int) -> bool:
        return self.keyspace.by_index[db] is not None

    def invoke(self, db: int, procedure: Procedure[Result, *Args], *args: *Args) -> Result:
        """Run a procedure where `db` lives. Another worker's db needs a hold."""
        if self.owns(db):
            result: Result = IMPLEMENTATIONS[procedure.name](self, *args)
            return result
        if not self.peers.holding:
            raise ReplyError(OUT_OF_REACH)
        return procedure.result_from(self.peers.invoke(db, procedure.name, args))

    def invoke_directly(
        self, db: int, procedure: Procedure[Result, *Args], *args: *Args
    ) -> Result | None:
        """Run one on another worker without a hold, or give None. See worker/direct_links.py."""
        result: Result | None = self.peers.invoke_directly(db, procedure.name, args)
        return result

    def invoke_proxy(self, procedure: Procedure[Result, *Args], *args: *Args) -> Result:
        if self.number == PROXY_NUMBER:
            result: Result = IMPLEMENTATIONS[procedure.name](self, *args)
            return result
        return procedure.result_from(self.peers.invoke_proxy(procedure.name, args))

    def notify(self, db: int, procedure: Procedure[None, *Args], *args: *Args) -> None:
        """Have a procedure run where `db` lives, some time soon."""
        if self.owns(db):
            IMPLEMENTATIONS[procedure.name](self, *args)
        else:
            self.peers.notify(db, procedure.name, args)

    def _set_mode(self, mode: i64, on: bool) -> None:
        self.mode = self.mode | mode if on else self.mode & ~mode

    def _reset_counts(self, key: bytes | None) -> None:
        self.namespaces.reset_stats()
        self.keyspace.lazyfree.freed = 0
        for db in self.keyspace.owned:
            db.stats = DbStats()

    def _users_changed(self, key: bytes | None) -> None:
        self.user_table.refresh(key)
        self._set_mode(RESTRICTED, self.user_table.needs_checks)

    def _apply_settings(self, key: bytes | None) -> None:
        settings = self.shared.settings
        self.keyspace.limits.configure(settings)
        self._set_mode(LIMITED, settings.maxmemory > 0 or any(settings.db_maxmemory.values()))

"""All that a client sees as its Redis: db numbers, channels, scripts, functions and counters.

The host has one namespace and each tenant has another. A command reaches these things only through
`Call.namespace`, so it cannot reach a neighbour's by mistake.
"""

import logging
from typing import Final, final

from mypy_extensions import i64

from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.command import HOST_ONLY, LOGS_IN, MAY_WRITE, WRITE
from shardkv.engine.conditions import BOUND_BY_ROLE, LIMITED, PAUSED
from shardkv.engine.db_numbers import DbNumbers
from shardkv.engine.events.notifier import KeyspaceNotifier
from shardkv.engine.events.subscriptions import Subscriptions
from shardkv.engine.events.trackers import Listeners
from shardkv.engine.roles import feeds_of, followed_scope, refusals_of
from shardkv.engine.scheduler import Usage
from shardkv.engine.scripts.libraries import Libraries
from shardkv.engine.scripts.script_cache import ScriptCache
from shardkv.engine.shared_state import (
    FUNCTIONS,
    LISTENERS,
    LOADED_SCRIPTS,
    PAUSES,
    SEEN_SCRIPTS,
    scoped,
)
from shardkv.engine.stats.counters import Stats
from shardkv.engine.surroundings import Surroundings
from shardkv.store.eviction import Budget
from shardkv.store.value import NEVER

_LOG_PERIOD: Final = 10_000  # Milliseconds between two lines about the same limit.
_MOST_LOG_LINES: Final = 100  # That a tenant's scripts write in such a period.
_log: Final = logging.getLogger("shardkv")


@final
class Namespace:
    def __init__(self, surroundings: Surroundings, process: i64, tenant_id: i64 = HOST) -> None:
        shared = self._shared = surroundings.shared
        self._timers = surroundings.timers
        self.id = tenant_id
        self.tenant = b""  # The name. The host has none.
        self.definition: Tenant | None = None  # The host has none.
        self.is_deleted = False
        # A command that has one of these flags passes the gates, and `mode` opens some of them.
        self.gated: i64 = 0
        self.mode: i64 = 0
        self.budget: Budget | None = None  # A tenant's `maxmemory`.
        self.connections: i64 = 0  # Only the proxy counts them.
        self.buffered: i64 = 0  # Bytes that its clients hold in this process.
        self.buffer_limit: i64 = NEVER
        self.is_replica = False
        self.has_replicas = False  # Or had of late, and so is still fed to the replicator.
        self.write_refusal = b""  # The errors that replication has for commands, if any.
        self.stale_refusal = b""
        self.pauses_reads = False
        self.has_neighbours = tenant_id != HOST  # So a login may change the namespace.
        self.is_monitored = False
        self.is_all_here = False  # This process has all its dbs, so no command needs a hold.

        self.dbs = DbNumbers(shared.settings.databases if tenant_id == HOST else 0)
        self.subscriptions = Subscriptions(surroundings, tenant_id)
        self.listeners = Listeners(surroundings.supervisor, tenant_id)
        self.notifier = KeyspaceNotifier(surroundings, self.subscriptions, self.dbs)
        self.scripts = ScriptCache(surroundings.supervisor, process, tenant_id)
        self.libraries = Libraries(shared, tenant_id)
        self.stats = Stats()
        self.usage = Usage(tenant_id != HOST)

        self._log_period_end = 0
        self._log_lines = 0
        self._next_logged: dict[bytes, int] = {}
        shared.listen(scoped(LISTENERS, tenant_id), self._listeners_changed)
        for topic in (LOADED_SCRIPTS, SEEN_SCRIPTS, FUNCTIONS):
            shared.listen(scoped(topic, tenant_id), self._code_changed)
        self._listeners_changed(None)

    def define(self, tenant: Tenant) -> None:
        self.definition = tenant
        self.tenant = tenant.name.encode()
        self.dbs.assign(tenant.dbs)
        self.usage.queue.weight = float(tenant.number("weight", 1))
        limit = tenant.number("maxmemory")
        self.budget = Budget(limit) if limit else None
        if self.scripts.lua_limit != tenant.lua_limit():
            self.scripts.lua_limit = self.libraries.lua_limit = tenant.lua_limit()
            self._drop_lua_states()
        self._code_changed(None)
        self.follow_settings()

    def delete(self) -> None:
        """Its clients are being closed. Until then they get an error for every command."""
        self.is_deleted = True
        self.gated = -1
        self._drop_lua_states()

    def vacate(self) -> None:
        """A tenant has moved to another worker, and its counters with it."""
        self.stats.reset()
        self.usage.reset()
        self._drop_lua_states()

    def follow_settings(self) -> None:
        settings = self._shared.settings
        tenant = self.definition
        self.stats.keep_histograms(settings.latency_tracking)
        self.follow_role()
        if tenant is None:
            self.notifier.configure(settings.notify_keyspace_events)
        else:
            self.notifier.configure(tenant.text("notify-keyspace-events"))
            self.buffer_limit = min(tenant.buffer_limit(settings), NEVER)
            self.notifier.tracked.memory_limit = self.buffer_limit

    def follow_role(self) -> None:
        """This also works out which commands pass the gates."""
        shared = self._shared
        self.is_replica = followed_scope(shared, self.tenant) is not None
        self.has_replicas = len(feeds_of(shared, self.tenant)) > 0
        needed = 0 if self.definition is None else self.definition.number("min-replicas-to-write")
        self.write_refusal, self.stale_refusal = refusals_of(shared, self.tenant, needed)
        is_bound = len(self.write_refusal) + len(self.stale_refusal) > 0
        self.mode = (0 if self.budget is None else LIMITED) | (BOUND_BY_ROLE if is_bound else 0)
        until, of_reads = shared.topic(PAUSES).get(self.tenant, (0, False))
        is_paused = until > self._timers.clock()
        self.pauses_reads = is_paused and of_reads
        self.mode |= PAUSED if is_paused else 0
        gated = (0 if self.id == HOST else HOST_ONLY) | (LOGS_IN if self.has_neighbours else 0)
        gated |= WRITE | MAY_WRITE if self.mode else 0
        gates_all = self.is_deleted or len(self.stale_refusal) > 0 or self.pauses_reads
        self.gated = -1 if gates_all else gated

    def code_size(self) -> i64:
        return self.scripts.text_size + self.libraries.text_size

    def admits_log_line(self) -> bool:
        """Whether `redis.log` may write now. The log and its disk are the neighbours' too."""
        now = self._timers.clock()
        if now >= self._log_period_end:
            self._log_period_end, self._log_lines = now + _LOG_PERIOD, 0
        self._log_lines += 1
        if self.id != HOST and self._log_lines > _MOST_LOG_LINES:
            self.note_refusal(b"log-lines", "dropping what its scripts log")
            return False
        return True

    def note_refusal(self, limit: bytes, what: str) -> None:
        """Count that one of a tenant's limits has refused something, and log it now and then."""
        if self.id == HOST:
            return
        self.stats.refusals[limit] = self.stats.refusals.get(limit, 0) + 1
        now = self._timers.clock()
        if now >= self._next_logged.get(limit, 0):
            self._next_logged[limit] = now + _LOG_PERIOD
            _log.warning(
                "tenant %s is at its limit %s: %s", self.tenant.decode(), limit.decode(), what
            )

    def _drop_lua_states(self) -> None:
        self.scripts.clear()
        self.libraries.clear()

    def _listeners_changed(self, key: bytes | None) -> None:
        self.is_monitored = b"monitors" in self._shared.topic(scoped(LISTENERS, self.id))

    def _code_changed(self, key: bytes | None) -> None:
        if self.budget is not None:
            self.budget.code = self.code_size()

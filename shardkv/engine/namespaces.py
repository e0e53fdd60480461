"""One process's namespaces, and how it follows the tenants in shared state.

A tenant's namespace is made when it is first needed: on its own worker at once, and elsewhere for
its first client. So a process pays almost nothing for the tenants that it does not serve.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.config.settings import Settings
from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.conditions import PAUSED
from shardkv.engine.namespace import Namespace
from shardkv.engine.shared_state import PAUSES, PLACEMENT, ROLES, SETTINGS, TENANTS
from shardkv.engine.stats.counters import Stats
from shardkv.engine.surroundings import Surroundings
from shardkv.store.database import Database, DbStats
from shardkv.store.eviction import Budget, Eviction
from shardkv.store.keyspace import Keyspace

NOBODY: Final = -1  # The tenant of a db whose tenant has been deleted.
_RETRY_PERIOD: Final = 10  # milliseconds


@final
class Namespaces:
    def __init__(
        self,
        surroundings: Surroundings,
        process: i64,
        host: Namespace,
        keyspace: Keyspace,
        eviction: Eviction,
    ) -> None:
        self.host = host
        self.live: dict[int, Namespace] = {HOST: host}  # Those that have been made, by id.
        self.by_name: dict[bytes, Tenant] = {}
        self.stats_of_deleted = Stats()
        self._by_id: dict[int, Tenant] = {}
        self._surroundings = surroundings
        self._shared = surroundings.shared
        self._process = process
        self._keyspace = keyspace
        self._eviction = eviction
        self._to_empty: dict[Database, None] = {}
        self._awaited: dict[int, Namespace] = {}
        self._highest_id: i64 = HOST
        self._deleted: Namespace | None = None
        self._replay: Namespace | None = None
        self._pause_timer = 0
        self._paused: list[bytes] = []  # The names of the tenants whose pauses have not ended.
        self._followed: list[object] = []  # The last value of `_followed_settings`.
        for db in keyspace.owned:
            if db.index >= host.dbs.count:
                db.tenant = NOBODY  # Until its tenant has come from shared state.
        # A deleted tenant's dbs may yet move here, and no tenant will make them known.
        keyspace.make_known(max(self._shared.settings.retired_dbs, default=0))
        self._abandon(self._owned_of(self._shared.settings.retired_dbs))
        self._review_presence(host)
        self._shared.listen(ROLES, self._role_changed)
        self._shared.listen(PAUSES, self._pause_changed)
        self._shared.listen(PLACEMENT, self._placement_changed)
        self._shared.listen(TENANTS, self._tenant_changed)
        self._shared.listen(SETTINGS, self._settings_changed)
        self._settings_changed(None)

    def of(self, tenant_id: i64) -> Namespace:
        if tenant_id == HOST:
            return self.host
        namespace = self.live.get(tenant_id)
        if namespace is not None:
            return namespace
        tenant = self._by_id.get(tenant_id)
        if tenant is None:
            return (
                self._for_awaited(tenant_id)
                if tenant_id > self._highest_id
                else self._for_deleted()
            )
        namespace = self.live[tenant_id] = Namespace(self._surroundings, self._process, tenant_id)
        namespace.define(tenant)
        return namespace

    def for_replay(self) -> Namespace:
        """A log has server-wide db numbers."""
        if self._replay is None:
            self._replay = Namespace(self._surroundings, self._process)
        self._replay.dbs.count = len(self._keyspace.by_index)
        return self._replay

    def is_emptying(self) -> bool:
        """Whether a deleted tenant's dbs have yet to be emptied and given back."""
        return len(self._to_empty) > 0

    def total_stats(self) -> Stats:
        total = Stats()
        total.add(self.stats_of_deleted)
        for namespace in self.live.values():
            total.add(namespace.stats)
        return total

    def reset_stats(self) -> None:
        self.stats_of_deleted.reset()
        for namespace in self.live.values():
            namespace.stats.reset()
            namespace.scripts.evicted = 0
            namespace.usage.reset()

    def attach(self, dbs: list[Database]) -> None:
        """Own these dbs, each under its tenant's options or the host's."""
        for db in dbs:
            self._keyspace.attach(db)
        indexes = {int(db.index) for db in dbs}
        self._eviction.follow_keyspace(list(indexes))
        for tenant in list(self.by_name.values()):
            if not indexes.isdisjoint(tenant.dbs):
                indexes.difference_update(tenant.dbs)
                self._define(tenant)
        for db in self._owned_of(sorted(indexes)):
            self._configure(db)
            if db.index >= self.host.dbs.count:
                self._abandon([db])
        self._review_presence(self.host)

    def detach(self, dbs: list[Database]) -> None:
        """Stop owning these dbs. They keep their keys, which then neither expire nor count."""
        for db in dbs:
            self._keyspace.detach(db)
            self._eviction.forget(db)
            self._to_empty.pop(db, None)
            self.live.get(db.tenant, self.host).is_all_here = False
        self._review_presence(self.host)

    def _review_presence(self, host: Namespace) -> None:
        host.is_all_here = None not in self._keyspace.by_index[: host.dbs.count]

    def _placement_changed(self, key: bytes | None) -> None:
        keyspace, peers = self._keyspace, self._surroundings.peers
        placement, frozen, attempt = self._shared.topic(PLACEMENT)[b""]
        keyspace.make_known(len(placement) - 1)
        self._eviction.follow_keyspace([])
        peers.frozen = frozenset(frozen)
        own = set(peers.follow(placement)) - peers.frozen
        going = [db for db in keyspace.owned if db.index not in own]
        coming = sorted([index for index in own if keyspace.by_index[index] is None])
        self._surroundings.dbs_moved(going, coming, attempt)

    def _for_awaited(self, tenant_id: i64) -> Namespace:
        """A client can arrive before the news of its tenant, which comes on another link.

        The news is read before any request runs. If none comes, the tenant was deleted before
        this process started.
        """
        if tenant_id not in self._awaited:
            self._awaited[tenant_id] = Namespace(self._surroundings, self._process, tenant_id)
            self._awaited[tenant_id].delete()
        return self._awaited[tenant_id]

    def _for_deleted(self) -> Namespace:
        """For a client that was on its way here while its tenant was deleted."""
        if self._deleted is None:
            self._deleted = Namespace(self._surroundings, self._process, NOBODY)
            self._deleted.delete()
        return self._deleted

    def _tenant_changed(self, name: bytes | None) -> None:
        assert name is not None
        fields = self._shared.topic(TENANTS).get(name)
        if fields is None:
            self._delete(self.by_name.pop(name))
        else:
            self._define(Tenant(*fields))
        self.host.has_neighbours = len(self.by_name) > 0
        self.host.follow_role()

    def _role_changed(self, scope: bytes | None) -> None:
        tenant = self.by_name.get(scope or b"")
        for namespace in list(self.live.values()):
            was_replica = namespace.is_replica
            if not scope or (tenant is not None and namespace.id == tenant.id):
                namespace.follow_role()
            if namespace.is_replica != was_replica:
                for db in self._owned_of(namespace.dbs.all()):
                    self._configure(db)

    def _pause_changed(self, name: bytes | None) -> None:
        self._review_pauses()

    def _review_pauses(self) -> None:
        timers = self._surroundings.timers
        now = timers.clock()
        ends = {name: end for name, (end, _) in self._shared.topic(PAUSES).items() if end > now}
        for name in {*self._paused, *ends}:
            tenant = self.by_name.get(name)
            if tenant is not None and tenant.id in self.live:
                self.live[tenant.id].follow_role()
                for db in self._owned_of(tenant.dbs):
                    self._configure(db)
        self._paused = list(ends)
        timers.cancel(self._pause_timer)
        if ends:
            self._pause_timer = timers.after(min(ends.values()) - now, self._review_pauses)
        self._surroundings.clients.retry_postponed()

    def _define(self, tenant: Tenant) -> None:
        keyspace = self._keyspace
        name = tenant.name.encode()
        self.by_name[name] = self._by_id[tenant.id] = tenant
        keyspace.make_known(max(tenant.dbs))
        added: list[int] = []
        for index, worker in zip(tenant.dbs, tenant.workers, strict=True):
            if index < self.host.dbs.count:
                self.host.dbs.given_away[index] = name
            if index in self._surroundings.peers.frozen:
                continue  # The placement says where it goes.
            if self._surroundings.peers.place(index, worker) and keyspace.by_index[index] is None:
                keyspace.add(index)
                added.append(index)
        self._eviction.follow_keyspace(added)
        self._highest_id = max(self._highest_id, tenant.id)
        if tenant.id in self._awaited:
            self.live[tenant.id] = self._awaited.pop(tenant.id)
            self.live[tenant.id].is_deleted = False
        if tenant.id in self.live:
            self.live[tenant.id].define(tenant)
        owned = self._owned_of(tenant.dbs)
        if owned:
            self.of(tenant.id).is_all_here = len(owned) == len(tenant.dbs)
        for db in owned:
            if db in self._to_empty:
                del self._to_empty[db]
                self._empty(db)
            db.tenant = tenant.id
            db.observer = self.of(tenant.id).notifier
            self._configure(db)
        if added:
            self._surroundings.dbs_added(added)

    def _delete(self, tenant: Tenant) -> None:
        del self._by_id[tenant.id]
        for index in tenant.dbs:
            self.host.dbs.given_away.pop(index, None)
        self._abandon(self._owned_of(tenant.dbs))
        namespace = self.live.pop(tenant.id, None)
        if namespace is not None:
            namespace.delete()
            self.stats_of_deleted.add(namespace.stats)
            self._surroundings.clients.close_all_of(tenant.id)
        self._shared.forget_topics_of(tenant.id)

    def _abandon(self, dbs: list[Database]) -> None:
        for db in dbs:
            db.tenant = NOBODY
            self._to_empty[db] = None
        if self._to_empty:
            self._surroundings.timers.after(0, self._empty_abandoned)

    def _empty_abandoned(self) -> None:
        """Only between commands, and after a load, which may bring their keys back."""
        execution = self._keyspace.execution
        if execution.loading or execution.is_suspended:
            self._surroundings.timers.after(_RETRY_PERIOD, self._empty_abandoned)
            return
        while self._to_empty:
            self._empty(self._to_empty.popitem()[0])

    def _empty(self, db: Database) -> None:
        # A replica leaves a db that goes back to the host to its master, whose writes may follow.
        if db.size() and not (self.host.is_replica and db.index < self.host.dbs.count):
            self._keyspace.journal.record(db.index, b"FLUSHDB", [])
            db.flush()
        db.stats = DbStats()
        db.observer = self.host.notifier
        if db.index < self.host.dbs.count:
            db.tenant = HOST
        self._configure(db)

    def _owned_of(self, indexes: list[int]) -> list[Database]:
        by_index = self._keyspace.by_index
        dbs = [by_index[index] for index in indexes if index < len(by_index)]
        return [db for db in dbs if db is not None]

    def _settings_changed(self, key: bytes | None) -> None:
        settings = self._shared.settings
        if settings.databases > self.host.dbs.count:
            self._grow_host(settings.databases)
        self._eviction.set_limit(settings.maxmemory)
        self._eviction.limits_changed = True
        self.host.follow_settings()
        # There may be thousands of tenants and dbs, and most changes do not concern them.
        if (followed := _followed_settings(settings)) != self._followed:
            self._followed = followed
            for namespace in self.live.values():
                namespace.follow_settings()
            for db in self._keyspace.owned:
                self._configure(db)

    def _grow_host(self, databases: int) -> None:
        """The placement has come first, so the new dbs exist, and are nobody's so far."""
        new = range(int(self.host.dbs.count), databases)
        self.host.dbs.count = databases
        for name, tenant in self.by_name.items():
            self.host.dbs.given_away.update({db: name for db in tenant.dbs if db < databases})
        for db in self._owned_of(list(new)):
            if db.tenant == NOBODY:
                self._to_empty.pop(db, None)
                self._empty(db)
        self._review_presence(self.host)

    def _configure(self, db: Database) -> None:
        """A tenant's option comes before a `db-` directive, and that before the server's."""
        settings = self._shared.settings
        namespace = self.live.get(db.tenant, self.host)
        policy = settings.db_maxmemory_policy.get(db.index, settings.maxmemory_policy)
        db.compresses = settings.compression
        if namespace.definition is not None:
            policy = namespace.definition.options.get("maxmemory-policy", policy)
            db.compresses = namespace.definition.compresses(settings)
        self._keyspace.compression.note_change(db)  # Or an idle db would never begin.
        budget = namespace.budget
        if budget is None and settings.db_maxmemory.get(db.index):
            budget = Budget(settings.db_maxmemory[db.index])
        db.set_role(namespace.is_replica, namespace.mode & PAUSED != 0)
        self._eviction.configure(db, settings, policy, budget)


def _followed_settings(settings: Settings) -> list[object]:
    """All that a tenant's `follow_settings`, `Namespaces._configure` and the evictors read."""
    return [
        settings.latency_tracking,
        settings.client_query_buffer_limit,
        settings.db_maxmemory,
        settings.db_maxmemory_policy,
        settings.maxmemory_policy,
        settings.maxmemory_samples,
        settings.compression,
        settings.lfu_log_factor,
        settings.lfu_decay_time,
        settings.replica_read_only,
        settings.replica_serve_stale_data,
        settings.min_replicas_to_write,
        settings.min_replicas_max_lag,
    ]

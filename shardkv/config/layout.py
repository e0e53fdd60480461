"""Which dbs each tenant has, and which worker has each db. Nothing here does I/O.

Dbs have server-wide numbers. The host's run from 0 to `databases - 1`, and new tenants get theirs
after those. A tenant's db keeps its number for ever, since the files use it.

The dbs of a deleted tenant are *retired*: they are left out of new files, and go to another tenant
only once the old files have been replaced. So no crash can show one tenant another's keys.
"""

from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from shardkv.config.errors import ConfigError
from shardkv.config.kinds import MAX_WORKERS
from shardkv.config.placement import placement, worker_count
from shardkv.config.settings import Settings
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import OWN, Options

UNUSED = -1  # In a placement: a number that is neither the host's nor a tenant's.
MOST_DBS = 1 << 18

_DEFAULT_DATABASES = 16
_NEEDS_RESTART = "needs a restart: put it in the configuration, as `tenant {} {}`"

StoredTenants = dict[str, dict[str, Any]]  # By name: "dbs" and "options".


@dataclass
class Layout:
    """The methods raise ConfigError, and may leave it half changed. So change a `copy`."""

    databases: int  # The host's.
    shared_workers: int  # Any further workers are each some tenant's own.
    placement: list[int]
    tenants: dict[str, Tenant] = field(default_factory=dict)
    retired: list[int] = field(default_factory=list)
    last_id: int = 0

    @staticmethod
    def at_start(
        settings: Settings,
        stored: StoredTenants,
        stored_placement: Sequence[int] = (),
        retired: Sequence[int] = (),
    ) -> "Layout":
        """The stored tenants with the `tenant` lines applied. Here dbs may change workers."""
        layout = Layout(settings.databases, worker_count(settings), placement(settings))
        if any(db < settings.databases for db in retired):
            raise ConfigError(
                f"databases: a deleted tenant's keys may still be in db {min(retired)}. Start with"
                f" --databases {min(retired)} first, and let the rewrite that removes them finish."
            )
        # A number that was the host's before `databases` was lowered may still have keys.
        before = [db for db, worker in enumerate(stored_placement) if worker != UNUSED]
        taken = set(before)
        free = iter(db for db in range(settings.databases, MOST_DBS) if db not in taken)
        owners = {db: name for name, entry in stored.items() for db in entry["dbs"]}
        load: Counter[int] = Counter()
        kept = layout._own_workers_to_keep(settings, stored, stored_placement)
        in_use = set(kept.values())
        idle = (n for n in range(layout.shared_workers, MAX_WORKERS + 1) if n not in in_use)
        for name in stored | settings.tenant:
            entry = stored.get(name, {"dbs": [], "options": {}})
            options = _merged(name, entry["options"], settings.tenant.get(name, {}), name in stored)
            dbs = entry["dbs"] or layout._adopted(name, options, owners)
            first = dbs[0] if dbs else None
            dbs = dbs + [next(free, UNUSED) for _ in range(_shortfall(name, options, dbs))]
            if UNUSED in dbs:
                raise _refusal(name, f"databases: the server cannot have over {MOST_DBS} dbs")
            owners |= dict.fromkeys(dbs, name)
            if options.get("worker") == OWN:
                worker = kept[name] if name in kept else _checked_own(name, next(idle))
            elif "worker" in options:
                worker = layout._pinned(name, options)
            elif first is not None and name not in stored:
                worker = layout.placement[first]
            elif first is not None and stored_placement[first] < layout.shared_workers:
                worker = stored_placement[first]
            else:
                worker = layout._least_loaded(load, [])
            load[worker] += 1
            layout._place(dbs, worker)
            layout.last_id += 1
            layout.tenants[name] = Tenant(layout.last_id, name, dbs, [worker] * len(dbs), options)
        workers = layout.workers
        for db in retired:
            layout._place([db], stored_placement[db] if stored_placement[db] < workers else 0)
        layout.retired = list(retired)
        return layout

    @property
    def workers(self) -> int:
        return max(self.shared_workers, max(self.placement) + 1)

    def copy(self) -> "Layout":
        return replace(self, placement=[*self.placement], tenants={**self.tenants})

    def stored_tenants(self) -> StoredTenants:
        return {name: {"dbs": t.dbs, "options": t.options} for name, t in self.tenants.items()}

    def applied_to(self, settings: Settings) -> Settings:
        policies: dict[str, list[int]] = {}
        for tenant in self.tenants.values():
            if "appendfsync" in tenant.options:
                policies.setdefault(tenant.options["appendfsync"], []).extend(tenant.dbs)
        return replace(settings, tenant_appendfsync=policies, retired_dbs=self.retired)

    def set(self, name: str, changes: Options, purged: Set[int], memory: Sequence[int]) -> Tenant:
        """Create or change a tenant on a running server, where no db can change workers.

        `purged` are the dbs that are in no file, and `memory` is each worker's.
        """
        old = self.tenants.get(name)
        options = _merged(name, old.options if old else {}, changes, old is not None)
        if old is None:
            dbs = self._adopted(name, options, self._owners()) if "dbs" in options else []
            self.last_id += 1
        else:
            dbs = old.dbs
        worker = self._worker_for(name, options, dbs, old, memory)
        dbs = dbs + self._allocate(name, _shortfall(name, options, dbs), worker, purged)
        workers = [self.placement[db] for db in dbs]
        if int(options.get("maxmemory", 0)) and len(set(workers)) > 1:
            line = _NEEDS_RESTART.format(name, "maxmemory=" + options["maxmemory"])
            raise _refusal(name, f"maxmemory: its dbs are on several workers, so one limit {line}")
        self.tenants[name] = Tenant(old.id if old else self.last_id, name, dbs, workers, options)
        return self.tenants[name]

    def mirror(self, name: str, dbs: list[int], options: Options, memory: Sequence[int]) -> Tenant:
        """Give a replica's tenant the dbs and options that it has on the master."""
        old, owners = self.tenants.get(name), self._owners()
        if any(owners.get(db, name) != name for db in dbs) or (
            old and dbs[: len(old.dbs)] != old.dbs
        ):
            raise _refusal(name, "its dbs on the master are not its dbs here")
        options = {option: value for option, value in options.items() if value}
        placed = [db for db in dbs if db < len(self.placement) and self.placement[db] != UNUSED]
        try:
            worker = self._worker_for(name, options, placed, old, memory)
        except ConfigError:  # This server has other workers.
            options.pop("worker", None)
            worker = self._worker_for(name, options, placed, None, memory)
        if len(placed) < len(dbs):
            self._place(sorted(set(dbs).difference(placed)), worker)
        self.retired = sorted(set(self.retired).difference(dbs))
        self.last_id += old is None
        workers = [self.placement[db] for db in dbs]
        self.tenants[name] = Tenant(old.id if old else self.last_id, name, dbs, workers, options)
        return self.tenants[name]

    def delete(self, name: str) -> None:
        """Dbs within the host's range go back to the host."""
        gone = self.tenants.pop(name)
        self.retired = sorted([*self.retired, *(db for db in gone.dbs if db >= self.databases)])

    def _own_workers_to_keep(
        self, settings: Settings, stored: StoredTenants, stored_placement: Sequence[int]
    ) -> dict[str, int]:
        """An own worker keeps its number, since another number would take a conversion of all the
        files. That can leave an idle worker before it, unless they are being converted anyway.
        """
        tenants_dbs = {db for entry in stored.values() for db in entry["dbs"]}
        pairs = enumerate(zip(stored_placement, self.placement, strict=False))
        if any(was not in (UNUSED, now) and db not in tenants_dbs for db, (was, now) in pairs):
            return {}
        return {
            name: worker
            for name, entry in stored.items()
            if entry["options"].get("worker") == OWN
            and settings.tenant.get(name, {}).get("worker", OWN) == OWN
            and (worker := stored_placement[entry["dbs"][0]]) >= self.shared_workers
        }

    def _owners(self) -> dict[int, str]:
        return {db: tenant.name for tenant in self.tenants.values() for db in tenant.dbs}

    def _worker_for(
        self, name: str, options: Options, dbs: list[int], old: Tenant | None, memory: Sequence[int]
    ) -> int:
        wanted = options.get("worker", "")
        if not dbs and wanted == OWN:
            busy = {tenant.workers[0] for tenant in self.tenants.values()}
            idle = (n for n in range(self.shared_workers, MAX_WORKERS + 1) if n not in busy)
            return _checked_own(name, next(idle))
        if not dbs and wanted:
            return self._pinned(name, options)
        if not dbs:
            return self._least_loaded(Counter(t.workers[0] for t in self.tenants.values()), memory)
        present = {self.placement[db] for db in dbs}
        stays = (wanted == OWN) == (old is not None and old.has_own_worker) and (
            wanted in ("", OWN) or present == {self._pinned(name, options)}
        )
        if not stays:
            line = _NEEDS_RESTART.format(name, f"worker={wanted}")
            raise _refusal(name, f"worker: moving its dbs to another worker {line}")
        return self.placement[dbs[0]]

    def _pinned(self, name: str, options: Options) -> int:
        worker = int(options["worker"])
        if worker >= self.shared_workers:
            numbers = f"they are numbered 0 to {self.shared_workers - 1}"
            raise _refusal(name, f"worker: there is no shared worker {worker}: {numbers}")
        return worker

    def _least_loaded(self, tenants: Counter[int], memory: Sequence[int]) -> int:
        """In a tie the last, since the first has the host's db 0."""
        workers = reversed(range(self.shared_workers))
        return min(workers, key=lambda worker: (tenants[worker], memory[worker] if memory else 0))

    def _adopted(self, name: str, options: Options, owners: dict[int, str]) -> list[int]:
        dbs = [int(number) for number in options.get("dbs", "").split(",") if number]
        for db in dbs:
            if db >= self.databases:
                raise _refusal(name, f"dbs: there is no db {db}: databases is {self.databases}")
            if db in owners:
                raise _refusal(name, f"dbs: db {db} belongs to tenant {owners[db]}")
        return dbs

    def _allocate(self, name: str, count: int, worker: int, purged: Set[int]) -> list[int]:
        if not count:
            return []
        dbs = [db for db in self.retired if db in purged and self.placement[db] == worker][:count]
        self.retired = sorted(set(self.retired).difference(dbs))
        dbs += range(len(self.placement), len(self.placement) + count - len(dbs))
        if dbs[-1] >= MOST_DBS:
            raise _refusal(name, f"databases: the server cannot have over {MOST_DBS} dbs")
        self._place(dbs, worker)
        return dbs

    def _place(self, dbs: list[int], worker: int) -> None:
        self.placement += [UNUSED] * (max(dbs) + 1 - len(self.placement))
        for db in dbs:
            self.placement[db] = worker


def _merged(name: str, options: Options, changes: Options, exists: bool) -> Options:
    merged = {option: value for option, value in (options | changes).items() if value}
    if exists and merged.get("dbs") != options.get("dbs"):
        raise _refusal(name, "dbs: only a new tenant can take over dbs, and it keeps them")
    return merged


def _shortfall(name: str, options: Options, dbs: list[int]) -> int:
    """How many more dbs the tenant needs."""
    default = options["dbs"].count(",") + 1 if "dbs" in options else _DEFAULT_DATABASES
    wanted = int(options.get("databases", default))
    if wanted < len(dbs):
        raise _refusal(name, f"databases: it has {len(dbs)} dbs, and cannot have fewer")
    return wanted - len(dbs)


def _checked_own(name: str, worker: int) -> int:
    if worker >= MAX_WORKERS:
        raise _refusal(name, f"worker: the server cannot have over {MAX_WORKERS} workers")
    return worker


def _refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(f"tenant {name}: {reason}")

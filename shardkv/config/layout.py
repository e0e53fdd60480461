"""Which dbs each tenant has, and which worker has each db. Nothing here does I/O.

Dbs have server-wide numbers. The host's run from 0 to `databases - 1`, and new tenants get theirs
after those. A tenant's db keeps its number for ever, since the files use it.

The dbs of a deleted tenant are *retired*: they are left out of new files, and go to another tenant
only once the old files have been replaced. So no crash can show one tenant another's keys.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

from shardkv.config.assignment import Unit, assign, isolated_workers
from shardkv.config.errors import ConfigError
from shardkv.config.kinds import MAX_WORKERS
from shardkv.config.placement import placement, worker_count
from shardkv.config.settings import Settings
from shardkv.config.tenant import Tenant
from shardkv.config.tenant_options import OWN, Options

UNUSED = -1  # In a placement: a number that is neither the host's nor a tenant's.
MOST_DBS = 1 << 18

_DEFAULT_DATABASES = 16
_MOST_MOVES = 16  # Between two workers, for one change. Beyond that, dbs go several at a time.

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
    grown_from: int = 0  # The configured `databases`, if CONFIG SET has raised it since.

    @staticmethod
    def at_start(
        settings: Settings,
        stored: StoredTenants,
        stored_placement: Sequence[int] = (),
        retired: Sequence[int] = (),
        stored_shared: int = 0,
    ) -> "Layout":
        """The stored layout with the pins and `tenant` lines applied.

        With another number of shared workers the host's dbs are dealt out afresh, since all the
        files have to be converted anyway.
        """
        shared = worker_count(settings)
        layout = Layout(settings.databases, shared, placement(settings))
        if any(db < settings.databases for db in retired):
            raise ConfigError(
                f"databases: a deleted tenant's keys may still be in db {min(retired)}. Start with"
                f" --databases {min(retired)} first, and let the rewrite that removes them finish."
            )
        # A number that was the host's before `databases` was lowered may still have keys.
        taken = {db for db, worker in enumerate(stored_placement) if worker != UNUSED}
        is_kept = shared == stored_shared
        for db in taken.intersection(range(settings.databases)) if is_kept else ():
            layout.placement[db] = stored_placement[db]
        free = iter(db for db in range(settings.databases, MOST_DBS) if db not in taken)
        owners = {db: name for name, entry in stored.items() for db in entry["dbs"]}
        for name in stored | settings.tenant:
            entry, line = (
                stored.get(name, {"dbs": [], "options": {}}),
                settings.tenant.get(name, {}),
            )
            options = _merged(name, entry["options"], line, name in stored)
            dbs = entry["dbs"] or layout._adopted(name, options, owners)
            worker = UNUSED
            if dbs:
                worker = (stored_placement if name in stored else layout.placement)[dbs[0]]
            if worker >= shared and (not is_kept or line.get("worker") == ""):
                worker = UNUSED
            # A stored pin may name a worker that CONFIG SET had added. That must not stop a start.
            if line.get("worker", "").isdigit():
                layout._pinned(name, options)
            dbs = dbs + [next(free, UNUSED) for _ in range(_shortfall(name, options, dbs))]
            if UNUSED in dbs:
                raise _refusal(name, f"databases: the server cannot have over {MOST_DBS} dbs")
            owners |= dict.fromkeys(dbs, name)
            layout._place(dbs, worker)
            layout.last_id += 1
            layout.tenants[name] = Tenant(layout.last_id, name, dbs, [worker] * len(dbs), options)
        layout.arrange(settings, settings)
        workers = layout.workers
        for db in retired:
            stays = is_kept or stored_placement[db] < workers
            layout._place([db], stored_placement[db] if stays else 0)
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
        return replace(
            settings,
            databases=self.databases,
            tenant_appendfsync=policies,
            retired_dbs=self.retired,
        )

    # Workers

    def units(self, settings: Settings) -> list[Unit]:
        def worker_of(db: int) -> int | None:
            return None if self.placement[db] == UNUSED else self.placement[db]

        owners, pins = self._owners(), settings.db_shard
        hosts = [db for db in range(self.databases) if db not in owners]
        return [
            *(Unit(f"db {db}", (db,), worker_of(db), pins.get(db, "")) for db in hosts),
            *(
                Unit(f"tenant {name}", tuple(t.dbs), worker_of(t.dbs[0]), t.text("worker"), True)
                for name, t in self.tenants.items()
            ),
        ]

    def occupied_workers(self, apart_from: Sequence[int] = ()) -> set[int]:
        """The workers that have a db in use."""
        ignored = {*self.retired, *apart_from}
        return {worker for db, worker in enumerate(self.placement) if db not in ignored} - {UNUSED}

    def arrange(self, settings: Settings, before: Settings) -> None:
        """Follow `workers` and the pins. The present placement follows the settings `before`."""
        shared, units = worker_count(settings), self.units(settings)
        isolated = sorted(isolated_workers(self.units(before), self.shared_workers))
        workers = assign(units, shared, self.shared_workers, set(isolated[: settings.auto_isolate]))
        self.shared_workers = shared
        limited = {each.dbs[0] for each in self.tenants.values() if each.number("maxmemory")}
        for unit in units:
            present, worker = {self.placement[db] for db in unit.dbs}, workers[unit.name]
            # A tenant that has taken over dbs of several shared workers may leave them there.
            is_limited = unit.dbs[0] in limited
            if unit.pin or is_limited or worker != unit.worker or max(present) >= shared:
                self._place(list(unit.dbs), worker)
        for name, tenant in self.tenants.items():
            self.tenants[name] = replace(tenant, workers=[self.placement[db] for db in tenant.dbs])

    def moves_to(self, wanted: "Layout") -> list[tuple[list[int], int]]:
        """The dbs that have to change workers, each group with its new worker, in order."""
        if wanted.placement[: len(self.placement)] == self.placement:
            return []
        owners, retired = self._owners(), set(self.retired)
        groups: dict[tuple[int, int, str], list[int]] = defaultdict(list)
        for db, (source, target) in enumerate(zip(self.placement, wanted.placement, strict=False)):
            if source != target and UNUSED not in (source, target) and db not in retired:
                groups[source, target, owners.get(db, "")].append(db)
        moves = [
            (dbs[part::parts], target)
            for (_, target, owner), dbs in groups.items()
            for parts in [1 if owner else min(len(dbs), _MOST_MOVES)]
            for part in range(parts)
        ]
        # A worker is emptied before it becomes somebody's own, and before it becomes shared.
        shrinks = wanted.shared_workers < self.shared_workers
        return sorted(moves, key=lambda move: (move[1] >= wanted.shared_workers) == shrinks)

    def grow(self, databases: int, purged: Set[int]) -> None:
        """Give the host more dbs. Tenants keep theirs, even if they now are in the host's range."""
        if databases < self.databases:
            raise ConfigError(f"it can only grow while the server runs, and is {self.databases}")
        new, owners = range(self.databases, databases), self._owners()
        if new and all(db in owners for db in new):
            free = next(db for db in range(databases, MOST_DBS + 1) if db not in owners)
            raise ConfigError(
                f"the numbers {new[0]} to {free - 1} belong to tenants, so the host's next db would"
                f" be db {free}. Choose more than {free}"
            )
        if any(db in new and db not in purged for db in self.retired):
            raise ConfigError("a deleted tenant's keys are still being purged. Try again later")
        self.placement += [UNUSED] * (databases - len(self.placement))
        self.retired = [db for db in self.retired if db not in new]
        self.grown_from = self.grown_from or (self.databases if new else 0)
        self.databases = databases

    # Tenants

    def set(self, name: str, changes: Options, purged: Set[int], memory: Sequence[int]) -> Tenant:
        """Create or change a tenant on a running server. That may give its dbs another worker.

        `purged` are the dbs that are in no file, and `memory` is each worker's.
        """
        old = self.tenants.get(name)
        options = _merged(name, old.options if old else {}, changes, old is not None)
        if old is None:
            dbs = self._adopted(name, options, self._owners()) if "dbs" in options else []
            self.last_id += 1
        else:
            dbs = old.dbs
        leaves_own = changes.get("worker") == "" and old and old.workers[0] >= self.shared_workers
        if not dbs or changes.get("worker") or leaves_own:
            worker = self._worker_for(name, options, dbs, memory)
            self._place(dbs, worker)
        else:
            worker = self.placement[dbs[0]]
            if int(options.get("maxmemory", 0)):  # One limit needs one process.
                self._place(dbs, worker)
        dbs = dbs + self._allocate(name, _shortfall(name, options, dbs), worker, purged)
        workers = [self.placement[db] for db in dbs]
        self.tenants[name] = Tenant(old.id if old else self.last_id, name, dbs, workers, options)
        return self.tenants[name]

    def mirror(self, name: str, dbs: list[int], options: Options, memory: Sequence[int]) -> Tenant:
        """Give a replica's tenant the dbs and options that it has on the master.

        Those of its dbs that exist stay where they are, until the next `arrange`.
        """
        old, owners = self.tenants.get(name), self._owners()
        if any(owners.get(db, name) != name for db in dbs) or (
            old and dbs[: len(old.dbs)] != old.dbs
        ):
            raise _refusal(name, "its dbs on the master are not its dbs here")
        if old:
            options = options | {"worker": old.text("worker")}  # Each server places its own.
        options = {option: value for option, value in options.items() if value}
        placed = [db for db in dbs if db < len(self.placement) and self.placement[db] != UNUSED]
        if options.get("worker", "").isdigit() and int(options["worker"]) >= self.shared_workers:
            del options["worker"]  # This server has other workers.
        worker = (
            self.placement[placed[0]] if placed else self._worker_for(name, options, [], memory)
        )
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

    def _owners(self) -> dict[int, str]:
        return {db: tenant.name for tenant in self.tenants.values() for db in tenant.dbs}

    def _worker_for(
        self, name: str, options: Options, dbs: list[int], memory: Sequence[int]
    ) -> int:
        wanted = options.get("worker", "")
        if wanted == OWN:
            busy = self.occupied_workers(apart_from=dbs)
            candidates = [*(self.placement[db] for db in dbs[:1]), *range(MAX_WORKERS)]
            for worker in candidates:
                if worker >= self.shared_workers and worker not in busy:
                    return worker
            raise _refusal(name, f"worker: the server cannot have over {MAX_WORKERS} workers")
        if wanted:
            return self._pinned(name, options)
        return self._least_loaded(Counter(t.workers[0] for t in self.tenants.values()), memory)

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
        self.placement += [UNUSED] * (max(dbs, default=0) + 1 - len(self.placement))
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


def _refusal(name: str, reason: str) -> ConfigError:
    return ConfigError(f"tenant {name}: {reason}")

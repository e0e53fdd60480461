"""Giving each tenant, and each db of the host, a worker, with as few moves as possible.

Workers 0 to `shared - 1` are *shared*. Those after them are *extra*: each is one unit's own, or was
started to isolate some units, or is idle. A unit stays where it is unless a rule here moves it.
"""

from collections import Counter, defaultdict
from collections.abc import Sequence, Set
from dataclasses import dataclass
from itertools import count

from shardkv.config.errors import ConfigError
from shardkv.config.kinds import MAX_WORKERS
from shardkv.config.tenant_options import OWN


@dataclass(frozen=True)
class Unit:
    """What moves as a whole: a tenant, or one db of the host."""

    name: str  # Such as "tenant shop" or "db 3".
    dbs: tuple[int, ...]
    worker: int | None  # None if it has none yet.
    pin: str = ""  # A worker's number, or OWN.
    is_tenant: bool = False


def isolated_workers(units: Sequence[Unit], shared: int) -> set[int]:
    """The extra workers that nobody has asked for."""
    workers = {unit.worker for unit in units if not unit.pin}
    workers -= {unit.worker for unit in units if unit.pin == OWN}
    return {worker for worker in workers if worker is not None and worker >= shared}


def assign(
    units: Sequence[Unit], shared: int, shared_before: int, isolated: Set[int]
) -> dict[str, int]:
    """Each unit's worker, by name. Unpinned units may stay on the `isolated` extra workers."""
    workers: dict[str, int] = {}
    own: list[list[Unit]] = []
    apart: dict[int, list[Unit]] = defaultdict(list)
    free: list[Unit] = []
    for unit in units:
        if unit.pin == OWN:
            own.append([unit])
        elif unit.pin and int(unit.pin) < shared:
            workers[unit.name] = int(unit.pin)
        elif unit.worker is not None and unit.worker >= shared and unit.worker in isolated:
            apart[unit.worker].append(unit)
        else:
            free.append(unit)
    groups = [*apart.values(), *own]
    # Fewer workers are meant to be fewer processes, so then no idle ones are left in between.
    end = shared + len(groups) if shared < shared_before else MAX_WORKERS
    workers |= _on_extra_workers(groups, range(shared, end))
    for is_tenant in (False, True):
        pinned = [workers.get(unit.name) for unit in units if unit.is_tenant == is_tenant]
        of_kind = [unit for unit in free if unit.is_tenant == is_tenant]
        workers |= _on_shared_workers(of_kind, Counter(pinned), shared, shared_before)
    return workers


def _on_extra_workers(groups: list[list[Unit]], allowed: range) -> dict[str, int]:
    """Each group gets a worker to itself."""
    by_worker: dict[int, list[Unit]] = {}
    homeless = []
    for group in groups:
        worker = group[0].worker
        if worker is not None and worker in allowed and worker not in by_worker:
            by_worker[worker] = group
        else:
            homeless.append(group)
    for group in homeless:
        by_worker[next(n for n in count(allowed.start) if n not in by_worker)] = group
    if max(by_worker, default=0) >= MAX_WORKERS:
        raise ConfigError(f"the server cannot have over {MAX_WORKERS} workers")
    return {unit.name: worker for worker, group in by_worker.items() for unit in group}


def _on_shared_workers(
    units: list[Unit], load: Counter[int | None], shared: int, shared_before: int
) -> dict[str, int]:
    """Even out the number of units. `load` starts with those that are pinned."""
    residents: dict[int, list[Unit]] = {worker: [] for worker in range(shared)}

    def settle(unit: Unit, among: range) -> None:
        # In a tie a tenant takes the last, since the first has the host's db 0.
        home = -1 if unit.is_tenant else unit.dbs[0] % shared
        worker = min(reversed(among), key=lambda each: (load[each], each != home))
        residents[worker].append(unit)
        load[worker] += 1

    for unit in units:
        if unit.worker in residents:
            residents[unit.worker].append(unit)
            load[unit.worker] += 1
    for unit in units:
        if unit.worker not in residents:
            settle(unit, range(shared))
    if new := range(shared_before, shared):
        for each in residents.values():  # The first to leave are those whose home is a new worker.
            each.sort(key=lambda unit: not unit.is_tenant and unit.dbs[0] % shared in new)
        while donors := [worker for worker in range(shared_before) if residents[worker]]:
            fullest = max(donors, key=load.__getitem__)
            if load[fullest] <= min(load[worker] for worker in new) + 1:
                break
            load[fullest] -= 1
            settle(residents[fullest].pop(), new)
    return {unit.name: worker for worker, each in residents.items() for unit in each}

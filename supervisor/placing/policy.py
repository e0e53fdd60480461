"""When to separate tenants and dbs, and when to put them together again. There is no I/O here.

A *stall* is a command that keeps its worker for some milliseconds, and its *victims* are the other
units whose requests waited for it (engine/stalls.py). `Evidence` keeps the recent stalls and
deaths, and `decide` is a function of that and of the placement. In order of urgency:

1. A unit that was running at its worker's last deaths goes to an extra worker. If it cannot, its
   neighbours leave.
2. A unit that keeps stalling and has victims goes to an extra worker, or they go to a calm one,
   whichever moves fewer bytes.
3. The units of an extra worker that has long been calm and nearly idle go to a calm shared worker.

Three rules keep it from flapping. A unit that has just moved, or failed to, is left alone. Nothing
is sent to a worker that has a troublemaker. And each time that a unit has to be separated again,
it must stay calm for twice as long.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import dataclass, field
from itertools import count

from shardkv.config.assignment import Unit, isolated_workers
from shardkv.config.kinds import MAX_WORKERS
from shardkv.config.text import listed

# All times are in seconds.
WINDOW = 30.0  # For so long a stall counts.
LEAST_DELAY = 0.5  # In a window. That is over 1% of the time, and so shows in a p99.
LEAST_REPORTS = 3  # They come at most once a second, so one burst is not enough.
DEATHS = 2
DEATH_WINDOW = 3600.0
REST = 30.0  # After a unit's move.
CALM = 300.0
LONGEST_CALM = 86400.0
BUSY_LOAD = 0.1  # The share of a core above which a worker is not idle.
_COST_OF_A_MOVE = 1 << 20  # In bytes, besides the data.


@dataclass(frozen=True)
class Stalls:
    """One unit's, in one report."""

    at: float
    worker: int
    culprit: str
    count: int
    seconds: float
    longest: float
    victims: Mapping[str, float]  # For each, the length of the stalls that it waited in.


@dataclass(frozen=True)
class Decision:
    units: Sequence[Unit]  # Empty if there is trouble that no move may relieve.
    worker: int
    reason: str
    culprit: str = ""  # Empty if the units go back to a shared worker.


@dataclass
class Evidence:
    stalls: list[Stalls] = field(default_factory=list)
    # By worker: the times of its last deaths, at all of which the same unit was running.
    deaths: dict[int, tuple[str, list[float]]] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # Bytes. 0 for a unit that is not in use.
    troubled_at: dict[str, float] = field(default_factory=dict)
    moved_at: dict[str, float] = field(default_factory=dict)
    busy_at: dict[int, float] = field(default_factory=dict)  # By worker.
    separations: Counter[str] = field(default_factory=Counter)  # By culprit.

    def note_stalls(self, stalls: Stalls) -> None:
        self.stalls = [*(each for each in self.stalls if stalls.at - each.at < WINDOW), stalls]
        its = [each for each in self.stalls if each.culprit == stalls.culprit]
        if _keep_coming([each.seconds for each in its]):
            self.troubled_at[stalls.culprit] = stalls.at

    def note_death(self, now: float, worker: int, running: str | None) -> None:
        culprit, times = self.deaths.pop(worker, (None, []))
        if running is not None:
            times = [at for at in times if culprit == running and now - at < DEATH_WINDOW]
            self.deaths[worker] = running, [*times, now]
            if len(times) + 1 >= DEATHS:
                self.troubled_at[running] = now

    def note_load(self, now: float, worker: int, load: float) -> None:
        if load > BUSY_LOAD or worker not in self.busy_at:
            self.busy_at[worker] = now

    def note_attempt(self, now: float, decision: Decision, has_moved: bool) -> None:
        self.moved_at |= {unit.name: now for unit in decision.units}
        if has_moved and decision.culprit:
            self.separations[decision.culprit] += 1
            self.busy_at[decision.worker] = now
            self.deaths = {n: its for n, its in self.deaths.items() if its[0] != decision.culprit}

    def workers_in_trouble(self, now: float) -> set[int]:
        delayed = {each.worker for each in self.stalls if each.victims and now - each.at < WINDOW}
        return delayed | {worker for worker, _, _ in self.repeated_deaths(now)}

    def repeated_deaths(self, now: float) -> Iterator[tuple[int, str, list[float]]]:
        for worker, (culprit, times) in self.deaths.items():
            if len(times) >= DEATHS and now - times[-1] < CALM:
                yield worker, culprit, times


@dataclass(frozen=True)
class Situation:
    now: float
    units: Sequence[Unit]
    shared: int  # How many workers are.
    most_extra: int
    absent: Set[int] = frozenset()  # The workers that are down, loading or stuck in a script.


def decide(situation: Situation, evidence: Evidence) -> list[Decision]:
    """The most urgent comes first. Carry out only one, since it changes the situation."""
    review = _Review(situation, evidence)
    return [*review.for_deaths(), *review.for_delays(), *review.for_calm()]


def _keep_coming(seconds: list[float]) -> bool:
    return len(seconds) >= LEAST_REPORTS and sum(seconds) >= LEAST_DELAY


class _Review:
    def __init__(self, situation: Situation, evidence: Evidence) -> None:
        self._situation = situation
        self._evidence = evidence
        self._now = situation.now
        self._units = {unit.name: unit for unit in situation.units}
        self._isolated = isolated_workers(situation.units, situation.shared)
        self._residents: dict[int | None, list[Unit]] = defaultdict(list)
        for unit in situation.units:
            self._residents[unit.worker].append(unit)

    def for_deaths(self) -> Iterator[Decision]:
        sizes = self._evidence.sizes
        for worker, name, times in self._evidence.repeated_deaths(self._now):
            others = [each for each in self._residents[worker] if each.name != name]
            victims = [each for each in others if each.is_tenant or sizes.get(each.name)]
            if victims and self._is_ready(name, worker):
                reason = (
                    f"{name} was running each time that worker {worker} died,"
                    f" {len(times)} times in {times[-1] - times[0]:.0f} s"
                )
                yield self._separation(self._units[name], victims, reason, by_cost=False)

    def for_delays(self) -> Iterator[Decision]:
        by_culprit: dict[tuple[str, int], list[Stalls]] = defaultdict(list)
        for each in self._evidence.stalls:
            if self._now - each.at < WINDOW and self._is_ready(each.culprit, each.worker):
                by_culprit[each.culprit, each.worker].append(each)
        worst_first = sorted(by_culprit.items(), key=lambda pair: -sum(s.seconds for s in pair[1]))
        for (name, worker), reports in worst_first:
            present = {unit.name for unit in self._residents[worker]} - {name}
            delays = [{v: s for v, s in each.victims.items() if v in present} for each in reports]
            seconds = [max(each.values()) for each in delays if each]
            # One stray request is no reason to move a db, unless there are only such.
            times = Counter(victim for each in delays for victim in each)
            names = sorted([victim for victim in times if times[victim] > 1] or times)
            if _keep_coming(seconds) and self._evidence.sizes.keys() >= {name, *names}:
                reports = [each for each, its in zip(reports, delays, strict=True) if its]
                span = self._now - reports[0].at + max(reports[0].seconds, 1)
                reason = (
                    f"{name} has delayed {listed(names)} on worker {worker} for up to"
                    f" {sum(seconds):.1f} s of the last {span:.0f} s, with"
                    f" {sum(each.count for each in reports)} commands of up to"
                    f" {max(each.longest for each in reports) * 1000:.0f} ms"
                )
                victims = [self._units[each] for each in names]
                yield self._separation(self._units[name], victims, reason, by_cost=True)

    def for_calm(self) -> Iterator[Decision]:
        for worker in sorted(self._isolated - self._situation.absent, reverse=True):
            units = self._residents[worker]
            idle = self._now - self._evidence.busy_at.get(worker, self._now)
            target = self._calm_worker(range(self._situation.shared))
            is_calm = all(self._is_calm(unit) and self._may_move(unit) for unit in units)
            if idle >= CALM and is_calm and target is not None:
                reason = (
                    f"worker {worker} has used under {BUSY_LOAD:.0%} of a core for {idle:.0f} s"
                )
                yield Decision(
                    units, target, f"{reason}, and nobody there or on worker {target} stalls"
                )

    def _separation(
        self, culprit: Unit, victims: list[Unit], reason: str, by_cost: bool
    ) -> Decision:
        extra = self._new_extra_worker()
        options: list[tuple[bool, int, list[Unit], int]] = []  # Whether it leaves victims behind.
        if extra is not None and self._may_move(culprit):
            options.append((False, self._cost([culprit]) if by_cost else 0, [culprit], extra))
        movable = [unit for unit in victims if self._may_move(unit)]
        # A victim that stalls too must not be sent among others. It waits for a later decision.
        calm = [unit for unit in movable if self._is_calm(unit)]
        others = {*range(self._situation.shared), *self._isolated} - {culprit.worker}
        refuge = self._calm_worker(sorted(others)) if calm else None
        refuge = extra if refuge is None else refuge
        if movable and refuge is not None:
            leaving = calm or movable[:1]
            options.append((leaving != victims, self._cost(leaving), leaving, refuge))
        sizes = f"it has {self._size([culprit])}, and the others {self._size(victims)}"
        if not options:
            return Decision(
                [], -1, f"{reason}; {self._obstacle([culprit, *victims])}", culprit.name
            )
        _, _, units, worker = min(options, key=lambda option: option[:2])
        return Decision(units, worker, f"{reason}; {sizes}", culprit.name)

    def _obstacle(self, units: list[Unit]) -> str:
        causes = [f"{unit.name} is pinned" for unit in units if unit.pin][:4]
        causes += [
            f"{u.name} has just been tried" for u in units if not u.pin and not self._may_move(u)
        ][:4]
        if self._new_extra_worker() is None:
            causes.append(
                f"auto-isolate allows no more than {self._situation.most_extra} extra workers"
            )
        return ", and ".join(causes)

    def _new_extra_worker(self) -> int | None:
        situation = self._situation
        worker = next(n for n in count(situation.shared) if not self._residents[n])
        return (
            worker if len(self._isolated) < situation.most_extra and worker < MAX_WORKERS else None
        )

    def _calm_worker(self, candidates: Sequence[int]) -> int | None:
        calm = [
            worker
            for worker in candidates
            if worker not in self._situation.absent
            and all(map(self._is_calm, self._residents[worker]))
        ]
        return min(calm, key=lambda worker: len(self._residents[worker]), default=None)

    def _is_ready(self, name: str, worker: int) -> bool:
        """Whether the unit is still on that worker, and could be moved off it now."""
        unit = self._units.get(name)
        return unit is not None and unit.worker == worker and worker not in self._situation.absent

    def _is_calm(self, unit: Unit) -> bool:
        doublings = min(max(self._evidence.separations[unit.name] - 1, 0), 10)
        troubled_at = self._evidence.troubled_at.get(unit.name, -math.inf)
        return self._now - troubled_at >= min(CALM * (1 << doublings), LONGEST_CALM)

    def _may_move(self, unit: Unit) -> bool:
        return (
            not unit.pin and self._now - self._evidence.moved_at.get(unit.name, -math.inf) >= REST
        )

    def _cost(self, units: list[Unit]) -> int:
        return sum(self._evidence.sizes.get(unit.name, 0) + _COST_OF_A_MOVE for unit in units)

    def _size(self, units: list[Unit]) -> str:
        return f"{sum(self._evidence.sizes.get(unit.name, 0) for unit in units) / (1 << 20):.1f} MB"

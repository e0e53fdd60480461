"""The task that looks after the placement with nobody watching.

It gathers the evidence for policy.py and carries out the decisions. It also retires idle workers,
and restores pins. While nothing stalls and there is no extra worker, it sleeps.
"""

import contextlib
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

import trio

from shardkv.commands.admin.server import Server
from shardkv.commands.admin.stats_collector import report_for
from shardkv.config.assignment import Unit, isolated_workers
from shardkv.config.errors import ConfigError
from shardkv.config.layout import Layout
from shardkv.config.text import listed
from shardkv.engine.procedures import DESCRIBE_DBS, DbFigures
from shardkv.engine.shared_state import CONDITIONS, SETTINGS
from shardkv.ipc.messages import Stalled
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.shard_rewrites import obstacle_of
from shardkv_supervisor.placing import policy
from shardkv_supervisor.placing.placer import Placer
from shardkv_supervisor.placing.policy import Decision, Evidence, Situation, Stalls

_log = logging.getLogger("shardkv")

# In seconds.
_PERIOD_IN_TROUBLE = 0.5
_PERIOD = 10.0
_IDLE_LIFE = 30.0  # Of a worker that has no db. Another tenant may soon want it.
_LONGEST_RETRY = 120.0
_SIZE_LIFE = 5.0
_COMPLAINT_PERIOD = 600.0


class PlacementController:
    def __init__(self, server: Server, fleet: Fleet, placer: Placer) -> None:
        self._server = server
        self._fleet = fleet
        self._placer = placer
        self._evidence = Evidence()
        self._news = trio.Event()
        self._units_of: tuple[object, object] = (None, None)  # The layout and the settings.
        self._units: list[Unit] = []
        self._by_db: dict[int, Unit] = {}
        self._sizes_asked_at: dict[int, float] = defaultdict(lambda: -math.inf)
        self._complained_at: dict[str, float] = defaultdict(lambda: -math.inf)
        self._cpu_read_at = -math.inf
        self._cpu: dict[int, int] = {}  # Each isolated worker's microseconds then.
        self._idle_since = math.inf
        self._is_retiring = False
        self._pins_due_at = -math.inf
        placer.on_change = self._wake
        fleet.on_death = self._note_death
        fleet.shared.listen(SETTINGS, lambda key: self._wake())

    def note_stalls(self, worker: int, message: Stalled) -> None:
        self._follow_layout()
        by_unit: dict[str, list[Any]] = defaultdict(list)
        for db, *figures in message.stalls:
            if db in self._by_db:
                by_unit[self._by_db[db].name].append(figures)
        for name, rows in by_unit.items():
            counts, seconds, longest, delays = zip(*rows, strict=True)
            victims: dict[str, float] = {}
            for db, delay in (pair for each in delays for pair in each.items()):
                if db in self._by_db and (victim := self._by_db[db].name) != name:
                    victims[victim] = max(victims.get(victim, 0.0), delay)
            totals = (sum(counts), sum(seconds), max(longest), victims)
            self._evidence.note_stalls(Stalls(trio.current_time(), worker, name, *totals))
            if victims:
                self._wake()

    async def run(self, nursery: trio.Nursery) -> None:
        while True:
            self._news = trio.Event()
            if b"stopping" not in self._fleet.shared.topic(CONDITIONS):
                with _surviving():
                    await self._review()
                if self._retirement_is_due():
                    self._is_retiring = True
                    nursery.start_soon(self._retire)  # It may have to wait for a long save.
            with trio.move_on_after(self._period()):
                await self._news.wait()

    def _wake(self) -> None:
        self._news.set()

    def _note_death(self, worker: int, db: int) -> None:
        self._follow_layout()
        running = self._by_db[db].name if db in self._by_db else None
        self._evidence.note_death(trio.current_time(), worker, running)
        self._sizes_asked_at.pop(worker, None)
        self._wake()

    def _period(self) -> float:
        fleet = self._fleet
        if fleet.shared.settings.auto_isolate and self._evidence.workers_in_trouble(
            trio.current_time()
        ):
            return _PERIOD_IN_TROUBLE
        has_extras = len(fleet.workers) > fleet.layout.shared_workers
        return _PERIOD if has_extras or self._placer.may_be_misplaced else math.inf

    async def _review(self) -> None:
        fleet, placer = self._fleet, self._placer
        isolated: set[int] = set()
        if len(fleet.workers) > fleet.layout.shared_workers:
            self._follow_layout()
            isolated = isolated_workers(self._units, fleet.layout.shared_workers)
        has_too_many = len(isolated) > fleet.shared.settings.auto_isolate
        if (placer.may_be_misplaced or has_too_many) and trio.current_time() >= self._pins_due_at:
            is_done = await placer.follow_pins()
            self._pins_due_at = trio.current_time() + (0 if is_done else policy.REST)
        in_trouble = self._evidence.workers_in_trouble(trio.current_time())
        if fleet.shared.settings.auto_isolate and (in_trouble or isolated):
            await self._measure_sizes(in_trouble)
            await self._measure_loads(isolated)
            await self._act()

    async def _measure_sizes(self, workers: set[int]) -> None:
        """A worker that stalls answers late, and then its answer serves a later review."""
        now = trio.current_time()
        due = {n for n in workers - self._absent() if now - self._sizes_asked_at[n] > _SIZE_LIFE}
        if due:
            self._sizes_asked_at.update(dict.fromkeys(due, now))
            dbs = [db for db, worker in enumerate(self._fleet.placement) if worker in due]
            await self._server.broadcast(DESCRIBE_DBS, dbs, on_answer=self._note_sizes, among=due)

    def _note_sizes(self, worker: int, figures: dict[int, Any]) -> None:
        self._follow_layout()
        sizes: Counter[str] = Counter()
        for db in figures.keys() & self._by_db.keys():
            sizes[self._by_db[db].name] += DbFigures(*figures[db]).plain_size
        self._evidence.sizes.update(sizes)
        self._wake()

    async def _measure_loads(self, workers: set[int]) -> None:
        now = trio.current_time()
        if workers and now - self._cpu_read_at >= _PERIOD:
            processes = (await report_for(self._server, None)).processes
            cpu = {n: processes[n].cpu.total() for n in workers & processes.keys()}
            for worker, used in cpu.items():
                load = (used - self._cpu.get(worker, -math.inf)) / 1e6 / (now - self._cpu_read_at)
                self._evidence.note_load(now, worker, load if worker in self._cpu else 1.0)
            self._cpu, self._cpu_read_at = cpu, now

    async def _act(self) -> None:
        for decision in self._decisions():
            if decision.units:
                await self._carry_out()
                return
            if trio.current_time() - self._complained_at[decision.culprit] > _COMPLAINT_PERIOD:
                self._complained_at[decision.culprit] = trio.current_time()
                _log.warning("auto-isolate: nothing can move: %s", decision.reason)

    async def _carry_out(self) -> None:
        """It decides again once its turn has come, since an operator may have acted meanwhile."""
        taken: list[Decision] = []

        def plan(layout: Layout) -> None:
            taken.extend([each for each in self._decisions() if each.units][:1])
            for decision in taken:
                names = listed([unit.name for unit in decision.units])
                _log.warning(
                    "auto-isolate: moving %s to worker %d: %s",
                    names,
                    decision.worker,
                    decision.reason,
                )
                for db in (db for unit in decision.units for db in unit.dbs):
                    layout.placement[db] = decision.worker

        has_moved = False
        try:
            async with self._placer.arranged(plan):
                has_moved = True
        except (ReplyError, ConfigError) as error:
            _log.warning(
                "auto-isolate: nothing has moved: %s", describe(error).removeprefix("ERR ")
            )
        for decision in taken:
            self._evidence.note_attempt(trio.current_time(), decision, has_moved)
        if taken:
            self._wake()

    def _retirement_is_due(self) -> bool:
        if not self._placer.has_idle_workers():
            self._placer.has_emptied_workers, self._idle_since = False, math.inf
            return False
        self._idle_since = min(self._idle_since, trio.current_time())
        has_waited = trio.current_time() - self._idle_since >= _IDLE_LIFE
        return not self._is_retiring and (has_waited or self._placer.has_emptied_workers)

    async def _retire(self) -> None:
        delay = 1.0
        with _surviving():
            await self._placer.retire_idle_workers()
            while self._placer.has_idle_workers():
                await trio.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY)
                await self._placer.retire_idle_workers()
        self._is_retiring = False
        self._placer.has_emptied_workers, self._idle_since = False, math.inf

    def _decisions(self) -> list[Decision]:
        self._follow_layout()
        shared, most = self._fleet.layout.shared_workers, self._fleet.shared.settings.auto_isolate
        situation = Situation(trio.current_time(), self._units, shared, most, self._absent())
        return policy.decide(situation, self._evidence) if most else []

    def _absent(self) -> set[int]:
        return {worker for worker in self._fleet.workers if obstacle_of(self._fleet, worker)}

    def _follow_layout(self) -> None:
        """There may be thousands of units, so they are worked out once for each layout."""
        layout, settings = self._fleet.layout, self._fleet.shared.settings
        if self._units_of[0] is not layout or self._units_of[1] is not settings:
            self._units_of = layout, settings
            self._units = layout.units(settings)
            self._by_db = {db: unit for unit in self._units for db in unit.dbs}


@contextlib.contextmanager
def _surviving() -> Iterator[None]:
    """Nobody has asked for this work, so a failure must not end the server."""
    try:
        yield
    except Exception:
        _log.exception("looking after the placement failed unexpectedly")

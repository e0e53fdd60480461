"""Moving dbs from one running worker to another.

The source streams a snapshot of the dbs and then their later effects, the *tail*, straight to the
target, which builds a copy and logs it. Once the copy is nearly current comes the *switch*. For
its few milliseconds the dbs are *frozen*: no worker owns them, and commands that need them wait.
The workers go on serving their other dbs, also while the logs and the manifest are synced.

    source                         supervisor                         target
                              lists the dbs as `moved`
          <-------- SendDbs --------           ------ ReceiveDbs ------>
          ================ the snapshot, then the tail ================>  copies, logs
          <-- Pause, frozen, Release --
          ================ the rest, and a milestone ==================>  syncs its log
                              syncs the source's log  <----- Answer ----
                              commits the placement to the manifest
          <------- placement -------           ------- placement ------>
    drops the dbs, and sends their clients back                        adopts the copy

Invariants:

- The manifest alone says whose a db is, so replacing it is the commit. Before that the source's
  files have the whole db, and after it the target's do. A load drops the other, *stray* copy.
- A db is frozen only under a hold on its source, so it is in the middle of no other work. A switch
  that takes too long thaws it, and is tried again with more patience.
- A move claims both workers' snapshots, so no job replaces a log that has half of the copy.
- No job has its instant, and no worker loads, while a db is frozen (`Fleet.switching`).

Without the log, the copy goes to the target's move log, which brings it back if that worker dies. A
start of the whole server goes back to the last snapshot, where the db is still in the source's
file. So the manifest records that shard in `saved_in`, until the next snapshot.
"""

import contextlib
import logging
import os
import socket
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

import trio

from shardkv.config.layout import UNUSED, Layout
from shardkv.config.text import listed
from shardkv.engine.procedures import DESCRIBE_DBS, DbFigures
from shardkv.ipc.messages import AwaitDbs, EndMove, Invoke, ReceiveDbs, SendDbs
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.persistence.files import describe
from shardkv.protocol.errors import DIED, LOADING, ReplyError
from shardkv.runtime.free_memory import free_memory
from shardkv_supervisor.children.child import Child, all_values
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.shard_rewrites import is_stuck, wait_for_stall
from shardkv_supervisor.replication.control import Replication
from shardkv_supervisor.tasks import background_tasks
from shardkv_supervisor.tenants import Tenants

_log = logging.getLogger("shardkv")

_PATIENCES = (0.1, 0.2, 0.4, 0.8, 1.6, 3.2, 6.4)  # Seconds for the target, in each switch.
_LOCK_PATIENCE = 2.0
_MOST_STARTS = 10
_WATCH_PERIOD = 0.1
_MEMORY_FACTOR = 1.75  # The copy, and what the snapshot and the tail keep at the source.
_MEMORY_RESERVE = 16 << 20

Change = Callable[[Layout], None]


@dataclass(eq=False)
class Move:
    dbs: list[int]
    source: int
    target: int
    phase: str = "waiting"  # Then "copying", "catching-up" and "switching".
    percent: int = 0  # Of the snapshot's keys.
    size: int = 0  # The dbs' plain size, which is about what is sent.
    memory: int = 0  # What they take in memory.
    began: float = field(default_factory=trio.current_time)
    is_done: bool = False
    is_in_doubt: bool = False  # A commit has failed, so a power cut may leave either placement.


class _StartAgainError(Exception):
    """Something that the move relies on has changed."""


class Moves:
    def __init__(
        self,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        saves: Saves,
        tenants: Tenants,
        replication: Replication,
    ) -> None:
        self.completed = 0
        self.failed = 0
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saves = saves
        self._tenants = tenants
        self._replication = replication
        self._moves: list[Move] = []
        self._one_switch = trio.StrictFIFOLock()

    async def move(self, dbs: Iterable[int], worker: int, change: Change | None = None) -> None:
        """Move these dbs, and all the other dbs of their tenants. Raises ReplyError.

        The dbs of one source move together or not at all. `change` edits the layout that is
        committed with the last of them. The caller must not be a worker that waits for this.
        """
        wanted, starts = list(dbs), 0
        while by_source := self._by_source(wanted, worker):
            (source, its_dbs), *later = by_source.items()
            move = Move(its_dbs, source, worker)
            self._moves.append(move)
            try:
                await self._carry_out(move, None if later else change)
            except _StartAgainError:
                starts += 1
                if starts == _MOST_STARTS:
                    raise self._failure(move, "the server keeps changing") from None
            except (ReplyError, OSError) as error:
                if not move.is_done:
                    raise self._failure(move, _cause_of(error)) from None
            finally:
                self._moves.remove(move)

    def progress(self) -> list[Move]:
        for move in self._moves:
            if move.phase == "copying":
                move.percent = self._fleet.scoreboard.stat(move.source, RESTORE_PROGRESS)
                move.phase = "copying" if move.percent < 100 else "catching-up"
        return self._moves.copy()

    # Copying

    def _by_source(self, dbs: list[int], target: int) -> dict[int, list[int]]:
        layout = self._fleet.layout
        if target not in self._fleet.workers:
            raise ReplyError(b"ERR There is no worker %d" % target)
        for db in dbs:
            if not 0 <= db < len(layout.placement) or layout.placement[db] == UNUSED:
                raise ReplyError(b"ERR There is no db %d" % db)
        wanted = set(dbs)
        wanted.update(*(t.dbs for t in layout.tenants.values() if not wanted.isdisjoint(t.dbs)))
        by_source: dict[int, list[int]] = {}
        for db in sorted(wanted):
            if layout.placement[db] != target:
                by_source.setdefault(layout.placement[db], []).append(db)
        return by_source

    def _premises(self, move: Move) -> list[object]:
        """What must stay the same from the start of a copy to its switch."""
        dbs = set(move.dbs)
        return [
            self._by_source(move.dbs, move.target).get(move.source),
            [
                each.id
                for each in self._fleet.layout.tenants.values()
                if not dbs.isdisjoint(each.dbs)
            ],
            self._fleet.shared.settings.unlogged_dbs() & dbs,
            self._holds.commits.log.is_authoritative,
        ]

    async def _carry_out(self, move: Move, change: Change | None) -> None:
        workers = [move.source, move.target]
        self._fleet.ready_workers(workers)
        if self._directory.is_read_only:
            raise ReplyError(b"the directory is read-only, so a new worker could not load it")

        async def work() -> None:
            move.phase = "waiting"
            await self._saves.wait_for_commit()
            premises = self._premises(move)
            if move.is_done or premises[0] != move.dbs:
                raise _StartAgainError
            try:
                async with self._watched(move):
                    await self._copy_and_switch(move, premises, change)
            except ReplyError:
                if premises != self._premises(move):
                    raise _StartAgainError from None
                raise

        await self._saves.on_workers(lambda: workers, work)

    @contextlib.asynccontextmanager
    async def _watched(self, move: Move) -> AsyncIterator[None]:
        """End a move that has a stuck worker, or that is about to exhaust the memory."""
        causes: list[bytes] = []

        async def watch_workers() -> None:
            workers = (move.source, move.target)
            await wait_for_stall(lambda: any([is_stuck(self._fleet, n) for n in workers]))  # noqa: C419 (both are pinged)
            causes.append(b"a worker is not answering")
            scope.cancel()

        async def watch_memory() -> None:
            await trio.sleep(_WATCH_PERIOD)
            while free_memory() > _MEMORY_RESERVE:
                await trio.sleep(_WATCH_PERIOD)
            causes.append(b"the memory has run out")
            scope.cancel()

        with trio.CancelScope() as scope:
            async with background_tasks(watch_workers, watch_memory):
                yield
        if causes:
            raise ReplyError(causes[0])

    async def _copy_and_switch(
        self, move: Move, premises: list[object], change: Change | None
    ) -> None:
        directory = self._directory
        source, target = self._fleet.ready_workers([move.source, move.target])
        rows = await source.request(Invoke, DESCRIBE_DBS.name, [move.dbs]).value()
        figures = {db: DbFigures(*row) for db, row in rows.items()}
        move.size = sum(each.plain_size for each in figures.values())
        move.memory = sum(each.memory for each in figures.values())
        self._require_memory(move)
        if not set(directory.manifest.moved).issuperset(move.dbs):
            await directory.commit(lambda old: replace(old, moved=sorted({*old.moved, *move.dbs})))
        unlogged = self._fleet.shared.settings.unlogged_dbs().intersection(move.dbs)
        order = ReceiveDbs(
            0,
            move.dbs,
            sorted(unlogged),
            sum(each.plain_size for db, each in figures.items() if db not in unlogged),
            [db for db, each in figures.items() if each.by_frequency],
            [db for db, each in figures.items() if each.compresses],
            directory.is_attached and directory.manifest.has_files(),
        )
        one_end, other_end = socket.socketpair()
        self._fleet.scoreboard.publish(move.source, RESTORE_PROGRESS, 0)
        move.phase = "copying"
        try:
            sending = source.request(SendDbs, move.dbs, descriptor=one_end.detach())
            receiving = target.request(ReceiveDbs, *order[1:], descriptor=other_end.detach())
            await _answers({source: [sending], target: [receiving, target.request(AwaitDbs, 0)]})
            move.phase, move.percent = "switching", 100
            for attempt, patience in enumerate(_PATIENCES, 1):
                await self._sync_source(move)  # The switch then has little left to sync.
                async with self._at_rest(move):
                    if premises != self._premises(move):
                        raise _StartAgainError
                    await self._switch(move, source, target, attempt, patience, change)
                if move.is_done:
                    return
                await _answers({target: [target.request(AwaitDbs, attempt)]})
            raise ReplyError(b"worker %d is too slow to take over" % move.target)
        finally:
            strays = [] if move.is_in_doubt else move.dbs
            source.send(EndMove(strays if move.is_done else []))
            target.send(EndMove([] if move.is_done else strays))

    def _require_memory(self, move: Move) -> None:
        others = [each for each in self.progress() if each is not move and each.phase == "copying"]
        promised = sum(each.memory * (100 - each.percent) // 100 for each in others)
        needed, free = int(move.memory * _MEMORY_FACTOR) + _MEMORY_RESERVE, free_memory() - promised
        if needed > free:
            figures = (needed >> 20, max(int(free), 0) >> 20)
            raise ReplyError(b"the copy needs %d MB of memory, and %d MB are free" % figures)

    # The switch

    @contextlib.asynccontextmanager
    async def _at_rest(self, move: Move) -> AsyncIterator[None]:
        """No master's writes are on their way to the dbs, and nothing else changes the layout."""
        fleet = self._fleet
        async with fleet.switching:  # A job may be waiting for a stuck worker. Hold nothing then.
            pass
        async with self._one_switch, self._replication.applying_paused(move.dbs):
            # A change of tenants may be waiting for a save, and that for this move's claims.
            with trio.move_on_after(_LOCK_PATIENCE) as waiting:
                await fleet.layout_lock.acquire()
            if waiting.cancelled_caught:
                raise _StartAgainError
            try:
                async with fleet.switching:
                    yield
            finally:
                fleet.layout_lock.release()

    async def _switch(
        self,
        move: Move,
        source: Child,
        target: Child,
        attempt: int,
        patience: float,
        change: Change | None,
    ) -> None:
        """If the target is too slow, this returns with the move not done."""
        fleet = self._fleet
        layout = _with_move(fleet.layout, move)
        if change is not None:
            change(layout)
        async with self._holds.stopped([move.source], urgent=True) as hold:
            if source not in hold.stops:
                raise ReplyError(DIED)
            frozen_at = trio.current_time()
            fleet.share_placement(move.dbs, attempt)
        try:
            with trio.CancelScope(shield=True):
                with trio.move_on_after(patience) as waiting:
                    arrival = target.request(AwaitDbs, attempt)
                    # A power cut must not undo, in a db that stays, half of a MOVE to these dbs.
                    await self._sync_source(move)
                    await _answers({target: [arrival]})
                if not waiting.cancelled_caught:
                    await self._commit(move, layout, target)
        finally:
            if move.is_done:
                before, fleet.layout = fleet.layout, layout
                for name, tenant in layout.tenants.items():
                    if tenant != before.tenants.get(name):
                        self._tenants.share(tenant)
            fleet.share_placement()
            if move.is_done:
                self._note_done(move, trio.current_time() - frozen_at)

    async def _sync_source(self, move: Move) -> None:
        if self._holds.commits.log.is_authoritative:
            await self._directory.sync_logs(move.source)

    async def _commit(self, move: Move, layout: Layout, target: Child) -> None:
        directory, before = self._directory, self._fleet.layout
        saved_in = directory.manifest.saved_in
        is_logged = self._holds.commits.log.is_authoritative

        def with_move(old: Manifest) -> Manifest:
            if not target.ready:
                raise ReplyError(DIED)
            shards = dict.fromkeys(move.dbs, move.source)
            return old.with_homes(shards, is_logged).with_layout(layout)

        try:
            await directory.commit(with_move)
        except OSError:
            move.is_in_doubt = True
            if directory.manifest.placement == layout.placement:  # Only the last sync failed.
                with contextlib.suppress(OSError):
                    await directory.commit(
                        lambda old: replace(old.with_layout(before), saved_in=saved_in)
                    )
            raise
        finally:
            move.is_done = directory.manifest.placement == layout.placement

    def _note_done(self, move: Move, frozen_for: float) -> None:
        self.completed += 1
        self._saves.note_departure(move.source, move.size)
        _log.info(
            "moved %s from worker %d to worker %d: %.1f MB in %.2f s, frozen for %.0f ms",
            *(self._name_of(move), move.source, move.target, move.size / (1 << 20)),
            *(trio.current_time() - move.began, frozen_for * 1000),
        )

    def _failure(self, move: Move, cause: str) -> ReplyError:
        self.failed += 1
        text = f"Cannot move {self._name_of(move)} to worker {move.target}: {cause}"
        _log.warning("c%s", text[1:])
        return ReplyError(b"ERR " + os.fsencode(text))

    def _name_of(self, move: Move) -> str:
        dbs = set(move.dbs)
        tenants = [
            each for each in self._fleet.layout.tenants.values() if dbs.intersection(each.dbs)
        ]
        others = dbs.difference(*(each.dbs for each in tenants))
        names = [*(f"tenant {each.name}" for each in tenants), *(f"db {n}" for n in sorted(others))]
        return listed(names)


def _with_move(layout: Layout, move: Move) -> Layout:
    layout = layout.copy()
    for db in move.dbs:
        layout.placement[db] = move.target
    dbs = set(move.dbs)
    for name, tenant in layout.tenants.items():
        if not dbs.isdisjoint(tenant.dbs):
            workers = [layout.placement[db] for db in tenant.dbs]
            layout.tenants[name] = replace(tenant, workers=workers)
    return layout


async def _answers(requests: dict[Child, list[Pending]]) -> None:
    """Raises as soon as one fails, and names its worker."""
    try:
        await all_values([each for its in requests.values() for each in its])
    except ReplyError as error:
        failed = partial(_has_failed, error.text)
        child = next(child for child, its in requests.items() if any(map(failed, its)))
        cause = b"it died" if error.text == DIED else error.text
        raise ReplyError(b"on worker %d, %b" % (child.number, cause)) from None


def _has_failed(error: bytes, request: Pending) -> bool:
    return request.answered.is_set() and request.answer.error == error


def _cause_of(error: ReplyError | OSError) -> str:
    if isinstance(error, ReplyError) and error.text in (DIED, LOADING):
        return "a worker is down or loading"
    return describe(error).removeprefix("ERR ")

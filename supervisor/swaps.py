"""SWAPDB across workers as a change of placement, in a time that does not grow with the data.

Each worker keeps its table, and the two dbs exchange workers. It all happens within the command's
hold, while the driver waits for the answer to its WantSwap. For db 0 on worker A and db 1 on B:

    A and B      log `SWAPDB 0 1` and sync; hand in their db's watches and counters
    supervisor   commits to the manifest: the placement, and one more swap for each shard
    A and B      send the replicas one SWAPDB; take the other db's watches and counters
    supervisor   shares the placement: A's table is now db 1, and B's is db 0

In a shard's files the other db is a stray (moves.py), so a load repeats the logged SWAPDB like
any other, and then drops the db that has left.

Invariants:

- Replacing the manifest is the commit. Each logged SWAPDB has its number among the shard's swaps,
  and one whose number the manifest has not reached ends the log. Nothing is acknowledged after it.
- Nothing here waits for a job or a move, since workers stand still. Where something is in the way,
  the answer is no, and the command copies the keys instead (commands/keys/databases.py).

Without the log, the SWAPDB goes to the move logs, and `saved_in` is kept as for a move.
"""

import contextlib
import logging
import secrets
import time
from collections.abc import Iterator
from typing import Any

from shardkv.engine.procedures import (
    BEGIN_SWAP,
    FINISH_SWAP,
    HAS_ANY,
    SURVEY_DB,
    UNDO_SWAP,
    Args,
    Procedure,
)
from shardkv.engine.roles import WHOLE_SERVER, followed_scope
from shardkv.formats.aof.annotations import hold_annotation
from shardkv.ipc.messages import Answer, Step, WantSwap
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError, log_refusal
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.log_state import LogMode
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.succession import in_order, with_departures
from shardkv_supervisor.placing.placer import Placer

_log = logging.getLogger("shardkv")

# The bytes of both dbs. Fewer are copied sooner than the manifest is replaced and clients move.
LEAST_SIZE = 256 << 10


class _Side:
    """One of the two dbs, and the worker that has it before the swap."""

    def __init__(self, db: int, other: int, child: Child, now: int) -> None:
        self.db = db
        self.other = other
        self.child = child
        self._now = now

    def step(self, procedure: Procedure[Any, *Args], *args: *Args) -> Pending:
        return self.child.request(Step, procedure.name, args, self._now)


class Swaps:
    def __init__(
        self, fleet: Fleet, holds: Holds, directory: DataDirectory, saves: Saves, placer: Placer
    ) -> None:
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saves = saves
        self._placer = placer

    async def run_for(self, driver: Child, wanted: WantSwap) -> None:
        """Answers whether the dbs have been swapped. If not, no key has changed."""
        dbs = [wanted.first, wanted.second]
        workers = [self._fleet.placement[db] for db in dbs]
        events: list[Any] = []
        is_done = False
        with self._holds.acting_for(driver, workers) as children:
            if self._is_allowed(dbs, workers):
                with self._undisturbed(workers):
                    is_done = await self._swap(dbs, children, events)
        driver.send(Answer(wanted.ticket, is_done, events=events))

    def _is_allowed(self, dbs: list[int], workers: list[int]) -> bool:
        fleet = self._fleet
        layout, settings = fleet.layout, fleet.shared.settings
        return (
            max(workers) < layout.shared_workers  # An extra worker is there for that very db.
            and settings.db_shard.keys().isdisjoint(dbs)
            and settings.unlogged_dbs().isdisjoint(dbs)
            and all(set(each.dbs).isdisjoint(dbs) for each in layout.tenants.values())
            and followed_scope(fleet.shared, WHOLE_SERVER) is None
            and self._holds.commits.log.mode in (LogMode.ON, LogMode.OFF)
            and not self._directory.is_read_only
            and not self._placer.lock.locked()
            and not fleet.layout_lock.locked()
            and self._saves.allows_swap(workers)
        )

    @contextlib.contextmanager
    def _undisturbed(self, workers: list[int]) -> Iterator[None]:
        with contextlib.ExitStack() as locks, self._saves.swapping(workers):
            for lock in (self._placer.lock, self._fleet.layout_lock):
                lock.acquire_nowait()
                locks.callback(lock.release)
            yield

    async def _swap(self, dbs: list[int], children: list[Child], events: list[Any]) -> bool:
        fleet, manifest = self._fleet, self._directory.manifest
        # The history gives the dbs to their new shards from the millisecond after the batches'.
        now = in_order(manifest, int(time.time() * 1000) + 1) - 1
        sides = [_Side(dbs[n], dbs[1 - n], children[n], now) for n in (0, 1)]
        if not await _is_worth_it(sides, events):
            return False
        is_recorded = self._directory.is_attached and manifest.has_files()
        numbers = [manifest.swaps_of(child.number) + 1 for child in children]
        begun = await _answers(
            [
                side.step(BEGIN_SWAP, side.db, side.other, number, is_recorded)
                for side, number in zip(sides, numbers, strict=True)
            ],
            events,
        )
        states = [answer.value for answer in begun]
        if None in states or not await self._commit(sides, now + 1):
            await _undo(sides)
            _values_of(begun)
            return False
        hold = hold_annotation(secrets.token_hex(8), [child.number for child in children])
        finishes = [s.step(FINISH_SWAP, states[1 - n], hold) for n, s in enumerate(sides)]
        fleet.layout = fleet.layout.copy()
        for side in sides:
            fleet.placement[side.other] = side.child.number
        fleet.share_placement()
        self._saves.note_swap()
        await _answers(finishes, events)  # A worker that has died loads its new db.
        _log.info("swapped db %d and db %d, which have exchanged workers", *dbs)
        return True

    async def _commit(self, sides: list[_Side], since: int) -> bool:
        directory = self._directory
        is_logged = self._holds.commits.log.is_authoritative
        before = directory.manifest.swaps

        def with_swap(old: Manifest) -> Manifest:
            shards = {side.db: side.child.number for side in sides}
            return with_departures(old, old.with_swap(shards, is_logged), since)

        try:
            await directory.commit(with_swap)
        except OSError as error:
            if directory.manifest.swaps == before:
                _log.warning("cannot swap dbs by their placement: %s", describe(error))
                return False
            # Only the last sync failed. A power cut may yet end both logs at the swap.
            for side in sides:
                self._saves.distrust_log(side.child.number, log_refusal(describe(error)))
        return True


async def _is_worth_it(sides: list[_Side], events: list[Any]) -> bool:
    """Not if a blocked client could be woken: others might get in first, while it moves."""
    surveys = _values_of(await _answers([s.step(SURVEY_DB, s.db) for s in sides], events))
    if sum(size for size, _ in surveys) < LEAST_SIZE:
        return False
    awaited = [key for _, keys in surveys for key in keys]
    searches = [side.step(HAS_ANY, side.db, awaited) for side in sides if awaited]
    return not any(_values_of(await _answers(searches, events)))


async def _undo(sides: list[_Side]) -> None:
    answers = await _answers([side.step(UNDO_SWAP) for side in sides], [])
    for side, answer in zip(sides, answers, strict=True):
        if answer.error and not side.child.dead.is_set():
            side.child.process.kill()  # Its next load ends the log at the swap.
            await side.child.dead.wait()


async def _answers(requests: list[Pending], events: list[Any]) -> list[Answer]:
    for request in requests:
        await request.answered.wait()
        events += request.answer.events
    return [request.answer for request in requests]


def _values_of(answers: list[Answer]) -> list[Any]:
    for answer in answers:
        if answer.error:
            raise ReplyError(answer.error)
    return [answer.value for answer in answers]

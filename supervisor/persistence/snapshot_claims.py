"""Who is using each worker's snapshot, of which it can have only one open.

A backup or a restore of one db claims that db's worker, and so does the rewrite of one shard's log.
A move claims both its workers.
A snapshot of the whole server needs every worker at one instant, and must not keep some of them
idle while it waits for the others. So it claims nothing until that instant:

1. It waits for the backups and restores that were under way when it asked.
2. At its instant it takes every worker, and interrupts those that have begun since.
3. It gives each worker back as soon as that worker's file is written. What was interrupted starts
   again at once, and so is under way before the next job asks.

Neither kind of work can starve the other, and one db's work never waits for another worker.
"""

from collections import defaultdict
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from shardkv.ipc.messages import AbortSnapshot, DropStage, EndMove
from shardkv_supervisor.children.fleet import Fleet

Result = TypeVar("Result")


@dataclass(eq=False)
class Claim:
    worker: int
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    released: trio.Event = field(default_factory=trio.Event)


class SnapshotClaims:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._claims: dict[int, Claim] = {}  # By worker.
        self._queues: dict[int, trio.StrictFIFOLock] = defaultdict(trio.StrictFIFOLock)

    def any(self) -> bool:
        return bool(self._claims)

    def has(self, worker: int) -> bool:
        return worker in self._claims

    async def run(self, worker: int, work: Callable[[], Awaitable[Result]]) -> Result:
        """Do `work` with the worker claimed, and start it again whenever it is interrupted."""
        async with self._queues[worker]:
            while True:
                while worker in self._claims:
                    await self._claims[worker].released.wait()
                claim = self.take(worker)
                try:
                    with claim.scope:
                        return await work()
                finally:
                    self.release(claim)

    async def wait_for_present(self) -> None:
        for claim in list(self._claims.values()):
            await claim.released.wait()

    def take(self, worker: int) -> Claim:
        """Claim the worker now, interrupting whatever is using it."""
        if worker in self._claims:
            self._interrupt(self._claims[worker])
        claim = self._claims[worker] = Claim(worker)
        return claim

    def interrupt_all(self) -> None:
        for claim in list(self._claims.values()):
            self._interrupt(claim)

    def release(self, claim: Claim) -> None:
        """Release the claim, and have the worker drop unfinished work. It may be called twice."""
        if claim.released.is_set():
            return
        claim.released.set()
        del self._claims[claim.worker]
        if (child := self._fleet.children.get(claim.worker)) is not None:
            child.send(AbortSnapshot())
            child.send(DropStage())
            child.send(EndMove([]))

    def _interrupt(self, claim: Claim) -> None:
        claim.scope.cancel()
        self.release(claim)

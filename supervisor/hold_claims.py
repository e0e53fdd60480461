"""Which workers are taken by holds. Holds on different workers go ahead side by side."""

from collections import Counter
from dataclasses import dataclass, field

import trio

# A claim that is older than this many seconds may last any time, so nobody is kept waiting
# for the sake of those who wait for it.
_BRIEF = 0.01


@dataclass(eq=False)
class _Request:
    workers: frozenset[int]
    granted: trio.Event = field(default_factory=trio.Event)


class HoldClaims:
    """First come, first served, among the requests that have a worker in common."""

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._taken_at: dict[int, float] = {}
        self._requests: list[_Request] = []
        # Of the requests for the same workers, only the first is in `_requests`.
        self._queues: dict[frozenset[int], trio.StrictFIFOLock] = {}

    async def take(self, workers: frozenset[int]) -> None:
        if not self._requests and not self._queues and self._are_free(workers):
            self.share(workers)
            return
        queue = self._queues.setdefault(workers, trio.StrictFIFOLock())
        try:
            async with queue:
                await self._wait(_Request(workers), len(self._requests))
        finally:
            if not queue.locked() and self._queues.get(workers) is queue:
                del self._queues[workers]

    async def take_first(self, workers: frozenset[int]) -> None:
        """Ahead of the queue, for a hold that is urgent or has other workers paused already."""
        await self._wait(_Request(workers), 0)

    def share(self, workers: frozenset[int]) -> None:
        """Claim them at once, beside whoever has them."""
        for worker in workers:
            self._counts[worker] += 1
            self._taken_at.setdefault(worker, trio.current_time())

    def release(self, workers: frozenset[int]) -> None:
        for worker in workers:
            self._counts[worker] -= 1
            if not self._counts[worker]:
                del self._taken_at[worker]
        self._grant()

    async def _wait(self, request: _Request, place: int) -> None:
        self._requests.insert(place, request)
        try:
            self._grant()
            while not request.granted.is_set():
                with trio.move_on_after(_BRIEF):
                    await request.granted.wait()
                self._grant()  # a claim that was brief may no longer be
        except BaseException:
            if request.granted.is_set():
                self.release(request.workers)
            else:
                self._requests.remove(request)
                self._grant()
            raise

    def _are_free(self, workers: frozenset[int]) -> bool:
        return workers.isdisjoint(self._taken_at)

    def _grant(self) -> None:
        now = trio.current_time()
        reserved: set[int] = set()
        for request in self._requests.copy():
            if self._are_free(request.workers) and request.workers.isdisjoint(reserved):
                self._requests.remove(request)
                self.share(request.workers)
                request.granted.set()
            elif all(now - self._taken_at.get(each, now) < _BRIEF for each in request.workers):
                reserved |= request.workers

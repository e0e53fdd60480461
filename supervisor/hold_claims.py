"""Which workers are taken by holds. Holds on different workers go ahead side by side."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

import trio

# A claim that is older than this many seconds may last any time, so nobody is kept waiting
# for the sake of those who wait for it.
_BRIEF = 0.01
# Where all claims last longer than that, a request for many workers would never find them all free.
# So a claim also counts as brief while it is younger than this part of the request's wait.
_PART_OF_WAIT = 0.25


@dataclass(eq=False)
class _Request:
    workers: frozenset[int]
    on_grant: Callable[[], None]
    rank: int  # The lowest goes first.
    made_at: float = field(default_factory=trio.current_time)
    granted: trio.Event = field(default_factory=trio.Event)

    def brief(self, now: float) -> float:
        return max(_BRIEF, (now - self.made_at) * _PART_OF_WAIT)


@dataclass
class _Queue:
    """The requests for the same workers. Only the first of them competes with other requests."""

    lock: trio.StrictFIFOLock = field(default_factory=trio.StrictFIFOLock)
    rank: int = 0  # That of the present batch.


class HoldClaims:
    """First come, first served, among the requests that have a worker in common.

    Requests for the very same workers go in batches, since those workers can then stay paused from
    one to the next. A batch takes in all that wait when it forms, and goes behind the others.

    `on_grant` is called at the very moment of the grant, within the `release` that allows it. From
    then on the workers are the caller's to release, even if its wait is cancelled.
    """

    def __init__(self) -> None:
        self._counts: Counter[int] = Counter()
        self._taken_at: dict[int, float] = {}
        self._requests: list[_Request] = []  # By rank.
        self._queues: dict[frozenset[int], _Queue] = {}
        self._sequence = itertools.count(1)

    async def take(self, workers: frozenset[int], on_grant: Callable[[], None]) -> None:
        if not self._requests and not self._queues and self._are_free(workers):
            self.share(workers)
            on_grant()
            return
        queue = self._queues.setdefault(workers, _Queue())
        arrival = next(self._sequence)
        try:
            async with queue.lock:
                if arrival > queue.rank:
                    queue.rank = next(self._sequence)
                await self._wait(_Request(workers, on_grant, queue.rank))
        finally:
            if not queue.lock.locked() and self._queues.get(workers) is queue:
                del self._queues[workers]

    async def take_first(self, workers: frozenset[int], on_grant: Callable[[], None]) -> None:
        """Ahead of the queue, for a hold that is urgent or has been through the queue already."""
        await self._wait(_Request(workers, on_grant, -next(self._sequence)))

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

    async def _wait(self, request: _Request) -> None:
        bisect.insort(self._requests, request, key=lambda each: each.rank)
        try:
            self._grant()
            while not request.granted.is_set():
                with trio.move_on_after(request.brief(trio.current_time())):
                    await request.granted.wait()
                self._grant()  # a claim that was brief may no longer be
        finally:
            if not request.granted.is_set():
                self._requests.remove(request)
                self._grant()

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
                request.on_grant()
                continue
            brief = request.brief(now)
            if all(now - self._taken_at.get(each, now) < brief for each in request.workers):
                reserved |= request.workers

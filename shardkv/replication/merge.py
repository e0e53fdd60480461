"""Putting the writes of all processes into one order.

Each process is a *source*, which sends its writes in order and stamps them with the monotonic
clock before it acknowledges them. The replicator notes the time, reads every link, and takes what
is stamped earlier, by stamp. So a write that was acknowledged comes before any that was sent later.
The proxy orders pushes by the same rule (proxy/event_order.py).

Writes with a *barrier* are parts of one piece of work: a hold, or the instant of a snapshot. They
are taken together, once each is first in its source's queue. Until then those sources wait, and
the others go on.
"""

from collections import deque
from typing import final

from shardkv.ipc.messages import Writes


@final
class Merge:
    def __init__(self) -> None:
        self.size = 0  # The bytes that wait.
        self._queues: dict[int, deque[Writes]] = {}  # Only those that are not empty.

    def add(self, source: int, writes: Writes) -> None:
        if source not in self._queues:
            self._queues[source] = deque()
        self._queues[source].append(writes)
        self.size += len(writes.data)

    def is_empty(self) -> bool:
        return not self._queues

    def oldest_stamp(self) -> int | None:
        if not self._queues:
            return None
        return min([queue[0].stamp for queue in self._queues.values()])

    def take(self, horizon: int) -> list[list[Writes]]:
        """Remove each piece of work that is whole and is stamped no later than `horizon`."""
        queues = self._queues
        taken = []
        while queues:
            first: list[int] = []
            earliest = horizon + 1
            for source, queue in queues.items():
                head = queue[0]
                stamp = self._last_stamp_of(head) if head.barrier else head.stamp
                if stamp is not None and stamp < earliest:
                    first, earliest = list(head.parties) if head.barrier else [source], stamp
            if not first:
                break
            taken.append([self._pop(source) for source in first])
        return taken

    def _last_stamp_of(self, part: Writes) -> int | None:
        """None unless every part of the work is first in its queue."""
        heads = [self._queues[source][0] for source in part.parties if source in self._queues]
        stamps = [head.stamp for head in heads if head.barrier == part.barrier]
        return max(stamps) if len(stamps) == len(part.parties) else None

    def _pop(self, source: int) -> Writes:
        writes = self._queues[source].popleft()
        if not self._queues[source]:
            del self._queues[source]
        self.size -= len(writes.data)
        return writes

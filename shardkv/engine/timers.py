"""Things to do after a delay, run between commands.

They follow the monotonic clock, so setting the wall clock neither stops nor hurries them.
"""

import heapq
from collections.abc import Callable
from time import monotonic_ns
from typing import final

from mypy_extensions import i64

from shardkv.store.value import NEVER


def monotonic_milliseconds() -> int:
    """The same in every process."""
    return monotonic_ns() // 1_000_000


@final
class Timers:
    def __init__(self) -> None:
        self.clock: Callable[[], int] = monotonic_milliseconds
        self.next_due: i64 = NEVER  # by `clock`; may be too early
        self._heap: list[tuple[int, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._last_ticket = 0

    def after(self, milliseconds: int, action: Callable[[], None]) -> int:
        """Gives a ticket for `cancel`."""
        self._last_ticket += 1
        self._actions[self._last_ticket] = action
        due = min(self.clock() + milliseconds, int(NEVER))
        heapq.heappush(self._heap, (due, self._last_ticket))
        self.next_due = self._heap[0][0]
        return self._last_ticket

    def cancel(self, ticket: int) -> None:
        self._actions.pop(ticket, None)
        if len(self._heap) > 64 + 2 * len(self._actions):
            self._heap = [item for item in self._heap if item[1] in self._actions]
            heapq.heapify(self._heap)

    def run_due(self) -> None:
        """What the actions schedule waits for the next run, even if it is due already."""
        now = self.clock()
        newest = self._last_ticket
        while self._heap and self._heap[0][0] <= now and self._heap[0][1] <= newest:
            action = self._actions.pop(heapq.heappop(self._heap)[1], None)
            if action is not None:
                action()
        self.next_due = self._heap[0][0] if self._heap else NEVER

"""Things to do at a time, run between commands by whoever holds the clock."""

import heapq
from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from shardkv.store.value import NEVER


@final
class Timers:
    def __init__(self) -> None:
        self.next_due: i64 = NEVER  # milliseconds since the epoch; may be too early
        self._heap: list[tuple[int, int]] = []
        self._actions: dict[int, Callable[[], None]] = {}
        self._last_ticket = 0

    def schedule(self, due: int, action: Callable[[], None]) -> int:
        self._last_ticket += 1
        self._actions[self._last_ticket] = action
        heapq.heappush(self._heap, (due, self._last_ticket))
        self.next_due = self._heap[0][0]
        return self._last_ticket

    def cancel(self, ticket: int) -> None:
        self._actions.pop(ticket, None)
        if len(self._heap) > 64 + 2 * len(self._actions):
            self._heap = [item for item in self._heap if item[1] in self._actions]
            heapq.heapify(self._heap)

    def run_due(self, now: int) -> None:
        """What the actions schedule waits for the next run, even if it is due already."""
        due: list[int] = []
        while self._heap and self._heap[0][0] <= now:
            due.append(heapq.heappop(self._heap)[1])
        for ticket in due:
            action = self._actions.pop(ticket, None)
            if action is not None:
                action()
        self.next_due = self._heap[0][0] if self._heap else NEVER

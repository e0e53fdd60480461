"""Delivering events (messages, invalidations, MONITOR lines) in one server-wide order.

Every event is stamped with the monotonic clock where it happens, and a worker sends it to the
proxy before it replies. Delivery goes in rounds. A round notes the time, collects what the
workers have sent, and delivers whatever is stamped earlier, in order. So a message published
after another was acknowledged arrives after it.

A round may take many turns, since one event can have thousands of receivers. Meanwhile the
clients that cause many events are held back (see `Connection.advance`).
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.surroundings import Events

Event = tuple[int, str, Any]  # a stamp, what to run, and its arguments

# These are no procedures, but must take their place in the order of delivery.
BATCH_ENDED: Final = "batch ended"
CAUGHT_UP: Final = "caught up"

_SHORTEST_SLICE: Final = 3_000_000  # nanoseconds
_LONGEST_SLICE: Final = 100_000_000
_MOST_WAITING: Final = 100_000  # events; beyond this, delivery comes before all other work
_NO_LIMIT: Final = 1 << 62


@final
class EventOrder(Events):
    def __init__(
        self,
        collect: Callable[[], None],
        run: Callable[[str, Any], None],
        clock: Callable[[], int],
    ) -> None:
        """`collect` adds every event that the workers have sent so far."""
        super().__init__()
        self.waiting: i64 = 0
        self.is_behind = False  # the last slice ended in the middle of a round
        self._collect = collect
        self._run = run
        self._clock = clock
        self._round: deque[Event] = deque()
        self._later: list[Event] = []
        self._is_running = False
        self._has_collected = False  # in this turn, since the clients were read
        self._time_left: i64 = _SHORTEST_SLICE  # in this turn
        self._paused_at: i64 = 0

    def add(self, name: str, args: Any) -> None:
        self.add_stamped(self._clock(), name, args)

    def add_stamped(self, stamp: int, procedure: str, args: Any) -> None:
        self._later.append((stamp, procedure, args))
        self.waiting += 1

    def queued(self) -> list[Event]:
        return [*self._round, *self._later]

    def begin_turn(self) -> None:
        """A round that is under way gets as much time as the rest of the last turn took."""
        self._has_collected = False
        self._time_left = _SHORTEST_SLICE
        if self.is_behind:
            others: i64 = self._clock() - self._paused_at
            self._time_left = min(max(others, self._time_left), i64(_LONGEST_SLICE))

    def advance(self) -> bool:
        """Deliver for what is left of this turn's slice. True if all so far has been delivered."""
        if self._is_running or (self._has_collected and not self.waiting):
            return True
        self._is_running = True
        try:
            if not self._deliver_round():
                return False
            self._begin_round()
            return self._deliver_round()
        finally:
            self._is_running = False

    def deliver(self) -> None:
        """Deliver all so far, however long it takes."""
        time_left = self._time_left
        self._time_left = _NO_LIMIT
        self._has_collected = False
        self.advance()
        self._time_left = time_left

    def _begin_round(self) -> None:
        self._has_collected = True
        horizon = self._clock()
        self._collect()
        later = self._later
        later.sort(key=_stamp_of)
        due = len(later)
        while due and later[due - 1][0] > horizon:
            due -= 1
        self._round.extend(later[:due])
        self._later = later[due:]

    def _deliver_round(self) -> bool:
        events = self._round
        if not events:
            return True
        now: i64 = self._clock()
        until = now + self._time_left
        while events and (now < until or self.waiting > _MOST_WAITING):
            _, procedure, args = events.popleft()
            self.waiting -= 1
            self._run(procedure, args)
            now = self._clock()
        if self._time_left > 0:
            self._paused_at = now
        self._time_left = until - now
        self.is_behind = len(events) > 0
        return not self.is_behind


def _stamp_of(event: Event) -> int:
    return event[0]

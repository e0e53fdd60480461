"""Delivering events (messages, invalidations, MONITOR lines) in the order of their causes.

Every event is stamped with the monotonic clock where it happens, and a worker sends it to the
proxy before it replies. Delivery goes in rounds. A round notes the time, collects what the
workers have sent, and delivers whatever is stamped earlier, in order. So a message published
after another was acknowledged arrives after it.

No event leaves its namespace, so each namespace has a *lane*, and only a lane has to keep that
order. A lane may take many turns to empty, since one event can have thousands of receivers.
Meanwhile its clients that cause many events are held back (see `Connection.advance`), and the other
lanes get their share of each turn.
"""

from collections.abc import Callable
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.fifo import Fifo
from shardkv.engine.scheduler import Usage
from shardkv.engine.surroundings import Events
from shardkv.ipc.scoreboard import tenant_bit

# These are no procedures, but must take their place in the order of delivery. Like the procedures,
# they have the tenant as their first argument.
BATCH_ENDED: Final = "batch ended"
CAUGHT_UP: Final = "caught up"

_SLICE: Final = 500_000  # nanoseconds
_SLICE_WHEN_ALONE: Final = 3_000_000  # A longer slice saves writes to the receivers.
_LONGEST_SLICE: Final = 100_000_000
_MOST_WAITING: Final = 100_000  # events in a lane; beyond this, delivery comes before other work
_NO_LIMIT: Final = 1 << 62


@final
class QueuedEvent:
    def __init__(self, stamp: i64, procedure: str, args: Any, payer: i64) -> None:
        self.stamp = stamp
        self.procedure = procedure
        self.args = args
        self.payer = payer


@final
class _Lane:
    def __init__(self, tenant: i64, usage: Usage, time_left: i64) -> None:
        self.tenant = tenant
        self.usage = usage
        self.due = Fifo()
        self.time_left = time_left  # in this turn


@final
class EventOrder(Events):
    def __init__(
        self,
        collect: Callable[[], None],
        run: Callable[[str, Any], None],
        usage_of: Callable[[int], Usage],
        clock: Callable[[], int],
    ) -> None:
        """`collect` adds every event that the workers have sent so far."""
        super().__init__()
        self.waiting: i64 = 0
        self.behind: i64 = 0  # The `tenant_bit` of each lane that `advance_all` could not empty.
        self._collect = collect
        self._run = run
        self._usage_of = usage_of
        self._clock = clock
        self._lanes: dict[int, _Lane] = {}  # By tenant. Empty ones go when the next turn begins.
        self._later: list[QueuedEvent] = []
        self._is_sorted = True
        self._is_running = False
        self._has_collected = False  # in this turn, since the clients were read
        self._slice: i64 = _SLICE
        self._turn_began: i64 = 0  # Only kept while there are lanes.
        self._delivering: i64 = 0  # How much of this turn that has taken.

    def add(self, name: str, args: Any) -> None:
        self.add_stamped(self._clock(), name, args, self.payer)

    def add_stamped(self, stamp: i64, procedure: str, args: Any, payer: i64) -> None:
        later = self._later
        if later and stamp < later[-1].stamp:
            self._is_sorted = False
        later.append(QueuedEvent(stamp, procedure, args, payer))
        self.waiting += 1

    def queued(self) -> list[QueuedEvent]:
        return [event for lane in self._lanes.values() for event in lane.due.items()] + self._later

    def begin_turn(self, is_alone: bool) -> None:
        """Lanes that are behind get as much time as the rest of the last turn took, by weight."""
        self._has_collected = False
        self._slice = i64(_SLICE_WHEN_ALONE) if is_alone else i64(_SLICE)
        if not self._lanes:
            return
        self._lanes = {tenant: lane for tenant, lane in self._lanes.items() if lane.due.size()}
        now: i64 = self._clock()
        others = now - self._turn_began - self._delivering
        self._turn_began, self._delivering = now, 0
        shared = float(min(max(others, self._slice), i64(_LONGEST_SLICE)))
        weights = sum([lane.usage.queue.weight for lane in self._lanes.values()], 0.0)
        for lane in self._lanes.values():
            lane.time_left = i64(shared * lane.usage.queue.weight / weights) + 1

    def advance(self, tenant: int) -> bool:
        """Deliver for what is left of a lane's slice. True if all so far has been delivered."""
        if self._is_running or (self._has_collected and not self.waiting):
            return True
        self._begin_round()
        lane = self._lanes.get(tenant)
        return lane is None or self._deliver_lane(lane)

    def advance_all(self) -> None:
        """Deliver for what is left of each lane's slice."""
        if self._is_running:
            return
        self.behind = 0
        if self.waiting:
            self._begin_round()
            for tenant, lane in self._lanes.items():
                if not self._deliver_lane(lane):
                    self.behind |= tenant_bit(tenant)

    def deliver(self, tenant: int) -> None:
        """Deliver all of a lane's events so far, however long it takes."""
        if self._is_running:
            return
        self._begin_round()
        lane = self._lanes.get(tenant)
        if lane is not None:
            time_left = lane.time_left
            lane.time_left = _NO_LIMIT
            self._deliver_lane(lane)
            lane.time_left = time_left

    def _begin_round(self) -> None:
        self._has_collected = True
        horizon: i64 = self._clock()
        self._is_running = True
        try:
            self._collect()
        finally:
            self._is_running = False
        later = self._later
        if not later:
            return
        if not self._lanes:
            self._turn_began, self._delivering = horizon, 0
        if not self._is_sorted:
            later.sort(key=_stamp_of)
            self._is_sorted = True
        self._later = []
        lane: _Lane | None = None
        for event in later:
            if event.stamp > horizon:
                self._later.append(event)
                continue
            tenant: i64 = event.args[0]
            if lane is None or lane.tenant != tenant:
                lane = self._lane_of(tenant)
            lane.due.push(event)

    def _lane_of(self, tenant: i64) -> _Lane:
        lane = self._lanes.get(tenant)
        if lane is None:
            lane = self._lanes[tenant] = _Lane(tenant, self._usage_of(tenant), self._slice)
        return lane

    def _deliver_lane(self, lane: _Lane) -> bool:
        """True if that has emptied it."""
        events = lane.due
        if not events.size():
            return True
        began: i64 = self._clock()
        now = began
        self._is_running = True
        try:
            while events.size() and (now - began < lane.time_left or events.size() > _MOST_WAITING):
                event: QueuedEvent = events.pop()
                self.waiting -= 1
                self._run(event.procedure, event.args)
                before = now
                now = self._clock()
                lane.usage.account(event.payer).charge(float(now - before) / 1e9)
        finally:
            self._is_running = False
        lane.time_left -= now - began
        self._delivering += now - began
        return events.size() == 0


def _stamp_of(event: QueuedEvent) -> int:
    return event.stamp

"""Shares a process's time between tenants, and between the host's dbs.

Each of those has a *run queue* of connections that have requests. The queues are served by deficit
round-robin on measured time: whatever the process spends on a connection, from reading its input to
writing its replies, is charged to its queue afterwards.

A queue's deficit is not stored. The queue has `used`, its time so far divided by its weight, and
may run while that is within the scheduler's `_allowance`. Raising the allowance gives every queue
its quantum at once, also the thousands that are idle.

A turn is usually one round. That raises the allowance just enough for the queue that has used
least, serves the queues in that order, and ends when they have used it up or at a deadline. So:

- A quiet queue has credit. It goes first, and waits only for the end of the turn under way.
- A queue that has overrun, with one long command, sits out rounds until the others have caught up.
- No time is left unused: a queue that is alone gets a round of its own, whatever its debt.

Nothing here reads a clock. All times are in seconds.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.fifo import Fifo
from shardkv.engine.surroundings import NO_DB

LONGEST_TURN: Final = 0.001
# After a queue has run dry, turns start this short and then double. Its clients may only be
# reading their replies, and an application with few connections must not lose its share for that.
SHORTEST_TURN: Final = 0.0002
MOST_CREDIT: Final = 0.005  # That an idle queue saves up, whatever its weight.
MOST_DEBT: Final = 1.0
# A turn that ends with a sync may last this many times as long as the last sync, up to a limit.
_WORK_PER_SYNC: Final = 3.0
_LONGEST_SYNCED_TURN: Final = 0.05
ALONE_AFTER: Final = 1.0  # A queue is alone once no other has run for this long.
TURN_AFTER_HOLD: Final = 0.004
_NO_LIMIT: Final = 1e9


@final
class RunQueue:
    def __init__(self) -> None:
        self.weight = 1.0
        self.used = 0.0
        self.busy_period: i64 = -1  # The one in which `used` was last brought up to date.
        self.is_listed = False
        self.items = Fifo()


@final
class Account:
    """The time that this process has spent on one db's clients."""

    def __init__(self, db: i64, queue: RunQueue) -> None:
        self.db = db
        self.queue = queue
        self.seconds = 0.0

    def charge(self, seconds: float) -> None:
        if seconds > 0.0:  # The clock may have been set back.
            self.seconds += seconds
            self.queue.used += seconds / self.queue.weight


@final
class Usage:
    """One namespace's accounts. A tenant's share a run queue, and the host's each have one."""

    def __init__(self, is_tenant: bool) -> None:
        self.queue = RunQueue()
        self.by_db: dict[int, Account] = {}
        self._is_tenant = is_tenant
        self._last = self.by_db[NO_DB] = Account(NO_DB, self.queue)

    def account(self, db: i64) -> Account:
        if db != self._last.db:
            account = self.by_db.get(db)
            if account is None:
                queue = self.queue if self._is_tenant else RunQueue()
                account = self.by_db[db] = Account(db, queue)
            self._last = account
        return self._last

    def seconds(self) -> float:
        return sum([account.seconds for account in self.by_db.values()], 0.0)

    def reset(self) -> None:
        for account in self.by_db.values():
            account.seconds = 0.0


@final
class Scheduler:
    def __init__(self) -> None:
        self.waiting: i64 = 0
        self.turn_length = LONGEST_TURN
        self.sync_seconds = 0.0  # What the log's last write took, if it was synced.
        self._queues: list[RunQueue] = []  # Those that are not empty, or were not last round.
        self._at: i64 = 0
        self._allowance = 0.0
        self._busy_period: i64 = 0
        self._began = 0.0
        self._deadline = 0.0  # Of the round.
        self._least_turn = 0.0  # For so long, one round follows another.
        self._next_least_turn = 0.0
        self._is_cut_short = False
        self._last_served = RunQueue()
        self._last_served_at = 0.0
        self._last_shared = 0.0  # When a queue other than that one last ran.

    def add(self, queue: RunQueue, item: Any) -> None:
        """Call it only before `begin_turn`."""
        queue.items.push(item)
        self.waiting += 1
        if not queue.is_listed:
            queue.is_listed = True
            self._queues.append(queue)

    def begin_turn(self, now: float) -> None:
        self._is_cut_short = False
        self._least_turn = self._next_least_turn
        self._next_least_turn = 0.0
        if not self.waiting:
            # There is time to spare, so nobody has been deprived. All debts are cancelled.
            self._busy_period += 1
            self._allowance = 0.0
            return
        if len(self._queues) > 1 and self._drop_empty_queues():
            self.turn_length = SHORTEST_TURN
        elif self.turn_length < LONGEST_TURN:
            self.turn_length = min(2.0 * self.turn_length, LONGEST_TURN)
        self._began = now
        self._begin_round(now)

    def next(self, now: float) -> Any:
        """What to run and then charge for, or None if the round is over."""
        queues = self._queues
        while self._at < len(queues) and now < self._deadline and not self._is_cut_short:
            queue = queues[self._at]
            if queue.used <= self._allowance and queue.items.size():
                if queue is not self._last_served:
                    self._last_served = queue
                    self._last_shared = self._last_served_at
                self._last_served_at = now
                self.waiting -= 1
                return queue.items.pop()
            self._at += 1
        return None

    def extend_turn(self, now: float, has_writes: bool) -> bool:
        """Begin another round, if the next turn would be costly or slow to come."""
        if not self.waiting or self._is_cut_short:
            return False
        longest = self._least_turn
        if has_writes and self.sync_seconds > 0.0:
            longest = max(longest, min(_WORK_PER_SYNC * self.sync_seconds, _LONGEST_SYNCED_TURN))
            if self.is_alone(now):
                longest = _NO_LIMIT
        if not 0.0 <= now - self._began < longest:
            return False
        self._drop_empty_queues()
        self._begin_round(now)
        return True

    def lengthen_next_turn(self) -> None:
        """After a hold. With one round between holds, a queue in debt would hardly ever run."""
        self._next_least_turn = TURN_AFTER_HOLD

    def end_turn(self) -> None:
        self._is_cut_short = True

    def is_alone(self, now: float) -> bool:
        """Whether there has been nobody to be fair to of late."""
        return abs(now - self._last_shared) > ALONE_AFTER

    def expect_company(self, now: float) -> None:
        """Something that is in no run queue waits for the ends of turns."""
        self._last_shared = now

    def _begin_round(self, now: float) -> None:
        queues = self._queues
        weights = 0.0
        for queue in queues:
            weights += queue.weight
            least = self._allowance - MOST_CREDIT / queue.weight
            if queue.busy_period != self._busy_period or queue.used < least:
                queue.busy_period = self._busy_period
                queue.used = least
            elif queue.used > self._allowance + MOST_DEBT:
                queue.used = self._allowance + MOST_DEBT
        if len(queues) > 1:
            queues.sort(key=_used_by)
        wanted = queues[0].used + self.turn_length / weights
        if wanted > self._allowance:
            self._allowance = wanted
        self._at = 0
        self._deadline = now + self.turn_length

    def _drop_empty_queues(self) -> bool:
        """True if there were any."""
        queues = self._queues
        for queue in queues:
            queue.is_listed = queue.items.size() > 0
        self._queues = [queue for queue in queues if queue.is_listed]
        return len(self._queues) < len(queues)


def _used_by(queue: RunQueue) -> float:
    return queue.used

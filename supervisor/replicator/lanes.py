"""The queues of tasks that the workers of a replica have yet to apply.

Each worker has a *lane*, which goes at that worker's pace. A task for several workers is in each
of their lanes, and is sent once it is first in all of them. A task stays until its worker has
logged it, so a worker that is replaced gets again what its log lacks (shardkv/worker/applier.py).

A task costs its worker a turn and a write to the log, however small it is, and one for several
workers costs a hold. So only a few are sent ahead, and those that wait are joined: a worker that
has fallen behind gets larger ones.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Final, Protocol, final

from shardkv.formats.aof.positions import Position
from shardkv.ipc.messages import Applied, Apply, LaneOpen, OpenLane
from shardkv.replication.splitter import Task
from shardkv.store.journal import EXEC, MULTI
from shardkv_supervisor.replicator.pace import Pace
from shardkv_supervisor.replicator.peers import new_number

_WINDOW: Final = 512 * 1024  # Bytes that a worker is sent ahead,
_TASKS_AHEAD: Final = 4  # and in how many tasks.
_LONGEST_JOINED: Final = 32 * 1024
_LONGEST_HELD: Final = 2 * 1024  # Under a hold, a command for another worker takes a round trip.


class Workers(Protocol):
    """What lanes need of `Peers`."""

    pace: Pace
    placement: list[int]

    def workers_of(self, scope: bytes) -> set[int]: ...

    def send(self, number: int, message: Any) -> None: ...


@final
class Lane:
    def __init__(self, worker: int) -> None:
        self.worker = worker
        self.session = 0
        self.is_open = False
        self.position: Position | None = None  # As of the opening.
        self.applied: int | None = None  # The offset that the worker must have. None if any does.
        self.tasks: deque[Task] = deque()
        self.sent = 0  # How many of the first tasks the worker has been sent, and their bytes.
        self.sent_size = 0
        # The last task, if this worker is to run it and it was never sent.
        self.growing: Task | None = None


@final
class Lanes:
    def __init__(self, scope: bytes, peers: Workers, on_progress: Callable[[], None]) -> None:
        self.by_worker: dict[int, Lane] = {}
        self.size = 0  # The bytes of all tasks.
        self.history = b""  # The id that positions get.
        self.loss = ""  # Why the data no longer follows from the stream, if so.
        self.has_failed = False  # The cause is a command, so a full sync may end the same way.
        self._spanning = 0  # The tasks that need several workers.
        self._scope = scope
        self._peers = peers
        self._on_progress = on_progress
        for worker in peers.workers_of(scope):
            self.lane(worker)

    def lane(self, worker: int) -> Lane:
        if worker not in self.by_worker:
            self.by_worker[worker] = Lane(worker)
            self.reopen(worker)
        return self.by_worker[worker]

    def reopen(self, worker: int) -> None:
        """Start a new session. If the worker is down, call this again when it is back."""
        if (lane := self.by_worker.get(worker)) is not None:
            lane.session, lane.is_open = new_number(), False
            lane.sent = lane.sent_size = 0
            self._peers.send(worker, OpenLane(self._scope, lane.session))

    def are_open(self) -> bool:
        return all(lane.is_open for lane in self.by_worker.values())

    def first_offset(self) -> int | None:
        """Where the first task that has not been applied starts."""
        first: int | None = None
        for lane in self.by_worker.values():
            if lane.tasks and (first is None or lane.tasks[0].start < first):
                first = lane.tasks[0].start
        return first

    def add(self, task: Task) -> None:
        self.size += len(task.data)
        first = self.lane(task.workers[0])
        last = first.growing
        if last is not None and self._may_join(last, task):
            last.data, last.end, last.db = last.data + task.data, task.end, task.db
            last.is_joined = True
        else:
            self._spanning += len(task.workers) > 1
            for worker in task.workers:
                lane = self.lane(worker)
                lane.tasks.append(task)
                lane.growing = task if lane is first else None
            self._send(first)
        if self._spanning:
            self._peers.pace.is_behind = True  # Such tasks go one at a time, so naps would add up.

    def catch_up_idle(self, offset: int, db: int) -> None:
        """Have the idle workers note the offset, or a restart would go back to their last task."""
        for lane in list(self.by_worker.values()):
            if not lane.tasks and (lane.position is None or (lane.applied or 0) < offset):
                lane.position = (self.history, offset, db)
                self.add(Task([lane.worker], offset, offset, db, b""))

    def handle(self, worker: int, message: Any) -> None:
        """Take a LaneOpen, an Applied or a LaneLost."""
        lane = self.by_worker.get(worker)
        if lane is None or lane.session != message.session:
            return
        if type(message) is Applied:
            for _ in range(message.tasks):
                lane.sent -= 1
                lane.sent_size -= len(lane.tasks[0].data)
                self._finish_first(lane)
        elif type(message) is LaneOpen:
            self._resume(lane, _position_in(message))
        elif message.failure:
            self.loss, self.has_failed = f"its stream has the command {message.failure}", True
        else:
            self.reopen(worker)
        for each in self.by_worker.values():
            if each.sent < len(each.tasks):
                self._peers.pace.is_behind = True
                self._send(each)
        self._on_progress()

    def _may_join(self, last: Task, task: Task) -> bool:
        """The task must need no other worker, and overtake nothing in any of its lanes."""
        longest = _LONGEST_JOINED if len(last.workers) == 1 else _LONGEST_HELD
        if len(last.data) + len(task.data) > longest:
            return False
        return all(w in last.workers and self.by_worker[w].tasks[-1] is last for w in task.workers)

    def _resume(self, lane: Lane, position: Position | None) -> None:
        lane.is_open, lane.position = True, position
        offset = -1 if position is None else position[1]
        if lane.applied is not None and offset < lane.applied:
            self.loss = self.loss or f"worker {lane.worker} has lost writes that it had applied"
            return
        tasks = lane.tasks
        while tasks and tasks[0].workers[0] == lane.worker and tasks[0].end <= offset:
            self._finish_first(lane)

    def _finish_first(self, lane: Lane) -> None:
        task = lane.tasks[0]
        lane.applied = task.end
        if task is lane.growing:
            lane.growing = None
        self.size -= len(task.data)
        self._spanning -= len(task.workers) > 1
        for worker in task.workers:
            each = self.by_worker[worker]
            each.tasks.popleft()
            each.applied = each.applied or 0  # It has data now, so it must not come back empty.

    def _send(self, lane: Lane) -> None:
        most = min(len(lane.tasks), _TASKS_AHEAD)
        while lane.is_open and lane.sent < most and lane.sent_size < _WINDOW:
            task = lane.tasks[lane.sent]
            if self.loss or (len(task.workers) > 1 and not self._may_drive(lane, task)):
                return
            if task is lane.growing:
                lane.growing = None
            lane.sent += 1
            lane.sent_size += len(task.data)
            placement = self._peers.placement
            reach = [placement.index(worker) for worker in task.workers[1:]]
            # A hold is taken back whole or not at all, so its units must be undone together.
            data = MULTI + task.data + EXEC if reach and task.is_joined else task.data
            order = Apply(self._scope, lane.session, self.history, task.end, task.db, data, reach)
            self._peers.send(lane.worker, order)

    def _may_drive(self, lane: Lane, task: Task) -> bool:
        lanes = [self.by_worker[worker] for worker in task.workers]
        return lanes[0] is lane and all(each.is_open and each.tasks[0] is task for each in lanes)


def _position_in(opened: Any) -> Position | None:
    """It arrives as a list, which compiled code would not take for a tuple."""
    fields = opened.position
    return None if fields is None else (fields[0], fields[1], fields[2])

"""The trio task that runs the event loop's turns, and shares the time with other tasks.

A pass of trio's scheduler costs as much as dozens of requests, so turns follow each other directly
for as long as no other task is due. Background work, such as a snapshot or the expiry cycle, runs
in slices of a millisecond and gets as much time as the clients have just used.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import trio

from shardkv.net.event_loop import EventLoop

_STAY = 0.005
_STAY_BESIDE_BACKGROUND = 0.001
_LINGER = 0.005  # Seconds to wait for more input. A shorter wait would need a hardware timer.
_LONGEST_SHARE = 0.1  # Seconds for which background work may keep clients waiting.
_THREAD_PATIENCE = 0.002  # Work that waits longer for a thread gives up the rest of its share.


class LoopDriver:
    def __init__(self, loop: EventLoop) -> None:
        self._loop = loop
        self._background_tasks = 0

    @contextmanager
    def background_work(self) -> Iterator[None]:
        """Wrap a task's work in this while it runs in slices, so that it gets its share."""
        self._background_tasks += 1
        try:
            yield
        finally:
            self._background_tasks -= 1

    async def run(self) -> None:
        loop = self._loop
        others = OtherTasks()
        await others.start_watching()
        served = loop.turns_served
        while True:
            began = trio.current_time()
            if self._background_tasks:
                # Without lingering, a client that waits for each reply would get one a slice.
                linger = _STAY_BESIDE_BACKGROUND if loop.turns_served != served else 0.0
                served = loop.turns_served
                is_busy = loop.take_turns(_STAY_BESIDE_BACKGROUND, linger)
            else:
                is_busy = loop.take_turns(_STAY, _LINGER)
            if not is_busy:
                timers = loop.context.timers
                with trio.move_on_after(max(timers.next_due - timers.clock(), 0) / 1000):
                    await trio.lowlevel.wait_readable(loop.poller.fileno())
            elif others.are_due():
                used = trio.current_time() - began
                await trio.lowlevel.checkpoint()
                await self._leave_to_background(min(used, _LONGEST_SHARE), others)

    async def _leave_to_background(self, seconds: float, others: "OtherTasks") -> None:
        """Run background work for up to so long. One slice a turn would starve it."""
        last_busy = trio.current_time()
        until = last_busy + seconds - 2 * _STAY_BESIDE_BACKGROUND
        while (now := trio.current_time()) < until:
            if others.are_due():
                await trio.lowlevel.checkpoint()
                last_busy = trio.current_time()
            elif self._background_tasks and now - last_busy < _THREAD_PATIENCE:
                await trio.sleep(_THREAD_PATIENCE / 4)
            else:
                return


class OtherTasks(trio.abc.Instrument):
    """Tells whether another task is due. It cannot tell that of one that waits for a socket."""

    def __init__(self) -> None:
        self.woken: set[trio.lowlevel.Task] = set()  # trio's own count omits the current pass.

    async def start_watching(self) -> None:
        trio.lowlevel.add_instrument(self)
        for _ in range(2):  # a task that was woken before that is in this pass or the next
            await trio.lowlevel.checkpoint()

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self.woken.add(task)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self.woken.discard(task)

    def are_due(self) -> bool:
        return self.seconds_until_due() <= 0

    def seconds_until_due(self) -> float:
        scheduler = trio.lowlevel.current_statistics()
        is_woken = self.woken or scheduler.run_sync_soon_queue_size
        return 0.0 if is_woken else scheduler.seconds_to_next_deadline

    def wait_for_sockets(self) -> bool:
        waiting = trio.lowlevel.current_statistics().io_statistics
        # One of trio's own tasks always waits, for news from threads.
        return waiting.tasks_waiting_read + waiting.tasks_waiting_write > 1

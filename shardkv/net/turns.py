"""The trio task that runs a station's turns."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

import trio

from shardkv.net.station import Station

_STAY = 0.005
_STAY_BESIDE_CHORES = 0.001
_LINGER = 0.005  # a wait shorter than the kernel's tick has to set a hardware timer


class Turns:
    """Runs a station's turns, leaving the other tasks their share."""

    def __init__(self, station: Station) -> None:
        self._station = station
        self._chores = 0

    @contextmanager
    def chore(self) -> Iterator[None]:
        """While a task works in slices, it gets every other millisecond."""
        self._chores += 1
        try:
            yield
        finally:
            self._chores -= 1

    async def run(self) -> None:
        station = self._station
        others = _OtherTasks()
        trio.lowlevel.add_instrument(others)
        for _ in range(2):  # a task that was woken before that is in this pass or the next
            await trio.lowlevel.checkpoint()
        served = station.last_served
        while True:
            if self._chores:
                # Without lingering, a client that waits for each reply would get one a slice.
                linger = _STAY_BESIDE_CHORES if station.last_served != served else 0.0
                served = station.last_served
                is_busy = station.take_turns(_STAY_BESIDE_CHORES, linger)
            else:
                is_busy = station.take_turns(_STAY, _LINGER)
            if is_busy:
                # With cold caches, a pass of trio's scheduler costs as much as dozens of requests.
                if others.are_due():
                    await trio.lowlevel.checkpoint()
                continue
            with trio.move_on_after(max(station.timers.next_due / 1000 - time.time(), 0)):
                await trio.lowlevel.wait_readable(station.poller.fileno())


class _OtherTasks(trio.abc.Instrument):
    """They wait for times, events and threads; descriptors are the station's to wait for."""

    def __init__(self) -> None:
        self._woken: set[trio.lowlevel.Task] = set()  # trio's count omits the pass under way

    def task_scheduled(self, task: trio.lowlevel.Task) -> None:
        self._woken.add(task)

    def before_task_step(self, task: trio.lowlevel.Task) -> None:
        self._woken.discard(task)

    def are_due(self) -> bool:
        scheduler = trio.lowlevel.current_statistics()
        woken = len(self._woken) + scheduler.run_sync_soon_queue_size
        return woken > 0 or scheduler.seconds_to_next_deadline <= 0

"""The life of a child process: its start, and the trio task that runs its turns."""

import ctypes
import gc
import signal
import socket
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import setproctitle
import trio

from shardkv.commands.host import PROXY_NUMBER
from shardkv.commands.shared import SETTINGS, SharedState
from shardkv.commands.table import load_commands
from shardkv.config.settings import Settings
from shardkv.net.board import Board
from shardkv.net.heap import keep_free_memory
from shardkv.net.link import Link
from shardkv.net.logs import set_log_level, start_logging
from shardkv.net.messages import Answer, Start
from shardkv.net.station import Station

_PR_SET_PDEATHSIG = 1
# With cold caches, a pass of trio's scheduler costs as much as dozens of requests.
_STAY = 0.005
_EXTRA_STAYS = 10  # while no other task is due
_STAY_BESIDE_CHORES = 0.001
_LINGER = 0.005  # a wait shorter than the kernel's tick has to set a hardware timer


@dataclass(frozen=True)
class Birth:
    start: Start
    shared: SharedState
    board: Board
    supervisor: Link


def process_name(number: int) -> str:
    return "proxy" if number == PROXY_NUMBER else f"worker-{number}"


def be_born() -> Birth:
    """Greet the supervisor, whose link is this program's argument, and take its orders."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    keep_free_memory(False)
    load_commands()
    supervisor = Link(int(sys.argv[1]))
    while not (messages := supervisor.receive()):
        if supervisor.closed:
            sys.exit(1)
        supervisor.wait()
    (start,) = messages
    supervisor.send(Answer(start.ticket))
    supervisor.flush()
    shared = SharedState(Settings(**start.settings))
    name = process_name(start.number)
    setproctitle.setproctitle(f"shardkv: {name}")
    start_logging(shared.settings, name)
    shared.listen(SETTINGS, lambda _: set_log_level(shared.settings))
    # A full collection would walk every value. Nothing that lives long makes a cycle.
    gc.set_threshold(2000, 5, 2**31 - 1)
    gc.freeze()
    return Birth(start, shared, Board(start.board), supervisor)


def adopt_listener(fd: int) -> socket.socket:
    listener = socket.socket(fileno=fd)
    listener.setblocking(False)
    return listener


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
        stays_left = 0
        while True:
            if self._chores:
                # Without lingering, a client that waits for each reply would get one a slice.
                linger = _STAY_BESIDE_CHORES if station.has_served else 0.0
                station.has_served = False
                is_busy = station.take_turns(_STAY_BESIDE_CHORES, linger)
            else:
                is_busy = station.take_turns(_STAY, _LINGER)
            if is_busy:
                stays_left -= 1
                is_due = _other_tasks_are_due()
                if is_due or stays_left < 0:
                    # A task that wakes along with this one is not counted as due.
                    stays_left = 0 if is_due or self._chores else _EXTRA_STAYS
                    await trio.lowlevel.checkpoint()
                continue
            stays_left = 0
            with trio.move_on_after(max(station.timers.next_due / 1000 - time.time(), 0)):
                await trio.lowlevel.wait_readable(station.poller.fileno())


def _other_tasks_are_due() -> bool:
    """They wait for times, events and threads; descriptors are the station's to wait for."""
    scheduler = trio.lowlevel.current_statistics()
    woken = scheduler.tasks_runnable + scheduler.run_sync_soon_queue_size
    return woken > 0 or scheduler.seconds_to_next_deadline <= 0

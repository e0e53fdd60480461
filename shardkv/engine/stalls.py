"""Finding out who delays whom on a worker.

The scheduler bounds every wait but that for one long command, a *stall*. Its *victims* are the dbs
whose replies were waiting to be sent during it, or whose requests are found right after it.

Only a command that has used that much CPU is a stall, since on a crowded machine any command can be
slow by the clock. Reading the CPU time takes a system call, which is made only for a slow command,
and once every few milliseconds.
"""

import math
from collections.abc import Callable
from time import thread_time
from typing import Any, Final, final

from shardkv.engine.timers import Timers

SHORTEST_STALL: Final = 0.005
# A stall counts for at most this many times its CPU time. The rest is mostly a lack of cores, which
# one more worker would not cure.
_MOST_STRETCH: Final = 4.0
_READING_PERIOD: Final = 0.002
_REPORT_PERIOD: Final = 1000  # Milliseconds.


@final
class _Tally:
    def __init__(self) -> None:
        self.count = 0
        self.seconds = 0.0
        self.longest = 0.0
        self.victims: dict[int, float] = {}


@final
class StallMeter:
    """It does nothing until it is turned on."""

    def __init__(self) -> None:
        self.shortest = math.inf  # A command that is slower by the clock is passed to `note_slow`.
        self.is_open = False  # A stall has ended, and its victims have yet to be found.
        self.cpu_clock: Callable[[], float] = thread_time
        self._reading_period = math.inf
        self._read_at = 0.0
        self._cpu = 0.0
        self._open: dict[int, float] = {}  # The seconds of those stalls, by db.
        self._waiting: set[int] = set()
        self._tallies: dict[int, _Tally] = {}
        self._timers = Timers()
        self._report: Callable[[list[Any]], None] | None = None
        self._is_resting = False

    def report_to(self, report: Callable[[list[Any]], None] | None, timers: Timers) -> None:
        """`report` gets the rows of a `Stalled`, at most once a second. None turns this off."""
        self._report = report
        self._timers = timers
        self.shortest = math.inf if report is None else SHORTEST_STALL
        self._reading_period = math.inf if report is None else _READING_PERIOD

    def before_command(self, now: float) -> None:
        if abs(now - self._read_at) > self._reading_period:
            self._read_at = now
            self._cpu = self.cpu_clock()

    def note_slow(self, db: int, elapsed: float, waiting: list[int]) -> None:
        """`waiting` are the dbs whose replies have yet to be sent."""
        used = self.cpu_clock() - self._cpu
        if used >= SHORTEST_STALL:
            seconds = min(elapsed, used * _MOST_STRETCH)
            self.is_open = True
            self._open[db] = self._open.get(db, 0.0) + seconds
            self._waiting.update(waiting)
            tally = self._tallies.setdefault(db, _Tally())
            tally.count += 1
            tally.seconds += seconds
            tally.longest = max(tally.longest, elapsed)

    def close(self, arrived: list[int]) -> None:
        """`arrived` are the dbs whose requests the next turn has found."""
        self._waiting.update(arrived)
        for db, seconds in self._open.items():
            victims = self._tallies[db].victims
            for victim in self._waiting:
                if victim != db:
                    victims[victim] = victims.get(victim, 0.0) + seconds
        self.is_open = False
        self._open.clear()
        self._waiting.clear()
        if not self._is_resting:
            self._send()

    def _send(self) -> None:
        self._is_resting = len(self._tallies) > 0 and not self.is_open
        if self._is_resting:
            rows = [
                [db, t.count, t.seconds, t.longest, t.victims] for db, t in self._tallies.items()
            ]
            self._tallies.clear()
            self._timers.after(_REPORT_PERIOD, self._send)
            if self._report is not None:
                self._report(rows)

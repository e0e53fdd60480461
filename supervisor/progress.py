"""How far the loading has come, for the log and for INFO."""

import logging
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import TypeVar

import trio

from shardkv.net.board import LOADED_BYTES, Board

_log = logging.getLogger("shardkv")

_T = TypeVar("_T")
_LOG_PERIOD = 1.0


@dataclass(eq=False)
class Reading:
    """Some workers reading their files."""

    what: str
    board: Board
    sizes: dict[int, int]  # by worker
    began: float = field(default_factory=time.time)

    def total(self) -> int:
        return sum(self.sizes.values())

    def done(self) -> int:
        return sum(min(self.board.figure(n, LOADED_BYTES), size) for n, size in self.sizes.items())


class Progress:
    def __init__(self) -> None:
        self._readings: list[Reading] = []

    async def follow(self, reading: Reading, work: Callable[[], Awaitable[_T]]) -> _T:
        self._readings.append(reading)
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_log_now_and_then, reading)
                result = await work()
                nursery.cancel_scope.cancel()
        except BaseExceptionGroup as failures:
            raise failures.exceptions[0] from None  # only `work` can fail
        finally:
            self._readings.remove(reading)
        return result

    def report(self) -> dict[str, int | str]:
        began = min((reading.began for reading in self._readings), default=time.time())
        total = sum(reading.total() for reading in self._readings)
        done = sum(reading.done() for reading in self._readings)
        seconds_left = (time.time() - began) * (total - done) / done if done else 1
        return {
            "loading_start_time": int(began),
            "loading_total_bytes": total,
            "loading_loaded_bytes": done,
            "loading_loaded_perc": f"{100 * done / max(total, 1):.2f}",
            "loading_eta_seconds": int(seconds_left),
        }


async def _log_now_and_then(reading: Reading) -> None:
    while True:
        await trio.sleep(_LOG_PERIOD)
        total = reading.total()
        percent = 100 * reading.done() // max(total, 1)
        _log.info("%s: %d%% of %.1f MB", reading.what, percent, total / 1e6)

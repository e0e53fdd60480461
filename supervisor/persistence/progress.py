"""How far the loading has come, for the log and for INFO."""

import logging
import time
from dataclasses import dataclass, field

import trio

from shardkv.ipc.messages import Loaded
from shardkv.ipc.scoreboard import LOADED_BYTES, Scoreboard
from shardkv_supervisor.children.child import all_values
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.tasks import background_tasks

_log = logging.getLogger("shardkv")

_LOG_PERIOD = 1.0


@dataclass(eq=False)
class LoadPhase:
    """Some workers reading their files."""

    what: str
    scoreboard: Scoreboard
    sizes: dict[int, int]  # How many bytes each worker is to read.
    readers: int = 1  # How many workers read each file, which still counts only once.
    began: float = field(default_factory=time.time)

    def total(self) -> int:
        return sum(self.sizes.values()) // self.readers

    def done(self) -> int:
        done = [min(self.scoreboard.stat(n, LOADED_BYTES), size) for n, size in self.sizes.items()]
        return sum(done) // self.readers


class Progress:
    def __init__(self) -> None:
        self._readings: list[LoadPhase] = []

    async def follow(self, reading: LoadPhase, requests: list[Pending]) -> list[Loaded]:
        self._readings.append(reading)
        try:
            async with background_tasks(lambda: _log_now_and_then(reading)):
                return [Loaded(*answer) for answer in await all_values(requests)]
        finally:
            self._readings.remove(reading)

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


async def _log_now_and_then(reading: LoadPhase) -> None:
    while True:
        await trio.sleep(_LOG_PERIOD)
        total = reading.total()
        percent = 100 * reading.done() // max(total, 1)
        _log.info("%s: %d%% of %.1f MB", reading.what, percent, total / 1e6)

"""One process's counters. INFO adds them up."""

from typing import Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.engine.stats.histogram import bucket_of
from shardkv.engine.stats.resident import resident_bytes

_ERROR_KINDS_LIMIT: Final = 128


@final
class CommandStats:
    def __init__(self, timed: bool) -> None:
        self.timed = timed  # it keeps a histogram
        self.histogram = vec[i64]()
        self.calls: i64 = 0
        self.seconds = 0.0
        self.rejected: i64 = 0
        self.failed: i64 = 0

    def add(self, seconds: float) -> None:
        self.calls += 1
        self.seconds += seconds
        if self.timed:
            bucket = i64(0) if seconds < 1e-6 else bucket_of(i64(seconds * 1e6))
            while bucket >= len(self.histogram):
                self.histogram = append(self.histogram, 0)
            self.histogram[bucket] += 1

    def filled_buckets(self) -> dict[int, int]:
        return {at: self.histogram[at] for at in range(len(self.histogram)) if self.histogram[at]}


@final
class Stats:
    def __init__(self, commands: int) -> None:
        self.resident_at_start = resident_bytes()
        self.next_refusal_logged = 0  # When a refused connection may next be logged.
        self._timed = False
        self.reset(commands)

    def reset(self, commands: int) -> None:
        self.by_command = [CommandStats(self._timed) for _ in range(commands)]
        self._samples: list[tuple[float, int, int, int]] = []
        self.errors: dict[bytes, int] = {}
        self.error_replies: i64 = 0
        self.access_denied: dict[bytes, int] = {}  # by the reason that ACL LOG gives
        self.connections: i64 = 0
        self.rejected_connections: i64 = 0
        self.bytes_in: i64 = 0
        self.bytes_out: i64 = 0
        self.reads: i64 = 0
        self.writes: i64 = 0
        self.input_limit_closes: i64 = 0
        self.output_limit_closes: i64 = 0
        self.evicted_clients: i64 = 0

    def keep_histograms(self, timed: bool) -> None:
        self._timed = timed
        for command in self.by_command:
            command.timed = timed

    def commands(self) -> int:
        total: i64 = 0
        for command in self.by_command:
            total += command.calls
        return total

    def sample(self, instant: float) -> None:
        """Called about once a second."""
        latest = (instant, self.commands(), int(self.bytes_in), int(self.bytes_out))
        self._samples = self._samples[-1:] + [latest]

    def rates(self, instant: float) -> tuple[int, int, int]:
        """Commands, bytes in and bytes out per second, over the last second or two."""
        if not self._samples or instant <= self._samples[0][0]:
            return 0, 0, 0
        then, commands, bytes_in, bytes_out = self._samples[0]
        seconds = instant - then
        return (
            round((self.commands() - commands) / seconds),
            round((int(self.bytes_in) - bytes_in) / seconds),
            round((int(self.bytes_out) - bytes_out) / seconds),
        )

    def count_error(self, text: bytes) -> None:
        self.error_replies += 1
        code, space, _ = text[:32].partition(b" ")
        if not space:
            code = b"ERR"
        if code in self.errors or len(self.errors) < _ERROR_KINDS_LIMIT:
            self.errors[code] = self.errors.get(code, 0) + 1

"""One process's counters. INFO adds them up."""

from typing import Any, Final, final

from librt.vecs import append, vec
from mypy_extensions import i64

from shardkv.engine.stats.histogram import bucket_of

_ERROR_KINDS_LIMIT: Final = 128
_TALLIES: Final = ("errors", "access_denied", "refusals")
_COUNTS: Final = (
    "error_replies",
    "connections",
    "logins",
    "rejected_connections",
    "bytes_in",
    "bytes_out",
    "reads",
    "writes",
    "input_limit_closes",
    "output_limit_closes",
    "evicted_clients",
)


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

    def merge(self, other: "CommandStats") -> None:
        self.calls += other.calls
        self.seconds += other.seconds
        self.rejected += other.rejected
        self.failed += other.failed
        for bucket in range(len(other.histogram)):
            if bucket == len(self.histogram):
                self.histogram = append(self.histogram, 0)
            self.histogram[bucket] += other.histogram[bucket]

    def filled_buckets(self) -> dict[int, int]:
        return {at: self.histogram[at] for at in range(len(self.histogram)) if self.histogram[at]}


_UNUSED: Final = CommandStats(False)


@final
class _Reading:
    def __init__(self) -> None:
        self.instant = 0.0  # It is 0 until the reading has been taken.
        self.commands: i64 = 0
        self.bytes_in: i64 = 0
        self.bytes_out: i64 = 0


@final
class Stats:
    """One namespace's. A command gets its counters when it is first used."""

    def __init__(self) -> None:
        self._timed = False
        self.reset()

    def reset(self) -> None:
        self._by_number: list[CommandStats | None] = []
        self.by_command: dict[int, CommandStats] = {}
        # Commands that need no db, such as PUBLISH, by the db that their client had selected.
        self.keyless: dict[int, CommandStats] = {}
        self._last_db: i64 = -1
        self._last_keyless = _UNUSED
        self._older, self._newer = _Reading(), _Reading()
        self.errors: dict[bytes, int] = {}
        self.error_replies: i64 = 0
        self.access_denied: dict[bytes, int] = {}  # by the reason that ACL LOG gives
        self.refusals: dict[bytes, int] = {}  # by the name of the tenant's limit
        self.connections: i64 = 0  # That were accepted on the namespace's ports.
        self.logins: i64 = 0  # Connections that a login brought in from another namespace.
        self.rejected_connections: i64 = 0
        self.bytes_in: i64 = 0
        self.bytes_out: i64 = 0
        self.reads: i64 = 0
        self.writes: i64 = 0
        self.input_limit_closes: i64 = 0
        self.output_limit_closes: i64 = 0
        self.evicted_clients: i64 = 0

    def of(self, command: i64) -> CommandStats:
        if command < len(self._by_number):
            stats = self._by_number[command]
            if stats is not None:
                return stats
        return self._begin(command)

    def count_keyless(self, db: i64) -> None:
        if db != self._last_db:
            stats = self.keyless.get(db)
            if stats is None:
                stats = self.keyless[db] = CommandStats(False)
            self._last_db = db
            self._last_keyless = stats
        self._last_keyless.calls += 1

    def add(self, other: "Stats") -> None:
        for number, command in other.by_command.items():
            self.of(number).merge(command)
        for own, others in (
            (self.errors, other.errors),
            (self.access_denied, other.access_denied),
            (self.refusals, other.refusals),
        ):
            for name, count in others.items():
                own[name] = own.get(name, 0) + count
        self.error_replies += other.error_replies
        self.connections += other.connections
        self.logins += other.logins
        self.rejected_connections += other.rejected_connections
        self.bytes_in += other.bytes_in
        self.bytes_out += other.bytes_out
        self.reads += other.reads
        self.writes += other.writes
        self.input_limit_closes += other.input_limit_closes
        self.output_limit_closes += other.output_limit_closes
        self.evicted_clients += other.evicted_clients

    def export(self) -> list[Any]:
        """For `take_over` in another process."""
        commands = {
            number: [each.calls, each.seconds, each.rejected, each.failed, each.filled_buckets()]
            for number, each in self.by_command.items()
        }
        keyless = {db: each.calls for db, each in self.keyless.items()}
        return [commands, keyless, [getattr(self, name) for name in [*_TALLIES, *_COUNTS]]]

    def take_over(self, exported: list[Any]) -> None:
        """Add another process's counters. They are no part of the present rates."""
        commands, keyless, values = exported
        other = Stats()
        for name, value in zip([*_TALLIES, *_COUNTS], values, strict=True):
            setattr(other, name, value)
        for number, (calls, seconds, rejected, failed, buckets) in commands.items():
            each = other.of(number)
            each.calls, each.seconds, each.rejected, each.failed = calls, seconds, rejected, failed
            for bucket in range(max(buckets, default=-1) + 1):
                each.histogram = append(each.histogram, buckets.get(bucket, 0))
        self.add(other)
        for db, calls in keyless.items():
            self.keyless.setdefault(db, CommandStats(False)).calls += calls
        self._older, self._newer = _Reading(), _Reading()

    def keep_histograms(self, timed: bool) -> None:
        self._timed = timed
        for command in self.by_command.values():
            command.timed = timed

    def commands(self) -> i64:
        total: i64 = 0
        for command in self.by_command.values():
            total += command.calls
        return total

    def sample(self, instant: float) -> None:
        """Called about once a second."""
        reading = self._older  # It is reused, since there may be thousands of namespaces.
        self._older, self._newer = self._newer, reading
        reading.instant = instant
        reading.commands = self.commands()
        reading.bytes_in = self.bytes_in
        reading.bytes_out = self.bytes_out

    def rates(self, instant: float) -> tuple[int, int, int]:
        """Commands, bytes in and bytes out per second, over the last second or two."""
        then = self._older if self._older.instant else self._newer
        if not 0.0 < then.instant < instant:
            return 0, 0, 0
        seconds = instant - then.instant
        return (
            int(float(self.commands() - then.commands) / seconds + 0.5),
            int(float(self.bytes_in - then.bytes_in) / seconds + 0.5),
            int(float(self.bytes_out - then.bytes_out) / seconds + 0.5),
        )

    def count_error(self, text: bytes) -> None:
        self.error_replies += 1
        code, space, _ = text[:32].partition(b" ")
        if not space:
            code = b"ERR"
        if code in self.errors or len(self.errors) < _ERROR_KINDS_LIMIT:
            self.errors[code] = self.errors.get(code, 0) + 1

    def _begin(self, command: i64) -> CommandStats:
        while len(self._by_number) <= command:
            self._by_number.append(None)
        stats = self._by_number[command] = self.by_command[command] = CommandStats(self._timed)
        return stats

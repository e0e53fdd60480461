"""What all the dbs of a process know about the command that is running."""

from typing import Final, final

from librt.random import random
from mypy_extensions import i64

Suspended = tuple[bool, bool, bool, i64, i64, bool]

_CLOCK_MASK: Final = (1 << 24) - 1
_FIRST_FREQUENCY: Final = 5


@final
class ExecutionContext:
    """Only the engine sets `now`, so time stands still in a command, transaction or script."""

    def __init__(self) -> None:
        self.now: i64 = 0  # Milliseconds since the epoch.
        self.loading = False
        self.defers_compression = False  # A load with memory to spare ends sooner without it.
        # The command is from a log or a master. Nothing expires, since those have the deletions.
        self.replaying = False
        self.paused = False  # During CLIENT PAUSE, expired keys look missing but are not deleted.
        self.reading = False  # Lookups count as hits or misses, and update access clocks.
        self.writing = False  # The command may edit the values that lookups return.
        self.touching = True
        self.client_id: i64 = 0
        self.is_suspended = False

    def set_loading(self, loading: bool) -> None:
        self.loading = self.replaying = loading

    def suspend(self) -> Suspended:
        """Set the running command aside while other work is done. The clock stays where it is."""
        kept = (
            self.reading,
            self.writing,
            self.touching,
            self.client_id,
            self.now,
            self.is_suspended,
        )
        self.is_suspended = True
        return kept

    def resume(self, kept: Suspended) -> None:
        self.reading, self.writing, self.touching, self.client_id, self.now, self.is_suspended = (
            kept
        )

    def has_passed(self, deadline: i64) -> bool:
        """Whether setting this deadline should delete at once."""
        return deadline <= self.now and not self.replaying


@final
class AccessClock:
    """Reads and updates a key's access clock: the 24 bits by which eviction ranks it.

    They hold the time of its last use or, under LFU, a logarithmic count of its uses.
    """

    def __init__(self, execution: ExecutionContext) -> None:
        self._execution = execution
        self.by_frequency = False
        self.by_writes = False  # Under an LRM policy, reading a key does not count as using it.
        self.log_factor: i64 = 10
        self.decay_minutes: i64 = 1

    def fresh(self) -> i64:
        return self.with_frequency(_FIRST_FREQUENCY) if self.by_frequency else self.idle_for(0)

    def after_read(self, clock: i64) -> i64:
        return clock if self.by_writes else self.touched(clock)

    def touched(self, clock: i64) -> i64:
        if not self.by_frequency:
            return self.idle_for(0)
        frequency = self.frequency(clock)
        odds = max(frequency - _FIRST_FREQUENCY, i64(0)) * self.log_factor + 1
        if frequency < 255 and random() * float(odds) < 1.0:
            frequency += 1
        return self.with_frequency(frequency)

    def idle_for(self, seconds: i64) -> i64:
        return (self._execution.now // 1000 - seconds) & _CLOCK_MASK

    def idle_seconds(self, clock: i64) -> i64:
        return (self._execution.now // 1000 - clock) & _CLOCK_MASK

    def is_cold(self, clock: i64, seconds: i64) -> bool:
        """Whether the key has gone unused for so long or, under LFU, has hardly been used."""
        if self.by_frequency:
            return self.frequency(clock) <= _FIRST_FREQUENCY + 1
        return self.idle_seconds(clock) >= seconds

    def with_frequency(self, frequency: i64) -> i64:
        return (self._execution.now // 60000 & 0xFFFF) << 8 | frequency

    def frequency(self, clock: i64) -> i64:
        minutes = (self._execution.now // 60000 - (clock >> 8)) & 0xFFFF
        decay = minutes // self.decay_minutes if self.decay_minutes else i64(0)
        return max((clock & 0xFF) - decay, i64(0))

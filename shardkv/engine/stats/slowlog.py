"""What has been slow in one process. SLOWLOG and LATENCY gather it from all."""

import math
from time import monotonic_ns
from typing import Any, Final, final

from librt.time import time

from shardkv.engine.client import Client
from shardkv.engine.shared_state import LATENCY_RESET, SETTINGS, SharedState

SPIKES_KEPT: Final = 160  # of each event
_MOST_WORDS: Final = 32
_LONGEST_WORD: Final = 128


@final
class SlowLog:
    def __init__(self, shared: SharedState) -> None:
        # In seconds. A command that is faster than the first concerns neither record.
        self.threshold = math.inf
        self.slowlog_threshold = math.inf
        self.spike_threshold = math.inf
        self.commands: dict[int, list[Any]] = {}  # by serial number, oldest first
        self.spikes: dict[bytes, dict[int, int]] = {}  # for each event and second, milliseconds
        self.worst: dict[bytes, int] = {}
        self._serial = 0
        self._oldest = 1
        self._shared = shared
        shared.listen(SETTINGS, self._configure)
        shared.listen(LATENCY_RESET, self._forget_spikes)
        self._configure(None)

    def add_command(
        self, client: Client, dbs: list[int], words: list[bytes], seconds: float
    ) -> None:
        self._serial += 1
        fields = [int(time()), int(seconds * 1e6), _trimmed(words), client.address, client.name]
        self.commands[self._serial] = [monotonic_ns(), dbs, fields]
        self._trim()

    def add_spike(self, event: bytes, seconds: float) -> None:
        """Does nothing below `latency-monitor-threshold`."""
        if seconds < self.spike_threshold:
            return
        second, milliseconds = int(time()), int(seconds * 1000)
        spikes = self.spikes.setdefault(event, {})
        spikes[second] = max(spikes.get(second, 0), milliseconds)
        self.worst[event] = max(self.worst.get(event, 0), milliseconds)
        if len(spikes) > SPIKES_KEPT:
            del spikes[min(spikes)]

    def _trim(self) -> None:
        while len(self.commands) > self._shared.settings.slowlog_max_len:
            del self.commands[self._oldest]
            self._oldest += 1

    def _configure(self, key: bytes | None) -> None:
        settings = self._shared.settings
        microseconds = settings.slowlog_log_slower_than
        milliseconds = settings.latency_monitor_threshold
        self.slowlog_threshold = microseconds / 1e6 if microseconds >= 0 else math.inf
        self.spike_threshold = milliseconds / 1e3 if milliseconds else math.inf
        self.threshold = min(self.slowlog_threshold, self.spike_threshold)
        self._trim()

    def _forget_spikes(self, key: bytes | None) -> None:
        for event in self._shared.topic(LATENCY_RESET)[b""] or list(self.spikes):
            self.spikes.pop(event, None)
            self.worst.pop(event, None)


def _trimmed(words: list[bytes]) -> list[bytes]:
    if len(words) > _MOST_WORDS:
        left_out = len(words) - _MOST_WORDS + 1
        words = words[: _MOST_WORDS - 1] + [b"... (%d more arguments)" % left_out]
    return [
        word[:_LONGEST_WORD] + b"... (%d more bytes)" % (len(word) - _LONGEST_WORD)
        if len(word) > _LONGEST_WORD
        else word
        for word in words
    ]

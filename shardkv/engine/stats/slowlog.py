"""What has been slow in one process. SLOWLOG and LATENCY gather it from all.

The host's record has everything. Each tenant has a second record of its own commands, so that
nobody else's commands or resets can take them out of it.
"""

import math
from time import monotonic_ns
from typing import Any, Final, final

from librt.time import time

from shardkv.config.tenant import HOST
from shardkv.engine.client import Client
from shardkv.engine.shared_state import LATENCY_RESET, SETTINGS, TENANTS, SharedState

SPIKES_KEPT: Final = 160  # of each event
_MOST_WORDS: Final = 32
_LONGEST_WORD: Final = 128


@final
class SlowRecord:
    def __init__(self) -> None:
        self.commands: dict[int, list[Any]] = {}  # by serial number, oldest first
        self.spikes: dict[bytes, dict[int, int]] = {}  # for each event and second, milliseconds
        self.worst: dict[bytes, int] = {}
        self._serial = 0

    def add_command(self, entry: list[Any], most: int) -> None:
        self._serial += 1
        self.commands[self._serial] = entry
        self.trim(most)

    def add_spike(self, event: bytes, milliseconds: int) -> None:
        second = int(time())
        spikes = self.spikes.setdefault(event, {})
        spikes[second] = max(spikes.get(second, 0), milliseconds)
        self.worst[event] = max(self.worst.get(event, 0), milliseconds)
        if len(spikes) > SPIKES_KEPT:
            del spikes[min(spikes)]

    def trim(self, most: int) -> None:
        while len(self.commands) > most:
            del self.commands[self._serial - len(self.commands) + 1]


@final
class SlowLog:
    def __init__(self, shared: SharedState) -> None:
        # In seconds. A command that is faster than the first is not recorded in any way.
        self.threshold = math.inf
        self.slowlog_threshold = math.inf
        self.spike_threshold = math.inf
        self._records: dict[int, SlowRecord] = {}  # By tenant.
        self._shared = shared
        shared.listen(SETTINGS, self._configure)
        shared.listen(LATENCY_RESET, self._forget_spikes)
        shared.listen(TENANTS, self._tenant_changed)
        self._configure(None)

    def of(self, tenant: int) -> SlowRecord:
        """For reading."""
        return self._records.get(tenant) or SlowRecord()

    def add_command(
        self, client: Client, dbs: list[int], words: list[bytes], seconds: float
    ) -> None:
        fields = [int(time()), int(seconds * 1e6), _trimmed(words), client.address, client.name]
        entry = [monotonic_ns(), client.tenant, client.user, dbs, fields]
        for record in self._records_for(client.tenant):
            record.add_command(entry, self._shared.settings.slowlog_max_len)

    def take_over(self, tenant: int, entries: list[list[Any]]) -> None:
        """A tenant's entries from its last worker, whose record for the host keeps them too."""
        for entry in entries:
            self._records_for(tenant)[-1].add_command(entry, self._shared.settings.slowlog_max_len)

    def add_spike(self, event: bytes, seconds: float, tenant: int = HOST) -> None:
        """Does nothing below `latency-monitor-threshold`."""
        if seconds >= self.spike_threshold:
            for record in self._records_for(tenant):
                record.add_spike(event, int(seconds * 1000))

    def _records_for(self, tenant: int) -> list[SlowRecord]:
        for each in (HOST, tenant):
            if each not in self._records:
                self._records[each] = SlowRecord()
        host = self._records[HOST]
        return [host] if tenant == HOST else [host, self._records[tenant]]

    def _configure(self, key: bytes | None) -> None:
        settings = self._shared.settings
        microseconds = settings.slowlog_log_slower_than
        milliseconds = settings.latency_monitor_threshold
        self.slowlog_threshold = microseconds / 1e6 if microseconds >= 0 else math.inf
        self.spike_threshold = milliseconds / 1e3 if milliseconds else math.inf
        self.threshold = min(self.slowlog_threshold, self.spike_threshold)
        for record in self._records.values():
            record.trim(settings.slowlog_max_len)

    def _forget_spikes(self, key: bytes | None) -> None:
        tenant, events = self._shared.topic(LATENCY_RESET)[b""]
        record = self.of(tenant)
        for event in events or list(record.spikes):
            record.spikes.pop(event, None)
            record.worst.pop(event, None)

    def _tenant_changed(self, name: bytes | None) -> None:
        tenants = self._shared.topic(TENANTS)
        if name not in tenants:
            kept = {HOST} | {fields[0] for fields in tenants.values()}
            self._records = {key: each for key, each in self._records.items() if key in kept}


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

"""What a stream remembers in order to recognise a message that its producer sends again.

A record maps a producer's own id for a message to the entry that the message became. It lasts for
`duration` seconds from the time in that entry's id, and each producer keeps at most `capacity`.
Expired records are ignored at once, and removed a few at a time as entries are added.
"""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Final, final

from mypy_extensions import i64, u64

from shardkv.store.types.stream.chunks import Meter
from shardkv.store.types.stream.id import StreamId, pack_id, raw_id_at

DEFAULT_DURATION: Final = 100
LONGEST_DURATION: Final = 86400
DEFAULT_CAPACITY: Final = 100
GREATEST_CAPACITY: Final = 10000

_PRODUCER_OVERHEAD: Final = 500
_RECORD_OVERHEAD: Final = 200
_EXPIRED_AT_ONCE: Final = 16


@final
class Producers:
    def __init__(self, meter: Meter) -> None:
        self.duration: i64 = DEFAULT_DURATION
        self.capacity: i64 = DEFAULT_CAPACITY
        self.added: i64 = 0
        self.duplicates: i64 = 0
        # Both the producers and each one's records are in order of their last addition.
        self.records: OrderedDict[bytes, OrderedDict[bytes, bytes]] = OrderedDict()
        self._meter = meter

    def is_configured(self) -> bool:
        return self.duration != DEFAULT_DURATION or self.capacity != DEFAULT_CAPACITY

    def has_state(self) -> bool:
        """Whether there is more to save than the two counters."""
        return len(self.records) > 0 or self.is_configured()

    def configure(self, duration: i64, capacity: i64) -> None:
        """Change the limits, and forget every record."""
        self.duration = duration
        self.capacity = capacity
        while not self.free_part():
            pass

    def find(self, producer: bytes, message: bytes, now: i64) -> bytes | None:
        """The packed id of the entry that the message became."""
        records = self.records.get(producer)
        raw_id = None if records is None else records.get(message)
        return None if raw_id is None or self._has_expired(raw_id, now) else raw_id

    def record(self, producer: bytes, message: bytes, entry_id: StreamId) -> None:
        records = self.records.get(producer)
        if records is None:
            records = self.records[producer] = OrderedDict()
            self._meter.used += _PRODUCER_OVERHEAD + len(producer)
        else:
            self.records.move_to_end(producer)
        if records.pop(message, None) is None:
            self._meter.used += _RECORD_OVERHEAD + len(message)
        records[message] = pack_id(entry_id)
        if len(records) > self.capacity:
            self._drop_oldest(producer)

    def expire_some(self, now: i64) -> None:
        for _ in range(_EXPIRED_AT_ONCE):
            if len(self.records) == 0:
                return
            producer = next(iter(self.records))
            if not self._has_expired(next(iter(self.records[producer].values())), now):
                return
            self._drop_oldest(producer)

    def count_live(self, now: i64) -> tuple[int, int]:
        """How many producers have records that have not expired, and how many such records."""
        counts = [
            len([raw_id for raw_id in records.values() if not self._has_expired(raw_id, now)])
            for records in self.records.values()
        ]
        return len(counts) - counts.count(0), sum(counts)

    def walk(self) -> Iterator[tuple[bytes, bytes, bytes]]:
        """Each record's producer, message and packed entry id."""
        for producer, records in self.records.items():
            for message, raw_id in records.items():
                yield producer, message, raw_id

    def copy(self, meter: Meter) -> "Producers":
        twin = Producers(meter)
        twin.configure(self.duration, self.capacity)
        twin.added = self.added
        twin.duplicates = self.duplicates
        for producer, records in self.records.items():
            twin.records[producer] = records.copy()
            meter.used += _footprint(producer, records)
        return twin

    def free_part(self) -> bool:
        """Forget one producer. True once none is left."""
        if len(self.records):
            producer, records = self.records.popitem()
            self._meter.used -= _footprint(producer, records)
        return len(self.records) == 0

    def _drop_oldest(self, producer: bytes) -> None:
        records = self.records[producer]
        self._meter.used -= _RECORD_OVERHEAD + len(records.popitem(False)[0])
        if len(records) == 0:
            del self.records[producer]
            self._meter.used -= _PRODUCER_OVERHEAD + len(producer)

    def _has_expired(self, raw_id: bytes, now: i64) -> bool:
        return raw_id_at(raw_id, 0)[0] <= u64(max(now - self.duration * 1000, i64(0)))


def _footprint(producer: bytes, records: OrderedDict[bytes, bytes]) -> i64:
    size: i64 = _PRODUCER_OVERHEAD + len(producer)
    for message in records:
        size += _RECORD_OVERHEAD + len(message)
    return size

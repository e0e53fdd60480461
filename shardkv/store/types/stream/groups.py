"""Consumer groups, and the entries that they have delivered but not had acknowledged."""

from typing import Final, final

from librt.strings import BytesWriter, read_i64_le, write_i64_le
from mypy_extensions import i64

from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.stream.chunks import Meter
from shardkv.store.types.stream.id import (
    RAW_ID_SIZE,
    StreamId,
    pack_id,
    raw_id_at,
    write_raw_id,
    zero_id,
)
from shardkv.store.types.stream.index import IdIndex
from shardkv.store.types.zset.zset import SortedSet

UNKNOWN: Final = -1  # A count of entries that cannot be known, because some were deleted.
NEVER_ACTIVE: Final = -1

# An entry that XNACK has released is still pending, but has no consumer. It is kept under a
# consumer with this number, which is not among the group's `consumers`.
_NOBODY: Final = -1
# In place of a delivery time, such entries have negative numbers that count up from this one. So
# they sort before all others, in order of release. A float holds these numbers exactly.
_FIRST_RELEASE: Final = -4503599627370496

# A pending record starts with an id. These are the offsets of its other fields.
_TIME_AT: Final = 16
_DELIVERIES_AT: Final = 24
_CONSUMER_AT: Final = 32
_RECORD_SIZE: Final = 40

_GROUP_OVERHEAD: Final = 700
_CONSUMER_OVERHEAD: Final = 400
_scratch: Final = BytesWriter()


@final
class Consumer:
    def __init__(self, name: bytes, number: i64, now: i64, meter: Meter) -> None:
        self.name = name
        self.number = number
        self.seen_time = now
        self.active_time: i64 = NEVER_ACTIVE
        self.ids = IdIndex(RAW_ID_SIZE, meter)  # The ids of its pending entries.


@final
class PendingEntry:
    """A copy of what is known about one pending entry."""

    def __init__(self, record: bytes, consumer: Consumer) -> None:
        self.id = raw_id_at(record, 0)
        self.time = read_i64_le(record, _TIME_AT)
        self.deliveries = read_i64_le(record, _DELIVERIES_AT)
        self.consumer = consumer

    def is_released(self) -> bool:
        return self.time < 0

    def delivery_time(self) -> i64:
        """The time as Redis shows and saves it: 0 for a released entry."""
        return max(self.time, i64(0))

    def idle(self, now: i64) -> i64:
        return max(now - self.delivery_time(), i64(0))

    def has_idled(self, least: i64, now: i64) -> bool:
        return self.is_released() or self.idle(now) >= least


@final
class Group:
    def __init__(self, name: bytes, last_id: StreamId, entries_read: i64, meter: Meter) -> None:
        self.name = name
        self.last_id = last_id
        self.entries_read = entries_read
        self.consumers: dict[bytes, Consumer] = {}
        self._by_number: dict[int, Consumer] = {}
        self._next_number: i64 = 0
        self._records = IdIndex(_RECORD_SIZE, meter)
        self._next_release: i64 = _FIRST_RELEASE
        # Pending ids by delivery time. Only a group that is read with CLAIM has this index.
        self._by_time: SortedSet | None = None
        self._meter = meter
        meter.used += _GROUP_OVERHEAD + len(name)

    def sorted_consumers(self) -> list[Consumer]:
        return [self.consumers[name] for name in sorted(self.consumers)]

    def consumer_or_new(self, name: bytes, now: i64) -> Consumer:
        consumer = self.consumers.get(name)
        if consumer is None:
            consumer = Consumer(name, self._next_number, now, self._meter)
            self._next_number += 1
            self._enrol(consumer)
        return consumer

    def remove_consumer(self, consumer: Consumer) -> None:
        """Remove a consumer and its pending entries."""
        while consumer.ids.count:
            self.acknowledge(consumer.ids.last_id())
        del self.consumers[consumer.name]
        del self._by_number[consumer.number]
        self._meter.used -= _CONSUMER_OVERHEAD + len(consumer.name)

    def pending_count(self, consumer: Consumer | None = None) -> i64:
        return self._index_of(consumer).count

    def last_pending_id(self) -> StreamId:
        return self._records.last_id()

    def pending(self, entry_id: StreamId) -> PendingEntry | None:
        return self._unpack(self._records.get(entry_id))

    def first_pending(self, low: StreamId, consumer: Consumer | None = None) -> PendingEntry | None:
        """The first pending entry from `low` on, of one consumer or of the whole group."""
        return self._unpack(self._index_of(consumer).at_or_after(low))

    def pending_after(
        self, entry_id: StreamId, consumer: Consumer | None = None
    ) -> PendingEntry | None:
        return self._unpack(self._index_of(consumer).after(entry_id))

    def assign(self, entry_id: StreamId, consumer: Consumer, time: i64, deliveries: i64) -> None:
        """Make an entry pending for this consumer, taking it from any other."""
        out = _scratch
        out.truncate(0)
        write_raw_id(out, entry_id)
        raw_id = out.getvalue()
        write_i64_le(out, time)
        write_i64_le(out, deliveries)
        write_i64_le(out, consumer.number)
        replaced = self._records.put(out.getvalue())
        if self._by_time is not None:
            self._index_time(raw_id, time)
        if replaced is not None:
            owner = self._owner(replaced)
            if owner is consumer:
                return
            owner.ids.remove(entry_id)
        consumer.ids.put(raw_id)

    def acknowledge(self, entry_id: StreamId) -> bool:
        record = self._records.remove(entry_id)
        if record is None:
            return False
        self._owner(record).ids.remove(entry_id)
        if self._by_time is not None:
            self.pass_over(entry_id)
        return True

    def release(self, entry_id: StreamId, deliveries: i64) -> None:
        """Make an entry pending for no consumer, behind those that were released before."""
        nobody = self._by_number.get(_NOBODY)
        if nobody is None:
            nobody = self._by_number[_NOBODY] = Consumer(b"", _NOBODY, 0, self._meter)
        self.assign(entry_id, nobody, self._next_release, deliveries)
        self._next_release += 1

    def released_count(self) -> i64:
        nobody = self._by_number.get(_NOBODY)
        return i64(0) if nobody is None else nobody.ids.count

    def released(self) -> list[PendingEntry]:
        """The released entries, in order of release."""
        entries: list[PendingEntry] = []
        nobody = self._by_number.get(_NOBODY)
        pending = None if nobody is None else self.first_pending(zero_id(), nobody)
        while pending is not None:
            entries.append(pending)
            pending = self.pending_after(pending.id, nobody)
        return sorted(entries, key=_time_of)

    def longest_idle(self, count: i64) -> list[PendingEntry]:
        """Up to `count` pending entries: released ones first, and then by time of delivery."""
        by_time = self._by_time
        if by_time is None:
            by_time = self._build_time_index()
        raw_ids = by_time.records(0, min(count, by_time.size())).members()
        entries = [self._unpack(raw_id) for raw_id in raw_ids]
        return [entry for entry in entries if entry is not None]

    def pass_over(self, entry_id: StreamId) -> None:
        """Leave an entry out of `longest_idle` from now on."""
        by_time = self._by_time
        if by_time is not None:
            self._meter.used -= by_time.footprint()
            by_time.remove(pack_id(entry_id))
            self._meter.used += by_time.footprint()

    def copy(self, meter: Meter) -> "Group":
        twin = Group(self.name, self.last_id, self.entries_read, meter)
        twin._next_number = self._next_number
        twin._records.copy_from(self._records)
        for consumer in self.consumers.values():
            other = Consumer(consumer.name, consumer.number, consumer.seen_time, meter)
            other.active_time = consumer.active_time
            other.ids.copy_from(consumer.ids)
            twin._enrol(other)
        twin._next_release = self._next_release
        if _NOBODY in self._by_number:
            twin._by_number[_NOBODY] = Consumer(b"", _NOBODY, 0, meter)
            twin._by_number[_NOBODY].ids.copy_from(self._by_number[_NOBODY].ids)
        if self._by_time is not None:
            twin._by_time = self._by_time.clone()
            meter.used += twin._by_time.footprint()
        return twin

    def free_part(self) -> bool:
        """Free part of a discarded group. True once its stream's meter no longer counts it."""
        if not self._records.chunks.free_part():
            return False
        nobody = self._by_number.get(_NOBODY)
        if nobody is not None and not nobody.ids.chunks.free_part():
            return False
        self._by_number.clear()
        if not self._free_time_index():
            return False
        if self.consumers:
            name, consumer = self.consumers.popitem()
            if consumer.ids.chunks.free_part():
                self._meter.used -= _CONSUMER_OVERHEAD + len(name)
            else:
                self.consumers[name] = consumer
            return False
        self._meter.used -= _GROUP_OVERHEAD + len(self.name)
        return True

    def _build_time_index(self) -> SortedSet:
        by_time = self._by_time = SortedSet(DEFAULT_LIMITS)
        self._meter.used += by_time.footprint()
        pending = self.first_pending(zero_id())
        while pending is not None:
            self._index_time(pack_id(pending.id), pending.time)
            pending = self.pending_after(pending.id)
        return by_time

    def _index_time(self, raw_id: bytes, time: i64) -> None:
        by_time = self._by_time
        assert by_time is not None
        self._meter.used -= by_time.footprint()
        by_time.put(raw_id, float(time))
        self._meter.used += by_time.footprint()

    def _free_time_index(self) -> bool:
        by_time = self._by_time
        if by_time is None:
            return True
        self._meter.used -= by_time.footprint()
        if by_time.free_part():
            self._by_time = None
            return True
        self._meter.used += by_time.footprint()
        return False

    def _enrol(self, consumer: Consumer) -> None:
        self.consumers[consumer.name] = self._by_number[consumer.number] = consumer
        self._meter.used += _CONSUMER_OVERHEAD + len(consumer.name)

    def _index_of(self, consumer: Consumer | None) -> IdIndex:
        return self._records if consumer is None else consumer.ids

    def _owner(self, record: bytes) -> Consumer:
        return self._by_number[read_i64_le(record, _CONSUMER_AT)]

    def _unpack(self, record: bytes | None) -> PendingEntry | None:
        if record is None:
            return None
        if len(record) == RAW_ID_SIZE:
            return self.pending(raw_id_at(record, 0))
        return PendingEntry(record, self._owner(record))


def _time_of(pending: PendingEntry) -> int:
    return pending.time

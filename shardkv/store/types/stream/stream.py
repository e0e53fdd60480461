"""A stream: its entries, its groups, and the counters from which a group's lag follows."""

from typing import Final, cast, final

from mypy_extensions import i64

from shardkv.protocol.numbers import INT64_MAX
from shardkv.store.compression.parts import CompressedParts
from shardkv.store.compression.recoder import Recoder
from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.types.stream.chunks import Meter
from shardkv.store.types.stream.entries import Entries
from shardkv.store.types.stream.groups import UNKNOWN, Group
from shardkv.store.types.stream.id import StreamId, before, zero_id
from shardkv.store.types.stream.producers import Producers
from shardkv.store.value import STREAM, Value

_OVERHEAD: Final = 720


def one_more(counter: i64) -> i64:
    """Add one without overflowing, since clients can set a stream's counters to any value."""
    return counter if counter == INT64_MAX else counter + 1


@final
class Stream(Value):
    def __init__(self, limits: Limits) -> None:
        super().__init__(STREAM, limits)
        self._meter = Meter()
        self.entries = Entries(self._meter)
        self.groups: dict[bytes, Group] = {}
        self.last_id = zero_id()  # New entries must have greater ids.
        self.max_deleted_id = zero_id()  # Trimming does not change it.
        self.entries_added: i64 = 0
        self.producers: Producers | None = None

    def size(self) -> i64:
        return self.entries.length

    def footprint(self) -> i64:
        return _OVERHEAD + self._meter.used

    def encoding(self) -> bytes:
        return b"stream"

    def is_gone(self) -> bool:
        return False

    def clone(self) -> "Stream":
        twin = Stream(self.limits)
        twin.entries.chunks.copy_from(self.entries.chunks)
        twin.parts = twin.entries.chunks.parts
        twin.entries.length = self.entries.length
        twin.groups = {name: group.copy(twin._meter) for name, group in self.groups.items()}
        twin.last_id = self.last_id
        twin.max_deleted_id = self.max_deleted_id
        twin.entries_added = self.entries_added
        if self.producers is not None:
            twin.producers = self.producers.copy(twin._meter)
        return twin

    def has_parts(self) -> bool:
        return True

    def use_parts(self, parts: CompressedParts) -> None:
        self.parts = self.entries.chunks.parts = parts

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        return self.entries.chunks.recode(cursor, recoder)

    def free_part(self) -> bool:
        if not self.entries.chunks.free_part():
            return False
        if self.producers is not None and not self.producers.free_part():
            return False
        if self.groups:
            name, group = self.groups.popitem()
            if not group.free_part():
                self.groups[name] = group
        return not self.groups

    def add(self, entry_id: StreamId, items: list[bytes], start: i64 = 0) -> None:
        """The names and values are `items[start:]`. The id must be above `last_id`."""
        self.entries.append(entry_id, items, start, self.limits)
        self.last_id = entry_id
        self.entries_added = one_more(self.entries_added)

    def delete(self, entry_id: StreamId) -> bool:
        if not self.entries.delete(entry_id):
            return False
        if before(self.max_deleted_id, entry_id):
            self.max_deleted_id = entry_id
        return True

    def producers_or_new(self) -> Producers:
        if self.producers is None:
            self.producers = Producers(self._meter)
        return self.producers

    def has_redis_8_state(self) -> bool:
        """Whether it has producers' records or settings, or entries that XNACK released."""
        if self.producers is not None and self.producers.has_state():
            return True
        return any(group.released_count() for group in self.groups.values())

    def add_group(self, name: bytes, last_id: StreamId, entries_read: i64) -> Group:
        group = self.groups[name] = Group(name, last_id, entries_read, self._meter)
        return group

    def remove_group(self, name: bytes) -> bool:
        group = self.groups.pop(name, None)
        if group is None:
            return False
        while not group.free_part():
            pass
        return True

    def sorted_groups(self) -> list[Group]:
        return [self.groups[name] for name in sorted(self.groups)]

    def advance(self, group: Group, entry_id: StreamId) -> None:
        """Record that the group's next entry has been delivered."""
        if self._counts_truly(group):
            group.entries_read = one_more(group.entries_read)
        elif self.entries_added:
            group.entries_read = self.position_of(entry_id)
        group.last_id = entry_id

    def lag(self, group: Group) -> int | None:
        """How many entries have yet to be delivered to the group, if that can be known."""
        if self.size() == 0:
            return 0
        first_id = self.entries.first_id()
        if before(group.last_id, first_id) and before(self.max_deleted_id, first_id):
            return self.size()
        read = group.entries_read if self._counts_truly(group) else self.position_of(group.last_id)
        return None if read == UNKNOWN else self.entries_added - read

    def position_of(self, entry_id: StreamId) -> i64:
        """How many entries were ever added up to this id, or UNKNOWN."""
        if self.entries_added == 0:
            return 0
        if before(self.last_id, entry_id):
            return UNKNOWN
        if self.size() == 0 or entry_id == self.last_id:
            return self.entries_added
        first_id = self.entries.first_id()
        if not before(self.max_deleted_id, first_id) or before(first_id, entry_id):
            return UNKNOWN
        if entry_id != zero_id() and before(entry_id, self.max_deleted_id):
            return UNKNOWN
        return self.entries_added - self.size() + (1 if entry_id == first_id else 0)

    def _counts_truly(self, group: Group) -> bool:
        """Whether `entries_read` is known, and no undelivered entry was deleted or trimmed."""
        return (
            group.entries_read != UNKNOWN
            and not before(group.last_id, self.entries.first_id())
            and before(self.max_deleted_id, group.last_id)
        )


def find_stream(db: Database, key: bytes) -> Stream | None:
    content = db.find(key, STREAM)
    return None if content is None else cast(Stream, content)


def stream_or_new(db: Database, key: bytes) -> Stream:
    stream = find_stream(db, key)
    return Stream(db.limits) if stream is None else stream

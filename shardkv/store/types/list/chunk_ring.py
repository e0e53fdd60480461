"""The chunks of a list, in a ring buffer, each with a count of its items.

A chunk is either several short items, packed, or one long item. A long item is kept as the client
sent it, and is never copied. Either kind may be held compressed, until it is next changed.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i16, i64, mypyc_attr

from shardkv.store.compression.parts import NO_PARTS, size_of
from shardkv.store.compression.recoder import Recoder
from shardkv.store.types.packed import skip, splice
from shardkv.store.value import BYTES_OVERHEAD

BARE: Final = 0  # The count that marks a chunk as one long item, not packed.
LONG_ITEM: Final = 768  # From this length on, an object's header is a small overhead.
CHUNK_ITEMS: Final = 128
CHUNK_BYTES: Final = 4096

_COMPRESSED: Final = 0x100  # A flag beside the count.
_COUNT_MASK: Final = 0xFF
_NO_RING: Final[list[bytes]] = []
_RING_OVERHEAD: Final = 130
_SMALL_RING: Final = 16


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class ChunkRing:
    """The ring is allocated only once there is a second chunk. A count must fit in a byte."""

    def __init__(self) -> None:
        self.length: i64 = 0
        self.total_bytes: i64 = 0  # As if none were compressed.
        self.parts = NO_PARTS
        self._capacity: i64 = 1
        self._first: i64 = 0
        self._ring = _NO_RING  # Free slots hold b"".
        self._counts = vec[i16]()
        self._only = b""
        self._only_count: i64 = 0

    def data(self, index: i64) -> bytes:
        data = self._stored(index)
        return self.parts.expand_chunk(data) if self._is_compressed(index) else data

    def size(self, index: i64) -> i64:
        data = self._stored(index)
        return size_of(data) if self._is_compressed(index) else i64(len(data))

    def count(self, index: i64) -> i64:
        return self._flagged_count(index) & _COUNT_MASK

    def nth(self, nth: i64, left: bool) -> i64:
        return nth if left else self.length - 1 - nth

    def items_in(self, index: i64) -> i64:
        count = self.count(index)
        return i64(1) if count == BARE else count

    def seek(self, distance: i64, left: bool) -> tuple[i64, i64]:
        """Find the item that is `distance` items from one end.

        Returns how many whole chunks come before it, and how many items of its own chunk.
        """
        if self._capacity == 1:
            return 0, distance
        counts = self._counts
        last = self._capacity - 1
        slot = self._slot(i64(0) if left else self.length - 1)
        step = i64(1) if left else i64(-1)
        passed: i64 = 0
        while True:
            count = max(i64(counts[slot]) & _COUNT_MASK, i64(1))
            if distance < count:
                return passed, distance
            distance -= count
            passed += 1
            slot += step
            if slot < 0:
                slot = last
            elif slot > last:
                slot = 0

    def put(self, index: i64, data: bytes, count: i64) -> None:
        old = self._stored(index)
        size: i64 = len(old)
        if self._is_compressed(index):
            size = size_of(old)
            self.parts.remove(old, size - len(old))
        self.total_bytes += i64(len(data)) - size
        self._store(index, data, count)

    def copy_chunk(self, source: i64, target: i64) -> None:
        """The copy of a compressed chunk is compressed too."""
        if source == target:
            return
        data = self._stored(source)
        self.put(target, data, self._flagged_count(source))
        if self._is_compressed(source):
            self.parts.add(data, size_of(data) - len(data))
            self.total_bytes += size_of(data) - len(data)

    def insert(self, index: i64, data: bytes, count: i64) -> None:
        """Takes time in proportion to the distance from the nearer end, as `remove` does."""
        if self.length == self._capacity:
            self._grow(self._first)
        if index * 2 < self.length:
            self._first = self._slot(self._capacity - 1)
            for at in range(index):
                self._move(at + 1, at)
        else:
            for at in range(self.length, index, -1):
                self._move(at - 1, at)
        self.length += 1
        self.put(index, data, count)

    def remove(self, index: i64, number: i64 = 1) -> None:
        if number == 0:
            return
        for at in range(index, index + number):
            self.put(at, b"", 0)
        self.length -= number
        if index * 2 < self.length:
            for at in range(index - 1, -1, -1):
                self._move(at, at + number)
            self._first = self._slot(number)
        else:
            for at in range(index, self.length):
                self._move(at + number, at)
        if self._capacity > _SMALL_RING and self.length * 3 < self._capacity:
            self._grow(self._drop_free_slots())

    def insert_item(self, index: i64, item: bytes) -> None:
        if len(item) >= LONG_ITEM:
            self.insert(index, item, BARE)
        else:
            self.insert(index, splice(b"", 0, 0, item), 1)

    def insert_and_join(self, index: i64, item: bytes) -> None:
        self.insert_item(index, item)
        for before in range(index + 1, index - 3, -1):
            self.join(before)

    def split(self, index: i64, ordinal: i64) -> i64:
        """Make a chunk start `ordinal` items into this one, and return the index of that chunk."""
        if ordinal == 0:
            return index
        count = self.count(index)
        if ordinal < count:
            data = self.data(index)
            cut = skip(data, 0, ordinal)
            self.put(index, data[:cut], ordinal)
            self.insert(index + 1, data[cut:], count - ordinal)
        return index + 1

    def join(self, index: i64) -> None:
        """Merge this chunk with the next, if both exist and their items fit in one."""
        if index >= 0 and index + 1 < self.length and self.absorb(index, index + 1):
            self.remove(index + 1)

    def absorb(self, index: i64, other: i64) -> bool:
        """Copy another chunk's items into this one, keeping their order.

        False if they do not fit.
        """
        count = self.count(index)
        other_count = self.count(other)
        if count == BARE or other_count == BARE or count + other_count > CHUNK_ITEMS:
            return False
        if self.size(index) + self.size(other) > CHUNK_BYTES:
            return False
        data = self.data(index)
        added = self.data(other)
        self.put(index, data + added if index < other else added + data, count + other_count)
        return True

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        index, stop = recoder.chunks_between(cursor, self.length)
        while index < stop and recoder.effort_left > 0:
            flagged = self._flagged_count(index)
            other = recoder.recode_chunk(self._stored(index), flagged >= _COMPRESSED, self.parts)
            if other is not None:
                self._store(index, other, flagged ^ _COMPRESSED)
            index += 1
        return index if index < stop else i64(0)

    def footprint(self) -> i64:
        ring = i64(0) if self._capacity == 1 else _RING_OVERHEAD + 10 * self._capacity
        return self.total_bytes - self.parts.saved + self.length * BYTES_OVERHEAD + ring

    def copy(self) -> "ChunkRing":
        twin = ChunkRing()
        twin.length = self.length
        twin.total_bytes = self.total_bytes
        twin.parts = self.parts.clone()
        twin._capacity = self._capacity
        twin._first = self._first
        twin._only = self._only
        twin._only_count = self._only_count
        if self._capacity > 1:
            twin._ring = self._ring.copy()
            twin._counts = self._counts[:]
        return twin

    def _stored(self, index: i64) -> bytes:
        return self._only if self._capacity == 1 else self._ring[self._slot(index)]

    def _flagged_count(self, index: i64) -> i64:
        return self._only_count if self._capacity == 1 else i64(self._counts[self._slot(index)])

    def _is_compressed(self, index: i64) -> bool:
        return self.parts.count > 0 and self._flagged_count(index) >= _COMPRESSED

    def _store(self, index: i64, data: bytes, flagged_count: i64) -> None:
        if self._capacity == 1:
            self._only = data
            self._only_count = flagged_count
        else:
            slot = self._slot(index)
            self._ring[slot] = data
            self._counts[slot] = i16(flagged_count)

    def _slot(self, index: i64) -> i64:
        slot = self._first + index
        return slot if slot < self._capacity else slot - self._capacity

    def _move(self, source: i64, free: i64) -> None:
        source = self._slot(source)
        free = self._slot(free)
        self._ring[free] = self._ring[source]
        self._counts[free] = self._counts[source]
        self._ring[source] = b""
        self._counts[source] = 0

    def _grow(self, first: i64) -> None:
        """Add free slots where a full ring's ends meet. The chunks themselves are not copied."""
        if self._ring is _NO_RING:
            self._ring = [self._only, b"", b"", b""]
            self._only = b""
        else:
            extra = self.length // 2 + 4
            self._ring[first:first] = [b""] * extra
            first = first + extra if self.length else i64(0)
        capacity: i64 = len(self._ring)
        counts = vec[i16]([0] * capacity)
        for index in range(self.length):
            slot = first + index
            counts[slot if slot < capacity else slot - capacity] = i16(self._flagged_count(index))
        self._counts = counts
        self._first = first
        self._capacity = capacity

    def _drop_free_slots(self) -> i64:
        """Shrink the ring to its chunks, and return the slot of the first one."""
        end = self._first + self.length
        start = max(end - self._capacity, i64(0))
        del self._ring[end:], self._ring[start : self._first]
        return start

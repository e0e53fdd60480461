"""A double-ended sequence of bytes objects, each with a count of what it holds."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.value import BYTES_OVERHEAD

_NO_RING: Final[list[bytes]] = []
_NO_COUNTS: Final = bytearray()
_RING_OVERHEAD: Final = 130
_SMALL_RING: Final = 16


@final
class Pieces:
    """A ring, which is only made once there is a second piece. Counts are below 256."""

    def __init__(self) -> None:
        self.length: i64 = 0
        self.total_bytes: i64 = 0
        self._capacity: i64 = 1
        self._first: i64 = 0
        self._ring = _NO_RING  # free slots hold b""
        self._counts = _NO_COUNTS
        self._only = b""
        self._only_count: i64 = 0

    def data(self, index: i64) -> bytes:
        return self._only if self._capacity == 1 else self._ring[self._slot(index)]

    def count(self, index: i64) -> i64:
        return self._only_count if self._capacity == 1 else self._counts[self._slot(index)]

    def put(self, index: i64, data: bytes, count: i64) -> None:
        self.total_bytes += len(data) - len(self.data(index))
        if self._capacity == 1:
            self._only = data
            self._only_count = count
        else:
            slot = self._slot(index)
            self._ring[slot] = data
            self._counts[slot] = count

    def insert(self, index: i64, data: bytes, count: i64) -> None:
        """Takes time in proportion to the distance from the nearer end, as `remove` does."""
        if self.length == self._capacity:
            self._grow()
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
            self._drop_free_slots()
            self._grow()

    def footprint(self) -> i64:
        ring = i64(0) if self._capacity == 1 else _RING_OVERHEAD + 9 * self._capacity
        return self.total_bytes + self.length * BYTES_OVERHEAD + ring

    def copy(self) -> "Pieces":
        twin = Pieces()
        twin.length = self.length
        twin.total_bytes = self.total_bytes
        twin._capacity = self._capacity
        twin._first = self._first
        twin._only = self._only
        twin._only_count = self._only_count
        if self._capacity > 1:
            twin._ring = self._ring.copy()
            twin._counts = bytearray(self._counts)
        return twin

    def _slot(self, index: i64) -> i64:
        slot = self._first + index
        return slot if slot < self._capacity else slot - self._capacity

    def _move(self, source: i64, free: i64) -> None:
        source = self._slot(source)
        free = self._slot(free)
        self._ring[free] = self._ring[source]
        self._counts[free] = self._counts[source]
        self._ring[source] = b""

    def _grow(self) -> None:
        """Open free slots where a full ring's ends meet. The pieces themselves are not touched."""
        if self._ring is _NO_RING:
            self._ring = [self._only, b"", b"", b""]
            self._counts = bytearray(b"\0\0\0\0")
            self._counts[0] = self._only_count
            self._only = b""
        else:
            first = self._first
            extra = self.length // 2 + 4
            self._ring[first:first] = [b""] * extra
            self._counts[first:first] = b"\0" * extra
            self._first = first + extra if self.length else i64(0)
        self._capacity = len(self._ring)

    def _drop_free_slots(self) -> None:
        end = self._first + self.length
        start = max(end - self._capacity, i64(0))
        del self._ring[end:], self._ring[start : self._first]
        del self._counts[end:], self._counts[start : self._first]
        self._first = start

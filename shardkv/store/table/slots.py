"""The objects that are too large for a table's records, which refer to them by number.

Their total memory, or weight, is kept up to date here.
"""

from typing import Final, cast, final

from librt.vecs import append, pop, vec
from mypy_extensions import i32, i64

from shardkv.store.compression.parts import NO_PARTS
from shardkv.store.value import BYTES_OVERHEAD, NEVER, Value

_BYTES_FREED_AT_ONCE: Final = 1 << 20
_PARTS_OVERHEAD: Final = 288


def free_batch_size(left: i64) -> i64:
    """How many objects to free in one step, when so many are left.

    Batches shrink towards the end, where each object may empty an arena, which is slow to unmap.
    """
    return min(16 + (left >> 6), i64(512))


def weight_of(content: bytes | Value) -> i64:
    return i64(len(content)) + BYTES_OVERHEAD if isinstance(content, bytes) else content.charged


@final
class Slots:
    def __init__(self) -> None:
        self.weight: i64 = 0
        self.saved: i64 = 0  # By compression within the values.
        self.timed_values: i64 = 0  # How many of the values have fields with deadlines.
        # A free slot holds None. The type is `object` because compiled code checks a union at each
        # use.
        self._contents: list[object] = []
        # A list would hold int objects, which keep arenas from being freed.
        self._free = vec[i32]()

    def get(self, slot: i64) -> bytes | Value:
        return cast(bytes | Value, self._contents[slot])

    def holds(self, slot: i64, value: Value) -> bool:
        return self._contents[slot] is value

    def prefetch(self, slots: vec[i64], count: i64) -> i64:
        """Bring the start of some contents into the CPU's cache. The result means nothing."""
        total: i64 = 0
        for at in range(count):
            total += weight_of(self.get(slots[at]))
        for at in range(count):
            content = self.get(slots[at])
            if not isinstance(content, bytes):
                total += content.footprint()  # That reads the length of the data that it refers to.
        return total

    def occupy(self, content: bytes | Value) -> i64:
        if len(self._free):
            self._free, number = pop(self._free)
            slot = i64(number)
        else:
            slot = len(self._contents)
            self._contents.append(None)
        self._fill(slot, content)
        return slot

    def refill(self, slot: i64, content: bytes | Value) -> None:
        self._forget(slot)
        self._fill(slot, content)

    def reweigh(self, value: Value) -> None:
        """Update the totals after an edit to a value that is in a slot."""
        self._discount(value)
        self._count(value)

    def vacate(self, slot: i64) -> None:
        self._forget(slot)
        if len(self._free) + 1 == len(self._contents):
            self._contents = []
            self._free = vec[i32]()
        else:
            self._contents[slot] = None
            self._free = append(self._free, i32(slot))

    def clone(self) -> "Slots":
        """A copy. The slots must hold only bytes."""
        twin = Slots()
        twin.weight = self.weight
        twin._contents = self._contents.copy()
        twin._free = self._free[:]
        return twin

    def free_part(self, values: list[Value]) -> bool:
        """Empty some slots, appending their Values to `values`. True once none is left."""
        count = min(free_batch_size(len(self._contents)), i64(len(self._contents)))
        dropped: i64 = 0
        while count and dropped < _BYTES_FREED_AT_ONCE:
            count -= 1
            content = self._contents.pop()
            if isinstance(content, bytes):
                dropped += len(content)
            elif isinstance(content, Value):
                content.stored = False
                values.append(content)
        return not self._contents

    def _fill(self, slot: i64, content: bytes | Value) -> None:
        if isinstance(content, bytes):
            self.weight += weight_of(content)
        else:
            self._count(content)
        self._contents[slot] = content

    def _forget(self, slot: i64) -> None:
        content = self.get(slot)
        if isinstance(content, bytes):
            self.weight -= weight_of(content)
        else:
            self._discount(content)

    def _count(self, value: Value) -> None:
        value.stored = True
        value.charged = value.footprint()
        value.timed = value.next_deadline() != NEVER
        parts = value.parts
        if parts is not NO_PARTS:
            value.charged += _PARTS_OVERHEAD
            parts.counted = parts.saved - _PARTS_OVERHEAD
            self.saved += parts.counted
        self.weight += value.charged
        if value.timed:
            self.timed_values += 1

    def _discount(self, value: Value) -> None:
        value.stored = False
        self.weight -= value.charged
        self.saved -= value.parts.counted
        if value.timed:
            self.timed_values -= 1

"""Finds the buckets of a table that hold an expired key or field.

Indexing buckets rather than keys costs under two bytes a key, however often deadlines change.
"""

from typing import Final, final

from librt.random import randrange
from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.value import NEVER

_BITS: Final = 5
_FAN: Final = 32


@final
class _DeadlineNode:
    """For each child, it has a time no later than any deadline below that child.

    The children of a leaf are buckets.
    """

    def __init__(self, shift: i64) -> None:
        self.shift = shift
        self.earliest = vec[i64]([NEVER] * _FAN)
        self.children: list[_DeadlineNode | None] = [None] * _FAN if shift else []

    def least(self) -> i64:
        least: i64 = NEVER
        for deadline in self.earliest:
            least = min(least, deadline)
        return least

    def first_due(self, now: i64, start: i64) -> i64:
        for step in range(i64(_FAN)):
            slot = (start + step) & (_FAN - 1)
            if self.earliest[slot] >= now:
                continue
            if self.shift == 0:
                return slot
            child = self.children[slot]
            assert child is not None
            below = child.first_due(now, randrange(_FAN) if start else i64(0))
            if below >= 0:
                return slot << self.shift | below
            self.earliest[slot] = child.least()
        return -1

    def clone(self) -> "_DeadlineNode":
        twin = _DeadlineNode(self.shift)
        twin.earliest = self.earliest[:]
        twin.children = [child.clone() if child else None for child in self.children]
        return twin


@final
class DeadlineIndex:
    """A radix tree over bucket numbers, with a lower bound on the deadlines in each bucket.

    Removing or extending a deadline leaves the bound too early. It is corrected when it falls due.
    """

    def __init__(self) -> None:
        self._root = _DeadlineNode(0)
        self.floor: i64 = NEVER  # It is cheaper to read than `earliest`, and may be earlier.
        self._prefetched: i64 = 0  # It is stored only so that the C compiler keeps the reads.

    def lower(self, bucket: i64, deadline: i64) -> None:
        leaf = self._leaf(bucket, deadline)
        slot = bucket & (_FAN - 1)
        leaf.earliest[slot] = min(leaf.earliest[slot], deadline)

    def assign(self, bucket: i64, deadline: i64) -> None:
        leaf = self._leaf(bucket, deadline)
        leaf.earliest[bucket & (_FAN - 1)] = deadline

    def bound(self, bucket: i64) -> i64:
        node: _DeadlineNode | None = self._root
        if bucket >> self._root.shift >= _FAN:
            return NEVER
        while node is not None and node.shift:
            node = node.children[(bucket >> node.shift) & (_FAN - 1)]
        return i64(NEVER) if node is None else node.earliest[bucket & (_FAN - 1)]

    def prefetch(self, buckets: vec[i64], count: i64) -> None:
        """Bring the bounds of the first `count` buckets into the CPU's cache."""
        for at in range(count):
            self._prefetched ^= self.bound(buckets[at])

    def earliest(self) -> i64:
        self.floor = self._root.least()
        return self.floor

    def first_due(self, now: i64) -> i64:
        """A bucket that may hold a deadline before `now`, or -1."""
        return self._root.first_due(now, 0)

    def any_due(self, now: i64) -> i64:
        """Like `first_due`, but the bucket is chosen at random."""
        return self._root.first_due(now, _FAN + randrange(_FAN))

    def clone(self) -> "DeadlineIndex":
        twin = DeadlineIndex()
        twin._root = self._root.clone()
        twin.floor = self.floor
        return twin

    def _leaf(self, bucket: i64, deadline: i64) -> _DeadlineNode:
        """The bucket's leaf, with the bounds above it lowered to `deadline`."""
        self.floor = min(self.floor, deadline)
        while bucket >> self._root.shift >= _FAN:
            taller = _DeadlineNode(self._root.shift + _BITS)
            taller.children[0] = self._root
            taller.earliest[0] = self._root.least()
            self._root = taller
        node = self._root
        while node.shift:
            slot = (bucket >> node.shift) & (_FAN - 1)
            node.earliest[slot] = min(node.earliest[slot], deadline)
            child = node.children[slot]
            if child is None:
                child = _DeadlineNode(node.shift - _BITS)
                node.children[slot] = child
            node = child
        return node

"""Checks whether packed items from a file can be a small collection as they stand."""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.table.hashing import hash_of
from shardkv.store.types.packed import bounds

_SLOTS: Final = 2048
_MOST_MEMBERS: Final = 1024
_LAST_ROUND: Final = (1 << 31) - 1


@final
class _SeenCodes:
    """A set of hash codes that is emptied in constant time."""

    def __init__(self) -> None:
        # A slot has a code in its low half. It is free unless its high half is this round's number.
        self._slots = vec[i64]([0] * _SLOTS)
        self._round: i64 = 0

    def clear(self) -> None:
        if self._round == _LAST_ROUND:
            self._slots = vec[i64]([0] * _SLOTS)
            self._round = 0
        self._round += 1

    def add(self, code: i64) -> bool:
        """False if it was there already."""
        entry = self._round << 32 | code
        at = code & (_SLOTS - 1)
        while self._slots[at] >> 32 == self._round:
            if self._slots[at] == entry:
                return False
            at = (at + 1) & (_SLOTS - 1)
        self._slots[at] = entry
        return True


_seen: Final = _SeenCodes()


def count_if_small(packed: bytes, most: i64, longest: i64, gap: i64, has_values: bool) -> i64:
    """The number of members, or -1 unless they are within the limits and certainly distinct.

    Each member comes after `gap` bytes and, with `has_values`, before another item. Only hash codes
    are compared, so -1 proves nothing: the caller must then add the members one by one.
    """
    seen = _seen
    seen.clear()
    most = min(most, i64(_MOST_MEMBERS))
    size: i64 = len(packed)
    count: i64 = 0
    at: i64 = 0
    while at < size:
        start, at = bounds(packed, at + gap)
        if count >= most or at - start > longest:
            return -1
        if not seen.add(hash_of(packed, start, at - start)):
            return -1
        if has_values:
            if at == size:
                return -1
            start, at = bounds(packed, at)
            if at - start > longest:
                return -1
        count += 1
    return count

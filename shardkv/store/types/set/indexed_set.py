"""A temporary set that numbers its members in insertion order."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.table.hashing import hash_of


@final
class IndexedSet:
    """It does the job of a dict, but allocates no objects for hash codes and numbers."""

    def __init__(self, expected: i64) -> None:
        self.members: list[bytes] = []
        slots: i64 = 4
        while slots < expected * 2:
            slots *= 2
        # A slot has a member's hash code in its high half, and its number plus one in its low half.
        # Zero is a free slot.
        self._slots = vec[i64]([0] * slots)

    def add_or_find(self, member: bytes) -> i64:
        """Return the member's index in `members`, appending it if it is new."""
        slots = self._slots
        mask: i64 = len(slots) - 1
        code = hash_of(member, 0, len(member)) >> 1
        at = code & mask
        while slots[at]:
            number = (slots[at] & 0xFFFFFFFF) - 1
            if slots[at] >> 32 == code and self.members[number] == member:
                return number
            at = (at + 1) & mask
        number = len(self.members)
        slots[at] = code << 32 | number + 1
        self.members.append(member)
        if number * 2 > mask:
            self._grow()
        return number

    def _grow(self) -> None:
        slots = vec[i64]([0] * (len(self._slots) * 2))
        mask: i64 = len(slots) - 1
        for entry in self._slots:
            if entry:
                at = entry >> 32 & mask
                while slots[at]:
                    at = (at + 1) & mask
                slots[at] = entry
        self._slots = slots


def distinct(members: list[bytes]) -> list[bytes]:
    indexed = IndexedSet(len(members))
    for member in members:
        indexed.add_or_find(member)
    return indexed.members

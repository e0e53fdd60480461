"""Numbering distinct members in order of arrival, for the length of one command."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.table.hashing import hash_of


@final
class IndexedSet:
    """Does the job of a dict, but makes no objects of hashes and numbers."""

    def __init__(self, expected: i64) -> None:
        self.members: list[bytes] = []
        slots: i64 = 4
        while slots < expected * 2:
            slots *= 2
        # A member's hash code above its number plus one; zero is a free slot.
        self._slots = vec[i64]([0] * slots)

    def add_or_find(self, member: bytes) -> i64:
        """A member's number, which for a new one is the count of those before it."""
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

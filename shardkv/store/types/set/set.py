"""Sets. A small one is an intset, or packed members in insertion order; a large one is a table."""

from typing import Final, cast, final

from librt.random import randrange
from librt.vecs import vec
from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.numbers import as_int, format_int
from shardkv.store.database import Database
from shardkv.store.limits import Limits
from shardkv.store.prefetch import AHEAD, prefetch_keys
from shardkv.store.scan import scan_table
from shardkv.store.table.bulk_load import table_of_keys
from shardkv.store.table.table import Table
from shardkv.store.types.listing import CHUNK_ITEMS, list_packed, list_table
from shardkv.store.types.packed import count_items, find_item, item_at, pack, skip, splice, unpack
from shardkv.store.types.set.indexed_set import distinct
from shardkv.store.types.set.intset import (
    EMPTY_INTSET,
    count_numbers,
    insert_number,
    is_ascending,
    is_intset,
    locate_number,
    merge_numbers,
    number_at,
    pack_numbers,
    remove_rank,
    spell_numbers,
    unpack_numbers,
)
from shardkv.store.types.survey import count_if_small
from shardkv.store.value import BYTES_OVERHEAD, EVERYTHING, SET, Value

_OBJECT_OVERHEAD: Final = 88
_TABLE_OVERHEAD: Final = 400
_FEW: Final = 8  # For more members than this, repacking once is faster than an edit for each.
_UNCOUNTED: Final = -1


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Set(Value):
    def __init__(self, limits: Limits, packed: bytes = b"") -> None:
        super().__init__(SET, limits)
        self._packed = packed if len(packed) else EMPTY_INTSET
        self._count: i64 = _UNCOUNTED  # It serves only packed members, and not an intset.
        self._table: Table | None = None

    # Reading

    def size(self) -> i64:
        if self._table is not None:
            return self._table.count
        if is_intset(self._packed):
            return count_numbers(self._packed)
        if self._count == _UNCOUNTED:
            self._count = count_items(self._packed)
        return self._count

    def has(self, member: bytes) -> bool:
        if self._table is not None:
            return self._table.find(member)
        if is_intset(self._packed):
            number = as_int(member)
            return number is not None and locate_number(self._packed, number)[1]
        return find_item(self._packed, member) >= 0

    def members(self) -> list[bytes]:
        if self._table is not None:
            members: list[bytes] = []
            list_table(self._table, 0, EVERYTHING, members, False)
            return members
        if is_intset(self._packed):
            return spell_numbers(self._packed, 0, self.size())
        return unpack(self._packed)

    def random_member(self) -> bytes:
        if self._table is not None:
            self._table.sample()
            return self._table.key()
        rank = randrange(self.size())
        if is_intset(self._packed):
            return format_int(number_at(self._packed, rank))
        return item_at(self._packed, skip(self._packed, 0, rank))

    def chunk(self, cursor: i64, out: list[bytes]) -> i64:
        if self._table is not None:
            return list_table(self._table, cursor, CHUNK_ITEMS, out, False)
        if not is_intset(self._packed):
            return list_packed(self._packed, cursor, out)
        end = min(cursor + CHUNK_ITEMS, self.size())
        out.extend(spell_numbers(self._packed, cursor, end))
        return end if end < self.size() else i64(0)

    def scan(self, cursor: i64, count: i64, out: list[bytes]) -> i64:
        """One step of SSCAN. A small set comes whole."""
        if self._table is not None:
            return scan_table(self._table, cursor, count, out, False)
        out.extend(self.members())
        return 0

    # Editing

    def reserve(self, count: i64) -> None:
        """Prepare an empty set for so many members."""
        if self._exceeds_limits(count):
            self._spread([], count)

    def adopt(self, packed: bytes) -> bool:
        """Give an empty set these packed members. False if they need `add_all` instead."""
        # A set that starts with a number starts as an intset.
        if self._table is not None or len(packed) == 0 or as_int(item_at(packed, 0)) is not None:
            return False
        count = count_if_small(packed, self.limits.set_entries, self.limits.set_value, 0, False)
        if count < 0:
            return False
        self._packed = packed
        self._count = count
        return True

    def adopt_intset(self, intset: bytes) -> bool:
        """Like `adopt`, for numbers that have not been checked."""
        if count_numbers(intset) > self.limits.intset_entries or not is_ascending(intset):
            return False
        self._packed = intset
        return True

    def add(self, member: bytes) -> bool:
        if self._table is not None:
            return not self._table.find(member) and self._table.put(member, b"")
        packed = self._packed
        size = self.size()
        if is_intset(packed):
            number = as_int(member)
            if number is not None:
                rank, found = locate_number(packed, number)
                if found:
                    return False
                if size < self.limits.intset_entries:
                    self._packed = insert_number(packed, rank, number)
                    return True
            elif size == 0 and self._has_room(0, member):
                self._packed = splice(b"", 0, 0, member)
                self._count = 1
                return True
        elif find_item(packed, member) >= 0:
            return False
        elif self._has_room(size, member):
            self._packed = splice(packed, len(packed), len(packed), member)
            self._count += 1
            return True
        self._merge([member])
        return True

    def add_all(self, members: list[bytes], start: i64 = 0) -> i64:
        """Add `members[start:]`, and return how many were new."""
        before = self.size()
        end: i64 = len(members)
        few = end - start <= _FEW
        if self._table is None and not few:
            self._merge(members[start:])
        else:
            for at in range(start, end):
                if not few and self._table is not None and (at - start) & (AHEAD - 1) == 0:
                    prefetch_keys(self._table, members, at, 1)
                self.add(members[at])
        return self.size() - before

    def remove(self, member: bytes) -> bool:
        if self._table is not None:
            return self._table.remove(member)
        packed = self._packed
        if is_intset(packed):
            number = as_int(member)
            if number is None:
                return False
            rank, found = locate_number(packed, number)
            if found:
                self._packed = remove_rank(packed, rank)
            return found
        at = find_item(packed, member)
        if at < 0:
            return False
        self._count = self.size() - 1
        self._packed = splice(packed, at, skip(packed, at))
        return True

    def remove_all(self, members: list[bytes], start: i64 = 0) -> i64:
        """Remove `members[start:]`, and return how many of them existed."""
        before = self.size()
        end: i64 = len(members)
        if self._table is not None or end - start <= _FEW:
            for at in range(start, end):
                self.remove(members[at])
        elif is_intset(self._packed):
            numbers = {as_int(member) for member in members[start:]}
            kept = [number for number in unpack_numbers(self._packed) if number not in numbers]
            self._packed = pack_numbers(kept)
        else:
            leaving = set(members[start:])
            self._packed = pack([member for member in self.members() if member not in leaving])
            self._count = _UNCOUNTED
        return before - self.size()

    def _merge(self, members: list[bytes]) -> None:
        """Add to a small set in one pass.

        The order is the same as if they were added one by one.
        """
        if is_intset(self._packed):
            numbers = _leading_numbers(members)
            members = members[len(numbers) :]
            if numbers:
                self._packed = merge_numbers(self._packed, pack_numbers(sorted(set(numbers))))
            if numbers and self.size() > self.limits.intset_entries:
                self._spread(distinct(self.members() + members))
                return
        if not members:
            return
        members = distinct(self.members() + members)
        if self._fit_packed(members):
            self._packed = pack(members)
            self._count = len(members)
        else:
            self._spread(members)

    def _exceeds_limits(self, count: i64) -> bool:
        return count > max(self.limits.set_entries, self.limits.intset_entries)

    def _has_room(self, size: i64, member: bytes) -> bool:
        return size < self.limits.set_entries and i64(len(member)) <= self.limits.set_value

    def _fit_packed(self, members: list[bytes]) -> bool:
        longest = self.limits.set_value
        return len(members) <= self.limits.set_entries and all(
            len(member) <= longest for member in members
        )

    def _spread(self, members: list[bytes], room: i64 = 0) -> None:
        self._table = table_of_keys(members, room)
        self._packed = b""

    # The methods of Value

    def footprint(self) -> i64:
        if self._table is not None:
            return _OBJECT_OVERHEAD + _TABLE_OVERHEAD + self._table.footprint()
        return _OBJECT_OVERHEAD + BYTES_OVERHEAD + len(self._packed)

    def clone(self) -> "Set":
        twin = Set(self.limits, self._packed)
        if self._table is not None:
            twin._packed = b""
            twin._table = self._table.clone()
        return twin

    def encoding(self) -> bytes:
        if self._table is not None:
            return b"hashtable"
        return b"intset" if is_intset(self._packed) else b"listpack"

    def inline(self) -> bytes | None:
        return self._packed if self._table is None else None

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        if self._table is not None:
            self._table.prefetch(codes, count)

    def free_part(self) -> bool:
        return self._table is None or self._table.free_part([])


def as_set(limits: Limits, content: bytes | Value) -> Set:
    return Set(limits, content) if isinstance(content, bytes) else cast(Set, content)


def find_set(db: Database, key: bytes) -> Set | None:
    content = db.find(key, SET)
    return None if content is None else as_set(db.limits, content)


def set_or_new(db: Database, key: bytes) -> Set:
    content = db.find(key, SET)
    return Set(db.limits) if content is None else as_set(db.limits, content)


def set_of(limits: Limits, members: list[bytes]) -> Set:
    """Build a set from members that are distinct."""
    result = Set(limits)
    if result._exceeds_limits(len(members)):
        result._spread(members)
    else:
        result.add_all(members)
    return result


def merged_intsets(limits: Limits, sets: list[Set]) -> Set | None:
    """The union of intsets, computed without converting numbers to text.

    None if any of the sets is not an intset, or the union is too large for one.
    """
    merged = EMPTY_INTSET
    for members in sets:
        if not is_intset(members._packed):
            return None
        merged = merge_numbers(merged, members._packed)
        if count_numbers(merged) > limits.intset_entries:
            return None
    return Set(limits, merged)


def in_set_order(limits: Limits, members: list[bytes]) -> list[bytes]:
    """Put distinct members in the order in which a small set of them would list them."""
    if len(members) > limits.intset_entries:
        return members
    count = len(_leading_numbers(members))
    return sorted(members[:count], key=int) + members[count:]


def _leading_numbers(members: list[bytes]) -> list[int]:
    numbers: list[int] = []
    for member in members:
        number = as_int(member)
        if number is None:
            break
        numbers.append(number)
    return numbers

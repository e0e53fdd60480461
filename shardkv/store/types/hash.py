"""Hashes. A small one is packed fields and values in insertion order; a large one is a table."""

from collections.abc import Callable
from typing import Final, cast, final

from librt.random import randrange
from librt.strings import BytesWriter, read_i32_le, write_i32_le
from librt.vecs import vec
from mypy_extensions import i32, i64, mypyc_attr

from shardkv.protocol.reply import Reply
from shardkv.store.compression.parts import CompressedParts
from shardkv.store.compression.recoder import PASSING_EFFORT, SHORTEST_PART, Recoder
from shardkv.store.database import KEEP_DEADLINE, Database
from shardkv.store.limits import DEFAULT_LIMITS, Limits
from shardkv.store.prefetch import AHEAD, prefetch_buckets, prefetch_keys
from shardkv.store.scan import scan_table
from shardkv.store.table.bucket import COMPRESSED_KIND
from shardkv.store.table.table import Table
from shardkv.store.types.listing import CHUNK_ITEMS, list_packed, list_table
from shardkv.store.types.packed import (
    count_items,
    find_item,
    item_at,
    pack,
    skip,
    splice,
    unpack,
    write_as_bulks,
    write_item,
)
from shardkv.store.types.set.indexed_set import IndexedSet
from shardkv.store.value import BYTES_OVERHEAD, EVERYTHING, HASH, NEVER, NO_DEADLINE, Value, due_at

_OBJECT_OVERHEAD: Final = 104
_TABLE_OVERHEAD: Final = 400
_DICT_OVERHEAD: Final = 160
_DEADLINE_OVERHEAD: Final = 120
_FEW: Final = 8  # For more fields than this, unpacking once is faster than a search for each.
_UNCOUNTED: Final = -1


@final
@mypyc_attr(acyclic=True, free_list_len=1)
class Hash(Value):
    def __init__(self, limits: Limits, packed: bytes = b"") -> None:
        super().__init__(HASH, limits)
        self._packed = packed
        self._count: i64 = _UNCOUNTED  # This and `_deadlines` serve only the packed form.
        self._deadlines: dict[bytes, int] | None = None  # By field.
        self._table: Table | None = None
        self._earliest: i64 = NEVER

    # Reading

    def size(self) -> i64:
        if self._table is not None:
            return self._table.count
        if self._count == _UNCOUNTED:
            self._count = count_items(self._packed) >> 1
        return self._count

    def has(self, field: bytes) -> bool:
        if self._table is not None:
            return self._table.find(field)
        return find_item(self._packed, field, 2) >= 0

    def get(self, field: bytes) -> bytes | None:
        if self._table is not None:
            return self._table.data() if self._table.find(field) else None
        at = find_item(self._packed, field, 2)
        return None if at < 0 else item_at(self._packed, skip(self._packed, at))

    def get_all(self, fields: list[bytes]) -> list[bytes | None]:
        # If more fields are asked for than exist, some may repeat. Those should share one copy of
        # the value.
        if len(fields) <= (i64(_FEW * 2) if self._table is None else self._table.count):
            return [self.get(field) for field in fields]
        pairs = self.pairs()
        values = {pairs[at]: pairs[at + 1] for at in range(0, len(pairs), 2)}
        return [values.get(field) for field in fields]

    def pairs(self) -> list[bytes]:
        """Fields and values, alternating."""
        if self._table is None:
            return unpack(self._packed)
        pairs: list[bytes] = []
        list_table(self._table, 0, EVERYTHING, pairs, True)
        return pairs

    def fields(self) -> list[bytes]:
        if self._table is None:
            return unpack(self._packed)[::2]
        fields: list[bytes] = []
        list_table(self._table, 0, EVERYTHING, fields, False)
        return fields

    def random_field(self) -> bytes:
        if self._table is not None:
            self._table.sample()
            return self._table.key()
        return item_at(self._packed, skip(self._packed, 0, randrange(self.size()) * 2))

    def chunk(self, cursor: i64, out: list[bytes]) -> i64:
        if self._table is not None:
            return list_table(self._table, cursor, CHUNK_ITEMS, out, True)
        return list_packed(self._packed, cursor, out)

    def scan(self, cursor: i64, count: i64, out: list[bytes]) -> i64:
        """One step of HSCAN, fields and values alternating. A small hash comes whole."""
        if self._table is not None:
            return scan_table(self._table, cursor, count, out, True)
        out.extend(self.pairs())
        return 0

    def reply_all(self, reply: Reply, with_fields: bool, with_values: bool) -> None:
        """Send the fields, the values or both as bulk strings, after the caller's header."""
        packed = self._packed
        if self._table is None and self._deadlines is None:
            both = with_fields and with_values
            start = i64(0) if with_fields or len(packed) == 0 else skip(packed, 0)
            count = self.size() * 2 if both else self.size()
            write_as_bulks(reply.buffer, packed, start, count, i64(0) if both else i64(1))
        elif not with_values:
            reply.bulks(self.fields())
        else:
            reply.bulks(self.pairs() if with_fields else self.pairs()[1::2])

    # Editing

    def reserve(self, count: i64) -> None:
        """Prepare an empty hash for so many fields."""
        if count > self.limits.hash_entries:
            self._table = Table()
            self._table.reserve(count)

    def put(self, field: bytes, value: bytes, deadline: i64 = NO_DEADLINE) -> bool:
        """Set a field, and return whether it is new. KEEP_DEADLINE keeps its old deadline."""
        if deadline == KEEP_DEADLINE:
            deadline = self.field_deadline(field)
        self._earliest = min(self._earliest, due_at(deadline))
        if self._table is not None:
            return self._table.put(field, value, deadline)
        packed = self._packed
        at = find_item(packed, field, 2)
        if at < 0:
            self._count = self.size() + 1
            self._packed = splice(packed, len(packed), len(packed), field, value)
        else:
            start = skip(packed, at)
            self._packed = splice(packed, start, skip(packed, start), value)
        self._note_deadline(field, deadline)
        if self._count > self.limits.hash_entries or self._is_too_long(field, value):
            self._spread(self.pairs())
        return at < 0

    def put_all(self, pairs: list[bytes], start: i64 = 0, deadline: i64 = NO_DEADLINE) -> i64:
        """Put the fields and values that alternate from `start` on. Returns how many were new."""
        added: i64 = 0
        few = i64(len(pairs)) - start <= _FEW * 2
        if self._table is not None or few:
            for at in range(start, i64(len(pairs)), 2):
                if not few and self._table is not None and (at - start) & (AHEAD * 2 - 1) == 0:
                    prefetch_keys(self._table, pairs, at, 2)
                if self.put(pairs[at], pairs[at + 1], deadline):
                    added += 1
            return added
        merged = self.pairs()
        before = self.size()
        indexed = IndexedSet(before + ((i64(len(pairs)) - start) >> 1))
        for at in range(i64(0), before * 2, 2):
            indexed.add_or_find(merged[at])
        too_long = False
        for at in range(start, i64(len(pairs)), 2):
            field = pairs[at]
            value = pairs[at + 1]
            place = indexed.add_or_find(field) * 2
            if place == len(merged):
                merged.append(field)
                merged.append(value)
            else:
                merged[place + 1] = value
            too_long = too_long or self._is_too_long(field, value)
            if deadline != KEEP_DEADLINE:
                self._note_deadline(field, deadline)
        if too_long or len(indexed.members) > self.limits.hash_entries:
            self._spread(merged)
        else:
            self._repack(merged)
        return self.size() - before

    def remove(self, field: bytes) -> bool:
        if self._table is not None:
            return self._table.remove(field)
        at = find_item(self._packed, field, 2)
        if at < 0:
            return False
        self._count = self.size() - 1
        self._packed = splice(self._packed, at, skip(self._packed, at, 2))
        self._note_deadline(field, NO_DEADLINE)
        return True

    def remove_all(self, fields: list[bytes]) -> i64:
        """Remove fields, and return how many of them existed."""
        before = self.size()
        if self._table is not None or len(fields) <= _FEW:
            for field in fields:
                self.remove(field)
        else:
            leaving = set(fields)
            pairs = self.pairs()
            self._repack(
                [pairs[at] for at in range(i64(len(pairs))) if pairs[at & ~1] not in leaving]
            )
            for field in fields:
                self._note_deadline(field, NO_DEADLINE)
        return before - self.size()

    # Deadlines

    def has_deadlines(self) -> bool:
        if self._table is not None:
            return self._table.deadline_count > 0
        return self._deadlines is not None

    def field_deadline(self, field: bytes) -> i64:
        if self._table is not None:
            return self._table.deadline() if self._table.find(field) else i64(NO_DEADLINE)
        if self._deadlines is None:
            return NO_DEADLINE
        return self._deadlines.get(field, NO_DEADLINE)

    def set_field_deadline(self, field: bytes, deadline: i64) -> None:
        """Give a field that exists an absolute deadline, or with NO_DEADLINE take it away."""
        if self._table is None:
            self._note_deadline(field, deadline)
        elif self._table.find(field):
            self.put(field, self._table.data(), deadline)

    def next_deadline(self) -> i64:
        return self._earliest if self.has_deadlines() else i64(NEVER)

    def expire_parts(self, now: i64, effort: i64) -> list[bytes]:
        due: list[bytes] = []
        self._earliest = NEVER
        table = self._table
        if table is not None and table.deadlines is not None:
            while effort and (fields := table.due_keys(now)) is not None:
                effort -= 1
                self.remove_all(fields)
                due.extend(fields)
            self._earliest = table.deadlines.earliest()
        elif self._deadlines is not None:
            for field, deadline in self._deadlines.items():
                if deadline < now:
                    due.append(field)
                else:
                    self._earliest = min(self._earliest, i64(deadline))
            self.remove_all(due)
        return due

    # The methods of Value

    def footprint(self) -> i64:
        if self._table is not None:
            return _OBJECT_OVERHEAD + _TABLE_OVERHEAD + self._table.footprint()
        total: i64 = _OBJECT_OVERHEAD + BYTES_OVERHEAD + len(self._packed)
        if self._deadlines is not None:
            total += _DICT_OVERHEAD + i64(len(self._deadlines)) * _DEADLINE_OVERHEAD
        return total

    def clone(self) -> "Hash":
        twin = Hash(self.limits, self._packed)
        twin._earliest = self._earliest
        if self._deadlines is not None:
            twin._deadlines = self._deadlines.copy()
        if self._table is not None:
            twin._table = self._table.clone()
            twin.parts = twin._table.parts
        return twin

    def encoding(self) -> bytes:
        if self._table is not None:
            return b"hashtable"
        return b"listpack" if self._deadlines is None else b"listpackex"

    def inline(self) -> bytes | None:
        return self._packed if self._table is None and self._deadlines is None else None

    def can_flatten(self) -> bool:
        return not self.has_deadlines()

    def flatten(self) -> bytes:
        """The number of its table's buckets, or 0, and then its pairs, packed."""
        out = BytesWriter()
        if self._table is None:
            write_i32_le(out, 0)
            out.write(self._packed)
        else:
            write_i32_le(out, i32(self._table.bucket_count()))
            for item in self.pairs():
                write_item(out, item)
        return out.getvalue()

    def unflattener(self) -> Callable[[bytes], object]:
        return _unflatten

    def has_parts(self) -> bool:
        return self._table is not None

    def use_parts(self, parts: CompressedParts) -> None:
        assert self._table is not None
        self.parts = self._table.parts = parts

    def recode(self, cursor: i64, recoder: Recoder) -> i64:
        """The cursor counts buckets from 1, since a step may end within the first one."""
        table = self._table
        if table is None:
            return 0
        for index in range(max(cursor - 1, i64(0)), table.bucket_count()):
            if recoder.effort_left <= 0:
                return index + 1
            if index & (AHEAD - 1) == 0:
                prefetch_buckets(table, index)
            table.enter(index)
            recoder.effort_left -= PASSING_EFFORT
            while table.advance():
                recoder.effort_left -= PASSING_EFFORT
                if _recode_field(table, recoder) and recoder.effort_left <= 0:
                    return index + 1
        return 0

    def is_gone(self) -> bool:
        return len(self._packed) == 0 if self._table is None else self._table.count == 0

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        if self._table is not None:
            self._table.prefetch(codes, count)

    def free_part(self) -> bool:
        return self._table is None or self._table.free_part([])

    # The packed form

    def _note_deadline(self, field: bytes, deadline: i64) -> None:
        if deadline:
            if self._deadlines is None:
                self._deadlines = {}
            self._deadlines[field] = deadline
            self._earliest = min(self._earliest, deadline)
        elif self._deadlines is not None:
            self._deadlines.pop(field, None)
            if not self._deadlines:
                self._deadlines = None

    def _is_too_long(self, field: bytes, value: bytes) -> bool:
        return max(i64(len(field)), i64(len(value))) > self.limits.hash_value

    def _repack(self, pairs: list[bytes]) -> None:
        self._packed = pack(pairs)
        self._count = i64(len(pairs)) >> 1

    def _spread(self, pairs: list[bytes]) -> None:
        table = Table()
        table.reserve(i64(len(pairs)) >> 1)
        for at in range(i64(0), i64(len(pairs)), 2):
            table.put(pairs[at], pairs[at + 1], self.field_deadline(pairs[at]))
        self._table = table
        self._packed = b""
        self._deadlines = None


def _recode_field(table: Table, recoder: Recoder) -> bool:
    """True if the cursor's value has changed its form."""
    if recoder.expands:
        if table.is_compressed():
            plain = table.data()
            recoder.effort_left -= len(plain)
            table.rewrite(plain, 0)
            return True
    elif not table.is_compressed() and table.may_hold(SHORTEST_PART):
        part = recoder.compress(table.data(), table.parts)
        if part is not None:
            table.rewrite(part, COMPRESSED_KIND)
            return True
    return False


def _unflatten(flat: bytes) -> object:
    """With as many buckets, filled backwards, the fields are listed in the order that they were."""
    buckets = i64(read_i32_le(flat, 0))
    if buckets == 0:
        return Hash(DEFAULT_LIMITS, flat[4:])
    table = Table()
    table.make_buckets(buckets)
    pairs = unpack(flat[4:])
    for at in range(i64(len(pairs)) - 2, -1, -2):
        table.put(pairs[at], pairs[at + 1])
    fields = Hash(DEFAULT_LIMITS)
    fields._table = table
    return fields


def find_hash(db: Database, key: bytes) -> Hash | None:
    content = db.find(key, HASH)
    if content is None:
        return None
    if isinstance(content, bytes):
        return Hash(db.limits, content)
    fields = cast(Hash, content)
    if db.hides_due_keys() and db.is_due(fields.next_deadline()):
        fields = fields.clone()
        fields.expire_parts(db.execution.now, EVERYTHING)
        return None if fields.is_gone() else fields
    return fields


def hash_or_new(db: Database, key: bytes) -> Hash:
    fields = find_hash(db, key)
    return Hash(db.limits) if fields is None else fields

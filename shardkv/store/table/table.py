"""The hash table behind databases, large hashes, sets and sorted sets.

It is a list of immutable buckets, grown and shrunk one bucket at a time by linear hashing.
"""

from typing import Final, cast, final

from librt.random import randrange
from librt.strings import BytesWriter, read_i32_le, read_i64_le, write_i32_le, write_i64_le
from librt.vecs import vec
from mypy_extensions import i32, i64

from shardkv.protocol.compare import equal_at
from shardkv.protocol.spans import write_span
from shardkv.store.compression.parts import NO_PARTS
from shardkv.store.table.bucket import (
    CLOCK_SHIFT,
    COMPRESSED_KIND,
    CONTENT_IN_SLOT,
    HAS_DEADLINE,
    IDENTITY_MASK,
    IS_COMPRESSED,
    KEY_IN_SLOT,
    KIND_SHIFT,
    SIZE_SHIFT,
    SLOT_SIZE,
    TAG_BITS,
    TAG_FROM,
    TAG_MASK,
    Cursor,
    headers_end,
    key_size,
    overwrite_header,
    payload_size,
    saved_by,
)
from shardkv.store.table.deadlines import DeadlineIndex
from shardkv.store.table.hashing import hash_of
from shardkv.store.table.resizing import divide, unite
from shardkv.store.table.slots import Slots, free_batch_size, weight_of
from shardkv.store.table.snapshot_cursor import SnapshotCursor
from shardkv.store.value import (
    BYTES_OVERHEAD,
    INLINE_LIMIT,
    NEVER,
    NO_DEADLINE,
    Value,
    due_at,
)

_KEY_LIMIT: Final = 255
_MOST_PER_BUCKET: Final = 5
_LEAST_PER_BUCKET: Final = 2
_SAMPLE_WIDTH: Final = 12
_CACHE_LINE: Final = 64
_CACHED_WEIGHT: Final = 1 << 19  # Slots that weigh less stay in the CPU's cache anyway.

_scratch: Final = BytesWriter()
_slot_numbers: Final = vec[i64]([0] * 32)


def identity_of(code: i64, size: i64) -> i64:
    """The part of a header that a key's hash code and size decide."""
    tag = (code >> TAG_FROM) & TAG_MASK
    return tag | (
        size << TAG_BITS if size <= _KEY_LIMIT else i64(SLOT_SIZE << TAG_BITS | KEY_IN_SLOT)
    )


@final
class Table(Cursor):
    """The table is its own cursor: `find`, `advance` and `sample` put it on a record."""

    def __init__(self) -> None:
        super().__init__(Slots(), NO_PARTS)
        self.count: i64 = 0
        self.deadline_count: i64 = 0
        self.deadline_sum = 0.0
        self.deadlines: DeadlineIndex | None = None
        self.snapshot_cursor: SnapshotCursor | None = None
        self._buckets: list[bytes] = [b""]
        # The hash bits that choose a bucket once the current round of splits is complete.
        self._mask: i64 = 1
        self._bytes: i64 = 0
        self._prefetched: i64 = 0  # It is stored only so that the C compiler keeps the reads.
        # The key of the last `find`, while its result is still valid. Finding it again is free.
        self._sought: bytes | None = None
        self._found = False
        self._identity: i64 = 0
        self._index: i64 = 0

    def footprint(self) -> i64:
        per_bucket: i64 = BYTES_OVERHEAD if self.deadlines is None else BYTES_OVERHEAD + 12
        return self._bytes + self.slots.weight + (self.bucket_count() - 1) * per_bucket

    def saved(self) -> i64:
        """The bytes that compression saves, also within the values."""
        return self.parts.saved + self.slots.saved

    def reserve(self, count: i64) -> None:
        """Size an empty table for what is about to be loaded."""
        if self.count == 0 and self.snapshot_cursor is None and count > _MOST_PER_BUCKET:
            self.make_buckets(count // _MOST_PER_BUCKET + 1)

    def make_buckets(self, buckets: i64) -> None:
        """Give an empty table so many."""
        self._buckets = [b""] * buckets
        self._mask = (1 << int(buckets).bit_length()) - 1
        self._sought = None

    def adopt(self, index: i64, bucket: bytes, records: i64) -> None:
        """Fill an empty bucket with records that have neither slots nor deadlines."""
        self._buckets[index] = bucket
        self._bytes += len(bucket)
        self.count += records

    # Moving the cursor

    def find(self, key: bytes) -> bool:
        if key is self._sought:
            return self._found
        size: i64 = len(key)
        code = hash_of(key, 0, size)
        index = self.bucket_of(code)
        bucket = self._buckets[index]
        short = size <= _KEY_LIMIT
        identity = identity_of(code, size)
        self._sought = key
        self._identity = identity
        self._index = index
        self._bucket = bucket
        at: i64 = 0
        start: i64 = len(bucket)
        while at < start:
            header = read_i64_le(bucket, at)
            start -= payload_size(header)
            if header & IDENTITY_MASK == identity and (
                equal_at(bucket, start, key) if short else self._slot_at(start) == key
            ):
                self._header = header
                self._header_at = at
                self._start = start
                self._found = True
                return True
            at += 8
        self._found = False
        return False

    def prefetch(self, codes: vec[i64], count: i64) -> None:
        """Bring the buckets of some hash codes into the CPU's cache, with independent reads."""
        buckets = self._buckets
        total: i64 = 0
        for at in range(count):
            total += len(buckets[self.bucket_of(codes[at])])
        for at in range(count):
            bucket = buckets[self.bucket_of(codes[at])]
            offset = i64(len(bucket)) - 1
            while offset >= 0:
                total += i64(bucket[offset])
                offset -= _CACHE_LINE
        if self.slots.weight > _CACHED_WEIGHT:
            total += self._prefetch_slots(codes, count)
        self._prefetched = total

    def bucket_count(self) -> i64:
        return len(self._buckets)

    def bucket_of(self, code: i64) -> i64:
        """The bucket of a hash code or of a SCAN cursor."""
        index = code & self._mask
        return index if index < len(self._buckets) else index & (self._mask >> 1)

    def next_cursor(self, cursor: i64) -> i64:
        """The next SCAN cursor.

        As in Redis it counts in reverse binary, so no key is missed when buckets split or merge.
        """
        bit = (self._mask >> 1) + 1
        if (cursor & self._mask) | bit >= len(self._buckets):
            bit >>= 1  # This bucket has not been split in this round.
        cursor = self.bucket_of(cursor)
        while cursor & bit:
            cursor ^= bit
            bit >>= 1
        return cursor | bit

    def enter(self, index: i64) -> None:
        """Put the cursor before a bucket's first record."""
        self._index = index
        self._sought = None
        self.stand_before(self._buckets[index])

    def sample(self) -> None:
        """Put the cursor on a random record. The table must not be empty."""
        while True:
            self.enter(randrange(len(self._buckets)))
            records = headers_end(self._bucket) >> 3
            # Drawing from a fixed width makes records in full and sparse buckets equally likely.
            place = randrange(max(records, i64(_SAMPLE_WIDTH)))
            if place < records:
                for _step in range(place + 1):
                    self.advance()
                return

    def record_footprint(self) -> i64:
        total = 8 + payload_size(self._header) + BYTES_OVERHEAD // _MOST_PER_BUCKET
        if self._header & KEY_IN_SLOT:
            total += weight_of(self.key())
        if self._header & CONTENT_IN_SLOT:
            total += weight_of(self.stored_content())
        return total

    # Changing

    def set_clock(self, clock: i64) -> None:
        """Set the access clock of the record that `find` has found."""
        if clock == self.clock():
            return
        self._header = self._header & ((1 << CLOCK_SHIFT) - 1) | clock << CLOCK_SHIFT
        out = _scratch
        out.truncate(0)
        out.write(self._bucket)
        overwrite_header(out, self._header_at, self._header)
        self._bucket = out.getvalue()
        self._buckets[self._index] = self._bucket

    def reweigh(self, key: bytes, value: Value) -> bool:
        """Account for an edit to a stored value, and put the cursor on it.

        False if the key does not hold this very object.
        """
        is_here = self.find(key) and self._header & CONTENT_IN_SLOT != 0
        if not is_here or not self.slots.holds(self._content_slot(), value):
            return False
        self.slots.reweigh(value)
        if value.timed:
            self._deadline_index().lower(self._index, value.next_deadline())
        return True

    def put(
        self,
        key: bytes,
        content: bytes | Value,
        deadline: i64 = NO_DEADLINE,
        kind: i64 = 0,
        clock: i64 = 0,
    ) -> bool:
        """Add or replace a record. True if the key is new."""
        found = self.find(key)
        self.preserve()
        header = self._identity | kind << KIND_SHIFT | clock << CLOCK_SHIFT
        size = key_size(header)
        due = due_at(deadline)
        inline: bytes | None = None
        if isinstance(content, bytes):
            if len(content) <= INLINE_LIMIT:
                inline = content
        else:
            due = min(due, content.next_deadline())
        if inline is None:
            header |= CONTENT_IN_SLOT
            size += SLOT_SIZE
        else:
            size += len(inline)
        if deadline:
            header |= HAS_DEADLINE
            size += 8
        header |= size << SIZE_SHIFT
        if due != NEVER and not (found and self._is_indexed_by(due)):
            self._deadline_index().lower(self._index, due)

        bucket = self._bucket
        if kind & COMPRESSED_KIND:
            part = cast(bytes, content)
            self.parts.add(part, saved_by(part))
        elif found and inline is None and header == self._header and deadline == self.deadline():
            self.slots.refill(self._content_slot(), content)
            return False
        out = _scratch
        out.truncate(0)
        if found:
            self._release_content()
            out.write(bucket)
            out.truncate(self._start + key_size(header))
            if header != self._header:
                overwrite_header(out, self._header_at, header)
        else:
            write_i64_le(out, header)
            out.write(bucket)
            if header & KEY_IN_SLOT:
                write_i32_le(out, i32(self.slots.occupy(key)))
            else:
                out.write(key)
        if inline is None:
            write_i32_le(out, i32(self.slots.occupy(content)))
        else:
            out.write(inline)
        if deadline:
            write_i64_le(out, deadline)
            self.deadline_count += 1
            self.deadline_sum += float(deadline)
        if found:
            self._finish_rewrite(out)
            return False
        self._store(out.getvalue())
        self.count += 1
        if self.count > self.bucket_count() * _MOST_PER_BUCKET:
            self._split()
        return True

    def rewrite(self, content: bytes | Value, kind: i64) -> None:
        """Store the cursor's record in another form. The cursor stays on it, and can advance."""
        key = self.key()
        self.put(key, content, self.deadline(), kind, self.clock())
        self.find(key)
        self._sought = None  # Or a later `find` would trust a cursor that has since advanced.

    def remove(self, key: bytes) -> bool:
        if not self.find(key):
            return False
        self.preserve()
        self._release_content()
        if self._header & KEY_IN_SLOT:
            self.slots.vacate(i64(read_i32_le(self._bucket, self._start)))
        out = _scratch
        out.truncate(0)
        write_span(out, self._bucket, 0, self._header_at)
        write_span(out, self._bucket, self._header_at + 8, self._start)
        self._finish_rewrite(out)
        self.count -= 1
        if self.count < (self.bucket_count() - 1) * _LEAST_PER_BUCKET:
            self._merge()
        return True

    def due_keys(self, now: i64) -> list[bytes] | None:
        """The keys of one bucket that are due or have due fields. None when no bucket has any.

        The caller must remove each key or put it again, because the index has forgotten them.
        """
        deadlines = self.deadlines
        index = i64(-1) if deadlines is None else deadlines.first_due(now)
        if deadlines is None or index < 0:
            return None
        keys: list[bytes] = []
        earliest: i64 = NEVER
        self.enter(index)
        while self.advance():
            due = self.next_deadline()
            if due < now:
                keys.append(self.key())
            else:
                earliest = min(earliest, due)
        deadlines.assign(index, earliest)
        return keys

    def clone(self) -> "Table":
        """A copy of a table that holds nothing but bytes."""
        twin = Table()
        twin.count = self.count
        twin.deadline_count = self.deadline_count
        twin.deadline_sum = self.deadline_sum
        twin.deadlines = None if self.deadlines is None else self.deadlines.clone()
        twin._buckets = self._buckets.copy()
        twin._mask = self._mask
        twin._bytes = self._bytes
        twin.slots = self.slots.clone()
        twin.parts = self.parts.clone()
        return twin

    def free_part(self, large_values: list[Value]) -> bool:
        """Free a part of a discarded table, and append its Values to the list. True once empty."""
        del self._buckets[-free_batch_size(len(self._buckets)) :]
        return self.slots.free_part(large_values) and not self._buckets

    # Snapshots

    def begin_snapshot(self) -> None:
        self.snapshot_cursor = SnapshotCursor(self._buckets, self.slots, self.parts)

    def preserve(self) -> None:
        """Keep the found record for an open snapshot.

        Call it before the record or value changes.
        """
        self._keep(self._index)

    # Internals

    def _prefetch_slots(self, codes: vec[i64], count: i64) -> i64:
        """Find all the slots, by tags alone, before reading any. Then the waits overlap."""
        numbers = _slot_numbers
        found: i64 = 0
        for number in range(min(count, len(numbers))):
            bucket = self._buckets[self.bucket_of(codes[number])]
            wanted = (codes[number] >> TAG_FROM) & TAG_MASK | CONTENT_IN_SLOT
            at: i64 = 0
            start: i64 = len(bucket)
            while at < start:
                header = read_i64_le(bucket, at)
                start -= payload_size(header)
                if header & (TAG_MASK | CONTENT_IN_SLOT) == wanted:
                    numbers[found] = i64(read_i32_le(bucket, start + key_size(header)))
                    found += 1
                    break
                at += 8
        return self.slots.prefetch(numbers, found)

    def _keep(self, index: i64) -> None:
        if self.snapshot_cursor is not None:
            self.snapshot_cursor.keep(index)

    def _is_indexed_by(self, due: i64) -> bool:
        """Whether the index's bound for the found record is certain to be no later than `due`."""
        return self._header & CONTENT_IN_SLOT == 0 and NO_DEADLINE < self.deadline() < due

    def _deadline_index(self) -> DeadlineIndex:
        if self.deadlines is None:
            self.deadlines = DeadlineIndex()
        return self.deadlines

    def _finish_rewrite(self, out: BytesWriter) -> None:
        end = self._start + payload_size(self._header)
        write_span(out, self._bucket, end, len(self._bucket))
        self._store(out.getvalue())

    def _store(self, bucket: bytes) -> None:
        self._bytes += len(bucket) - len(self._bucket)
        self._buckets[self._index] = bucket
        self._bucket = bucket
        self._sought = None

    def _release_content(self) -> None:
        if self._header & IS_COMPRESSED:
            part = self.part()
            self.parts.remove(part, saved_by(part))
        if self._header & CONTENT_IN_SLOT:
            self.slots.vacate(self._content_slot())
        if self._header & HAS_DEADLINE:
            self.deadline_count -= 1
            self.deadline_sum -= float(self.deadline())
            if self.deadline_count == 0:
                self.deadline_sum = 0.0

    def _split(self) -> None:
        target: i64 = len(self._buckets)
        bit = (self._mask >> 1) + 1
        source = target - bit
        self._keep(source)
        self.enter(source)
        self._buckets[source], moved = divide(self, self._bucket, bit)
        self._buckets.append(moved)
        if target == self._mask:
            self._mask = self._mask << 1 | 1
        self._inherit_bound(target, source)

    def _merge(self) -> None:
        source: i64 = len(self._buckets) - 1
        if source == self._mask >> 1:
            self._mask >>= 1
        target = source & (self._mask >> 1)
        self._keep(source)
        self._keep(target)
        moved = self._buckets.pop()
        self._buckets[target] = unite(self._buckets[target], moved)
        self._inherit_bound(target, source)
        if self.deadlines is not None:
            self.deadlines.assign(source, NEVER)

    def _inherit_bound(self, heir: i64, source: i64) -> None:
        if self.deadlines is not None:
            bound = self.deadlines.bound(source)
            if bound != NEVER:
                self.deadlines.lower(heir, bound)

"""Walks one db's table, a step at a time, and compresses what it finds.

    what                                        becomes
    a string, a packed collection, a small hash one compressed record, which is expanded to be read
    a large hash, a list, a stream              the same object, with compressed values or chunks

Compression never changes what a key holds, so it counts as no change and tells no observer. Code
outside `store` sees only plain values. There are three ways in which steps come about:

    in the background   cycle.py takes steps for as long as they pay. Only cold keys are compressed.
    for a write         At a memory limit and during a replay, each byte written pays for a little
                        of the walk, and every key is compressed. The walk comes round again after
                        about a sixth of the db has been written, so little is ever plain.
    for a loaded key    It is compressed at once, or a large collection while it is being read.

Values turn plain again when they are written, and when they are read twice within the time after
which a key counts as cold. A large collection that is read again and again is expanded by the walk.
Reads may add only the bytes that cycle.py allows, so they cannot take a db over its limit.
"""

from typing import Final, final

from librt.random import randrange
from mypy_extensions import i64

from shardkv.store.compression.parts import NO_PARTS, Codec, CompressedParts
from shardkv.store.compression.recoder import (
    LONGEST_PART,
    PASSING_EFFORT,
    SHORTEST_PART,
    WAIT_PER_SECOND,
    Recoder,
)
from shardkv.store.execution_context import AccessClock
from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.table.bucket import COMPRESSED_KIND
from shardkv.store.table.table import Table
from shardkv.store.value import EVERYTHING, STRING, Value

SMALLEST_DB: Final = 1 << 20  # A dictionary and zstd's buffers take a third of this.
SOONEST_COLD: Final = 2  # Seconds without use.
STEP_EFFORT: Final = 48 * 1024  # About a quarter of a millisecond.
LARGEST_PAID_WRITE: Final = 256 * 1024  # `pay_for` keeps up with a write of this size.

_LONGEST_EFFORT: Final = 512 * 1024
_LARGEST_WHOLE: Final = 16 * 1024  # A larger collection is compressed part by part.
_SMALLEST_IN_PARTS: Final = 2048
_LARGE: Final = 1 << 20  # Most of so large a collection is cold, even while its key is in use.
_FEWEST_USES: Final = 1024  # An old dictionary takes more memory than it saves for fewer values.
_PROMOTION_ODDS: Final = 8


@final
class Compressor:
    def __init__(self, table: Table, access: AccessClock) -> None:
        if table.parts is NO_PARTS:
            table.parts = CompressedParts(Codec())
        self.table = table
        self.codec = table.parts.codec
        self.cold_after: i64 = SOONEST_COLD
        self.allowance: i64 = 0  # The bytes that reads may still turn plain.
        self.is_wasteful = False  # Too much of the work on this db is being undone.
        self.is_listed = False  # The cycle knows of it.
        self._access = access
        self._recoder = Recoder(self.codec)
        self._next_bucket: i64 = 0
        # The keys of the collections that the walk has met, and its place in the last of them.
        self._collections: list[bytes] = []
        self._next_part: i64 = 0
        self.unfinished: Value | None = None  # See `take_unfinished`.
        self._unfinished_size: i64 = 0
        self._unfinished_part: i64 = 0
        self._debt: i64 = 0
        self._finds_values = True  # A db of short values is walked more slowly.
        self._buckets_to_walk: i64 = 0  # Before every key has been seen since the last change.
        self._buckets_to_review: i64 = 0  # Before every key has been seen since the last training.
        self._buckets_sampled: i64 = 0
        self._trainings: i64 = 0

    def note_change(self) -> None:
        self._buckets_to_walk = self.table.bucket_count()

    def has_work(self) -> bool:
        return self._buckets_to_walk > 0 or len(self._collections) > 0

    def is_resting(self) -> bool:
        return self._recoder.is_resting()

    def let_pass(self, seconds: float) -> None:
        self._recoder.wait_left -= i64(seconds * WAIT_PER_SECOND)

    def step(self, takes_all: bool, effort: i64 = STEP_EFFORT) -> bool:
        """Go on with the walk. True if that paid."""
        recoder = self._recoder
        saved = recoder.saved
        recoder.effort_left = effort
        recoder.db_size = self.table.footprint()
        buckets = self.table.bucket_count()
        while recoder.effort_left > 0 and (buckets > 0 or len(self._collections) > 0):
            if len(self._collections):
                self._visit_collection(takes_all)
            else:
                self._visit_bucket(takes_all)
                buckets -= 1
        if recoder.is_resting():
            self._buckets_to_walk = 0  # Nothing pays, so it waits for a change.
        elif recoder.is_sampling():
            self.note_change()
        if recoder.trainings != self._trainings:
            self._trainings = recoder.trainings
            self._buckets_to_review = self._buckets_to_walk = self.table.bucket_count()
        return (recoder.saved - saved) * 16 >= effort

    def pay_for(self, written: i64) -> bool:
        """Walk in proportion to the bytes that are written. True if a step was taken."""
        self._recoder.wait_left -= written
        effort = written + (written >> 2) if self._finds_values else written >> 3
        self._debt = min(self._debt + effort, i64(_LONGEST_EFFORT))
        if self._debt < STEP_EFFORT or self.is_resting():
            return False
        self._finds_values = False
        self.step(True, self._debt)
        self._debt = min(self._recoder.effort_left, i64(0))
        return True

    def take_loaded(self, key: bytes) -> None:
        """A very large collection is left unfinished, so that no call takes long."""
        self.unfinished = None
        self.table.find(key)
        self._recoder.wait_left -= self.table.record_footprint()
        if not self.is_resting():
            self._recoder.effort_left = _LONGEST_EFFORT
            self._recoder.db_size = self.table.footprint()
            self._visit_record(True)
            while len(self._collections) and self._recoder.effort_left > 0:
                self._visit_collection(True)

    def take_unfinished(self, value: Value) -> None:
        """Keep up with a large collection that is being loaded, and is in no table yet."""
        if value is not self.unfinished:
            self.unfinished = value
            self._unfinished_size = self._unfinished_part = 0
        grown = value.footprint() - self._unfinished_size
        if grown >= STEP_EFFORT:
            self._recoder.wait_left -= grown
            self._recoder.effort_left = min(2 * grown, i64(_LONGEST_EFFORT))
            self._recoder.db_size = self.table.footprint() + value.footprint()
            if not self.is_resting():
                self._unfinished_part = self._recode(value, self._unfinished_part)
            self._unfinished_size = value.footprint()

    def note_read(self) -> bool:
        """The cursor's record is compressed, and its clock is as before this read.

        True if it has been made plain.
        """
        table = self.table
        access = self._access
        if self.allowance <= 0:
            return False
        # If reads leave no mark on the clock, the keys that are read most are still picked first.
        is_picked = access.by_writes and randrange(_PROMOTION_ODDS) == 0
        if not is_picked and access.is_cold(table.clock(), self.cold_after):
            return False
        before = table.footprint()
        table.rewrite(table.content(), table.stored_kind())
        self.allowance -= table.footprint() - before
        return True

    def _visit_bucket(self, takes_all: bool) -> None:
        table = self.table
        if self._next_bucket >= table.bucket_count():
            self._next_bucket = 0
        self._buckets_sampled = self._buckets_sampled + 1 if self._recoder.is_sampling() else i64(0)
        if self._buckets_sampled >= table.bucket_count():
            self._recoder.stop_sampling()
        if self._next_bucket & (AHEAD - 1) == 0:
            prefetch_buckets(table, self._next_bucket)
        table.enter(self._next_bucket)
        self._recoder.effort_left -= PASSING_EFFORT
        while table.advance():
            self._recoder.effort_left -= PASSING_EFFORT
            if table.is_compressed():
                is_recoded = self._buckets_to_review > 0 and self._review_record()
            else:
                is_recoded = table.may_hold(SHORTEST_PART) and self._visit_record(takes_all)
            if is_recoded and self._recoder.effort_left <= 0:
                return  # The values may be large. The next step enters this bucket again.
        self._next_bucket += 1
        self._buckets_to_walk -= 1
        self._buckets_to_review -= 1

    def _review_record(self) -> bool:
        """True if the cursor's record has been compressed again, with the current dictionary."""
        table = self.table
        if not table.parts.is_outdated(table.part(), _FEWEST_USES):
            return False
        table.rewrite(table.content(), table.stored_kind())
        return self._visit_record(True)

    def _visit_record(self, takes_all: bool) -> bool:
        """The cursor's record is plain. True if it has been compressed."""
        table = self.table
        self._finds_values = True
        is_wanted = takes_all or self._access.is_cold(table.clock(), self.cold_after)
        value = table.value() if is_wanted or table.kind() != STRING else None
        if value is not None:
            is_whole = value.can_flatten() and value.charged <= (
                i64(_LARGEST_WHOLE) if value.has_parts() else i64(LONGEST_PART)
            )
            if not is_whole or value.parts.count or value.shared:
                if value.has_parts() and value.charged + value.parts.counted >= _SMALLEST_IN_PARTS:
                    self._collections.insert(0, table.key())
                return False
        if not is_wanted:
            self.note_change()  # It may be cold by the next pass.
            return False
        if value is None:
            part = self._recoder.compress(table.data(), table.parts)
        else:
            if value.kind not in self.codec.unflatteners:
                self.codec.unflatteners[value.kind] = value.unflattener()
            part = self._recoder.compress(value.flatten(), table.parts, value.charged)
        if part is not None:
            table.rewrite(part, table.stored_kind() | COMPRESSED_KIND)
        return part is not None

    def _visit_collection(self, takes_all: bool) -> None:
        table = self.table
        key = self._collections[-1]
        value = table.value() if table.find(key) else None
        self._recoder.effort_left -= 4 * PASSING_EFFORT
        self._finds_values = True
        # The key may hold something else by now, and a snapshot may be half way through its value.
        is_free = value is not None and value.has_parts() and not value.shared
        if value is None or not is_free or not self._choose_direction(value, takes_all):
            self._next_part = 0
        else:
            saved = value.parts.saved
            self._next_part = self._recode(value, self._next_part)
            if self._recoder.expands:
                self.allowance -= saved - value.parts.saved
                self._recoder.saved += saved - value.parts.saved
                self._recoder.expands = False
            table.reweigh(key, value)
        if not self._next_part:
            self._collections.pop()

    def _recode(self, value: Value, cursor: i64) -> i64:
        if value.parts is NO_PARTS:
            value.use_parts(CompressedParts(self.codec))
        waste = self.codec.waste
        cursor = value.recode(cursor, self._recoder)
        self.codec.waste = waste  # Expanding it is the cure for waste, and must not count as more.
        return cursor

    def _choose_direction(self, value: Value, takes_all: bool) -> bool:
        """Whether to recode the collection under the cursor. It sets `Recoder.expands`."""
        parts = value.parts
        size = value.charged + parts.saved
        if takes_all or self._access.is_cold(self.table.clock(), self.cold_after):
            parts.busy_size = parts.waste = 0
            return True
        self.note_change()
        if not self.is_wasteful:
            parts.waste = 0
        elif parts.waste > 4 * size:
            parts.busy_size = size
        if size > 2 * parts.busy_size:  # A queue that has grown so much is no longer draining.
            return size >= _LARGE
        self._recoder.expands = parts.count > 0 and self.allowance > 0 and self.is_wasteful
        return self._recoder.expands


def expand_whole(value: Value) -> None:
    """For a collection that comes from another db, whose dictionaries must stay there."""
    recoder = Recoder(value.parts.codec)
    recoder.expands = True
    recoder.effort_left = EVERYTHING
    value.recode(0, recoder)
    value.use_parts(NO_PARTS)

"""Decides which db compresses next in the background, and how eagerly.

Steps that pay follow each other at once. Those that do not are limited to a small share of the
time, which is what it costs to notice that values have gone cold. A db that has not changed since
all its keys were seen costs nothing.
"""

from collections import deque
from collections.abc import Callable
from time import monotonic, process_time
from typing import Final, final

from mypy_extensions import i64

from shardkv.store.compression.compressor import SOONEST_COLD, Compressor
from shardkv.store.database import Database

_SEARCH_SHARE: Final = 0.005
_MOST_CREDIT: Final = 0.005  # seconds
_REVIEW_PERIOD: Final = 0.5
_WASTE_PER_SECOND: Final = 1e9  # The work, as `Codec.waste` counts it, that takes a second.
_MOST_WASTE: Final = 1 / 16  # Of the process's CPU time.
_LATEST_COLD: Final = 64


@final
class CompressionCycle:
    def __init__(self) -> None:
        self._dbs: dict[Database, None] = {}  # Those that have had a compressor.
        self._with_work: deque[Database] = deque()
        self._tight: set[Database] = set()  # They are close to a limit on memory.
        self._credit = 0.0
        self._credited_at = self._reviewed_at = monotonic()
        self._cpu_at_review = process_time()

    def note_change(self, db: Database) -> None:
        compressor = db.compressor_if_due()
        if compressor is not None:
            compressor.note_change()
            if not compressor.is_listed:
                compressor.is_listed = True
                self._dbs[db] = None

    def forget(self, db: Database) -> None:
        self._dbs.pop(db, None)
        db.compressor = None
        self._tight.discard(db)
        if db in self._with_work:
            self._with_work.remove(db)

    def is_review_due(self) -> bool:
        return len(self._dbs) > 0 and monotonic() - self._reviewed_at >= _REVIEW_PERIOD

    def review(
        self, room_for: Callable[[Database], int], can_evict: Callable[[Database], bool]
    ) -> None:
        """Adapt each db to the recent load, and to the bytes by which it may grow."""
        cpu = process_time()
        most_waste = (cpu - self._cpu_at_review) * _MOST_WASTE * _WASTE_PER_SECOND
        self._reviewed_at, self._cpu_at_review = monotonic(), cpu
        self._with_work.clear()
        self._tight.clear()
        sharers: i64 = len(self._dbs)  # They may all have the same limit.
        for db in list(self._dbs):
            compressor = db.compressor
            if compressor is None or db.drop_idle_compressor():
                del self._dbs[db]
                continue
            compressor.let_pass(_REVIEW_PERIOD)
            _adapt_to_waste(compressor, most_waste)
            size, room = db.used_memory(), i64(room_for(db))
            least = size >> 7 if can_evict(db) else i64(0)
            compressor.allowance = max(min(size >> 2, (room >> 2) // sharers), least)
            if room < size >> 3 and not can_evict(db):
                self._tight.add(db)
            if db.compresses and compressor.has_work():
                self._with_work.append(db)

    def work(self) -> bool:
        """Take one step. False when none is worth taking now."""
        if not self._with_work:
            return False
        began = monotonic()
        self._credit = min(self._credit + (began - self._credited_at) * _SEARCH_SHARE, _MOST_CREDIT)
        self._credited_at = began
        if self._credit <= 0.0:
            return False
        db = self._with_work.popleft()
        compressor = db.compressor
        # An open snapshot would have to keep the old form of whatever is compressed now.
        if compressor is None or compressor.is_resting() or db.table.snapshot_cursor is not None:
            return True
        has_paid = db.compress_some(db in self._tight)
        if compressor.has_work():
            if has_paid:
                self._with_work.appendleft(db)
            else:
                self._with_work.append(db)
        if not has_paid:
            self._credit -= monotonic() - began
        return True


def _adapt_to_waste(compressor: Compressor, most_waste: float) -> None:
    """While too much is compressed only to be used again, keys take longer to count as cold."""
    compressor.is_wasteful = float(compressor.codec.waste) > most_waste
    cold_after = compressor.cold_after
    if compressor.is_wasteful:
        compressor.cold_after = min(cold_after * 2, i64(_LATEST_COLD))
        compressor.note_change()  # A collection may have to be expanded.
    elif float(compressor.codec.waste) * 2.0 < most_waste:
        compressor.cold_after = max(cold_after - 1 - (cold_after >> 3), i64(SOONEST_COLD))
    compressor.codec.waste = 0

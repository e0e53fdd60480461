"""Some dbs as they were at one instant, read out while they go on changing."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.database import Database
from shardkv.store.prefetch import prefetch_buckets
from shardkv.store.table.table import Table
from shardkv.store.value import Entry

_PARTS_CHECKED: Final = 16  # For each read, since there may be thousands.
_LARGE_BACKLOG: Final = 256


@final
class Part:
    """One db's share. FLUSHDB and SWAPDB move tables, so it holds on to the table."""

    def __init__(self, db: Database) -> None:
        self.db = db.index
        self.table: Table = db.table
        self.keys = db.table.count
        self.deadlines = db.table.deadline_count


@final
class Snapshot:
    """At most one may be open on a db. Call `release` on each entry once it is written."""

    def __init__(self, dbs: list[Database]) -> None:
        self.parts = [Part(db) for db in dbs if db.table.count]
        for part in self.parts:
            part.table.begin_snapshot()
        self._first_unread: i64 = 0
        self._hand: i64 = 0  # The part whose backlog is checked next.

    def read(self, out: list[Entry], wanted: i64 = 256) -> Part | None:
        """Add about `wanted` entries of one db, and say which. None at the end."""
        part = self._most_urgent()
        snapshot_cursor = None if part is None else part.table.snapshot_cursor
        if part is not None and snapshot_cursor is not None:
            prefetch_buckets(part.table, snapshot_cursor.next)
            for _step in range(wanted):
                if len(out) >= wanted:
                    break
                if not snapshot_cursor.read_some(out):
                    part.table.snapshot_cursor = None
                    break
        return part

    def close(self) -> None:
        for part in self.parts:
            part.table.snapshot_cursor = None
        self.parts = []

    def _most_urgent(self) -> Part | None:
        """What was set aside costs memory, so a db with much of it goes first."""
        parts = self.parts
        while (
            self._first_unread < len(parts)
            and parts[self._first_unread].table.snapshot_cursor is None
        ):
            self._first_unread += 1
        if self._first_unread >= len(parts):
            return None
        for _part in range(min(len(parts), _PARTS_CHECKED)):
            snapshot_cursor = parts[self._hand].table.snapshot_cursor
            if snapshot_cursor is not None and snapshot_cursor.backlog() > _LARGE_BACKLOG:
                return parts[self._hand]
            self._hand = (self._hand + 1) % len(parts)
        return parts[self._first_unread]


def release(entry: Entry) -> None:
    if not isinstance(entry.content, bytes):
        entry.content.shared = False

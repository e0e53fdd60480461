"""A snapshot: some dbs as they were at one instant, read out while they go on changing.

Redis gets this from fork. Here it is copy-on-write by bucket, which is cheap because a bucket is
an immutable bytes object: keeping its old version means keeping a reference.

Opening a snapshot copies no data. It gives each non-empty table a SnapshotCursor, for which each
bucket that exists at that instant is in one of three states:

    unread      It is unchanged since the instant, and the cursor has yet to reach it.
    set aside   It was about to change, so its old records wait in the cursor's backlog.
    read        Its entries have been handed out, and later changes to it cost nothing.

A bucket goes from unread to read, directly or through set aside. The invariants are:

- Before a bucket is changed, split or merged, the table calls `SnapshotCursor.keep`. So each key
  of the instant is read exactly once. Buckets that are added later are never read.
- A large value is a mutable object outside its bucket. From when it is set aside or read until
  `release`, it is marked `shared`. A write command that looks it up gets a clone, which replaces
  it in the table. So a command that is not declared as a write must never edit a value in place.
- The snapshot refers to tables and not to dbs, so FLUSHDB and SWAPDB do not disturb it. LazyFree
  does not take apart a table that has a cursor, or a value that is shared.
- The backlog is the memory that a snapshot costs, so it is read before any unread bucket.

For example, bucket 0 holds a=1 and bucket 1 holds a large hash h:

    Snapshot(dbs)   Both buckets are unread.
    read            It returns a=1, and bucket 0 is read.
    SET a 2         There is nothing to keep.
    HSET h f v      Bucket 1 is set aside, h is marked shared, and HSET edits a clone.
    read            It returns the old h, from the backlog.
    release         The old h has been written, and can be freed.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.database import Database
from shardkv.store.prefetch import prefetch_buckets
from shardkv.store.table.table import Table
from shardkv.store.value import Entry

_PARTS_CHECKED: Final = 16  # Each read checks only this many backlogs, of maybe thousands.
_LARGE_BACKLOG: Final = 256
_MOST_EXPANDED: Final = 128 * 1024  # A read ends once it has expanded so many compressed bytes.


@final
class Part:
    """One db's part of a snapshot, with its counts at the instant."""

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
        self.is_behind = False  # The last read left a backlog.
        self._first_unread: i64 = 0
        self._hand: i64 = 0  # The part whose backlog is checked next.

    def read(self, out: list[Entry], wanted: i64 = 256) -> Part | None:
        """Append about `wanted` entries of one db, and return its part. None at the end."""
        part = self._most_urgent()
        snapshot_cursor = None if part is None else part.table.snapshot_cursor
        if part is not None and snapshot_cursor is not None:
            prefetch_buckets(part.table, snapshot_cursor.next)
            enough = snapshot_cursor.parts.waste + _MOST_EXPANDED
            for _step in range(wanted):
                if len(out) >= wanted or snapshot_cursor.parts.waste >= enough:
                    break
                if not snapshot_cursor.read_some(out):
                    part.table.snapshot_cursor = None
                    break
            self.is_behind = snapshot_cursor.backlog() > 0
        return part

    def close(self) -> None:
        for part in self.parts:
            part.table.snapshot_cursor = None
        self.parts = []

    def _most_urgent(self) -> Part | None:
        """The part to read next: one with a large backlog, or else the first unfinished one."""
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

"""Listing the keys of a table or a db: all at once, by cursor, or at random."""

from typing import Final

from mypy_extensions import i64

from shardkv.protocol.glob import matches
from shardkv.store.database import Database
from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.table.table import Table

_PAUSED_TRIES: Final = 100


def scan_table(table: Table, cursor: i64, count: i64, out: list[bytes], with_data: bool) -> i64:
    """One step of a SCAN. Returns the next cursor, which is 0 at the end.

    It appends about `count` keys to `out`, each followed by its content if `with_data`.
    """
    while True:
        table.enter(table.bucket_of(cursor))
        while table.advance():
            out.append(table.key())
            if with_data:
                out.append(table.data())
            count -= 1
        cursor = table.next_cursor(cursor)
        if cursor == 0 or count <= 0:
            return cursor


def scan_keys(db: Database, cursor: i64, count: i64, out: list[bytes], kind: i64 | None) -> i64:
    """Like `scan_table`, for a db's live keys: all of them, or those of one kind."""
    table = db.table
    doubtful: list[bytes] = []
    while True:
        table.enter(table.bucket_of(cursor))
        while table.advance():
            if _may_be_gone(db):
                doubtful.append(table.key())
            elif kind is None or table.kind() == kind:
                out.append(table.key())
            count -= 1
        cursor = table.next_cursor(cursor)
        if cursor == 0 or count <= 0:
            break
    # Deleting an expired key rearranges buckets, so that waits until the walk is over.
    for key in doubtful:
        if db.is_live(key) and (kind is None or table.kind() == kind):
            out.append(key)
    return cursor


def matching_keys(db: Database, pattern: bytes) -> list[bytes]:
    table = db.table
    keys: list[bytes] = []
    doubtful: list[bytes] = []
    for index in range(table.bucket_count()):
        if index & (AHEAD - 1) == 0:
            prefetch_buckets(table, index)
        table.enter(index)
        while table.advance():
            key = table.key()
            if not matches(pattern, key):
                continue
            if not _may_be_gone(db):
                keys.append(key)
            elif not db.is_due(table.deadline()):
                doubtful.append(key)
    keys.extend([key for key in doubtful if db.is_live(key)])
    return keys


def _may_be_gone(db: Database) -> bool:
    """Whether the key under the cursor is due, or has a due field that may be its last."""
    return db.table.deadlines is not None and db.is_due(db.table.next_deadline())


def random_key(db: Database) -> bytes | None:
    """A random key that has not expired.

    Expired keys may stay, so after many tries one of those will do.
    """
    tries: i64 = 0
    while db.table.count:
        db.table.sample()
        key = db.table.key()
        tries += 1
        if db.is_live(key) or (db.hides_due_keys() and tries >= _PAUSED_TRIES):
            return key
    return None

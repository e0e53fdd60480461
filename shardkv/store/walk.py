"""Going through a table or a db: all at once, by cursor, or by chance."""

from typing import Final

from mypy_extensions import i64

from shardkv.protocol.glob import matches
from shardkv.store.database import Database
from shardkv.store.table import Table
from shardkv.store.value import HASH

_PAUSED_TRIES: Final = 100


def scan_table(table: Table, cursor: i64, count: i64, out: list[bytes], with_data: bool) -> i64:
    """Add about `count` keys, or keys and data in turn. Returns the next cursor; 0 is the end."""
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
    keys: list[bytes] = []
    cursor = scan_table(db.table, cursor, count, keys, False)
    # Expiry rearranges buckets, so it waits until the walk is over.
    for key in keys:
        if db.is_live(key) and (kind is None or db.table.kind() == kind):
            out.append(key)
    return cursor


def matching_keys(db: Database, pattern: bytes) -> list[bytes]:
    table = db.table
    keys: list[bytes] = []
    doubtful: list[bytes] = []
    for index in range(table.bucket_count()):
        table.enter(index)
        while table.advance():
            key = table.key()
            if db.is_due(table.deadline()) or not matches(pattern, key):
                continue
            value = table.value() if table.kind() == HASH else None
            if value is not None and db.is_due(value.next_deadline()):
                doubtful.append(key)  # its last field may be due
            else:
                keys.append(key)
    return keys + [key for key in doubtful if db.is_live(key)]


def random_key(db: Database) -> bytes | None:
    """A live key. While writes are paused due keys stay, and after many tries one will do."""
    tries: i64 = 0
    while db.table.count:
        db.table.sample()
        key = db.table.key()
        tries += 1
        if db.is_live(key) or (db.moment.paused and tries >= _PAUSED_TRIES):
            return key
    return None

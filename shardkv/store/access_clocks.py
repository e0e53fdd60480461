"""Copying access clocks to another process's copy of a db, so that it evicts the same keys."""

from typing import Final

from mypy_extensions import i64

from shardkv.store.database import Database

_BUCKETS_AT_ONCE: Final = 128


def some_clocks(db: Database, cursor: i64) -> tuple[list[bytes], list[int], i64]:
    """The next few keys, their clocks, and the next cursor, which is 0 at the start and the end.

    If the db shrinks between calls, some keys are missed.
    """
    table = db.table
    keys: list[bytes] = []
    clocks: list[int] = []
    stop = min(cursor + _BUCKETS_AT_ONCE, table.bucket_count())
    for index in range(cursor, stop):
        table.enter(index)
        while table.advance():
            keys.append(table.key())
            clocks.append(table.clock())
    return keys, clocks, stop if stop < table.bucket_count() else i64(0)


def set_clocks(db: Database, keys: list[bytes], clocks: list[int]) -> None:
    for at in range(len(keys)):
        db.set_clock(keys[at], clocks[at])

"""Lists a hash's or a set's elements a chunk at a time. The cursor is 0 at the start and end."""

from typing import Final

from mypy_extensions import i64

from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.table.table import Table
from shardkv.store.types.packed import bounds
from shardkv.store.value import EVERYTHING

CHUNK_ITEMS: Final = 128  # It is even, so that a field stays with its value.
LISTED_BYTES: Final = 65536


def list_table(table: Table, cursor: i64, most: i64, out: list[bytes], with_data: bool) -> i64:
    """Append about `most` keys, in whole buckets, and return the next cursor.

    With `with_data`, each key is followed by its content. Unless `most` is EVERYTHING, long
    contents make it stop sooner, since each may have to be expanded.
    """
    listed: i64 = 0
    size: i64 = 0
    while cursor < table.bucket_count():
        if listed >= most or (size >= LISTED_BYTES and most != EVERYTHING):
            return cursor
        if cursor & (AHEAD - 1) == 0:
            prefetch_buckets(table, cursor)
        table.enter(cursor)
        while table.advance():
            out.append(table.key())
            if with_data:
                data = table.data()
                out.append(data)
                size += len(data)
            listed += 1
        cursor += 1
    return 0


def list_packed(packed: bytes, cursor: i64, out: list[bytes]) -> i64:
    listed: i64 = 0
    while cursor < len(packed):
        if listed == CHUNK_ITEMS:
            return cursor
        start, cursor = bounds(packed, cursor)
        out.append(packed[start:cursor])
        listed += 1
    return 0

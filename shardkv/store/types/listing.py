"""Listing a hash's or a set's elements a piece at a time. A piece's cursor is 0 at either end."""

from typing import Final

from mypy_extensions import i64

from shardkv.store.prefetch import AHEAD, prefetch_buckets
from shardkv.store.table.table import Table
from shardkv.store.types.packed import bounds

PIECE: Final = 128  # even, so that a field stays with its value


def list_table(table: Table, cursor: i64, most: i64, out: list[bytes], with_data: bool) -> i64:
    """Append whole buckets until there are about `most` keys, each before its data if asked."""
    listed: i64 = 0
    while cursor < table.bucket_count():
        if listed >= most:
            return cursor
        if cursor & (AHEAD - 1) == 0:
            prefetch_buckets(table, cursor)
        table.enter(cursor)
        while table.advance():
            out.append(table.key())
            if with_data:
                out.append(table.data())
            listed += 1
        cursor += 1
    return 0


def list_packed(packed: bytes, cursor: i64, out: list[bytes]) -> i64:
    listed: i64 = 0
    while cursor < len(packed):
        if listed == PIECE:
            return cursor
        start, cursor = bounds(packed, cursor)
        out.append(packed[start:cursor])
        listed += 1
    return 0

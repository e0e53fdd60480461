"""Brings what is about to be looked up into the CPU's cache, all at once.

In a large table each lookup waits for memory. Done together, those waits overlap. This is
only a hint: input that is not plain RESP ends it, and a wrong guess costs nothing but time.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.parser import RequestParser
from shardkv.protocol.reply import ARRAY
from shardkv.store.database import Database
from shardkv.store.hashing import hash_of
from shardkv.store.table import Table
from shardkv.store.value import HASH, SET, ZSET, Value

AHEAD: Final = 16  # lookups that wait together
_SMALLEST_TABLE: Final = 1 << 17  # bytes; a smaller one stays in the cache anyway
_SMALLEST_COLLECTION: Final = 4096
_MOST_WORDS: Final = 8
_LONGEST_MEMBER: Final = 256  # anything longer is likely a value
_codes: Final = vec[i64]([0] * AHEAD)


def warm_keys(table: Table, keys: list[bytes], start: i64, step: i64) -> None:
    """For the next few of every `step`th key."""
    if table.footprint() < _SMALLEST_TABLE:
        return
    codes = _codes
    count: i64 = 0
    while count < AHEAD and start < len(keys):
        key = keys[start]
        codes[count] = hash_of(key, 0, len(key))
        count += 1
        start += step
    table.warm(codes, count)


def warm_buckets(table: Table, first: i64) -> None:
    """For the next few buckets of a walk in index order."""
    if table.footprint() < _SMALLEST_TABLE:
        return
    codes = _codes
    for at in range(i64(AHEAD)):
        codes[at] = first + at
    table.warm(codes, AHEAD)


@final
class Lookahead:
    def __init__(self) -> None:
        self._codes = vec[i64]([0] * AHEAD)
        self._member_codes = vec[i64]([0] * (AHEAD * 2))

    def warm(self, db: Database | None, parser: RequestParser) -> i64:
        """Gives the requests to run before the next call.

        Takes each first argument for a key. If this request is for a large collection, takes
        the second and last arguments of those that follow for members of it.
        """
        if db is None:
            return AHEAD
        collection = _large_collection(db.table, parser.args)
        if collection is None and db.table.footprint() < _SMALLEST_TABLE:
            return AHEAD
        member_codes = self._member_codes
        members: i64 = 0
        buffer, at = parser.upcoming()
        codes = self._codes
        count: i64 = 0
        end: i64 = len(buffer) - 8  # so that a header can be read without looking
        while count < AHEAD and at < end and buffer[at] == ARRAY:
            words = i64(buffer[at + 1]) - 48
            if words < 1 or words > _MOST_WORDS:
                break
            at += 4
            word: i64 = 0
            while word < words and at < end:
                size = i64(buffer[at + 1]) & 15
                at += 2
                while buffer[at] != 13 and at < end and size < end:
                    size = size * 10 + (i64(buffer[at]) & 15)
                    at += 1
                if at + size >= end:
                    at = end
                elif word == 1:
                    codes[count] = hash_of(buffer, at + 2, size)
                    count += 1
                elif collection is not None and word > 1 and (word == 2 or word == words - 1):
                    member_codes[members] = hash_of(buffer, at + 2, min(size, i64(_LONGEST_MEMBER)))
                    members += 1
                at += size + 4
                word += 1
        if count > 1:
            db.table.warm(codes, count)
            if collection is not None:
                collection.warm(member_codes, members)
        return AHEAD - 1


def _large_collection(table: Table, args: list[bytes]) -> Value | None:
    value = table.value() if len(args) > 1 and table.find(args[0]) else None
    if value is None or (value.kind != HASH and value.kind != SET and value.kind != ZSET):
        return None
    return value if value.size() >= _SMALLEST_COLLECTION else None

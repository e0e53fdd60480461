"""Brings what is about to be looked up into the CPU's cache, all at once.

In a large table each lookup waits for memory. Done together, those waits overlap. This is
only a hint: input that is not plain RESP ends it, and a wrong guess costs nothing but time.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.headers import short_header
from shardkv.protocol.parser import RequestParser
from shardkv.protocol.reply import ARRAY, BULK
from shardkv.store.database import Database
from shardkv.store.table.hashing import hash_of
from shardkv.store.table.table import Table
from shardkv.store.value import HASH, SET, ZSET, Value

AHEAD: Final = 16  # lookups that wait together
_FEWEST_BUCKETS: Final = 512  # fewer stay in the cache anyway
_SMALLEST_COLLECTION: Final = 4096
_MOST_WORDS: Final = 8
_LONGEST_NAME: Final = 256  # anything longer is likely a value
_codes: Final = vec[i64]([0] * AHEAD)


def warm_keys(table: Table, keys: list[bytes], start: i64, step: i64) -> None:
    """For the next few of every `step`th key."""
    if table.bucket_count() < _FEWEST_BUCKETS:
        return
    codes = _codes
    count: i64 = 0
    while count < AHEAD and start < len(keys):
        key = keys[start]
        codes[count] = hash_of(key, 0, len(key))
        count += 1
        start += step
    table.prefetch(codes, count)


def prefetch_buckets(table: Table, first: i64) -> None:
    """For the next few buckets of a walk in index order."""
    if table.bucket_count() < _FEWEST_BUCKETS:
        return
    codes = _codes
    for at in range(i64(AHEAD)):
        codes[at] = first + at
    table.prefetch(codes, AHEAD)


@final
class Prefetcher:
    """Takes each request's first argument for a key."""

    def __init__(self) -> None:
        self._codes = vec[i64]([0] * AHEAD)
        self._count: i64 = 0
        self._member_codes = vec[i64]([0] * (AHEAD * 2))
        self._members: i64 = 0
        self._db: Database | None = None  # that the codes are for

    def prefetch(self, db: Database | None, parser: RequestParser) -> i64:
        """For the requests that follow the one in hand. Gives how many to run before the next call.

        If that one is for a large collection, their second and last arguments count as members.
        """
        if db is None:
            return AHEAD
        collection = _large_collection(db.table, parser.args)
        with_keys = db.table.bucket_count() >= _FEWEST_BUCKETS
        if collection is None and not with_keys:
            return AHEAD
        self._db = db
        buffer, at = parser.upcoming()
        for _request in range(i64(AHEAD)):
            at = self._skim(buffer, at, with_keys, collection is not None)
            if at < 0:
                break
        self.finish()
        if collection is not None:
            collection.prefetch(self._member_codes, self._members)
            self._members = 0
        return AHEAD - 1

    def add_first(self, db: Database | None, parser: RequestParser) -> None:
        """For a client's next request, beside those of other clients. Call `finish` after all."""
        if db is not None and db.table.bucket_count() >= _FEWEST_BUCKETS:
            if db is not self._db or self._count == AHEAD:
                self.finish()
                self._db = db
            buffer, at = parser.upcoming()
            self._skim(buffer, at, True, False)

    def finish(self) -> None:
        if self._db is not None and self._count > 1:
            self._db.table.prefetch(self._codes, self._count)
        self._count = 0

    def _skim(self, buffer: bytes, at: i64, with_key: bool, with_members: bool) -> i64:
        """Note the hash codes of one request. Gives where the next starts, or -1."""
        words, at = short_header(buffer, at, ARRAY)
        if words < 1 or words > _MOST_WORDS:
            return -1
        for word in range(words):
            size, at = short_header(buffer, at, BULK)
            if size < 0 or at + size > len(buffer):
                return -1
            if word == 1 and with_key:
                self._codes[self._count] = hash_of(buffer, at, min(size, i64(_LONGEST_NAME)))
                self._count += 1
            elif with_members and word > 1 and (word == 2 or word == words - 1):
                code = hash_of(buffer, at, min(size, i64(_LONGEST_NAME)))
                self._member_codes[self._members] = code
                self._members += 1
            at += size + 2
        return at


def _large_collection(table: Table, args: list[bytes]) -> Value | None:
    value = table.value() if len(args) > 1 and table.find(args[0]) else None
    if value is None or (value.kind != HASH and value.kind != SET and value.kind != ZSET):
        return None
    return value if value.size() >= _SMALLEST_COLLECTION else None

"""Loads keys a few at a time, so that their waits for main memory overlap."""

from typing import final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.store.database import Database
from shardkv.store.prefetch import AHEAD
from shardkv.store.table.hashing import hash_of
from shardkv.store.value import STRING, Entry, Value


@final
class LoadBatch:
    def __init__(self) -> None:
        self.loaded: i64 = 0  # The keys of all batches so far.
        self._entries = [Entry(b"", STRING, b"") for _ in range(AHEAD)]  # They are used again.
        self._codes = vec[i64]([0] * AHEAD)
        self._count: i64 = 0
        self._timed_codes = vec[i64]([0] * AHEAD)  # Of the keys that have deadlines.
        self._timed_count: i64 = 0

    def add(self, key: bytes, kind: i64, content: bytes | Value, deadline: i64) -> bool:
        """True if the batch is now full, and must be loaded."""
        entry = self._entries[self._count]
        entry.key = key
        entry.kind = kind
        entry.content = content
        entry.deadline = deadline
        code = hash_of(key, 0, len(key))
        self._codes[self._count] = code
        self._count += 1
        if deadline:
            self._timed_codes[self._timed_count] = code
            self._timed_count += 1
        return self._count == AHEAD

    def load_into(self, db: Database) -> bytes | None:
        """Empty the batch. It stops at a key that the db has already, and returns that key."""
        count = self._count
        if db.gains_from_prefetch():
            table = db.table
            table.prefetch(self._codes, count)
            if table.deadlines is not None:
                for at in range(self._timed_count):
                    self._timed_codes[at] = table.bucket_of(self._timed_codes[at])
                table.deadlines.prefetch(self._timed_codes, self._timed_count)
        self._count = 0
        self._timed_count = 0
        for at in range(count):
            entry = self._entries[at]
            if not db.load(entry):
                return entry.key
            entry.content = b""  # The db may evict it, or keep it in a smaller form.
            self.loaded += 1
        return None

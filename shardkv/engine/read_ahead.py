"""Skims the requests that wait in input buffers, so that the store can prefetch their keys.

The first argument of each request is taken for a key. This is only a hint: input that is not
plain RESP ends the skimming, and a wrong guess costs nothing but time.
"""

from typing import Final, final

from librt.vecs import vec
from mypy_extensions import i64

from shardkv.protocol.headers import short_header
from shardkv.protocol.parser import RequestParser
from shardkv.protocol.reply import ARRAY, BULK
from shardkv.store.database import Database
from shardkv.store.prefetch import AHEAD, hash_of_name

_MOST_WORDS: Final = 8


@final
class Prefetcher:
    def __init__(self) -> None:
        self._key_codes = vec[i64]([0] * AHEAD)
        self._keys: i64 = 0
        self._member_codes = vec[i64]([0] * (AHEAD * 2))
        self._members: i64 = 0
        self._db: Database | None = None  # The db that the keys are in.

    def prefetch(self, db: Database | None, parser: RequestParser) -> i64:
        """Prefetch for the pipelined requests that follow the one that has just been parsed.

        If that one is for a large collection, the others probably are too, so their second and
        last arguments are prefetched as its members. Returns how many requests to run before
        calling again.
        """
        if db is None:
            return AHEAD
        args = parser.args
        collection = db.large_collection(args[0]) if len(args) > 1 else None
        with_keys = db.gains_from_prefetch()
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
        """Batch one client's next request with other clients'. Call `finish` after the last."""
        if db is not None and db.gains_from_prefetch():
            if db is not self._db or self._keys == AHEAD:
                self.finish()
                self._db = db
            buffer, at = parser.upcoming()
            self._skim(buffer, at, True, False)

    def finish(self) -> None:
        if self._db is not None and self._keys > 1:
            self._db.prefetch(self._key_codes, self._keys)
        self._keys = 0

    def _skim(self, buffer: bytes, at: i64, with_key: bool, with_members: bool) -> i64:
        """Note the hash codes of one request's names. Returns where the next starts, or -1."""
        words, at = short_header(buffer, at, ARRAY)
        if words < 1 or words > _MOST_WORDS:
            return -1
        for word in range(words):
            size, at = short_header(buffer, at, BULK)
            if size < 0 or at + size > len(buffer):
                return -1
            if word == 1 and with_key:
                self._key_codes[self._keys] = hash_of_name(buffer, at, size)
                self._keys += 1
            elif with_members and word > 1 and (word == 2 or word == words - 1):
                self._member_codes[self._members] = hash_of_name(buffer, at, size)
                self._members += 1
            at += size + 2
        return at

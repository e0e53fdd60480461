"""The dbs that one process owns."""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64

from shardkv.store.database import Database
from shardkv.store.garbage import Garbage
from shardkv.store.journal import Journal
from shardkv.store.moment import Moment
from shardkv.store.observers import Audience
from shardkv.store.value import NEVER

_EMPTY_DB: Final = 1024  # bytes


@final
class Keyspace:
    def __init__(self, databases: int, owned: Iterable[int], audience: Audience) -> None:
        self.moment = Moment()
        self.journal = Journal()
        self.garbage = Garbage()
        self.ready: list[tuple[Database, bytes]] = []
        self.in_use: list[Database] = []  # those that have held a key: a few, of maybe thousands
        self.owned = [
            Database(
                index, self.moment, self.journal, self.garbage, audience, self.ready, self.in_use
            )
            for index in owned
        ]
        self.by_index: list[Database | None] = [None] * databases
        for db in self.owned:
            self.by_index[db.index] = db
        self.expires_unasked = True
        self._next_to_expire: i64 = 0

    def database(self, index: int) -> Database:
        """One that this process is known to own."""
        db = self.by_index[index]
        assert db is not None
        return db

    def footprint(self) -> i64:
        total: i64 = i64(len(self.owned)) * _EMPTY_DB
        for db in self.in_use:
            total += db.table.footprint()
        return total

    def next_deadline(self) -> i64:
        """Nothing falls due before this."""
        earliest: i64 = NEVER
        for db in self.in_use:
            if db.table.deadlines is not None:
                earliest = min(earliest, db.table.deadlines.earliest())
        return earliest

    def expire_some(self) -> bool:
        """Delete a few due keys, taking the dbs in turn. False when nothing is due."""
        if self.moment.paused or self.moment.loading or not self.expires_unasked:
            return False
        for _ in range(len(self.in_use)):
            self._next_to_expire = (self._next_to_expire + 1) % len(self.in_use)
            db = self.in_use[self._next_to_expire]
            deleted: i64 = 0
            while deleted < 32 and db.expire_some():
                deleted += 1
            if deleted:
                return True
        return False

"""The dbs that one process owns.

There may be thousands, so nothing that runs for each command or turn may walk them. Instead a db
joins a list when it changes, and `recount` brings the totals up to date from that list.
"""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64

from shardkv.store.database import ChangedDbs, Database
from shardkv.store.execution_context import ExecutionContext
from shardkv.store.journal import Journal
from shardkv.store.lazyfree import LazyFree
from shardkv.store.limits import Limits
from shardkv.store.observers import KeyspaceObserver
from shardkv.store.table.deadlines import DeadlineIndex
from shardkv.store.value import NEVER

_EMPTY_DB: Final = 1024  # The bytes that an empty db takes.


class SizeObserver:
    """Is told when a db's size changes. This base class ignores it."""

    def recounted(self, db: Database) -> None:
        """The db has changed, and `db.counted` is its new footprint."""


@final
class Keyspace:
    def __init__(
        self,
        databases: int,
        owned: Iterable[int],
        observer: KeyspaceObserver,
        execution: ExecutionContext | None = None,
    ) -> None:
        self.execution = ExecutionContext() if execution is None else execution
        self.journal = Journal()
        self.moves = Journal()  # Records only MOVE and SWAPDB, for when `journal` is off.
        self.limits = Limits()
        self.lazyfree = LazyFree()
        self.ready: list[tuple[Database, bytes]] = []
        self.size_observer = SizeObserver()
        self._changed = ChangedDbs()
        self._observer = observer
        self.owned: list[Database] = []
        self.by_index: list[Database | None] = [None] * databases
        for index in owned:
            self.add(index)
        self.expires_unasked = True
        self._data_size: i64 = 0
        self._deadlines = DeadlineIndex()  # Here the index's bucket numbers are db numbers.

    def make_known(self, index: int) -> None:
        """Let `by_index` reach this db, whichever process owns it."""
        while len(self.by_index) <= index:
            self.by_index.append(None)

    def add(self, index: int) -> Database:
        """Own one more db, which is empty."""
        self.make_known(index)
        db = self.by_index[index] = Database(
            index,
            self.execution,
            self.limits,
            self.journal,
            self.lazyfree,
            self._observer,
            self.ready,
            self._changed,
        )
        self.owned.append(db)
        return db

    def database(self, index: int) -> Database:
        """The db of that number, which this process must own."""
        db = self.by_index[index]
        assert db is not None
        return db

    @property
    def in_use(self) -> list[Database]:
        """The dbs that hold keys. This walks every db, so keep it off hot paths."""
        return [db for db in self.owned if db.size()]

    def recount(self) -> None:
        changed = self._changed
        while changed.first is not None:
            db = changed.first
            changed.first = db.next_changed
            db.is_changed = False
            size = db.table.footprint()
            self._data_size += size - db.counted
            db.counted = size
            deadlines = db.table.deadlines
            if deadlines is not None and not db.keeps_keys:
                self._deadlines.lower(db.index, deadlines.floor)
            self.size_observer.recounted(db)

    def footprint(self) -> i64:
        self.recount()
        return self.overhead() + self._data_size

    def overhead(self) -> i64:
        """The footprint while every db is empty."""
        return i64(len(self.owned)) * _EMPTY_DB

    def next_deadline(self) -> i64:
        """Nothing falls due before this."""
        self.recount()
        return self._deadlines.earliest()

    def expire_some(self) -> bool:
        """Delete a few due keys of a random db that has some. False when nothing is due."""
        if self.execution.paused or self.execution.loading or not self.expires_unasked:
            return False
        self.recount()
        deleted: i64 = 0
        while not deleted:
            index = self._deadlines.any_due(self.execution.now)
            if index < 0:
                return False
            db = self.database(index)
            while deleted < 32 and not db.keeps_keys and db.expire_some():
                deleted += 1
            deadlines = None if db.keeps_keys else db.table.deadlines
            self._deadlines.assign(index, i64(NEVER) if deadlines is None else deadlines.earliest())
        return True

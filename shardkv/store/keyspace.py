"""The dbs that one process owns.

There may be thousands, so nothing that runs for each command or turn may walk them. Instead a db
joins a list when it changes, and `recount` brings the totals up to date from that list.
"""

from collections.abc import Iterable
from typing import Final, final

from mypy_extensions import i64

from shardkv.store.compression.cycle import CompressionCycle
from shardkv.store.database import ChangedDbs, Database
from shardkv.store.execution_context import ExecutionContext
from shardkv.store.journal import Journal
from shardkv.store.lazyfree import LazyFree
from shardkv.store.limits import Limits
from shardkv.store.observers import KeyspaceObserver
from shardkv.store.table.deadlines import DeadlineIndex
from shardkv.store.table.table import Table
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
        self.compression = CompressionCycle()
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
        self._saved: i64 = 0
        self._deadlines = DeadlineIndex()  # Here the index's bucket numbers are db numbers.

    def make_known(self, index: int) -> None:
        """Let `by_index` reach this db, whichever process owns it."""
        while len(self.by_index) <= index:
            self.by_index.append(None)

    def add(self, index: int) -> Database:
        """Own one more db, which is empty."""
        db = self.new_db(index, None)
        self.make_known(index)
        self.by_index[index] = db
        self.owned.append(db)
        return db

    def new_db(self, index: int, keys_from: Database | None) -> Database:
        """A db for `attach`. It silently takes the keys of one that another keyspace has."""
        db = Database(
            index,
            self.execution,
            self.limits,
            self.journal,
            self.lazyfree,
            self._observer,
            self.ready,
            self._changed,
        )
        if keys_from is not None:
            db.set_table(keys_from.table)
            keys_from.set_table(Table())
        return db

    def attach(self, db: Database) -> None:
        """Own a db that is new or was detached. The size observer has yet to hear of it."""
        self.by_index[db.index] = db
        self.owned.append(db)
        self._count(db)
        self.ready.extend([(db, key) for key in db.waiters])

    def detach(self, db: Database) -> None:
        """Stop owning a db. It must not change until it is attached again."""
        self.recount()
        self.by_index[db.index] = None
        self.owned.remove(db)
        self.compression.forget(db)
        self._data_size -= db.counted
        self._saved -= db.counted_saving
        db.counted = db.counted_saving = 0
        self._deadlines.assign(db.index, NEVER)
        self.ready[:] = [each for each in self.ready if each[0] is not db]

    def discard(self, db: Database) -> None:
        """Free, in slices, the keys of a db that this keyspace does not own."""
        self.lazyfree.add_table(db.table)
        db.set_table(Table())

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
            self._count(db)
            self.size_observer.recounted(db)

    def _count(self, db: Database) -> None:
        size = db.table.footprint()
        self._data_size += size - db.counted
        db.counted = size
        saving = db.saved_memory()
        self._saved += saving - db.counted_saving
        db.counted_saving = saving
        self.compression.note_change(db)
        deadlines = db.table.deadlines
        if deadlines is not None and not db.keeps_keys:
            self._deadlines.lower(db.index, deadlines.floor)

    def footprint(self) -> i64:
        self.recount()
        return self.overhead() + self._data_size

    def saved_memory(self) -> i64:
        """The bytes that compression saves."""
        self.recount()
        return self._saved

    def plain_size(self) -> i64:
        """What `footprint` would be without compression."""
        return self.footprint() + self._saved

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

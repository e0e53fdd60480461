"""Taking back a script's writes, so that it can start again under a hold."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.command import WRITE
from shardkv.engine.context import ServerContext
from shardkv.store.database import Database
from shardkv.store.value import Entry

_CHEAP_TO_COPY: Final = 1 << 20  # bytes


@final
class Savepoint:
    """Made before a script's first write. It copies each key before that is first written."""

    def __init__(self, context: ServerContext, copies_large_values: bool) -> None:
        self._context = context
        self._copies_large_values = copies_large_values
        self._journal_mark = context.keyspace.journal.mark()
        self._moves_mark = context.keyspace.moves.mark()
        self._events = context.events.emitted
        self._before: dict[tuple[Database, bytes], Entry | None] = {}
        self._reader: Database | None = None  # the db of the last step, if that only read
        self._expired_before_read: i64 = 0

    def prepare_for(self, step: Call, other_dbs: list[int]) -> bool:
        """False if the step does something that cannot be taken back."""
        if not self.is_intact():
            return False
        keyspace = self._context.keyspace
        db = keyspace.database(step.client.db)
        if not step.command.flags & WRITE:
            self._reader = db
            self._expired_before_read = _expired_in(db)
            return True
        self._reader = None
        keys = [key for key, _ in step.command.locate_keys(step.args)]
        if not keys or step.command.name == b"sort":  # SORT reads keys that it does not name
            return False
        dbs = [db] + [keyspace.database(index) for index in other_dbs]
        return all([self._copy(each, key) for each in dbs for key in keys])  # noqa: C419

    def is_intact(self) -> bool:
        """A read that deleted a due key has changed something of which there is no copy."""
        return self._reader is None or _expired_in(self._reader) == self._expired_before_read

    def roll_back(self) -> None:
        context = self._context
        execution = context.keyspace.execution
        execution.loading, was_loading = True, execution.loading  # so that nothing counts as due
        for (db, key), entry in self._before.items():
            if entry is None:
                db.delete(key, b"")
            else:
                db.place(key, entry, b"")
        execution.loading = was_loading
        context.keyspace.journal.go_back(self._journal_mark)
        context.keyspace.moves.go_back(self._moves_mark)
        context.events.withdraw(self._events)

    def _copy(self, db: Database, key: bytes) -> bool:
        if (db, key) in self._before:
            return True
        execution = db.execution
        execution.reading = False
        execution.loading, was_loading = True, execution.loading
        entry = db.entry(key, False)
        execution.loading = was_loading
        if entry is not None and not isinstance(entry.content, bytes):
            if entry.content.charged > _CHEAP_TO_COPY and not self._copies_large_values:
                return False
            entry = Entry(key, entry.kind, entry.content.clone(), entry.deadline)
        self._before[db, key] = entry
        return True


def _expired_in(db: Database) -> i64:
    return db.stats.expired + db.stats.expired_fields

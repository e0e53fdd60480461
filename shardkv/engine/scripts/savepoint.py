"""Taking back a script's writes in one process, so that the script can start again."""

from typing import Final, final

from shardkv.engine.context import ServerContext
from shardkv.store.database import Database
from shardkv.store.observers import EXPIRED
from shardkv.store.value import HASH, LIST, Entry

_CHEAP_TO_COPY: Final = 1 << 20  # Bytes.
_CHEAP_LIST: Final = 64 << 20  # A copy of a list shares its chunks.


@final
class Savepoint:
    """It keeps a copy of each key from before the script first wrote it.

    Keys that expire meanwhile stay expired, since that is not the script's doing.
    """

    def __init__(self, context: ServerContext) -> None:
        keyspace = context.keyspace
        self._keyspace = keyspace
        self._journal_mark = keyspace.journal.mark()
        self._moves_mark = keyspace.moves.mark()
        self._before: dict[tuple[Database, bytes], Entry | None] = {}
        self._expiries: list[tuple[int, bytes, list[bytes]]] = []
        keyspace.journal.expiries = self._expiries

    def copy(self, db: Database, key: bytes, even_if_large: bool) -> bool:
        """Save a key before it is written. False if its value is too large to copy."""
        if (db, key) in self._before:
            return True
        db.execution.writing = True  # This has an expired key deleted now, even during a pause.
        entry = db.peek(key)
        if entry is not None and not isinstance(entry.content, bytes):
            limit = _CHEAP_LIST if entry.kind == LIST else _CHEAP_TO_COPY
            if entry.content.charged > limit and not even_if_large:
                return False
            entry = Entry(key, entry.kind, entry.content.clone(), entry.deadline)
        self._before[db, key] = entry
        return True

    def restore_keys(self) -> None:
        """Put the saved keys back.

        The caller then withdraws the events, and calls `restore_log`.
        """
        self.close()
        for (db, key), entry in self._before.items():
            if entry is None:
                db.delete(key, b"")
            else:
                db.place(key, entry, b"")
        self._before = {}

    def restore_log(self) -> None:
        keyspace = self._keyspace
        keyspace.journal.go_back(self._journal_mark)
        keyspace.moves.go_back(self._moves_mark)
        for index, name, args in self._expiries:
            keyspace.journal.record(index, name, args)
            if name == b"DEL":
                keyspace.database(index).notify(EXPIRED, b"expired", args[0])
            else:
                keyspace.database(index).notify(1 << HASH, b"hexpired", args[0])

    def close(self) -> None:
        self._keyspace.journal.expiries = None

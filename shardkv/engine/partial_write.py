"""Bringing the log level with memory after a write command that failed half-way."""

from shardkv.engine.call import Call
from shardkv.formats.rdb.dump import log_entry
from shardkv.store.database import Database
from shardkv.store.journal import Journal
from shardkv.store.value import Entry


def log_present_state(call: Call) -> None:
    """Log what the command could have touched, as it is now.

    If this raises too, the worker dies, and its replacement has exactly what the log has.
    """
    context = call.context
    command = call.command
    journal = context.keyspace.journal
    indexes: list[int] = [call.db.index]
    if command.reach is not None:
        indexes += command.reach(call, call.db.index, call.args)
    keys = _keys_of(call)
    for index in dict.fromkeys(indexes):
        db = context.keyspace.by_index[index]
        if db is None:
            continue
        if keys:
            for key in keys:
                journal.record(index, b"DEL", [key])
            entries = [db.peek(key) for key in keys]
            _log_entries(journal, db, [entry for entry in entries if entry is not None])
        else:
            journal.record(index, b"FLUSHDB", [])
            _log_entries(journal, db, db.entries())


def _keys_of(call: Call) -> list[bytes]:
    try:
        return list(dict.fromkeys(key for key, _ in call.command.locate_keys(call.args)))
    except Exception:
        return []  # the arguments may be what the command stumbled over


def _log_entries(journal: Journal, db: Database, entries: list[Entry]) -> None:
    for entry in entries:
        content = entry.content
        if not isinstance(content, bytes) and content.is_gone():
            db.delete(entry.key)  # it was emptied, and the command did not get to say so
        else:
            log_entry(journal, db.index, entry)

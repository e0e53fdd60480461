"""Logging for commands that only some servers have."""

from shardkv.engine.call import Call
from shardkv.formats.rdb.dump import log_entry


def log_result(call: Call, name: bytes) -> None:
    """Log what a key now holds in place of the command, so that any server can replay it."""
    if not call.is_logging():
        return
    entry = call.db.peek(name)
    if entry is None:
        call.log(b"DEL", [name])
    else:
        call.logged = True
        log_entry(call.context.keyspace.journal, call.db.index, entry)

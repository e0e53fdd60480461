"""Waking the readers that wait with CLAIM, for which no entry need be added to the stream."""

from functools import partial
from typing import Final

from shardkv.engine.call import Call
from shardkv.engine.context import ServerContext
from shardkv.engine.dispatch import serve_waiters
from shardkv.store.database import Database

_RETRY_MILLISECONDS: Final = 10
# The due time and the ticket of each stream's timer. A stream has one, however many readers wait.
_timers: Final[dict[tuple[Database, bytes], tuple[int, int]]] = {}


def wake_readers(call: Call, name: bytes) -> None:
    """Have the stream's blocked readers look again once this command has ended."""
    if name in call.db.waiters:
        call.context.keyspace.ready.append((call.db, name))


def wake_readers_after(context: ServerContext, db: Database, name: bytes, delay: int) -> None:
    """Have them look again within `delay` milliseconds. Those that go on waiting must ask again."""
    timers = context.timers
    due = timers.clock() + delay
    earlier = _timers.get((db, name))
    if earlier is not None:
        if earlier[0] <= due:
            return
        timers.cancel(earlier[1])
    _timers[db, name] = due, timers.after(delay, partial(_on_time, context, db, name))


def _on_time(context: ServerContext, db: Database, name: bytes) -> None:
    del _timers[db, name]
    if name not in db.waiters:
        return
    execution = db.execution
    # A claim is a write, so it must not run during a pause or in the middle of other work.
    is_paused = execution.paused or db.is_paused
    if is_paused or execution.loading or execution.is_suspended or context.peers.holding:
        wake_readers_after(context, db, name, _RETRY_MILLISECONDS)
    else:
        context.keyspace.ready.append((db, name))
        serve_waiters(context)

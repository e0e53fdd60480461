"""Keeps the data within `maxmemory`, `db-maxmemory` and each tenant's `maxmemory`.

Near a limit a write first pays for some compression. It then evicts enough for itself. Any further
excess is evicted in short slices between turns of the event loop. For `maxmemory`, the worker with
the most evictable data does the evicting.
"""

from typing import Final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.client import TRACKING
from shardkv.engine.command import DB, GROWS, MAY_WRITE, WRITE, Command
from shardkv.engine.conditions import IS_BUSY, IS_LOADING, LIMITED, PAUSED
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import EVICT_SOON, IS_FULL
from shardkv.protocol.errors import OUT_OF_MEMORY, ReplyError
from shardkv.store.database import Database
from shardkv.store.eviction import Budget
from shardkv.store.value import NEVER

_SLICE: Final = 0.001  # seconds
_SLICE_INTERVAL: Final = 3  # Milliseconds. Clients get at least one between slices.
_EVICTIONS_PER_CLOCK_READ: Final = 8
_LEAST_QUOTA: Final = 4096  # A write evicts at most this many bytes, plus twice its own size.
_REQUEST_INTERVAL: Final = 2  # Milliseconds between requests that another worker evict.
# A worker evicts too if its evictable data is within 1/16 of the largest worker's.
_MARGIN: Final = 16
_COMPRESSION_MARGIN: Final = 512 * 1024  # With less room than this, writes pay for compression.
_NO_EVICTING: Final = PAUSED | IS_LOADING | IS_BUSY


def make_room(call: Call, command: Command, flags: i64, args: list[bytes], db: i64) -> None:
    """Evict before a command that will find `db` selected. Raises if it may not grow."""
    context = call.context
    if not flags & (WRITE | MAY_WRITE):
        # A tracking client must get the invalidations for pending evictions before its reply.
        urgent = context.eviction.limits_changed or call.client.mode & TRACKING != 0
        if urgent and command.scope == DB:
            relieve(context)
        return
    if call.namespace.mode & PAUSED:
        return  # Its keys cannot be evicted now, and the command comes here again after the pause.
    # While slices are working off an excess, a write evicts only for itself.
    quota: i64 = 1 if context.eviction.scheduled else _LEAST_QUOTA
    size: i64 = 0
    for arg in args:
        size += len(arg)
    if command.dbs.is_destination:
        db = command.dbs.last_named(args, call.namespace.dbs, db)
    if context.owns(db):
        budget = context.eviction.budget_of(db)
        if _room(context, budget) < size + _COMPRESSION_MARGIN:
            context.keyspace.database(db).compress_for(size)
            context.keyspace.recount()
        _evict(context, budget, quota + 2 * size)
    if flags & GROWS:
        if is_out_of_memory(call, db):
            raise ReplyError(OUT_OF_MEMORY)
    elif command.dbs.is_destination and _is_refused_by_budget(call, db):
        raise ReplyError(OUT_OF_MEMORY)  # MOVE adds nothing to the server, but does to that db.


def relieve(context: ServerContext) -> bool:
    """Evict for one bounded slice. True if more is needed."""
    context.eviction.limits_changed = False
    if not context.eviction.has_limits:
        return False
    budget = context.eviction.next_over_limit()
    if _evict(context, budget, NEVER):
        return True
    if budget is None or context.mode & _NO_EVICTING or context.eviction.next_over_limit() is None:
        return False
    _continue_in(context, _SLICE_INTERVAL)
    return True


def is_out_of_memory(call: Call, db: int) -> bool:
    """Whether a limit is exceeded that no eviction can restore, so that this db must not grow."""
    context = call.context
    if not (context.mode | call.namespace.mode) & LIMITED:
        return False
    excess = _excess(context)
    if excess > 0:
        excess -= context.eviction.evictable()
    return (excess > 0 and excess > context.peers.evictable()[0]) or _is_refused_by_budget(call, db)


def _is_refused_by_budget(call: Call, db: int) -> bool:
    if not _is_full(call.context, db):
        return False
    call.namespace.note_refusal(b"maxmemory", "refusing writes, since nothing can be evicted")
    return True


def _is_full(context: ServerContext, db: int) -> bool:
    if context.owns(db):
        budget = context.eviction.budget_of(db)
        return budget is not None and budget.is_full()
    # The db is on another worker. Without a hold the command cannot run yet, and it is checked
    # again once it has one.
    limited = context.peers.holding and db in context.shared.settings.db_maxmemory
    return limited and bool(context.invoke(db, IS_FULL, db))


@IS_FULL.implement
def _is_full_for_peer(context: ServerContext, db: int) -> bool:
    return _is_full(context, db)


def room_for(context: ServerContext, db: Database) -> int:
    """The bytes by which the db can grow before it meets a limit."""
    return _room(context, context.eviction.budget_of(db.index))


def _room(context: ServerContext, budget: Budget | None) -> i64:
    room = -_excess(context) if context.eviction.limit else i64(NEVER)
    return room if budget is None else min(room, -budget.excess())


def _excess(context: ServerContext) -> i64:
    limit = context.eviction.limit
    return context.keyspace.footprint() + context.peers.memory() - limit if limit else i64(0)


def _evict(context: ServerContext, budget: Budget | None, quota: i64) -> bool:
    """Evict for a budget, then for the server's. True if the quota or the slice ran out."""
    if context.mode & _NO_EVICTING:
        return False
    deadline = 0.0
    evictions: i64 = 0
    while True:
        if budget is not None and budget.must_evict():
            chosen = budget.choose()
        else:
            chosen = context.eviction.choose() if _must_give_way(context) else None
        if chosen is None:
            return False
        if evictions == 0:
            deadline = time() + _SLICE
        evictions += 1
        if quota <= 0 or (evictions % _EVICTIONS_PER_CLOCK_READ == 0 and time() > deadline):
            _continue_in(context, _SLICE_INTERVAL if quota > 0 else 1)
            return True
        quota -= chosen.evict_nominee()
        context.keyspace.recount()


def _must_give_way(context: ServerContext) -> bool:
    """Whether this worker should evict for the server's limit."""
    excess = _excess(context)
    if excess <= 0:
        return False
    eviction = context.eviction
    _, largest, its_db = context.peers.evictable()
    # Without the margin, two workers of one size would hand the job back and forth key by key.
    if eviction.evictable() >= largest - largest // _MARGIN:
        return True
    now = context.keyspace.execution.now
    if abs(now - eviction.last_request) >= _REQUEST_INTERVAL:
        eviction.last_request = now
        context.notify(its_db, EVICT_SOON, 1)
    # The excess is so large that the other worker must be busy or down, so do not wait for it.
    return excess > eviction.limit // 4


@EVICT_SOON.implement
def _continue_in(context: ServerContext, milliseconds: int) -> None:
    eviction = context.eviction

    def resume() -> None:
        eviction.scheduled = False
        relieve(context)
        # Otherwise other workers would evict for memory that is already free.
        context.publish_stats()

    if not eviction.scheduled:
        eviction.scheduled = True
        context.timers.after(milliseconds, resume)

"""What goes with a db to another worker besides its keys.

That is its watches, tracked keys and counters, a replica's position in its master's stream and,
if the db is a tenant's, the tenant's counters and slow commands.
"""

from typing import Any

from shardkv.config.tenant import HOST
from shardkv.engine.context import ServerContext
from shardkv.engine.namespace import Namespace
from shardkv.engine.roles import followed_scope, role_of
from shardkv.ipc.messages import ReceiveDbs
from shardkv.store.database import Database
from shardkv.worker.worker import Worker

DbState = dict[str, Any]

_DB_COUNTERS = ("commands", "hits", "misses", "expired", "expired_fields", "evicted")
# With more tracked keys than this, the caches of the db are invalidated, to keep the switch short.
_MOST_TRACKED = 4096


def pack(worker: Worker, dbs: list[Database]) -> DbState:
    context = worker.context
    namespaces = {_namespace_of(context, db) for db in dbs}
    scopes = {followed_scope(context.shared, each.tenant) for each in namespaces}
    return {
        "dbs": {db.index: _pack_db(context, db) for db in dbs},
        "tenants": {each.id: _pack_tenant(context, each) for each in namespaces if each.id != HOST},
        "positions": {
            scope: worker.replication.position_to_hand_on(scope)
            for scope in scopes
            if scope is not None
        },
    }


def take_positions(worker: Worker, state: DbState, order: ReceiveDbs) -> None:
    """They must be in the log before the manifest gives the dbs to this worker."""
    for scope, position in state["positions"].items():
        follows = role_of(worker.context.shared, scope).follows  # It may have just been promoted.
        at = tuple(position) if position is not None and follows else None
        worker.replication.take_position(scope, at, may_log=not order.unlogged)
    worker.log_writer.commit()


def unpack(context: ServerContext, state: DbState) -> None:
    """The dbs are this worker's now."""
    for index, (counters, watches, tracked) in state["dbs"].items():
        db = context.keyspace.database(index)
        for name, count in zip(_DB_COUNTERS, counters, strict=True):
            setattr(db.stats, name, count)
        for token, keys, is_spoiled in watches:
            for key in keys:
                db.watches.add(token, key)
            db.watches.by_token[token].spoiled = is_spoiled
        for key, readers in tracked:
            for reader in readers:
                _namespace_of(context, db).notifier.tracked.remember(index, key, reader)
    for tenant, (stats, seconds, slow_commands) in state["tenants"].items():
        namespace = context.namespaces.of(tenant)
        namespace.stats.take_over(stats)
        for index, used in seconds.items():
            namespace.usage.account(index).seconds += used
        context.slowlog.take_over(tenant, slow_commands)


def forget(context: ServerContext, dbs: list[Database]) -> None:
    """Another worker has the dbs, and with them all that was packed."""
    for db in dbs:
        _namespace_of(context, db).notifier.tracked.forget(db.index)
    for namespace in {_namespace_of(context, db) for db in dbs}:
        if namespace.id != HOST:
            namespace.vacate()
            context.slowlog.of(namespace.id).commands.clear()


def _namespace_of(context: ServerContext, db: Database) -> Namespace:
    return context.namespaces.live.get(db.tenant, context.namespaces.host)


def _pack_db(context: ServerContext, db: Database) -> list[Any]:
    tracked = _namespace_of(context, db).notifier.tracked
    if len(tracked.readers_in(db.index)) > _MOST_TRACKED:
        tracked.flushed(db.index)
    return [
        [getattr(db.stats, name) for name in _DB_COUNTERS],
        [(token, [*each.keys], each.spoiled) for token, each in db.watches.by_token.items()],
        [(key, [*readers]) for key, readers in tracked.readers_in(db.index).items()],
    ]


def _pack_tenant(context: ServerContext, namespace: Namespace) -> list[Any]:
    return [
        namespace.stats.export(),
        {index: account.seconds for index, account in namespace.usage.by_db.items()},
        [*context.slowlog.of(namespace.id).commands.values()],
    ]

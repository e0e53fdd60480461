"""A client's watches. Each is kept by the worker that owns the watched db."""

from shardkv.engine.client import IN_MULTI, MULTI_FAILED, Client
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import DROP_WATCH, WATCH_HOLDS


def watches_hold(context: ServerContext, client: Client) -> bool:
    token = client.watch_token()
    return all(context.invoke(db, WATCH_HOLDS, db, token) for db in client.watched_dbs)


def drop_watches(context: ServerContext, client: Client) -> None:
    if client.watched_dbs:
        for db in client.watched_dbs:
            context.notify(db, DROP_WATCH, db, client.watch_token())
        client.watched_dbs = []
        client.watch_round += 1


def end_transaction(context: ServerContext, client: Client) -> None:
    client.mode &= ~(IN_MULTI | MULTI_FAILED)
    client.queue = []
    client.queue_size = 0
    drop_watches(context, client)


@WATCH_HOLDS.implement
def _watch_holds(context: ServerContext, index: int, token: int) -> bool:
    db = context.keyspace.database(index)
    watch = db.watches.by_token.get(token)
    if watch is None:
        return False  # The watch was lost with a worker that died.
    for key in watch.keys:
        if db.is_overdue(key):  # Without a pause, this lookup deletes it and spoils the watch.
            return False
    return not watch.spoiled


@DROP_WATCH.implement
def _drop_watch(context: ServerContext, index: int, token: int) -> None:
    context.keyspace.database(index).watches.drop(token)

"""What one process knows of its clients, in the fields of CLIENT LIST."""

from typing import Any, Final

from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.engine.call import Call
from shardkv.engine.client import (
    BROADCAST,
    CLOSING,
    IN_MULTI,
    MONITORING,
    NO_EVICT,
    NO_TOUCH,
    REPLICA,
    SUBSCRIBED,
    TRACKING,
    watcher_of,
)
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import DESCRIBE_CLIENTS

Row = dict[str, Any]

FLAG_ORDER: Final = b"OSMPxbtRBcUeT"
_MODE_FLAGS: Final = {
    MONITORING: b"O",
    REPLICA: b"S",
    SUBSCRIBED: b"P",
    IN_MULTI: b"x",
    TRACKING: b"t",
    BROADCAST: b"B",
    CLOSING: b"c",
    NO_EVICT: b"e",
    NO_TOUCH: b"T",
}


def client_footprint(call: Call) -> int:
    """The memory that grows with what a client sends, or leaves unread."""
    client = call.client
    unread, unsent = call.buffer_sizes()
    total = unread + unsent + int(client.queue_size)
    total += len(client.name) + len(client.library) + len(client.library_version)
    for db in client.watched_dbs:
        if call.context.owns(db):
            watch = call.context.keyspace.database(db).watches.by_token.get(client.watch_token())
            total += 0 if watch is None else watch.size
    if client.mode & (SUBSCRIBED | BROADCAST):
        for registry in [*call.namespace.subscriptions.kinds, call.namespace.listeners.prefixes]:
            total += registry.footprint_of(client.id)
    return total


@DESCRIBE_CLIENTS.implement
def _describe_clients(
    context: ServerContext, tenant: int, ids: list[int] | None
) -> tuple[list[Row], dict[int, int]]:
    """The rows of some or all clients, and how many keys each client watches here.

    A tenant is shown its own clients, and the host everyone's.
    """
    calls: list[Call] = context.clients.calls()
    if tenant != HOST:
        calls = [call for call in calls if call.client.tenant == tenant]
    wanted = set(ids or [])
    watched: dict[int, int] = {}
    for db in [db for db in context.keyspace.owned if len(db.watches.by_token)]:
        for token, watch in db.watches.by_token.items():
            watched[watcher_of(token)] = watched.get(watcher_of(token), 0) + len(watch.keys)
    return [_row(call) for call in calls if ids is None or call.client.id in wanted], watched


def _row(call: Call) -> Row:
    client = call.client
    subscriptions = call.namespace.subscriptions
    now: i64 = call.context.keyspace.execution.now
    unread, unsent = call.buffer_sizes()
    backlog = unsent - int(call.reply.size())
    redirect = call.namespace.listeners.redirect_of(client.id)  # A worker knows of no trackers.
    return {
        "id": client.id,
        "addr": client.address,
        "laddr": client.local_address,
        "fd": call.descriptor(),
        "name": client.name,
        "age": max(now - client.created, i64(0)) // 1000,
        "idle": max(now - client.last_active, i64(0)) // 1000,
        "flags": _flags(call),
        "db": call.namespace.dbs.number_of(client.db),
        "sub": subscriptions.channels.count_of(client.id),
        "psub": subscriptions.patterns.count_of(client.id),
        "ssub": subscriptions.shard_channels.count_of(client.id),
        "multi": len(client.queue) if client.mode & IN_MULTI else -1,
        "watch": 0,  # the sum over the workers goes here
        "qbuf": unread,
        "qbuf-free": 0,  # no buffer is kept ahead of need, for input or for output
        "argv-mem": sum([len(arg) for arg in call.args]),
        "multi-mem": client.queue_size,
        "rbs": 0,
        "rbp": 0,
        "obl": call.reply.size(),
        "oll": 1 if backlog else 0,
        "omem": backlog,
        "tot-mem": client_footprint(call),
        "events": b"rw" if backlog else b"r",
        "cmd": client.last_command,
        "user": client.user,
        "redir": max(redirect, 0) if client.mode & TRACKING else redirect,
        "resp": 3 if client.resp3 else 2,
        "lib-name": client.library,
        "lib-ver": client.library_version,
        "tenant": call.namespace.tenant,
    }


def _flags(call: Call) -> bytes:
    """In no particular order."""
    client = call.client
    flags = [letter for mode, letter in _MODE_FLAGS.items() if client.mode & mode]
    tracker = call.namespace.listeners.trackers.get(client.id)
    if tracker is not None and tracker.redirect_is_broken:
        flags.append(b"R")
    if call.is_blocked():
        flags.append(b"b")
    if client.is_on_unix_socket():
        flags.append(b"U")
    return b"".join(flags)

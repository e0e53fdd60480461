"""Client-side caching: noting what a client reads, and telling it when that changes."""

from typing import Final

from shardkv.engine.access.confinement import find_client, may_hear_of_db
from shardkv.engine.call import Call
from shardkv.engine.client import BROADCAST, CACHING_GIVEN, NO_LOOP, OPT_IN, OPT_OUT
from shardkv.engine.command import DB, READONLY
from shardkv.engine.context import ServerContext
from shardkv.engine.events.tracked_keys import EVERY_DB
from shardkv.engine.events.trackers import Tracker
from shardkv.engine.namespace import Namespace
from shardkv.engine.procedures import INVALIDATE, INVALIDATE_ALL, INVALIDATE_PREFIX
from shardkv.protocol.reply import Reply

_AS_PUSH: Final = b">2\r\n$10\r\ninvalidate\r\n"
_AS_MESSAGE: Final = b"*3\r\n$7\r\nmessage\r\n$20\r\n__redis__:invalidate\r\n"
_REDIRECT_BROKEN: Final = b">2\r\n$21\r\ntracking-redir-broken\r\n:%d\r\n"


def remember_reads(call: Call) -> None:
    """Note the keys that a tracking client has read. For a script, its commands do this."""
    command = call.command
    mode = call.client.mode
    if not command.flags & READONLY or command.scope != DB or command.family == "scripting":
        return
    if mode & BROADCAST or mode & (OPT_OUT if mode & CACHING_GIVEN else OPT_IN):
        return
    for key, _ in command.locate_keys(call.args):
        call.namespace.notifier.tracked.remember(call.db.index, key, call.client.id)


def invalidate_here(reader: Call, db: int, key: bytes, writer: int) -> None:
    """On a worker: tell a client whose socket it has."""
    context, client = reader.context, reader.client
    is_hidden = client.mode & NO_LOOP != 0 and client.id == writer
    if not is_hidden and may_hear_of_db(context, client.id, db):
        context.clients.push(client.id, b"", _AS_PUSH + _encode([key]))


@INVALIDATE.implement
def _invalidate(
    context: ServerContext, tenant: int, db: int, key: bytes, readers: list[int], writer: int
) -> None:
    namespace = context.namespaces.of(tenant)
    encoded = _encode([key])
    for client_id in readers:
        tracker = namespace.listeners.trackers.get(client_id)
        if tracker is None or tracker.broadcast or (tracker.no_loop and client_id == writer):
            continue
        _send(context, namespace, client_id, tracker, db, encoded, encoded)


@INVALIDATE_PREFIX.implement
def _invalidate_prefix(
    context: ServerContext, tenant: int, db: int, prefix: bytes, writers: dict[bytes, int]
) -> None:
    namespace = context.namespaces.of(tenant)
    keys = sorted(writers)
    all_encoded = _encode(keys)
    for client_id in namespace.listeners.prefixes.by_name.get(prefix, {}):
        tracker = namespace.listeners.trackers[client_id]
        encoded = all_encoded
        if tracker.no_loop:
            others = [key for key in keys if writers[key] != client_id]
            if not others:
                continue
            encoded = _encode(others)
        _send(context, namespace, client_id, tracker, db, encoded, encoded)


@INVALIDATE_ALL.implement
def _invalidate_all(context: ServerContext, tenant: int, db: int) -> None:
    namespace = context.namespaces.of(tenant)
    for client_id, tracker in namespace.listeners.trackers.items():
        _send(context, namespace, client_id, tracker, db, b"$-1\r\n", b"_\r\n")


def _encode(keys: list[bytes]) -> bytes:
    reply = Reply()
    reply.bulk_array(keys)
    return reply.take()


def _send(
    context: ServerContext,
    namespace: Namespace,
    client_id: int,
    tracker: Tracker,
    db: int,
    resp2_keys: bytes,
    resp3_keys: bytes,
) -> None:
    if db != EVERY_DB and not may_hear_of_db(context, client_id, db):
        return
    target = tracker.redirect
    if not target:
        context.clients.push(client_id, b"", _AS_PUSH + resp3_keys)
    elif find_client(context, namespace, target) is None:
        tracker.redirect_is_broken = True
        context.clients.push(client_id, b"", _REDIRECT_BROKEN % target)
    elif db == EVERY_DB or may_hear_of_db(context, target, db):
        as_message = _AS_MESSAGE + resp2_keys if namespace.subscriptions.includes(target) else b""
        context.clients.push(target, as_message, _AS_PUSH + resp3_keys)

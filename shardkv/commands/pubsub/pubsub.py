"""Channels, patterns and shard channels. Each namespace has its own, whatever db is selected."""

import re
from typing import Final

from librt.strings import BytesWriter
from mypy_extensions import i64

from shardkv.engine.access.confinement import may_hear_of_db, user_of
from shardkv.engine.argspec import CHANNELS, ONE_CHANNEL, PATTERNS
from shardkv.engine.call import Call
from shardkv.engine.client import SUBSCRIBED
from shardkv.engine.command import (
    ANY_TIME,
    CONNECTION,
    FAST,
    MAY_WRITE,
    NO_SCRIPT,
    OWN,
    PROXY,
    PUBSUB,
    SUBSCRIBED_OK,
)
from shardkv.engine.context import ServerContext
from shardkv.engine.events.subscriptions import Registry
from shardkv.engine.keyspec import key, key_range
from shardkv.engine.namespace import Namespace
from shardkv.engine.procedures import PUBLISH, REPLICATE_MESSAGE, SHARD_PUBLISH
from shardkv.engine.registry import Family
from shardkv.engine.surroundings import NO_DB
from shardkv.formats.reserved_channels import RESERVED
from shardkv.protocol.errors import ReplyError, misused_subcommand
from shardkv.protocol.glob import matches
from shardkv.protocol.reply import PUSH, write_command

command: Final = Family("pubsub", scope=CONNECTION)
listener_command: Final = Family("pubsub", scope=PROXY)

_QUERY: Final = PUBSUB | ANY_TIME
_LISTENING: Final = _QUERY | NO_SCRIPT | SUBSCRIBED_OK
_PUBLISHING: Final = _QUERY | FAST | MAY_WRITE
_NAMES_A_KEY: Final = re.compile(rb"__keyspace@(\d{1,9})__:")

# Subscribing


@listener_command(
    "SUBSCRIBE channel [channel ...]",
    "Listens to channels.",
    arity=-2,
    flags=_LISTENING,
    channels=CHANNELS,
    in_tenant=OWN,
)
def subscribe(call: Call) -> None:
    _join(call, call.namespace.subscriptions.channels)


@listener_command(
    "PSUBSCRIBE pattern [pattern ...]",
    "Listens to the channels that match patterns.",
    arity=-2,
    flags=_LISTENING,
    channels=PATTERNS,
    in_tenant=OWN,
)
def psubscribe(call: Call) -> None:
    _join(call, call.namespace.subscriptions.patterns)


@listener_command(
    "SSUBSCRIBE shardchannel [shardchannel ...]",
    "Listens to shard channels.",
    arity=-2,
    flags=_LISTENING,
    keys=key_range("not_key"),
    channels=CHANNELS,
    in_tenant=OWN,
)
def ssubscribe(call: Call) -> None:
    if not call.may_block:
        raise ReplyError(b"ERR SSUBSCRIBE isn't allowed for a DENY BLOCKING client")
    _join(call, call.namespace.subscriptions.shard_channels)


@listener_command(
    "UNSUBSCRIBE [channel [channel ...]]",
    "Stops listening to some channels, or to all.",
    arity=-1,
    flags=_LISTENING,
    in_tenant=OWN,
)
def unsubscribe(call: Call) -> None:
    _leave(call, call.namespace.subscriptions.channels)


@listener_command(
    "PUNSUBSCRIBE [pattern [pattern ...]]",
    "Stops listening to some patterns, or to all.",
    arity=-1,
    flags=_LISTENING,
    in_tenant=OWN,
)
def punsubscribe(call: Call) -> None:
    _leave(call, call.namespace.subscriptions.patterns)


@listener_command(
    "SUNSUBSCRIBE [shardchannel [shardchannel ...]]",
    "Stops listening to some shard channels, or to all.",
    arity=-1,
    flags=_LISTENING,
    keys=key_range("not_key"),
    in_tenant=OWN,
)
def sunsubscribe(call: Call) -> None:
    _leave(call, call.namespace.subscriptions.shard_channels)


def _join(call: Call, registry: Registry) -> None:
    call.client.mode |= SUBSCRIBED
    for name in call.args:
        registry.add(call.client.id, name)
        _confirm(call, registry, name)


def _leave(call: Call, registry: Registry) -> None:
    client = call.client
    names = call.args or registry.names_of(client.id)
    for name in names:
        registry.remove(client.id, name)
        _confirm(call, registry, name)
    if not names:
        _confirm(call, registry, None)
    if not call.namespace.subscriptions.includes(client.id):
        client.mode &= ~SUBSCRIBED


def _confirm(call: Call, registry: Registry, name: bytes | None) -> None:
    subscriptions = call.namespace.subscriptions
    client_id = call.client.id
    if registry is subscriptions.shard_channels:
        count = registry.count_of(client_id)
    else:
        count = subscriptions.channels.count_of(client_id)
        count += subscriptions.patterns.count_of(client_id)
    call.reply.push(3)
    call.reply.bulk(call.command.name)
    call.reply.bulk_or_null(name)
    call.reply.integer(count)


# Publishing


@command(
    "PUBLISH channel message",
    "Sends a message to a channel.",
    arity=3,
    flags=_PUBLISHING,
    channels=ONE_CHANNEL,
    in_tenant=OWN,
)
def publish(call: Call) -> None:
    _publish(call, b"PUBLISH")


@command(
    "SPUBLISH shardchannel message",
    "Sends a message to a shard channel.",
    arity=3,
    flags=_PUBLISHING,
    keys=key("not_key"),
    channels=ONE_CHANNEL,
    in_tenant=OWN,
)
def spublish(call: Call) -> None:
    _publish(call, b"SPUBLISH")


def _publish(call: Call, word: bytes) -> None:
    channel, message = call.args
    namespace = call.namespace
    if namespace.has_replicas:
        if channel.startswith(RESERVED):
            raise ReplyError(b"ERR Channels that start with %b are reserved" % RESERVED)
        _replicate(call.context, namespace, call.client.db, [word, channel, message])
    call.reply.integer(_send_message(call.context, namespace, word, channel, message))


def send_message(context: ServerContext, namespace: Namespace, db: int, words: list[bytes]) -> None:
    """Publish a master's message. `words` are its command."""
    if namespace.has_replicas:
        _replicate(context, namespace, db, words)
    _send_message(context, namespace, words[0], words[1], words[2])


def _replicate(context: ServerContext, namespace: Namespace, db: int, words: list[bytes]) -> None:
    context.events.emit(REPLICATE_MESSAGE, namespace.id, db, words)


@REPLICATE_MESSAGE.implement
def _feed(context: ServerContext, tenant: int, db: int, words: list[bytes]) -> None:
    context.replicas.add_message(context, tenant, db, words)


def _send_message(
    context: ServerContext, namespace: Namespace, word: bytes, channel: bytes, message: bytes
) -> i64:
    if word == b"PUBLISH":
        return namespace.subscriptions.publish(channel, message)
    receivers: i64 = namespace.subscriptions.shard_channels.counts.get(channel, 0)
    if receivers:
        context.events.emit(SHARD_PUBLISH, namespace.id, channel, message)
    return receivers


@PUBLISH.implement
def _deliver(context: ServerContext, tenant: int, channel: bytes, message: bytes, db: int) -> None:
    subscriptions = context.namespaces.of(tenant).subscriptions
    clients = subscriptions.channels.by_name.get(channel)
    if clients is not None:
        _send(context, clients, b"message", [channel, message], db)
    by_pattern = subscriptions.patterns.by_name
    if by_pattern:
        for pattern, clients in by_pattern.items():
            if matches(pattern, channel):
                _send(context, clients, b"pmessage", [pattern, channel, message], db)


@SHARD_PUBLISH.implement
def _deliver_to_shard(context: ServerContext, tenant: int, channel: bytes, message: bytes) -> None:
    clients = context.namespaces.of(tenant).subscriptions.shard_channels.by_name.get(channel)
    if clients is not None:
        _send(context, clients, b"smessage", [channel, message], NO_DB)


def _send(
    context: ServerContext, clients: dict[int, None], kind: bytes, words: list[bytes], db: i64
) -> None:
    out = BytesWriter()
    write_command(out, kind, words)
    as_array = out.getvalue()
    out[0] = PUSH
    as_push = out.getvalue()
    for client_id in clients:
        if db == NO_DB or may_hear_of_db(context, client_id, db):
            context.clients.push(client_id, as_array, as_push)


# PUBSUB


@command(
    "PUBSUB|CHANNELS [pattern]",
    "Lists the channels with subscribers.",
    arity=-2,
    flags=_QUERY,
    in_tenant=OWN,
)
def channels(call: Call) -> None:
    _list_names(call, call.namespace.subscriptions.channels)


@command(
    "PUBSUB|SHARDCHANNELS [pattern]",
    "Lists the shard channels with subscribers.",
    arity=-2,
    flags=_QUERY,
    in_tenant=OWN,
)
def shard_channels(call: Call) -> None:
    _list_names(call, call.namespace.subscriptions.shard_channels)


@command(
    "PUBSUB|NUMSUB [channel [channel ...]]",
    "Counts each channel's subscribers.",
    arity=-2,
    flags=_QUERY,
    in_tenant=OWN,
)
def numsub(call: Call) -> None:
    _list_counts(call, call.namespace.subscriptions.channels)


@command(
    "PUBSUB|SHARDNUMSUB [shardchannel [shardchannel ...]]",
    "Counts each shard channel's subscribers.",
    arity=-2,
    flags=_QUERY,
    in_tenant=OWN,
)
def shard_numsub(call: Call) -> None:
    _list_counts(call, call.namespace.subscriptions.shard_channels)


@command(
    "PUBSUB|NUMPAT", "Counts the patterns with subscribers.", arity=2, flags=_QUERY, in_tenant=OWN
)
def numpat(call: Call) -> None:
    call.reply.integer(len(call.namespace.subscriptions.patterns.counts))


def _list_names(call: Call, registry: Registry) -> None:
    args = call.args
    if len(args) > 2:
        raise misused_subcommand(b"PUBSUB", args[0])
    names = [name for name in registry.counts if len(args) == 1 or matches(args[1], name)]
    call.reply.bulk_array([name for name in names if not _names_a_hidden_key(call, name)])


def _names_a_hidden_key(call: Call, channel: bytes) -> bool:
    found = _NAMES_A_KEY.match(channel)
    user = None if found is None else user_of(call)
    return found is not None and (user is None or not user.allows_db(int(found[1])))


def _list_counts(call: Call, registry: Registry) -> None:
    names = call.args[1:]
    call.reply.array(2 * len(names))
    for name in names:
        call.reply.bulk(name)
        call.reply.integer(registry.counts.get(name, 0))

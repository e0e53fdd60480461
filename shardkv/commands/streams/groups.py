"""XGROUP, and the commands that are logged for changes to a group."""

from typing import Final

from mypy_extensions import i64, u64

from shardkv.commands.streams.arguments import (
    group_of,
    parse_id,
    parse_id_or_extreme,
    subcommand_syntax,
)
from shardkv.engine.call import Call
from shardkv.engine.command import GROWS, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.formats.aof.stream_commands import claim_arguments
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.numbers import format_int, parse_int
from shardkv.store.types.stream.groups import UNKNOWN, Consumer, Group
from shardkv.store.types.stream.id import format_id
from shardkv.store.types.stream.stream import Stream, find_stream, stream_or_new

command: Final = Family("stream", "stream")


def meet_consumer(call: Call, name: bytes, stream: Stream, group: Group, who: bytes) -> Consumer:
    """Find or create a consumer, and set the time at which it was last seen."""
    now = call.db.execution.now
    consumer = group.consumers.get(who)
    if consumer is None:
        consumer = group.consumer_or_new(who, now)
        call.db.annotated(name, stream, b"xgroup-createconsumer")
        call.log(b"XGROUP", [b"CREATECONSUMER", name, group.name, who])
    consumer.seen_time = now
    return consumer


def log_position(call: Call, name: bytes, group: Group) -> None:
    position = [format_id(group.last_id), b"ENTRIESREAD", format_int(group.entries_read)]
    call.log(b"XGROUP", [b"SETID", name, group.name] + position)


def log_deliveries(
    call: Call, name: bytes, group: Group, who: bytes, ids: list[bytes], time: i64, count: i64
) -> None:
    if call.context.keyspace.journal.enabled:
        call.log(b"XCLAIM", claim_arguments(name, group, who, ids, time, count))


@command(
    "XGROUP|CREATE key group <id | $> [MKSTREAM] [ENTRIESREAD entries-read]",
    "Makes a consumer group that reads on from an id.",
    arity=-5,
    flags=WRITE | GROWS,
    keys=key("RW insert", 2),
)
def xgroup_create(call: Call) -> None:
    name, group, position = call.args[1:4]
    makes_stream, entries_read = _parse_options(call, True)
    stream = stream_or_new(call.db, name) if makes_stream else _require_stream(call)
    if len(call.args) > 7:
        raise subcommand_syntax(call)
    last_id = stream.last_id if position == b"$" else parse_id(position)
    if group in stream.groups:
        raise ReplyError(b"BUSYGROUP Consumer Group name already exists")
    stream.add_group(group, last_id, entries_read)
    if stream.stored:
        call.db.annotated(name, stream, b"xgroup-create")
    else:
        call.db.changed(name, stream, b"xgroup-create")
    call.reply.ok()


@command(
    "XGROUP|SETID key group <id | $> [ENTRIESREAD entries-read]",
    "Sets the id from which a group reads on.",
    arity=-5,
    flags=WRITE,
    keys=key("RW update", 2),
)
def xgroup_setid(call: Call) -> None:
    name, group_name, position = call.args[1:4]
    entries_read = _parse_options(call, False)[1]
    stream = _require_stream(call)
    group = group_of(stream, name, group_name)
    if len(call.args) > 6:
        raise subcommand_syntax(call)
    group.last_id = stream.last_id if position == b"$" else parse_id_or_extreme(position, u64(0))
    group.entries_read = entries_read
    call.db.annotated(name, stream, b"xgroup-setid")
    call.reply.ok()


@command(
    "XGROUP|DESTROY key group",
    "Removes a group, with its consumers and pending entries.",
    arity=4,
    flags=WRITE,
    keys=key("RW delete", 2),
)
def xgroup_destroy(call: Call) -> None:
    _, name, group = call.args
    stream = _require_stream(call)
    removed = stream.remove_group(group)
    if removed:
        # Unlike `annotated`, this wakes the group's blocked readers.
        call.db.changed(name, stream, b"xgroup-destroy")
    call.reply.integer(1 if removed else 0)


@command(
    "XGROUP|CREATECONSUMER key group consumer",
    "Adds a consumer to a group.",
    arity=5,
    flags=WRITE | GROWS,
    keys=key("RW insert", 2),
)
def xgroup_createconsumer(call: Call) -> None:
    _, name, group_name, who = call.args
    stream = _require_stream(call)
    group = group_of(stream, name, group_name)
    is_new = who not in group.consumers
    if is_new:
        meet_consumer(call, name, stream, group, who)
    call.reply.integer(1 if is_new else 0)


@command(
    "XGROUP|DELCONSUMER key group consumer",
    "Removes a consumer from a group, and forgets its pending entries.",
    arity=5,
    flags=WRITE,
    keys=key("RW delete", 2),
)
def xgroup_delconsumer(call: Call) -> None:
    _, name, group_name, who = call.args
    stream = _require_stream(call)
    group = group_of(stream, name, group_name)
    consumer = group.consumers.get(who)
    call.reply.integer(i64(0) if consumer is None else group.pending_count(consumer))
    if consumer is not None:
        group.remove_consumer(consumer)
        call.db.annotated(name, stream, b"xgroup-delconsumer")


def _parse_options(call: Call, creating: bool) -> tuple[bool, i64]:
    """Parse MKSTREAM and ENTRIESREAD."""
    args = call.args
    makes_stream = False
    entries_read: i64 = UNKNOWN
    at: i64 = 4
    while at < len(args):
        option = args[at].upper()
        at += 1
        if creating and option == b"MKSTREAM":
            makes_stream = True
        elif option == b"ENTRIESREAD" and at < len(args):
            entries_read = parse_int(args[at])
            if entries_read < UNKNOWN:
                raise ReplyError(b"ERR value for ENTRIESREAD must be positive or -1")
            at += 1
        else:
            raise subcommand_syntax(call)
    return makes_stream, entries_read


def _require_stream(call: Call) -> Stream:
    stream = find_stream(call.db, call.args[1])
    if stream is None:
        raise ReplyError(
            b"ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may"
            b" want to use the MKSTREAM option to create an empty stream automatically."
        )
    return stream

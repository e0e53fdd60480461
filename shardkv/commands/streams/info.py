"""XINFO."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.streams.arguments import group_of, require_stream, subcommand_syntax
from shardkv.engine.call import Call
from shardkv.engine.command import READONLY
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.numbers import INT64_MAX, parse_int
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.groups import NEVER_ACTIVE, UNKNOWN, Consumer, Group
from shardkv.store.types.stream.id import format_id, zero_id
from shardkv.store.types.stream.producers import Producers
from shardkv.store.types.stream.stream import Stream

command: Final = Family("stream", "stream")

_DEFAULT_COUNT: Final = 10


@command(
    "XINFO|STREAM key [FULL [COUNT count]]",
    "Describes a stream; in full, with its entries, groups and consumers.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access", 2),
)
def xinfo_stream(call: Call) -> None:
    stream = require_stream(call, call.args[1])
    entries = stream.entries
    info: dict[str, object] = {
        "length": stream.size(),
        # There is no radix tree here, so these describe the chunks.
        "radix-tree-keys": entries.chunks.count(),
        "radix-tree-nodes": entries.chunks.count() + 1,
        "last-generated-id": format_id(stream.last_id),
        "max-deleted-entry-id": format_id(stream.max_deleted_id),
        "entries-added": stream.entries_added,
        "recorded-first-entry-id": format_id(entries.first_id()),
    }
    # Redis 8's fields appear only where they are in use, as some clients refuse unknown fields.
    if stream.producers is not None:
        info.update(_idempotence(stream.producers, call.db.execution.now))
    if len(call.args) == 2:
        info["groups"] = len(stream.groups)
        info["first-entry"] = _next_entry(entries.walk())
        info["last-entry"] = _next_entry(entries.walk(backwards=True))
    else:
        most = _parse_full(call)
        cursor = entries.walk()
        info["entries"] = [_next_entry(cursor) for _ in range(min(most, stream.size()))]
        info["groups"] = [_group_in_full(stream, group, most) for group in stream.sorted_groups()]
    call.reply.tree(info)


@command(
    "XINFO|GROUPS key",
    "Describes a stream's groups, and how far behind each is.",
    arity=3,
    flags=READONLY,
    keys=key("RO access", 2),
)
def xinfo_groups(call: Call) -> None:
    stream = require_stream(call, call.args[1])
    call.reply.array(len(stream.groups))
    for group in stream.sorted_groups():
        info: dict[str, object] = {
            "name": group.name,
            "consumers": len(group.consumers),
            "pending": group.pending_count(),
        }
        call.reply.tree(info | _progress(stream, group))


@command(
    "XINFO|CONSUMERS key group",
    "Describes a group's consumers.",
    arity=4,
    flags=READONLY,
    keys=key("RO access", 2),
)
def xinfo_consumers(call: Call) -> None:
    group = group_of(require_stream(call, call.args[1]), call.args[1], call.args[2])
    now = call.db.execution.now
    call.reply.array(len(group.consumers))
    for consumer in group.sorted_consumers():
        active = consumer.active_time
        info = {
            "name": consumer.name,
            "pending": group.pending_count(consumer),
            "idle": max(now - consumer.seen_time, i64(0)),
            "inactive": active if active == NEVER_ACTIVE else now - active,
        }
        call.reply.tree(info)


def _idempotence(producers: Producers, now: i64) -> dict[str, object]:
    live_producers, live_records = producers.count_live(now)
    return {
        "idmp-duration": producers.duration,
        "idmp-maxsize": producers.capacity,
        "pids-tracked": live_producers,
        "iids-tracked": live_records,
        "iids-added": producers.added,
        "iids-duplicates": producers.duplicates,
    }


def _parse_full(call: Call) -> i64:
    """Parse the options of FULL, and return how many entries each list may show."""
    options = [word.upper() for word in call.args[2:]]
    if options == [b"FULL"]:
        return _DEFAULT_COUNT
    if options[:-1] != [b"FULL", b"COUNT"]:
        raise subcommand_syntax(call)
    count = parse_int(options[2])
    return _DEFAULT_COUNT if count < 0 else count or INT64_MAX


def _next_entry(cursor: EntryCursor) -> object:
    return [format_id(cursor.id), cursor.items()] if cursor.next() else None


def _progress(stream: Stream, group: Group) -> dict[str, object]:
    return {
        "last-delivered-id": format_id(group.last_id),
        "entries-read": None if group.entries_read == UNKNOWN else group.entries_read,
        "lag": stream.lag(group),
    }


def _group_in_full(stream: Stream, group: Group, most: i64) -> dict[str, object]:
    consumers = [
        {
            "name": consumer.name,
            "seen-time": consumer.seen_time,
            "active-time": consumer.active_time,
            **_pending(group, consumer, most),
        }
        for consumer in group.sorted_consumers()
    ]
    return {
        "name": group.name,
        **_progress(stream, group),
        **_pending(group, None, most),
        "consumers": consumers,
    }


def _pending(group: Group, consumer: Consumer | None, most: i64) -> dict[str, object]:
    rows: list[list[object]] = []
    pending = group.first_pending(zero_id(), consumer)
    while pending is not None and len(rows) < most:
        owner = [pending.consumer.name] if consumer is None else []
        rows.append([format_id(pending.id), *owner, pending.delivery_time(), pending.deliveries])
        pending = group.pending_after(pending.id, consumer)
    counts: dict[str, object] = {"pel-count": group.pending_count(consumer)}
    if consumer is None and group.released_count():
        counts["nacked-count"] = group.released_count()
    return counts | {"pending": rows}

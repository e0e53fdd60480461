"""The commands that rebuild a stream, for the base of a log."""

import heapq
from collections.abc import Iterator
from typing import Final

from shardkv.protocol.numbers import format_int
from shardkv.store.types.stream.groups import Group
from shardkv.store.types.stream.id import StreamId, before, format_id, raw_id_at, zero_id
from shardkv.store.types.stream.producers import Producers
from shardkv.store.types.stream.stream import Stream

_PLACEHOLDER: Final = [b"x", b"y"]


def stream_commands(key: bytes, stream: Stream) -> Iterator[list[bytes]]:
    """Each is a name and its arguments. Consumers count as seen when they are replayed.

    XCLAIM, XNACK and XIDMPRECORD take only an entry that exists. So a deleted entry that one of
    them names gets a placeholder, which goes again at the end.
    """
    if stream.size() == 0:
        yield [b"XGROUP", b"CREATE", key, b"", b"0", b"MKSTREAM"]
        yield [b"XGROUP", b"DESTROY", key, b""]
    placeholders: list[StreamId] = []
    cursor = stream.entries.walk()
    has_entry = cursor.next()
    previous = zero_id()
    named = [_pending_ids(group) for group in stream.groups.values()]
    if stream.producers is not None:
        named.append(iter(sorted([raw_id_at(record[2], 0) for record in stream.producers.walk()])))
    for pending_id in heapq.merge(*named):
        while has_entry and not before(pending_id, cursor.id):
            yield [b"XADD", key, format_id(cursor.id)] + cursor.items()
            previous = cursor.id
            has_entry = cursor.next()
        if before(previous, pending_id) and not before(stream.last_id, pending_id):
            yield [b"XADD", key, format_id(pending_id)] + _PLACEHOLDER
            placeholders.append(pending_id)
            previous = pending_id
    while has_entry:
        yield [b"XADD", key, format_id(cursor.id)] + cursor.items()
        has_entry = cursor.next()

    for group in stream.sorted_groups():
        yield from _group_commands(key, group)
    if stream.producers is not None:
        yield from _producer_commands(key, stream.producers)

    # Trimming where that is possible, because XDEL raises the greatest deleted id.
    first_id = stream.entries.first_id()
    if placeholders and stream.size() == 0:
        yield [b"XTRIM", key, b"MAXLEN", b"0"]
    elif placeholders:
        yield [b"XTRIM", key, b"MINID", format_id(first_id)]
        for entry_id in placeholders:
            if before(first_id, entry_id):
                yield [b"XDEL", key, format_id(entry_id)]
    added = [b"ENTRIESADDED", format_int(stream.entries_added)]
    deleted = [b"MAXDELETEDID", format_id(stream.max_deleted_id)]
    yield [b"XSETID", key, format_id(stream.last_id)] + added + deleted


def _pending_ids(group: Group) -> Iterator[StreamId]:
    pending = group.first_pending(zero_id())
    while pending is not None:
        yield pending.id
        pending = group.pending_after(pending.id)


def _group_commands(key: bytes, group: Group) -> Iterator[list[bytes]]:
    position = [format_id(group.last_id), b"ENTRIESREAD", format_int(group.entries_read)]
    yield [b"XGROUP", b"CREATE", key, group.name] + position
    for consumer in group.sorted_consumers():
        yield [b"XGROUP", b"CREATECONSUMER", key, group.name, consumer.name]
    pending = group.first_pending(zero_id())
    while pending is not None:
        if not pending.is_released():
            ids = [format_id(pending.id)]
            who = pending.consumer.name
            claim = claim_arguments(key, group, who, ids, pending.time, pending.deliveries)
            yield [b"XCLAIM"] + claim
        pending = group.pending_after(pending.id)
    for released in group.released():
        state = [b"RETRYCOUNT", format_int(released.deliveries), b"FORCE"]
        yield [b"XNACK", key, group.name, b"FAIL", b"IDS", b"1", format_id(released.id)] + state


def _producer_commands(key: bytes, producers: Producers) -> Iterator[list[bytes]]:
    if producers.is_configured():
        duration = [b"IDMP-DURATION", format_int(producers.duration)]
        yield [b"XCFGSET", key] + duration + [b"IDMP-MAXSIZE", format_int(producers.capacity)]
    for producer, message, raw_id in producers.walk():
        yield [b"XIDMPRECORD", key, producer, message, format_id(raw_id_at(raw_id, 0))]


def claim_arguments(
    key: bytes, group: Group, consumer: bytes, ids: list[bytes], time: int, deliveries: int
) -> list[bytes]:
    """For the XCLAIM that makes entries pending in just this state."""
    state = [b"TIME", format_int(time), b"RETRYCOUNT", format_int(deliveries), b"FORCE", b"JUSTID"]
    return [key, group.name, consumer, b"0"] + ids + state

"""A stream in RDB form: its nodes, its counters, its groups, then its producers."""

from collections.abc import Iterator
from typing import Final

from librt.strings import BytesWriter, write_i64_le
from mypy_extensions import i64, u64

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.encoding import (
    read_count,
    read_string,
    read_unsigned,
    write_length,
    write_long_string,
    write_string,
    write_unsigned,
)
from shardkv.formats.rdb.stream_nodes import pack_node, read_node
from shardkv.formats.source import Source
from shardkv.protocol.numbers import INT64_MAX
from shardkv.store.types.stream.chunks import Meter
from shardkv.store.types.stream.groups import NEVER_ACTIVE, UNKNOWN, Consumer, Group
from shardkv.store.types.stream.id import (
    RAW_ID_SIZE,
    U64_MAX,
    StreamId,
    before,
    raw_id_at,
    write_raw_id,
    zero_id,
)
from shardkv.store.types.stream.producers import GREATEST_CAPACITY, LONGEST_DURATION, Producers
from shardkv.store.types.stream.stream import Stream

# The first RDB type that has each addition to the format.
_WITH_COUNTERS: Final = 19
_WITH_ACTIVE_TIMES: Final = rdb.TYPE_STREAM
_WITH_PRODUCERS: Final = 26
_WITH_RELEASED: Final = rdb.TYPE_REDIS_8_STREAM

_PENDING_PER_SLICE: Final = 512


def read_stream(source: Source, rdb_type: i64, stream: Stream, wanted: bool) -> Iterator[None]:
    """Fill an empty stream, a slice at a time. One that is not wanted gets no entries."""
    for _node in range(read_count(source)):
        if wanted:
            read_node(source, stream.entries)
        else:
            read_string(source)
            read_string(source)
        yield
    read_unsigned(source)  # Ignore the length: Redis 7 could get it wrong, and the entries give it.
    _read_counters(source, rdb_type, stream)
    for _group in range(read_count(source)):
        yield from _read_group(source, rdb_type, stream)
    if rdb_type >= _WITH_PRODUCERS:
        yield from _read_producers(source, stream)


def _read_counters(source: Source, rdb_type: i64, stream: Stream) -> None:
    stream.last_id = _read_id(source)
    if before(stream.last_id, stream.entries.top_id()):
        raise source.corrupt("a stream has entries above its last id")
    stream.entries_added = stream.size()
    if rdb_type < _WITH_COUNTERS:
        return
    _read_id(source)  # Ignore the first id, which the entries give.
    # Old versions of XSETID allowed impossible values here. Correct them, or a log that is made
    # from this stream could not be replayed.
    deleted = _read_id(source)
    stream.max_deleted_id = deleted if before(deleted, stream.last_id) else stream.last_id
    stream.entries_added = max(_read_counter(source), stream.size())


def _read_group(source: Source, rdb_type: i64, stream: Stream) -> Iterator[None]:
    name = read_string(source)
    if name in stream.groups:
        raise source.corrupt("a stream has the same group twice")
    last_id = _read_id(source)
    if rdb_type >= _WITH_COUNTERS:
        number = read_unsigned(source)
        group = stream.add_group(name, last_id, number if number <= INT64_MAX else UNKNOWN)
    else:
        group = stream.add_group(name, last_id, stream.position_of(last_id))

    unowned: dict[bytes, tuple[i64, i64]] = {}
    for index in range(read_count(source)):
        raw_id = source.take(RAW_ID_SIZE)
        if raw_id in unowned:
            raise source.corrupt("a stream's group has the same pending entry twice")
        unowned[raw_id] = _read_time(source, 0), _read_counter(source)
        if index % _PENDING_PER_SLICE == 0:
            yield
    for _consumer in range(read_count(source)):
        consumer = _read_consumer(source, rdb_type, group)
        yield from _read_owned(source, group, consumer, unowned)
    if rdb_type >= _WITH_RELEASED:
        yield from _read_owned(source, group, None, unowned)
    if unowned:
        raise source.corrupt("a stream's pending entry has no consumer")
    yield


def _read_consumer(source: Source, rdb_type: i64, group: Group) -> Consumer:
    name = read_string(source)
    if name in group.consumers:
        raise source.corrupt("a stream's group has the same consumer twice")
    consumer = group.consumer_or_new(name, _read_time(source, 0))
    recorded = rdb_type >= _WITH_ACTIVE_TIMES
    consumer.active_time = _read_time(source, NEVER_ACTIVE) if recorded else consumer.seen_time
    return consumer


def _read_owned(
    source: Source, group: Group, consumer: Consumer | None, unowned: dict[bytes, tuple[i64, i64]]
) -> Iterator[None]:
    """Read the ids of a consumer's entries or, for None, of those that were released."""
    for index in range(read_count(source)):
        raw_id = source.take(RAW_ID_SIZE)
        if raw_id not in unowned:
            raise source.corrupt("a consumer has an entry that is not pending, or is another's")
        time, deliveries = unowned.pop(raw_id)
        if consumer is None:
            group.release(raw_id_at(raw_id, 0), deliveries)
        else:
            group.assign(raw_id_at(raw_id, 0), consumer, time, deliveries)
        if index % _PENDING_PER_SLICE == 0:
            yield


def _read_producers(source: Source, stream: Stream) -> Iterator[None]:
    duration = _read_counter(source)
    capacity = _read_counter(source)
    if not (1 <= duration <= LONGEST_DURATION and 1 <= capacity <= GREATEST_CAPACITY):
        raise source.corrupt("a stream's IDMP-DURATION or IDMP-MAXSIZE is out of range")
    producers = stream.producers_or_new()
    producers.configure(duration, capacity)
    for _producer in range(read_count(source)):
        producer = read_string(source)
        for index in range(read_count(source)):
            message = read_string(source)
            producers.record(producer, message, _read_id(source))
            if index % _PENDING_PER_SLICE == 0:
                yield
    producers.added = _read_counter(source)
    producers.duplicates = _read_counter(source)
    if not (producers.has_state() or producers.added or producers.duplicates):
        stream.producers = None


def _read_id(source: Source) -> StreamId:
    ms = u64(read_unsigned(source))
    return ms, u64(read_unsigned(source))


def _read_counter(source: Source) -> i64:
    number = read_unsigned(source)
    return number if number <= INT64_MAX else INT64_MAX


def _read_time(source: Source, least: i64) -> i64:
    time = source.int64()
    if time < least:
        raise source.corrupt("a stream's group has a negative time")
    return time


def write_stream(out: BytesWriter, stream: Stream, compress: bool) -> Iterator[None]:
    """Write a stream as RDB type 21, or as 27 if it has state that only that type holds.

    The caller may empty `out` at each pause.
    """
    extended = stream.has_redis_8_state()
    chunks = stream.entries.chunks
    write_length(out, chunks.count())
    cursor = stream.entries.walk()
    for index in range(chunks.count()):
        base, node = pack_node(cursor, chunks.at(index).count)
        write_length(out, RAW_ID_SIZE)
        write_raw_id(out, base)
        yield from write_long_string(out, node, compress)
    write_length(out, stream.size())
    _write_id(out, stream.last_id)
    _write_id(out, stream.entries.first_id())
    _write_id(out, stream.max_deleted_id)
    write_length(out, stream.entries_added)
    write_length(out, len(stream.groups))
    for group in stream.sorted_groups():
        write_string(out, group.name)
        _write_id(out, group.last_id)
        write_unsigned(out, U64_MAX if group.entries_read == UNKNOWN else int(group.entries_read))
        yield from _write_pending(out, group, None)
        write_length(out, len(group.consumers))
        for consumer in group.sorted_consumers():
            write_string(out, consumer.name)
            write_i64_le(out, consumer.seen_time)
            write_i64_le(out, consumer.active_time)
            yield from _write_pending(out, group, consumer)
        if extended:
            write_length(out, group.released_count())
            for pending in group.released():
                write_raw_id(out, pending.id)
    if extended:
        yield from _write_producers(out, stream.producers or Producers(Meter()))


def _write_producers(out: BytesWriter, producers: Producers) -> Iterator[None]:
    write_length(out, producers.duration)
    write_length(out, producers.capacity)
    write_length(out, len(producers.records))
    for producer, records in producers.records.items():
        write_string(out, producer)
        write_length(out, len(records))
        for message, raw_id in records.items():
            write_string(out, message)
            _write_id(out, raw_id_at(raw_id, 0))
        yield
    write_length(out, producers.added)
    write_length(out, producers.duplicates)


def _write_pending(out: BytesWriter, group: Group, consumer: Consumer | None) -> Iterator[None]:
    """Write a pending list. A group's has each entry's details; a consumer's has only ids."""
    write_length(out, group.pending_count(consumer))
    written: i64 = 0
    pending = group.first_pending(zero_id(), consumer)
    while pending is not None:
        write_raw_id(out, pending.id)
        if consumer is None:
            write_i64_le(out, pending.delivery_time())
            write_length(out, pending.deliveries)
        written += 1
        if written % _PENDING_PER_SLICE == 0:
            yield
        pending = group.pending_after(pending.id, consumer)
    yield


def _write_id(out: BytesWriter, entry_id: StreamId) -> None:
    write_unsigned(out, int(entry_id[0]))
    write_unsigned(out, int(entry_id[1]))

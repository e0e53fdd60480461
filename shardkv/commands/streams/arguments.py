"""Parsing, lookups and replies that the stream commands share."""

from typing import Final

from mypy_extensions import i64, u64

from shardkv.engine.call import Call
from shardkv.protocol.errors import NO_SUCH_KEY, ReplyError, misused_subcommand
from shardkv.protocol.reply import Reply
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.groups import Group
from shardkv.store.types.stream.id import (
    StreamId,
    as_id,
    format_id,
    max_id,
    predecessor,
    successor,
    zero_id,
)
from shardkv.store.types.stream.stream import Stream, find_stream

INVALID_ID: Final = b"ERR Invalid stream ID specified as stream command argument"


def parse_id(text: bytes) -> StreamId:
    return _parse(text, u64(0))


def parse_ids(texts: list[bytes]) -> list[StreamId]:
    return [parse_id(text) for text in texts]


def parse_id_or_extreme(text: bytes, missing_sequence: u64) -> StreamId:
    if text == b"-":
        return zero_id()
    return max_id() if text == b"+" else _parse(text, missing_sequence)


def parse_low(text: bytes) -> StreamId:
    """Parse the start of an interval. A leading "(" excludes the id itself."""
    if not text.startswith(b"("):
        return parse_id_or_extreme(text, u64(0))
    excluded = parse_id(text[1:])
    if excluded == max_id():
        raise ReplyError(b"ERR invalid start ID for the interval")
    return successor(excluded)


def parse_high(text: bytes) -> StreamId:
    if not text.startswith(b"("):
        return parse_id_or_extreme(text, max_id()[1])
    excluded = _parse(text[1:], max_id()[1])
    if excluded == zero_id():
        raise ReplyError(b"ERR invalid end ID for the interval")
    return predecessor(excluded)


def _parse(text: bytes, missing_sequence: u64) -> StreamId:
    valid, entry_id = as_id(text, missing_sequence)
    if not valid:
        raise ReplyError(INVALID_ID)
    return entry_id


def require_stream(call: Call, key: bytes) -> Stream:
    stream = find_stream(call.db, key)
    if stream is None:
        raise ReplyError(NO_SUCH_KEY)
    return stream


def require_group(
    call: Call, key: bytes, name: bytes, context: bytes = b""
) -> tuple[Stream, Group]:
    stream = find_stream(call.db, key)
    group = None if stream is None else stream.groups.get(name)
    if stream is None or group is None:
        raise ReplyError(b"NOGROUP No such key '%b' or consumer group '%b'" % (key, name) + context)
    return stream, group


def group_of(stream: Stream, key: bytes, name: bytes) -> Group:
    group = stream.groups.get(name)
    if group is None:
        raise ReplyError(b"NOGROUP No such consumer group '%b' for key name '%b'" % (name, key))
    return group


def subcommand_syntax(call: Call) -> ReplyError:
    return misused_subcommand(call.command.word, call.args[0])


def reply_entry(reply: Reply, cursor: EntryCursor, extras: i64 = 0) -> None:
    """The caller adds `extras` more elements."""
    reply.array(2 + extras)
    reply.bulk(format_id(cursor.id))
    reply.bulk_array(cursor.items())


def reply_entries(reply: Reply, cursor: EntryCursor, most: i64) -> None:
    body = Reply()
    count: i64 = 0
    while count < most and cursor.next():
        reply_entry(body, cursor)
        count += 1
    reply_counted(reply, count, body)


def reply_counted(reply: Reply, count: i64, body: Reply) -> None:
    """Reply with an array whose elements were written to `body` before their count was known."""
    reply.array(count)
    reply.raw(body.take())

"""Recognising a message that a producer sends twice: XADD's IDMP options, and their settings."""

from typing import Final

from librt.strings import BytesWriter, write_i64_le
from mypy_extensions import i64
from xxhash import xxh3_128_intdigest

from shardkv.commands.streams.arguments import parse_id, require_stream
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.store.types.stream.id import U64_MAX, StreamId, format_id, raw_id_at
from shardkv.store.types.stream.producers import (
    DEFAULT_CAPACITY,
    DEFAULT_DURATION,
    GREATEST_CAPACITY,
    LONGEST_DURATION,
)
from shardkv.store.types.stream.stream import Stream, one_more

command: Final = Family("stream", "stream")

_DURATION: Final = b"IDMP-DURATION"
_CAPACITY: Final = b"IDMP-MAXSIZE"
_RANGES: Final = {
    _DURATION: (LONGEST_DURATION, b"seconds"),
    _CAPACITY: (GREATEST_CAPACITY, b"entries"),
}


def content_id(items: list[bytes], start: i64) -> bytes:
    """The message id that IDMPAUTO gives to the names and values in `items[start:]`.

    The order of the fields does not matter. It equals Redis's, so that records can be exchanged.
    """
    low_sum = high_sum = mixed = 0
    pair = BytesWriter()
    for at in range(start, len(items), 2):
        pair.truncate(0)
        pair.write(items[at])
        write_i64_le(pair, len(items[at]))
        pair.write(items[at + 1])
        code: int = xxh3_128_intdigest(pair.getvalue())
        low_sum += code
        high_sum += code >> 64
        mixed ^= code
    low = (low_sum ^ _rotated(mixed >> 64)) & U64_MAX
    high = (high_sum ^ _rotated(mixed & U64_MAX)) & U64_MAX
    return (high << 64 | low).to_bytes(16, "little")


def _rotated(word: int) -> int:
    return word << 1 | word >> 63


def answer_duplicate(call: Call, stream: Stream, producer: bytes, message: bytes) -> bool:
    """If the stream has had this message, reply with the id that it got then."""
    producers = stream.producers
    raw_id = None if producers is None else producers.find(producer, message, call.db.execution.now)
    if producers is None or raw_id is None:
        return False
    producers.duplicates = one_more(producers.duplicates)
    call.reply.bulk(format_id(raw_id_at(raw_id, 0)))
    return True


def remember(stream: Stream, producer: bytes, message: bytes, entry_id: StreamId) -> None:
    producers = stream.producers_or_new()
    producers.record(producer, message, entry_id)
    producers.added = one_more(producers.added)


@command(
    "XCFGSET key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]",
    "Sets how long a stream remembers each producer's messages, and how many of them.",
    arity=-2,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def xcfgset(call: Call) -> None:
    stream = require_stream(call, call.args[0])
    given = _parse_settings(call.args)
    producers = stream.producers
    old_duration: int = DEFAULT_DURATION if producers is None else int(producers.duration)
    old_capacity: int = DEFAULT_CAPACITY if producers is None else int(producers.capacity)
    duration = given.get(_DURATION, old_duration)
    capacity = given.get(_CAPACITY, old_capacity)
    if duration != old_duration or capacity != old_capacity:
        stream.producers_or_new().configure(duration, capacity)
        call.db.annotated(call.args[0], stream)
    call.reply.ok()


def _parse_settings(args: list[bytes]) -> dict[bytes, int]:
    given: dict[bytes, int] = {}
    for at in range(1, len(args), 2):
        option = upper_case(args[at])
        if option not in _RANGES or at + 1 == len(args):
            raise ReplyError(SYNTAX)
        if option in given:
            raise ReplyError(b"ERR %b specified multiple times" % option)
        most, unit = _RANGES[option]
        given[option] = parse_int(args[at + 1])
        if not 1 <= given[option] <= most:
            raise ReplyError(b"ERR %b must be between 1 and %d %b" % (option, most, unit))
    if not given:
        raise ReplyError(b"ERR At least one parameter must be specified")
    return given


@command(
    "XIDMPRECORD key producer-id message-id stream-id",
    "Records which entry a producer's message became. A rewritten log uses it.",
    arity=5,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def xidmprecord(call: Call) -> None:
    name, producer, message, text = call.args
    entry_id = parse_id(text)
    if len(producer) == 0:
        raise ReplyError(b"ERR producer ID must be non-empty")
    if len(message) == 0:
        raise ReplyError(b"ERR idempotent ID must be non-empty")
    stream = require_stream(call, name)
    if not stream.entries.contains(entry_id):
        raise ReplyError(b"ERR No such message in stream")
    execution = call.db.execution
    # A replay trusts the log, since its clock may not show that the earlier record had expired.
    known = stream.producers_or_new().find(producer, message, execution.now)
    if known is None or execution.replaying:
        remember(stream, producer, message, entry_id)
        call.db.annotated(name, stream)
    elif raw_id_at(known, 0) != entry_id:
        raise ReplyError(b"ERR IID already exists for this producer with a different stream ID")
    call.reply.ok()

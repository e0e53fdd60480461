"""Acknowledging, listing, releasing and claiming the entries that a group has delivered."""

from typing import Final, final

from mypy_extensions import i64, u64

from shardkv.commands.streams.arguments import (
    parse_high,
    parse_id,
    parse_ids,
    parse_low,
    reply_counted,
    reply_entry,
    require_group,
)
from shardkv.commands.streams.groups import log_deliveries, log_position, meet_consumer
from shardkv.commands.streams.waking import wake_readers
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, format_int, parse_int, parse_int_between
from shardkv.protocol.reply import Reply
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.groups import Group, PendingEntry
from shardkv.store.types.stream.id import StreamId, as_id, before, format_id, zero_id
from shardkv.store.types.stream.stream import Stream, find_stream, one_more

command: Final = Family("stream", "stream")

_DEFAULT_CLAIMS: Final = 100
_MOST_CLAIMS: Final = INT64_MAX // 16
_ATTEMPTS_PER_CLAIM: Final = 10


@command(
    "XACK key group id [id ...]",
    "Takes entries off a group's pending list.",
    arity=-4,
    flags=WRITE | FAST | ALSO_READS,
    keys=key("RW update"),
)
def xack(call: Call) -> None:
    args = call.args
    stream = find_stream(call.db, args[0])
    group = None if stream is None else stream.groups.get(args[1])
    count: i64 = 0
    if stream is not None and group is not None:
        for entry_id in parse_ids(args[2:]):
            if group.acknowledge(entry_id):
                count += 1
        if count:
            call.db.annotated(args[0], stream, b"", count)
    call.reply.integer(count)


@command(
    "XPENDING key group [[IDLE min-idle-time] start end count [consumer]]",
    "Sums up or lists the entries that a group has delivered and not had acknowledged.",
    arity=-3,
    flags=READONLY,
    keys=key("RO access"),
)
def xpending(call: Call) -> None:
    args = call.args
    if len(args) == 2:
        _summarise(call.reply, require_group(call, args[0], args[1])[1])
        return
    if len(args) < 5 or len(args) > 8:
        raise ReplyError(SYNTAX)
    least_idle: i64 = 0
    at: i64 = 2
    if upper_case(args[2]) == b"IDLE":
        least_idle = parse_int(args[3])
        if len(args) < 7:
            raise ReplyError(SYNTAX)
        at = 4
    most: i64 = parse_int(args[at + 2])
    low = parse_low(args[at])
    high = parse_high(args[at + 1])
    group = require_group(call, args[0], args[1])[1]
    consumer = group.consumers.get(args[at + 3]) if at + 3 < len(args) else None
    if consumer is None and at + 3 < len(args):
        most = 0

    now = call.db.execution.now
    body = Reply()
    count: i64 = 0
    pending = group.first_pending(low, consumer)
    while pending is not None and count < most and not before(high, pending.id):
        if pending.has_idled(least_idle, now):
            count += 1
            body.array(4)
            body.bulk(format_id(pending.id))
            body.bulk(pending.consumer.name)
            body.integer(i64(-1) if pending.is_released() else pending.idle(now))
            body.integer(pending.deliveries)
        pending = group.pending_after(pending.id, consumer)
    reply_counted(call.reply, count, body)


def _summarise(reply: Reply, group: Group) -> None:
    reply.array(4)
    reply.integer(group.pending_count())
    first = group.first_pending(zero_id())
    if first is None:
        reply.null()
        reply.null()
        reply.null_array()
        return
    reply.bulk(format_id(first.id))
    reply.bulk(format_id(group.last_pending_id()))
    busy = [consumer for consumer in group.sorted_consumers() if group.pending_count(consumer)]
    reply.array(len(busy))
    for consumer in busy:
        reply.bulk_array([consumer.name, format_int(group.pending_count(consumer))])


@command(
    "XNACK key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
    "Takes pending entries from their consumers, so that any other can claim them at once.",
    arity=-7,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def xnack(call: Call) -> None:
    args = call.args
    stream, group = require_group(call, args[0], args[1])
    mode = upper_case(args[2])
    if mode not in (b"SILENT", b"FAIL", b"FATAL"):
        raise ReplyError(b"ERR mode must be SILENT, FAIL, or FATAL")
    texts, fixed, forced = _parse_release_options(args)
    if fixed < 0 and mode == b"FATAL":
        fixed = INT64_MAX
    count: i64 = 0
    for entry_id in parse_ids(texts):
        pending = group.pending(entry_id)
        if pending is None and not (forced and stream.entries.contains(entry_id)):
            continue
        deliveries = i64(0) if pending is None else pending.deliveries
        if mode == b"SILENT" and deliveries:
            deliveries -= 1
        group.release(entry_id, deliveries if fixed < 0 else fixed)
        count += 1
    if count:
        call.db.annotated(args[0], stream, b"", count)
        wake_readers(call, args[0])
    call.reply.integer(count)


def _parse_release_options(args: list[bytes]) -> tuple[list[bytes], i64, bool]:
    """The ids, RETRYCOUNT or else -1, and whether FORCE is given."""
    texts: list[bytes] = []
    deliveries: i64 = -1
    forced = False
    at: i64 = 3
    while at < len(args):
        option = upper_case(args[at])
        at += 1
        if option == b"IDS" and at < len(args):
            error = b"ERR numids must be a positive integer"
            count = parse_int_between(args[at], 1, INT64_MAX, error)
            if count >= len(args) - int(at):
                raise ReplyError(b"ERR number of IDs doesn't match numids")
            texts = args[at + 1 : at + 1 + count]
            at += 1 + count
        elif option == b"RETRYCOUNT" and at < len(args):
            deliveries = parse_int(args[at])
            if deliveries < 0:
                raise ReplyError(b"ERR Invalid RETRYCOUNT value, must be >= 0")
            at += 1
        elif option == b"FORCE":
            forced = True
        else:
            raise ReplyError(b"ERR Unrecognized XNACK option '%b'" % args[at - 1])
    if not texts:
        raise ReplyError(SYNTAX + b", expected IDS keyword")
    return texts, deliveries, forced


@final
class _Terms:
    """Which entries a claim takes, and what it records about them."""

    def __init__(self, call: Call) -> None:
        name = call.command.word
        self.least_idle: i64 = parse_int(
            call.args[3], b"ERR Invalid min-idle-time argument for " + name
        )
        self.time = call.db.execution.now
        self.deliveries: i64 = -1  # RETRYCOUNT. If negative, deliveries are counted as usual.
        self.forced = False
        self.ids_only = False
        self.last_id = zero_id()


@final
class _Claim:
    """One command's transfer of entries to a consumer."""

    def __init__(self, call: Call, stream: Stream, group: Group, terms: _Terms) -> None:
        self.taken: i64 = 0
        self.dropped: list[bytes] = []  # Ids that were pending, but are no longer in the stream.
        self._call = call
        self._stream = stream
        self._group = group
        self._terms = terms
        self._consumer = meet_consumer(call, call.args[0], stream, group, call.args[2])
        self._body = Reply()

    def attempt(self, entry_id: StreamId, pending: PendingEntry | None) -> None:
        call = self._call
        terms = self._terms
        now = call.db.execution.now
        cursor = EntryCursor(self._stream.entries, entry_id, entry_id)
        if not cursor.next():
            if self._group.acknowledge(entry_id):
                self.dropped.append(format_id(entry_id))
            return
        if not (terms.forced if pending is None else pending.has_idled(terms.least_idle, now)):
            return
        deliveries = terms.deliveries
        if deliveries < 0:
            deliveries = i64(1) if pending is None else pending.deliveries
            if not terms.ids_only:
                deliveries = one_more(deliveries)
        self._group.assign(entry_id, self._consumer, terms.time, deliveries)
        self._consumer.active_time = now
        self.taken += 1
        text = format_id(entry_id)
        name = call.args[0]
        log_deliveries(call, name, self._group, self._consumer.name, [text], terms.time, deliveries)
        if terms.ids_only:
            self._body.bulk(text)
        else:
            reply_entry(self._body, cursor)

    def finish(self) -> None:
        """Store the changes, and reply with what was taken."""
        call = self._call
        if self.dropped:
            call.log(b"XACK", call.args[:2] + self.dropped)
        if self.taken or self.dropped:
            call.db.annotated(call.args[0], self._stream, b"", self.taken + len(self.dropped))
        reply_counted(call.reply, self.taken, self._body)


@command(
    "XCLAIM key group consumer min-idle-time id [id ...] [IDLE ms] [TIME unix-time-milliseconds]"
    " [RETRYCOUNT count] [FORCE] [JUSTID] [LASTID lastid]",
    "Hands the named pending entries to a consumer, if they have been idle long enough.",
    arity=-6,
    flags=WRITE | FAST | ALSO_READS,
    keys=key("RW update"),
)
def xclaim(call: Call) -> None:
    args = call.args
    stream, group = require_group(call, args[0], args[1])
    terms = _Terms(call)
    ids: list[StreamId] = []
    for text in args[4:]:
        valid, entry_id = as_id(text, u64(0))
        if not valid:
            break
        ids.append(entry_id)
    _parse_claim_options(call, 4 + len(ids), terms)

    if before(group.last_id, terms.last_id):
        group.last_id = terms.last_id
        log_position(call, args[0], group)
        call.db.annotated(args[0], stream)
    claim = _Claim(call, stream, group, terms)
    for entry_id in ids:
        claim.attempt(entry_id, group.pending(entry_id))
    claim.finish()
    if claim.taken and (terms.forced or terms.time < call.db.execution.now):
        wake_readers(call, args[0])


def _parse_claim_options(call: Call, at: i64, terms: _Terms) -> None:
    args = call.args
    now: int = call.db.execution.now
    time = now
    while at < len(args):
        option = upper_case(args[at])
        at += 1
        if option == b"FORCE":
            terms.forced = True
        elif option == b"JUSTID":
            terms.ids_only = True
        elif option == b"LASTID" and at < len(args):
            terms.last_id = parse_id(args[at])
            at += 1
        elif option in (b"IDLE", b"TIME", b"RETRYCOUNT") and at < len(args):
            number = parse_int(args[at], b"ERR Invalid " + option + b" option argument for XCLAIM")
            at += 1
            if option == b"RETRYCOUNT":
                terms.deliveries = number
            else:
                time = number if option == b"TIME" else now - number
        else:
            raise ReplyError(b"ERR Unrecognized XCLAIM option '%b'" % args[at - 1])
    # A future time is ignored, since a client's clock may be ahead. The log's times are trusted.
    if 0 <= time <= (INT64_MAX if call.db.execution.replaying else now):
        terms.time = time


@command(
    "XAUTOCLAIM key group consumer min-idle-time start [COUNT count] [JUSTID]",
    "Walks a group's pending entries, and hands those idle long enough to a consumer.",
    arity=-6,
    flags=WRITE | FAST | ALSO_READS,
    keys=key("RW delete"),
)
def xautoclaim(call: Call) -> None:
    args = call.args
    terms = _Terms(call)
    low = parse_low(args[4])
    most: i64 = _DEFAULT_CLAIMS
    at: i64 = 5
    while at < len(args):
        option = upper_case(args[at])
        at += 1
        if option == b"COUNT" and at < len(args):
            most = parse_int_between(args[at], 1, _MOST_CLAIMS, b"ERR COUNT must be > 0")
            at += 1
        elif option == b"JUSTID":
            terms.ids_only = True
        else:
            raise ReplyError(SYNTAX)
    stream, group = require_group(call, args[0], args[1])

    claim = _Claim(call, stream, group, terms)
    attempts = most * _ATTEMPTS_PER_CLAIM
    pending = group.first_pending(low)
    while pending is not None and attempts and claim.taken + len(claim.dropped) < most:
        attempts -= 1
        claim.attempt(pending.id, pending)
        pending = group.pending_after(pending.id)
    call.reply.array(3)
    call.reply.bulk(format_id(zero_id() if pending is None else pending.id))
    claim.finish()
    call.reply.bulk_array(claim.dropped)

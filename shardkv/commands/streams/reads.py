"""XREAD and XREADGROUP."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.commands.streams.arguments import (
    parse_id,
    reply_counted,
    reply_entries,
    reply_entry,
    require_group,
)
from shardkv.commands.streams.groups import log_deliveries, log_position, meet_consumer
from shardkv.commands.streams.waking import wake_readers_after
from shardkv.engine.blocking import block, deadline_after
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, BLOCKING, READONLY, WRITE
from shardkv.engine.keyspec import KeySpec, keys_after
from shardkv.engine.registry import Family
from shardkv.protocol.errors import BAD_TIMEOUT, SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int
from shardkv.protocol.reply import Reply
from shardkv.store.types.stream.entries import EntryCursor
from shardkv.store.types.stream.groups import Consumer, Group, PendingEntry
from shardkv.store.types.stream.id import (
    StreamId,
    before,
    format_id,
    max_id,
    predecessor,
    zero_id,
)
from shardkv.store.types.stream.stream import Stream, find_stream, one_more
from shardkv.store.value import STREAM

command: Final = Family("stream", "stream")

_NO_WAIT: Final = -1
_NO_CLAIM: Final = -1
_IDS_PER_EFFECT: Final = 128
_CLAIMS_AT_ONCE: Final = 64
_LONGEST_SLEEP: Final = 60_000  # This bounds the life of a timer whose readers have gone.
_OPTION_VALUES: Final = {b"COUNT": 1, b"BLOCK": 1, b"CLAIM": 1, b"GROUP": 2}


@final
class _ReadRequest:
    def __init__(self, call: Call, grouped: bool) -> None:
        self.most: i64 = INT64_MAX
        self.deadline: int = _NO_WAIT
        self.group = b""
        self.consumer = b""
        self.tracks = True
        self.least_idle: i64 = _NO_CLAIM
        self.keys: list[bytes] = []
        self.ids: list[bytes] = []
        self._parse(call, grouped)

    def _parse(self, call: Call, grouped: bool) -> None:
        args = call.args
        has_group = False
        at: i64 = 0
        while at < len(args) and not self.keys:
            option = args[at].upper()
            at += 1
            left = len(args) - at
            if option == b"STREAMS" and left:
                if left & 1:
                    raise ReplyError(
                        b"ERR Unbalanced '%b' list of streams: for each stream key an ID or '%b'"
                        b" must be specified." % (call.command.name, b">" if grouped else b"$")
                    )
                self.keys = args[at : at + left // 2]
                self.ids = args[at + left // 2 :]
            elif option == b"COUNT" and left:
                count = parse_int(args[at])
                self.most = count if count > 0 else INT64_MAX
                at += 1
            elif option == b"BLOCK" and left:
                wait = parse_int(args[at], BAD_TIMEOUT)
                self.deadline = deadline_after(call, wait)
                at += 1
            elif not (
                option == b"NOACK"
                or (option == b"GROUP" and left >= 2)
                or (option == b"CLAIM" and left > 0)
            ):
                raise ReplyError(SYNTAX)
            elif not grouped:
                raise ReplyError(
                    b"ERR The %b option is only supported by XREADGROUP."
                    b" You called XREAD instead." % option
                )
            elif option == b"NOACK":
                self.tracks = False
            elif option == b"CLAIM":
                self.least_idle = _parse_least_idle(args[at])
                at += 1
            else:
                has_group = True
                self.group = args[at]
                self.consumer = args[at + 1]
                at += 2
        if not self.keys:
            raise ReplyError(SYNTAX)
        if grouped and not has_group:
            raise ReplyError(b"ERR Missing GROUP option for XREADGROUP")


def _parse_least_idle(text: bytes) -> i64:
    least = parse_int(text, b"ERR min-idle-time is not an integer or out of range")
    if least < 0:
        raise ReplyError(b"ERR min-idle-time must be a positive integer")
    return least


@final
class _Answer:
    """Builds the reply: each stream that has results, followed by its entries."""

    def __init__(self, resp3: bool) -> None:
        self.streams: i64 = 0
        self._body = Reply(resp3)

    def begin(self, name: bytes) -> Reply:
        self.streams += 1
        if not self._body.resp3:
            self._body.array(2)
        self._body.bulk(name)
        return self._body

    def send_or_wait(self, call: Call, request: _ReadRequest, grouped: bool) -> None:
        reply = call.reply
        if self.streams == 0:
            deadline = request.deadline
            if deadline == _NO_WAIT or not block(call, request.keys, STREAM, deadline, grouped):
                reply.null_array()
        elif reply.resp3:
            reply.map(self.streams)
            reply.raw(self._body.take())
        else:
            reply_counted(reply, self.streams, self._body)


@command(
    "XREAD [COUNT count] [BLOCK milliseconds] STREAMS key [key ...] id [id ...]",
    "Returns the entries after an id in each stream, and can wait for some.",
    arity=-4,
    flags=READONLY | BLOCKING,
    keys=keys_after("RO access", b"STREAMS", 1, 2),
)
def xread(call: Call) -> None:
    request = _ReadRequest(call, False)
    answer = _Answer(call.reply.resp3)
    ids = request.ids
    for index, name in enumerate(request.keys):
        stream = find_stream(call.db, name)
        after = _parse_position(stream, ids[index])
        if stream is not None and before(after, stream.entries.top_id()):
            cursor = stream.entries.after(after)
            reply_entries(answer.begin(name), cursor, request.most)
        elif ids[index] == b"$":
            ids[index] = format_id(after)
    answer.send_or_wait(call, request, False)
    if call.unserved:
        # Replace "$" with the present last id, so that it means the same when the command is woken.
        call.args = call.args[: -len(ids)] + ids


def _parse_position(stream: Stream | None, text: bytes) -> StreamId:
    if text == b"$":
        return zero_id() if stream is None else stream.last_id
    if text == b"+":
        top_id = zero_id() if stream is None else stream.entries.top_id()
        return zero_id() if top_id == zero_id() else predecessor(top_id)
    if text == b">":
        raise ReplyError(
            b"ERR The > ID can be specified only when calling XREADGROUP using the"
            b" GROUP <group> <consumer> option."
        )
    return parse_id(text)


def _locate_keys(args: list[bytes]) -> list[tuple[int, str]]:
    at = 0
    while at < len(args) and args[at].upper() != b"STREAMS":
        at += 1 + _OPTION_VALUES.get(args[at].upper(), 0)
    return [(at + 2 + index, "RO access") for index in range((len(args) - at - 1) // 2)]


def _group_keys() -> list[KeySpec]:
    specs = keys_after("RO access", b"STREAMS", 4, 2)
    # A group or consumer named "streams" must not hide the real keys from access rules.
    specs[0].finder = _locate_keys
    return specs


@command(
    "XREADGROUP GROUP group consumer [COUNT count] [BLOCK milliseconds] [CLAIM min-idle-time]"
    " [NOACK] STREAMS key [key ...] id [id ...]",
    "Gives a consumer entries that are new or long idle, or its own pending ones again.",
    arity=-7,
    flags=WRITE | BLOCKING | ALSO_READS,
    keys=_group_keys(),
)
def xreadgroup(call: Call) -> None:
    request = _ReadRequest(call, True)
    context = b" in XREADGROUP with GROUP option"
    reads: list[tuple[bytes, Stream, Group, StreamId]] = []
    for index, name in enumerate(request.keys):
        stream, group = require_group(call, name, request.group, context)
        reads.append((name, stream, group, _parse_group_position(request.ids[index])))
    answer = _Answer(call.reply.resp3)
    for name, stream, group, after in reads:
        consumer = meet_consumer(call, name, stream, group, request.consumer)
        reader = _Reader(call, name, stream, group, consumer)
        if after != max_id():
            reader.repeat(answer.begin(name), after, request.most)
            continue
        body = Reply()
        count = i64(0) if request.least_idle == _NO_CLAIM else reader.claim(body, request)
        if count < request.most and before(group.last_id, stream.entries.top_id()):
            count += reader.deliver(body, request.most - count, request)
        if count:
            reply_counted(answer.begin(name), count, body)
    answer.send_or_wait(call, request, True)
    if call.unserved and request.least_idle != _NO_CLAIM:
        for name, _, group, _ in reads:
            _wake_when_idle(call, name, group, request.least_idle)


def _wake_when_idle(call: Call, name: bytes, group: Group, least_idle: i64) -> None:
    for pending in group.longest_idle(1):
        delay = min(least_idle - pending.idle(call.db.execution.now), i64(_LONGEST_SLEEP))
        wake_readers_after(call.context, call.db, name, delay)


def _parse_group_position(text: bytes) -> StreamId:
    if text == b">":
        return max_id()  # As in Redis, giving the greatest id is the same as ">".
    if text == b"$" or text == b"+":
        raise ReplyError(
            b"ERR The %b ID is meaningless in the context of XREADGROUP: you want to read the"
            b" history of this consumer by specifying a proper ID, or use the > ID to get new"
            b" messages. The %b ID would just return an empty result set." % (text, text)
        )
    return parse_id(text)


@final
class _Reader:
    """One consumer's read of one stream."""

    def __init__(
        self, call: Call, name: bytes, stream: Stream, group: Group, consumer: Consumer
    ) -> None:
        self._call = call
        self._name = name
        self._stream = stream
        self._group = group
        self._consumer = consumer
        self._now = call.db.execution.now

    def claim(self, body: Reply, request: _ReadRequest) -> i64:
        """Take over the entries that have been idle long enough, and return how many."""
        group = self._group
        chosen: list[tuple[PendingEntry, EntryCursor]] = []
        wants_more = True
        while wants_more:
            oldest = group.longest_idle(min(request.most - len(chosen), i64(_CLAIMS_AT_ONCE)))
            wants_more = len(oldest) > 0
            for pending in oldest:
                if not pending.has_idled(request.least_idle, self._now):
                    wants_more = False
                    break
                # A deleted entry stays out of the index. The others come back when they are
                # assigned, which must wait until all are chosen, or CLAIM 0 would never end.
                group.pass_over(pending.id)
                cursor = EntryCursor(self._stream.entries, pending.id, pending.id)
                if cursor.next():
                    chosen.append((pending, cursor))
        for pending, cursor in chosen:
            reply_entry(body, cursor, 2)
            body.integer(pending.idle(self._now))
            body.integer(pending.deliveries)
            self._deliver_again(pending)
        if chosen:
            self._consumer.active_time = self._now
        # Even with no claim, the index of times may have changed the stream's size in memory.
        self._call.db.annotated(self._name, self._stream, b"", len(chosen))
        return len(chosen)

    def deliver(self, body: Reply, most: i64, request: _ReadRequest) -> i64:
        """Deliver new entries, and return how many."""
        tracks = request.tracks
        extras: i64 = 0 if request.least_idle == _NO_CLAIM else 2
        stream = self._stream
        group = self._group
        cursor = stream.entries.after(group.last_id)
        count: i64 = 0
        unlogged: list[bytes] = []
        while count < most and cursor.next():
            count += 1
            reply_entry(body, cursor, extras)
            if extras:
                body.raw(b":0\r\n:0\r\n")  # It has not been idle, nor delivered before.
            stream.advance(group, cursor.id)
            if tracks:
                if len(unlogged) == _IDS_PER_EFFECT:
                    self._log(unlogged, 1)
                    unlogged = []
                group.assign(cursor.id, self._consumer, self._now, 1)
                unlogged.append(format_id(cursor.id))
        if tracks:
            self._consumer.active_time = self._now
            self._log(unlogged, 1)
        log_position(self._call, self._name, group)
        self._call.db.annotated(self._name, stream)
        return count

    def repeat(self, reply: Reply, after: StreamId, most: i64) -> None:
        """Deliver pending entries again. As in Redis it counts as no change, but it is logged."""
        group = self._group
        body = Reply(reply.resp3)
        count: i64 = 0
        pending = group.pending_after(after, self._consumer)
        while pending is not None and count < most:
            count += 1
            cursor = EntryCursor(self._stream.entries, pending.id, pending.id)
            if cursor.next():
                reply_entry(body, cursor)
                self._deliver_again(pending)
            else:
                body.array(2)
                body.bulk(format_id(pending.id))
                body.null_array()
            pending = group.pending_after(pending.id, self._consumer)
        reply_counted(reply, count, body)

    def _deliver_again(self, pending: PendingEntry) -> None:
        deliveries = one_more(pending.deliveries)
        self._group.assign(pending.id, self._consumer, self._now, deliveries)
        self._log([format_id(pending.id)], deliveries)

    def _log(self, ids: list[bytes], deliveries: i64) -> None:
        who = self._consumer.name
        log_deliveries(self._call, self._name, self._group, who, ids, self._now, deliveries)

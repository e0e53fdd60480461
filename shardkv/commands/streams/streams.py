"""Adding, reading and removing a stream's entries."""

from typing import Final

from mypy_extensions import i64, u64

from shardkv.commands.streams.arguments import (
    INVALID_ID,
    parse_high,
    parse_id,
    parse_ids,
    parse_low,
    reply_entries,
    require_stream,
)
from shardkv.commands.streams.deletion import POLICY_SYNTAX
from shardkv.commands.streams.idempotence import answer_duplicate, content_id, remember
from shardkv.commands.streams.trimming import TrimOptions, exact_trim, is_option
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, GROWS, READONLY, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError, wrong_arity
from shardkv.protocol.numbers import INT64_MAX, parse_int
from shardkv.store.types.stream.entries import EntryCursor, payload_size
from shardkv.store.types.stream.id import (
    StreamId,
    as_id,
    before,
    format_id,
    max_id,
    successor,
    zero_id,
)
from shardkv.store.types.stream.stream import Stream, find_stream
from shardkv.store.value import STREAM

command: Final = Family("stream", "stream")

# How much of a new entry's id the client gave.
_NOTHING: Final = 0
_TIME: Final = 1
_ALL: Final = 2

_LARGEST_ENTRY: Final = 1 << 30  # An entry has to fit in a listpack in an RDB file.


@command(
    f"XADD key [NOMKSTREAM] {POLICY_SYNTAX} [IDMPAUTO producer-id | IDMP producer-id message-id]"
    " [<MAXLEN | MINID> [= | ~] threshold [LIMIT count]] <* | id> field value [field value ...]",
    "Adds an entry to the end of a stream, and may trim its start.",
    arity=-5,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def xadd(call: Call) -> None:
    args = call.args
    db = call.db
    name = args[0]
    options = TrimOptions(args, True) if is_option(args[1]) else None
    id_at: i64 = i64(1) if options is None else options.end
    given, wanted = _parse_new_id(args[id_at] if id_at < len(args) else b"*")
    producer = None if options is None else options.producer
    if producer is not None and given != _NOTHING and not db.execution.replaying:
        raise ReplyError(SYNTAX + b", IDMP/IDMPAUTO can be used only with auto-generated IDs")
    if options is not None:
        options.check(True, db.execution.replaying)
    items = len(args) - id_at - 1
    if items < 2 or items & 1:
        raise wrong_arity(call.command.name)
    if given == _ALL and wanted == zero_id():
        raise ReplyError(b"ERR The ID specified in XADD must be greater than 0-0")
    stream = find_stream(db, name)
    if stream is None:
        if options is not None and not options.creates:
            call.reply.null()
            return
        stream = Stream(call.db.limits)
    message = b""
    if options is not None and producer is not None:
        message = options.message or content_id(args, id_at + 1)
        if given == _NOTHING and answer_duplicate(call, stream, producer, message):
            return
        if given == _NOTHING and db.execution.replaying:
            call.reply.null()  # Redis logs the "*" only for a duplicate, whose record has expired.
            return

    entry_id = _next_id(stream.last_id, given, wanted, db.execution.now)
    if payload_size(args, id_at + 1) > _LARGEST_ENTRY:
        raise ReplyError(b"ERR Elements are too large to be stored")
    stream.add(entry_id, args, id_at + 1)
    if producer is not None:
        remember(stream, producer, message, entry_id)
    if stream.producers is not None:
        stream.producers.expire_some(db.execution.now)
    trimmed = options is not None and options.trim(stream) > 0
    db.changed(name, stream, b"xadd")
    if trimmed:
        db.notify(1 << STREAM, b"xtrim", name)
    text = format_id(entry_id)
    call.reply.bulk(text)
    if call.context.keyspace.journal.enabled:
        is_plain = options is not None and trimmed and options.is_plain()
        head = [name] + exact_trim(stream) + [text] if is_plain else [name, text]
        if producer is not None:
            head[1:1] = [b"IDMP", producer, message]
        call.log(b"XADD", head + args[id_at + 1 :])
        if options is not None and trimmed and not is_plain:
            options.log_trim(call, stream)


def _parse_new_id(text: bytes) -> tuple[i64, StreamId]:
    if text == b"*":
        return _NOTHING, zero_id()
    if not text.endswith(b"-*"):
        return _ALL, parse_id(text)
    valid, entry_id = as_id(text[:-1] + b"0", u64(0))
    if not valid:
        raise ReplyError(INVALID_ID)
    return _TIME, entry_id


def _next_id(last: StreamId, given: i64, wanted: StreamId, now: i64) -> StreamId:
    if last == max_id():
        raise ReplyError(
            b"ERR The stream has exhausted the last possible ID, unable to add more items"
        )
    if given == _NOTHING:
        return (u64(now), u64(0)) if u64(now) > last[0] else successor(last)
    if given == _TIME and wanted[0] == last[0] and last[1] != max_id()[1]:
        return successor(last)
    if not before(last, wanted):
        raise ReplyError(
            b"ERR The ID specified in XADD is equal or smaller than the target stream top item"
        )
    return wanted


@command(
    f"XTRIM key <MAXLEN | MINID> [= | ~] threshold [LIMIT count] {POLICY_SYNTAX}",
    "Removes a stream's oldest entries.",
    arity=-4,
    flags=WRITE,
    keys=key("RW delete"),
)
def xtrim(call: Call) -> None:
    name = call.args[0]
    options = TrimOptions(call.args, False)
    options.check(False, call.db.execution.replaying)
    stream = find_stream(call.db, name)
    removed: i64 = i64(0) if stream is None else options.trim(stream)
    if stream is not None and removed:
        call.db.changed(name, stream, b"xtrim", removed)
        options.log_trim(call, stream)
    call.reply.integer(removed)


@command(
    "XDEL key id [id ...]",
    "Removes entries from a stream by id.",
    arity=-3,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def xdel(call: Call) -> None:
    name = call.args[0]
    stream = find_stream(call.db, name)
    removed: i64 = 0
    if stream is not None:
        for entry_id in parse_ids(call.args[1:]):
            if stream.delete(entry_id):
                removed += 1
        if removed:
            call.db.changed(name, stream, b"xdel", removed)
    call.reply.integer(removed)


@command("XLEN key", "Counts a stream's entries.", arity=2, flags=READONLY | FAST, keys=key("RO"))
def xlen(call: Call) -> None:
    stream = find_stream(call.db, call.args[0])
    call.reply.integer(i64(0) if stream is None else stream.size())


@command(
    "XRANGE key start end [COUNT count]",
    "Returns the entries between two ids, oldest first.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def xrange(call: Call) -> None:
    _range(call, parse_low(call.args[1]), parse_high(call.args[2]), False)


@command(
    "XREVRANGE key end start [COUNT count]",
    "Returns the entries between two ids, newest first.",
    arity=-4,
    flags=READONLY,
    keys=key("RO access"),
)
def xrevrange(call: Call) -> None:
    _range(call, parse_low(call.args[2]), parse_high(call.args[1]), True)


def _range(call: Call, low: StreamId, high: StreamId, backwards: bool) -> None:
    args = call.args
    most: i64 = INT64_MAX
    for at in range(3, len(args), 2):
        if at + 1 == len(args) or upper_case(args[at]) != b"COUNT":
            raise ReplyError(SYNTAX)
        most = parse_int(args[at + 1])
    stream = find_stream(call.db, args[0])
    if stream is None:
        call.reply.array(0)
    elif most <= 0:
        call.reply.null_array()
    else:
        reply_entries(call.reply, EntryCursor(stream.entries, low, high, backwards), most)


@command(
    "XSETID key last-id [ENTRIESADDED entries-added] [MAXDELETEDID max-deleted-id]",
    "Sets a stream's last id and its counters.",
    arity=-3,
    flags=WRITE | GROWS | FAST,
    keys=key("RW update"),
)
def xsetid(call: Call) -> None:
    args = call.args
    last_id = parse_id(args[1])
    added: i64 = -1
    max_deleted_id = zero_id()
    for at in range(2, len(args), 2):
        option = upper_case(args[at]) if at + 1 < len(args) else b""
        if option == b"ENTRIESADDED":
            added = parse_int(args[at + 1])
            if added < 0:
                raise ReplyError(b"ERR entries_added must be positive")
        elif option == b"MAXDELETEDID":
            max_deleted_id = parse_id(args[at + 1])
            if before(last_id, max_deleted_id):
                raise _too_small(b"ID", b"the provided max_deleted_entry_id")
        else:
            raise ReplyError(SYNTAX)
    stream = require_stream(call, args[0])
    if before(last_id, stream.max_deleted_id):
        raise _too_small(b"ID", b"current max_deleted_entry_id")
    if before(last_id, stream.entries.top_id()):
        raise _too_small(b"ID", b"the target stream top item")
    if 0 <= added < stream.size():
        raise _too_small(b"entries_added", b"the target stream length")

    stream.last_id = last_id
    if added >= 0:
        stream.entries_added = added
    if max_deleted_id != zero_id():
        stream.max_deleted_id = max_deleted_id
    call.db.annotated(args[0], stream, b"xsetid")
    call.reply.ok()


def _too_small(what: bytes, bound: bytes) -> ReplyError:
    return ReplyError(b"ERR The %b specified in XSETID is smaller than %b" % (what, bound))

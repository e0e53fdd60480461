"""Stream commands of Redis 8, so that its logs can be imported. Clients cannot call them."""

from typing import Final

from mypy_extensions import i64

from shardkv.commands.streams.arguments import parse_ids, require_group
from shardkv.engine.call import Call
from shardkv.engine.command import FAST, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between
from shardkv.store.types.stream.groups import NOBODY
from shardkv.store.types.stream.id import StreamId, before
from shardkv.store.types.stream.stream import Stream, find_stream

command: Final = Family("stream", "stream")

# What a deletion does about the groups that still refer to an entry.
KEEPREF: Final = b"KEEPREF"
DELREF: Final = b"DELREF"
ACKED: Final = b"ACKED"
POLICIES: Final = (KEEPREF, DELREF, ACKED)

_SUMMARY: Final = "Only replayed, from a log of Redis 8."


def may_delete(stream: Stream, entry_id: StreamId, policy: bytes) -> bool:
    """Apply KEEPREF, DELREF or ACKED to the groups, and return whether to delete the entry."""
    for group in stream.groups.values():
        if policy == DELREF:
            group.acknowledge(entry_id)
        elif policy == ACKED and (
            before(group.last_id, entry_id) or group.pending(entry_id) is not None
        ):
            return False
    return True


@command(
    "XDELEX key [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
    _SUMMARY,
    arity=-5,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def xdelex(call: Call) -> None:
    ids, options = _parse(call, 1)
    stream = find_stream(call.db, call.args[0])
    _delete(call, stream, ids, _parse_policy(options))


@command(
    "XACKDEL key group [KEEPREF | DELREF | ACKED] IDS numids id [id ...]",
    _SUMMARY,
    arity=-6,
    flags=WRITE | FAST,
    keys=key("RW update delete"),
)
def xackdel(call: Call) -> None:
    ids, options = _parse(call, 2)
    policy = _parse_policy(options)
    stream, group = require_group(call, call.args[0], call.args[1])
    _delete(call, stream, [entry_id for entry_id in ids if group.acknowledge(entry_id)], policy)


@command(
    "XNACK key group <SILENT | FAIL | FATAL> IDS numids id [id ...] [RETRYCOUNT count] [FORCE]",
    _SUMMARY,
    arity=-7,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def xnack(call: Call) -> None:
    ids, options = _parse(call, 3)
    mode = call.args[2].upper()
    if mode not in (b"SILENT", b"FAIL", b"FATAL"):
        raise ReplyError(SYNTAX)
    forced = b"FORCE" in options
    options = [option for option in options if option != b"FORCE"]
    if options and options[:-1] != [b"RETRYCOUNT"]:
        raise ReplyError(SYNTAX)
    fixed: i64 = INT64_MAX if mode == b"FATAL" else -1
    if options:
        fixed = parse_int_between(options[1], 0, INT64_MAX)
    stream, group = require_group(call, call.args[0], call.args[1])
    for entry_id in ids:
        pending = group.pending(entry_id)
        if pending is None and not (forced and stream.entries.contains(entry_id)):
            continue
        deliveries: i64 = i64(0) if pending is None else pending.deliveries
        if mode == b"SILENT" and deliveries:
            deliveries -= 1
        nobody = group.consumer_or_new(NOBODY, call.db.execution.now)
        group.assign(entry_id, nobody, 0, deliveries if fixed < 0 else fixed)
    call.db.annotated(call.args[0], stream)
    call.reply.ok()


@command(
    "XCFGSET key [IDMP-DURATION seconds] [IDMP-MAXSIZE count]",
    _SUMMARY,
    arity=-2,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
@command(
    "XIDMPRECORD key producer-id message-id stream-id",
    _SUMMARY,
    arity=5,
    flags=WRITE | FAST,
    keys=key("RW update"),
)
def pass_over_deduplication(call: Call) -> None:
    """Ignore commands that serve only XADD's IDMP option, which clients cannot use here."""
    _require_replay(call)
    call.reply.ok()


def _require_replay(call: Call) -> None:
    if not call.db.execution.loading:
        raise ReplyError(
            b"ERR unknown command '%b': it is only replayed from logs of Redis 8"
            % call.command.word
        )


def _parse(call: Call, start: int) -> tuple[list[StreamId], list[bytes]]:
    """The ids after IDS, and the words before and after them in upper case."""
    _require_replay(call)
    words = [word.upper() for word in call.args[start:]]
    if b"IDS" not in words[:-2]:
        raise ReplyError(SYNTAX)
    at = words.index(b"IDS")
    end = at + 2 + parse_int_between(words[at + 1], 1, len(words) - at - 2)
    return parse_ids(words[at + 2 : end]), words[:at] + words[end:]


def _parse_policy(options: list[bytes]) -> bytes:
    if len(options) > 1 or (options and options[0] not in POLICIES):
        raise ReplyError(SYNTAX)
    return options[0] if options else KEEPREF


def _delete(call: Call, stream: Stream | None, ids: list[StreamId], policy: bytes) -> None:
    if stream is not None:
        for entry_id in ids:
            if may_delete(stream, entry_id, policy):
                stream.delete(entry_id)
        call.db.changed(call.args[0], stream, b"xdel")
    call.reply.ok()

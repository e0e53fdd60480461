"""Deleting entries with regard to the groups that refer to them."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.commands.streams.arguments import parse_ids
from shardkv.engine.call import Call
from shardkv.engine.command import ALSO_READS, FAST, WRITE
from shardkv.engine.keyspec import key
from shardkv.engine.registry import Family
from shardkv.protocol.compare import upper_case
from shardkv.protocol.errors import SYNTAX, ReplyError
from shardkv.protocol.numbers import INT64_MAX, parse_int_between
from shardkv.store.types.stream.groups import Group
from shardkv.store.types.stream.id import StreamId, before, format_id
from shardkv.store.types.stream.stream import Stream, find_stream

command: Final = Family("stream", "stream")

# What a deletion does about the groups that still refer to an entry.
KEEPREF: Final = b"KEEPREF"  # It leaves the entry's id in their pending lists.
DELREF: Final = b"DELREF"  # It removes the id from them.
ACKED: Final = b"ACKED"  # It spares the entry until every group has read and acknowledged it.
POLICIES: Final = (KEEPREF, DELREF, ACKED)
POLICY_SYNTAX: Final = "[KEEPREF | DELREF | ACKED]"

# The codes that a reply has for each id.
_NO_ENTRY: Final = -1
_DELETED: Final = 1
_SPARED: Final = 2


@final
class References:
    """Applies a policy to a stream's groups. Its changes are logged as XACK, which all know."""

    def __init__(self, stream: Stream, policy: bytes) -> None:
        self.removed: i64 = 0
        self._stream = stream
        self._policy = policy
        self._removed_ids: dict[bytes, list[bytes]] = {}  # By group.

    def acknowledge(self, group: Group, entry_id: StreamId) -> bool:
        if not group.acknowledge(entry_id):
            return False
        self.removed += 1
        self._removed_ids.setdefault(group.name, []).append(format_id(entry_id))
        return True

    def prepare_deletion(self, entry_id: StreamId) -> bool:
        """Apply the policy to an entry, and return whether it may be deleted."""
        if self._policy == DELREF:
            for group in self._stream.groups.values():
                self.acknowledge(group, entry_id)
        elif self._policy == ACKED:
            for group in self._stream.groups.values():
                if before(group.last_id, entry_id) or group.pending(entry_id) is not None:
                    return False
        return True

    def log(self, call: Call) -> None:
        for name, ids in self._removed_ids.items():
            call.log(b"XACK", [call.args[0], name] + ids)


@command(
    f"XDELEX key {POLICY_SYNTAX} IDS numids id [id ...]",
    "Removes entries by id, with a policy for the groups that refer to them.",
    arity=-5,
    flags=WRITE | FAST,
    keys=key("RW delete"),
)
def xdelex(call: Call) -> None:
    stream = find_stream(call.db, call.args[0])
    policy, texts = _parse(call.args, 1)
    if stream is None:
        call.reply.tree([_NO_ENTRY] * len(texts))
    else:
        _delete(call, stream, None, parse_ids(texts), policy)


@command(
    f"XACKDEL key group {POLICY_SYNTAX} IDS numids id [id ...]",
    "Takes entries off a group's pending list, and removes them from the stream.",
    arity=-6,
    flags=WRITE | FAST | ALSO_READS,
    keys=key("RW update delete"),
)
def xackdel(call: Call) -> None:
    stream = find_stream(call.db, call.args[0])
    policy, texts = _parse(call.args, 2)
    group = None if stream is None else stream.groups.get(call.args[1])
    if stream is None or group is None:
        call.reply.tree([_NO_ENTRY] * len(texts))
    else:
        _delete(call, stream, group, parse_ids(texts), policy)


def _parse(args: list[bytes], at: i64) -> tuple[bytes, list[bytes]]:
    """The policy and the ids, which come in either order."""
    policy = b""
    texts: list[bytes] = []
    while at < len(args):
        option = upper_case(args[at])
        at += 1
        if option == b"IDS" and at < len(args):
            error = b"ERR Number of IDs must be a positive integer"
            count = parse_int_between(args[at], 1, INT64_MAX, error)
            if count >= len(args) - int(at):
                raise ReplyError(b"ERR The `numids` parameter must match the number of arguments")
            texts = args[at + 1 : at + 1 + count]
            at += 1 + count
        elif option in POLICIES and len(policy) == 0:
            policy = option
        else:
            raise ReplyError(SYNTAX)
    if not texts:
        raise ReplyError(b"ERR IDS option is required")
    return policy or KEEPREF, texts


def _delete(
    call: Call, stream: Stream, group: Group | None, ids: list[StreamId], policy: bytes
) -> None:
    """With a group, only the entries that are pending in it are deleted."""
    name = call.args[0]
    references = References(stream, policy)
    deleted: list[bytes] = []
    call.reply.array(len(ids))
    for entry_id in ids:
        if group is not None and not references.acknowledge(group, entry_id):
            call.reply.integer(_NO_ENTRY)
        elif not references.prepare_deletion(entry_id):
            call.reply.integer(_SPARED)
        elif stream.delete(entry_id):
            deleted.append(format_id(entry_id))
            call.reply.integer(_DELETED)
        else:
            call.reply.integer(_NO_ENTRY if group is None else _DELETED)
    references.log(call)
    if deleted:
        call.db.changed(name, stream, b"xdel", len(deleted))
        call.log(b"XDEL", [name] + deleted)
    elif references.removed:
        call.db.annotated(name, stream, b"", references.removed)

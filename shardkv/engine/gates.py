"""The checks before a command runs, in Redis's order. Each costs nothing while its mode is off."""

from typing import Final

from mypy_extensions import i64

from shardkv.engine.access.authentication import authorize, needs_auth
from shardkv.engine.access.permissions import named_dbs
from shardkv.engine.access.reserve import end_trial
from shardkv.engine.call import ADMITTED, DONE, POSTPONED, Call
from shardkv.engine.client import IN_MULTI, MONITORING, ON_TRIAL, SUBSCRIBED
from shardkv.engine.command import (
    BUSY_OK,
    LOADING_OK,
    MAY_WRITE,
    NO_AUTH,
    NO_MULTI,
    READONLY,
    SUBSCRIBED_OK,
    UNQUEUED,
    WRITE,
    Command,
)
from shardkv.engine.conditions import (
    IS_BUSY,
    IS_LOADING,
    LIMITED,
    PAUSED,
    RESTRICTED,
    WRITES_REFUSED,
)
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.memory_limits import make_room
from shardkv.engine.registry import look_up
from shardkv.protocol import errors
from shardkv.protocol.errors import ReplyError
from shardkv.store.value import BYTES_OVERHEAD

_SUBSCRIBERS_ONLY: Final = (
    b"ERR Can't execute '%b': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are"
    b" allowed in this context"
)


def admit(call: Call) -> i64:
    """ADMITTED, POSTPONED, or DONE for a command that was queued. Raises to refuse."""
    client = call.client
    context = call.context
    command = call.command
    flags = command.flags_for(context, call.args) if context.mode else command.flags
    if needs_auth(context, client) and not flags & NO_AUTH:
        raise ReplyError(b"NOAUTH Authentication required.")
    if client.mode & ON_TRIAL and not flags & NO_AUTH:
        end_trial(call)
    db = client.db
    if client.mode & IN_MULTI:
        if flags & NO_MULTI:
            raise ReplyError(b"ERR Command not allowed inside a transaction")
        db = client.queue_db
    if context.mode & RESTRICTED:
        authorize(call, db)
    if context.mode & LIMITED:
        make_room(call, command, flags, call.args, db)
        call.about_to_run()
    if client.mode & IN_MULTI and context.mode and command.name == b"exec":
        flags |= _review_queue(call)
    if context.mode & WRITES_REFUSED and (flags & WRITE or command.name == b"ping"):
        raise ReplyError(context.conditions.write_refusal)
    if client.mode & SUBSCRIBED and not client.resp3 and not flags & SUBSCRIBED_OK:
        raise ReplyError(_SUBSCRIBERS_ONLY % command.name)
    if context.mode & IS_LOADING and (not flags & LOADING_OK or command.name == b"exec"):
        if context.conditions.waits_for_load:
            return POSTPONED
        raise ReplyError(errors.LOADING)
    if context.mode & IS_BUSY and not command.flags & BUSY_OK:
        raise ReplyError(context.conditions.busy_refusal)
    if client.mode & MONITORING and flags & (READONLY | WRITE | MAY_WRITE):
        raise ReplyError(b"ERR Replica can't interact with the keyspace")
    if context.mode & PAUSED and (context.conditions.pauses_reads or flags & (WRITE | MAY_WRITE)):
        return POSTPONED
    if client.mode & IN_MULTI and not flags & UNQUEUED:
        if context.number == PROXY_NUMBER and context.peers.refusal_for(db) == errors.BUSY_SCRIPT:
            raise ReplyError(errors.BUSY_SCRIPT)  # as the db's own worker would
        client.queue.append([call.name] + call.args)
        client.queue_db = _db_after(call, command, call.args, db)
        for arg in call.args:
            client.queue_size += len(arg) + BYTES_OVERHEAD
        call.reply.simple(b"QUEUED")
        return DONE
    return ADMITTED


def _review_queue(call: Call) -> i64:
    """Make room for a transaction's commands, and give all their flags together."""
    context = call.context
    db = call.client.db
    all_flags: i64 = 0
    for words in call.client.queue:
        args = words[1:]
        command = look_up(context.commands, words[0], args)
        flags = command.flags_for(context, args)
        if context.mode & LIMITED:
            make_room(call, command, flags, args, db)
        db = _db_after(call, command, args, db)
        all_flags |= flags
    return all_flags


def _db_after(call: Call, command: Command, args: list[bytes], db: i64) -> i64:
    if command.name == b"select":
        for selected in named_dbs(command, args, len(call.context.keyspace.by_index)):
            return selected
    return db

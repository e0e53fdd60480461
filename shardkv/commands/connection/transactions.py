"""MULTI, EXEC, DISCARD, WATCH and UNWATCH."""

from typing import Final

from librt.time import time

from shardkv.engine.access.authorization import AT_EXEC, denial
from shardkv.engine.call import Call
from shardkv.engine.client import IN_MULTI, MULTI_FAILED
from shardkv.engine.command import (
    ANY_TIME,
    BUSY_OK,
    CONNECTION,
    FAST,
    NO_SCRIPT,
    OWN,
    RUNS_QUEUE,
    SKIP_SLOWLOG,
    UNQUEUED,
    WRITE,
)
from shardkv.engine.dispatch import run_nested_since
from shardkv.engine.keyspec import key_range
from shardkv.engine.registry import Family, look_up
from shardkv.engine.watches import drop_watches, end_transaction, watches_hold
from shardkv.protocol.errors import TRANSACTION_UNDONE, ReplyError

command: Final = Family("transactions", "transaction")
_CONTROL: Final = NO_SCRIPT | ANY_TIME | FAST | BUSY_OK
_NO_ARGS: Final[list[bytes]] = []


@command(
    "MULTI",
    "Starts a transaction.",
    arity=1,
    flags=_CONTROL | UNQUEUED,
    scope=CONNECTION,
    in_tenant=OWN,
)
def multi(call: Call) -> None:
    if call.client.mode & IN_MULTI:
        raise ReplyError(b"ERR MULTI calls can not be nested")
    call.client.mode |= IN_MULTI
    call.client.queue_db = call.client.db
    call.reply.ok()


@command(
    "DISCARD",
    "Drops a transaction.",
    arity=1,
    flags=_CONTROL | UNQUEUED,
    scope=CONNECTION,
    in_tenant=OWN,
)
def discard(call: Call) -> None:
    if not call.client.mode & IN_MULTI:
        raise ReplyError(b"ERR DISCARD without MULTI")
    end_transaction(call.context, call.client)
    call.reply.ok()


def _transaction_reach(call: Call, db: int, args: list[bytes]) -> list[int]:
    context, client = call.context, call.client
    if not client.mode & IN_MULTI or client.mode & MULTI_FAILED:
        return []
    reached = client.watched_dbs.copy()
    for words in client.queue:
        queued = look_up(context.commands, words[0], _NO_ARGS)
        if queued.reach is not None:
            reached += queued.reach(call, db, words[1:])
        elif queued.dbs.selects:
            for selected in queued.dbs.named(words[1:], call.namespace.dbs):
                db = selected
                reached.append(db)
    return reached


@command(
    "EXEC",
    "Runs the commands queued since MULTI, as one.",
    arity=1,
    flags=NO_SCRIPT | ANY_TIME | SKIP_SLOWLOG | UNQUEUED | RUNS_QUEUE,
    reach=_transaction_reach,
    in_tenant=OWN,
)
def exec_(call: Call) -> None:
    context = call.context
    client = call.client
    if not client.mode & IN_MULTI:
        raise ReplyError(b"ERR EXEC without MULTI")
    queue = client.queue
    try:
        if client.mode & MULTI_FAILED:
            raise ReplyError(b"EXECABORT Transaction discarded because of previous errors.")
        intact = not client.watched_dbs or watches_hold(context, client)
    finally:
        end_transaction(context, client)
    if not intact:
        call.reply.null_array()
        return
    call.reply.array(len(queue))
    step = Call(context, client, call.reply)
    journal = context.keyspace.journal
    journal.begin_group()
    now = time()
    try:
        for words in queue:
            step.name = words[0]
            step.args = words[1:]
            step.command = look_up(context.commands, step.name, step.args)
            refusal = denial(step, client.db, AT_EXEC)
            refusals = context.conditions.db_refusals
            if len(refusals) and len(refusal) == 0 and step.command.flags & WRITE:
                # A CONFIG SET earlier in the queue may have turned on a db that does not fit.
                refusal = refusals.get(client.db, b"")
            if len(refusal):
                call.namespace.stats.count_error(refusal)
                call.reply.error(refusal)
            else:
                now = run_nested_since(step, now)
                if journal.group_is_dropped:
                    raise ReplyError(TRANSACTION_UNDONE)
    finally:
        journal.end_group()


@command(
    "WATCH key [key ...]",
    "Makes the next EXEC fail if one of the keys changes first.",
    arity=-2,
    flags=_CONTROL | UNQUEUED,
    keys=key_range("RO"),
)
def watch(call: Call) -> None:
    client = call.client
    db = call.db
    if client.mode & IN_MULTI:
        raise ReplyError(b"ERR WATCH inside MULTI is not allowed")
    token = client.watch_token()
    lost = db.index in client.watched_dbs and token not in db.watches.by_token
    for key in call.args:
        db.exists(key)  # Delete an expired key now, or its deletion would spoil the watch.
        db.watches.add(token, key)
    if lost:
        db.watches.by_token[token].spoiled = True
    if db.index not in client.watched_dbs:
        client.watched_dbs.append(db.index)
    call.reply.ok()


@command(
    "UNWATCH", "Forgets all watched keys.", arity=1, flags=_CONTROL, scope=CONNECTION, in_tenant=OWN
)
def unwatch(call: Call) -> None:
    drop_watches(call.context, call.client)
    call.reply.ok()

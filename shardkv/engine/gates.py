"""The gates: the checks that decide whether a command may run now, in Redis's order.

`admit` checks a client's request. Each check depends on a bit in the client's mode or in the
server's, so the dispatcher skips them all while both are 0, except for the commands that
`Namespace.gated` selects. A script's commands pass fewer checks, in another order, because the
script as a whole has been admitted.
"""

from typing import Final

from mypy_extensions import i64

from shardkv.engine.access.authentication import needs_auth
from shardkv.engine.access.authorization import IN_SCRIPT, ON_ARRIVAL, denial
from shardkv.engine.access.confinement import user_of
from shardkv.engine.access.reserve import check_room
from shardkv.engine.call import ADMITTED, DONE, ELSEWHERE, POSTPONED, Call
from shardkv.engine.client import (
    CLOSING,
    IN_MULTI,
    MONITORING,
    ON_TRIAL,
    SENTINEL,
    SUBSCRIBED,
    Client,
)
from shardkv.engine.command import (
    BUSY_OK,
    HEALTH_CHECK,
    HOST_ONLY,
    LOADING_OK,
    LOGS_IN,
    MAY_WRITE,
    NO_AUTH,
    NO_MULTI,
    NO_SCRIPT,
    READONLY,
    RUNS_QUEUE,
    STALE_OK,
    SUBSCRIBED_OK,
    UNQUEUED,
    WRITE,
    Command,
)
from shardkv.engine.conditions import (
    BOUND_BY_ROLE,
    IS_BUSY,
    IS_LOADING,
    LIMITED,
    PAUSED,
    RESTRICTED,
    SLOWED,
    WRITES_REFUSED,
    busy_refusal_for,
)
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.memory_limits import is_out_of_memory, make_room
from shardkv.engine.registry import look_up
from shardkv.protocol import errors
from shardkv.protocol.errors import ReplyError
from shardkv.store.value import BYTES_OVERHEAD

_SUBSCRIBERS_ONLY: Final = (
    b"ERR Can't execute '%b': only (P|S)SUBSCRIBE / (P|S)UNSUBSCRIBE / PING / QUIT / RESET are"
    b" allowed in this context"
)


def admit(call: Call) -> i64:
    """Returns a verdict, which is DONE if the command was queued. Raises to refuse it."""
    client = call.client
    context = call.context
    command = call.command
    mode = context.mode | call.namespace.mode
    flags = command.flags_for(call, call.args) if mode else command.flags
    if call.namespace.is_deleted:
        client.mode |= CLOSING
        raise ReplyError(errors.TENANT_DELETED)
    if flags & call.namespace.gated & LOGS_IN and _belongs_in_proxy(call):
        return ELSEWHERE
    if needs_auth(call) and not flags & NO_AUTH:
        raise ReplyError(b"NOAUTH Authentication required.")
    if client.mode & ON_TRIAL and not flags & NO_AUTH:
        check_room(call, call.namespace, client.user, user_of(call) or context.user_table.nobody)
    db = client.db
    if client.mode & IN_MULTI:
        if flags & NO_MULTI:
            raise ReplyError(b"ERR Command not allowed inside a transaction")
        db = client.queue_db
    if mode & RESTRICTED or flags & HOST_ONLY:
        error = denial(call, db, ON_ARRIVAL)
        if len(error):
            raise ReplyError(error)
    if mode & LIMITED:
        make_room(call, command, flags, call.args, db)
        call.about_to_run()
    if client.mode & IN_MULTI and mode and flags & RUNS_QUEUE:
        flags = flags & ~STALE_OK | _review_queue(call)
    if context.mode & WRITES_REFUSED and (flags & WRITE or command.flags & HEALTH_CHECK):
        error = lack_of_disk(call, db)
        if len(error):
            raise ReplyError(error)
    if mode & BOUND_BY_ROLE:
        namespace = call.namespace
        if flags & WRITE and len(namespace.write_refusal):
            raise ReplyError(namespace.write_refusal)
        if len(namespace.stale_refusal) and not flags & STALE_OK:
            raise ReplyError(namespace.stale_refusal)
    if client.mode & SUBSCRIBED and not client.resp3 and not flags & SUBSCRIBED_OK:
        raise ReplyError(_SUBSCRIBERS_ONLY % command.name)
    if context.mode & IS_LOADING and (not flags & LOADING_OK or flags & RUNS_QUEUE):
        if context.conditions.waits_for_load:
            return POSTPONED
        raise ReplyError(errors.LOADING)
    if context.mode & IS_BUSY and not command.flags & BUSY_OK:
        busy = context.conditions
        raise ReplyError(busy_refusal_for(client.tenant, busy.busy_tenant, busy.busy_refusal))
    if client.mode & MONITORING and flags & (READONLY | WRITE | MAY_WRITE):
        raise ReplyError(b"ERR Replica can't interact with the keyspace")
    if mode & PAUSED:
        pauses_reads = context.conditions.pauses_reads or call.namespace.pauses_reads
        if pauses_reads or flags & (WRITE | MAY_WRITE):
            return POSTPONED
    is_slowed = mode & SLOWED != 0 and flags & (WRITE | MAY_WRITE) != 0
    if is_slowed and not context.conditions.slowed_dbs.isdisjoint(_dbs_used(call, db)):
        return POSTPONED
    if client.mode & IN_MULTI and not flags & UNQUEUED:
        if context.number == PROXY_NUMBER and not client.mode & SENTINEL:
            error = context.peers.refusal_for(db, client.tenant)
            if error.startswith(b"BUSY"):
                raise ReplyError(error)  # The db's own worker would answer the same.
        client.queue.append([call.name] + call.args)
        client.queue_db = _db_after(call, command, call.args, db)
        for arg in call.args:
            client.queue_size += len(arg) + BYTES_OVERHEAD
        call.reply.simple(b"QUEUED")
        return DONE
    return ADMITTED


def refusal_in_script(step: Call, caller: Client, read_only: bool) -> bytes:
    """The error if a script may not call this command, or else nothing."""
    command = step.command
    if not command.accepts(step.args):
        return b"ERR Wrong number of args calling Redis command from script"
    if command.flags & NO_SCRIPT:
        return b"ERR This Redis command is not allowed from script"
    error = denial(step, step.client.db, IN_SCRIPT, caller)
    if len(error) == 0 and not command.flags & STALE_OK and len(step.namespace.stale_refusal):
        return b"ERR Can not execute the command on a stale replica"
    if len(error) == 0 and read_only and command.flags & (WRITE | MAY_WRITE):
        return b"ERR Write commands are not allowed from read-only scripts."
    return error


def refusal_to_write(call: Call, db: i64, needs_room: bool, if_full: bytes) -> bytes:
    """The error if a script may not start to write to this db, or else nothing."""
    context = call.context
    if len(call.namespace.write_refusal):
        return call.namespace.write_refusal
    if context.mode & WRITES_REFUSED and len(context.conditions.refusal_for(db)):
        return context.conditions.refusal_for(db)
    return if_full if needs_room and is_out_of_memory(call, db) else b""


def lack_of_disk(call: Call, db: i64) -> bytes:
    """Some writes are being refused. The error, if that goes for a db that the command uses."""
    for each in _dbs_used(call, db):
        error = call.context.conditions.refusal_for(each)
        if len(error):
            return error
    return b""


def _dbs_used(call: Call, db: i64) -> list[int]:
    client = call.client
    dbs: list[int] = [db, client.db]
    reach = call.command.reach
    if reach is not None:
        dbs += reach(call, client.db if call.command.flags & RUNS_QUEUE else db, call.args)
    return dbs


def _belongs_in_proxy(call: Call) -> bool:
    """A login does, since the proxy counts each tenant's connections."""
    return call.context.number != PROXY_NUMBER and not call.client.mode & IN_MULTI


def _review_queue(call: Call) -> i64:
    """Make room for a transaction's commands, and return the union of their flags.

    It has STALE_OK only if they all do.
    """
    context = call.context
    db = call.client.db
    all_flags: i64 = 0
    stale_ok: i64 = STALE_OK
    for words in call.client.queue:
        args = words[1:]
        command = look_up(context.commands, words[0], args)
        flags = command.flags_for(call, args)
        if (context.mode | call.namespace.mode) & LIMITED:
            make_room(call, command, flags, args, db)
        db = _db_after(call, command, args, db)
        all_flags |= flags
        stale_ok &= flags
    return all_flags & ~STALE_OK | stale_ok


def _db_after(call: Call, command: Command, args: list[bytes], db: i64) -> i64:
    """The db that is selected after a command that finds `db` selected."""
    if command.dbs.selects:
        return command.dbs.last_named(args, call.namespace.dbs, db)
    return db

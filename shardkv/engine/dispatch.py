"""Runs a request: finds its command, passes the gates, routes it, and does the bookkeeping."""

import logging
from collections import deque
from typing import Any, Final, cast

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.access.authorization import ON_ARRIVAL, denial
from shardkv.engine.blocking import Wait, stop_waiting
from shardkv.engine.call import (
    ADMITTED,
    BLOCKED,
    DONE,
    ELSEWHERE,
    FOR_SERVER,
    HELD,
    NEEDS_HOLD,
    NO_COMMAND,
    Call,
)
from shardkv.engine.client import (
    IN_MULTI,
    MULTI_FAILED,
    NO_TOUCH,
    TRACKING,
    ClientState,
    client_from,
)
from shardkv.engine.command import (
    ALSO_READS,
    CONNECTION,
    DB,
    FAST,
    REACHES_LATE,
    READONLY,
    RUNS_QUEUE,
    SERVER,
    SKIP_SLOWLOG,
    TRIES_DIRECTLY,
    WRITE,
)
from shardkv.engine.context import ServerContext
from shardkv.engine.events.invalidations import remember_reads
from shardkv.engine.events.monitor_feed import show_command
from shardkv.engine.gates import admit
from shardkv.engine.partial_write import log_present_state
from shardkv.engine.procedures import MORE_REPLY, RUN, RunResult
from shardkv.engine.registry import look_up, resolve
from shardkv.engine.request_end import hang_up_on_http
from shardkv.engine.stats.origin import client_label
from shardkv.engine.surroundings import RUNNING_DB_BITS
from shardkv.engine.watches import end_transaction
from shardkv.protocol.errors import INTERNAL, LOADING, ReplyError, wrong_arity
from shardkv.store.database import Database
from shardkv.store.value import MISSING

_log: Final = logging.getLogger("shardkv")
_REPLY_PIECE: Final = 1 << 20


def execute(call: Call, name: bytes, args: list[bytes]) -> i64:
    """Run a client's request if it can run here and now, and say what became of it."""
    context = call.context
    client = call.client
    call.args = args
    call.reply_start = call.reply.size()
    try:
        if name is not call.name or not call.command.stands_alone:
            call.name = name
            call.command = NO_COMMAND
            call.command = look_up(context.commands, name, args)
            client.last_command = call.command.name
        if not call.command.accepts(args):
            raise wrong_arity(call.command.name)
        if client.mode | context.mode | call.command.flags & call.namespace.gated:
            verdict = admit(call)
            if verdict != ADMITTED:
                return verdict
    except ReplyError as error:
        if call.command is not NO_COMMAND or not hang_up_on_http(call, name):
            reject(call, error.text)
        return DONE

    command = call.command
    if command.scope == DB:
        db = context.keyspace.by_index[client.db]
        if db is None:
            return ELSEWHERE
        if db.tenant != client.tenant:
            _refuse_db(call)
            return DONE
        call.db = db
        if (
            command.reach is not None
            and not context.peers.holding
            and not command.flags & REACHES_LATE
        ):
            call.reach = command.reach(call, client.db, args)
            for index in call.reach:
                if not context.owns(index) and not command.flags & TRIES_DIRECTLY:
                    return NEEDS_HOLD
    elif command.scope == SERVER:
        return FOR_SERVER
    elif command.scope != CONNECTION and not call.may_start_listening():
        return ELSEWHERE

    run_for_client(call)
    if len(context.keyspace.ready):
        serve_waiters(context)
    if call.unserved:
        return NEEDS_HOLD if call.waiter is None else BLOCKED
    return HELD if call.took_hold else DONE


def reject(call: Call, error: bytes) -> None:
    """Refuse a command without running it."""
    stats = call.namespace.stats
    if call.command is not NO_COMMAND:
        stats.of(call.command.number).rejected += 1
    if call.command.flags & RUNS_QUEUE:
        end_transaction(call.context, call.client)
        show_command(call)
        error = b"EXECABORT Transaction discarded because of: " + error.removeprefix(b"ERR ")
    elif call.client.mode & IN_MULTI:
        call.client.mode |= MULTI_FAILED
    stats.count_error(error)
    call.failure = error
    call.reply.error(error)
    call.context.instant = time()  # A flood of refusals must end its turn like any other.


def _refuse_db(call: Call) -> None:
    """The host's client is in a db that a tenant has taken over, or has only just given back."""
    numbers, db = call.namespace.dbs, call.client.db
    reject(call, numbers.refusal(db) if db in numbers.given_away else LOADING)


def run(call: Call) -> None:
    """Run `call.command` with no checks. Its error, if any, is the reply and `call.failure`."""
    command = call.command
    keyspace = call.context.keyspace
    journal = keyspace.journal
    writes = command.flags & WRITE != 0
    keyspace.execution.reading = command.flags & (READONLY | ALSO_READS) != 0
    keyspace.execution.writing = writes
    changes = journal.changes
    start = call.reply.size()
    call.logged = call.unserved = False
    call.failure = None
    handler = command.handler
    assert handler is not None
    if writes:
        journal.begin_unit()
    try:
        handler(call)
    except ReplyError as error:
        _fail(call, start, error.text)
        if journal.changes != changes and not call.logged:
            _log_half_done(call)  # Logging the command itself would make the replay fail.
    except Exception:
        _log.exception("%s failed unexpectedly for %s", command.name.decode(), client_label(call))
        _fail(call, start, INTERNAL)
        _log_half_done(call)
    if writes and journal.changes != changes:
        if journal.enabled:
            if not call.logged:
                journal.record(call.db.index, command.word, call.args)
            journal.end_unit()
        if keyspace.lazyfree.has_grown:
            keyspace.lazyfree.keep_bounded(keyspace.footprint())


def _log_half_done(call: Call) -> None:
    command = call.command
    if command.flags & WRITE and command.scope == DB and call.context.keyspace.journal.enabled:
        call.logged = True
        log_present_state(call)


def run_nested(call: Call) -> None:
    """Run `call.command` inside a transaction or a script, on whichever process it belongs to."""
    run_nested_since(call, time())


def run_nested_since(call: Call, started: float) -> float:
    """Like `run_nested`, and gives the time at the end, from which the next command can count."""
    context = call.context
    client = call.client
    scope = call.command.scope
    call.reply_start = call.reply.size()
    db = context.keyspace.by_index[client.db]
    if db is not None:
        call.db = db
    if call.command.flags & WRITE and len(context.conditions.unlogged_dbs):
        _note_if_unlogged(call)
    if scope == CONNECTION or (scope == DB and db is not None):
        run(call)
        ended = time()
        account(call, ended - started)
        return ended
    _run_elsewhere(call, started)
    return time()


def _run_elsewhere(call: Call, started: float) -> None:
    context = call.context
    client = call.client
    scope = call.command.scope
    try:
        if scope == SERVER:
            accept_answer(
                call, context.supervisor.run_command(client, call.name, call.args), started
            )
            return
        request = (client.export(), call.name, call.args, int(context.keyspace.execution.now))
        if scope == DB:
            state, call.failure, pieces, more = context.invoke(client.db, RUN, *request)
        else:
            state, call.failure, pieces, more = context.invoke_proxy(RUN, *request)
        while True:
            for piece in pieces:
                call.reply.raw(piece)
            if not more:
                break
            pieces, more = context.invoke(client.db, MORE_REPLY)
        client.restore(state)
    except ReplyError as error:
        _fail(call, call.reply_start, error.text)


def _note_if_unlogged(call: Call) -> None:
    context, reach = call.context, call.command.reach
    unlogged = context.conditions.unlogged_dbs
    if call.client.db in unlogged or (
        reach is not None and not unlogged.isdisjoint(reach(call, call.client.db, call.args))
    ):
        context.keyspace.journal.group_has_unlogged = True


@RUN.implement
def _run_for_peer(
    context: ServerContext, state: ClientState, name: bytes, args: list[bytes], now: int
) -> RunResult:
    call = Call(context, client_from(state))
    # A client that subscribes now must not get earlier events.
    context.events.deliver(call.client.tenant)
    call.name = name
    call.args = args
    call.command = resolve(context.commands, name, args)
    execution = context.keyspace.execution
    execution.now = now
    execution.client_id = call.client.id
    execution.touching = call.client.mode & NO_TOUCH == 0
    db = context.keyspace.by_index[call.client.db]
    if db is not None:
        call.db = db
    started = time()
    run(call)
    account(call, time() - started)
    if db is None or call.reply.size() <= _REPLY_PIECE:
        return call.client.export(), call.failure, [call.reply.take()], False
    context.peers.unsent_reply = deque([memoryview(piece) for piece in call.reply.take_pieces()])
    return call.client.export(), call.failure, [], True


@MORE_REPLY.implement
def _next_pieces(context: ServerContext) -> tuple[list[Any], bool]:
    """The next part of a large reply.

    It goes in parts so that the supervisor never holds it all.
    """
    unsent = context.peers.unsent_reply
    pieces: list[Any] = []
    room = _REPLY_PIECE
    while unsent and room > 0:
        piece = unsent.popleft()
        if len(piece) > room:
            unsent.appendleft(piece[room:])
        pieces.append(piece[:room])
        room -= len(piece)
    return pieces, len(unsent) > 0


def accept_answer(call: Call, encoded: bytes, started: float) -> None:
    """Take the supervisor's reply to a command of server scope."""
    call.failure = None
    if encoded.startswith(b"-"):
        _fail(call, call.reply.size(), encoded[1:-2])
    else:
        call.reply.raw(encoded)
    account(call, time() - started)


def account(call: Call, seconds: float) -> None:
    """Update statistics, tracking, MONITOR and SLOWLOG after any command, nested or not."""
    seconds = max(seconds, 0.0)
    call.namespace.stats.of(call.command.number).add(seconds)
    if call.command.scope == DB:
        call.db.stats.commands += 1
    elif call.command.scope == CONNECTION:
        call.namespace.stats.count_keyless(call.client.db)
    if call.client.mode & TRACKING:
        remember_reads(call)
    # A woken command was shown when it blocked.
    if call.namespace.is_monitored and call.waiter is None:
        show_command(call)
    if seconds >= call.context.slowlog.threshold:
        _note_slow(call, seconds)


def serve_waiters(context: ServerContext) -> None:
    """Run again, oldest first, the blocked commands whose keys have changed."""
    if context.conditions.loading:  # The keys are as they were at some earlier point of the log.
        return
    ready = context.keyspace.ready
    while ready:
        changed = list(dict.fromkeys(ready))
        ready.clear()
        for db, key in changed:
            _serve_queue(db, key)


def _serve_queue(db: Database, key: bytes) -> None:
    queue = db.waiters.get(key)
    served: list[Call] = []
    for waiter in queue or ():
        wait = cast(Wait, waiter)
        kind = db.peek_kind(key)
        if kind == MISSING and served and served[-1].failure is None:
            break  # The clients served so far have emptied the key.
        if kind == wait.kind or wait.wakes_on_delete:
            call = wait.call
            call.reply_start = call.reply.size()
            call.about_to_run()
            _run_again(call)
            if not call.unserved:
                served.append(call)
    for call in served:
        stop_waiting(call)
        call.resume()


def _run_again(call: Call) -> None:
    error = denial(call, call.client.db, ON_ARRIVAL)  # The rules may have changed during the wait.
    if len(error):
        call.unserved = False
        reject(call, error)
    elif call.db.tenant != call.client.tenant:
        call.unserved = False
        _refuse_db(call)
    else:
        run_for_client(call)


def run_for_client(call: Call) -> None:
    context = call.context
    journal = context.keyspace.journal
    execution = context.keyspace.execution
    execution.client_id = call.client.id
    execution.touching = call.client.mode & NO_TOUCH == 0
    # Publishing costs a third of a GET, so a fast command does it only to name another db.
    running = call.command.number << RUNNING_DB_BITS | call.client.db + 1
    news = running ^ context.peers.running
    if news and (not call.command.flags & FAST or news & ((1 << RUNNING_DB_BITS) - 1)):
        context.peers.publish_running(running)
    changes = journal.changes
    recorded = journal.recorded
    started = context.instant
    run(call)
    context.instant = time()
    if journal.recorded != recorded and journal.changes != changes:
        call.note_write()
    if not call.unserved:
        account(call, context.instant - started)


def _note_slow(call: Call, seconds: float) -> None:
    command = call.command
    slowlog = call.context.slowlog
    event = b"fast-command" if command.flags & FAST else b"command"
    slowlog.add_spike(event, seconds, call.client.tenant)
    if seconds >= slowlog.slowlog_threshold and not command.flags & SKIP_SLOWLOG:
        caller: Call = (call.in_script and call.context.clients.find(call.client.id)) or call
        words = [call.name] + command.redacted(call.args)
        slowlog.add_command(caller.client, call.dbs_told_of(), words, seconds)


def _fail(call: Call, reply_start: i64, error: bytes) -> None:
    call.reply.truncate(reply_start)
    call.reply.error(error)
    call.failure = error
    call.namespace.stats.of(call.command.number).failed += 1
    call.namespace.stats.count_error(error)

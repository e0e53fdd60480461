"""Applying a master's writes on one worker, as a client that has no socket and passes no gates.

The replicator opens a *session*, and sends tasks (shardkv/replication/splitter.py). A task is
applied in one go, and logged in one batch together with the position that it reaches:

    replicator                 worker
      ---- OpenLane ------->   between commands, once it has loaded
      <--- LaneOpen --------   with the position from its memory or its log
      ---- Apply ---------->   runs the commands, under a hold if they need other workers
      <--- Applied ---------   after the log has been written

Whenever the data stops following from the tasks so far, the session ends with LaneLost. The
replicator opens another, and sends again what the new position lacks. With no position, it needs a
full sync.
"""

import logging
from collections import deque
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.engine.client import Client
from shardkv.engine.command import DB, RUNS_QUEUE
from shardkv.engine.db_numbers import NO_SUCH_DB
from shardkv.engine.dispatch import run_for_client, run_nested, serve_waiters
from shardkv.engine.namespaces import NOBODY
from shardkv.engine.procedures import SWAP_DBS
from shardkv.engine.registry import commands_by_word, look_up
from shardkv.engine.roles import WHOLE_SERVER, followed_scope
from shardkv.engine.shared_state import CONDITIONS
from shardkv.engine.surroundings import OUT_OF_REACH
from shardkv.formats.aof.positions import Position, encode_position
from shardkv.formats.errors import quote
from shardkv.ipc.messages import Answer, Applied, Apply, LaneLost, LaneOpen
from shardkv.net.connection_state import READY, WAITING_FOR_HOLD
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.protocol.errors import DIED, INTERNAL, ReplyError
from shardkv.protocol.numbers import parse_int
from shardkv.protocol.parser import ANY_LENGTH, RequestParser
from shardkv.worker.connections import ConnectionParts, WorkerConnection

_log: Final = logging.getLogger("shardkv")

_RETRY_PERIOD: Final = 20  # Milliseconds.
_NO_SESSION: Final = 0


@final
class Applier(WorkerConnection):
    def __init__(self, parts: ConnectionParts, replicator: ReplicatorLink, scope: bytes) -> None:
        super().__init__(parts, Client(-1))
        del self.table.by_id[self.client.id]
        self.client.address = b"master"
        self.may_block = False
        self.parser = RequestParser(ANY_LENGTH)
        self.position: Position | None = None
        self.follows = False  # A master writes this scope.
        self._scope = scope
        self._replicator = replicator
        self._commands = commands_by_word({})  # A stream has the real names, not renamed ones.
        self._session = _NO_SESSION
        self._is_opening = False
        self._tasks: deque[Apply] = deque()
        self._finished: i64 = 0  # Tasks that the replicator has yet to hear of.
        self._is_logged = False  # A load of the log would find a position for this scope.
        self._open_groups: i64 = 0
        self._lost_peer = False
        self._retry_timer = 0
        self.review_role()

    # Sessions

    def open(self, session: int) -> None:
        self._begin(session)
        self._is_opening = True
        self.wake()

    def add(self, task: Apply) -> None:
        if task.session == self._session:
            self._tasks.append(task)
            self.wake()

    def end_session(self, failure: str = "") -> None:
        """A session that is still opening is kept, since it has not reported a position yet."""
        if self._session != _NO_SESSION and not self._is_opening:
            self._replicator.send(LaneLost(self._scope, self._session, failure))
            self._begin(_NO_SESSION)

    def forget_position(self, failure: str = "") -> None:
        self.position = None
        self.log_position()
        self.end_session(failure)

    def take_loaded(self, position: Position | None) -> None:
        self._is_logged = position is not None
        self.position = position if self._all_are_logged() else None

    def is_idle(self) -> bool:
        return not self._tasks

    def has_dbs(self) -> bool:
        context = self.context
        tenant = context.namespaces.by_name.get(self._scope)
        if tenant is None:
            return any(db.tenant != NOBODY for db in context.keyspace.owned)
        return any(context.owns(db) for db in tenant.dbs)

    def review_role(self) -> None:
        self.follows = followed_scope(self.context.shared, self._scope) == self._scope

    def log_position(self) -> None:
        """Log the position, or that there is none. A load could not bring back an unlogged db."""
        if self.parts.log_writer.log is None:
            return
        position = self.position if self._all_are_logged() else None
        if position is not None or self._is_logged:
            self._is_logged = position is not None
            self.context.keyspace.journal.record_note(encode_position(self._scope, position))

    # The turn

    def advance(self) -> None:
        context = self.context
        if self.state != READY or self.running or self._session == _NO_SESSION:
            return
        if not self.follows:
            self._is_opening = False
            self._begin(_NO_SESSION)
        elif context.conditions.loading or context.keyspace.execution.is_suspended:
            self._retry_soon()
        elif self._is_opening:
            self.mark_unsent()
        elif not self._tasks:
            return
        elif self._must_wait():
            self._retry_soon()
        elif self._tasks[0].reach:
            self.reach = self._tasks[0].reach
            self.enter(WAITING_FOR_HOLD)
            ticket = self.table.supervisor.expect(self._on_refusal)
            self.parts.peers.ask_for_hold(ticket, self, True)
        else:
            self._apply_next()
            self.mark_unsent()
            if self._tasks:
                self.wake()

    def run_under_hold(self) -> None:
        self.running = True
        if self._tasks and self._tasks[0].reach is self.reach:  # Or else its session has ended.
            self.parts.peers.drive(self.reach)
            self._apply_next()

    def finish_hold(self, error: bytes) -> None:
        self.running = False
        if (len(error) or self._lost_peer) and not self.context.conditions.loading:
            self.forget_position()  # The hold has failed, and no reload has undone it.
        self._lost_peer = False
        self.resume()

    def flush(self) -> None:
        """Report to the replicator. This runs at the end of a turn, after the log is written."""
        self.forget_writes()
        self.reply.truncate(0)
        context = self.context
        if context.conditions.loading or context.keyspace.execution.is_suspended:
            self._retry_soon()
        elif self._is_opening and self.state == READY and self.follows:
            self._is_opening = False
            self._replicator.send(LaneOpen(self._scope, self._session, self.position))
        if self._finished:
            self._replicator.send(Applied(self._scope, self._session, self._finished))
            self._finished = 0

    # Internals

    def _begin(self, session: int) -> None:
        self._session = session
        self._tasks.clear()
        self._finished = 0

    def _must_wait(self) -> bool:
        context = self.context
        if context.namespaces.is_emptying():
            return True  # Those dbs are nobody's for now, so writes to them would be skipped.
        if context.conditions.slowed_dbs:
            return True
        is_stopping = b"stopping" in context.shared.topic(CONDITIONS)
        is_paused = context.keyspace.execution.paused and not is_stopping
        # A task that only notes the position must go on, for a failed FAILOVER waits for it.
        has_writes = len(self._tasks[0].data) > 0
        return (is_paused and has_writes) or len(context.conditions.log_failure) > 0

    def _retry_soon(self) -> None:
        self.context.timers.cancel(self._retry_timer)
        self._retry_timer = self.context.timers.after(_RETRY_PERIOD, self.wake)

    def _on_refusal(self, answer: Answer) -> None:
        self.parts.peers.take_asker(answer.ticket)
        self.enter(READY)
        self._retry_soon()

    def _all_are_logged(self) -> bool:
        settings = self.context.shared.settings
        unlogged = settings.unlogged_dbs() | self.parts.log_writer.membership.unlogged
        if not unlogged:
            return True
        tenant = self.context.namespaces.by_name.get(self._scope)
        dbs = unlogged if tenant is None else unlogged.intersection(tenant.dbs)
        by_index = self.context.keyspace.by_index
        kept = [db for db in dbs.difference(settings.retired_dbs) if db < len(by_index)]
        return not any(self.context.owns(db) for db in kept)

    def _apply_next(self) -> None:
        context = self.context
        task = self._tasks.popleft()
        execution = context.keyspace.execution
        execution.replaying = True
        context.instant = time()
        execution.now = i64(context.instant * 1000.0)
        self.failure = None  # Not in `_run_all`, where mypyc would take it to stay None.
        try:
            failure = self._run_all(task.data)
        finally:
            # With `writing` left on, the next lookup would delete a key that is due.
            execution.replaying = execution.writing = False
        self.forget_writes()
        self.note_write()  # If the log fails, the worker must take these writes back.
        if len(failure):
            self.parser = RequestParser(ANY_LENGTH)
            # Another worker of the hold has died. The hold is rolled back, and the task sent again.
            self._lost_peer = context.peers.holding and failure in (DIED, OUT_OF_REACH)
            if (
                self._open_groups
                and not self._lost_peer
                and not len(context.runaways.begin_to_end(False))
            ):
                context.runaways.undo(failure)  # Or clients would see half of the transaction.
            while self._open_groups:
                self._obey(b"EXEC")
            if self._lost_peer:
                self.log_position()  # So this worker has a part to take back, and reloads.
            elif failure == OUT_OF_REACH:
                self.forget_position()  # Its db has just moved, so only a full sync can go on.
            else:
                self.forget_position(f"{quote(self.name)}, which fails with {quote(failure, 200)}")
        elif task.session == self._session:
            self.position = (task.history, task.end, task.db)
            self.log_position()
            self._finished += 1
        if context.keyspace.ready:
            serve_waiters(context)

    def _run_all(self, data: bytes) -> bytes:
        """Returns the error of the command that failed, if one did."""
        parser = self.parser
        by_index = self.context.keyspace.by_index
        parser.feed(data)
        prefetched: i64 = 0
        try:
            while parser.next():
                self.args = parser.args
                if parser.name is not self.name or not self.command.stands_alone:
                    self.command = look_up(self._commands, parser.name, parser.args)
                    self.name = parser.name
                command = self.command
                if command.scope != DB or command.flags & RUNS_QUEUE:
                    self._obey(command.word)
                    continue
                db = by_index[self.client.db]
                if command.reach is not None and command.word == b"SWAPDB":
                    self._swap()
                elif db is None or command.reach is not None:
                    self._run_anywhere()
                elif db.tenant != NOBODY:  # The master has deleted that tenant by now.
                    prefetched = (
                        prefetched - 1 if prefetched else self.table.prefetcher.prefetch(db, parser)
                    )
                    self.db = db
                    run_for_client(self)
                if self.failure is not None:
                    return self.failure
                self.reply.truncate(0)
        except ReplyError as error:
            return error.text
        except Exception:  # Otherwise this client would be closed, and the link would hang.
            _log.exception("a master's command failed unexpectedly")
            return INTERNAL
        parser.args = self.args = []
        return b""

    def _run_anywhere(self) -> None:
        """Run a command that may use other workers' dbs."""
        if not self.command.dbs.uses_all:
            run_nested(self)
            return
        # FLUSHALL empties the scope's own dbs. The selected db may be another tenant's, or none.
        selected, tenant = self.client.db, self.client.tenant
        self._act_as(self._own_tenant(), self.context.keyspace.owned[0].index)
        run_nested(self)
        self._act_as(tenant, selected)

    def _swap(self) -> None:
        """SWAPDB's handler takes one namespace's numbers, but a server's stream has all dbs."""
        first, second = self._db_at(self.args[0]), self._db_at(self.args[1])
        if first != second:
            self.context.invoke(first, SWAP_DBS, first, second)

    def _obey(self, word: bytes) -> None:
        """Carry out MULTI, EXEC or SELECT. The replicator has handled PUBLISH and the like."""
        journal = self.context.keyspace.journal
        if word == b"MULTI":
            self._open_groups += 1
            journal.begin_group()
        elif word == b"EXEC":
            self._open_groups -= 1
            journal.end_group()
        elif word == b"SELECT":
            index = self._db_at(self.args[0])
            if index != NO_SUCH_DB:  # The splitter lets no write to such a db through.
                self._select(index)

    def _db_at(self, text: bytes) -> int:
        number = parse_int(text)
        if self._scope == WHOLE_SERVER:
            return number if number < len(self.context.keyspace.by_index) else NO_SUCH_DB
        dbs = self.context.namespaces.by_name[self._scope].dbs
        return dbs[number] if number < len(dbs) else NO_SUCH_DB

    def _select(self, index: int) -> None:
        db = self.context.keyspace.by_index[index]
        if self._scope == WHOLE_SERVER and db is not None and db.tenant != NOBODY:
            self._act_as(db.tenant, index)
        else:
            self._act_as(self._own_tenant(), index)

    def _own_tenant(self) -> i64:
        if self._scope == WHOLE_SERVER:
            return HOST
        return self.context.namespaces.by_name[self._scope].id

    def _act_as(self, tenant: i64, db: i64) -> None:
        self.client.db = db
        self.client.tenant = tenant
        self.namespace = self.context.namespaces.of(tenant)

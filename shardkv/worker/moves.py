"""A worker's part in moves: it runs a departure or an arrival, and follows the placement.

A db is owned while the placement names this worker and the db is not frozen. The placement can
change in the middle of a command, so all that follows from it is done at once and without trio.
A db is frozen only while its worker is paused. supervisor/moves.py has the whole protocol.
"""

import logging
import math
import os
from collections.abc import Awaitable, Callable

import trio

from shardkv.engine.blocking import Wait
from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import DESCRIBE_DBS, DbFigures
from shardkv.formats.errors import FormatError
from shardkv.ipc.link import Link
from shardkv.ipc.messages import AwaitDbs, EndMove, ReceiveDbs, SendDbs
from shardkv.net.loop_driver import LoopDriver
from shardkv.persistence.loader import bare_context
from shardkv.protocol.errors import ReplyError
from shardkv.store.database import Database
from shardkv.worker import db_state
from shardkv.worker.arrival import Arrival, flushes_of
from shardkv.worker.connections import WorkerConnection
from shardkv.worker.departure import Departure
from shardkv.worker.swap import SwapPart
from shardkv.worker.worker import Worker

_log = logging.getLogger("shardkv")

_LEAVING_AT_ONCE = 64  # Clients that go back to the proxy in one millisecond.


class _Part:
    """The task that runs one side of a move."""

    def __init__(self, link: Link) -> None:
        self.link = link
        self.scope = trio.CancelScope()
        self.failure = b""


class WorkerMoves:
    """The supervisor claims both workers of a move, so each has a part in at most one."""

    def __init__(self, worker: Worker, loop_driver: LoopDriver, nursery: trio.Nursery) -> None:
        self._worker = worker
        self._loop_driver = loop_driver
        self._nursery = nursery
        self._part: _Part | None = None
        self._departure: Departure | None = None
        self._arrival: Arrival | None = None
        self._swap = SwapPart(worker)
        # It is used again, since a context is a cycle and full garbage collections are off.
        self._for_copies: ServerContext | None = None
        self._frozen: dict[int, Database] = {}  # They were this worker's, and may be again.
        self._frozen_unlogged: frozenset[int] = frozenset()
        self._leaving: list[WorkerConnection] = []  # The last goes first.
        worker.follow_placement = self._follow_placement
        worker.log_writer.before_unload.append(self._stop_sending)

    # The supervisor's requests

    def send(self, order: SendDbs) -> None:
        """Answers once the target has nearly all, and goes on sending."""
        worker, part = self._worker, self._begin(order.dbs, owned=True)
        dbs = [worker.context.keyspace.database(index) for index in order.dbs]
        departure = self._departure = Departure(worker, dbs, part.link)

        async def run() -> None:
            is_answered = False

            async def send_all() -> None:
                nonlocal is_answered
                await departure.send_snapshot()
                is_answered = True
                worker.answer(order.ticket)
                worker.wake()
                await departure.send_tail()

            await self._run(part, send_all)
            if departure is self._departure:
                departure.stop()
            if not is_answered:
                worker.answer(order.ticket, error=part.failure)
                worker.wake()

        self._nursery.start_soon(run)

    def receive(self, order: ReceiveDbs) -> None:
        part = self._begin(order.dbs, owned=False)
        self._for_copies = self._for_copies or bare_context(
            self._worker.context.shared.settings, [], 0
        )
        arrival = self._arrival = Arrival(self._worker, order, part.link, self._for_copies)

        async def receive_all() -> None:
            try:
                await arrival.receive()
            except MemoryError:
                arrival.drop(at_once=True)  # Clients need the room.
                raise

        async def run() -> None:
            await self._run(part, receive_all)
            arrival.progressed.unpark_all()

        self._nursery.start_soon(run)

    def wait_for(self, order: AwaitDbs) -> Callable[[], Awaitable[None]]:
        part, arrival = self._part, self._arrival

        async def wait() -> None:
            if part is None or arrival is None:
                raise ReplyError(b"it is not receiving")
            while arrival.reached < order.attempt and not part.failure:
                await arrival.progressed.park()
            if part.failure:
                raise ReplyError(part.failure)

        return wait

    def end(self, order: EndMove) -> None:
        if self._part is not None:
            self._part.scope.cancel()
        self._stop_sending()
        if self._arrival is not None:
            self._arrival.drop()
        self._part = self._departure = self._arrival = None
        if order.strays:
            self._nursery.start_soon(self._log_as_empty, order.strays)

    def _begin(self, dbs: list[int], owned: bool) -> _Part:
        context = self._worker.context
        fd = self._worker.control.take_descriptor()
        if fd < 0:
            raise ReplyError(b"it has too many open files")
        if context.conditions.loading or any(context.owns(db) != owned for db in dbs):
            os.close(fd)
            raise ReplyError(b"it is loading")
        self._part = _Part(Link(fd))
        return self._part

    async def _run(self, part: _Part, work: Callable[[], Awaitable[None]]) -> None:
        """A part that fails, fails alone. It closes the link, which ends the other part."""
        try:
            with part.scope, self._loop_driver.background_work():
                await trio.lowlevel.checkpoint()
                await work()
        except ReplyError as error:
            part.failure = error.text
        except MemoryError:
            part.failure = b"it has run out of memory"
        except (OSError, FormatError) as error:
            part.failure = os.fsencode(str(error))
        except Exception:
            _log.exception("a move failed unexpectedly")
        part.failure = part.failure or b"it has given up"
        part.link.close()

    def _stop_sending(self) -> None:
        """After a reload, the tail could have writes that this worker has taken back."""
        if self._departure is not None:
            self._departure.stop()

    async def _log_as_empty(self, dbs: list[int]) -> None:
        """A load then frees these strays early. A task, since a hold's part must stay last."""
        log_writer = self._worker.log_writer
        coming = [] if self._arrival is None else self._arrival.order.dbs
        here = self._worker.peers.placement
        gone = [db for db in dbs if here[db] != self._worker.context.number and db not in coming]
        if gone and log_writer.log is not None and not log_writer.log.failure:
            log_writer.append_aside(log_writer.log, b"".join(flushes_of(gone)))

    # The placement

    def _follow_placement(self, going: list[Database], coming: list[int], attempt: int) -> None:
        worker = self._worker
        if going:
            self._freeze(going, attempt)
        if coming:
            self._take_in(coming)
        gone = [db for db in self._frozen.values() if db.index not in worker.peers.frozen]
        if gone:
            self._release(gone)
        worker.forward_notices()
        worker.status.publish()
        worker.connections.retry_postponed()

    def _freeze(self, dbs: list[Database], attempt: int) -> None:
        worker = self._worker
        if self._departure is not None:
            self._departure.finish(attempt, db_state.pack(worker, dbs))
        self._frozen |= {db.index: db for db in dbs}
        self._frozen_unlogged = worker.log_writer.membership.unlogged
        worker.context.namespaces.detach(dbs)
        worker.log_writer.remove_dbs([db.index for db in dbs])

    def _take_in(self, indexes: list[int]) -> None:
        """Each db has thawed, or has arrived, or has been swapped, or is new and empty."""
        context, arrival, swap = self._worker.context, self._arrival, self._swap
        dbs, arrived = [], False
        unlogged = set(context.shared.settings.unlogged_dbs().intersection(indexes))
        for index in indexes:
            db = self._frozen.pop(index, None)
            if db is not None:
                was_unlogged = index in self._frozen_unlogged
            elif swap.state is not None and index == swap.other:
                db, was_unlogged = context.keyspace.new_db(index, self._frozen[swap.own]), False
            elif arrival is not None and index in arrival.order.dbs:
                db = context.keyspace.new_db(index, arrival.copy_of(index))
                was_unlogged, arrived = index in arrival.order.unlogged, True
            else:
                db, was_unlogged = context.keyspace.new_db(index, None), index in unlogged
            (unlogged.add if was_unlogged else unlogged.discard)(index)
            dbs.append(db)
        context.namespaces.attach(dbs)
        self._worker.log_writer.add_dbs(indexes, frozenset(unlogged))
        if arrived and arrival is not None:
            context.keyspace.journal.changes += 1
            db_state.unpack(context, arrival.state)
        if swap.state is not None:
            swap.adopt(context.keyspace.database(swap.other))
        if context.conditions.loading:  # It is about to load its files again.
            self._worker.log_writer.clear_for_load(dbs)

    def _release(self, dbs: list[Database]) -> None:
        worker = self._worker
        context = worker.context
        db_state.forget(context, dbs)
        for db in dbs:
            del self._frozen[db.index]
            context.keyspace.discard(db)
        indexes = {db.index for db in dbs}
        clients = [each for each in worker.connections.calls() if each.client.db in indexes]
        # Blocked clients go first and oldest first, so that they keep their places in the queues.
        clients.sort(key=lambda c: c.waiter.began if isinstance(c.waiter, Wait) else math.inf)
        if not self._leaving:
            context.timers.after(0, self._send_clients_away)
        self._leaving[:0] = reversed(clients)

    def _send_clients_away(self) -> None:
        for connection in reversed(self._leaving[-_LEAVING_AT_ONCE:]):
            connection.follow_db()
        del self._leaving[-_LEAVING_AT_ONCE:]
        if self._leaving:
            self._worker.context.timers.after(1, self._send_clients_away)


@DESCRIBE_DBS.implement
def _describe_dbs(context: ServerContext, indexes: list[int]) -> dict[int, DbFigures]:
    dbs = [context.keyspace.database(index) for index in indexes if context.owns(index)]
    return {
        db.index: DbFigures(
            db.plain_size(), db.used_memory(), db.access.by_frequency, db.compresses
        )
        for db in dbs
    }

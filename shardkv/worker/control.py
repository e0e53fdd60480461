"""What the supervisor has a worker do between commands: holds, and work on its files."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import trio

from shardkv.engine.context import IS_BUSY
from shardkv.ipc import messages as m
from shardkv.persistence.aof_room import LEAST_ROOM
from shardkv.persistence.files import FileError, describe, lack_of_room
from shardkv.protocol.errors import LOADING, LOG_UNWRITABLE, ReplyError
from shardkv.worker.connections import WorkerConnection
from shardkv.worker.persistence import WorkerPersistence
from shardkv.worker.worker import Worker


class ControlHandler:
    def __init__(self, worker: Worker, files: WorkerPersistence, nursery: trio.Nursery) -> None:
        self._worker = worker
        self._files = files
        self._nursery = nursery
        self._driven: WorkerConnection | None = None
        self._stop_ticket = 0  # of the hold that this worker has stopped for
        self._prepared_from: int | None = None
        worker.unload = files.unload
        worker.handle_control = self._handle_control

    def _handle_control(self) -> None:
        worker = self._worker
        if worker.clock_is_stopped:
            self._refuse_holds()
            return
        while worker.orders or worker.holding:
            # A script that took its own hold may have kept another hold's Stop waiting.
            places = (at for at, order in enumerate(worker.orders) if self._is_due(order))
            place = next(places, None)
            if place is None:
                worker.wait_for(worker.supervisor)
                continue
            order = worker.orders.pop(place)
            self._carry_out(order)
            if isinstance(order, m.Release) and not worker.holding:
                return  # the clients get a turn between two holds

    def _is_due(self, order: Any) -> bool:
        return not (self._worker.holding and isinstance(order, m.Pause))

    def _refuse_holds(self) -> None:
        """Inside a script that has run past its time, the other orders have to wait."""
        worker = self._worker
        if worker.mode & IS_BUSY and not worker.holding:
            stops = [order for order in worker.orders if isinstance(order, m.Pause)]
            worker.orders = [order for order in worker.orders if not isinstance(order, m.Pause)]
            for order in stops:
                worker.answer(order.ticket, error=worker.busy_refusal)

    def _carry_out(self, order: Any) -> None:
        files = self._files
        match order:
            case m.Pause():
                self._stop(order)
            case m.Execute():
                self._drive(order)
            case m.Prepare():
                self._prepare(order)
            case m.Rollback():
                self._at_once(order.ticket, self._roll_back)
            case m.Release():
                self._release(order)
            case m.SwitchLog():
                self._at_once(order.ticket, lambda: files.switch_log(order.log))
            case m.SwitchMoveLog():
                self._worker.move_log.switch(order.path)
            case m.BeginSnapshot():
                self._at_once(order.ticket, lambda: files.begin_snapshot(order.dbs))
            case m.Serve():
                self._at_once(order.ticket, lambda: files.serve(order.truncate_to, order.log))
            case m.WriteSnapshot():
                self._in_task(order.ticket, files.write_snapshot(order))
            case m.AbortSnapshot():
                files.abort_snapshot()
            case m.Stage():
                self._in_task(order.ticket, files.stage(order))
            case m.SwapStage():
                self._at_once(order.ticket, files.swap_stage)
            case m.DropStage():
                files.drop_stage()
            case m.Load() | m.Import():
                self._in_task(order.ticket, lambda: files.load(order))

    def _at_once(self, ticket: int, job: Callable[[], Any]) -> None:
        with self._answering_failure(ticket):
            self._worker.answer(ticket, job())

    def _in_task(self, ticket: int, job: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            with self._answering_failure(ticket):
                self._worker.answer(ticket, await job())
            self._worker.wake()

        self._nursery.start_soon(run)

    @contextmanager
    def _answering_failure(self, ticket: int) -> Iterator[None]:
        try:
            yield
        except (OSError, FileError, ReplyError) as failure:
            self._worker.answer(ticket, error=os.fsencode(describe(failure)))

    def _stop(self, order: m.Pause) -> None:
        worker = self._worker
        worker.commit_and_reply()
        if worker.loading:
            worker.answer(order.ticket, error=LOADING)
            return
        worker.holding = True
        self._stop_ticket = order.ticket
        worker.answer(
            order.ticket, worker.log_failure or (self._probe_log() if order.writes else b"")
        )

    def _probe_log(self) -> bytes:
        """A part that cannot be logged makes every writer reload, so it is better not begun."""
        log = self._worker.log
        cause = "" if log is None else lack_of_room(log.path, log.size, LEAST_ROOM)
        return LOG_UNWRITABLE + b": " + cause.encode() if cause else b""

    def _drive(self, order: m.Execute) -> None:
        worker = self._worker
        worker.withdraw(order.wanted)
        self._driven = connection = worker.wanting_holds.pop(order.wanted)
        if order.wanted:  # if not, it has run already
            worker.read_clock()
            worker.catch_up()
            connection.run_under_hold()
        worker.answer(order.ticket)

    def _prepare(self, order: m.Prepare) -> None:
        worker = self._worker
        self._prepared_from = None if worker.log is None else worker.log.size
        logged = worker.commit(order.annotation)
        worker.answer(order.ticket, error=b"" if logged else worker.log_failure)

    def _roll_back(self) -> bool:
        worker = self._worker
        if worker.log is None or (
            self._prepared_from is None and not worker.keyspace.journal.size()
        ):
            return False
        self._files.unload(worker.log.size if self._prepared_from is None else self._prepared_from)
        return True

    def _release(self, order: m.Release) -> None:
        worker = self._worker
        if not worker.holding or order.stop != self._stop_ticket:
            return  # it refused to stop
        worker.holding = False
        worker.held_workers.clear()
        worker.unsent_reply.clear()
        self._stop_ticket = 0
        for connection in worker.unsent if order.error else []:
            if connection is not self._driven:  # its write, or what woke it, has been undone
                cast(WorkerConnection, connection).refuse_unlogged(order.error)
        if self._driven is not None:
            self._driven.finish_hold(order.error)
        self._driven = self._prepared_from = None
        worker.commit_and_reply()
        worker.wake()  # for the waiters on keys that other workers' steps have changed

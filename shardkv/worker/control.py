"""What the supervisor has a worker do between commands: holds, and work on its files."""

import os
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import trio

from shardkv.engine.context import BUSY
from shardkv.ipc import messages as m
from shardkv.persistence.aof_room import LEAST_ROOM
from shardkv.persistence.files import FileError, describe, lack_of_room
from shardkv.protocol.errors import LOADING, LOG_UNWRITABLE, ReplyError
from shardkv.worker.connections import Visitor
from shardkv.worker.persistence import ShardFiles
from shardkv.worker.worker import Shard


class Orders:
    def __init__(self, shard: Shard, files: ShardFiles, nursery: trio.Nursery) -> None:
        self._shard = shard
        self._files = files
        self._nursery = nursery
        self._driven: Visitor | None = None
        self._stop_ticket = 0  # of the hold that this worker has stopped for
        self._sealed_from: int | None = None
        shard.unload = files.unload
        shard.obey = self._obey

    def _obey(self) -> None:
        shard = self._shard
        if shard.clock_is_stopped:
            self._refuse_holds()
            return
        while shard.orders or shard.holding:
            # A script that took its own hold may have kept another hold's Stop waiting.
            places = (at for at, order in enumerate(shard.orders) if self._is_due(order))
            place = next(places, None)
            if place is None:
                shard.wait_for(shard.supervisor)
                continue
            order = shard.orders.pop(place)
            self._carry_out(order)
            if isinstance(order, m.Release) and not shard.holding:
                return  # the clients get a turn between two holds

    def _is_due(self, order: Any) -> bool:
        return not (self._shard.holding and isinstance(order, m.Stop))

    def _refuse_holds(self) -> None:
        """Inside a script that has run past its time, the other orders have to wait."""
        shard = self._shard
        if shard.mode & BUSY and not shard.holding:
            stops = [order for order in shard.orders if isinstance(order, m.Stop)]
            shard.orders = [order for order in shard.orders if not isinstance(order, m.Stop)]
            for order in stops:
                shard.answer(order.ticket, error=shard.busy_refusal)

    def _carry_out(self, order: Any) -> None:
        files = self._files
        match order:
            case m.Stop():
                self._stop(order)
            case m.Drive():
                self._drive(order)
            case m.Seal():
                self._seal(order)
            case m.Undo():
                self._at_once(order.ticket, self._undo)
            case m.Release():
                self._release(order)
            case m.SwitchLog():
                self._at_once(order.ticket, lambda: files.switch_log(order.log))
            case m.SwitchMoveLog():
                self._shard.move_log.switch(order.path)
            case m.BeginSnapshot():
                self._at_once(order.ticket, lambda: files.begin_snapshot(order.dbs))
            case m.Serve():
                self._at_once(order.ticket, lambda: files.serve(order.cuts, order.log))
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
            self._shard.answer(ticket, job())

    def _in_task(self, ticket: int, job: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            with self._answering_failure(ticket):
                self._shard.answer(ticket, await job())
            self._shard.nudge()

        self._nursery.start_soon(run)

    @contextmanager
    def _answering_failure(self, ticket: int) -> Iterator[None]:
        try:
            yield
        except (OSError, FileError, ReplyError) as failure:
            self._shard.answer(ticket, error=os.fsencode(describe(failure)))

    def _stop(self, order: m.Stop) -> None:
        shard = self._shard
        shard.settle()
        if shard.loading:
            shard.answer(order.ticket, error=LOADING)
            return
        shard.holding = True
        self._stop_ticket = order.ticket
        shard.answer(
            order.ticket, shard.log_failure or (self._probe_log() if order.writes else b"")
        )

    def _probe_log(self) -> bytes:
        """A part that cannot be logged makes every writer reload, so it is better not begun."""
        log = self._shard.log
        cause = "" if log is None else lack_of_room(log.path, log.size, LEAST_ROOM)
        return LOG_UNWRITABLE + b": " + cause.encode() if cause else b""

    def _drive(self, order: m.Drive) -> None:
        shard = self._shard
        shard.withdraw(order.wanted)
        self._driven = visitor = shard.wanting_holds.pop(order.wanted)
        if order.wanted:  # if not, it has run already
            shard.read_clock()
            shard.catch_up()
            visitor.run_under_hold()
        shard.answer(order.ticket)

    def _seal(self, order: m.Seal) -> None:
        shard = self._shard
        self._sealed_from = None if shard.log is None else shard.log.size
        logged = shard.commit(order.note)
        shard.answer(order.ticket, error=b"" if logged else shard.log_failure)

    def _undo(self) -> bool:
        shard = self._shard
        if shard.log is None or (self._sealed_from is None and not shard.keyspace.journal.size()):
            return False
        self._files.unload(shard.log.size if self._sealed_from is None else self._sealed_from)
        return True

    def _release(self, order: m.Release) -> None:
        shard = self._shard
        if not shard.holding or order.stop != self._stop_ticket:
            return  # it refused to stop
        shard.holding = False
        shard.held_workers.clear()
        shard.unsent_reply.clear()
        self._stop_ticket = 0
        for connection in shard.unsent if order.error else []:
            if connection is not self._driven:  # its write, or what woke it, has been undone
                cast(Visitor, connection).refuse_unlogged(order.error)
        if self._driven is not None:
            self._driven.finish_hold(order.error)
        self._driven = self._sealed_from = None
        shard.settle()
        shard.nudge()  # for the waiters on keys that other workers' steps have changed

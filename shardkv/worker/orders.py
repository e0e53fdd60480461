"""What the supervisor has a worker do between commands: holds, and work on its files."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any, cast

import trio

from shardkv.commands.host import BUSY
from shardkv.net import messages as m
from shardkv.protocol.errors import LOADING, LOG_UNWRITABLE, ReplyError
from shardkv.worker.disk import FileError, describe, lack_of_room
from shardkv.worker.files import ShardFiles
from shardkv.worker.shard import Shard
from shardkv.worker.visitors import Visitor

_USUAL_ROOM = 64 << 10
_GRUDGE_SECONDS = 60  # then work that needs less room than what failed gets its chance


class Orders:
    def __init__(self, shard: Shard, files: ShardFiles, nursery: trio.Nursery) -> None:
        self._shard = shard
        self._files = files
        self._nursery = nursery
        self._driven: Visitor | None = None
        self._sealed_from: int | None = None
        self._room_lacked = 0  # the size of the last part that could not be logged
        self._lacked_until = 0.0
        shard.obey = self._obey

    def _obey(self) -> None:
        shard = self._shard
        if shard.clock_is_stopped:
            self._refuse_holds()
            return
        while shard.orders or shard.holding:
            if shard.orders:
                self._carry_out(shard.orders.pop(0))
            else:
                shard.wait_for(shard.supervisor)

    def _refuse_holds(self) -> None:
        """Inside a script that has run past its time, the other orders have to wait."""
        shard = self._shard
        if shard.mode & BUSY and not shard.holding:
            for order in [order for order in shard.orders if isinstance(order, m.Stop)]:
                shard.orders.remove(order)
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
        if shard.loading:
            shard.answer(order.ticket, error=LOADING)
            return
        shard.settle()
        shard.holding = True
        shard.answer(
            order.ticket, shard.log_failure or (self._probe_log() if order.writes else b"")
        )

    def _probe_log(self) -> bytes:
        """A part that cannot be logged makes every writer reload, so it is better not begun."""
        log = self._shard.log
        if log is None:
            return b""
        lacked = self._room_lacked if time.monotonic() < self._lacked_until else 0
        if cause := lack_of_room(log.path, log.size, _USUAL_ROOM + lacked):
            return LOG_UNWRITABLE + b": " + cause.encode()
        self._room_lacked = 0
        return b""

    def _drive(self, order: m.Drive) -> None:
        shard = self._shard
        shard.withdraw(order.wanted)
        self._driven = visitor = shard.wanting_holds.pop(order.wanted)
        shard.read_clock()
        shard.catch_up()
        visitor.run_under_hold()
        shard.answer(order.ticket)

    def _seal(self, order: m.Seal) -> None:
        shard = self._shard
        self._sealed_from = None if shard.log is None else shard.log.size
        size = shard.keyspace.journal.size()
        logged = shard.commit(order.note)
        if not logged:
            self._room_lacked, self._lacked_until = size, time.monotonic() + _GRUDGE_SECONDS
        shard.answer(order.ticket, error=b"" if logged else shard.log_failure)

    def _undo(self) -> bool:
        shard = self._shard
        if shard.log is None or (self._sealed_from is None and not shard.keyspace.journal.size()):
            return False
        self._files.unload(shard.log.size if self._sealed_from is None else self._sealed_from)
        return True

    def _release(self, order: m.Release) -> None:
        shard = self._shard
        if not shard.holding:
            return  # it refused to stop
        shard.holding = False
        for connection in shard.unsent if order.error else []:
            if connection is not self._driven:  # a waiter, served from what has been undone
                cast(Visitor, connection).refuse_unlogged(order.error)
        if self._driven is not None:
            self._driven.finish_hold(order.error)
        self._driven = self._sealed_from = None
        shard.settle()
        shard.nudge()  # for the waiters on keys that other workers' steps have changed

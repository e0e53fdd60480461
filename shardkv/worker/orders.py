"""What the supervisor has a worker do between commands: holds, and work on its files."""

import os
from collections.abc import Awaitable, Callable
from typing import Any

import trio

from shardkv.commands.host import BUSY
from shardkv.net import messages as m
from shardkv.protocol.errors import LOADING
from shardkv.worker.disk import FileError, describe
from shardkv.worker.files import ShardFiles
from shardkv.worker.shard import Shard
from shardkv.worker.visitors import Visitor


class Orders:
    def __init__(self, shard: Shard, files: ShardFiles, nursery: trio.Nursery) -> None:
        self._shard = shard
        self._files = files
        self._nursery = nursery
        self._driven: Visitor | None = None
        self._sealed_from: int | None = None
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
            case m.Load() | m.Import():
                self._in_task(order.ticket, lambda: files.load(order))

    def _at_once(self, ticket: int, job: Callable[[], Any]) -> None:
        try:
            self._shard.answer(ticket, job())
        except (OSError, FileError) as failure:
            self._shard.answer(ticket, error=os.fsencode(describe(failure)))

    def _in_task(self, ticket: int, job: Callable[[], Awaitable[Any]]) -> None:
        async def run() -> None:
            try:
                self._shard.answer(ticket, await job())
            except (OSError, FileError) as failure:
                self._shard.answer(ticket, error=os.fsencode(describe(failure)))
            self._shard.nudge()

        self._nursery.start_soon(run)

    def _stop(self, order: m.Stop) -> None:
        shard = self._shard
        if shard.loading:
            shard.answer(order.ticket, error=LOADING)
            return
        shard.settle()
        shard.holding = True
        shard.answer(order.ticket, shard.log_failure)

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
        shard.answer(order.ticket, error=b"" if shard.commit(order.note) else shard.log_failure)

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
        if self._driven is not None:
            self._driven.finish_hold(order.error)
        self._driven = self._sealed_from = None
        shard.settle()
        shard.nudge()  # for the waiters on keys that other workers' steps have changed

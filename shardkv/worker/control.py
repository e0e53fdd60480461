"""Carrying out the supervisor's control messages, between commands."""

import os
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from typing import Any

import trio

from shardkv.ipc import messages as m
from shardkv.persistence.files import FileError, as_file_error
from shardkv.protocol.errors import ReplyError
from shardkv.worker.hold import HoldParticipant
from shardkv.worker.moves import WorkerMoves
from shardkv.worker.persistence import WorkerPersistence
from shardkv.worker.worker import Worker

_LONGEST_SHARE = 0.5  # Seconds for which one hold after another may keep the clients waiting.


class ControlHandler:
    def __init__(
        self, worker: Worker, files: WorkerPersistence, moves: WorkerMoves, nursery: trio.Nursery
    ) -> None:
        self._moves = moves
        self._worker = worker
        self._files = files
        self._nursery = nursery
        self._hold = HoldParticipant(worker)
        self._owed_to_holds = 0.0  # Seconds for which clients have kept holds waiting.
        worker.control.set_handler(self._handle)

    def _handle(self) -> None:
        """Returns when there is nothing more to do, and never in the middle of a hold.

        Holds that follow each other get as much time as the turns for which they had to wait. With
        one hold a turn, a queue of them would hardly move beside clients that send slow commands.
        """
        worker = self._worker
        if worker.context.keyspace.execution.is_suspended:
            self._refuse_holds()
            return
        if worker.control.has_pause():
            waited = max(time.time() - worker.turn_began, 0.0)
            self._owed_to_holds = min(self._owed_to_holds + waited, _LONGEST_SHARE)
        while worker.control.messages or worker.peers.holding:
            # A script that took its own hold may have kept another hold's Pause waiting.
            message = worker.control.take(skips_pauses=worker.peers.holding)
            if message is None:
                worker.links.wait_for(worker.supervisor.link)
                continue
            self._carry_out(message)
            if isinstance(message, m.Release) and not worker.peers.holding:
                left = self._owed_to_holds - message.seconds
                self._owed_to_holds = max(left, 0.0) if worker.control.has_pause() else 0.0
                if not self._owed_to_holds or not message.seconds:
                    return

    def _refuse_holds(self) -> None:
        """A script has run past its time. Holds are refused, and other messages have to wait."""
        worker = self._worker
        refusal = worker.context.conditions.busy_refusal
        if refusal and not worker.peers.holding:
            for ticket in worker.control.take_pauses():
                worker.answer(ticket, error=refusal)

    def _carry_out(self, message: Any) -> None:
        files = self._files
        match message:
            case m.Pause():
                self._hold.pause(message)
            case m.Execute():
                self._hold.execute(message)
            case m.Prepare():
                self._hold.prepare(message)
            case m.Rollback():
                self._at_once(message.ticket, self._hold.roll_back)
            case m.Release():
                self._hold.release(message)
            case m.SwitchLog():
                self._at_once(message.ticket, lambda: files.switch_log(message.log))
            case m.SwitchMoveLog():
                self._worker.log_writer.move_log.switch(message.path)
            case m.BeginSnapshot():
                self._at_once(message.ticket, lambda: files.begin_snapshot(message))
            case m.Serve():
                self._at_once(message.ticket, lambda: files.serve(message.truncate_to, message.log))
            case m.WriteSnapshot():
                self._in_task(message.ticket, files.write_snapshot(message))
            case m.AbortSnapshot():
                files.abort_snapshot()
            case m.Stage():
                self._in_task(message.ticket, files.stage(message))
            case m.SwapStage():
                self._at_once(message.ticket, files.swap_stage)
            case m.DropStage():
                files.drop_stage()
            case m.SendDbs():
                with self._answering_failure(message.ticket):
                    self._moves.send(message)
            case m.ReceiveDbs():
                self._at_once(message.ticket, lambda: self._moves.receive(message))
            case m.AwaitDbs():
                self._in_task(message.ticket, self._moves.wait_for(message))
            case m.EndMove():
                self._moves.end(message)
            case m.ForgetPosition():
                replication = self._worker.replication
                self._at_once(message.ticket, lambda: replication.forget_position(message.scope))
            case m.Load() | m.Import():
                self._in_task(message.ticket, lambda: files.load(message))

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
        except ReplyError as failure:
            self._worker.answer(ticket, error=failure.text)
        except (OSError, FileError) as failure:
            error = as_file_error(failure)
            self._worker.answer(ticket, error.details(), os.fsencode(str(error)))

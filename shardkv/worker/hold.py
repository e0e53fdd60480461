"""A worker's side of a hold. supervisor/holds.py has the whole protocol.

Between Pause and Release the worker serves no client. It waits on the supervisor's link, and
answers the steps that the driver forwards.
"""

from typing import cast

from shardkv.ipc.messages import Execute, Pause, Prepare, Release
from shardkv.persistence.aof_room import LEAST_ROOM
from shardkv.persistence.files import lack_of_room
from shardkv.protocol.errors import LOADING, log_refusal
from shardkv.worker.connections import WorkerConnection
from shardkv.worker.peers import TAKEN_BY_SCRIPT
from shardkv.worker.worker import Worker


class HoldParticipant:
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._conditions = worker.context.conditions
        self._log_writer = worker.log_writer
        self._pause_ticket = TAKEN_BY_SCRIPT  # Which hold this worker is in.
        self._driven: WorkerConnection | None = None  # The client whose command the hold runs.
        self._prepared_from: int | None = None  # The size of the log before this worker's part.

    def pause(self, message: Pause) -> None:
        """The answer is why the log cannot be written, if it cannot."""
        worker = self._worker
        worker.commit_and_reply()
        if self._conditions.loading:
            worker.answer(message.ticket, error=LOADING)
            return
        worker.peers.join_hold()
        self._pause_ticket = message.ticket
        failure = self._conditions.log_failure or (self._probe_log() if message.writes else b"")
        worker.answer(message.ticket, failure)

    def execute(self, message: Execute) -> None:
        worker = self._worker
        self._driven = cast(WorkerConnection, worker.peers.take_asker(message.wanted))
        if message.wanted != TAKEN_BY_SCRIPT:  # That command has run already.
            worker.read_clock()
            worker.catch_up()
            worker.peers.driven_command = self._driven.command
            self._driven.run_under_hold()
        error, worker.peers.hold_error = worker.peers.hold_error, b""
        if error and self._log_writer.commit():
            # What is left of the turn in which a script took the hold is no part of the rollback.
            for connection in worker.connections.unsent:
                connection.forget_writes()
        worker.answer(message.ticket, error=error)

    def prepare(self, message: Prepare) -> None:
        log = self._log_writer.log
        self._prepared_from = None if log is None else log.size
        logged = self._log_writer.commit(message.annotation)
        if message.annotation:
            self._worker.replication.feeds.finish_part(message.annotation)
        self._worker.answer(message.ticket, error=b"" if logged else self._conditions.log_failure)

    def roll_back(self) -> bool:
        """True if this worker had a part, and so has dropped its data to load it again."""
        log = self._log_writer.log
        has_effects = self._worker.context.keyspace.journal.size() > 0
        if log is None or (self._prepared_from is None and not has_effects):
            return False
        self._log_writer.unload(log.size if self._prepared_from is None else self._prepared_from)
        return True

    def release(self, message: Release) -> None:
        worker = self._worker
        if not worker.peers.holding or message.pause != self._pause_ticket:
            return  # It refused to pause for that hold.
        worker.peers.leave_hold()
        worker.connections.scheduler.lengthen_next_turn()
        self._pause_ticket = TAKEN_BY_SCRIPT
        for connection in worker.connections.unsent if message.error else []:
            if connection is not self._driven:  # Its write, or what woke it, has been undone.
                connection.refuse_unlogged(message.error)
        if self._driven is not None:
            self._driven.finish_hold(message.error)
        self._driven = self._prepared_from = None
        worker.commit_and_reply()
        worker.wake()  # Other workers' steps may have changed keys that clients here wait for.

    def _probe_log(self) -> bytes:
        """A part that cannot be logged makes every writer reload, so it is better not begun."""
        log = self._log_writer.log
        cause = "" if log is None else lack_of_room(log.path, log.size, LEAST_ROOM)
        return log_refusal(cause)

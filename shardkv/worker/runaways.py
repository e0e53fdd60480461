"""Ending a script by force, for SCRIPT KILL FORCE.

Nothing of a running script, or of the transaction around it, is in the log yet. So its writes are
undone by dropping its effects, logging those that came before it, and loading the files again.

- A script that still runs Lua's instructions is stopped as by any kill. The worker then reloads in
  place, which keeps its clients and its unlogged dbs.
- A script that is stuck in a library function cannot be stopped. The stand-in thread
  (scripting/watchdog.py) gives the clients back to the proxy and ends the process, and the
  supervisor starts another.

If the script has a hold, that is rolled back, and so each worker that it wrote to reloads too.
"""

import logging
import os
import time
from collections.abc import Callable
from typing import cast

from shardkv.engine.namespaces import NOBODY
from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS
from shardkv.engine.surroundings import Runaways
from shardkv.net.connection_state import WAITING_FOR_SUPERVISOR
from shardkv.runtime.bootstrap import EXIT_TO_RELOAD
from shardkv.runtime.stand_in_thread import start_stand_in_thread
from shardkv.worker.connections import WorkerConnection
from shardkv.worker.worker import Worker

_log = logging.getLogger("shardkv")

_PARTING_SECONDS = 1.0  # For each thing that the worker waits for before it exits.
_PAUSE = 0.001


class WorkerRunaways(Runaways):
    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._context = worker.context
        self._journal = worker.context.keyspace.journal

    def watch(self, stand_in: Callable[[], bool]) -> None:
        start_stand_in_thread(stand_in)

    def begin_to_end(self, is_stuck: bool, is_of_deleted: bool = False) -> bytes:
        reason = self._risk(is_stuck, is_of_deleted)
        if is_stuck and not reason:
            self._worker.status.set_exiting()
        return reason

    def undo(self, error: bytes) -> None:
        if self._journal.size():  # If not, the script has changed nothing on this worker.
            self._worker.log_writer.reload_after_commit()
        self._journal.drop_group()
        if self._worker.peers.holding:
            self._worker.peers.hold_error = error

    def restart(self, client_id: int, error: bytes) -> None:
        worker = self._worker
        connections = worker.connections.by_id
        try:
            # The client that sent the kill may be one of these.
            _repeat_while(
                lambda: any(each.state == WAITING_FOR_SUPERVISOR for each in connections.values()),
                self._context.serve_while_busy,
            )
            self._context.keyspace.execution.suspend()
            self._journal.drop_group()
            if client_id in connections:
                cast(WorkerConnection, connections[client_id]).give_up_request(error)
            if not worker.log_writer.commit():
                for connection in connections.values():
                    connection.refuse_unlogged(self._context.conditions.log_failure)
            for connection in connections.values():
                cast(WorkerConnection, connection).leave()
            worker.send_results_and_replies()
            _repeat_while(worker.links.has_unsent, worker.flush_links)
        except Exception:
            _log.exception("giving the clients back failed unexpectedly")
        os._exit(EXIT_TO_RELOAD)

    def _risk(self, is_stuck: bool, is_of_deleted: bool) -> bytes:
        """Why a reload would not give back exactly the data from before the script."""
        context, log_writer = self._context, self._worker.log_writer
        conditions = context.shared.topic(CONDITIONS)
        if not context.shared.settings.appendonly:
            return b"appendonly is off"
        if log_writer.log is None or AOF_IS_AUTHORITATIVE not in conditions:
            return b"the log does not have all the data yet"
        if log_writer.log.sync_failure or b"log-unsound" in conditions:
            return b"a sync of the log has failed"
        if self._journal.group_has_unlogged and not is_of_deleted:
            return b"it has written to a db whose appendfsync is off"
        unlogged = log_writer.membership.unlogged | context.conditions.unlogged_dbs
        kept = [db for db in context.keyspace.owned if db.tenant != NOBODY]
        if is_stuck and any(db.index in unlogged and db.size() for db in kept):
            return b"its worker would have to restart, and has keys that are not on disk"
        return b""


def _repeat_while(condition: Callable[[], bool], step: Callable[[], None]) -> None:
    deadline = time.monotonic() + _PARTING_SECONDS
    while condition() and time.monotonic() < deadline:
        time.sleep(_PAUSE)
        step()

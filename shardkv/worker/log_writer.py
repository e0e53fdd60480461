"""Writing a worker's effects to its log, and what follows when that fails."""

import logging
from collections.abc import Callable
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.context import ServerContext
from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS, SETTINGS
from shardkv.ipc.messages import SyncFailed, Unloaded
from shardkv.ipc.scoreboard import LOG_FAILING
from shardkv.net.connection_table import ConnectionTable
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.persistence.move_log import MoveLog
from shardkv.protocol.errors import LOG_UNWRITABLE
from shardkv.worker.status import WorkerStatus

_log: Final = logging.getLogger("shardkv")


@final
class LogWriter:
    def __init__(
        self,
        context: ServerContext,
        connections: ConnectionTable,
        status: WorkerStatus,
        wake: Callable[[], None],
    ) -> None:
        self.log: AppendLog | None = None
        self.move_log = MoveLog(context.keyspace)
        self.shortage = Shortage()
        self.syncs_every_turn = False
        self.syncs_in_background = False
        self._context = context
        self._connections = connections
        self._status = status
        self._wake = wake
        self._saves_running: i64 = 0
        context.shared.listen(SETTINGS, self._apply_sync_policy)
        self._apply_sync_policy(None)

    def use_log(self, log: AppendLog | None) -> None:
        if self.log is not None:
            self.log.close()
        self.log = log
        journal = self._context.keyspace.journal
        journal.enabled = log is not None
        journal.take()
        journal.restart()
        self.review()

    def commit(self, annotation: bytes = b"") -> bool:
        """Append the effects so far to the log. False if they are not there."""
        keyspace = self._context.keyspace
        if keyspace.moves.size():
            self.move_log.write()
        log = self.log
        size = keyspace.journal.size()
        if log is None or size == 0:
            return True
        began = time()
        syncs = self.syncs_every_turn or len(annotation) > 0
        logged = log.append(keyspace.journal.take_pieces(), syncs, annotation)
        self._context.slowlog.add_spike(b"aof-write", time() - began)
        if len(log.failure):
            if not logged:
                self._deal_with_failure(log, size)
            self.review()
        return logged

    def unload(self, log_size: int) -> None:
        """Drop the data and the end of the log, in order to load what is left."""
        assert self.log is not None
        self._status.set_loading(True)
        self.log.cut(log_size)
        self.use_log(None)
        for db in self._context.keyspace.owned:
            db.flush()

    def review(self) -> None:
        """Refuse writes for as long as the log has a failure."""
        log = self.log
        cause = "" if log is None else log.sync_failure or log.failure or self.shortage.cause
        failure = LOG_UNWRITABLE + b": " + cause.encode() if cause else b""
        if failure != self._context.conditions.log_failure:
            if log is not None and cause:
                _log.error("%s: %s. Writes are refused until it clears.", log.path, cause)
                if log.sync_failure:
                    self.report_sync_failure(log.sync_failure)
            elif log is not None:
                _log.warning("the log can be written again")
            self._status.publish_one(LOG_FAILING, 1 if failure else 0)
            self._context.conditions.set_log_failure(failure)
        self._status.publish()

    def report_sync_failure(self, cause: str) -> None:
        self._connections.supervisor.link.send(SyncFailed(LOG_UNWRITABLE + b": " + cause.encode()))
        self._wake()

    def count_save(self, change: i64) -> None:
        self._saves_running += change
        self._apply_sync_policy(None)

    def _deal_with_failure(self, log: AppendLog, size: int) -> None:
        """Memory has changed and the log has not. An error reply must mean that neither has."""
        context = self._context
        if AOF_IS_AUTHORITATIVE not in context.shared.topic(CONDITIONS):
            return  # Nothing is promised of the log yet, so the writes stand.
        writers = [each for each in self._connections.unsent if len(each.unlogged)]
        if context.peers.holding or writers:
            self.shortage.begin(log.failure, size)
            self.review()
        if writers and not context.peers.holding:
            for writer in writers:
                writer.refuse_unlogged(context.conditions.log_failure)
            self.unload(log.size)
            self._connections.supervisor.link.send(Unloaded())

    def _apply_sync_policy(self, key: bytes | None) -> None:
        settings = self._context.shared.settings
        yields = settings.no_appendfsync_on_rewrite and self._saves_running > 0
        self.syncs_every_turn = settings.appendfsync == "always" and not yields
        self.syncs_in_background = settings.appendfsync != "no" and not yields

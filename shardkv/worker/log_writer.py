"""Writing a worker's effects to its log, and what follows when that fails.

log_membership.py decides which dbs the log covers.
"""

import logging
from collections.abc import Callable
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.engine.context import ServerContext
from shardkv.engine.shared_state import AOF_IS_AUTHORITATIVE, CONDITIONS, SETTINGS
from shardkv.ipc.messages import SyncFailed, Unloaded
from shardkv.ipc.scoreboard import LOG_FAILING
from shardkv.net.connection_table import ConnectionTable
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.persistence.last_holds import LastHolds
from shardkv.persistence.move_log import MoveLog
from shardkv.protocol.errors import ReplyError, log_refusal
from shardkv.store.database import Database
from shardkv.store.journal import Batch, Sink
from shardkv.store.staging import new_staging_db
from shardkv.worker.log_membership import LogMembership
from shardkv.worker.status import WorkerStatus

_log: Final = logging.getLogger("shardkv")

_NO_DBS: Final[frozenset[int]] = frozenset()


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
        self.last_holds = LastHolds()
        self.shortage = Shortage()
        self.membership = LogMembership(context, self.move_log)
        self.syncs_every_turn = False  # For some db.
        self.syncs_in_background = False
        self.before_unload: list[Callable[[], None]] = []
        self._context = context
        self._connections = connections
        self._status = status
        self._wake = wake
        self._saves_running: i64 = 0
        self._sink: LogSink = LogSink(self, None)
        self._synced_dbs: frozenset[int] | None = None  # Those with `always`, unless all have it.
        self._sync_override: bool | None = None  # For one batch, in place of the policy.
        self._unloads_after_commit = False
        # During a reload: each unlogged db, its tenant, and the db that keeps its keys.
        self._set_aside: list[tuple[Database, int, Database]] = []
        context.keyspace.journal.require_room = self._require_room
        context.shared.listen(SETTINGS, self._apply_sync_policy)
        self._apply_sync_policy(None)

    def use_log(self, log: AppendLog | None) -> None:
        if self.log is not None:
            self.log.close()
        self.log = log
        self._context.keyspace.journal.take()
        self._renew_sink()
        self.review()

    def commit(self, annotation: bytes = b"") -> bool:
        """Publish the effects so far. False if they are not in the log."""
        keyspace = self._context.keyspace
        if keyspace.moves.size():
            self.move_log.write()
        log = self.log
        size = keyspace.journal.size()
        logged = True
        if size:
            logged = keyspace.journal.publish(keyspace.execution.now, annotation)
            if log is not None and len(log.failure):
                if not logged:
                    self._deal_with_failure(log, size)
                self.review()
        if self._unloads_after_commit:
            self._unloads_after_commit = False
            self._reload()
        if not self.membership.is_settled and not self._context.peers.holding:
            self._settle_membership(may_leave=True)
        return logged

    def let_dbs_join(self) -> None:
        """Call it before a command that could write to a db which has just been turned on."""
        if not self.membership.is_settled and self._context.peers.savepoint is None:
            self._settle_membership(may_leave=False)

    def commit_encoded(self, commands: dict[int, bytes], sync: bool) -> None:
        """Publish a restore's batch, by db, right after `commit`. Raises if it is not logged."""
        context, log = self._context, self.log
        if context.conditions.log_failure and not self.membership.unlogged.issuperset(commands):
            raise ReplyError(context.conditions.log_failure)
        for db, encoded in commands.items():
            context.keyspace.journal.record_encoded(db, encoded)
        self._sync_override = sync
        logged = context.keyspace.journal.publish(context.keyspace.execution.now)
        self._sync_override = None
        if log is not None and not logged:
            log.withdraw_last()
            self.review()
            raise ReplyError(log_refusal(log.failure))

    def unload(self, log_size: int) -> None:
        """Drop the logged dbs and the end of the log, in order to load what is left."""
        assert self.log is not None
        self._status.set_loading(True)
        for listener in self.before_unload:
            listener()
        self.log.cut(log_size)
        self.use_log(None)
        self.clear_for_load(self._context.keyspace.owned)

    def clear_for_load(self, dbs: list[Database]) -> None:
        keyspace = self._context.keyspace
        for db in dbs:
            if db.index in self.membership.unlogged:
                # The load may replay an earlier history of this db, which must not touch its keys.
                keeper = new_staging_db(keyspace, db)
                keeper.swap_with(db)
                self._set_aside.append((db, db.tenant, keeper))
            else:
                db.flush()

    def reload_after_commit(self) -> None:
        """Memory has changes that the log will never get, so no command may see it any more."""
        self._status.set_loading(True)
        self._context.keyspace.ready.clear()
        self._unloads_after_commit = True

    def finish_load(self) -> None:
        for db, tenant, keeper in self._set_aside:
            if tenant not in (HOST, db.tenant):
                keeper.flush()  # The tenant has been deleted, and the db may be another's by now.
            db.take_keys_of(keeper)
        self._set_aside = []

    def review(self) -> None:
        """Refuse writes for as long as the log has a failure."""
        log = self.log
        cause = "" if log is None else log.sync_failure or log.failure or self.shortage.cause
        failure = log_refusal(cause)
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
        self._connections.supervisor.link.send(SyncFailed(log_refusal(cause)))
        self._wake()

    def add_dbs(self, dbs: list[int], unlogged: frozenset[int]) -> None:
        """The keyspace has more dbs. The files have all their keys, except those of `unlogged`."""
        self.membership.owned.update(dbs)
        self.membership.unlogged |= unlogged.intersection(dbs)
        self._follow_membership()

    def remove_dbs(self, dbs: list[int]) -> None:
        self.membership.owned.difference_update(dbs)
        self.membership.unlogged = self.membership.unlogged.difference(dbs)
        self._follow_membership()

    def append_aside(
        self, log: AppendLog, commands: bytes, note: bytes = b"", sync: bool = False
    ) -> str:
        """Log commands on dbs that this worker does not own. Returns the cause if that fails."""
        keyspace = self._context.keyspace
        if log.append([commands], sync, note, keyspace.journal.sequence, keyspace.execution.now):
            return ""
        log.withdraw_last()
        self.review()
        return log.failure

    def _follow_membership(self) -> None:
        self._apply_sync_policy(None)
        self._renew_sink()
        self.move_log.follow(self._sink.dbs)

    def review_joining(self) -> None:
        """Probe the disk again for the dbs that wait to join, and let in those that fit."""
        self.membership.review_room()
        self.let_dbs_join()
        if self.membership.joining():
            self._wake()  # The next commit tries again.

    def count_save(self, change: i64) -> None:
        self._saves_running += change
        self._apply_sync_policy(None)

    def append(self, batch: Batch) -> bool:
        log = self.log
        assert log is not None
        syncs = self.syncs_every_turn
        if syncs and self._synced_dbs is not None:
            syncs = not self._synced_dbs.isdisjoint(batch.dbs())
        if self._sync_override is not None:
            syncs = self._sync_override
        if len(batch.hold):
            syncs = True
            self.last_holds.see(batch.hold)
        began = time()
        logged = log.append(batch.pieces, syncs, batch.hold, batch.sequence, batch.time)
        seconds = time() - began
        self._context.slowlog.add_spike(b"aof-write", seconds)
        if not len(batch.hold):
            self._connections.scheduler.sync_seconds = seconds if syncs else 0.0
        return logged

    def _require_room(self, size: int) -> None:
        if self.log is not None:
            cause = self.log.lack_of_room(size, self._context.keyspace.journal.size())
            if cause:
                raise ReplyError(log_refusal(cause))

    def _renew_sink(self) -> None:
        journal = self._context.keyspace.journal
        journal.remove_sink(self._sink)
        self._sink = LogSink(self, self.membership.logged_dbs())
        if self.log is not None:
            journal.add_sink(self._sink)

    def _settle_membership(self, may_leave: bool) -> None:
        """What cannot be done now is tried again after each batch."""
        context = self._context
        if context.conditions.loading or context.keyspace.execution.is_suspended:
            return
        have_left = may_leave and self.membership.leave(self.log)
        if self.membership.join(self.log, self.syncs_every_turn) or have_left:
            self._renew_sink()
            self.move_log.follow(self._sink.dbs)
            self.review()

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
            self._reload()

    def _reload(self) -> None:
        if self.log is not None:  # Without one, a reload has begun already.
            self.unload(self.log.size)
            self._connections.supervisor.link.send(Unloaded())

    def _apply_sync_policy(self, key: bytes | None) -> None:
        settings = self._context.shared.settings
        yields = settings.no_appendfsync_on_rewrite and self._saves_running > 0
        # There may be many thousands of dbs, so this uses only operations on whole sets.
        owned = self.membership.owned
        exceptions = settings.dbs_by_appendfsync
        groups = {policy: dbs.intersection(owned) for policy, dbs in exceptions.items()}
        others = [dbs for policy, dbs in groups.items() if policy != settings.appendfsync]
        groups[settings.appendfsync] = frozenset(owned).difference(*others)
        synced = groups.get("always", _NO_DBS)
        self._synced_dbs = None if len(synced) == len(owned) else synced
        self.syncs_every_turn = len(synced) > 0 and not yields
        self.syncs_in_background = not yields and len(synced or groups.get("everysec", _NO_DBS)) > 0
        self.membership.want_unlogged(groups["off"])
        self.review_joining()


@final
class LogSink(Sink):
    def __init__(self, writer: LogWriter, dbs: frozenset[int] | None) -> None:
        super().__init__(dbs)
        self.is_log = True
        self._writer = writer

    def accept(self, batch: Batch) -> bool:
        return self._writer.append(batch)

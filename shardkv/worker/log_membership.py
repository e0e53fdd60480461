"""Which of a worker's dbs are in its files, and how a db joins or leaves them.

A db with `db-appendfsync off` is *unlogged*: the log, the move log and snapshots all leave it out.
A change of that setting is itself written to the log:

- A db that leaves is logged as flushed, so that no load brings back stale keys. It leaves between
  two batches, because the current batch may have effects on it.
- A db that joins is logged whole. It joins before the next command runs, even in a transaction, so
  that the command's effects are recorded. Until it fits on the disk, its writes are refused.
"""

import contextlib
import logging
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import LACK_OF_LOG_ROOM
from shardkv.formats.aof.annotations import JOINING
from shardkv.formats.key_transfer import effects_size_of
from shardkv.formats.rdb.dump import log_entry
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.move_log import MoveLog
from shardkv.protocol.errors import ReplyError, log_refusal
from shardkv.store.database import Database
from shardkv.store.journal import Journal

_log: Final = logging.getLogger("shardkv")

_JOINING_BATCH: Final = 1 << 20  # A db that is logged whole goes in batches of this many bytes.


@final
class LogMembership:
    """It appends to the log directly, since for every other sink these dbs have not changed."""

    def __init__(self, context: ServerContext, move_log: MoveLog) -> None:
        self.unlogged: frozenset[int] = frozenset()  # The dbs that are left out at present.
        self.owned = {db.index for db in context.keyspace.owned}
        self.is_settled = True  # No db is waiting to join or leave.
        self._context = context
        self._move_log = move_log
        self._wanted: frozenset[int] = frozenset()  # The dbs that the settings leave out.

    def logged_dbs(self) -> frozenset[int] | None:
        """None stands for every db."""
        if not self.unlogged:
            return None
        return frozenset(self.owned - self.unlogged)

    def joining(self) -> list[int]:
        return sorted(self.unlogged - self._wanted)

    def want_unlogged(self, dbs: frozenset[int]) -> None:
        self._wanted = dbs
        self.is_settled = dbs == self.unlogged

    def review_room(self) -> None:
        """Refuse writes to the dbs that are waiting to join and would not fit on the disk."""
        refusals = _lack_of_room(self._context, self.joining())
        self._context.conditions.set_db_refusals({db: why for db, why in refusals.items() if why})

    def leave(self, log: AppendLog | None) -> bool:
        """Leave out the dbs that have been turned off, and say whether there were any."""
        leaving = self._wanted - self.unlogged
        for index in leaving:
            self._log_as_empty(log, index)
        self._set_unlogged(self.unlogged | leaving)
        return len(leaving) > 0

    def join(self, log: AppendLog | None, sync: bool) -> bool:
        """Try to log the waiting dbs that have room, and say whether there were any."""
        conditions, keyspace = self._context.conditions, self._context.keyspace
        tried = False
        for index in self.joining():
            if index in conditions.db_refusals or conditions.log_failure:
                continue
            tried = True
            db = keyspace.database(index)
            failure = "" if log is None else self._try_to_log_whole(log, db, sync)
            if failure:
                conditions.set_db_refusals(conditions.db_refusals | {index: log_refusal(failure)})
            else:
                keyspace.journal.changes += db.size()  # No snapshot has these keys yet.
                self._set_unlogged(self.unlogged - {index})
        return tried

    def _set_unlogged(self, dbs: frozenset[int]) -> None:
        self.unlogged = dbs
        self.is_settled = dbs == self._wanted

    def _log_as_empty(self, log: AppendLog | None, index: int) -> None:
        keyspace = self._context.keyspace
        if keyspace.database(index).size():
            keyspace.moves.record(index, b"FLUSHDB", [])
            self._move_log.write()
            if log is not None:
                self._append(log, _journal_that_flushes(index), False)

    def _try_to_log_whole(self, log: AppendLog, db: Database, sync: bool) -> str:
        """Returns the cause if it fails. The log is then cut back, so that other dbs can use it."""
        if log.failure:
            return log.failure
        size = log.size
        if self._log_whole(log, db, sync):
            return ""
        failure = log.failure
        _log.error("%s: %s. Writes to db %d are refused.", log.path, failure, db.index)
        with contextlib.suppress(OSError):  # If even this fails, the log keeps its failure.
            log.cut(size)
        log.retry(False)
        return failure

    def _log_whole(self, log: AppendLog, db: Database, sync: bool) -> bool:
        """A crash half-way leaves some of the db's keys, which is harmless as it was off."""
        effects = _journal_that_flushes(db.index)
        cursor: i64 = 0
        while True:
            entries, cursor = db.some_entries(cursor)
            for entry in entries:
                log_entry(effects, db.index, entry)
            if cursor == 0:
                break
            if effects.size() > _JOINING_BATCH and not self._append(log, effects, False, JOINING):
                return False
        return self._append(log, effects, sync, JOINING)

    def _append(self, log: AppendLog, effects: Journal, sync: bool, note: bytes = b"") -> bool:
        """This is no batch of the change stream, so it repeats the number of the last one."""
        keyspace = self._context.keyspace
        sequence, now = keyspace.journal.sequence, keyspace.execution.now
        return log.append(effects.take_pieces(), sync, note, sequence, now)


@LACK_OF_LOG_ROOM.implement
def _answer_lack_of_room(context: ServerContext, dbs: list[int]) -> dict[int, bytes]:
    return _lack_of_room(context, [db for db in dbs if context.owns(db)])


def _lack_of_room(context: ServerContext, dbs: list[int]) -> dict[int, bytes]:
    """For each db, why it could not be logged whole after those before it, or else nothing."""
    refusals: dict[int, bytes] = {}
    size = 0
    for db in dbs:
        size += effects_size_of(context.keyspace.database(db))
        refusals[db] = context.conditions.log_failure
        try:
            context.keyspace.journal.require_room(size)
        except ReplyError as error:
            refusals[db] = error.text
    return refusals


def _journal_that_flushes(index: int) -> Journal:
    effects = Journal()
    effects.enabled = True
    effects.record(index, b"FLUSHDB", [])
    return effects

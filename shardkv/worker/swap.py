"""A worker's side of a SWAPDB that changes the placement. supervisor/swaps.py has the protocol.

Its steps run within a hold, and on the driver in the middle of the command.
"""

from typing import cast

from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import BEGIN_SWAP, FINISH_SWAP, HAS_ANY, SURVEY_DB, UNDO_SWAP
from shardkv.formats.aof.annotations import swap_annotation
from shardkv.persistence.aof import AppendLog
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import encode_command
from shardkv.store.database import Database
from shardkv.worker import db_state
from shardkv.worker.arrival import select
from shardkv.worker.db_state import DbState
from shardkv.worker.peers import WorkerPeers
from shardkv.worker.worker import Worker


class SwapPart:
    def __init__(self, worker: Worker) -> None:
        self.own = self.other = -1  # This worker's table is to go from the one db to the other.
        self.state: DbState | None = None  # The other db's, from the commit until it is here.
        self._worker = worker
        self._logged: tuple[AppendLog, int, int] | None = None  # The batch's start and end.
        worker.peers.swap_part = self

    def begin(self, own: int, other: int, number: int, is_recorded: bool) -> DbState | None:
        """None if the swap cannot be logged."""
        keyspace = self._worker.context.keyspace
        self.own, self.other, self._logged = own, other, None
        # Effects that are waiting would follow the swap in the log, though they came first.
        is_behind = keyspace.journal.size() or keyspace.moves.size()
        if is_behind or own in self._worker.log_writer.membership.unlogged:
            return None
        if is_recorded and not self._log(number):
            return None
        db = keyspace.database(own)
        db.announce_reload()
        return db_state.pack(self._worker, [db])

    def undo(self) -> None:
        if self._logged is not None:
            log, start, end = self._logged
            if log.size != end:
                raise ReplyError(b"ERR The log has gone on since the swap")
            log.cut(start)

    def finish(self, state: DbState, hold: bytes) -> None:
        """The placement follows at once."""
        self.state = state
        # Both parts order the SWAPDB among their workers' writes, and one of them carries it.
        sections = [(self.own, self._command())] if self.own < self.other else []
        self._worker.replication.feeds.send_swap(sections, hold)

    def adopt(self, db: Database) -> None:
        """The other db is here, with this worker's table."""
        assert self.state is not None
        context = self._worker.context
        context.keyspace.journal.changes += 1
        db_state.unpack(context, self.state)
        self.state = None
        for key in list(db.watches.by_key):
            if db.is_live(key):
                db.watches.spoil(key)

    def _command(self) -> bytes:
        return encode_command(b"SWAPDB", b"%d" % self.own, b"%d" % self.other)

    def _log(self, number: int) -> bool:
        writer = self._worker.log_writer
        try:
            log = writer.log or writer.move_log.file()
        except OSError:
            return False
        if log is None or log.failure or log.sync_failure:
            return False
        start, commands = log.size, select(self.own) + self._command()
        if writer.append_aside(log, commands, swap_annotation(number), log is writer.log):
            return False
        self._logged = log, start, log.size
        return True


def _part_of(context: ServerContext) -> SwapPart:
    return cast(SwapPart, cast(WorkerPeers, context.peers).swap_part)


@SURVEY_DB.implement
def _survey(context: ServerContext, index: int) -> tuple[int, list[bytes]]:
    """Its size without compression, and the keys that blocked clients wait for."""
    db = context.keyspace.database(index)
    return db.plain_size(), list(db.waiters)


@HAS_ANY.implement
def _has_any(context: ServerContext, index: int, keys: list[bytes]) -> bool:
    return any(map(context.keyspace.database(index).is_live, keys))


@BEGIN_SWAP.implement
def _begin(
    context: ServerContext, own: int, other: int, number: int, is_recorded: bool
) -> DbState | None:
    return _part_of(context).begin(own, other, number, is_recorded)


@UNDO_SWAP.implement
def _undo(context: ServerContext) -> None:
    _part_of(context).undo()


@FINISH_SWAP.implement
def _finish(context: ServerContext, state: DbState, hold: bytes) -> None:
    _part_of(context).finish(state, hold)

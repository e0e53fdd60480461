"""Where keys have moved since the last snapshot, while the append-only log is off.

A worker that dies goes back to its snapshot and the others do not. Without this file, a key that
was moved or swapped between them meanwhile would then be in both dbs, or in neither. The file is
never synced, and a start of the whole server ignores it, since then all go back together.
The exception is a worker that was absent from the final save, whose file the manifest then names.
"""

import logging

from shardkv.persistence.aof import AppendLog
from shardkv.persistence.files import create_private
from shardkv.protocol.errors import ReplyError
from shardkv.store.journal import Batch, CallbackSink
from shardkv.store.keyspace import Keyspace

_log = logging.getLogger("shardkv")

# The file may always grow to this size. With save points, a snapshot replaces it long before.
_LEAST_LIMIT = 1 << 30
_UNWRITABLE = b"MISCONF Keys cannot be moved while the record of moves cannot be written: "


class MoveLog:
    """The sink of `Keyspace.moves`."""

    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._path = ""
        self._log: AppendLog | None = None
        self._sink = CallbackSink(self._append)
        keyspace.moves.require_room = self._require_room

    def switch(self, path: str | None) -> None:
        """Go on in a new file, or in none. The first move creates the file."""
        self.write()
        if self._log is not None:
            self.retry()
            self._log.close()
        self._path, self._log = path or "", None
        self.follow(self._sink.dbs)

    def follow(self, dbs: frozenset[int] | None) -> None:
        """Record the moves of these dbs. None is every db."""
        moves = self._keyspace.moves
        moves.remove_sink(self._sink)
        self._sink = CallbackSink(self._append, dbs)
        if self._path:
            self._sink.is_log = True
            moves.add_sink(self._sink)

    def write(self) -> None:
        if self._keyspace.moves.size():
            self._keyspace.moves.publish(self._keyspace.execution.now)

    def _append(self, batch: Batch) -> bool:
        """Write a batch. One that fails is kept, and moves are refused until it is written."""
        try:
            log = self._open()
        except OSError as error:
            self._give_up(str(error.strerror))
            return False
        written = log.append(batch.pieces, False)
        if log.size > _LEAST_LIMIT + 2 * self._keyspace.plain_size():
            self._give_up("it has grown too large")
        return written

    def file(self) -> AppendLog | None:
        """None while moves are not recorded. Raises OSError."""
        return self._open() if self._path else None

    def retry(self) -> None:
        if self._log is not None and self._log.failure:
            self._log.retry(False)

    def _require_room(self, size: int) -> None:
        """Refuse a move that could not be recorded, since a worker's death would lose its keys."""
        try:
            log = self._open()
            self.retry()
            cause = log.failure or log.lack_of_room(self._keyspace.moves.size() + size)
        except OSError as error:
            cause = str(error.strerror)
        if cause:
            raise ReplyError(_UNWRITABLE + cause.encode())

    def _open(self) -> AppendLog:
        if self._log is None:
            create_private(self._path, "ab").close()
            self._log = AppendLog(self._path)
        return self._log

    def _give_up(self, cause: str) -> None:
        _log.warning("%s: %s. Moves are not recorded until the next save.", self._path, cause)
        self._path = ""
        self._keyspace.moves.remove_sink(self._sink)

"""Where keys have moved since the last snapshot, while the append-only log is off.

A worker that dies goes back to its snapshot and the others do not. Without this file, a key that
was moved or swapped between them meanwhile would then be in both dbs, or in neither. The file is
never synced, and a start of the whole server ignores it, since then all go back together.
"""

import logging

from shardkv.formats.aof.batches import header_of_pieces
from shardkv.persistence.files import create_private
from shardkv.store.keyspace import Keyspace

_log = logging.getLogger("shardkv")

_LEAST_LIMIT = 1 << 30  # bytes; with save points, a snapshot replaces it long before


class MoveLog:
    def __init__(self, keyspace: Keyspace) -> None:
        self._keyspace = keyspace
        self._path = ""

    def switch(self, path: str | None) -> None:
        """The file is made by the first move."""
        self.write()
        self._path = path or ""
        self._keyspace.moves.enabled = path is not None
        self._keyspace.moves.restart()

    def write(self) -> None:
        moves = self._keyspace.moves
        if not moves.size():
            return
        pieces = moves.take_pieces()
        try:
            with create_private(self._path, "ab") as file:
                file.writelines([header_of_pieces(pieces, b""), *pieces])
                is_too_large = file.tell() > _LEAST_LIMIT + 2 * self._keyspace.footprint()
            cause = "it has grown too large" if is_too_large else ""
        except OSError as error:
            cause = str(error.strerror)
        if cause:
            moves.enabled = False
            _log.warning("%s: %s. Moves are not recorded until the next save.", self._path, cause)

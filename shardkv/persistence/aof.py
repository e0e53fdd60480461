"""The append-only file that a worker is writing."""

import contextlib
import os
from typing import final

from mypy_extensions import i64

from shardkv.formats.aof.batches import header_of_pieces
from shardkv.net.output_buffer import PIECES_PER_WRITE, OutputBuffer
from shardkv.persistence.aof_room import LEAST_ROOM, reserve
from shardkv.persistence.files import lack_of_room


@final
class AppendLog:
    """It only ever ends on a whole batch. What cannot be written is kept for another try."""

    def __init__(self, path: str, opening: bytes = b"") -> None:
        """What it holds must be synced. `opening` is a note to precede an empty log's batches."""
        self.path = path
        self.fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
        self.size: i64 = os.fstat(self.fd).st_size
        self.synced_size: i64 = self.size
        self.opening = b"" if self.size else opening
        self.failure = ""  # why the last write failed, or why the next would
        self.sync_failure = ""  # for good: a later sync proves nothing about dropped pages
        self._pending: list[list[bytes]] = []  # batches, each in pieces
        self._users = 1
        self._reserve_at: i64 = 0  # the size at which half of the reserved room is used
        self._keep_room()

    def append(self, effects: list[bytes], sync: bool, annotation: bytes = b"") -> bool:
        if self.opening:
            self._pending.append([header_of_pieces([], self.opening)])
            self.opening = b""
        self._pending.append([header_of_pieces(effects, annotation)] + effects)
        return not self.failure and self.retry(sync)

    def retry(self, sync: bool) -> bool:
        size = self.size
        try:
            if self.failure:
                os.ftruncate(self.fd, self.size)
                self._reserve_at = 0  # that has given up the reserved room
            for batch in self._pending:
                size += self._write(batch)
            if sync:
                self._sync()
                self.synced_size = size
        except OSError as error:
            self.failure = error.strerror or "write error"
            try:
                os.ftruncate(self.fd, self.size)
            except OSError:
                pass  # the next try starts with it, and a load takes the rest as a torn tail
            return False
        self.size = size
        self.failure = ""
        self._pending = []
        if size >= self._reserve_at:
            self._keep_room()
        return True

    def lack_of_room(self, more: int, earlier: int = 0) -> str:
        """Why `more` bytes would not fit after `earlier` ones that are yet to be appended."""
        if more <= LEAST_ROOM // 2:  # That much is always reserved, so there is no need to probe.
            return ""
        return lack_of_room(self.path, self.size, earlier + more)

    def withdraw_last(self) -> None:
        """The batch that has just failed is not to be tried again."""
        del self._pending[-1:]

    def cut(self, size: i64) -> None:
        """Durably drop all that was appended, or is waiting to be, after `size`."""
        self._pending = []
        os.ftruncate(self.fd, size)
        os.fdatasync(self.fd)
        self.size = self.synced_size = size

    def keep_open(self) -> None:
        """Until one more `close`. Unlike a `dup`, this cannot run out of descriptors."""
        self._users += 1

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            with contextlib.suppress(OSError):  # it is closed all the same, and syncs tell more
                os.close(self.fd)

    def _keep_room(self) -> None:
        try:
            self._reserve_at = self.size + reserve(self.fd, self.size) // 2
        except OSError as error:
            self.failure = str(error.strerror)

    def _sync(self) -> None:
        try:
            os.fdatasync(self.fd)
        except OSError as error:
            if self.synced_size != self.size:  # only what is pending can be written again
                self.sync_failure = error.strerror or "sync error"
            raise

    def _write(self, pieces: list[bytes]) -> i64:
        written: i64 = os.writev(self.fd, pieces[:PIECES_PER_WRITE])
        total: i64 = 0
        for piece in pieces:
            total += len(piece)
        if written < total:
            rest = OutputBuffer()
            for piece in pieces:
                rest.add(piece, max(written, i64(0)))
                written -= len(piece)
            while rest.size:
                rest.write_to(self.fd)
        return total

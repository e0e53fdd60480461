"""The append-only file that a worker is writing."""

import contextlib
import os
from typing import final

from mypy_extensions import i64

from shardkv.formats.aof.batches import header_of_pieces
from shardkv.net.output_buffer import PIECES_PER_WRITE, OutputBuffer
from shardkv.persistence.aof_room import LEAST_ROOM, reserve
from shardkv.persistence.files import lack_of_room
from shardkv.persistence.kept_files import made_room


@final
class AppendLog:
    """The file only ever ends on a whole batch. What cannot be written is kept for another try."""

    def __init__(self, path: str, opening: bytes = b"") -> None:
        """The file must be synced. If it is empty, the note `opening` precedes the first batch."""
        self.path = path
        self.fd = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CLOEXEC)
        self.size: i64 = os.fstat(self.fd).st_size
        self.synced_size: i64 = self.size
        self._first_note = b"" if self.size else opening
        self.opening = self._first_note  # Until it has been appended.
        self.failure = ""  # Why the last write failed, or why the next one would.
        # This is never cleared. The kernel may have dropped pages, and a later sync would not say.
        self.sync_failure = ""
        self._pending: list[list[bytes]] = []  # The batches that are not written yet, in pieces.
        self._users = 1
        self._reserve_at: i64 = 0  # At this size, half of the reserved room has been used.
        self._keep_room()

    def append(
        self,
        effects: list[bytes],
        sync: bool,
        annotation: bytes = b"",
        sequence: i64 = 0,
        time: i64 = 0,
    ) -> bool:
        """Write a batch. If that fails it returns False, and the batch waits for `retry`."""
        if self.opening:
            self._pending.append([header_of_pieces([], self.opening)])
            self.opening = b""
        self._pending.append([header_of_pieces(effects, annotation, sequence, time)] + effects)
        return not self.failure and self.retry(sync)

    def append_notes(self, annotations: list[bytes]) -> bool:
        """Durably write an empty batch for each note."""
        for annotation in annotations:
            self.append([], False, annotation)
        return not annotations or self.retry(True)

    def retry(self, sync: bool) -> bool:
        """Write the batches that are waiting, all or none."""
        while (error := self._write_pending(sync)) is not None:
            if not made_room(error, self.path):
                return False
        return True

    def lack_of_room(self, more: int, earlier: int = 0) -> str:
        """Why `more` bytes would not fit after `earlier` ones that are yet to be appended."""
        if more <= LEAST_ROOM // 2:  # That much is always reserved, so there is no need to probe.
            return ""
        return lack_of_room(self.path, self.size, earlier + more)

    def withdraw_last(self) -> None:
        """Give up the batch that has just failed, so that `retry` does not write it."""
        del self._pending[-1:]

    def cut(self, size: i64) -> None:
        """Durably drop all that was appended, or is waiting to be, after `size`."""
        self._pending = []
        os.ftruncate(self.fd, size)
        os.fdatasync(self.fd)
        self.size = self.synced_size = size
        self.opening = b"" if size else self._first_note
        self._keep_room()  # Truncating has given up the reserved room.

    def keep_open(self) -> None:
        """Keep the file open until one more `close`. Unlike `dup`, this needs no descriptor."""
        self._users += 1

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            with contextlib.suppress(OSError):  # Syncs report errors, and it closes regardless.
                os.close(self.fd)

    def _write_pending(self, sync: bool) -> OSError | None:
        size = self.size
        try:
            if self.failure:
                os.ftruncate(self.fd, self.size)
                self._reserve_at = 0  # Truncating has given up the reserved room.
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
                pass  # The next try truncates again, and a load would drop the torn tail.
            return error
        self.size = size
        self.failure = ""
        self._pending = []
        if size >= self._reserve_at:
            self._keep_room()
        return None

    def _keep_room(self) -> None:
        while True:
            try:
                self._reserve_at = self.size + reserve(self.fd, self.size) // 2
                return
            except OSError as error:
                if not made_room(error, self.path):
                    self.failure = str(error.strerror)
                    return

    def _sync(self) -> None:
        try:
            os.fdatasync(self.fd)
        except OSError as error:
            # Pending batches can be written again, but earlier unsynced ones may now be lost.
            if self.synced_size != self.size:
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

"""Writing a snapshot to a file, in slices between turns.

A worker has at most one snapshot open, whether for a save, a rewrite or a backup. It goes through
these states, and AbortSnapshot or the next BeginSnapshot closes it from any of them:

    begun -> writing -> closed

    supervisor                   worker
      ---- Pause ------------->  stops between commands, with its log written
      ---- BeginSnapshot ----->  the instant: each table starts to set aside what it changes
      ---- Release ----------->  serves clients again
      ---- WriteSnapshot ----->  encodes for a millisecond, lets clients have a turn, and so on
      <--- Answer -------------  once the file and its directory are synced

Invariants:

- The file holds the dbs as they were at the instant, however they change, swap or are flushed.
- Keys are read only between commands, and the disk is used only from a thread, so a slow disk
  delays no client.
- A few megabytes at most are encoded ahead of the disk.
- While writes have set buckets aside, slices are longer, so that those do not pile up.
- The snapshot is closed however the job ends, since what is set aside costs memory.
- A file that failed or was aborted is removed. The manifest has never named it.
"""

import contextlib
import errno
import os
import time
from collections.abc import Iterator
from typing import BinaryIO

import trio

from shardkv.formats.aof.annotations import END_OF_BASE
from shardkv.formats.aof.batches import batch_header
from shardkv.formats.aof.writer import CommandWriter
from shardkv.formats.errors import Fault
from shardkv.formats.rdb.writer import RdbWriter
from shardkv.ipc.messages import WriteSnapshot
from shardkv.ipc.scoreboard import SAVED_KEYS
from shardkv.persistence.files import (
    OUT_OF_MEMORY,
    FileError,
    create_private,
    fault_of,
    sync_path,
)
from shardkv.persistence.kept_files import making_room
from shardkv.store.database import Database
from shardkv.store.snapshot import Snapshot
from shardkv.worker.worker import Worker
from shardkv.worker.write_behind import WriteBehind, writing_behind

_SLICE_SECONDS = 0.001
# One write sets aside a bucket of about five keys, so catching up takes longer than the writes did.
_SLICE_SECONDS_WHEN_BEHIND = 0.003
_MOST_PER_SLICE = 2 << 20
_AHEAD = 1 << 20
_AHEAD_WHEN_BEHIND = 4 << 20
_LONGEST_NAP = 0.05


def write_rdb(path: str, dbs: list[Database], functions: list[bytes]) -> None:
    """Write and sync the whole file at once. Only a process that serves nobody may do so."""
    writer = RdbWriter(Snapshot(dbs), functions, True, True)
    with create_private(path) as file:
        file.writelines(iter(writer.step, None))
        file.seek(0)
        file.write(writer.header_patch)
    sync_path(path)
    sync_path(os.path.dirname(path))


async def yield_to_turns(worker: Worker, keys: int) -> None:
    """For as long as `rdb-key-save-delay` says, which may change meanwhile."""
    began = trio.current_time()
    while True:
        delay = worker.context.shared.settings.rdb_key_save_delay
        # As in Redis, a negative delay is one microsecond for every so many keys.
        left = began + keys * (delay if delay >= 0 else -1 / delay) / 1e6 - trio.current_time()
        await trio.sleep(min(max(left, 0), _LONGEST_NAP))
        if left <= 0:
            return


class SnapshotJob:
    """The snapshot's instant is the moment at which this object is made."""

    def __init__(self, worker: Worker, dbs: list[Database]) -> None:
        self._worker = worker
        self._snapshot = Snapshot(dbs)
        self._scope = trio.CancelScope()
        self._publish_progress(0)

    def abort(self) -> None:
        self._scope.cancel()
        self._snapshot.close()

    async def write(self, order: WriteSnapshot) -> None:
        try:
            with self._failing_as(order.path):
                await trio.lowlevel.checkpoint()
                with making_room(order.path, lambda: create_private(order.path)) as file:
                    await self._fill(file, order)
                await trio.to_thread.run_sync(sync_path, os.path.dirname(order.path))
        except FileError:
            with contextlib.suppress(OSError):
                await trio.to_thread.run_sync(os.unlink, order.path)
            raise

    async def write_backup(self, order: WriteSnapshot, fd: int) -> None:
        """Write to a nameless file, with each db under the number that the order gives it."""
        assert order.numbers is not None
        for part in self._snapshot.parts:
            part.db = order.numbers[part.db]
        with self._failing_as("the backup's file"):
            if fd < 0:
                raise OSError(errno.EMFILE, os.strerror(errno.EMFILE))
            with open(fd, "wb") as file:
                await self._fill(file, order)

    @contextlib.contextmanager
    def _failing_as(self, path: str) -> Iterator[None]:
        """Close the snapshot afterwards, and turn a failure or an abort into a FileError."""
        cause, kind = "aborted", Fault.SYSTEM
        try:
            with self._scope:
                yield
                return
        except* OSError as group:
            error = group.exceptions[0]
            assert isinstance(error, OSError)
            cause, kind = str(error.strerror), fault_of(error)
        except* MemoryError:
            cause, kind = OUT_OF_MEMORY, Fault.MEMORY
        finally:
            self._snapshot.close()
        raise FileError(f"{path}: {cause}", kind, path)

    def _writer_for(self, order: WriteSnapshot) -> RdbWriter | CommandWriter:
        if order.as_commands:
            return CommandWriter(self._snapshot)
        settings = self._worker.context.shared.settings
        compress, checksum = settings.rdbcompression, settings.rdbchecksum
        return RdbWriter(self._snapshot, order.functions, compress, checksum)

    async def _fill(self, file: BinaryIO, order: WriteSnapshot) -> None:
        writer = self._writer_for(order)
        async with writing_behind(file.fileno(), order.path) as output:
            finished = False
            while not finished:
                await output.drain_to(_AHEAD_WHEN_BEHIND if self._snapshot.is_behind else _AHEAD)
                keys = writer.keys
                finished = self._encode_a_slice(writer, output)
                if finished and isinstance(writer, CommandWriter):
                    output.append(batch_header(b"", END_OF_BASE))
                if order.room and output.size > order.room:
                    message = "it would take over half of the server's free space"
                    raise OSError(errno.ENOSPC, message)
                self._publish_progress(writer.keys)
                await yield_to_turns(self._worker, writer.keys - keys)
        if isinstance(writer, RdbWriter):
            os.pwrite(file.fileno(), writer.header_patch, 0)
        await trio.to_thread.run_sync(os.fsync, file.fileno())

    def _encode_a_slice(self, writer: RdbWriter | CommandWriter, output: WriteBehind) -> bool:
        """True at the end of the snapshot."""
        began, enough = time.monotonic(), output.size + _MOST_PER_SLICE
        while (piece := writer.step()) is not None:
            output.append(piece)
            seconds = _SLICE_SECONDS_WHEN_BEHIND if self._snapshot.is_behind else _SLICE_SECONDS
            if output.size >= enough or time.monotonic() >= began + seconds:
                return False
        return True

    def _publish_progress(self, keys: int) -> None:
        self._worker.scoreboard.publish(self._worker.context.number, SAVED_KEYS, keys)

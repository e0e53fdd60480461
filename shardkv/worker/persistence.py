"""A worker's side of persistence: loading, switching logs, and writing snapshots."""

import contextlib
import gc
import os
from collections.abc import Awaitable, Callable
from functools import partial

from shardkv.engine.memory_limits import room_for
from shardkv.formats.aof.annotations import continuation_annotation
from shardkv.formats.aof.positions import Position
from shardkv.formats.errors import Fault
from shardkv.ipc.messages import BeginSnapshot, Import, Load, Loaded, Stage, Writes, WriteSnapshot
from shardkv.ipc.scoreboard import LOADED_BYTES
from shardkv.net.loop_driver import LoopDriver
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.files import OUT_OF_MEMORY, FileError, sync_path
from shardkv.persistence.last_holds import LastHolds
from shardkv.persistence.loader import Loader
from shardkv.runtime.bootstrap import process_name
from shardkv.runtime.free_memory import free_memory
from shardkv.runtime.slices import in_slices
from shardkv.store.database import DbStats
from shardkv.store.value import NEVER
from shardkv.worker.restore_job import Restoration
from shardkv.worker.snapshot_job import SnapshotJob
from shardkv.worker.worker import Worker

_LOAD_SLICE_SECONDS = 0.01
_KEPT_FREE = 0.75  # Plain values may take the rest of the memory that is free when a load begins.


class WorkerPersistence:
    def __init__(self, worker: Worker, loop_driver: LoopDriver) -> None:
        self._worker = worker
        self._loop_driver = loop_driver
        self._snapshot: SnapshotJob | None = None
        self._restoration: Restoration | None = None
        self._loaded_logs: list[str] = []
        self._positions: dict[bytes, Position] = {}

    async def load(self, order: Load | Import) -> Loaded:
        worker = self._worker
        loader = Loader(worker.context)
        publish_progress = partial(worker.scoreboard.publish, worker.context.number, LOADED_BYTES)
        publish_progress(0)
        if isinstance(order, Load):
            self._loaded_logs = order.logs
            steps = loader.load_shard(order)
        else:
            steps = loader.load_redis(order)
        # Under a limit, data that fits only when compressed would be evicted or refuse writes.
        if all(room_for(worker.context, db) == NEVER for db in worker.context.keyspace.owned):
            least_free = free_memory() * _KEPT_FREE
            steps = loader.plain_while(lambda: free_memory() > least_free, steps)
        try:
            with self._loop_driver.background_work():
                await in_slices(map(publish_progress, steps), _LOAD_SLICE_SECONDS)
        except MemoryError:
            loader.discard()
            raise FileError(
                f"{process_name(worker.context.number)} {OUT_OF_MEMORY} while loading", Fault.MEMORY
            ) from None
        worker.context.keyspace.ready.clear()
        worker.log_writer.last_holds = loader.last_holds
        # The positions in another worker's log say nothing about the dbs that this one has now.
        self._positions = {} if isinstance(order, Load) and order.is_foreign else loader.positions
        gc.freeze()
        return loader.result()

    def serve(self, truncate_to: dict[str, int], log: str | None) -> int:
        """Gives the count of changes so far, which are all in the files."""
        for path, size in truncate_to.items():
            os.truncate(path, size)
            sync_path(path)
        opening = b""
        for path in self._loaded_logs[:-1]:
            opening = _continuation_of(path, os.stat(path).st_size) or opening
        self._worker.log_writer.use_log(None if log is None else AppendLog(log, opening))
        self._worker.log_writer.finish_load()
        self._worker.status.set_loading(False)
        self._worker.replication.start(self._positions)
        self._worker.log_writer.commit()  # Unlogged dbs leave before any client can write to them.
        for db in self._worker.context.keyspace.owned:
            db.announce_reload()
            db.stats = DbStats()
        return self._worker.context.keyspace.journal.changes

    def switch_log(self, path: str | None) -> None:
        """Go on in a new log, or without one. If this raises, the old log is still in use."""
        writer = self._worker.log_writer
        old, opening = writer.log, b""
        writer.commit()
        if old is None:
            writer.last_holds = LastHolds()  # Every shard starts afresh when the log is turned on.
        else:
            # Once a sync has failed another proves nothing, and writes wait for the new base.
            finished = old.retry(not old.sync_failure)
            writer.review()
            if not finished and path is not None:
                raise FileError(f"{old.path}: {old.failure}", path=old.path)
            opening = _continuation_of(old.path, old.size) or old.opening
        new = None if path is None else AppendLog(path, opening)
        if new is not None and not new.append_notes(writer.last_holds.annotations()):
            with contextlib.closing(new):
                new.cut(0)  # A load accepts a torn tail only in the last log that is not empty.
            raise FileError(f"{new.path}: {new.failure}", path=new.path)
        writer.use_log(new)
        self._worker.replication.log_positions()
        writer.commit()

    def begin_snapshot(self, order: BeginSnapshot) -> int:
        self.abort_snapshot()
        if order.mark:
            self._worker.replicator.feed(Writes(*order.mark))
        keyspace = self._worker.context.keyspace
        if order.dbs is None:
            off = self._worker.context.shared.settings.unlogged_dbs()
            # A db that has been turned on belongs in the snapshot, even before it joins the log.
            left_out = self._worker.log_writer.membership.unlogged & off
            dbs = [db for db in keyspace.owned if db.index not in left_out]
        else:
            wanted = set(order.dbs)
            dbs = [db for db in keyspace.owned if db.index in wanted]
        self._snapshot = SnapshotJob(self._worker, dbs)
        return keyspace.journal.changes

    def write_snapshot(self, order: WriteSnapshot) -> Callable[[], Awaitable[None]]:
        """The task for the snapshot that was begun last, even if another begins before it runs."""
        job = self._snapshot
        assert job is not None
        fd = -1 if order.path else self._worker.control.take_descriptor()

        async def write() -> None:
            self._worker.log_writer.count_save(1)
            try:
                with self._loop_driver.background_work():
                    await (job.write(order) if order.path else job.write_backup(order, fd))
            finally:
                self._worker.log_writer.count_save(-1)

        return write

    def abort_snapshot(self) -> None:
        if self._snapshot is not None:
            self._snapshot.abort()

    def stage(self, order: Stage) -> Callable[[], Awaitable[None]]:
        fd = self._worker.control.take_descriptor()
        restoration = self._restoration = Restoration(self._worker, order, fd)
        return lambda: restoration.stage(self._loop_driver)

    def swap_stage(self) -> dict[bytes, int] | None:
        assert self._restoration is not None
        return self._restoration.swap()

    def drop_stage(self) -> None:
        if self._restoration is not None:
            self._restoration.drop()
            self._restoration = None


def _continuation_of(path: str, size: int) -> bytes:
    return continuation_annotation(os.path.basename(path), size) if size else b""

"""Restoring one db: stage it in slices, log the stage in slices, then swap it in at once."""

import logging
import os
from collections.abc import Iterator
from typing import BinaryIO

import trio
from librt.strings import BytesWriter

from shardkv.formats.aof.writer import CommandWriter
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.reader import RdbReader
from shardkv.formats.source import Source
from shardkv.ipc.messages import Stage
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.net.loop_driver import LoopDriver
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.files import lack_of_room
from shardkv.protocol.errors import INTERNAL, ReplyError
from shardkv.protocol.reply import write_command
from shardkv.runtime.slices import in_slices
from shardkv.store.database import Database
from shardkv.store.eviction import Evictor
from shardkv.store.snapshot import Snapshot
from shardkv.store.staging import STAGING_INDEX, new_staging_db, swap_in
from shardkv.store.value import NEVER
from shardkv.worker.worker import Worker

_log = logging.getLogger("shardkv")

_NOT_EMPTY = b"BUSYKEY The db is not empty."
_SLICE_SECONDS = 0.001
_MOST_DBS_NAMED = 16


class Restoration:
    """Its methods raise ReplyError. Until `swap` has returned, the db is as it was."""

    def __init__(self, worker: Worker, order: Stage, fd: int) -> None:
        self._worker = worker
        self._order = order
        self._fd = fd
        self._db = worker.context.keyspace.database(order.db)
        self._staging = new_staging_db(worker.context.keyspace, self._db)
        self._evictor = Evictor(self._staging)
        policy = worker.context.eviction.evictor_of(self._db).policy
        self._evictor.configure(worker.context.shared.settings, policy)
        self._log = self._present_log()
        self._is_streamed = worker.context.keyspace.journal.wants(order.db)
        self._scope = trio.CancelScope()
        self._dbs_in_file: set[int] = set()
        self._expired = 0
        self._publish_progress(0)

    async def stage(self, loop_driver: LoopDriver) -> None:
        with self._scope, loop_driver.background_work():
            try:
                if self._fd < 0:
                    raise ReplyError(b"ERR The worker has too many open files")
                with open(self._fd, "rb", buffering=0) as file:
                    await trio.lowlevel.checkpoint()
                    self._require_vacancy()
                    file.seek(0)  # an interrupted attempt has moved the shared offset
                    await in_slices(self._load(file), _SLICE_SECONDS)
                if self._log is not None:
                    room = (self._log.path, self._log.size, 2 * self._staging.used_memory() + 1)
                    if cause := await trio.to_thread.run_sync(lack_of_room, *room):
                        raise ReplyError(b"ERR The log has no room for the db: " + cause.encode())
                if self._is_streamed:
                    # A restore that was dropped meanwhile must not log among its successor's.
                    await trio.lowlevel.checkpoint()
                    await in_slices(self._write_to_log(), _SLICE_SECONDS)
                return
            except FormatError as error:
                raise ReplyError(b"ERR Bad RDB file: " + os.fsencode(str(error))) from None
            except OSError as error:
                raise ReplyError(f"ERR Cannot read the upload: {error.strerror}".encode()) from None
            except MemoryError:
                self._staging.clear(at_once=True)  # Clients need the room.
                raise ReplyError(
                    b"OOM The worker ran out of memory. The db is as it was."
                ) from None
            except ReplyError:
                raise
            except Exception:
                _log.exception("a restore failed unexpectedly")
                raise ReplyError(INTERNAL) from None
        raise ReplyError(b"ERR The restore was aborted")

    def swap(self) -> dict[bytes, int] | None:
        """None while writes are paused."""
        worker = self._worker
        worker.catch_up()
        if worker.context.keyspace.execution.paused:
            return None
        self._require_vacancy()
        if self._excess() > 0 and not self._evictor.can_evict():
            raise self._too_large()
        if refusal := worker.context.conditions.refusal_for(self._db.index):
            raise ReplyError(refusal)
        self._append(_encoded(b"RESTOREDB", b"COMMIT", b"%d" % self._db.index), sync=True)
        swap_in(worker.context.keyspace, self._staging, self._db)
        worker.status.publish()
        evicted = self._staging.stats.evicted
        return {b"keys": self._db.size(), b"expired": self._expired, b"evicted": evicted}

    def drop(self) -> None:
        self._scope.cancel()
        self._staging.flush()

    # Loading

    def _load(self, file: BinaryIO) -> Iterator[None]:
        source = Source(file.read, os.fstat(file.fileno()).st_size)
        reader = RdbReader(source, self._stage_for, self._worker.context.keyspace.execution.now)
        reader.only_keys = True
        more = True
        while more:
            more = reader.step()
            self._publish_progress(
                source.position * (50 if self._is_streamed else 100) // source.size
            )
            yield
            yield from self._make_room()
        self._expired = reader.expired
        wanted = self._wanted_db()
        # A file with no keys at all is the backup of an empty db.
        if self._dbs_in_file and wanted not in self._dbs_in_file:
            others = b", ".join(b"%d" % db for db in sorted(self._dbs_in_file))
            raise ReplyError(b"NODB The file has no db %d; it has db %b." % (wanted, others))

    def _wanted_db(self) -> int:
        return self._order.db if self._order.from_db is None else self._order.from_db

    def _stage_for(self, index: int) -> Database | None:
        wanted = index == self._wanted_db()
        if wanted or len(self._dbs_in_file) < _MOST_DBS_NAMED:
            self._dbs_in_file.add(index)
        return self._staging if wanted else None

    def _require_vacancy(self) -> None:
        if self._db.size() and not self._order.replace:
            raise ReplyError(_NOT_EMPTY)

    # Memory

    def _make_room(self) -> Iterator[None]:
        while self._excess() > 0:
            if not self._evictor.can_evict():
                raise self._too_large()
            self._evictor.nominate()
            self._evictor.evict_nominee()
            yield

    def _excess(self) -> int:
        """Over the room in the db's budget, or what `maxmemory` leaves it after all eviction."""
        worker = self._worker
        settings = worker.context.shared.settings
        budget = worker.context.eviction.budget_of(self._db.index)
        limit = NEVER if budget is None else max(self._db.used_memory() - budget.excess(), 0)
        if settings.maxmemory:
            fixed = worker.peers.memory() - worker.peers.evictable()[0]
            fixed += worker.context.eviction.fixed_beside(self._db)
            limit = min(limit, max(settings.maxmemory - fixed, 0))
        return self._staging.used_memory() - limit

    def _too_large(self) -> ReplyError:
        words = b"OOM The data does not fit in db %d under db-maxmemory and maxmemory."
        return ReplyError(words % self._db.index)

    # The log

    def _write_to_log(self) -> Iterator[None]:
        self._append(_encoded(b"RESTOREDB", b"BEGIN", b"%d" % self._db.index), sync=False)
        self._staging.index = STAGING_INDEX
        select = _encoded(b"SELECT", b"%d" % STAGING_INDEX)
        snapshot = Snapshot([self._staging])
        try:
            writer = CommandWriter(snapshot)
            while (batch := writer.step()) is not None:
                if batch:
                    self._append(select + batch.partition(b"\n")[2], sync=False)
                self._publish_progress(50 + 50 * writer.keys // max(self._staging.size(), 1))
                yield
        finally:
            snapshot.close()

    def _append(self, commands: bytes, sync: bool) -> None:
        worker, index = self._worker, self._db.index
        worker.log_writer.commit()  # The db may be about to join or leave the log.
        if not worker.context.keyspace.journal.wants(index):
            self._is_streamed = False  # The stream now lacks a part.
            return  # The supervisor takes a snapshot instead, unless the db is never on disk.
        if not self._is_streamed or self._present_log() is not self._log:
            raise ReplyError(b"ERR The log was replaced during the restore")
        worker.log_writer.commit_encoded(index, commands, sync)

    def _present_log(self) -> AppendLog | None:
        log_writer = self._worker.log_writer
        return None if self._db.index in log_writer.membership.unlogged else log_writer.log

    def _publish_progress(self, percent: int) -> None:
        self._worker.scoreboard.publish(self._worker.context.number, RESTORE_PROGRESS, percent)


def _encoded(name: bytes, *args: bytes) -> bytes:
    out = BytesWriter()
    write_command(out, name, list(args))
    return out.getvalue()

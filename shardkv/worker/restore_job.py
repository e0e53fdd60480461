"""Restoring a db or a tenant: stage the dbs in slices, log them in slices, then swap them in.

The swap of all the dbs is one batch of the log, so a crash leaves all of them or none.
"""

import logging
import os
from collections.abc import Iterator
from typing import BinaryIO

import trio

from shardkv.config.tenant import HOST
from shardkv.engine.roles import READ_ONLY
from shardkv.formats.aof.writer import CommandWriter
from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.rdb.reader import RdbReader
from shardkv.ipc.messages import Stage
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.net.loop_driver import LoopDriver
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.files import FileError, lack_of_room
from shardkv.persistence.nameless_files import source_of_descriptor
from shardkv.protocol.errors import INTERNAL, LOADING, TENANT_DELETED, ReplyError
from shardkv.protocol.reply import encode_command
from shardkv.runtime.slices import in_slices
from shardkv.store.database import Database
from shardkv.store.eviction import Budget, Evictor
from shardkv.store.snapshot import Snapshot
from shardkv.store.staging import STAGING_INDEX, new_staging_db, swap_in
from shardkv.worker.worker import Worker

_log = logging.getLogger("shardkv")

_SLICE_SECONDS = 0.001
_MOST_DBS_NAMED = 16


class Restoration:
    """Its methods raise ReplyError. Until `swap` has returned, the dbs are as they were."""

    def __init__(self, worker: Worker, order: Stage, fd: int) -> None:
        keyspace = worker.context.keyspace
        self._worker = worker
        self._order = order
        self._fd = fd
        self._is_sync = order.scope is not None  # The file is a master's snapshot.
        self._namespace = worker.context.namespaces.of(order.tenant)
        self._what = b"tenant" if order.is_whole else b"db"
        self._dbs = [keyspace.database(index) for index in order.sources]
        self._filled_by = {order.sources[db.index]: db for db in self._dbs}
        # By db, for those that have keys in the file. Each evictor's db is the staging db.
        self._stages: dict[int, Evictor] = {}
        # The dbs whose stages go to the change stream, each with the log that it had at first.
        self._streamed = {
            index: self._log_of(index) for index in order.sources if keyspace.journal.logs(index)
        }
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
                    await in_slices(self._load(file), _SLICE_SECONDS)
                if log := next(filter(None, self._streamed.values()), None):
                    size = sum(stage.db.plain_size() for stage in self._stages.values())
                    room = (log.path, log.size, 2 * size + 1)
                    if cause := await trio.to_thread.run_sync(lack_of_room, *room):
                        lack = b"ERR The log has no room for the %b: %b"
                        raise ReplyError(lack % (self._what, cause.encode()))
                if self._streamed:
                    # A restore that was dropped meanwhile must not log among its successor's.
                    await trio.lowlevel.checkpoint()
                    await in_slices(self._write_to_log(), _SLICE_SECONDS)
                return
            except FormatError as error:
                if self._is_sync:
                    raise FileError(str(error), error.kind) from None
                raise ReplyError(b"ERR Bad RDB file: " + os.fsencode(str(error))) from None
            except OSError as error:
                raise ReplyError(f"ERR Cannot read the upload: {error.strerror}".encode()) from None
            except MemoryError:
                for stage in self._stages.values():
                    stage.db.clear(at_once=True)  # Clients need the room.
                raise ReplyError(
                    b"OOM The worker ran out of memory. The %b is as it was." % self._what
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
        is_paused = worker.context.keyspace.execution.paused
        if (is_paused or any(db.is_paused for db in self._dbs)) and not self._is_sync:
            return None
        self._require_vacancy()
        for stages, room in self._limits():
            if _excess(stages, room) > 0 and not any(stage.can_evict() for stage in stages):
                raise self._too_large()
        for db in self._dbs:
            if refusal := worker.context.conditions.refusal_for(db.index):
                raise ReplyError(refusal)
        changed = [db for db in self._dbs if db.index in self._stages or db.size()]
        commits = self._for_log({db.index: self._commit_of(db.index) for db in changed})
        if self._is_sync:  # The hold logs these, with the other workers' parts.
            for index, encoded in commits.items():
                worker.context.keyspace.journal.record_encoded(index, encoded)
        elif commits:
            worker.log_writer.commit_encoded(commits, sync=True)
        worker.replication.before_swap([db.index for db in self._dbs], self._order.scope)
        for db in changed:
            swap_in(worker.context.keyspace, self._stage_of(db).db, db)
        worker.status.publish()
        return {
            b"keys": sum(db.size() for db in changed),
            b"expired": self._expired,
            b"evicted": sum(stage.db.stats.evicted for stage in self._stages.values()),
        }

    def drop(self) -> None:
        self._scope.cancel()
        for stage in self._stages.values():
            stage.db.flush()

    # Loading

    def _load(self, file: BinaryIO) -> Iterator[None]:
        source = source_of_descriptor(file.fileno())
        now = 0 if self._is_sync else self._worker.context.keyspace.execution.now
        reader = RdbReader(source, self._stage_for, now)
        reader.only_keys = not self._is_sync
        more = True
        while more:
            more = reader.step()
            self._publish_progress(source.position * (50 if self._streamed else 100) // source.size)
            yield
            yield from self._make_room()
        self._expired = reader.expired
        # A file with no keys at all is the backup of an empty db.
        if self._dbs_in_file and not self._stages:
            (wanted,) = self._filled_by
            others = b", ".join(b"%d" % db for db in sorted(self._dbs_in_file))
            raise ReplyError(b"NODB The file has no db %d; it has db %b." % (wanted, others))

    def _stage_for(self, index: int) -> Database | None:
        numbers = self._order.numbers
        number = index if numbers is None else numbers.get(index)
        if number is None and self._is_sync:
            lack = "which is beyond `databases` here, or is a tenant's"
            raise FormatError(f"has db {index}, {lack}", Fault.TOO_FEW_DATABASES)
        if number is None:
            return None  # It is the host's, or another tenant's.
        db = self._filled_by.get(number)
        if db is not None:
            return self._stage_of(db).db
        if self._order.is_whole:
            beyond = b"ERR The file has db %d, but the tenant's `databases` is %d."
            raise ReplyError(beyond % (number, len(self._dbs)))
        if not self._is_sync and len(self._dbs_in_file) < _MOST_DBS_NAMED:
            self._dbs_in_file.add(number)
        return None

    def _stage_of(self, db: Database) -> Evictor:
        if db.index not in self._stages:
            context = self._worker.context
            stage = self._stages[db.index] = Evictor(new_staging_db(context.keyspace, db))
            stage.configure(context.shared.settings, context.eviction.evictor_of(db).policy)
        return self._stages[db.index]

    def _require_vacancy(self) -> None:
        """The dbs may also have changed hands since the restore was asked for."""
        numbers = self._namespace.dbs
        for db in [] if self._is_sync else self._dbs:
            if db.is_replica:
                raise ReplyError(READ_ONLY)
            if db.tenant != self._order.tenant:
                refusal = numbers.refusal(db.index) if db.index in numbers.given_away else LOADING
                raise ReplyError(refusal if self._order.tenant == HOST else TENANT_DELETED)
            if db.size() and not self._order.replace:
                raise ReplyError(b"BUSYKEY The %b is not empty." % self._what)

    # Memory

    def _make_room(self) -> Iterator[None]:
        for stages, room in self._limits():
            while _excess(stages, room) > 0:
                able = [stage for stage in stages if stage.can_evict()]
                if not able:
                    for stage in stages:  # The first keys were loaded before it had a dictionary.
                        yield from stage.db.compress_all()
                    if _excess(stages, room) > 0:
                        raise self._too_large()
                    break
                # Keys that have just been loaded rank alike, so the dbs shrink evenly instead.
                largest = max(able, key=lambda stage: stage.db.used_memory())
                largest.nominate()
                largest.evict_nominee()
                yield

    def _limits(self) -> Iterator[tuple[list[Evictor], int]]:
        """The stages under each budget, and those under `maxmemory`, with the bytes left to them.

        What the dbs hold now counts as free, and so does all that `maxmemory` could evict.
        """
        if self._is_sync:
            return
        worker = self._worker
        eviction = worker.context.eviction
        groups: dict[Budget | None, list[Database]] = {}
        for db in self._dbs:
            groups.setdefault(eviction.budget_of(db.index), []).append(db)
        for budget, dbs in groups.items():
            if budget is not None:
                room = sum(db.used_memory() for db in dbs) - budget.excess()
                if budget is self._namespace.budget:
                    room -= self._order.code_growth
                yield [self._stages[db.index] for db in dbs if db.index in self._stages], room
        if limit := worker.context.shared.settings.maxmemory:
            first, *others = self._dbs
            fixed = worker.peers.memory() - worker.peers.evictable()[0]
            fixed += eviction.fixed_beside(first)
            fixed -= sum(db.counted for db in others if not eviction.evictor_of(db).evictable)
            yield list(self._stages.values()), limit - fixed

    def _too_large(self) -> ReplyError:
        if self._order.tenant == HOST:
            words = b"OOM The data does not fit in db %d under db-maxmemory and maxmemory."
            return ReplyError(words % self._dbs[0].index)
        self._namespace.note_refusal(b"maxmemory", "refusing a restore")
        return ReplyError(
            b"OOM The data does not fit under the tenant's or the server's maxmemory."
        )

    # The log

    def _write_to_log(self) -> Iterator[None]:
        stages = {index: each.db for index, each in self._stages.items() if index in self._streamed}
        select = encode_command(b"SELECT", b"%d" % STAGING_INDEX)
        total, done = max(sum(stage.size() for stage in stages.values()), 1), 0
        for position, (index, stage) in enumerate(stages.items()):
            opening = encode_command(b"RESTOREDB", b"NEXT" if position else b"BEGIN", b"%d" % index)
            self._append({index: opening}, sync=False)
            stage.index = STAGING_INDEX
            snapshot = Snapshot([stage])
            try:
                writer = CommandWriter(snapshot)
                while (batch := writer.step()) is not None:
                    if batch:
                        self._append({index: select + batch.partition(b"\n")[2]}, sync=False)
                    self._publish_progress(50 + 50 * (done + writer.keys) // total)
                    yield
            finally:
                snapshot.close()
            done += stage.size()

    def _commit_of(self, index: int) -> bytes:
        if index in self._stages:
            return encode_command(b"RESTOREDB", b"COMMIT", b"%d" % index)
        return encode_command(b"SELECT", b"%d" % index) + encode_command(b"FLUSHDB")

    def _append(self, commands: dict[int, bytes], sync: bool) -> None:
        """Publish each db's commands, as one batch."""
        if wanted := self._for_log(commands):
            self._worker.log_writer.commit_encoded(wanted, sync)

    def _for_log(self, commands: dict[int, bytes]) -> dict[int, bytes]:
        worker = self._worker
        worker.log_writer.commit()  # A db may be about to join or leave the log.
        wanted = {}
        for index, encoded in commands.items():
            if not worker.context.keyspace.journal.logs(index):
                # The stream now lacks a part. The supervisor takes a snapshot instead, unless the
                # db is never on disk.
                self._streamed.pop(index, None)
            elif index not in self._streamed or self._streamed[index] is not self._log_of(index):
                raise ReplyError(b"ERR The log was replaced during the restore")
            else:
                wanted[index] = encoded
        return wanted

    def _log_of(self, index: int) -> AppendLog | None:
        log_writer = self._worker.log_writer
        return None if index in log_writer.membership.unlogged else log_writer.log

    def _publish_progress(self, percent: int) -> None:
        self._worker.scoreboard.publish(self._worker.context.number, RESTORE_PROGRESS, percent)


def _excess(stages: list[Evictor], room: int) -> int:
    return sum(stage.db.used_memory() for stage in stages) - max(room, 0)

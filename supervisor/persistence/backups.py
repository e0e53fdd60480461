"""The jobs behind a backup and a restore. Those of one db need only its worker."""

import contextlib
import logging
import os
import shutil
import tempfile
from functools import partial
from typing import BinaryIO

import trio

from shardkv.formats.rdb.writer import JoinedRdb, join_rdbs
from shardkv.ipc.messages import Stage, SwapStage
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.persistence.loader import open_source
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.snapshot_set import begin_part, write_set

_log = logging.getLogger("shardkv")

_PAUSE_GLANCE = 0.05  # A swap that CLIENT PAUSE delays is tried again after so many seconds.


class Backups:
    """Its methods raise ReplyError or OSError."""

    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory, saves: Saves) -> None:
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saves = saves

    async def take(self, db: int | None, files: contextlib.ExitStack) -> JoinedRdb:
        """Back up one db, or with None all of them.

        The files are unlinked, and stay readable through the descriptors that `files` keeps open.
        """
        if db is not None and self._is_unlogged(db):
            raise ReplyError(b"ERR The db has db-appendfsync off, and a backup is made on disk")
        await self._directory.attach()
        if db is not None:
            worker = self._fleet.placement[db]
            return await self._saves.on_worker(worker, partial(self._take_db, db, files))
        async with self._saves.exclusively() as jobs:
            with self._directory.temporary_name() as name:
                instant = await jobs.write_all(name)
                # A worker that is newer than the instant has written no file.
                return _joined(self._directory.files(name)[: len(instant.changes)], files)

    async def spool(self, size: int) -> BinaryIO:
        """Make a file for an upload. It has no name, so no crash can leave it behind."""
        await self._directory.attach()
        if size > shutil.disk_usage(self._directory.path).free // 2:
            raise ReplyError(b"ERR The file would take over half of the server's free disk space")
        return tempfile.TemporaryFile(dir=self._directory.path)

    async def restore(
        self, db: int, file: BinaryIO, from_db: int | None, replace: bool
    ) -> dict[bytes, int]:
        worker = self._fleet.placement[db]

        async def stage_and_swap() -> tuple[dict[bytes, int], bool]:
            (child,) = self._fleet.ready_workers([worker])
            copy = os.dup(file.fileno())
            await child.request(Stage, db, from_db, replace, descriptor=copy).value()
            await self._directory.sync_logs(worker)  # The swap then has little left to sync.
            return await self._swap(worker)

        counts, logged = await self._saves.on_worker(worker, stage_and_swap)
        _log.info("db %d was restored, with %d keys", db, counts[b"keys"])
        if not logged and self._keeps_files() and not self._is_unlogged(db):
            try:
                await self._saves.save_in_turn()
            except ReplyError as error:
                cause = error.text.removeprefix(b"ERR ")
                raise ReplyError(b"ERR The db is restored, but not saved: " + cause) from None
        return counts

    def progress(self, db: int) -> int:
        """How far the db's running restore has come, in percent."""
        return self._fleet.scoreboard.stat(self._fleet.placement[db], RESTORE_PROGRESS)

    async def _take_db(self, db: int, files: contextlib.ExitStack) -> JoinedRdb:
        worker = self._fleet.placement[db]
        with self._directory.temporary_name() as name:
            async with self._holds.stopped([worker]) as hold:
                (child,) = hold.stops
                part = begin_part(child, dbs=[db])
            await write_set(self._directory, name, [part], {})
            return _joined([self._directory.file(worker, name)], files)

    async def _swap(self, worker: int) -> tuple[dict[bytes, int], bool]:
        """Swap in the staged db. Returns its counts, and whether the log made that durable."""
        while True:
            async with self._holds.stopped([worker]) as hold:
                (child,) = hold.stops
                with trio.CancelScope(shield=True):  # A paused worker answers at once.
                    counts = await child.request(SwapStage).value()
                if counts is not None:
                    return counts, self._holds.commits.log.is_authoritative
            await trio.sleep(_PAUSE_GLANCE)

    def _is_unlogged(self, db: int) -> bool:
        return db in self._fleet.shared.settings.unlogged_dbs()

    def _keeps_files(self) -> bool:
        settings = self._fleet.shared.settings
        return bool(settings.save or settings.appendonly or self._directory.manifest.has_files())


def _joined(paths: list[str], files: contextlib.ExitStack) -> JoinedRdb:
    return join_rdbs([files.enter_context(open_source(path)) for path in paths])

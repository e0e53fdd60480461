"""Making a directory fit the settings: a new one, one left by Redis, or another placement."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

import trio

from shardkv.ipc.messages import BeginSnapshot, Import, Load, Loaded, Start, WriteSnapshot
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.protocol.errors import ReplyError
from shardkv.scripting.source import library_name
from shardkv_supervisor.children.child import DIED, Child, all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.load_errors import redis_file_refused
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.progress import LoadPhase, Progress
from shardkv_supervisor.persistence.redis_files import RedisFiles, files_of

_log = logging.getLogger("shardkv")


class Conversion:
    def __init__(self, directory: DataDirectory, fleet: Fleet, progress: Progress) -> None:
        # A read-only directory cannot be converted, so workers pick their dbs out of its files.
        self.load_in_place: Callable[[list[Child]], Awaitable[list[Loaded]]] | None = None
        self._directory = directory
        self._settings = fleet.shared.settings
        self._scoreboard = fleet.scoreboard
        self._progress = progress
        self._wanted = Manifest(len(fleet.workers), fleet.placement)

    async def run(self, workers: list[Child]) -> list[Loaded] | None:
        """Afterwards each db's data is in the shard that the settings give it to.

        If that has left the workers with the data, it gives what each has loaded.
        """
        directory = self._directory
        if not directory.is_attached and not directory.is_read_only:
            directory.manifest = replace(self._wanted, pristine=True, redis_files={})
            return None
        is_new = not directory.read_manifest() or directory.manifest.importing
        old = directory.manifest
        found = await RedisFiles.find(self._settings)
        foreign = found.foreign(old)
        recorded = found.recorded_in(old)
        wanted = self._wanted = replace(
            self._wanted, redis_files=recorded.redis_files, published=recorded.published
        )
        if foreign and (is_new or directory.never_held_data()):
            source = found.choose(foreign)
            for other in foreign[1:]:
                _log.warning("%s is not imported, since %s comes first", other, source)
            return await self._import(source, workers)
        found.refuse_news(old)
        if foreign:
            names = " and ".join(map(str, foreign))
            _log.info("not importing %s: this directory has a data set of its own", names)
        if is_new:
            await directory.commit(lambda _: replace(wanted, pristine=True))
        elif (
            old.workers != wanted.workers or old.placement != wanted.placement[: len(old.placement)]
        ):
            if directory.is_read_only:
                self.load_in_place = self._pick_from_shards
            else:
                await self._reshard(old)
        else:
            directory.manifest = recorded  # it is committed once every shard has been found sound
        return None

    async def _import(self, source: Path, workers: list[Child]) -> list[Loaded] | None:
        """Each worker can pick its dbs out of a snapshot. A log's commands may span them."""
        is_snapshot = source.is_file() and source.name == self._settings.dbfilename
        if self._directory.is_read_only:
            self.load_in_place = partial(self._read, self._scoreboard, source, is_snapshot)
            results = await self.load_in_place(workers)
            self._directory.manifest = self._imported(results)
            return results
        if is_snapshot:
            results = await self._read(self._scoreboard, source, True, workers)
            await self._write_import(workers, results)
            return results
        async with self._converter(0) as (converter, scoreboard):
            results = await self._read(scoreboard, source, False, [converter])
            await self._write_import([converter], results)
        return None

    async def _read(
        self, scoreboard: Scoreboard, source: Path, is_snapshot: bool, readers: list[Child]
    ) -> list[Loaded]:
        directory = self._directory
        paths = list(map(str, files_of(source, self._settings)))
        _log.info("importing %s", ", ".join(paths))
        size = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        sizes = {reader.number: size for reader in readers}
        try:
            return await self._progress.follow(
                LoadPhase(f"importing {source.name}", scoreboard, sizes, len(readers)),
                [reader.request(Import, paths, is_snapshot) for reader in readers],
            )
        except ReplyError as error:
            if error.text == DIED:
                raise
            raise redis_file_refused(os.fsdecode(error.text), directory.path) from None

    async def _write_import(self, writers: list[Child], results: list[Loaded]) -> None:
        # Shard files without a manifest would refuse the next start.
        await self._directory.commit(lambda _: replace(self._wanted, importing=True))
        await self._write_shards(writers, self._imported(results))

    def _imported(self, results: list[Loaded]) -> Manifest:
        libraries = {library_name(code): code for code in results[0].functions}
        return self._wanted.with_functions(libraries)

    async def _pick_from_shards(self, workers: list[Child]) -> list[Loaded]:
        directory = self._directory
        for shard in range(directory.manifest.workers):
            sizes = {worker.number: directory.load_size(shard) for worker in workers}
            order = directory.load_order(shard, False)
            results = await self._progress.follow(
                LoadPhase(f"loading shard-{shard}", self._scoreboard, sizes, len(workers)),
                [worker.request(Load, *order, True) for worker in workers],
            )
        return results

    async def _reshard(self, old: Manifest) -> None:
        directory = self._directory
        _log.info("converting the files of %d workers to the new placement", old.workers)
        async with self._converter(len(old.placement)) as (converter, scoreboard):
            for shard in range(old.workers):
                reading = LoadPhase(
                    f"converting shard-{shard}", scoreboard, {0: directory.load_size(shard)}
                )
                request = converter.request(Load, *directory.load_order(shard, True))
                (loaded,) = await self._progress.follow(reading, [request])
            databases, highest = self._settings.databases, max(loaded.keys, default=0)
            if highest >= databases:
                raise FatalError(
                    f"{directory.file(old.placement[highest], '')} holds data in db {highest},"
                    f" beyond `databases {databases}`. Nothing was changed."
                    f" Start with --databases {highest + 1} or more."
                )
            pristine = directory.never_held_data()
            await self._write_shards(
                [converter], replace(self._wanted, functions=old.functions, pristine=pristine)
            )

    @contextlib.asynccontextmanager
    async def _converter(self, old_databases: int) -> AsyncIterator[tuple[Child, Scoreboard]]:
        """A worker that owns every db, and serves nobody."""
        databases = max(self._settings.databases, old_databases)
        scoreboard = Scoreboard(1)
        child = Child(0, scoreboard, [self._directory.lock])
        fields = asdict(replace(self._settings, databases=databases))
        async with trio.open_nursery() as nursery:
            nursery.start_soon(child.converse, lambda child, message: None)
            await child.request(Start, 0, [0] * databases, fields, []).value()
            yield child, scoreboard
            nursery.cancel_scope.cancel()

    async def _write_shards(self, writers: list[Child], manifest: Manifest) -> None:
        """By their own workers together, or by one converter in turn."""
        directory = self._directory
        name = f"dump-{directory.new_generation()}.rdb"
        await directory.make_shard_directories(manifest.workers)
        writes = []
        for shard in range(manifest.workers):
            path = directory.file(shard, name)
            _log.info("writing %s", path)
            dbs = [db for db, worker in enumerate(manifest.placement) if worker == shard]
            functions = [] if shard else list(manifest.libraries().values())
            writer = writers[shard % len(writers)]
            await writer.request(BeginSnapshot, dbs).value()
            writes.append(writer.request(WriteSnapshot, path, False, functions))
            if len(writes) == len(writers):
                await all_values(writes)
                writes = []
        await directory.commit(lambda _: replace(manifest, snapshot=name))

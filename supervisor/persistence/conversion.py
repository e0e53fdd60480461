"""Making a directory fit the settings: a new one, one left by Redis, or another placement."""

import contextlib
import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial
from itertools import zip_longest
from pathlib import Path

import trio

from shardkv.config.layout import UNUSED
from shardkv.ipc.messages import Import, Loaded
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.persistence.files import FileError, as_file_error, sync_path
from shardkv.protocol.errors import DIED, ReplyError
from shardkv.scripting.source import library_name
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.load_errors import redis_file_refused
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.progress import LoadPhase, Progress
from shardkv_supervisor.persistence.redis_files import RedisFiles, files_of
from shardkv_supervisor.persistence.snapshot_set import begin_part, converter, join_files, write_set
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_in

_log = logging.getLogger("shardkv")


class Conversion:
    def __init__(self, directory: DataDirectory, fleet: Fleet, progress: Progress) -> None:
        # A read-only directory cannot be converted, so workers pick their dbs out of its files.
        self.load_in_place: Callable[[list[Child]], Awaitable[list[Loaded]]] | None = None
        self._directory = directory
        self._settings = fleet.shared.settings
        self._scoreboard = fleet.scoreboard
        self._progress = progress
        self._layout = fleet.layout
        self._records: dict[str, TenantRecord] = {}  # The tenants in the file that is imported.
        self._unfinished: dict[str, int] = {}  # Old logs, and where what did not count begins.
        self._wanted = replace(
            Manifest.empty(len(fleet.workers), []),
            tenant_functions=directory.manifest.tenant_functions,
        ).with_layout(fleet.layout)

    async def run(self, workers: list[Child]) -> list[Loaded] | None:
        """Afterwards each db's data is in the shard that the settings give it to.

        If that has left the workers with the data, it gives what each has loaded.
        """
        directory = self._directory
        if not directory.is_attached and not directory.is_read_only:
            directory.manifest = replace(self._wanted, pristine=True, redis_files={})
            return None
        is_new = not directory.read_manifest() or directory.manifest.importing
        old = directory.manifest = directory.manifest.as_saved()
        found = await RedisFiles.find(self._settings)
        foreign = found.foreign(old)
        recorded = found.recorded_in(old)
        wanted = self._wanted = replace(
            self._wanted, redis_files=recorded.redis_files, published=recorded.published
        )
        if foreign and directory.may_import():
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
        elif not _fits(old, wanted):
            if directory.is_read_only:
                self.load_in_place = self._pick_from_shards
            else:
                await self._reshard(old)
        else:
            # Recovery commits it, with any new shards, once every shard is found sound.
            directory.manifest = recorded
        return None

    async def _import(self, source: Path, workers: list[Child]) -> list[Loaded] | None:
        """Import Redis's files.

        Each worker can pick its own dbs out of a snapshot. A log's commands may span the workers'
        dbs, so one extra process replays it.
        """
        is_snapshot = source.is_file() and source.name == self._settings.dbfilename
        if is_snapshot:
            self._records = self._tenants_in(source)
        if self._directory.is_read_only:
            self.load_in_place = partial(self._read, self._scoreboard, source, is_snapshot)
            results = await self.load_in_place(workers)
            self._directory.manifest = self._imported(results)
            return results
        if is_snapshot:
            results = await self._read(self._scoreboard, source, True, workers)
            await self._write_import(workers, results)
            return results
        async with converter(self._directory, self._settings) as (child, scoreboard):
            results = await self._read(scoreboard, source, False, [child])
            await self._write_import([child], results)
        return None

    def _tenants_in(self, snapshot: Path) -> dict[str, TenantRecord]:
        try:
            records = records_in(snapshot)
        except FileError as error:
            raise redis_file_refused(error, self._directory.path) from None
        for name, record in records.items():
            tenant = self._layout.tenants.get(name)
            if tenant is None or tenant.dbs[: len(record.dbs)] != record.dbs:
                raise FatalError(f"{snapshot} changed during the start. Start again.")
        return records

    def _dbs_to_fill(self) -> list[int]:
        """A tenant gets the dbs that the file records as its own, or that it has taken over."""
        tenants = self._layout.tenants.values()
        taken_over = {int(db) for each in tenants for db in each.text("dbs").split(",") if db}
        allotted = {db for each in tenants for db in each.dbs} - taken_over
        recorded = {db for record in self._records.values() for db in record.dbs}
        return sorted(set(range(self._settings.databases)) - allotted | taken_over | recorded)

    async def _read(
        self, scoreboard: Scoreboard, source: Path, is_snapshot: bool, readers: list[Child]
    ) -> list[Loaded]:
        directory = self._directory
        paths = list(map(str, files_of(source, self._settings)))
        _log.info("importing %s", ", ".join(paths))
        size = sum(os.path.getsize(path) for path in paths if os.path.exists(path))
        sizes = {reader.number: size for reader in readers}
        dbs = self._dbs_to_fill()
        try:
            return await self._progress.follow(
                LoadPhase(f"importing {source.name}", scoreboard, sizes, len(readers)),
                [reader.request(Import, paths, is_snapshot, dbs) for reader in readers],
            )
        except ReplyError as error:
            if error.text == DIED:
                raise
            raise redis_file_refused(as_file_error(error), directory.path) from None

    async def _write_import(self, writers: list[Child], results: list[Loaded]) -> None:
        # If the import is killed, shard files without a manifest would refuse the next start.
        await self._directory.commit(lambda _: replace(self._wanted, importing=True))
        await self._write_shards(writers, self._imported(results))

    def _imported(self, results: list[Loaded]) -> Manifest:
        manifest = self._wanted
        codes = {name: record.libraries for name, record in self._records.items()}
        for tenant, each in (codes | {"": results[0].functions}).items():
            manifest = manifest.with_functions({library_name(code): code for code in each}, tenant)
        return manifest

    async def _pick_from_shards(self, workers: list[Child]) -> list[Loaded]:
        directory = self._directory
        for shard in range(directory.manifest.workers):
            sizes = {worker.number: directory.load_size(shard) for worker in workers}
            order = directory.load_order(shard, False)._replace(is_foreign=True)
            results = await self._progress.follow(
                LoadPhase(f"loading shard-{shard}", self._scoreboard, sizes, len(workers)),
                [worker.ask(order) for worker in workers],
            )
        return results

    async def _reshard(self, old: Manifest) -> None:
        """Split each old shard into parts, and join the parts that belong to each new shard.

        Only one old shard is in memory at a time, which is no more than its worker needed.
        """
        directory, wanted = self._directory, replace(self._wanted, timeline=old.timeline)
        _log.info("converting the files of %d workers to the new placement", old.workers)
        with contextlib.ExitStack() as cleanup:
            names = [cleanup.enter_context(directory.temporary_name("part")) for _ in wanted.shards]
            parts: list[list[str]] = [[] for _ in wanted.shards]
            for shard in range(old.workers):
                for target in await self._split(shard, names):
                    parts[target].append(directory.file(shard, names[target]))
            await directory.make_shard_directories(wanted.workers)
            name = f"dump-{directory.new_generation()}.rdb"
            for target, paths in enumerate(parts):
                _log.info("writing %s", directory.file(target, name))
                await trio.to_thread.run_sync(join_files, paths, directory.file(target, name))
                for path in paths:
                    await trio.to_thread.run_sync(os.unlink, path)
        for path, size in self._unfinished.items():  # The history may keep these logs.
            os.truncate(path, size)
            await trio.to_thread.run_sync(sync_path, path)
        pristine = directory.never_held_data()
        await directory.commit(
            lambda _: replace(wanted, snapshot=name, functions=old.functions, pristine=pristine)
        )

    async def _split(self, shard: int, names: list[str]) -> list[int]:
        """Write an old shard's dbs under the names of their new shards, and say which those are."""
        directory, placement = self._directory, self._wanted.placement
        async with converter(directory, self._settings) as (child, scoreboard):
            sizes = {0: directory.load_size(shard)}
            (loaded,) = await self._progress.follow(
                LoadPhase(f"converting shard-{shard}", scoreboard, sizes),
                [child.ask(directory.load_order(shard, True))],
            )
            self._unfinished |= loaded.truncate_to
            homeless = [db for db in loaded.keys if placement[db : db + 1] in ([], [UNUSED])]
            if homeless:
                highest = max(homeless)
                raise FatalError(
                    f"{directory.file(shard, '')} holds data in db {highest},"
                    f" beyond `databases {self._settings.databases}`. Nothing was changed."
                    f" Start with --databases {highest + 1} or more."
                )
            # The first new shard gets the libraries, even if it gets no key.
            targets = sorted({0, *(placement[db] for db in loaded.keys)})
            for target in targets:
                dbs = [db for db in loaded.keys if placement[db] == target]
                libraries = {} if target else directory.manifest.libraries()
                part = begin_part(child, shard=shard, dbs=dbs)
                await write_set(directory, names[target], [part], libraries)
        return targets

    async def _write_shards(self, writers: list[Child], manifest: Manifest) -> None:
        """Write every shard: all at once by their own workers, or in turn by one converter."""
        directory = self._directory
        name = f"dump-{directory.new_generation()}.rdb"
        await directory.make_shard_directories(manifest.workers)
        parts = []
        for shard in range(manifest.workers):
            _log.info("writing %s", directory.file(shard, name))
            dbs = [db for db, worker in enumerate(manifest.placement) if worker == shard]
            parts.append(begin_part(writers[shard % len(writers)], shard=shard, dbs=dbs))
            if len(parts) == len(writers):
                await write_set(directory, name, parts, manifest.libraries())
                parts = []
        await directory.commit(lambda _: replace(manifest, snapshot=name))


def _fits(old: Manifest, wanted: Manifest) -> bool:
    """Whether every db stays in its shard, and every shard stays.

    Even a shard without dbs may have the record of a hold that ends another's log.
    """
    pairs = zip_longest(old.placement, wanted.placement, fillvalue=UNUSED)
    return old.workers <= wanted.workers and all(was in (UNUSED, now) for was, now in pairs)

"""Making a directory fit the settings: a new one, one left by Redis, or another placement."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import asdict, replace
from pathlib import Path

import trio

from shardkv.config.placement import placement
from shardkv.config.settings import Settings
from shardkv.formats.errors import FormatError
from shardkv.formats.redis_layout import manifest_files
from shardkv.net.board import new_board
from shardkv.net.messages import BeginSnapshot, Import, Load, Loaded, Start, WriteSnapshot
from shardkv.scripting.source import library_name
from shardkv_supervisor.child import Child
from shardkv_supervisor.directory import DataDirectory
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.manifest import Manifest

_log = logging.getLogger("shardkv")


def load_order(directory: DataDirectory, shard: int, logging: bool) -> tuple[object, ...]:
    """The fields of the Load for a shard, after its ticket."""
    manifest = directory.manifest
    logs = [[directory.file(n, log) for log in manifest.logs] for n in range(manifest.workers)]
    start = manifest.start()
    return start and directory.file(shard, start), logs[shard], logs, logging


async def prepare(directory: DataDirectory, settings: Settings) -> None:
    """Afterwards the manifest has the placement that the settings ask for."""
    wanted = Manifest(settings.workers, placement(settings))
    if not directory.read_manifest() or directory.manifest.importing:
        await _start_afresh(directory, settings, wanted)
        return
    old = directory.manifest
    if old.workers != wanted.workers or old.placement != wanted.placement[: len(old.placement)]:
        _log.info("converting the files of %d workers to the new placement", old.workers)
        async with _converter(directory, settings, len(old.placement)) as converter:
            for shard in range(old.workers):
                order = load_order(directory, shard, True)
                loaded = Loaded(*await converter.request(Load, *order).value())
            await _write_shards(
                converter, directory, replace(wanted, functions=old.functions), loaded
            )
    elif old.placement != wanted.placement:
        await directory.commit(lambda old: replace(old, placement=wanted.placement))


async def _start_afresh(directory: DataDirectory, settings: Settings, wanted: Manifest) -> None:
    directory.manifest = wanted
    paths = _left_by_redis(directory.path, settings)
    if not paths:
        await directory.commit(lambda _: wanted)
        await directory.make_shard_directories(wanted.workers)
        return
    _log.info("importing %s", ", ".join(paths))
    async with _converter(directory, settings, 0) as converter:
        loaded = Loaded(*await converter.request(Import, paths).value())
        # Shard files without a manifest would refuse the next start.
        await directory.commit(lambda _: replace(wanted, importing=True))
        libraries = {library_name(code): code for code in loaded.functions}
        await _write_shards(converter, directory, wanted.with_functions(libraries), loaded)


def _left_by_redis(folder: Path, settings: Settings) -> list[str]:
    """Where there are both, `appendonly` chooses between log and snapshot, as it does in Redis."""
    snapshot = folder / settings.dbfilename
    single_log = folder / settings.appendfilename
    listing = folder / settings.appenddirname / f"{settings.appendfilename}.manifest"
    if snapshot.exists() and not (
        settings.appendonly and (listing.exists() or single_log.exists())
    ):
        return [str(snapshot)]
    if listing.exists():
        try:
            names = manifest_files(listing.read_bytes())
        except FormatError as error:
            raise FatalError(f"{listing}: {error}. Nothing was changed.") from None
        return [str(listing.with_name(name)) for name in names]
    if listing.parent.is_dir() and any(listing.parent.iterdir()):
        raise FatalError(f"{listing} is missing. Nothing was changed. Restore it from a backup.")
    return [str(single_log)] if single_log.exists() else []


@contextlib.asynccontextmanager
async def _converter(
    directory: DataDirectory, settings: Settings, old_databases: int
) -> AsyncIterator[Child]:
    """A worker that owns every db, and serves nobody."""
    databases = max(settings.databases, old_databases)
    board = new_board(1)
    child = Child(0, [directory.lock, board])
    os.close(board)
    fields = asdict(replace(settings, databases=databases))
    async with trio.open_nursery() as nursery:
        nursery.start_soon(child.converse, lambda child, message: None)
        await child.request(Start, 0, [0] * databases, fields, board, []).value()
        yield child
        nursery.cancel_scope.cancel()


async def _write_shards(
    converter: Child, directory: DataDirectory, manifest: Manifest, loaded: Loaded
) -> None:
    databases = len(manifest.placement)
    if beyond := [db for db in loaded.keys if db >= databases]:
        raise FatalError(
            f"{directory.path} holds data in db {max(beyond)}, beyond `databases {databases}`."
            f" Nothing was changed. Start with --databases {max(beyond) + 1} or more."
        )
    name = f"dump-{directory.new_generation()}.rdb"
    await directory.make_shard_directories(manifest.workers)
    for shard in range(manifest.workers):
        dbs = [db for db, worker in enumerate(manifest.placement) if worker == shard]
        await converter.request(BeginSnapshot, dbs).value()
        await converter.request(WriteSnapshot, directory.file(shard, name), False, []).value()
    await directory.commit(lambda _: replace(manifest, snapshot=name))

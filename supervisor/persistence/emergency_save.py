"""Saving the workers that can be saved, when the server stops without the log and one cannot."""

import logging
import os
from dataclasses import replace

import trio

from shardkv.config.settings import Settings
from shardkv.ipc.messages import SwitchMoveLog
from shardkv.persistence.files import FileError, describe, sync_path
from shardkv.protocol.errors import ReplyError
from shardkv.worker.snapshot_job import write_rdb
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import ShardFiles
from shardkv_supervisor.persistence.publishing import publish
from shardkv_supervisor.persistence.snapshot_set import SetPart, begin_part, converter, write_set
from shardkv_supervisor.persistence.tenant_records import records_of

_log = logging.getLogger("shardkv")

_PATIENCE = 1.0  # A worker that takes more seconds than this to pause counts as stuck.


async def save_survivors(fleet: Fleet, holds: Holds, directory: DataDirectory) -> list[Child]:
    """Take a snapshot in which each absent worker's file is that of the last snapshot.

    Returns the workers that are stuck but alive, whose memory may hold more. Writes must be paused,
    and no job may be running. If it raises ReplyError or OSError, the old files stand.
    """
    await directory.attach()
    if directory.manifest.has_logs():
        raise ReplyError(b"a worker is absent, and nothing was saved since the log was closed")
    name = f"dump-{directory.new_generation()}.rdb"
    living = [child for child in fleet.living_workers() if child.ready]
    # The survivors' files will have the results of their moves, so the others must repeat theirs.
    moves = {number: directory.all_move_logs(number) for number in fleet.workers}
    directory.flushed_dbs.clear()
    for child in living:
        child.send(SwitchMoveLog(directory.new_move_log(child.number)))
    parts = [part for child in living if (part := await _begin_if_able(child, holds))]
    survivors = [part.writer for part in parts]
    await write_set(directory, name, parts, directory.manifest.libraries())
    written = {child.number for child in survivors}
    await _commit(directory, name, written, moves)
    _log.warning("the data of the other workers has been saved")
    settings = fleet.shared.settings
    if settings.publish_snapshot:
        try:
            await _fold_moves(directory, settings, written)
            tenants = records_of(fleet.layout.tenants.values(), fleet.shared)
            await publish(directory, settings.dbfilename, tenants)
        except (ReplyError, OSError, FileError) as error:
            _log.error("the snapshot is saved, but not published: %s", describe(error))
    return [child for child in living if child not in survivors]


async def _commit(
    directory: DataDirectory, name: str, written: set[int], moves: dict[int, list[str]]
) -> None:
    """Commit the snapshot. A shard that was not written keeps its last file, plus `moves`."""
    manifest = directory.manifest
    shards = [ShardFiles()] * manifest.workers
    for shard in set(range(manifest.workers)) - written:
        path = directory.file(shard, name)
        if manifest.snapshot is None:
            write_rdb(path, [], [])
        else:
            os.link(directory.file(shard, manifest.snapshot), path)
        shards[shard] = ShardFiles(moves=[m for m in moves[shard] if directory.size_of(shard, [m])])
        for each in [*shards[shard].moves, ""]:  # The empty name gives the shard's directory.
            sync_path(directory.file(shard, each))
    # A db that has moved is now in its worker's file, or in the move logs that are named with it.
    await directory.commit(
        lambda old: replace(old, snapshot=name, shards=shards, saved_in={}, pristine=False)
    )
    for shard, names in directory.move_logs.items():
        names[:] = [each for each in names if each not in moves[shard]]


async def _fold_moves(directory: DataDirectory, settings: Settings, written: set[int]) -> None:
    """Bring the older files up to date, so that the set can be published.

    They lack what their move logs record, and may still have dbs that have moved away.
    """
    manifest = directory.manifest
    moves = {shard: files.moves for shard, files in enumerate(manifest.shards)}
    behind = {n for n in moves if moves[n] or (n not in written and manifest.strays(n))}
    if not behind:
        return
    name = f"dump-{directory.new_generation()}.rdb"
    for shard in behind:
        paths = [directory.file(shard, each) for each in moves[shard]]
        async with converter(directory, settings) as (child, _):
            await child.ask(directory.load_order(shard, False)._replace(move_logs=paths)).value()
            await write_set(directory, name, [begin_part(child, shard=shard)], manifest.libraries())
    await _commit(directory, name, behind, moves)


async def _begin_if_able(child: Child, holds: Holds) -> SetPart | None:
    try:
        with trio.fail_after(_PATIENCE):
            async with holds.stopped([child.number], urgent=True):
                part = begin_part(child)
                await part.begun.value()
    except (ReplyError, trio.TooSlowError):
        return None
    return part

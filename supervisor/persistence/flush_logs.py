"""Making FLUSHALL durable while no log records it, without waiting for a snapshot.

Each shard concerned gets a small move log that flushes the dbs, and the manifest names it. Every
load then empties those dbs after reading the older files, and the other dbs keep their keys.
The next snapshot or base makes it needless, unless that job's instant came before the FLUSHALL.
"""

import os
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace

import trio

from shardkv.formats.aof.batches import batch_header
from shardkv.persistence.files import create_private, naming, sync_path
from shardkv.store.journal import Journal
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles


async def record_flush(directory: DataDirectory, dbs: Iterable[int]) -> None:
    """Raises OSError. Flushing the same dbs again costs nothing until the next job's instant."""
    by_shard: dict[int, list[int]] = defaultdict(list)
    manifest = directory.manifest
    for db in set(dbs) - directory.flushed_dbs:
        # A db that has moved may be loaded from the file of any shard that it has been in.
        has_moved = db in manifest.moved
        for shard in range(manifest.workers) if has_moved else [manifest.placement[db]]:
            by_shard[shard].append(db)
    if not by_shard:
        return
    name = f"moves-{directory.new_generation()}.aof"

    def with_flush(manifest: Manifest) -> Manifest:
        for shard in by_shard:
            manifest = manifest.with_shard(
                shard, lambda old: replace(old, moves=[*old.moves, name])
            )
        return manifest

    with directory.keeping(directory.files(name)):
        for shard, its_dbs in by_shard.items():
            await trio.to_thread.run_sync(_write, directory.file(shard, name), its_dbs)
        await directory.commit(with_flush)
    directory.flushed_dbs.update(*by_shard.values())


def keeping_later_flushes(new: Manifest, old: Manifest, at_instant: Manifest) -> Manifest:
    """Add to a job's `new` manifest the move logs that `old` has gained since the job's instant."""
    earlier = at_instant.shards + [ShardFiles()] * (old.workers - at_instant.workers)
    shards = [
        replace(files, moves=[name for name in now.moves if name not in before.moves])
        for files, now, before in zip(new.shards, old.shards, earlier, strict=True)
    ]
    return replace(new, shards=shards)


def _write(path: str, dbs: list[int]) -> None:
    effects = Journal()
    effects.enabled = True
    for db in dbs:
        effects.record(db, b"FLUSHDB", [])
    body = effects.take()
    with naming(path), create_private(path) as file:
        file.write(batch_header(body) + body)
    sync_path(path)
    sync_path(os.path.dirname(path))

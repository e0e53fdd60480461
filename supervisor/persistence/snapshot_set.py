"""Writing the files of a snapshot or of a base, one for each shard."""

import contextlib
import os
from collections.abc import AsyncIterator
from dataclasses import asdict, replace

from shardkv.config.settings import Settings
from shardkv.formats.rdb.writer import join_rdbs
from shardkv.ipc.messages import Start, WriteSnapshot
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.persistence.files import create_private, naming, sync_path
from shardkv.persistence.loader import open_source
from shardkv_supervisor.children.child import Child, Pending
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.tasks import background_tasks


def request_write(
    writer: Child,
    directory: DataDirectory,
    name: str,
    libraries: dict[bytes, bytes],
    shard: int | None = None,
) -> Pending:
    """Have the snapshot that `writer` has begun written for a shard, by default its own.

    The first shard's file also has the libraries, for those who take it to Redis.
    """
    shard = writer.number if shard is None else shard
    functions = [] if shard else list(libraries.values())
    path = directory.file(shard, name)
    return writer.request(WriteSnapshot, path, name.endswith(".aof"), functions)


def join_files(parts: list[str], path: str) -> None:
    """Durably make one RDB file of several."""
    with contextlib.ExitStack() as files:
        sources = [files.enter_context(open_source(part)) for part in parts]
        with naming(path), create_private(path) as file:
            file.writelines(join_rdbs(sources))
    sync_path(path)
    sync_path(os.path.dirname(path))


@contextlib.asynccontextmanager
async def converter(
    directory: DataDirectory, settings: Settings
) -> AsyncIterator[tuple[Child, Scoreboard]]:
    """An extra worker that owns every db, and serves nobody."""
    databases = max(settings.databases, len(directory.manifest.placement))
    scoreboard = Scoreboard(1)
    child = Child(0, scoreboard, [directory.lock])
    fields = asdict(replace(settings, databases=databases))
    async with background_tasks(lambda: child.converse(lambda child, message: None)):
        await child.request(Start, 0, [0] * databases, fields, []).value()
        yield child, scoreboard

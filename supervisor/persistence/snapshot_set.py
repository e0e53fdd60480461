"""Writing a snapshot set: a file of the same name for each of some shards.

Saves, rewrites, backups and conversions all do it in two steps. `begin_part` fixes the instant of
each part, under a hold if clients are being served, and `write_set` then has the files written.
"""

import contextlib
import os
from collections.abc import AsyncIterator, Callable
from dataclasses import asdict, dataclass, replace
from functools import partial

from shardkv.config.settings import Settings
from shardkv.formats.rdb.writer import join_rdbs
from shardkv.ipc.messages import BeginSnapshot, Start, SwitchLog, WriteSnapshot
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.persistence.files import create_private, naming, sync_path
from shardkv.persistence.loader import open_source
from shardkv_supervisor.children.child import Child, all_values
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.tasks import background_tasks


@dataclass(frozen=True)
class SetPart:
    """A snapshot that is open on a worker, and is to become one shard's file."""

    writer: Child
    shard: int
    begun: Pending
    switches: list[Pending]


def begin_part(
    writer: Child, *, shard: int | None = None, dbs: list[int] | None = None, log: str | None = None
) -> SetPart:
    """By default it is for the worker's own shard, and has all its dbs that are not `off`.

    From the same instant the worker writes to the log at the path `log`, if one is given. No answer
    is awaited, or a worker that stalled now would keep the others of a hold paused.
    """
    switches = [writer.request(SwitchLog, log)] if log else []
    begun = writer.request(BeginSnapshot, dbs)
    return SetPart(writer, writer.number if shard is None else shard, begun, switches)


async def write_set(
    directory: DataDirectory,
    name: str,
    parts: list[SetPart],
    libraries: dict[bytes, bytes],
    on_finished: Callable[[int], None] = lambda shard: None,
) -> list[int]:
    """Have the parts written and synced. Returns each writer's count of changes at its instant.

    The first shard's file also gets the libraries, for those who take it to Redis. `on_finished`
    hears of each part as soon as its writer is free again. Raises ReplyError if a part fails.
    """

    def request_write(part: SetPart) -> Pending:
        functions = [] if part.shard else list(libraries.values())
        path = directory.file(part.shard, name)
        return part.writer.request(WriteSnapshot, path, name.endswith(".aof"), functions)

    async def report(shard: int, write: Pending) -> None:
        await write.answered.wait()
        on_finished(shard)

    writes = {part.shard: request_write(part) for part in parts}
    beginnings = [request for part in parts for request in (*part.switches, part.begun)]
    async with background_tasks(*(partial(report, *each) for each in writes.items())):
        await all_values([*beginnings, *writes.values()])
    return [part.begun.answer.value for part in parts]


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

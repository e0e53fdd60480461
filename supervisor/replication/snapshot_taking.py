"""The snapshot of a full sync: a nameless file from each worker, as of one offset in the stream.

On a master, every worker and the supervisor mark the instant in their feeds. On a replica, the
replicator first stops applying, at an offset that all workers have reached.
"""

import contextlib
import os
import secrets
from collections.abc import AsyncIterator
from functools import partial

from shardkv.config.layout import Layout
from shardkv.config.tenant import HOST
from shardkv.engine.context import REPLICATOR_NUMBER
from shardkv.engine.scripts.libraries import library_codes
from shardkv.ipc.messages import BeginSnapshot, Writes, WriteSnapshot
from shardkv.persistence.files import describe
from shardkv.persistence.nameless_files import nameless_file
from shardkv.protocol.errors import TENANT_DELETED, ReplyError
from shardkv_supervisor.children.child import all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.tenant_records import as_fields, records_of
from shardkv_supervisor.replication.calls import (
    APPLIED_POSITION,
    OFF_DISK_FIELD,
    PAUSE_APPLYING,
    Endpoint,
    Taken,
)
from shardkv_supervisor.replication.process import ReplicatorProcess


def dbs_in(layout: Layout, scope: bytes) -> dict[int, int]:
    """The scope's dbs, each with its number in the stream."""
    if not scope:
        tenants_dbs = [db for tenant in layout.tenants.values() for db in tenant.dbs]
        return {db: db for db in [*range(layout.databases), *tenants_dbs]}
    if scope.decode() not in layout.tenants:
        raise ReplyError(TENANT_DELETED)
    return {db: number for number, db in enumerate(layout.tenants[scope.decode()].dbs)}


def workers_in(fleet: Fleet, scope: bytes) -> list[int]:
    if not scope:
        return list(fleet.workers)
    return sorted({fleet.placement[db] for db in dbs_in(fleet.layout, scope)})


class SnapshotTaking:
    def __init__(
        self, fleet: Fleet, holds: Holds, saves: Saves, process: ReplicatorProcess
    ) -> None:
        self._fleet = fleet
        self._holds = holds
        self._saves = saves
        self._process = process

    async def take(self, replicator: Endpoint, scope: bytes, feed: int) -> Taken:
        """`feed` is 0 on a replica. Raises ReplyError."""
        try:
            work = partial(self._take, replicator, scope, feed)
            return await self._saves.on_workers(partial(workers_in, self._fleet, scope), work)
        except OSError as error:
            raise ReplyError(os.fsencode(describe(error))) from None

    async def _take(self, replicator: Endpoint, scope: bytes, feed: int) -> Taken:
        fleet = self._fleet
        workers = workers_in(fleet, scope)
        barrier, parties = secrets.token_bytes(8), [REPLICATOR_NUMBER, *workers]
        with contextlib.ExitStack() as files:
            async with (
                _standing_still(replicator, scope, feed) as position,
                self._holds.stopped(workers) as hold,
            ):
                if workers != workers_in(fleet, scope):
                    raise ReplyError(b"a worker has been added")
                numbers, settings = dbs_in(fleet.layout, scope), fleet.shared.settings
                off_disk = {fleet.placement[db] for db in settings.unlogged_dbs() & numbers.keys()}
                outputs = {each: nameless_file(settings.dir, each in off_disk) for each in workers}
                for file, _ in outputs.values():
                    files.enter_context(file)
                tenants = [] if scope else [*fleet.layout.tenants.values()]
                fields = as_fields(records_of(tenants, fleet.shared, with_masters=True))
                owner = fleet.layout.tenants[scope.decode()].id if scope else HOST
                functions = [*library_codes(fleet.shared, owner).values()]
                mark = Writes(0, feed, b"", barrier=barrier, parties=parties, is_mark=True)
                children = list(hold.stops)
                requests = [c.request(BeginSnapshot, [*numbers], feed and mark) for c in children]
                if feed:
                    self._process.feed(mark)
            for child in children:
                file, room = outputs[child.number]
                ask = partial(child.request, descriptor=os.dup(file.fileno()))
                requests.append(
                    ask(WriteSnapshot, "", False, [], numbers, room // len(workers) + 1)
                )
            await all_values(requests)
            keys = [replicator.send_file(file.fileno()) for file, _ in outputs.values()]
        fields = [(OFF_DISK_FIELD, b"yes"), *fields] if off_disk else fields
        return Taken(barrier, position, keys, fields, functions, max(numbers) if tenants else 0)


@contextlib.asynccontextmanager
async def _standing_still(
    replicator: Endpoint, scope: bytes, feed: int
) -> AsyncIterator[tuple[int, int]]:
    if feed:
        yield 0, 0
        return
    replicator.tell(PAUSE_APPLYING, scope, True)
    try:
        yield await replicator.call(APPLIED_POSITION, scope)
    finally:
        replicator.tell(PAUSE_APPLYING, scope, False)

"""Loading a master's snapshot on a replica, which serves its old data until the last moment.

    1. Read the tenants and libraries at the start of the file, and check them.
    2. Create the tenants that are new, so that their dbs exist. A db that changes hands is emptied.
    3. Every worker stages its dbs beside the old ones, and logs them.
    4. Delete the tenants that the master lacks, and swap all the dbs in under one hold.
    5. Install the libraries.

The workers forget their positions before the first change to a tenant or a db, and get new ones
only after step 5. So a crash or a failure in between is followed by another full sync.
"""

import logging
import math
import os
from dataclasses import dataclass

import trio

from shardkv.commands.admin.server import Server
from shardkv.config.tenant import HOST
from shardkv.engine.procedures import COUNT_KEYS
from shardkv.engine.roles import WHOLE_SERVER
from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.rdb.preamble import read_preamble
from shardkv.formats.rdb.reader import RdbReader
from shardkv.ipc.messages import ForgetPosition, Stage, SwapStage
from shardkv.persistence.files import as_file_error
from shardkv.persistence.nameless_files import source_of_descriptor
from shardkv.protocol.errors import WORKER_NOT_ANSWERING, FileReplyError, ReplyError
from shardkv.protocol.numbers import as_int
from shardkv_supervisor.children.child import all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_from
from shardkv_supervisor.replication.definitions import Definitions, RefusalError
from shardkv_supervisor.replication.snapshot_taking import dbs_in, workers_in

_log = logging.getLogger("shardkv")

_LEAST_SHARE = 10  # A snapshot with under one in so many of the keys here counts as empty.
_LONGEST_FIELD = 1 << 30
_COUNT_PATIENCE = 10.0
_PURGE_PATIENCE = 0.1
_LASTING_FAULTS = (Fault.UNSUPPORTED, Fault.NEWER, Fault.TOO_FEW_DATABASES)


@dataclass(frozen=True)
class _Preamble:
    tenants: dict[str, TenantRecord]
    functions: list[bytes]
    selected_db: int


class SnapshotLoading:
    def __init__(
        self,
        server: Server,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        saves: Saves,
        definitions: Definitions,
    ) -> None:
        self._server = server
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saves = saves
        self._definitions = definitions
        self._scopes: dict[bytes, trio.CancelScope] = {}

    def abort(self, scope: bytes) -> None:
        if scope in self._scopes:
            self._scopes[scope].cancel()

    async def load(self, scope: bytes, fd: int, is_foreign: bool, is_unrelated: bool) -> int:
        """Returns the stream's selected db. Raises RefusalError, or ReplyError if it may pass."""
        with trio.CancelScope() as self._scopes[scope]:
            try:
                return await self._load(scope, fd, is_foreign, is_unrelated)
            except (FormatError, FileReplyError) as error:
                failure = error if isinstance(error, FormatError) else as_file_error(error)
                if failure.kind in _LASTING_FAULTS:
                    raise RefusalError(str(failure)) from None
                raise ReplyError(os.fsencode(str(failure))) from None
            except OSError as error:
                raise ReplyError(os.fsencode(str(as_file_error(error)))) from None
            finally:
                del self._scopes[scope]
        raise ReplyError(b"it is no longer wanted")

    async def _load(self, scope: bytes, fd: int, is_foreign: bool, is_unrelated: bool) -> int:
        preamble = await trio.to_thread.run_sync(_read_preamble, fd)
        if is_unrelated:
            await self._refuse_if_empty(scope, fd)
        # A master that is not shardkv knows no tenants, so those of this server stay.
        has_tenants = not scope and (bool(preamble.tenants) or not is_foreign)
        records = preamble.tenants if has_tenants else {}
        if has_tenants:
            await self._make_tenants(records, fd)
        libraries = {scope: preamble.functions}
        libraries |= {name.encode(): record.libraries for name, record in records.items()}
        installs = [await self._definitions.prepare(*each) for each in libraries.items()]

        layout = self._fleet.layout
        numbers = dbs_in(layout, scope)
        others = (
            [] if scope else [each for name, each in layout.tenants.items() if name not in records]
        )
        for db in (db for tenant in others for db in tenant.dbs):
            if not has_tenants or db >= layout.databases:
                del numbers[db]
        absent = [tenant.name for tenant in others if has_tenants]

        async def stage_and_swap() -> None:
            workers = workers_in(self._fleet, scope)
            await self._stage(scope, fd, numbers, workers)
            if absent:
                await self._forget_positions()
            while absent:
                await self._server.tenants.delete(absent[-1], force=True)
                absent.pop()
            await self._swap(workers)
            with trio.CancelScope(shield=True):
                for install in filter(None, installs):
                    await install()

        await self._saves.on_workers(lambda: workers_in(self._fleet, scope), stage_and_swap)
        if not self._holds.commits.log.is_authoritative:
            self._saves.save_soon()
        return preamble.selected_db

    async def _refuse_if_empty(self, scope: bytes, fd: int) -> None:
        """A master that has lost its data may have had a few writes since."""
        dbs, workers = [*dbs_in(self._fleet.layout, scope)], set(workers_in(self._fleet, scope))
        counts = await self._server.broadcast(
            COUNT_KEYS, dbs, patience=_COUNT_PATIENCE, among=workers
        )
        if counts.keys() != workers:
            raise ReplyError(WORKER_NOT_ANSWERING)
        present = sum(counts.values())
        coming = await _count_keys(fd, present / _LEAST_SHARE)
        if coming < present / _LEAST_SHARE:
            raise RefusalError(
                f"is of another history, and has {coming} keys where this replica has {present}."
                " If the master has lost its data, promote this replica. To copy it anyway, name"
                " the master again"
            )

    async def _make_tenants(self, records: dict[str, TenantRecord], fd: int) -> None:
        """A tenant must have its master's db numbers, so one that is in the way has to go first."""
        owners = {db: name for name, record in records.items() for db in record.dbs}
        in_the_way = [
            tenant.name
            for tenant in self._server.tenants.all()
            if any(owners.get(db, tenant.name) != tenant.name for db in tenant.dbs)
            or (
                tenant.name in records and records[tenant.name].dbs[: len(tenant.dbs)] != tenant.dbs
            )
        ]
        # A db of the host's range keeps its keys when it changes hands, and those are another's.
        here = {db: tenant.name for tenant in self._server.tenants.all() for db in tenant.dbs}
        changing_hands = [
            db
            for db, name in owners.items()
            if db < self._fleet.layout.databases and here.get(db) != name
        ]
        if in_the_way or changing_hands:
            await _count_keys(fd, math.inf)  # Which verifies the file.
        if not all(map(self._definitions.is_mirrored, records.values())):
            await self._forget_positions()
        if changing_hands:
            async with self._saves.emptied(changing_hands):
                pass
        for name in in_the_way:
            await self._server.tenants.delete(name, force=True)
        for record in records.values():
            while not self._definitions.can_mirror(record):
                await trio.sleep(_PURGE_PATIENCE)
            await self._definitions.mirror(record)

    async def _forget_positions(self) -> None:
        workers = self._fleet.ready_workers(workers_in(self._fleet, WHOLE_SERVER))
        await all_values([child.request(ForgetPosition, WHOLE_SERVER) for child in workers])
        await self._directory.sync_logs()

    async def _stage(
        self, scope: bytes, fd: int, numbers: dict[int, int], workers: list[int]
    ) -> None:
        known = {number: number for number in numbers.values()}
        requests = []
        for child in self._fleet.ready_workers(workers):
            own = {
                db: at for db, at in numbers.items() if self._fleet.placement[db] == child.number
            }
            order = (HOST, own, known, False, True, 0, scope)
            requests.append(child.request(Stage, *order, descriptor=os.dup(fd)))
        await all_values(requests)
        await self._directory.sync_logs()  # The swap then has little left to sync.

    async def _swap(self, workers: list[int]) -> None:
        async with self._holds.stopped(workers, writes=True) as hold:
            if hold.log_failure():
                raise ReplyError(hold.log_failure())
            with trio.CancelScope(shield=True):  # Paused workers answer at once.
                for child in hold.stops:
                    if not hold.error:
                        hold.error = (await hold.step(child, child.request(SwapStage))).error
                failure = hold.error
                hold.error = await self._holds.commits.finish([*hold.stops], hold.writers, failure)
        if failure or hold.error:
            raise ReplyError(failure or hold.error)


def _read_preamble(fd: int) -> _Preamble:
    functions, selected = [], 0
    for name, value in read_preamble(source_of_descriptor(fd), _LONGEST_FIELD):
        if name is None:
            functions.append(value)
        elif name == b"repl-stream-db":
            selected = min(max(as_int(value) or 0, 0), (1 << 31) - 1)
    return _Preamble(records_from(source_of_descriptor(fd)), functions, selected)


async def _count_keys(fd: int, enough: float) -> int:
    reader = RdbReader(source_of_descriptor(fd), lambda number: None, 0)
    reader.only_keys = True
    while int(reader.skipped) < enough and reader.step():
        await trio.lowlevel.checkpoint()
    return reader.skipped

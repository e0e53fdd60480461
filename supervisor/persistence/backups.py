"""The jobs behind a backup and a restore. Those of one db or tenant need only its worker.

Their files have no names, so that no crash can leave one behind. For a tenant that is never on
disk, they are in memory.
"""

import contextlib
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import BinaryIO

import trio

from shardkv.commands.admin.server import Past, PrepareLibraries, Selection, Upload
from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.db_numbers import DbNumbers
from shardkv.engine.scripts.libraries import code_size, library_codes
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.writer import JoinedRdb, join_rdbs
from shardkv.ipc.messages import Stage, SwapStage, WriteSnapshot
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.persistence.loader import open_source
from shardkv.persistence.nameless_files import (
    file_in_memory,
    file_on_disk,
    room_in_memory,
    room_on_disk,
    source_of_descriptor,
)
from shardkv.protocol.errors import TENANT_DELETED, ReplyError
from shardkv.store.compression.parts import HIGHEST_RATIO
from shardkv_supervisor.children.child import all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.history import History
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.snapshot_set import begin_part
from shardkv_supervisor.persistence.tenant_records import as_fields, find_tenant

_log = logging.getLogger("shardkv")

_PAUSE_GLANCE = 0.05  # A swap that CLIENT PAUSE delays is tried again after so many seconds.
_SEVERAL_WORKERS = (
    b"ERR The tenant's dbs are on several workers. Restore one db at a time, or have the host"
    b" bring them together with TENANT SET name worker=N"
)


class Backups:
    """Its methods raise ReplyError or OSError."""

    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory, saves: Saves) -> None:
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saves = saves
        self.history = History(fleet, holds, directory)
        self._promised = {False: 0, True: 0}  # The bytes of uploads, on disk and in memory.

    async def take(
        self, selection: Selection, with_keys: bool, files: contextlib.ExitStack
    ) -> JoinedRdb:
        """The files are unlinked, and stay readable through the descriptors that `files` has."""
        if not with_keys:
            return join_rdbs([], functions=self._libraries(selection))
        if selection.tenant is None and selection.db is None:
            return await self._take_all(files)
        numbers = self._numbers(selection)
        if selection.tenant is None and self._any_unlogged(numbers):
            raise ReplyError(b"ERR The db has db-appendfsync off, and a backup is made on disk")
        work = partial(self._take_dbs, selection, files)
        return await self._saves.on_workers(lambda: self._workers(numbers), work)

    @contextlib.asynccontextmanager
    async def spool(self, selection: Selection, size: int) -> AsyncIterator[BinaryIO]:
        """Make a file for an upload, unless the restore is sure to be refused."""
        self._require_one_worker(selection)
        tenant = selection.tenant
        if tenant is not None and selection.by_tenant and tenant.number("maxmemory"):
            settings = self._fleet.shared.settings
            limit = 2 * tenant.buffer_limit(settings)
            if tenant.compresses(settings):  # The file holds plain values.
                limit = max(limit, HIGHEST_RATIO * tenant.number("maxmemory"))
            if size > limit:
                raise ReplyError(b"OOM The tenant's maxmemory allows a file of %d bytes" % limit)
        in_memory = self._stays_in_memory(selection)
        with await self._nameless_file(in_memory) as file:
            if size > self._room(in_memory):
                space = b"memory" if in_memory else b"disk space"
                raise ReplyError(b"ERR The file would take over half of the server's free " + space)
            self._promised[in_memory] += size
            try:
                yield file
            finally:
                self._promised[in_memory] -= size

    async def restore_past(
        self,
        selection: Selection,
        past: Past,
        prepare: PrepareLibraries,
        on_built: Callable[[], None],
    ) -> dict[bytes, int]:
        """Make a file of the past, under the target's db numbers, and restore that."""
        self._require_one_worker(selection)
        is_whole, history = selection.db is None, self.history

        def numbers() -> dict[int, int]:
            sources, targets = self._numbers(past.source), self._numbers(selection)
            return sources if is_whole else dict.fromkeys(sources, *targets.values())

        until = history.within_reach(numbers(), is_whole, past.until)
        owner = past.source.tenant
        codes = history.libraries_at(owner.name, until) if owner and is_whole else []
        with await self._nameless_file(in_memory=False) as file:
            await history.write_past(numbers, is_whole, until, codes or [], file, self._room(False))
            on_built()
            stay = codes is None or set(codes) == set(self._libraries(selection))
            upload = Upload(0, replace=past.replace)
            counts = await self.restore(selection, file, upload, None if stay else prepare)
        return counts | {b"libraries-unknown": 1} if codes is None else counts

    async def list_history(self, selection: Selection) -> dict[bytes, object]:
        tenant, layout = selection.tenant, self._fleet.layout
        if selection.db is not None:
            return await self.history.listing([(tenant, self._numbers(selection), False)])
        if tenant is not None:
            return await self.history.listing([(tenant, self._numbers(selection), True)])
        tenants = [
            (t, self._numbers(Selection(t, None, False)), True) for t in layout.tenants.values()
        ]
        own = set(range(layout.databases)).difference(*(dbs for _, dbs, _ in tenants))
        return await self.history.listing(
            [*((None, {db: db}, False) for db in sorted(own)), *tenants]
        )

    async def restore(
        self, selection: Selection, file: BinaryIO, upload: Upload, prepare: PrepareLibraries | None
    ) -> dict[bytes, int]:
        """All that can be refused is tried first. Then the keys are swapped in, all at once.

        Without `prepare`, a whole tenant keeps its libraries.
        """
        tenant, numbers = selection.tenant, self._numbers(selection)
        file_numbers, codes = (None, []) if tenant is None else await _examine(file, tenant, upload)
        install, growth = None, 0
        if selection.db is None and prepare is not None:
            present = self._libraries(selection)
            if not upload.replace and not set(codes).issuperset(present):
                raise ReplyError(b"BUSYKEY The tenant has function libraries that the file lacks.")
            install, growth = await prepare(codes), code_size(codes) - code_size(present)
        sources = numbers if upload.from_db is None else dict.fromkeys(numbers, upload.from_db)
        owner = HOST if tenant is None else tenant.id
        order = (owner, sources, file_numbers, selection.db is None, upload.replace, growth)

        async def stage_and_swap() -> tuple[dict[bytes, int], bool]:
            worker, *others = self._workers(numbers)
            if others:
                raise ReplyError(_SEVERAL_WORKERS)
            (child,) = self._fleet.ready_workers([worker])
            await child.request(Stage, *order, descriptor=os.dup(file.fileno())).value()
            await self._directory.sync_logs(worker)  # The swap then has little left to sync.
            return await self._swap(worker)

        counts, logged = await self._saves.on_workers(
            lambda: self._workers(numbers), stage_and_swap
        )
        _log.info("%s was restored, with %d keys", _described(selection), counts[b"keys"])
        failures = []
        if install is not None:
            # A client that leaves now must not leave the keys without their libraries.
            with trio.CancelScope(shield=True):
                failures += await _failure_of(install, b"its function libraries are as they were")
        unlogged = self._fleet.shared.settings.unlogged_dbs()
        if not logged and self._keeps_files() and not unlogged.issuperset(numbers):
            failures += await _failure_of(self._saves.save_in_turn, b"not saved")
        if failures:
            what = b"The tenant's keys are" if selection.db is None else b"The db is"
            raise ReplyError(b"ERR %b restored, but %b" % (what, b"; and ".join(failures)))
        return counts if install is None else counts | {b"libraries": len(codes)}

    def progress(self, selection: Selection) -> int:
        """How far the running restore has come, in percent."""
        db = selection.db
        if db is None:
            assert selection.tenant is not None
            db = selection.tenant.dbs[0]
        return self._fleet.scoreboard.stat(self._fleet.placement[db], RESTORE_PROGRESS)

    async def _take_all(self, files: contextlib.ExitStack) -> JoinedRdb:
        await self._directory.attach()
        async with self._saves.exclusively() as jobs:
            with self._directory.temporary_name() as name:
                instant = await jobs.write_all(name)
                # A worker that is newer than the instant has written no file.
                paths = self._directory.files(name)[: len(instant.changes)]
                sources = [files.enter_context(open_source(path)) for path in paths]
                return join_rdbs(sources, as_fields(instant.tenants))

    async def _take_dbs(self, selection: Selection, files: contextlib.ExitStack) -> JoinedRdb:
        """An attempt that is interrupted closes its files, and the next one makes its own."""
        workers = self._workers(self._numbers(selection))
        in_memory = self._stays_in_memory(selection)
        with contextlib.ExitStack() as attempt:
            outputs = [attempt.enter_context(await self._nameless_file(in_memory)) for _ in workers]
            room = 0 if selection.tenant is None else max(self._room(in_memory) // len(workers), 1)
            async with self._holds.stopped(workers) as hold:
                numbers = self._numbers(selection)  # The dbs may have changed hands meanwhile.
                codes = self._libraries(selection)
                parts = [begin_part(child, dbs=list(numbers)) for child in hold.stops]
            requests = [part.begun for part in parts]
            for part, file in zip(parts, outputs, strict=True):
                ask = partial(part.writer.request, descriptor=os.dup(file.fileno()))
                requests.append(ask(WriteSnapshot, "", False, [], numbers, room))
            await all_values(requests)
            rdb = join_rdbs(
                [source_of_descriptor(file.fileno()) for file in outputs], functions=codes
            )
            files.push(attempt.pop_all())
            return rdb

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

    def _numbers(self, selection: Selection) -> dict[int, int]:
        """The selected dbs, each with its owner's number for it. Raises if they changed hands."""
        layout = self._fleet.layout
        if selection.tenant is None:
            assert selection.db is not None
            host = DbNumbers(layout.databases)
            for tenant in layout.tenants.values():
                if selection.db in tenant.dbs:
                    host.given_away[selection.db] = tenant.name.encode()
            return {host.db_at(selection.db): selection.db}
        present = layout.tenants.get(selection.tenant.name)
        if present is None or present.id != selection.tenant.id:
            raise ReplyError(TENANT_DELETED)
        return {db: number for number, db in enumerate(present.dbs) if selection.db in (None, db)}

    def _require_one_worker(self, selection: Selection) -> None:
        if len(self._workers(self._numbers(selection))) > 1:
            raise ReplyError(_SEVERAL_WORKERS)

    def _workers(self, numbers: dict[int, int]) -> list[int]:
        return sorted({self._fleet.placement[db] for db in numbers})

    def _libraries(self, selection: Selection) -> list[bytes]:
        """A backup of one db has none."""
        owner = HOST if selection.tenant is None else selection.tenant.id
        return [*library_codes(self._fleet.shared, owner).values()] if selection.db is None else []

    def _any_unlogged(self, numbers: dict[int, int]) -> bool:
        return not self._fleet.shared.settings.unlogged_dbs().isdisjoint(numbers)

    def _stays_in_memory(self, selection: Selection) -> bool:
        return selection.tenant is not None and self._any_unlogged(self._numbers(selection))

    async def _nameless_file(self, in_memory: bool) -> BinaryIO:
        if in_memory:
            return file_in_memory()
        await self._directory.attach()
        return file_on_disk(self._directory.path)

    def _room(self, in_memory: bool) -> int:
        room = room_in_memory() if in_memory else room_on_disk(self._directory.path)
        return room - self._promised[in_memory] // 2

    def _keeps_files(self) -> bool:
        settings = self._fleet.shared.settings
        return bool(settings.save or settings.appendonly or self._directory.manifest.has_files())


async def _examine(
    file: BinaryIO, tenant: Tenant, upload: Upload
) -> tuple[dict[int, int] | None, list[bytes]]:
    """The tenant's libraries in an upload, after its db numbers if the file is a whole server's."""
    name = upload.from_tenant or tenant.name
    try:
        record, codes = await trio.to_thread.run_sync(
            find_tenant, source_of_descriptor(file.fileno()), name
        )
    except FormatError as error:
        raise ReplyError(b"ERR Bad RDB file: " + os.fsencode(str(error))) from None
    if record is None and upload.from_tenant is not None:
        raise ReplyError(b"ERR The file records no tenants")
    if record is None:
        return None, codes
    if record.options.get("appendfsync") == "off":
        raise ReplyError(
            f"ERR The file lacks the keys of {name}, whose appendfsync was off".encode()
        )
    return {db: number for number, db in enumerate(record.dbs)}, codes


async def _failure_of(step: Callable[[], Awaitable[None]], outcome: bytes) -> list[bytes]:
    """Run a step that follows the swap. If it fails, give that outcome with its cause."""
    try:
        await step()
    except ReplyError as error:
        return [outcome + b": " + error.text.removeprefix(b"ERR ")]
    return []


def _described(selection: Selection) -> str:
    tenant, db = selection.tenant, selection.db
    if tenant is None:
        return f"db {db}"
    return f"tenant {tenant.name}" + ("" if db is None else f"'s db {tenant.dbs.index(db)}")

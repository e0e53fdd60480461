"""The steps of a snapshot and of a rewrite, in the order that survives a crash at any point."""

import contextlib
import os
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass, replace

import trio

from shardkv.engine.procedures import CLEAR_DB
from shardkv.engine.scripts.libraries import library_codes
from shardkv.ipc.messages import Step, SwitchLog, SwitchMoveLog
from shardkv.persistence.files import describe
from shardkv.protocol.errors import DIED, ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.flush_logs import keeping_later_flushes, record_flush
from shardkv_supervisor.persistence.log_state import LogEvent
from shardkv_supervisor.persistence.manifest import Manifest, ShardFiles
from shardkv_supervisor.persistence.publishing import publish
from shardkv_supervisor.persistence.snapshot_claims import Claim, SnapshotClaims
from shardkv_supervisor.persistence.snapshot_set import begin_part, write_set
from shardkv_supervisor.persistence.tenant_records import TenantRecord, records_of


@dataclass(frozen=True)
class Instant:
    """How things stood while every worker was paused for a job."""

    changes: list[int]  # Each worker's count of changes.
    aof_was_authoritative: bool
    # Where each shard's log ended, if the logs had every write.
    log_offsets: dict[int, tuple[str, int]]
    move_logs: dict[int, list[str]]  # Each shard's move logs, which the new files replace.
    manifest: Manifest
    tenants: list[TenantRecord]

    def noted_in(self, manifest: Manifest) -> Manifest:
        """The new files have each db in its present shard, since moves wait for a job's end."""
        return replace(manifest, saved_in={}, pristine=manifest.pristine and not any(self.changes))


class _WorkerAddedError(Exception):
    """The server has a worker that a rewrite of all shards does not cover."""


class Jobs:
    """Run only one job at a time. If it raises ReplyError or OSError, the old files stand."""

    def __init__(
        self, fleet: Fleet, holds: Holds, directory: DataDirectory, claims: SnapshotClaims
    ) -> None:
        self._claims = claims
        # A flush that was recorded on top of authoritative logs would undo their later writes.
        self._becoming_authoritative = trio.Lock()
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._saved_tenants: list[TenantRecord] = []  # As of the last snapshot's instant.

    async def snapshot(self, at_instant: Callable[[], None]) -> list[int]:
        """Write and commit a snapshot. Returns each worker's count of changes at the instant."""
        directory = self._directory
        await directory.attach()
        name = f"dump-{directory.new_generation()}.rdb"
        instant = await self.write_all(name, at_instant, replaces_moves=True)

        def with_snapshot(old: Manifest) -> Manifest:
            new = instant.noted_in(old)
            if not instant.aof_was_authoritative:
                return keeping_later_flushes(new.with_only_snapshot(name), old, instant.manifest)
            offsets = instant.log_offsets
            shards = [replace(each, log_offset=offsets.get(n)) for n, each in enumerate(old.shards)]
            return replace(new, snapshot=name, shards=shards)

        if instant.aof_was_authoritative:
            # A start loads the logs and not the snapshot, so they must hold at least as much.
            await directory.sync_logs()
        await directory.commit_snapshot(len(instant.changes), with_snapshot)
        self._saved_tenants = instant.tenants
        self._drop_move_logs(instant)
        return instant.changes

    async def publish(self) -> None:
        """Copy the last snapshot to `dbfilename`, if that is wanted. It may raise FileError."""
        settings = self._fleet.shared.settings
        if settings.publish_snapshot:
            await publish(self._directory, settings.dbfilename, self._saved_tenants)

    def names_for_rewrite(self) -> tuple[str, str]:
        """The names of a new base and of the log that follows it."""
        generation = self._directory.new_generation()
        form = "rdb" if self._fleet.shared.settings.aof_use_rdb_preamble else "aof"
        return f"base-{generation}.{form}", f"log-{generation}.aof"

    async def rewrite_shard(
        self,
        shard: int,
        base: str,
        log: str,
        before_pause: Callable[[], None],
        at_instant: Callable[[], None],
    ) -> None:
        """Rewrite one shard's authoritative log. The caller must have claimed its worker."""
        directory, commits = self._directory, self._holds.commits
        await directory.add_log(shard, log)
        before_pause()
        async with self._holds.stopped([shard], urgent=True) as hold:
            (child,) = hold.stops
            if not commits.log.is_authoritative:
                raise ReplyError(b"the log was turned off")
            part = begin_part(child, log=directory.file(shard, log))
            since = int(time.time() * 1000) + 1  # The base has the batches of this millisecond.
            at_instant()
        (changes,) = await write_set(directory, base, [part], library_codes(self._fleet.shared))
        await directory.commit(
            lambda old: replace(
                old.with_shard(shard, lambda _: ShardFiles(base, [log], since=since)),
                pristine=old.pristine and not changes,
            )
        )

    async def rewrite_all(self, at_instant: Callable[[], None]) -> None:
        """Write every shard's base at one instant, for a log that is off or starting."""
        while True:
            with contextlib.suppress(_WorkerAddedError):
                return await self._try_rewrite_all(at_instant)

    async def _try_rewrite_all(self, at_instant: Callable[[], None]) -> None:
        directory, holds = self._directory, self._holds
        appendonly = self._fleet.shared.settings.appendonly
        await directory.attach()
        base, log = self.names_for_rewrite()
        children = self._fleet.ready_workers()
        left_half_done = holds.commits.left_half_done
        shards = [ShardFiles(base, [log])] * len(children)

        def require_same_workers() -> None:
            if len(self._fleet.workers) != len(children):
                raise _WorkerAddedError

        await directory.create_logs(directory.files(log))
        require_same_workers()
        try:
            instant = await self.write_all(
                base, at_instant, log if appendonly else None, replaces_moves=not appendonly
            )

            def with_base(old: Manifest) -> Manifest:
                require_same_workers()
                return replace(instant.noted_in(old), shards=shards)

            if not appendonly:
                await directory.commit(
                    lambda old: keeping_later_flushes(with_base(old), old, instant.manifest)
                )
                self._drop_move_logs(instant)
                return
            async with holds.between(), self._becoming_authoritative:
                require_same_workers()
                # Until this commit a failed hold could not be undone, and a worker that died came
                # back without its log. After either, the new logs do not match memory.
                died = children != self._fleet.ready_workers()
                if died or holds.commits.left_half_done != left_half_done:
                    raise ReplyError(DIED)
                try:
                    await directory.commit(with_base)
                finally:
                    # This holds even if the commit's last sync has failed.
                    if directory.manifest.shards == shards:
                        holds.commits.log.advance(LogEvent.BASED)
                        self._end_move_logs()
        finally:
            if not holds.commits.log.is_authoritative:
                with trio.CancelScope(shield=True):
                    await self.close_logs()

    async def close_logs(self) -> None:
        """Close every log. This waits for holds, so that no log ends in the middle of one."""
        async with self._holds.between():
            if self._holds.commits.log.is_authoritative:
                self._begin_move_logs()
            self._holds.commits.log.advance(LogEvent.CLOSED)
            for child in self._fleet.living_workers():
                child.request(SwitchLog, None)

    async def record_flush(self, dbs: list[int]) -> None:
        """Make sure that no load brings back the keys that FLUSHALL has removed from these dbs."""
        async with self._becoming_authoritative:
            if not self._holds.commits.log.is_authoritative:
                await record_flush(self._directory, dbs)

    @contextlib.asynccontextmanager
    async def emptied(self, dbs: list[int]) -> AsyncIterator[None]:
        """Flush dbs durably, and keep their workers paused so that they stay empty.

        Raises ReplyError.
        """
        holds, placement = self._holds, self._fleet.placement
        owners = [placement[db] for db in dbs]
        async with holds.stopped(sorted(set(owners)), writes=True) as hold:
            if owners != [self._fleet.placement[db] for db in dbs]:
                raise ReplyError(b"TRYAGAIN The dbs have just moved to another worker")
            if failure := hold.log_failure():
                raise ReplyError(failure)
            with trio.CancelScope(shield=True):  # A hold that has written must be finished.
                now = int(time.time() * 1000)
                for child in list(hold.stops):
                    for db in (db for db in dbs if placement[db] == child.number):
                        flush = child.request(Step, CLEAR_DB.name, [db, 0, 0], now)
                        hold.error = (await hold.step(child, flush)).error or hold.error
                hold.error = await holds.commits.finish(list(hold.stops), hold.writers, hold.error)
            if hold.error:
                raise ReplyError(hold.error)
            try:
                await self.record_flush(dbs)
                for child in hold.stops:
                    await self._directory.sync_logs(child.number)
            except OSError as error:
                raise ReplyError(b"MISCONF " + os.fsencode(describe(error))) from None
            yield

    def _begin_move_logs(self) -> None:
        for child in self._fleet.living_workers():
            child.send(SwitchMoveLog(self._directory.new_move_log(child.number)))

    def _end_move_logs(self) -> None:
        self._directory.move_logs.clear()
        for child in self._fleet.living_workers():
            child.send(SwitchMoveLog(None))

    def _drop_move_logs(self, instant: Instant) -> None:
        for shard, needless in instant.move_logs.items():
            names = self._directory.move_logs[shard]
            names[:] = [name for name in names if name not in needless]

    async def write_all(
        self,
        name: str,
        at_instant: Callable[[], None] = lambda: None,
        log: str | None = None,
        replaces_moves: bool = False,
    ) -> Instant:
        """Have every worker write its dbs, as of one instant, to a file of this name.

        From that instant the workers write to `log`, if one is given, and to new move logs if the
        files are to replace the present ones.
        """
        directory, holds = self._directory, self._holds
        claims: list[Claim] = []
        try:
            async with self._fleet.switching, holds.stopped(urgent=True) as hold:
                children = sorted(hold.stops, key=lambda child: child.number)
                claims = [self._claims.take(child.number) for child in children]
                was_authoritative = holds.commits.log.is_authoritative
                all_logged = was_authoritative and not hold.log_failure()
                offsets = {n: directory.end_of_logs(n) for n in range(len(children)) if all_logged}
                moves = {shard: names.copy() for shard, names in directory.move_logs.items()}
                manifest = directory.manifest
                directory.flushed_dbs.clear()
                if replaces_moves and not was_authoritative:
                    self._begin_move_logs()
                parts = [
                    begin_part(child, log=log and directory.file(child.number, log))
                    for child in children
                ]
                tenants = records_of(self._fleet.layout.tenants.values(), self._fleet.shared)
                at_instant()
            libraries = library_codes(self._fleet.shared)
            changes = await write_set(
                directory, name, parts, libraries, lambda shard: self._claims.release(claims[shard])
            )
        finally:
            for claim in claims:
                self._claims.release(claim)
        return Instant(changes, was_authoritative, offsets, moves, manifest, tenants)

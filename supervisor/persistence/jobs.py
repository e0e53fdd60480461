"""The steps of a snapshot and of a rewrite, in the order that survives a crash at any point."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import trio

from shardkv.engine.scripts.libraries import library_codes
from shardkv.ipc.messages import BeginSnapshot, SwitchLog, SwitchMoveLog, WriteSnapshot
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.child import DIED, Pending, all_values
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.publishing import publish
from shardkv_supervisor.persistence.snapshot_claims import Claim, SnapshotClaims
from shardkv_supervisor.tasks import background_tasks


@dataclass(frozen=True)
class Instant:
    """How things stood while every worker was stopped."""

    changes: list[int]  # each worker's count
    aof_was_authoritative: bool
    marks: list[tuple[str, int]]

    def noted_in(self, manifest: Manifest) -> Manifest:
        return replace(manifest, pristine=manifest.pristine and not any(self.changes))


class Jobs:
    """One at a time. They raise ReplyError or OSError, and then the old files stand."""

    def __init__(
        self, fleet: Fleet, holds: Holds, directory: DataDirectory, claims: SnapshotClaims
    ) -> None:
        self._claims = claims
        self._fleet = fleet
        self._holds = holds
        self._directory = directory

    async def snapshot(self, at_instant: Callable[[], None]) -> list[int]:
        """Gives each worker's count of changes at the instant."""
        directory = self._directory
        await directory.attach()
        name = f"dump-{directory.new_generation()}.rdb"
        moves = self._next_move_log(not self._holds.commits.aof_is_authoritative)
        instant = await self.write_set(name, None, at_instant, moves)

        def with_snapshot(old: Manifest) -> Manifest:
            new = replace(instant.noted_in(old), snapshot=name, marks=instant.marks)
            return new if instant.aof_was_authoritative else replace(new, base=None, logs=[])

        if instant.aof_was_authoritative:
            await directory.sync_logs()  # they win at the next start, so they must have as much
        await directory.commit(with_snapshot)
        self._drop_move_logs_before(moves)
        return instant.changes

    async def publish(self) -> None:
        """Follows a snapshot. It may also raise FileError."""
        settings = self._fleet.shared.settings
        if settings.publish_snapshot:
            await publish(self._directory, settings.dbfilename)

    async def rewrite(self, at_instant: Callable[[], None]) -> None:
        directory, holds = self._directory, self._holds
        settings = self._fleet.shared.settings
        await directory.attach()
        generation = directory.new_generation()
        base = f"base-{generation}.{'rdb' if settings.aof_use_rdb_preamble else 'aof'}"
        log = f"log-{generation}.aof"
        children = self._fleet.ready_workers()
        left_half_done = holds.commits.left_half_done
        await directory.create_logs(log)
        if holds.commits.aof_is_authoritative:
            await directory.commit(lambda old: replace(old, logs=[*old.logs, log]))
            # So that little is left to sync while all are stopped, which is when it counts.
            with contextlib.suppress(OSError):
                await directory.sync_logs()
        try:
            moves = self._next_move_log(not settings.appendonly)
            next_log = log if settings.appendonly else None
            instant = await self.write_set(base, next_log, at_instant, moves)

            def with_base(old: Manifest) -> Manifest:
                return replace(instant.noted_in(old), base=base, logs=[log], marks=[])

            if holds.commits.aof_is_authoritative or not settings.appendonly:
                await directory.commit(with_base)
            else:
                async with holds.between():
                    # Until now nothing could be undone, and the dead came back without a log.
                    died = children != self._fleet.ready_workers()
                    if died or holds.commits.left_half_done != left_half_done:
                        raise ReplyError(DIED)
                    await directory.commit(with_base)
            self._drop_move_logs_before(moves)
        finally:
            if settings.appendonly and directory.manifest.logs == [log]:
                holds.commits.aof_is_authoritative = True
                self._switch_move_logs(None)
                directory.move_logs = []
            elif not holds.commits.aof_is_authoritative:
                with trio.CancelScope(shield=True):
                    await self.close_logs()

    async def close_logs(self) -> None:
        """Between holds, so that no log ends in the middle of one."""
        async with self._holds.between():
            if self._holds.commits.aof_is_authoritative:
                self._switch_move_logs(self._directory.new_move_log())
            self._holds.commits.aof_is_authoritative = False
            for child in self._fleet.living_workers():
                child.request(SwitchLog, None)

    async def forget_data(self) -> None:
        """FLUSHALL has run without the log, so the files that there are must not be loaded."""
        self._directory.move_logs = []
        self._switch_move_logs(None)
        await self._directory.commit(
            lambda old: replace(old, snapshot=None, base=None, logs=[], marks=[])
        )

    def _next_move_log(self, is_wanted: bool) -> str | None:
        return self._directory.new_move_log() if is_wanted else None

    def _switch_move_logs(self, name: str | None) -> None:
        for child in self._fleet.living_workers():
            child.send(SwitchMoveLog(name and self._directory.file(child.number, name)))

    def _drop_move_logs_before(self, name: str | None) -> None:
        names = self._directory.move_logs
        if name in names:
            del names[: names.index(name)]

    async def write_set(
        self, name: str, log: str | None, at_instant: Callable[[], None], moves: str | None = None
    ) -> Instant:
        """Have every worker write its dbs, as of one instant, to a file of this name."""
        directory, holds = self._directory, self._holds
        file = directory.file
        claims: list[Claim] = []

        async def release_after(write: Pending, claim: Claim) -> None:
            await write.answered.wait()
            self._claims.release(claim)

        try:
            async with holds.stopped() as hold:
                children = sorted(hold.stops, key=lambda child: child.number)
                claims = [self._claims.take(child.number) for child in children]
                was_authoritative = holds.commits.aof_is_authoritative
                all_logged = was_authoritative and not hold.log_failure()
                marks = [directory.end_of_logs(c.number) for c in children] if all_logged else []
                # Each obeys these before its Release. If their answers were awaited under the
                # hold, a worker that stalled now would keep all the others stopped.
                switches = [c.request(SwitchLog, file(c.number, log)) for c in children if log]
                if moves is not None:
                    self._switch_move_logs(moves)
                begins = [child.request(BeginSnapshot, None) for child in children]
                at_instant()
            functions = list(library_codes(self._fleet.shared).values())
            writes = []
            for child in children:
                path = file(child.number, name)
                writes.append(child.request(WriteSnapshot, path, name.endswith(".aof"), functions))
                functions = []  # the first shard's file has them, for those who take it to Redis
            releases = (partial(release_after, *pair) for pair in zip(writes, claims, strict=True))
            async with background_tasks(*releases):
                await all_values([*switches, *begins, *writes])
        finally:
            for claim in claims:
                self._claims.release(claim)
        return Instant([begin.answer.value for begin in begins], was_authoritative, marks)

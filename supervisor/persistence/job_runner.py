"""Carrying out a save or a rewrite that the scheduler has started, and recording how it ends."""

import contextlib
import logging
import os
from collections import Counter
from collections.abc import AsyncIterator, Callable
from functools import partial

import trio

from shardkv.persistence.files import FileError, describe
from shardkv.protocol.errors import DIED, ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.job_history import JobHistory
from shardkv_supervisor.persistence.job_run import JobRun, is_absence
from shardkv_supervisor.persistence.job_triggers import JobTriggers
from shardkv_supervisor.persistence.jobs import Jobs
from shardkv_supervisor.persistence.save_rules import Job
from shardkv_supervisor.persistence.shard_rewrites import (
    NOT_ANSWERING,
    STALL_SECONDS,
    ShardRewrite,
    is_stuck,
    wait_for_stall,
)
from shardkv_supervisor.persistence.snapshot_claims import SnapshotClaims
from shardkv_supervisor.tasks import background_tasks

_log = logging.getLogger("shardkv")


class JobRunner:
    def __init__(
        self,
        fleet: Fleet,
        directory: DataDirectory,
        jobs: Jobs,
        claims: SnapshotClaims,
        history: JobHistory,
        triggers: JobTriggers,
        rewrite_is_wanted: Callable[[], bool],
    ) -> None:
        self._fleet = fleet
        self._directory = directory
        self._jobs = jobs
        self._claims = claims
        self._history = history
        self._triggers = triggers
        self._rewrite_is_wanted = rewrite_is_wanted

    async def carry_out(self, run: JobRun) -> None:
        """It never raises. Afterwards `run.error` says whether the job failed."""
        run.error = b"ERR The save was aborted"
        try:
            with run.scope:
                await (self._rewrite_by_shard(run) if run.parts else self._run_on_all(run))
                run.error = b""
                is_whole = run.job is not Job.REWRITE or not self._triggers.left_behind
                self._history.note_success(run, is_whole)
        except (ReplyError, OSError) as error:
            self._history.note_failure(run, error)
        if run.scope.cancelled_caught and not run.parts and not self._fleet.all_ready():
            self._history.note_obstacle(run.job, DIED)
        await self._directory.remove_unused()

    @contextlib.asynccontextmanager
    async def with_every_worker(self, run: JobRun) -> AsyncIterator[None]:
        """Wait for the backups and restores of single dbs, and watch the job for a stall."""
        async with background_tasks(partial(self._give_way_if_stalled, run)):
            await self._claims.wait_for_present()
            yield

    async def _run_on_all(self, run: JobRun) -> None:
        triggers = self._triggers
        sync_failures: Counter[int] = Counter()
        flushes = 0

        def at_instant() -> None:
            nonlocal flushes, sync_failures
            run.has_instant = True
            sync_failures = triggers.sync_failures.copy()
            flushes = triggers.unsaved_flushes
            run.under_way.set()

        async with self.with_every_worker(run):
            run.instant_due = trio.current_time() + STALL_SECONDS
            if run.job is Job.REWRITE:
                await self._jobs.rewrite_all(at_instant)
                triggers.size_after_rewrite = self._directory.log_size()
                for shard in self._fleet.workers:
                    triggers.note_log_replaced(shard, sync_failures[shard])
            else:
                changes = await self._jobs.snapshot(at_instant)
                await self._publish(run)
                triggers.note_saved(changes, flushes)

    async def _rewrite_by_shard(self, run: JobRun) -> None:
        """Raises if the disk fails for any shard, or if no worker could take part."""
        triggers = self._triggers
        sync_failures: Counter[int] = Counter()
        names = self._jobs.names_for_rewrite()
        sizes: dict[
            int, int
        ] = {}  # Taken as each part ends, which may be long before the job does.

        def at_instant(shard: int) -> None:
            run.has_instant = True
            sync_failures[shard] = triggers.sync_failures[shard]

        async def rewrite(part: ShardRewrite) -> None:
            await part.run(self._jobs, self._claims, names, at_instant)
            if part.failure is None:
                sizes[part.shard] = self._directory.load_size(part.shard)
                triggers.note_log_replaced(part.shard, sync_failures[part.shard])

        async with trio.open_nursery() as nursery:
            for part in run.parts.values():
                nursery.start_soon(rewrite, part)
            for part in run.parts.values():
                await part.under_way.wait()
            if run.has_instant:
                run.under_way.set()
        failures = {shard: part.failure for shard, part in run.parts.items() if part.failure}
        absent = {shard for shard, failure in failures.items() if is_absence(failure)}
        triggers.left_behind |= absent
        for shard in failures.keys() - absent:
            raise failures[shard]
        for shard in absent:
            if len(absent) == len(run.parts):
                raise failures[shard]
            self._history.note_failure(run, failures[shard])
        others = [self._directory.load_size(n) for n in self._fleet.workers if n not in sizes]
        triggers.size_after_rewrite = sum([*sizes.values(), *others])

    async def _give_way_if_stalled(self, run: JobRun) -> None:
        """Abort a job that waits for a stuck worker, once the others' logs need a rewrite."""

        def is_stalled() -> bool:
            awaited = [n for n in self._fleet.workers if self._claims.has(n) or not run.has_instant]
            stuck = [worker for worker in awaited if is_stuck(self._fleet, worker)]
            return bool(stuck) or run.is_overdue()

        await wait_for_stall(is_stalled, self._rewrite_is_wanted)
        if run.job is not Job.TRANSFER:
            self._history.note_failure(run, ReplyError(NOT_ANSWERING))
        run.scope.cancel()

    async def _publish(self, run: JobRun) -> None:
        try:
            await self._jobs.publish()
        except (OSError, FileError) as error:
            cause = describe(error)
            _log.error("the snapshot is saved, but not published: %s", cause)
            run.publishing_error = b"ERR Saved, but not published: " + os.fsencode(cause)
        self._history.note_published(run)

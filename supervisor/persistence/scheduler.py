"""Deciding when SAVE, BGSAVE and BGREWRITEAOF run. One job runs at a time in the whole server.

    save_rules.py    what a request gets while another job is running
    job_triggers.py  when a job is due without a request
    job_runner.py    runs a job, and records its outcome in job_history.py
    jobs.py          the steps of a job, in the order that survives a crash

A job's *instant* is the moment whose data it writes. A job goes through these states:

    due or scheduled -> running, before its instant -> under way -> ended

A snapshot needs every worker at one instant. So does a rewrite while the log is off or being turned
on. Once the log is authoritative, each shard's rewrite is a part of its own (shard_rewrites.py):

    supervisor                                      worker
      creates log-8, and adds it to the manifest
      ---- Pause, SwitchLog, BeginSnapshot, Release --->  the instant: writes now go to log-8
      ---- WriteSnapshot ------------------------------>  writes base-8 in slices, and syncs it
      commits base-8 and log-8 as the shard's entry
      deletes the old files, when the job ends

Invariants:

- New files count only once the manifest names them, so a job may fail or be killed at any step.
- No job changes a shard's entry while its worker loads (`before_reload`).
- A worker that is down or stuck keeps no other worker's log from being rewritten. Its own part is
  given up and tried again later, and a snapshot that it stalls gives way to a rewrite.
- Only a failure of the disk refuses writes. An absent worker shows in INFO and refuses none.
"""

import contextlib
import logging
import math
import os
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator
from functools import partial

import trio

from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.job_history import JobHistory
from shardkv_supervisor.persistence.job_run import ABSENCE_ERRORS, JobRun
from shardkv_supervisor.persistence.job_runner import JobRunner
from shardkv_supervisor.persistence.job_triggers import JobTriggers
from shardkv_supervisor.persistence.jobs import Jobs
from shardkv_supervisor.persistence.purges import Purge, list_as_purged
from shardkv_supervisor.persistence.recovery import Recovery
from shardkv_supervisor.persistence.save_report import SaveReport
from shardkv_supervisor.persistence.save_rules import Job, SaveCoordinator, Verdict
from shardkv_supervisor.persistence.shard_rewrites import ShardRewrite, obstacle_to_snapshot
from shardkv_supervisor.persistence.snapshot_claims import Result, SnapshotClaims

_log = logging.getLogger("shardkv")

_CHECK_PERIOD = 0.1
_STOPPING = b"ERR The server is shutting down"
_REFUSALS = {
    (Job.BGSAVE, Job.SAVE): b"ERR Background save already in progress",
    (Job.BGSAVE, Job.BGSAVE): b"ERR Background save already in progress",
    (Job.REWRITE, Job.REWRITE): b"ERR Background append only file rewriting already in progress",
    (Job.REWRITE, Job.BGSAVE): (
        b"ERR Another child process is active (AOF?): can't BGSAVE right now. Use BGSAVE SCHEDULE"
        b" in order to schedule a BGSAVE whenever possible."
    ),
}


class _MovedError(Exception):
    """The workers that have been claimed are no longer those of the dbs."""


class Saves:
    def __init__(
        self,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        recovery: Recovery,
        nursery: trio.Nursery,
    ) -> None:
        self.suspended = False  # The server is stopping, so only the final save may start.
        self._fleet = fleet
        self._log_state = log = holds.commits.log
        self._directory = directory
        self._recovery = recovery
        self._nursery = nursery
        self._claims = claims = SnapshotClaims(fleet)
        self._jobs = jobs = Jobs(fleet, holds, directory, claims)
        self._history = history = JobHistory(fleet)
        self._triggers = triggers = JobTriggers(fleet, log, directory, recovery, history)
        self._runner = JobRunner(
            fleet, directory, jobs, claims, history, triggers, self._rewrite_by_shard_is_wanted
        )
        self._report = SaveReport(fleet, log, directory, history, triggers)
        self._coordinator = SaveCoordinator()
        self._run: JobRun | None = None
        self._purge: Purge | None = None
        self._users: Counter[int] = Counter()  # By worker, the calls of `on_workers` under way.
        self._swaps: dict[int, trio.Event] = {}  # By worker, the end of the swap that it is in.

    # Requests

    async def save(self) -> None:
        if error := (await self._save()).publishing_error:
            raise ReplyError(error)

    async def save_in_turn(self) -> None:
        """Make the data durable, once the running job has ended."""
        await self._wait_for_turn()
        await self._save()

    async def bring_files_up_to_date(self) -> None:
        """Make sure that no load goes back to data that is older than now. Raises ReplyError."""
        if self._log_state.is_authoritative:
            try:
                await self._directory.sync_logs()
            except OSError as error:
                raise ReplyError(b"MISCONF " + os.fsencode(describe(error))) from None
        elif self._directory.manifest.has_files() or self._run is not None:
            await self.save_in_turn()

    async def save_finally(self, patience: float) -> bool:
        """False if some worker was down or stuck for so many seconds. Raises if the disk fails."""
        deadline = trio.current_time() + patience
        while trio.current_time() < deadline:
            while self._run is not None:  # A client's job may start as soon as the last one ends.
                await self.abort(*Job)
            if obstacle_to_snapshot(self._fleet):
                await trio.sleep(_CHECK_PERIOD)
                continue
            self._coordinator.request(Job.SAVE)
            run = self._launch(Job.SAVE)
            with trio.move_on_at(deadline):
                await run.under_way.wait()
            if not run.has_instant:
                run.scope.cancel()
            await self._wait_while_it_progresses(run, patience)
            if not run.error:
                return True
            if not run.scope.cancel_called and not run.error.startswith(ABSENCE_ERRORS):
                raise ReplyError(run.error)
        return False

    async def background_save(self, *, schedule: bool, defer: bool) -> bool:
        return await self._start(Job.BGSAVE, schedule, defer)

    async def rewrite_log(self, *, defer: bool) -> bool:
        return await self._start(Job.REWRITE, False, defer)

    async def on_workers(
        self, find_workers: Callable[[], list[int]], work: Callable[[], Awaitable[Result]]
    ) -> Result:
        """Run a backup, a restore or a move. A job may interrupt it, and then it starts again.

        Dbs may move until their workers have been claimed, so those are then looked up again.
        Everything claims them in the same order, so nothing deadlocks.
        """

        async def checked_work() -> Result:
            while swaps := [self._swaps[each] for each in workers if each in self._swaps]:
                await swaps[0].wait()
            if self.suspended:
                raise ReplyError(_STOPPING)
            if find_workers() != workers:
                raise _MovedError
            self._users.update(workers)
            try:
                return await work()
            finally:
                self._users.subtract(workers)

        while True:
            workers = find_workers()
            claimed: Callable[[], Awaitable[Result]] = checked_work
            for worker in sorted(workers):
                claimed = partial(self._claims.run, worker, claimed)
            with contextlib.suppress(_MovedError):
                return await claimed()

    def allows_swap(self, workers: list[int]) -> bool:
        """Whether nothing relies on which dbs these workers have. One shard's rewrite does not."""
        is_for_all = self._run is not None and not self._run.parts
        return not (self.suspended or is_for_all or any(self._users[each] for each in workers))

    @contextlib.contextmanager
    def swapping(self, workers: list[int]) -> Iterator[None]:
        """No backup, restore or move begins on these workers meanwhile."""
        ended = trio.Event()
        self._swaps |= dict.fromkeys(workers, ended)
        try:
            yield
        finally:
            for worker in workers:
                del self._swaps[worker]
            ended.set()

    async def wait_for_commit(self) -> None:
        """Until no job for all workers is between its instant and its end."""
        while (run := self._run) is not None and run.has_instant and not run.parts:
            await run.ended.wait()

    @contextlib.asynccontextmanager
    async def exclusively(self) -> AsyncIterator[Jobs]:
        """Run a backup of every db as the one job, once its turn has come."""
        await self._wait_for_turn()
        self._coordinator.request(Job.TRANSFER)
        run = self._run = JobRun(Job.TRANSFER)
        try:
            with run.scope:
                async with self._runner.with_every_worker(run):
                    yield self._jobs
        finally:
            self._run = None
            self._coordinator.finish()
            run.ended.set()
            self._start_what_is_due()  # Otherwise a series of backups could starve the saves.
        if run.scope.cancelled_caught:
            raise ReplyError(b"ERR Aborted, because the server is stopping or a worker has died")

    async def abort(self, *jobs: Job) -> None:
        """End the running job if it is one of these, and wait until it has.

        One db's backup or restore is no such job. It is ended only once saves are `suspended`.
        """
        run = self._run
        if run is not None and run.job in jobs:
            run.scope.cancel()
            await run.ended.wait()
        if self.suspended:
            await self._fleet.wait_for_switch()  # Its target must not drop the copy.
        if self.suspended and self._run is None:
            self._claims.interrupt_all()

    # Events

    async def before_reload(self, worker: int) -> None:
        """End whatever could replace the worker's files."""
        run = self._run
        if run is None or not run.parts:
            await self.abort(*Job)
        elif worker in run.parts:
            await run.parts[worker].abort()

    async def after_flush(self, dbs: list[int], is_host: bool) -> None:
        """Make a FLUSHALL durable, if there are save points.

        As in Redis, the host's also aborts a BGSAVE and is followed by a snapshot. A tenant's
        leaves the jobs alone, since they are its neighbours' too.
        """
        has_save_points = bool(self._fleet.shared.settings.save)
        if is_host and self._run is not None and self._run.job is Job.BGSAVE:
            self._run.scope.cancel()
        if has_save_points:
            try:
                await self._jobs.record_flush(dbs)
            except OSError as error:
                _log.error("FLUSHALL is not on disk until the next save: %s", describe(error))
        if is_host and has_save_points:
            self._triggers.unsaved_flushes += 1
            # This is a SAVE so that, as in Redis, a BGSAVE right after FLUSHALL is accepted.
            self._coordinator.schedule(Job.SAVE)
        self._start_what_is_due()

    def emptied(self, dbs: list[int]) -> contextlib.AbstractAsyncContextManager[None]:
        return self._jobs.emptied(dbs)

    def save_soon(self) -> None:
        """The data has been replaced, and no log has that."""
        if self._fleet.shared.settings.save or self._directory.manifest.has_files():
            self._coordinator.schedule(Job.SAVE)

    def note_departure(self, shard: int, size: int) -> None:
        """Dbs of so many bytes have moved away, and a load of the shard would still read them."""
        self._triggers.note_departure(shard, size)

    def note_swap(self) -> None:
        self._triggers.note_swap()

    def forget_shard(self, shard: int) -> None:
        """The manifest no longer has it."""
        self._triggers.note_log_replaced(shard, self._triggers.sync_failures[shard])
        self._directory.move_logs.pop(shard, None)
        if self._purge is not None:
            self._purge.logs.discard(shard)

    def purge_files(self) -> None:
        """A db is no longer to be on disk, so replace the files that may have its keys."""
        settings, running = self._fleet.shared.settings, self._coordinator.running
        self._purge = Purge.plan(settings, self._directory.manifest, self._fleet.workers, running)
        if settings.appendonly:
            self._coordinator.schedule(Job.REWRITE)
        if self._purge.snapshot:
            self._coordinator.schedule(Job.SAVE)
        elif self._purge.is_done() and not self._directory.move_log_size():
            self._nursery.start_soon(self._finish_purge, self._purge)  # There may never be a job.

    def distrust_log(self, shard: int, refusal: bytes) -> None:
        """A sync of the shard's log has failed."""
        if self._fleet.shared.settings.appendonly:
            self._triggers.note_sync_failure(shard, refusal)

    async def follow_appendonly(self) -> None:
        """Start or close the logs, after the directive has changed."""
        await self.abort(Job.REWRITE)
        self._history.rewrites.failed_at = -math.inf
        if not self._fleet.shared.settings.appendonly:
            self._coordinator.unschedule(Job.REWRITE)
            await self._jobs.close_logs()
            if self._run is not None and self._run.parts:  # It began while the logs were closing.
                await self.abort(Job.REWRITE)
            self._triggers.note_logs_closed()
        self._start_what_is_due()

    async def watch(self) -> None:
        """Start each job that becomes due, for as long as the server runs."""
        self._triggers.size_after_rewrite = self._directory.log_size()
        while True:
            self._start_what_is_due()
            await trio.sleep(_CHECK_PERIOD)

    # Reports

    @property
    def last_save(self) -> int:
        return self._history.last_save

    def report(self) -> dict[str, int | str]:
        return self._recovery.report() | self._report.fields(self._run, self._coordinator.scheduled)

    def log_is_failing(self) -> bool:
        return self._report.log_is_failing()

    def reset_counts(self) -> None:
        self._history.snapshots.count = self._history.rewrites.count = 0

    # Internals

    async def _wait_for_turn(self) -> None:
        while self._run is not None:
            await self._run.ended.wait()
        if self.suspended:
            raise ReplyError(_STOPPING)

    async def _wait_while_it_progresses(self, run: JobRun, patience: float) -> None:
        """Wait for the job's end, and abort it if a worker is stopped or stuck in a script."""
        fleet = self._fleet
        while not run.ended.is_set():
            with trio.move_on_after(patience):
                await run.ended.wait()
            if obstacle_to_snapshot(fleet) or any(c.is_suspended() for c in fleet.living_workers()):
                run.scope.cancel()

    async def _save(self) -> JobRun:
        run = await self._request(Job.SAVE)
        assert run is not None
        await run.ended.wait()
        if run.error:
            raise ReplyError(run.error)
        return run

    async def _request(
        self, job: Job, schedule: bool = False, defer: bool = False
    ) -> JobRun | None:
        """Start the job, after waiting if the rules say so. None means that it is scheduled."""
        while True:
            if not self._goes_by_shard(job):
                self._fleet.ready_workers()  # It raises unless every worker is ready.
            verdict = self._coordinator.request(job, schedule=schedule, defer=defer)
            if verdict is Verdict.START:
                return self._launch(job)
            if verdict is Verdict.SCHEDULED:
                return None
            assert self._run is not None
            if verdict is Verdict.REFUSED and (defer or not self._run.scope.cancel_called):
                raise ReplyError(_REFUSALS[self._run.job, job])
            await self._run.ended.wait()

    async def _start(self, job: Job, schedule: bool, defer: bool) -> bool:
        """True once the job has its instant. False if it must first wait for other work."""
        run = await self._request(job, schedule, defer)
        if run is None or ((schedule or job is Job.REWRITE) and self._claims.any()):
            return False
        await run.under_way.wait()
        if run.error and not run.has_instant:
            raise ReplyError(run.error)
        return True

    def _start_what_is_due(self) -> None:
        if self._run is not None or self.suspended:
            return
        for job in [*self._coordinator.scheduled, *self._triggers.due_jobs()]:
            if (obstacle := obstacle_to_snapshot(self._fleet)) and not self._goes_by_shard(job):
                self._history.note_obstacle(job, obstacle)
                continue
            is_asked_for = job in self._coordinator.scheduled
            self._coordinator.request(job)
            self._launch(job, None if is_asked_for else self._triggers.shards_to_rewrite() or None)
            return

    def _launch(self, job: Job, shards: Iterable[int] | None = None) -> JobRun:
        """`shards` limits a rewrite that goes shard by shard. By default it covers them all."""
        run = self._run = JobRun(job)
        if self._goes_by_shard(job):
            shards = self._fleet.workers if shards is None else shards
            run.parts = {shard: ShardRewrite(self._fleet, shard) for shard in shards}
        self._nursery.start_soon(self._carry_out, run, self._purge)
        return run

    async def _carry_out(self, run: JobRun, purge: Purge | None) -> None:
        await self._runner.carry_out(run)
        if purge is not None and purge is self._purge:
            await self._advance_purge(purge, run)
        self._run = None
        scheduled = self._coordinator.finish()
        run.under_way.set()
        run.ended.set()
        if scheduled is not None:
            self._start_what_is_due()

    async def _advance_purge(self, purge: Purge, run: JobRun) -> None:
        purge.note_ended(run, self._directory.manifest)
        await self._finish_purge(purge)

    async def _finish_purge(self, purge: Purge) -> None:
        if purge is self._purge and purge.is_done():
            self._purge = None
            still_off = purge.dbs & self._fleet.shared.settings.unlogged_dbs()
            with contextlib.suppress(OSError):  # The next start then purges again.
                await list_as_purged(self._directory, still_off)

    def _goes_by_shard(self, job: Job) -> bool:
        return job is Job.REWRITE and self._log_state.is_authoritative

    def _rewrite_by_shard_is_wanted(self) -> bool:
        is_scheduled = Job.REWRITE in self._coordinator.scheduled
        is_due = is_scheduled or bool(self._triggers.shards_to_rewrite())
        return is_due and self._goes_by_shard(Job.REWRITE)

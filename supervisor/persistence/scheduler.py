"""Deciding, running and reporting SAVE, BGSAVE and BGREWRITEAOF for the whole server.

One job runs at a time. save_rules.py says what a request gets while another job is running, and
jobs.py has the steps. A job goes through these states:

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
import time
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

import trio

from shardkv.engine.shared_state import CONDITIONS
from shardkv.ipc.scoreboard import CHANGES, LOG_FAILING, SAVED_KEYS
from shardkv.persistence.files import FileError, describe
from shardkv.protocol.errors import LOADING, ReplyError
from shardkv_supervisor.children.child import DIED
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.commits import LogMode
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.jobs import Jobs
from shardkv_supervisor.persistence.purges import Purge, list_as_purged
from shardkv_supervisor.persistence.recovery import Recovery
from shardkv_supervisor.persistence.save_rules import (
    Job,
    SaveCoordinator,
    Verdict,
    rewrite_back_off,
    rewrite_is_due,
    save_is_due,
)
from shardkv_supervisor.persistence.shard_rewrites import (
    NOT_ANSWERING,
    STALL_SECONDS,
    ShardRewrite,
    is_stuck,
    obstacle_of,
    obstacle_to_rewrite,
    wait_for_stall,
)
from shardkv_supervisor.persistence.snapshot_claims import Result, SnapshotClaims
from shardkv_supervisor.tasks import background_tasks

_log = logging.getLogger("shardkv")

_CHECK_PERIOD = 0.1
_RETRY_DELAY = 2.0
_MOST_MOVED = 256 << 20  # bytes of move logs, after which a snapshot replaces them
_STOPPING = b"ERR The server is shutting down"
_WORKERS_ABSENT = (LOADING, DIED, b"BUSY ")
_NAMES = {Job.SAVE: "save", Job.BGSAVE: "background save", Job.REWRITE: "log rewrite"}
_REFUSALS = {
    (Job.BGSAVE, Job.SAVE): b"ERR Background save already in progress",
    (Job.BGSAVE, Job.BGSAVE): b"ERR Background save already in progress",
    (Job.REWRITE, Job.REWRITE): b"ERR Background append only file rewriting already in progress",
    (Job.REWRITE, Job.BGSAVE): (
        b"ERR Another child process is active (AOF?): can't BGSAVE right now. Use BGSAVE SCHEDULE"
        b" in order to schedule a BGSAVE whenever possible."
    ),
}


@dataclass
class History:
    """Of one kind of job."""

    count: int = 0
    failures_in_a_row: int = 0  # of the disk
    # Why the last one could not be done, if a busy or dead worker was the cause. This refuses no
    # writes, since the other workers are sound.
    obstacle: bytes = b""
    last_seconds: int = -1
    failed_at: float = -math.inf


@dataclass
class JobRun:
    job: Job
    began: float = field(default_factory=trio.current_time)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    instant_due: float = math.inf
    has_instant: bool = False
    is_superseded: bool = False  # it was aborted by a FLUSHALL
    flushes: int = 0  # those of all dbs that its instant came after
    purge: Purge | None = None  # the one that was under way when it began
    parts: dict[int, ShardRewrite] = field(default_factory=dict)  # of a rewrite, by shard
    under_way: trio.Event = field(default_factory=trio.Event)  # it has its instant, or has ended
    ended: trio.Event = field(default_factory=trio.Event)
    error: bytes = b""
    publishing_error: bytes = b""  # the snapshot itself is safe


class Saves:
    def __init__(
        self,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        recovery: Recovery,
        nursery: trio.Nursery,
    ) -> None:
        self.last_save = int(time.time())
        self.suspended = False  # nothing starts by itself
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._recovery = recovery
        self._nursery = nursery
        self._claims = SnapshotClaims(fleet)
        self._jobs = Jobs(fleet, holds, directory, self._claims)
        self._coordinator = SaveCoordinator()
        self._run: JobRun | None = None
        self._saved_at = trio.current_time()
        self._snapshots = History()
        self._rewrites = History()
        self._is_unpublished = False  # the last snapshot is not at dbfilename, though it should be
        self._size_after_rewrite = 0
        self._flushes = 0  # of all dbs, that no snapshot has recorded
        self._sync_failures: Counter[int] = Counter()  # by shard, that no rewrite has made up for
        self._purge: Purge | None = None
        self._left_behind: set[int] = set()  # shards whose workers missed the last rewrite

    async def save(self) -> None:
        if error := (await self._save()).publishing_error:
            raise ReplyError(error)

    async def save_in_turn(self) -> None:
        """Make the data durable, once the running job has ended."""
        await self._wait_for_turn()
        await self._save()

    async def save_finally(self, patience: float) -> bool:
        """False if some worker was down or stuck for so many seconds. Raises if the disk fails."""
        deadline = trio.current_time() + patience
        while trio.current_time() < deadline:
            while self._run is not None:  # a client's job may have been waiting for the last to end
                await self.abort(*Job)
            if self._obstacle():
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
            if not run.scope.cancel_called and not run.error.startswith(_WORKERS_ABSENT):
                raise ReplyError(run.error)
        return False

    async def _wait_while_it_progresses(self, run: JobRun, patience: float) -> None:
        """Abort it if a worker that has yet to finish its part is stopped or stuck in a script."""
        while not run.ended.is_set():
            with trio.move_on_after(patience):
                await run.ended.wait()
            if self._obstacle() or any(c.is_suspended() for c in self._fleet.living_workers()):
                run.scope.cancel()

    async def background_save(self, *, schedule: bool, defer: bool) -> bool:
        return await self._start(Job.BGSAVE, schedule, defer)

    async def rewrite_log(self, *, defer: bool) -> bool:
        return await self._start(Job.REWRITE, False, defer)

    async def on_worker(self, worker: int, work: Callable[[], Awaitable[Result]]) -> Result:
        """Run one db's backup or restore. A job may interrupt it, and then it starts again."""

        async def unless_stopping() -> Result:
            if self.suspended:
                raise ReplyError(_STOPPING)
            return await work()

        return await self._claims.run(worker, unless_stopping)

    @contextlib.asynccontextmanager
    async def exclusively(self) -> AsyncIterator[Jobs]:
        """Run a backup of every db as the one job, once its turn has come."""
        await self._wait_for_turn()
        self._coordinator.request(Job.TRANSFER)
        run = self._run = JobRun(Job.TRANSFER)
        try:
            with run.scope:
                async with background_tasks(partial(self._give_way_if_stalled, run)):
                    await self._claims.wait_for_present()
                    yield self._jobs
        finally:
            self._run = None
            self._coordinator.finish()
            run.ended.set()
            self._start_what_is_due()  # before the next transfer, so that they starve no save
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
        if self.suspended and self._run is None:
            self._claims.interrupt_all()

    async def before_reload(self, worker: int) -> None:
        """End whatever could replace the worker's files."""
        run = self._run
        if run is None or not run.parts:
            await self.abort(*Job)
        elif worker in run.parts:
            await run.parts[worker].abort()

    async def after_flush(self) -> None:
        """What FLUSHALL removed must not come back from a snapshot."""
        has_save_points = bool(self._fleet.shared.settings.save)
        files_are_stale = has_save_points and not self._holds.commits.aof_is_authoritative
        run = self._run
        if run is not None and (run.job is Job.BGSAVE or (files_are_stale and run.has_instant)):
            run.is_superseded = True
            run.scope.cancel()
        if has_save_points:
            self._flushes += 1
            self._coordinator.schedule(Job.SAVE)  # as in Redis, a BGSAVE that follows is accepted
        if files_are_stale:
            try:
                await self._jobs.forget_data()
            except OSError as error:
                _log.error("FLUSHALL is not on disk until the next save: %s", describe(error))
        self._start_what_is_due()

    def purge_files(self) -> None:
        """A db is no longer to be on disk, so replace the files that may have its keys."""
        manifest, settings = self._directory.manifest, self._fleet.shared.settings
        is_saving = self._coordinator.running in (Job.SAVE, Job.BGSAVE)
        has_logs = settings.appendonly or manifest.has_logs() or bool(self._run and not is_saving)
        needs_snapshot = (
            bool(manifest.snapshot) or is_saving or (has_logs and not settings.appendonly)
        )
        logs = set(self._fleet.workers if has_logs else [])
        self._purge = Purge(settings.unlogged_dbs(), logs, needs_snapshot)
        if settings.appendonly:
            self._coordinator.schedule(Job.REWRITE)
        if needs_snapshot:
            self._coordinator.schedule(Job.SAVE)

    async def _advance_purge(self, run: JobRun) -> None:
        purge = run.purge
        if purge is None or purge is not self._purge:
            return
        if run.parts:
            purge.logs -= {shard for shard, part in run.parts.items() if part.failure is None}
        elif not run.error and (run.job is Job.REWRITE or not self._directory.manifest.has_logs()):
            purge.logs.clear()
        if run.job is not Job.REWRITE and not run.error and not run.publishing_error:
            purge.snapshot = False
        if purge.is_done():
            self._purge = None
            with contextlib.suppress(OSError):  # The next start then purges again.
                await list_as_purged(
                    self._directory, purge.dbs & self._fleet.shared.settings.unlogged_dbs()
                )

    def distrust_log(self, shard: int, refusal: bytes) -> None:
        """A sync has failed. Writes are refused until a rewrite has replaced the log."""
        if self._fleet.shared.settings.appendonly:
            self._sync_failures[shard] += 1
            self._fleet.share(CONDITIONS, b"log-unsound", refusal)

    async def follow_appendonly(self) -> None:
        """The directive has changed."""
        await self.abort(Job.REWRITE)
        self._rewrites.failed_at = -math.inf
        if not self._fleet.shared.settings.appendonly:
            self._coordinator.unschedule(Job.REWRITE)
            await self._jobs.close_logs()
            if self._run is not None and self._run.parts:  # It began while the logs were closing.
                await self.abort(Job.REWRITE)
            self._left_behind.clear()
            self._forgive_sync_failures(self._sync_failures.copy())
        self._start_what_is_due()

    async def watch(self) -> None:
        self._size_after_rewrite = self._directory.log_size()
        while True:
            self._start_what_is_due()
            await trio.sleep(_CHECK_PERIOD)

    def report(self) -> dict[str, int | str]:
        running = self._coordinator.running
        seconds = int(trio.current_time() - self._run.began) if self._run else -1
        scoreboard = self._fleet.scoreboard
        appendonly = self._fleet.shared.settings.appendonly
        snapshots_fail = self._is_failing(Job.BGSAVE) or self._is_unpublished
        report: dict[str, int | str] = {
            **self._recovery.report(),
            "current_save_keys_processed": sum(scoreboard.stats(SAVED_KEYS)) if running else 0,
            "rdb_changes_since_last_save": self._unsaved_changes(),
            "rdb_bgsave_in_progress": int(running is Job.BGSAVE),
            "rdb_last_save_time": self.last_save,
            "rdb_last_bgsave_status": "err" if snapshots_fail else "ok",
            "rdb_last_bgsave_time_sec": self._snapshots.last_seconds,
            "rdb_current_bgsave_time_sec": seconds if running is Job.BGSAVE else -1,
            "rdb_saves": self._snapshots.count,
            "rdb_last_cow_size": 0,
            "aof_enabled": int(appendonly),
            "aof_rewrite_in_progress": int(running is Job.REWRITE),
            "aof_rewrite_scheduled": int(self._rewrite_is_waiting()),
            "aof_last_rewrite_time_sec": self._rewrites.last_seconds,
            "aof_current_rewrite_time_sec": seconds if running is Job.REWRITE else -1,
            "aof_last_bgrewrite_status": "err" if self._is_failing(Job.REWRITE) else "ok",
            "aof_rewrites": self._rewrites.count,
            "aof_rewrites_consecutive_failures": self._rewrites.failures_in_a_row,
            "aof_last_write_status": "err" if self.log_is_failing() else "ok",
            "aof_last_cow_size": 0,
        }
        if appendonly:
            report["aof_current_size"] = self._directory.log_size()
            report["aof_base_size"] = self._size_after_rewrite
            report["aof_pending_rewrite"] = int(self._rewrite_is_waiting())
        return report

    def log_is_failing(self) -> bool:
        return bool(self._sync_failures) or any(self._fleet.scoreboard.stats(LOG_FAILING))

    def reset_counts(self) -> None:
        self._snapshots.count = self._rewrites.count = 0

    async def _wait_for_turn(self) -> None:
        while self._run is not None:
            await self._run.ended.wait()
        if self.suspended:
            raise ReplyError(_STOPPING)

    async def _save(self) -> JobRun:
        run = await self._request(Job.SAVE)
        assert run is not None
        await run.ended.wait()
        if run.error and run.is_superseded:
            return await self._save()
        if run.error:
            raise ReplyError(run.error)
        return run

    def _history_of(self, job: Job) -> History:
        return self._rewrites if job is Job.REWRITE else self._snapshots

    def _is_failing(self, job: Job) -> bool:
        """Whether the last such job failed, or the next is held up by a job that is stalled."""
        history, run = self._history_of(job), self._run
        if history.failures_in_a_row or history.obstacle:
            return True
        if run is None or not self._is_stalled(run):
            return False
        is_running = run.job is not Job.TRANSFER and self._history_of(run.job) is history
        return is_running or job in self._coordinator.scheduled or job in self._due_jobs()

    def _is_stalled(self, run: JobRun) -> bool:
        return self._is_overdue(run) or bool(self._obstacle())

    def _is_overdue(self, run: JobRun) -> bool:
        return trio.current_time() > run.instant_due and not run.has_instant

    async def _request(
        self, job: Job, schedule: bool = False, defer: bool = False
    ) -> JobRun | None:
        """None if it is scheduled."""
        while True:
            if not self._goes_by_shard(job):
                self._fleet.ready_workers()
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
        run = await self._request(job, schedule, defer)
        if run is None or ((schedule or job is Job.REWRITE) and self._claims.any()):
            return False  # it gets its instant once another job, a backup or a restore has ended
        await run.under_way.wait()
        if run.error and not run.has_instant:
            raise ReplyError(run.error)
        return True

    def _goes_by_shard(self, job: Job) -> bool:
        return job is Job.REWRITE and self._holds.commits.aof_is_authoritative

    def _launch(self, job: Job, shards: Iterable[int] | None = None) -> JobRun:
        """A rewrite that goes by shard can be limited to some."""
        run = self._run = JobRun(job, purge=self._purge)
        if self._goes_by_shard(job):
            shards = self._fleet.workers if shards is None else shards
            run.parts = {shard: ShardRewrite(self._fleet, shard) for shard in shards}
        self._nursery.start_soon(self._carry_out, run)
        return run

    async def _carry_out(self, run: JobRun) -> None:
        history = self._history_of(run.job)
        run.error = b"ERR The save was aborted"
        try:
            with run.scope:
                await (self._rewrite_by_shard(run) if run.parts else self._run_on_all(run))
                run.error = b""
                history.count += 1
                history.failures_in_a_row = 0
                if run.job is not Job.REWRITE or not self._left_behind:
                    history.obstacle = b""
                history.last_seconds = int(trio.current_time() - run.began)
                _log.info("%s done in %.2f s", _NAMES[run.job], trio.current_time() - run.began)
        except (ReplyError, OSError) as error:
            self._note_failure(run, history, error)
        if run.scope.cancelled_caught and not run.parts and not self._fleet.all_ready():
            self._note_obstacle(run.job, DIED)
        await self._directory.remove_unused()
        await self._advance_purge(run)
        self._run = None
        scheduled = self._coordinator.finish()
        run.under_way.set()
        run.ended.set()
        if scheduled is not None:
            self._start_what_is_due()

    async def _run_on_all(self, run: JobRun) -> None:
        sync_failures: Counter[int] = Counter()

        def at_instant() -> None:
            run.has_instant = True
            sync_failures.update(self._sync_failures)
            run.flushes = self._flushes
            run.under_way.set()

        async with background_tasks(partial(self._give_way_if_stalled, run)):
            await self._claims.wait_for_present()
            run.instant_due = trio.current_time() + STALL_SECONDS
            if run.job is Job.REWRITE:
                await self._jobs.rewrite_all(at_instant)
                self._size_after_rewrite = self._directory.log_size()
                self._left_behind.clear()
                self._forgive_sync_failures(sync_failures)
            else:
                changes = await self._jobs.snapshot(at_instant)
                await self._publish(run)
                self._note_saved(changes)
                self._flushes -= run.flushes

    async def _rewrite_by_shard(self, run: JobRun) -> None:
        """Raises if the disk fails for any shard, or if no worker could take part."""
        sync_failures: Counter[int] = Counter()
        names = self._jobs.names_for_rewrite()
        sizes: dict[int, int] = {}  # As each part ended, which may be long before the job does.

        def at_instant(shard: int) -> None:
            run.has_instant = True
            sync_failures[shard] = self._sync_failures[shard]

        async def rewrite(part: ShardRewrite) -> None:
            await part.run(self._jobs, self._claims, names, at_instant)
            if part.failure is None:
                sizes[part.shard] = self._directory.load_size(part.shard)
                self._left_behind.discard(part.shard)
                self._forgive_sync_failures(Counter({part.shard: sync_failures[part.shard]}))

        async with trio.open_nursery() as nursery:
            for part in run.parts.values():
                nursery.start_soon(rewrite, part)
            for part in run.parts.values():
                await part.under_way.wait()
            if run.has_instant:
                run.under_way.set()
        failures = {shard: part.failure for shard, part in run.parts.items() if part.failure}
        absent = {shard for shard, failure in failures.items() if _is_absence(failure)}
        self._left_behind |= absent
        for shard in failures.keys() - absent:
            raise failures[shard]
        for shard in absent:
            if len(absent) == len(run.parts):
                raise failures[shard]
            self._note_failure(run, self._rewrites, failures[shard])
        others = [self._directory.load_size(n) for n in self._fleet.workers if n not in sizes]
        self._size_after_rewrite = sum([*sizes.values(), *others])

    async def _give_way_if_stalled(self, run: JobRun) -> None:
        """Abort a job that waits for a stuck worker, once the others' logs need a rewrite."""

        def is_stalled() -> bool:
            awaited = [n for n in self._fleet.workers if self._claims.has(n) or not run.has_instant]
            stuck = [worker for worker in awaited if is_stuck(self._fleet, worker)]
            return bool(stuck) or self._is_overdue(run)

        def rewrite_is_wanted() -> bool:
            is_due = Job.REWRITE in self._coordinator.scheduled or bool(self._shards_to_rewrite())
            return is_due and self._goes_by_shard(Job.REWRITE)

        await wait_for_stall(is_stalled, rewrite_is_wanted)
        if run.job is not Job.TRANSFER:
            self._note_failure(run, self._snapshots, ReplyError(NOT_ANSWERING))
        run.scope.cancel()

    def _forgive_sync_failures(self, counts: Counter[int]) -> None:
        had_any = bool(self._sync_failures)
        self._sync_failures -= counts
        if had_any and not self._sync_failures:
            self._fleet.share(CONDITIONS, b"log-unsound", None)

    async def _publish(self, run: JobRun) -> None:
        """Backup jobs copy the file once LASTSAVE moves, so it moves only if the file is there."""
        try:
            await self._jobs.publish()
        except (OSError, FileError) as error:
            cause = describe(error)
            _log.error("the snapshot is saved, but not published: %s", cause)
            run.publishing_error = b"ERR Saved, but not published: " + os.fsencode(cause)
        else:
            self.last_save = int(time.time())
        self._is_unpublished = bool(run.publishing_error)

    def _note_saved(self, changes: list[int]) -> None:
        self._recovery.saved_changes = changes
        self._saved_at = trio.current_time()
        if self._snapshots.failures_in_a_row:
            self._fleet.share(CONDITIONS, b"save-failed", None)

    def _note_failure(self, run: JobRun, history: History, error: ReplyError | OSError) -> None:
        text = os.fsencode(describe(error))
        history.failed_at = trio.current_time()
        if _is_absence(error):
            run.error = text
            self._note_obstacle(run.job, text)
            return
        run.error = b"ERR " + text
        _log.error("%s failed: %s. The old files stand.", _NAMES[run.job], os.fsdecode(text))
        if run.job is not Job.SAVE:
            history.failures_in_a_row += 1
        if run.job is Job.BGSAVE:
            self._fleet.share(CONDITIONS, b"save-failed", True)

    def _obstacle(self) -> bytes:
        """Why no job that needs every worker can get its instant."""
        if not self._fleet.all_ready():
            return LOADING
        return max(obstacle_of(self._fleet, worker) for worker in self._fleet.workers)

    def _note_obstacle(self, job: Job, cause: bytes) -> None:
        """It is logged once, though the job is tried again for as long as it lasts."""
        history = self._history_of(job)
        if cause != history.obstacle:
            _log.error("%s failed: %s. The old files stand.", _NAMES[job], os.fsdecode(cause))
        history.obstacle = cause

    def _start_what_is_due(self) -> None:
        if self._run is not None or self.suspended:
            return
        for job in [*self._coordinator.scheduled, *self._due_jobs()]:
            if (obstacle := self._obstacle()) and not self._goes_by_shard(job):
                self._note_obstacle(job, obstacle)
                continue
            is_asked_for = job in self._coordinator.scheduled
            self._coordinator.request(job)
            self._launch(job, None if is_asked_for else self._shards_to_rewrite() or None)
            return

    def _shards_to_rewrite(self) -> list[int]:
        """Those of an automatic rewrite, if one is due."""
        settings, workers = self._fleet.shared.settings, self._fleet.workers
        since_failure = trio.current_time() - self._rewrites.failed_at
        mode = self._holds.commits.log_mode
        if mode in (LogMode.OFF, LogMode.STOPPING) or since_failure < _RETRY_DELAY:
            return []
        if mode is LogMode.STARTING:
            return list(workers)
        needy = set(self._sync_failures)
        if since_failure >= rewrite_back_off(self._rewrites.failures_in_a_row):
            size, before = self._directory.log_size(), self._size_after_rewrite
            percentage = settings.auto_aof_rewrite_percentage
            if rewrite_is_due(size, before, percentage, settings.auto_aof_rewrite_min_size):
                return list(workers)
            needy |= self._left_behind
        return [shard for shard in sorted(needy) if not obstacle_to_rewrite(self._fleet, shard)]

    def _due_jobs(self) -> list[Job]:
        jobs = [Job.REWRITE] if self._shards_to_rewrite() else []
        settings = self._fleet.shared.settings
        now = trio.current_time()
        if settings.save and now - self._snapshots.failed_at >= _RETRY_DELAY:
            # While writes are refused no change can make a save due, so it is simply tried again.
            due = save_is_due(settings.save, self._unsaved_changes(), now - self._saved_at)
            failed = self._snapshots.failures_in_a_row or self._snapshots.obstacle
            moved = self._directory.move_log_size() > _MOST_MOVED
            if due or failed or moved or self._flushes:
                jobs.append(Job.BGSAVE)
        return jobs

    def _rewrite_is_waiting(self) -> bool:
        turning_on = self._holds.commits.log_mode is LogMode.STARTING
        is_running = self._coordinator.running is Job.REWRITE
        return Job.REWRITE in self._coordinator.scheduled or (turning_on and not is_running)

    def _unsaved_changes(self) -> int:
        counts = zip(
            self._fleet.scoreboard.stats(CHANGES), self._recovery.saved_changes, strict=True
        )
        return sum(max(now - saved, 0) for now, saved in counts)


def _is_absence(error: ReplyError | OSError) -> bool:
    """Whether a worker that is down or stuck was the cause, and not the disk."""
    return isinstance(error, ReplyError) and error.text.startswith(_WORKERS_ABSENT)

"""How past saves and rewrites have ended, for INFO, the server's log and the timing of retries."""

import logging
import math
import os
import time
from dataclasses import dataclass

import trio

from shardkv.engine.shared_state import CONDITIONS
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.job_run import JobRun, is_absence
from shardkv_supervisor.persistence.save_rules import Job

_log = logging.getLogger("shardkv")

_NAMES = {Job.SAVE: "save", Job.BGSAVE: "background save", Job.REWRITE: "log rewrite"}


@dataclass
class Outcomes:
    """The record of one kind of job."""

    count: int = 0
    failures_in_a_row: int = 0  # Only failures of the disk count.
    # Why the last one could not be done, if a busy or dead worker was the cause. This refuses no
    # writes, since the other workers are sound.
    obstacle: bytes = b""
    last_seconds: int = -1
    failed_at: float = -math.inf

    def last_has_failed(self) -> bool:
        return bool(self.failures_in_a_row or self.obstacle)


class JobHistory:
    def __init__(self, fleet: Fleet) -> None:
        self.snapshots = Outcomes()
        self.rewrites = Outcomes()
        self.last_save = int(time.time())  # What LASTSAVE answers.
        self.is_unpublished = False  # The last snapshot should be at `dbfilename`, and is not.
        self._fleet = fleet

    def of(self, job: Job) -> Outcomes:
        return self.rewrites if job is Job.REWRITE else self.snapshots

    def note_success(self, run: JobRun, is_whole: bool) -> None:
        """A rewrite is not whole while a shard's log still waits for its absent worker."""
        outcomes, seconds = self.of(run.job), trio.current_time() - run.began
        if outcomes is self.snapshots and outcomes.failures_in_a_row:
            self._fleet.share(CONDITIONS, b"save-failed", None)
        outcomes.count += 1
        outcomes.failures_in_a_row = 0
        if is_whole:
            outcomes.obstacle = b""
        outcomes.last_seconds = int(seconds)
        _log.info("%s done in %.2f s", _NAMES[run.job], seconds)

    def note_failure(self, run: JobRun, error: ReplyError | OSError) -> None:
        """This also sets the error that the job's client gets."""
        outcomes, text = self.of(run.job), os.fsencode(describe(error))
        outcomes.failed_at = trio.current_time()
        if is_absence(error):
            run.error = text
            self.note_obstacle(run.job, text)
            return
        run.error = b"ERR " + text
        _log_failure(run.job, text)
        if run.job is not Job.SAVE:
            outcomes.failures_in_a_row += 1
        if run.job is Job.BGSAVE:
            self._fleet.share(CONDITIONS, b"save-failed", True)

    def note_obstacle(self, job: Job, cause: bytes) -> None:
        """The job is tried again for as long as the obstacle lasts, so it is logged only once."""
        outcomes = self.of(job)
        if cause != outcomes.obstacle:
            _log_failure(job, cause)
        outcomes.obstacle = cause

    def note_published(self, run: JobRun) -> None:
        """Backup scripts copy the file once LASTSAVE moves, so it moves only if the file is new."""
        self.is_unpublished = bool(run.publishing_error)
        if not self.is_unpublished:
            self.last_save = int(time.time())


def _log_failure(job: Job, cause: bytes) -> None:
    _log.error("%s failed: %s. The old files stand.", _NAMES[job], os.fsdecode(cause))

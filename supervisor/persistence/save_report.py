"""The fields of INFO persistence that describe saves and the log."""

from dataclasses import dataclass

import trio

from shardkv.ipc.scoreboard import LOG_FAILING, SAVED_KEYS
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.job_history import JobHistory
from shardkv_supervisor.persistence.job_run import JobRun
from shardkv_supervisor.persistence.job_triggers import JobTriggers
from shardkv_supervisor.persistence.log_state import LogMode, LogState
from shardkv_supervisor.persistence.save_rules import Job
from shardkv_supervisor.persistence.shard_rewrites import obstacle_to_snapshot


@dataclass
class SaveReport:
    fleet: Fleet
    log: LogState
    directory: DataDirectory
    history: JobHistory
    triggers: JobTriggers

    def fields(self, run: JobRun | None, scheduled: list[Job]) -> dict[str, int | str]:
        running = run.job if run else None
        seconds = int(trio.current_time() - run.began) if run else -1
        snapshots, rewrites = self.history.snapshots, self.history.rewrites
        appendonly = self.fleet.shared.settings.appendonly
        snapshots_fail = self._is_failing(Job.BGSAVE, run, scheduled) or self.history.is_unpublished
        rewrites_fail = self._is_failing(Job.REWRITE, run, scheduled)
        awaits_base = self.log.mode is LogMode.STARTING and running is not Job.REWRITE
        rewrite_is_waiting = int(awaits_base or Job.REWRITE in scheduled)
        saved_keys = sum(self.fleet.scoreboard.stats(SAVED_KEYS)) if running else 0
        fields: dict[str, int | str] = {
            "current_save_keys_processed": saved_keys,
            "rdb_changes_since_last_save": self.triggers.unsaved_changes(),
            "rdb_bgsave_in_progress": int(running is Job.BGSAVE),
            "rdb_last_save_time": self.history.last_save,
            "rdb_last_bgsave_status": "err" if snapshots_fail else "ok",
            "rdb_last_bgsave_time_sec": snapshots.last_seconds,
            "rdb_current_bgsave_time_sec": seconds if running is Job.BGSAVE else -1,
            "rdb_saves": snapshots.count,
            "rdb_last_cow_size": 0,
            "aof_enabled": int(appendonly),
            "aof_rewrite_in_progress": int(running is Job.REWRITE),
            "aof_rewrite_scheduled": rewrite_is_waiting,
            "aof_last_rewrite_time_sec": rewrites.last_seconds,
            "aof_current_rewrite_time_sec": seconds if running is Job.REWRITE else -1,
            "aof_last_bgrewrite_status": "err" if rewrites_fail else "ok",
            "aof_rewrites": rewrites.count,
            "aof_rewrites_consecutive_failures": rewrites.failures_in_a_row,
            "aof_last_write_status": "err" if self.log_is_failing() else "ok",
            "aof_last_cow_size": 0,
        }
        if appendonly:
            fields["aof_current_size"] = self.directory.log_size()
            fields["aof_base_size"] = self.triggers.size_after_rewrite
            fields["aof_pending_rewrite"] = rewrite_is_waiting
        return fields

    def log_is_failing(self) -> bool:
        return bool(self.triggers.sync_failures) or any(self.fleet.scoreboard.stats(LOG_FAILING))

    def _is_failing(self, job: Job, run: JobRun | None, scheduled: list[Job]) -> bool:
        """Whether the last such job failed, or the next is held up by a job that is stalled."""
        outcomes = self.history.of(job)
        if outcomes.last_has_failed():
            return True
        if run is None or not (run.is_overdue() or obstacle_to_snapshot(self.fleet)):
            return False
        is_running = run.job is not Job.TRANSFER and self.history.of(run.job) is outcomes
        return is_running or job in scheduled or job in self.triggers.due_jobs()

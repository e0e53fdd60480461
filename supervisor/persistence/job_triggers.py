"""The reasons to start a save or a rewrite that no client has asked for.

| job     | is due when                                                                 |
|---------|-----------------------------------------------------------------------------|
| BGSAVE  | a save point is reached, the last one failed, the host has run FLUSHALL, or |
|         | the move logs have grown large; but never without save points               |
| REWRITE | the log is being turned on, or the logs have grown by the set percentage;   |
|         | for one shard, if its sync has failed or its worker missed the last rewrite |
|         | or if most of its data has moved away, or after many swaps of placement     |
"""

from collections import Counter

import trio

from shardkv.engine.shared_state import CONDITIONS
from shardkv.ipc.scoreboard import CHANGES, PLAIN_SIZE
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.job_history import JobHistory
from shardkv_supervisor.persistence.log_state import LogMode, LogState
from shardkv_supervisor.persistence.recovery import Recovery
from shardkv_supervisor.persistence.save_rules import (
    Job,
    rewrite_back_off,
    rewrite_is_due,
    save_is_due,
)
from shardkv_supervisor.persistence.shard_rewrites import obstacle_to_rewrite

_RETRY_DELAY = 2.0
_MOST_MOVED = 256 << 20  # A snapshot replaces the move logs once they have this many bytes.
_SWAP_COST = 64 << 10  # A swap of placement counts as this many bytes that have moved away.


class JobTriggers:
    def __init__(
        self,
        fleet: Fleet,
        log: LogState,
        directory: DataDirectory,
        recovery: Recovery,
        history: JobHistory,
    ) -> None:
        self.size_after_rewrite = 0
        self.unsaved_flushes = 0  # How often FLUSHALL has run since the last snapshot's instant.
        self.sync_failures: Counter[int] = Counter()  # By shard, since its last rewrite's instant.
        self.left_behind: set[int] = set()  # The shards whose workers missed the last rewrite.
        self._moved_away: Counter[int] = Counter()  # Bytes by shard, since its last rewrite.
        self._fleet = fleet
        self._log = log
        self._directory = directory
        self._recovery = recovery
        self._history = history
        self._saved_at = trio.current_time()

    def due_jobs(self) -> list[Job]:
        jobs = [Job.REWRITE] if self.shards_to_rewrite() else []
        return [*jobs, Job.BGSAVE] if self._snapshot_is_due() else jobs

    def shards_to_rewrite(self) -> list[int]:
        """The shards of an automatic rewrite, if one is due."""
        settings, workers = self._fleet.shared.settings, self._fleet.workers
        rewrites, mode = self._history.rewrites, self._log.mode
        since_failure = trio.current_time() - rewrites.failed_at
        if mode in (LogMode.OFF, LogMode.STOPPING) or since_failure < _RETRY_DELAY:
            return []
        if mode is LogMode.STARTING:
            return list(workers)
        needy = set(self.sync_failures)
        if since_failure >= rewrite_back_off(rewrites.failures_in_a_row):
            size, before = self._directory.log_size(), self.size_after_rewrite
            percentage = settings.auto_aof_rewrite_percentage
            if rewrite_is_due(size, before, percentage, settings.auto_aof_rewrite_min_size):
                return list(workers)
            needy |= self.left_behind
            for shard, gone in self._moved_away.items() if percentage else ():
                staying = self._fleet.scoreboard.stat(shard, PLAIN_SIZE)
                if shard in workers and gone > max(staying, settings.auto_aof_rewrite_min_size):
                    needy.add(shard)
        return [shard for shard in sorted(needy) if not obstacle_to_rewrite(self._fleet, shard)]

    def unsaved_changes(self) -> int:
        counts = zip(
            self._fleet.scoreboard.stats(CHANGES), self._recovery.saved_changes, strict=True
        )
        return sum(max(now - saved, 0) for now, saved in counts)

    def note_saved(self, changes: list[int], flushes: int) -> None:
        """The counts are those at the snapshot's instant."""
        self._recovery.saved_changes[: len(changes)] = changes  # A worker may be newer than that.
        self.unsaved_flushes -= flushes
        self._saved_at = trio.current_time()

    def note_departure(self, shard: int, size: int) -> None:
        self._moved_away[shard] += size

    def note_swap(self) -> None:
        """It stays in the manifest, and slows each commit, until every log has been rewritten."""
        for shard in self._fleet.workers:
            self.note_departure(shard, _SWAP_COST)

    def note_sync_failure(self, shard: int, refusal: bytes) -> None:
        """The kernel may have dropped data, so writes are refused until the log is replaced."""
        self.sync_failures[shard] += 1
        self._fleet.share(CONDITIONS, b"log-unsound", refusal)

    def note_log_replaced(self, shard: int, sync_failures: int) -> None:
        """The count is that at the rewrite's instant. Later failures may concern the new log."""
        self.left_behind.discard(shard)
        del self._moved_away[shard]
        had_any = bool(self.sync_failures)
        self.sync_failures -= Counter({shard: sync_failures})
        if had_any and not self.sync_failures:
            self._fleet.share(CONDITIONS, b"log-unsound", None)

    def note_logs_closed(self) -> None:
        for shard in self._fleet.workers:
            self.note_log_replaced(shard, self.sync_failures[shard])

    def _snapshot_is_due(self) -> bool:
        points, snapshots = self._fleet.shared.settings.save, self._history.snapshots
        now = trio.current_time()
        if not points or now - snapshots.failed_at < _RETRY_DELAY:
            return False
        return (
            save_is_due(points, self.unsaved_changes(), now - self._saved_at)
            # After a failure writes may be refused, so no change could make a save due.
            or snapshots.last_has_failed()
            or self.unsaved_flushes > 0
            or self._directory.move_log_size() > _MOST_MOVED
        )

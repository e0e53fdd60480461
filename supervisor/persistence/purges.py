"""Removing from the files the dbs that have `db-appendfsync off`.

That takes a rewrite and a snapshot, which a stop may interrupt. So the manifest lists the dbs that
are known to be in no file, and every start purges those that are off and not listed.
"""

from collections.abc import Iterable, Set
from dataclasses import dataclass, replace

from shardkv.config.settings import Settings
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.job_run import JobRun
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.save_rules import Job


@dataclass
class Purge:
    """The files that may still have keys of these dbs."""

    dbs: Set[int]
    logs: set[int]  # The shards whose logs and bases are yet to be replaced.
    snapshot: bool

    @staticmethod
    def plan(
        settings: Settings, manifest: Manifest, shards: Iterable[int], running: Job | None
    ) -> "Purge":
        """The files of the running job count as well, since its instant may have passed."""
        is_saving = running in (Job.SAVE, Job.BGSAVE)
        has_logs = settings.appendonly or manifest.has_logs() or bool(running and not is_saving)
        # With the log off, it is a snapshot that makes old logs needless.
        snapshot = bool(manifest.snapshot) or is_saving or (has_logs and not settings.appendonly)
        return Purge(settings.unlogged_dbs(), set(shards if has_logs else []), snapshot)

    def note_ended(self, run: JobRun, manifest: Manifest) -> None:
        """Call it only for a job that began after the purge did."""
        if run.parts:
            self.logs -= {shard for shard, part in run.parts.items() if part.failure is None}
        elif not run.error and (run.job is Job.REWRITE or not manifest.has_logs()):
            self.logs.clear()
        if run.job is not Job.REWRITE and not run.error and not run.publishing_error:
            self.snapshot = False

    def is_done(self) -> bool:
        return not self.logs and not self.snapshot


async def list_as_purged(directory: DataDirectory, dbs: Set[int]) -> None:
    """Record in the manifest that these dbs, and no others, are in no file. Raises OSError."""
    if sorted(dbs) != directory.manifest.purged:
        await directory.commit(lambda old: replace(old, purged=sorted(dbs)))

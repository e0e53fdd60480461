"""Removing from the files the dbs that have `db-appendfsync off`.

That takes a rewrite and a snapshot, which a stop may interrupt. So the manifest lists the dbs that
are known to be in no file, and every start purges those that are off and not listed.
"""

from dataclasses import dataclass, replace

from shardkv.config.settings import Settings
from shardkv_supervisor.persistence.directory import DataDirectory


@dataclass
class Purge:
    """What is left to replace. Only a job that began after the purge did can replace it."""

    dbs: set[int]
    logs: set[int]  # by shard
    snapshot: bool

    def is_done(self) -> bool:
        return not self.logs and not self.snapshot


def unlogged_dbs(settings: Settings) -> set[int]:
    return {db for db, policy in settings.db_appendfsync.items() if policy == "off"}


async def list_as_purged(directory: DataDirectory, dbs: set[int]) -> None:
    """Raises OSError."""
    if sorted(dbs) != directory.manifest.purged:
        await directory.commit(lambda old: replace(old, purged=sorted(dbs)))

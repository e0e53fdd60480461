"""Removing from the files the dbs that have `db-appendfsync off`.

That takes a rewrite and a snapshot, which a stop may interrupt. So the manifest lists the dbs that
are known to be in no file, and every start purges those that are off and not listed.
"""

from collections.abc import Set
from dataclasses import dataclass, replace

from shardkv_supervisor.persistence.directory import DataDirectory


@dataclass
class Purge:
    """What is left to replace. Only a job that began after the purge did can replace it."""

    dbs: Set[int]
    logs: set[int]  # by shard
    snapshot: bool

    def is_done(self) -> bool:
        return not self.logs and not self.snapshot


async def list_as_purged(directory: DataDirectory, dbs: Set[int]) -> None:
    """Raises OSError."""
    if sorted(dbs) != directory.manifest.purged:
        await directory.commit(lambda old: replace(old, purged=sorted(dbs)))

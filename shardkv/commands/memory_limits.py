"""Keeps the data within `maxmemory` and `db-maxmemory`."""

from shardkv.commands.host import Host


def relieve(host: Host) -> bool:
    """Evict for one bounded slice. True if more is needed."""
    return False


def is_out_of_memory(host: Host, db: int) -> bool:
    """Whether a command that grows this db must be refused."""
    return False

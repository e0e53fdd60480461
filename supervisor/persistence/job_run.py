"""One run of a save, a rewrite or a backup, and the errors that can end it."""

import math
from dataclasses import dataclass, field

import trio

from shardkv.protocol.errors import DIED, LOADING, ReplyError
from shardkv_supervisor.persistence.save_rules import Job
from shardkv_supervisor.persistence.shard_rewrites import ShardRewrite

ABSENCE_ERRORS = (LOADING, DIED, b"BUSY ")  # How errors begin that a down or stuck worker causes.


@dataclass
class JobRun:
    job: Job
    began: float = field(default_factory=trio.current_time)
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)  # Cancel it to abort the job.
    instant_due: float = math.inf  # If it has no instant by this time, it counts as stalled.
    has_instant: bool = False
    parts: dict[int, ShardRewrite] = field(default_factory=dict)  # Only if it goes shard by shard.
    under_way: trio.Event = field(default_factory=trio.Event)  # It has its instant, or has ended.
    ended: trio.Event = field(default_factory=trio.Event)
    error: bytes = b""
    publishing_error: bytes = b""  # The snapshot is saved, but could not be put at `dbfilename`.

    def is_overdue(self) -> bool:
        return trio.current_time() > self.instant_due and not self.has_instant


def is_absence(error: ReplyError | OSError) -> bool:
    """Whether the cause was a worker that is down or stuck, and not the disk."""
    return isinstance(error, ReplyError) and error.text.startswith(ABSENCE_ERRORS)

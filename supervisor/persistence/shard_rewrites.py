"""A rewrite of the logs, in which no shard waits for another."""

from collections.abc import Callable

import trio

from shardkv.ipc.scoreboard import BUSY, STATE
from shardkv.protocol.errors import BUSY_SCRIPT, DIED, LOADING, ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.jobs import Jobs
from shardkv_supervisor.persistence.snapshot_claims import SnapshotClaims
from shardkv_supervisor.tasks import background_tasks

STALL_SECONDS = 10  # A worker that is stuck for so long is given up.
NOT_ANSWERING = b"BUSY A worker is not answering"


def obstacle_of(fleet: Fleet, worker: int) -> bytes:
    """Why the worker cannot take part in a job now, if it cannot."""
    if worker not in fleet.children or not fleet.children[worker].ready:
        return LOADING
    if fleet.children[worker].silent_seconds() >= STALL_SECONDS:
        return NOT_ANSWERING  # It has stalled one job already, so no other job should wait for it.
    return BUSY_SCRIPT if fleet.scoreboard.stat(worker, STATE) == BUSY else b""


def obstacle_to_snapshot(fleet: Fleet) -> bytes:
    """Why a job that needs every worker cannot get its instant now, if it cannot."""
    if not fleet.all_ready():
        return LOADING
    return max(obstacle_of(fleet, worker) for worker in fleet.workers)


def obstacle_to_rewrite(fleet: Fleet, worker: int) -> bytes:
    """Like `obstacle_of`, but it reads /proc to see at once if the process is suspended."""
    obstacle = obstacle_of(fleet, worker)
    return obstacle or (NOT_ANSWERING if fleet.children[worker].is_suspended() else b"")


def is_stuck(fleet: Fleet, worker: int) -> bool:
    """Whether the worker is absent or has not answered the last ping. Call it once a second."""
    if obstacle_of(fleet, worker):
        return True
    child = fleet.children[worker]
    is_silent = child.silent_seconds() > 0
    child.ping()
    return is_silent


async def wait_for_stall(
    is_stalled: Callable[[], bool], matters: Callable[[], bool] = lambda: True
) -> None:
    """Return once `is_stalled` has held for STALL_SECONDS without a break, and `matters` holds."""
    seconds = 0
    while seconds < STALL_SECONDS or not matters():
        await trio.sleep(1)
        seconds = seconds + 1 if is_stalled() else 0


class ShardRewrite:
    """One shard's part of the job. It never raises: `failure` says how it ended."""

    def __init__(self, fleet: Fleet, shard: int) -> None:
        self.shard = shard
        self.failure: ReplyError | OSError | None = ReplyError(DIED)
        self.under_way = trio.Event()  # It has its instant, or has ended.
        self._ended = trio.Event()
        self._fleet = fleet
        self._scope = trio.CancelScope()
        self._is_pausing = False

    async def run(
        self,
        jobs: Jobs,
        claims: SnapshotClaims,
        names: tuple[str, str],
        at_instant: Callable[[int], None],
    ) -> None:
        def before_pause() -> None:
            self._is_pausing = True

        def note_instant() -> None:
            at_instant(self.shard)
            self.under_way.set()

        async def rewrite() -> None:
            self._require_worker()
            await jobs.rewrite_shard(self.shard, *names, before_pause, note_instant)
            self.failure = None

        try:
            with self._scope:
                self._require_worker()
                async with background_tasks(self._give_up_if_stuck):
                    await claims.run(self.shard, rewrite)
        except (ReplyError, OSError) as error:
            self.failure = error
        finally:
            self.under_way.set()
            self._ended.set()

    async def abort(self) -> None:
        """End this part. Afterwards it no longer changes the shard's entry in the manifest."""
        self._scope.cancel()
        await self._ended.wait()

    def _require_worker(self) -> None:
        """Fail early if the worker is absent, since each attempt leaves one more log behind."""
        if obstacle := obstacle_to_rewrite(self._fleet, self.shard):
            raise ReplyError(obstacle)

    async def _give_up_if_stuck(self) -> None:
        await wait_for_stall(self._is_stalled)
        self.failure = ReplyError(NOT_ANSWERING)
        self._scope.cancel()

    def _is_stalled(self) -> bool:
        # A worker that answers pings may still be held for a peer that does not.
        is_pausing = self._is_pausing and not self.under_way.is_set()
        return is_stuck(self._fleet, self.shard) or is_pausing

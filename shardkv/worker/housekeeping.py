"""What a worker does by itself: expiry, freeing memory, and syncing its log."""

import os
import time
from collections.abc import Callable
from functools import partial

import trio

from shardkv.engine.memory_limits import relieve
from shardkv.ipc.messages import SyncFailed
from shardkv.net.loop_driver import Turns
from shardkv.protocol.errors import LOG_UNWRITABLE
from shardkv.runtime.malloc import TRIM_PERIOD, trim_heap
from shardkv.store.value import NEVER
from shardkv.worker.defrag import Shrinker
from shardkv.worker.worker import Shard

_SLICE_SECONDS = 0.001
_SHORTEST_REST = 0.01
_LONGEST_REST = 1.0
_SYNC_PERIOD = 1.0
_RETRY_PERIOD = 0.25


async def run_housekeeping(shard: Shard, turns: Turns) -> None:
    keyspace = shard.keyspace
    chores = [
        _timed(shard, b"expire-cycle", keyspace.expire_some),
        _timed(shard, b"lazyfree-cycle", keyspace.garbage.free_some),
        _timed(shard, b"eviction-cycle", lambda: relieve(shard)),
    ]
    shrinker = Shrinker(keyspace)
    next_trim = 0.0
    while True:
        await _wait_for_work(shard)
        shrinker.note_size()
        await _work(shard, turns, chores)
        if trio.current_time() >= next_trim and not keyspace.garbage.pending():
            if shrinker.is_due():
                shrink = _timed(shard, b"lazyfree-cycle", partial(next, shrinker.steps(), False))
                await _work(shard, turns, [*chores, shrink])
            await trim_heap(shard.idle_seconds())
            next_trim = trio.current_time() + TRIM_PERIOD


async def _work(shard: Shard, turns: Turns, chores: list[Callable[[], bool]]) -> None:
    with turns.chore():
        while _work_a_slice(shard, chores):
            shard.post_figures()
            shard.nudge()
            await trio.lowlevel.checkpoint()
    shard.post_figures()
    shard.nudge_if_behind()


async def _wait_for_work(shard: Shard) -> None:
    """Wake at the next deadline, or after a change, which counts at most `hz` times a second."""
    period = 1 / shard.shared.settings.hz
    moment = shard.keyspace.moment
    due = NEVER if moment.paused or moment.loading else shard.keyspace.next_deadline()
    rest = min(max(period, _LONGEST_REST), max((due + 1 - moment.now) / 1000, _SHORTEST_REST))
    with trio.move_on_after(rest):
        changed = trio.Event()
        shard.on_next_change = changed.set
        await trio.sleep(period)
        await changed.wait()


def _work_a_slice(shard: Shard, chores: list[Callable[[], bool]]) -> bool:
    shard.read_clock()
    shard.catch_up()
    shard.keyspace.moment.client_id = 0
    until = time.monotonic() + _SLICE_SECONDS
    worked = False
    while any([chore() for chore in chores]):  # noqa: C419 (all run)
        worked = True
        if time.monotonic() >= until:
            break
    return worked


def _timed(shard: Shard, event: bytes, chore: Callable[[], bool]) -> Callable[[], bool]:
    def run() -> bool:
        began = time.monotonic()
        worked = chore()
        shard.slowness.add_spike(event, time.monotonic() - began)
        return worked

    return run


async def keep_log_synced(shard: Shard) -> None:
    """Sync the log every second under `everysec`, and try again what has failed."""
    while True:
        began = trio.current_time()
        log = shard.log
        if log is not None and shard.shortage.cause:
            shard.shortage.review(log.path, log.size)
            shard.review_log()
        if log is not None and log.failure:
            log.retry(shard.syncs_every_turn)
            shard.review_log()
        if log is not None and log.synced_size != log.size and shard.syncs_in_background:
            size = log.size
            log.keep_open()  # or its descriptor's number could be reused meanwhile
            failure = await trio.to_thread.run_sync(_sync, log.fd)
            log.close()
            log.sync_failure = log.sync_failure or failure
            log.synced_size = max(log.synced_size, size)
            if failure and shard.log is not log:
                shard.supervisor.send(SyncFailed(LOG_UNWRITABLE + b": " + failure.encode()))
                shard.nudge()
            shard.review_log()
        await trio.sleep_until(began + (_RETRY_PERIOD if shard.log_failure else _SYNC_PERIOD))


def _sync(fd: int) -> str:
    try:
        os.fdatasync(fd)
    except OSError as error:
        return error.strerror or "sync error"
    return ""

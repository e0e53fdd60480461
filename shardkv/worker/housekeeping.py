"""What a worker does by itself: expiry, compressing, freeing memory, and syncing its log."""

import os
import time
from collections.abc import Callable
from functools import partial

import trio

from shardkv.engine.context import ServerContext
from shardkv.engine.memory_limits import relieve, room_for
from shardkv.net.loop_driver import LoopDriver
from shardkv.persistence.aof import AppendLog
from shardkv.runtime.free_memory import free_memory
from shardkv.runtime.malloc import TRIM_PERIOD, HeapTrimmer
from shardkv.store.value import NEVER
from shardkv.worker.defrag import Defragmenter
from shardkv.worker.worker import Worker

_SLICE_SECONDS = 0.001
_SHORTEST_REST = 0.01
_LONGEST_REST = 1.0
_SYNC_PERIOD = 1.0
_RETRY_PERIOD = 0.25


async def run_housekeeping(worker: Worker, loop_driver: LoopDriver) -> None:
    keyspace = worker.context.keyspace
    jobs = [
        _timed(worker, b"expire-cycle", keyspace.expire_some),
        _timed(worker, b"lazyfree-cycle", keyspace.lazyfree.free_some),
        _timed(worker, b"eviction-cycle", lambda: relieve(worker.context)),
        _timed(worker, b"compression-cycle", keyspace.compression.work),
    ]
    defragmenter = Defragmenter(keyspace)
    trimmer = HeapTrimmer()
    next_trim = 0.0
    while True:
        await _wait_for_work(worker)
        defragmenter.note_size()
        _review_compression(worker.context)
        await _work(worker, loop_driver, jobs)
        if trio.current_time() >= next_trim and not keyspace.lazyfree.pending():
            if defragmenter.is_due():
                shrink = _timed(
                    worker, b"lazyfree-cycle", partial(next, defragmenter.steps(), False)
                )
                await _work(worker, loop_driver, [*jobs, shrink])
            await trimmer.trim(worker.idle_seconds(), keyspace.footprint())
            next_trim = trio.current_time() + TRIM_PERIOD


def _review_compression(context: ServerContext) -> None:
    """The machine's memory is a limit too, or reads could expand more than it holds."""
    if context.keyspace.compression.is_review_due():
        context.keyspace.recount()
        free = free_memory()
        context.keyspace.compression.review(
            lambda db: int(min(room_for(context, db), free)),
            lambda db: room_for(context, db) < free and context.eviction.evictor_of(db).can_evict(),
        )


async def _work(worker: Worker, loop_driver: LoopDriver, jobs: list[Callable[[], bool]]) -> None:
    with loop_driver.background_work():
        while _work_a_slice(worker, jobs):
            worker.status.publish()
            worker.wake()
            await trio.lowlevel.checkpoint()
    worker.status.publish()
    worker.wake_if_behind()


async def _wait_for_work(worker: Worker) -> None:
    """Wake at the next deadline, or after a change, which counts at most `hz` times a second."""
    period = 1 / worker.context.shared.settings.hz
    execution = worker.context.keyspace.execution
    due = (
        NEVER if execution.paused or execution.loading else worker.context.keyspace.next_deadline()
    )
    rest = min(max(period, _LONGEST_REST), max((due + 1 - execution.now) / 1000, _SHORTEST_REST))
    with trio.move_on_after(rest):
        changed = trio.Event()
        worker.status.call_at_next_change(changed.set)
        await trio.sleep(period)
        await changed.wait()


def _work_a_slice(worker: Worker, jobs: list[Callable[[], bool]]) -> bool:
    worker.read_clock()
    worker.catch_up()
    worker.context.keyspace.execution.client_id = 0
    until = time.monotonic() + _SLICE_SECONDS
    worked = False
    while any([job() for job in jobs]):  # noqa: C419 (all run)
        worked = True
        if time.monotonic() >= until:
            break
    return worked


def _timed(worker: Worker, event: bytes, job: Callable[[], bool]) -> Callable[[], bool]:
    def run() -> bool:
        began = time.monotonic()
        worked = job()
        worker.context.slowlog.add_spike(event, time.monotonic() - began)
        return worked

    return run


async def keep_log_synced(worker: Worker) -> None:
    """Sync the log every second under `everysec`, and try again what has failed."""
    while True:
        began = trio.current_time()
        worker.log_writer.move_log.retry()
        log = worker.log_writer.log
        if log is not None and worker.log_writer.shortage.cause:
            worker.log_writer.shortage.review(log.path, log.size)
            worker.log_writer.review()
        if log is not None and log.failure:
            log.retry(worker.log_writer.syncs_every_turn)
            worker.log_writer.review()
        worker.log_writer.review_joining()  # After those, since a failing log admits no db.
        if (
            log is not None
            and log.synced_size != log.size
            and worker.log_writer.syncs_in_background
        ):
            await sync_in_thread(worker, log)
        await trio.sleep_until(
            began + (_RETRY_PERIOD if worker.context.conditions.log_failure else _SYNC_PERIOD)
        )


async def sync_in_thread(worker: Worker, log: AppendLog) -> None:
    """A failure goes into `log.sync_failure`."""
    size = log.size
    log.keep_open()  # or its descriptor's number could be reused meanwhile
    try:
        failure = await trio.to_thread.run_sync(_sync, log.fd)
    finally:
        log.close()
    log.sync_failure = log.sync_failure or failure
    log.synced_size = max(log.synced_size, size)
    if failure and worker.log_writer.log is not log:
        worker.log_writer.report_sync_failure(failure)
    worker.log_writer.review()


def _sync(fd: int) -> str:
    try:
        os.fdatasync(fd)
    except OSError as error:
        return error.strerror or "sync error"
    return ""

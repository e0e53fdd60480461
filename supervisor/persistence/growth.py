"""Adding an empty worker to a running server.

    1. The process starts, with no db and no log. Nothing counts it as a worker yet.
    2. One commit adds its shard to the manifest, with empty files like those of the other shards.
    3. With no wait after that commit, it becomes a worker and is told which log to write.

No step needs another worker or waits for a job. A snapshot whose instant has passed gets an empty
file for the new shard, and a rewrite of all shards at one instant starts again (jobs.py).
"""

import logging
import os
from collections.abc import Awaitable, Callable
from functools import partial

import trio

from shardkv.engine.shared_state import CONDITIONS
from shardkv.ipc.messages import Serve
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.recovery import Recovery

_log = logging.getLogger("shardkv")

_PATIENCE = 10.0  # Seconds that the new process has for each answer.
_NOT_STARTED = b"ERR The new worker did not start: "

Keep = Callable[[int, trio.TaskStatus[None]], Awaitable[None]]


class Growth:
    def __init__(self, fleet: Fleet, directory: DataDirectory, recovery: Recovery) -> None:
        self._fleet = fleet
        self._directory = directory
        self._recovery = recovery
        self._adding = trio.StrictFIFOLock()

    async def add_worker(
        self, nursery: trio.Nursery, keep: Keep, change: Callable[[Manifest], Manifest]
    ) -> None:
        """`keep` runs a worker for ever, and `change` is committed together with the new shard.

        Raises ReplyError or OSError, and then there is no new worker. The exception is a failure
        of the commit's last sync: the manifest may name the shard then, so its worker stays.
        """
        await self._recovery.finished.wait()
        async with self._adding:
            if b"stopping" in self._fleet.shared.topic(CONDITIONS):
                raise ReplyError(b"ERR The server is shutting down")
            number, life = len(self._fleet.workers), trio.CancelScope()
            ended = trio.Event()
            try:
                child = await self._start(
                    number, partial(nursery.start, _run_within, life, ended, keep, number)
                )
                await self._directory.add_shards(number + 1, change)
            finally:
                if self._directory.manifest.workers > number:
                    await self._join(child)
                else:
                    life.cancel()
                    await ended.wait()
                    self._fleet.forget(number)

    async def wait_until_idle(self) -> None:
        async with self._adding:
            pass

    async def _start(self, number: int, start_process: Callable[[], Awaitable[object]]) -> Child:
        try:
            with trio.fail_after(_PATIENCE):
                await start_process()
                child = self._fleet.children.get(number)
                if child is None:
                    raise ReplyError(b"it died")
                await child.request(Serve, {}, None).value()
        except trio.TooSlowError:
            raise ReplyError(_NOT_STARTED + b"it does not answer") from None
        except FatalError as error:
            raise ReplyError(_NOT_STARTED + os.fsencode(str(error))) from None
        except ReplyError:
            raise ReplyError(_NOT_STARTED + b"it died") from None
        return child

    async def _join(self, child: Child) -> None:
        """If the process has failed by now, it is replaced as any other worker would be."""
        self._fleet.add_worker()
        try:
            with trio.fail_after(_PATIENCE):
                await self._recovery.take_in(child)
        except (ReplyError, trio.TooSlowError) as error:
            cause = describe(error) if isinstance(error, ReplyError) else "it does not answer"
            _log.error("%s cannot open its log: %s", child.name, cause)
            child.process.kill()
            await child.dead.wait()
        else:
            _log.info("%s (pid %d) was added", child.name, child.process.pid)


async def _run_within(
    life: trio.CancelScope,
    ended: trio.Event,
    keep: Keep,
    number: int,
    task_status: trio.TaskStatus[None],
) -> None:
    try:
        with life:
            await keep(number, task_status)
    finally:
        ended.set()

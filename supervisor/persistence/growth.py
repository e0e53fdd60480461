"""Adding an empty worker to a running server, and removing the last ones once they are empty.

To add one:

    1. The process starts, with no db and no log. Nothing counts it as a worker yet.
    2. One commit adds its shard to the manifest, with empty files like those of the other shards.
    3. With no wait after that commit, it becomes a worker and is told which log to write.

No step needs another worker or waits for a job. A snapshot whose instant has passed gets an empty
file for the new shard, and a rewrite of all shards at one instant starts again (jobs.py).

To remove some, as the one job that runs:

    1. No load may need their files. Without the log, a save sees to that. With it, another shard's
       log may end in a hold that only theirs confirm. So the others go on in new logs, which begin
       by confirming their last holds (shardkv/persistence/last_holds.py).
    2. They stop counting as workers, and one commit drops their shards.
    3. The processes are killed, and their files deleted.
"""

import logging
import os
from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import trio

from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.procedures import HAS_CLIENTS_AT, IS_DRAINED
from shardkv.engine.shared_state import CONDITIONS
from shardkv.ipc.messages import Invoke, Serve, SwitchLog
from shardkv.persistence.files import describe
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.recovery import Recovery
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.persistence.shard_rewrites import obstacle_to_rewrite

_log = logging.getLogger("shardkv")

_PATIENCE = 10.0  # Seconds that the new process has for each answer.
_REMOVAL_PATIENCE = 5.0  # Seconds for which a removal may keep other jobs waiting.
_POLL_PERIOD = 0.02
_NOT_STARTED = b"ERR The new worker did not start: "


class Growth:
    def __init__(
        self,
        fleet: Fleet,
        holds: Holds,
        directory: DataDirectory,
        recovery: Recovery,
        saves: Callable[[], Saves],
        start_process: Callable[[int], Awaitable[object]],
    ) -> None:
        """`start_process` has the fleet keep the child of that number."""
        self._fleet = fleet
        self._holds = holds
        self._directory = directory
        self._recovery = recovery
        self._saves = saves
        self._start_process = start_process
        self._changing = trio.StrictFIFOLock()

    async def add_worker(self, change: Callable[[Manifest], Manifest]) -> None:
        """`change` is committed together with the new shard.

        Raises ReplyError or OSError, and then there is no new worker. The exception is a failure
        of the commit's last sync: the manifest may name the shard then, so its worker stays.
        """
        await self._recovery.finished.wait()
        async with self._changing:
            self._require_running()
            number = len(self._fleet.workers)
            try:
                child = await self._start(number)
                await self._directory.add_shards(number + 1, change)
            finally:
                if self._directory.manifest.workers > number:
                    await self._join(child)
                else:
                    await self._fleet.dismiss(number)

    async def remove_workers(self, count: int, placing: trio.StrictFIFOLock) -> None:
        """Keep only so many. Raises ReplyError or OSError, and then they all stay.

        `placing` keeps new dbs away from them. It is not held during a save.
        """
        fleet, saves = self._fleet, self._saves()
        with trio.move_on_after(_REMOVAL_PATIENCE) as waiting:  # First, while it delays nobody.
            await self._wait_for_clients_to_leave(count)
        if waiting.cancelled_caught:
            raise ReplyError(b"one of them still has clients, or is not answering")
        if self._needs_save(count):
            await saves.save_in_turn()
        async with saves.exclusively():
            with trio.move_on_after(_REMOVAL_PATIENCE):
                async with placing:
                    if fleet.layout.workers <= count < len(fleet.workers):
                        await self._prepare_removal(count)
                        await self._remove_if_empty(count)
                    return
        raise ReplyError(b"a worker is busy")

    async def wait_until_idle(self) -> None:
        async with self._changing:
            pass

    def _require_running(self) -> None:
        if b"stopping" in self._fleet.shared.topic(CONDITIONS):
            raise ReplyError(b"ERR The server is shutting down")

    # Adding

    async def _start(self, number: int) -> Child:
        try:
            with trio.fail_after(_PATIENCE):
                await self._start_process(number)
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
        self._fleet.count_workers(child.number + 1)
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

    # Removing

    def _needs_save(self, count: int) -> bool:
        manifest = self._directory.manifest
        has_old_logs = manifest.has_logs() and not self._holds.commits.log.is_authoritative
        return has_old_logs or max(manifest.saved_in.values(), default=0) >= count

    async def _wait_for_clients_to_leave(self, count: int) -> None:
        """One with a long reply, or in WAIT, stays behind its db for a while."""
        for child in self._fleet.ready_workers(list(self._fleet.workers[count:])):
            while not await self._is_deserted(child):
                await trio.sleep(_POLL_PERIOD)

    async def _is_deserted(self, child: Child) -> bool:
        """Only the proxy knows of a client that is on its way to or from the worker."""
        proxy = self._fleet.children.get(PROXY_NUMBER)
        if (
            proxy is None
            or await proxy.request(Invoke, HAS_CLIENTS_AT.name, [child.number]).value()
        ):
            return False
        return bool(await child.request(Invoke, IS_DRAINED.name, []).value())

    async def _prepare_removal(self, count: int) -> None:
        fleet = self._fleet
        leaving = list(fleet.workers[count:])
        await self._wait_for_clients_to_leave(count)
        if self._holds.commits.log.is_authoritative:
            # Fail early, since each attempt leaves more logs behind.
            if obstacle := max(obstacle_to_rewrite(fleet, number) for number in range(count)):
                raise ReplyError(obstacle)
            for number in range(count):
                work = partial(self._continue_in_new_log, number)
                await self._saves().on_workers(partial(list, [number]), work)
        async with self._holds.stopped(leaving):  # The holds that have asked for them go first.
            pass

    async def _continue_in_new_log(self, shard: int) -> None:
        directory = self._directory
        log = f"log-{directory.new_generation()}.aof"
        await directory.add_log(shard, log)
        async with self._holds.stopped([shard], urgent=True) as hold:
            if not self._holds.commits.log.is_authoritative:
                raise ReplyError(b"the log was turned off")
            (child,) = hold.stops
            switch = child.request(SwitchLog, directory.file(shard, log))
        await switch.value()

    async def _remove_if_empty(self, count: int) -> None:
        """A master's tenant may have come meanwhile, since that does not wait for `placing`."""
        async with self._fleet.layout_lock, self._changing:
            self._require_running()
            if self._fleet.layout.workers > count or self._needs_save(count):
                raise ReplyError(b"they are needed again")
            with trio.CancelScope(shield=True):
                await self._remove(count)

    async def _remove(self, count: int) -> None:
        fleet, directory, saved_changes = self._fleet, self._directory, self._recovery.saved_changes
        leaving, their_changes = fleet.workers[count:], saved_changes[count:]
        fleet.count_workers(count)
        del saved_changes[count:]
        try:
            await directory.commit(lambda old: replace(old, shards=old.shards[:count]))
        finally:
            if directory.manifest.workers > count:
                fleet.count_workers(leaving.stop)
                saved_changes += their_changes
            else:
                for number in leaving:
                    await fleet.dismiss(number)
                    self._saves().forget_shard(number)
                    _log.info("worker-%d was retired", number)
        await directory.remove_unused()

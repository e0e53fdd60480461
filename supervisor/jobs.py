"""The steps of a snapshot and of a rewrite, in the order that survives a crash at any point."""

from collections.abc import Callable
from dataclasses import replace

import trio

from shardkv.commands.shared import FUNCTIONS
from shardkv.net.messages import AbortSnapshot, BeginSnapshot, SwitchLog, WriteSnapshot
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.child import all_values
from shardkv_supervisor.directory import DataDirectory
from shardkv_supervisor.fleet import Fleet
from shardkv_supervisor.holds import Holds


class Jobs:
    """One at a time. They raise ReplyError or OSError, and then the old files stand."""

    def __init__(self, fleet: Fleet, holds: Holds, directory: DataDirectory) -> None:
        self._fleet = fleet
        self._holds = holds
        self._directory = directory

    async def snapshot(self, at_instant: Callable[[], None]) -> list[int]:
        """Gives each worker's count of changes at the instant."""
        directory = self._directory
        name = f"dump-{directory.new_generation()}.rdb"
        logs_were_closed = not self._holds.logs_are_the_data
        changes = await self._write_set(name, None, at_instant)
        if logs_were_closed:
            await directory.commit(lambda old: replace(old, snapshot=name, base=None, logs=[]))
        else:
            await directory.commit(lambda old: replace(old, snapshot=name))
        return changes

    async def rewrite(self, at_instant: Callable[[], None]) -> None:
        directory = self._directory
        settings = self._fleet.shared.settings
        generation = directory.new_generation()
        base = f"base-{generation}.{'rdb' if settings.aof_use_rdb_preamble else 'aof'}"
        log = f"log-{generation}.aof"
        self._fleet.ready_workers()
        await directory.create_logs(log)
        if self._holds.logs_are_the_data:
            await directory.commit(lambda old: replace(old, logs=[*old.logs, log]))
            await directory.sync_logs()  # so that little is left to sync while all are stopped
        try:
            await self._write_set(base, log if settings.appendonly else None, at_instant)
            await directory.commit(lambda old: replace(old, base=base, logs=[log]))
        finally:
            if settings.appendonly and directory.manifest.logs == [log]:
                self._holds.logs_are_the_data = True
            elif not self._holds.logs_are_the_data:
                with trio.CancelScope(shield=True):
                    await self.close_logs()

    async def close_logs(self) -> None:
        """Between holds, so that no log ends in the middle of one."""
        async with self._holds.turn:
            self._holds.logs_are_the_data = False
            for child in self._fleet.living_workers():
                child.request(SwitchLog, None)

    async def _write_set(
        self, name: str, log: str | None, at_instant: Callable[[], None]
    ) -> list[int]:
        file = self._directory.file
        children = self._fleet.ready_workers()
        try:
            async with self._holds.stopped() as hold:
                children = sorted(hold.stops, key=lambda child: child.number)
                if log is not None:
                    if hold.log_failure():
                        raise ReplyError(hold.log_failure())
                    await all_values([c.request(SwitchLog, file(c.number, log)) for c in children])
                changes = await all_values([c.request(BeginSnapshot, None) for c in children])
            at_instant()
            functions = list(self._fleet.shared.topic(FUNCTIONS).values())
            writes = []
            for child in children:
                path = file(child.number, name)
                writes.append(child.request(WriteSnapshot, path, name.endswith(".aof"), functions))
                functions = []  # the first shard's file has them, for those who take it to Redis
            await all_values(writes)
        except BaseException:
            for child in children:
                child.send(AbortSnapshot())
            raise
        return changes

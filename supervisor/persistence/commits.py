"""The end of a hold that has written: every part is logged, or every part is taken back.

Each part's batch has the same note, which names the workers that wrote. After a crash, a load
counts the hold only if all their logs show it (shardkv/persistence/last_holds.py).
"""

import secrets
from collections.abc import Callable

from shardkv.formats.aof.annotations import hold_annotation
from shardkv.ipc.messages import Prepare, Rollback
from shardkv.protocol.errors import DIED, ReplyError
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.log_state import LogState


class Commits:
    def __init__(
        self, fleet: Fleet, directory: DataDirectory, reload: Callable[[Child], None]
    ) -> None:
        self.log = LogState(fleet)
        # How many holds have failed with no authoritative log, and so could not be undone.
        self.left_half_done = 0
        self._directory = directory
        self._reload = reload

    async def finish(self, paused: list[Child], writers: set[Child], error: bytes) -> bytes:
        """Commit the hold, or roll it back. Returns the error for its client, if any.

        `error` is set if the command has failed already.
        """
        error = error or await self._prepare(writers)
        if error and self.log.is_authoritative:
            await self._roll_back(paused)
        elif error:
            self.left_half_done += 1
            if error != DIED:
                return b""  # Only a log that does not count yet has failed.
        return error

    async def _prepare(self, writers: set[Child]) -> bytes:
        """Have every part logged. Returns the error if one is not."""
        numbers = [child.number for child in writers]
        annotation = hold_annotation(secrets.token_hex(8), numbers) if len(writers) > 1 else b""
        directory = self._directory
        can_undo = annotation and self.log.is_authoritative
        ends = {number: directory.end_of_logs(number) for number in numbers if can_undo}
        prepares = {child.number: child.request(Prepare, annotation) for child in writers}
        for prepare in prepares.values():
            await prepare.answered.wait()
        for number, prepare in prepares.items():
            error = prepare.answer.error
            # A worker that died may have logged its part first. The hold then commits, which spares
            # the others a reload.
            in_doubt = error == DIED and number in ends
            if error and not (
                in_doubt and await directory.secure_batch(number, ends[number], annotation)
            ):
                return error
        return b""

    async def _roll_back(self, paused: list[Child]) -> None:
        for child, rollback in [(child, child.request(Rollback)) for child in paused]:
            try:
                if await rollback.value():
                    self._reload(child)
            except ReplyError:
                child.process.kill()
                await child.dead.wait()

"""The hold: some workers stop between commands, so that work across them is atomic."""

import contextlib
import secrets
from collections.abc import AsyncIterator, Callable

import trio

from shardkv.commands.host import OUT_OF_REACH, PROXY_NUMBER
from shardkv.formats.notes import hold_note
from shardkv.net.messages import (
    Answer,
    Drive,
    Forward,
    Invoke,
    Release,
    Seal,
    Stop,
    Undo,
    WantHold,
)
from shardkv.protocol.errors import LOADING, ReplyError
from shardkv_supervisor.child import DIED, Child, Pending
from shardkv_supervisor.directory import DataDirectory
from shardkv_supervisor.fleet import Fleet

_FIRST_PATIENCE = 0.004
_LAST_PATIENCE = 0.1


class Hold:
    def __init__(self, writes: bool = False) -> None:
        self.writes = writes
        self.stops: dict[Child, Pending] = {}
        self.writers: set[Child] = set()
        self.broken = False  # a worker died in the middle of a step
        self.error = b""

    def stop(self, child: Child) -> Pending:
        if child not in self.stops:
            self.stops[child] = child.request(Stop, self.writes)
        return self.stops[child]

    def log_failure(self) -> bytes:
        return next((stop.answer.value for stop in self.stops.values() if stop.answer.value), b"")

    async def step(self, child: Child, request: Pending) -> Answer:
        await request.answered.wait()
        self.broken |= request.answer.error == DIED
        if request.answer.unlogged:
            self.writers.add(child)
        return request.answer


class Holds:
    def __init__(
        self, fleet: Fleet, directory: DataDirectory, reload: Callable[[Child], None]
    ) -> None:
        self.turn = trio.StrictFIFOLock()  # one attempt at a time
        self.logs_are_the_data = False  # so a worker can go back by loading them
        self.left_half_done = 0  # how many failed while there was no going back
        self.count = 0  # of those that may have written
        # The workers that have shared work which is in no file yet, each with the count by then.
        self.unsaved_writers: dict[int, int] = {}
        self._fleet = fleet
        self._directory = directory
        self._reload = reload
        self._current = Hold()

    @contextlib.asynccontextmanager
    async def stopped(
        self, numbers: list[int] | None = None, writes: bool = False
    ) -> AsyncIterator[Hold]:
        """Raises ReplyError if a worker is down, loading, or stuck in a script."""
        patience = _FIRST_PATIENCE
        laggard: Child | None = None
        while True:
            async with self.turn:
                children = self._fleet.ready_workers(numbers)
                self._current = hold = Hold(writes)
                try:
                    if laggard not in children or await self._stop_alone(hold, laggard):
                        laggard = await _stop_together(hold, children, patience)
                        if laggard is None:
                            yield hold
                            return
                        patience = min(patience * 2, _LAST_PATIENCE)
                finally:
                    self._current = Hold()
                    for child in hold.stops:
                        child.send(Release(hold.error))

    async def run_for(self, driver: Child, wanted: WantHold) -> None:
        """Have a worker run a client's command, with the others taking its steps."""
        try:
            async with self.stopped(wanted.workers, wanted.writes) as hold:
                if driver not in hold.stops:
                    return  # it has been replaced
                if wanted.writes and hold.log_failure():
                    raise ReplyError(hold.log_failure())
                await hold.step(driver, driver.request(Drive, wanted.ticket))
                if not wanted.writes:
                    # Keys may have expired meanwhile, and each worker logs that by itself.
                    hold.error = DIED if hold.broken else b""
                    return
                self.count += 1
                if not self.logs_are_the_data:
                    self.unsaved_writers |= dict.fromkeys(wanted.workers, self.count)
                hold.error = DIED if hold.broken else await self._seal(hold.writers)
                if hold.error and (hold.broken or len(hold.writers) > 1):
                    await self._undo(hold)
        except ReplyError as error:
            driver.send(Answer(wanted.ticket, error=error.text))

    async def forward(self, asker: Child, step: Forward) -> None:
        hold = self._current
        target = self._fleet.children.get(step.host)
        if target is None:
            hold.broken |= asker in hold.stops
            answer = Answer(0, error=DIED)
        elif step.host == PROXY_NUMBER:
            answer = await Hold().step(target, target.request(Invoke, step.procedure, step.args))
        elif target in hold.stops and asker in hold.stops:
            answer = await hold.step(target, target.request(Invoke, step.procedure, step.args))
        else:
            answer = Answer(0, error=OUT_OF_REACH)
        asker.send(Answer(step.ticket, answer.value, answer.error))

    def note_saved(self, count: int) -> None:
        self.unsaved_writers = {n: last for n, last in self.unsaved_writers.items() if last > count}

    async def _stop_alone(self, hold: Hold, laggard: Child) -> bool:
        """Waiting for it stalls nobody, until another hold wants its turn."""
        stop = hold.stop(laggard)
        while True:
            with trio.move_on_after(_FIRST_PATIENCE):
                await stop.answered.wait()
            if stop.answered.is_set() or self.turn.statistics().tasks_waiting:
                return stop.answered.is_set()

    async def _seal(self, writers: set[Child]) -> bytes:
        """Have every part logged. Gives the error, if one is not."""
        numbers = [child.number for child in writers]
        note = hold_note(secrets.token_hex(8), numbers) if len(writers) > 1 else b""
        directory = self._directory
        can_undo = note and self.logs_are_the_data
        ends = {number: directory.end_of_logs(number) for number in numbers if can_undo}
        seals = {child.number: child.request(Seal, note) for child in writers}
        for seal in seals.values():
            await seal.answered.wait()
        for number, seal in seals.items():
            error = seal.answer.error
            # One that died may have logged its part first, which spares the others a reload.
            in_doubt = error == DIED and number in ends
            if error and not (
                in_doubt and await directory.secure_batch(number, ends[number], note)
            ):
                return error
        return b""

    async def _undo(self, hold: Hold) -> None:
        if not self.logs_are_the_data:
            self.left_half_done += 1
            return
        for child, undo in [(child, child.request(Undo)) for child in hold.stops]:
            try:
                if await undo.value():
                    child.ready = False
                    self._reload(child)
            except ReplyError:
                child.process.kill()
                await child.dead.wait()


async def _stop_together(hold: Hold, children: list[Child], patience: float) -> Child | None:
    """Gives one that has not stopped in time, if there is one."""
    stops = {child: hold.stop(child) for child in children}
    with trio.move_on_after(patience):
        for stop in stops.values():
            await stop.answered.wait()
            if stop.answer.error:
                raise ReplyError(LOADING if stop.answer.error == DIED else stop.answer.error)
        return None
    return next((child for child, stop in stops.items() if not stop.answered.is_set()), children[0])

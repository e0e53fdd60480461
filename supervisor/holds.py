"""The hold: a barrier with two-phase commit, which makes work across workers atomic.

A hold first *claims* its workers, which keeps other holds away from them, and then pauses them
between commands. If one is slow to pause, the hold lets the others go, waits for that one alone,
and tries again. So a busy worker costs the others a few milliseconds at most. Two that have both
been slow of late wait for each other about as long as the quicker took, or they might never meet.
A hold keeps its place at the head of the queue through all its attempts.

The next hold's Pause is sent just before this one's Release. So a worker whose clients have kept
the holds waiting can serve several in a row, and need not be caught again for each
(worker/control.py).

The worker whose client asked is the *driver*. It runs the command, and has each step on another
worker's db forwarded there. Then every worker that wrote logs its part, or all take theirs back
(persistence/commits.py). A MOVE from worker 0 to worker 1, with the log on:

    worker 0 (driver)            supervisor                 worker 1
      WantHold  -------------->  claims both
                <--- Pause ----             ---- Pause --->
                <-- Execute ---
      Forward   -------------->             ---- Step ---->  stores the key
                <-- Prepare ---             --- Prepare -->  both log and sync
                <-- Release ---             --- Release -->
      replies to the client

Invariants:

- A worker is paused for one hold at a time, and serves no client until that hold's Release.
- While a hold waits for a claim or a Pause without a time limit, it has no other worker paused.
- A hold that writes is released only after Prepare or Rollback. If that cannot be done, its
  workers are killed.

A script that cannot start again may *extend* a hold to another worker while its own waits
(engine/scripts/restart.py). That is the one way in which two holds could wait for each other, so
the second of the two is refused.
"""

import contextlib
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import trio

from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.surroundings import OUT_OF_REACH
from shardkv.ipc.messages import (
    Answer,
    Execute,
    ExtendHold,
    Forward,
    Invoke,
    Pause,
    Release,
    Step,
    WantHold,
)
from shardkv.protocol.errors import DIED, LOADING, WORKER_NOT_ANSWERING, ReplyError
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.hold_claims import HoldClaims
from shardkv_supervisor.persistence.commits import Commits

_FIRST_PATIENCE = 0.004
_LAST_PATIENCE = 0.1
_MUTUAL_PATIENCE = 2.0
_FORGETTING = 0.1  # A worker's delay counts for this much less with each second that passes.
_EXTENSION_PATIENCE = 5.0  # the script's own worker serves nobody meanwhile
_DEADLOCK = b"TRYAGAIN That db's worker runs a script that is waiting for this one"


class Hold:
    def __init__(self, claims: HoldClaims, writes: bool) -> None:
        self.writes = writes
        self.goes_first = False  # It is urgent, or it has been through the queue already.
        self.stops: dict[Child, Pending] = {}
        self.writers: set[Child] = set()
        self.broken = False  # a worker died in the middle of a step
        self.error = b""
        self.began: float | None = None  # when all its workers had paused
        self.awaited: int | None = None  # the worker to which it is being extended
        self.claimed: frozenset[int] = frozenset()
        self.acted: trio.Event | None = None  # The end of what `acting_for` does in it.
        self._claims = claims

    async def claim(self, numbers: Iterable[int], then: Callable[[], None] | None = None) -> None:
        """`then` is called at the moment of the grant, before the last holder's Release is sent."""

        def on_grant() -> None:
            self.claimed |= wanted
            self.goes_first = True
            if then is not None:
                then()

        if wanted := frozenset(numbers) - self.claimed:
            take = self._claims.take_first if self.goes_first else self._claims.take
            await take(wanted, on_grant)

    def share_claim(self, number: int) -> None:
        """For a worker that waits in the middle of a script, and so can pause for no other hold."""
        self._claims.share(frozenset([number]))
        self.claimed |= {number}
        self.goes_first = True

    def count_as_paused(self, driver: Child) -> None:
        self.stops[driver] = Pending()
        self.stops[driver].resolve(Answer(0))

    def release(self, kept: Iterable[int] = ()) -> None:
        """Let go of all its workers but these."""
        released = self.claimed.difference(kept)
        self.claimed -= released
        self._claims.release(released)  # First, so that the next hold's Pause precedes the Release.
        seconds = 0.0 if self.began is None else trio.current_time() - self.began
        for child in [child for child in self.stops if child.number in released]:
            child.send(Release(self.stops.pop(child).ticket, self.error, seconds))

    def log_failure(self) -> bytes:
        return next((stop.answer.value for stop in self.stops.values() if stop.answer.value), b"")

    async def step(self, child: Child, request: Pending) -> Answer:
        await request.answered.wait()
        self.note_step(child, request.answer)
        return request.answer

    def note_step(self, child: Child, answer: Answer) -> None:
        self.broken |= answer.error == DIED
        if answer.unlogged:
            self.writers.add(child)
        else:
            self.writers.discard(child)  # A script has taken its writes back.


class _RecentDelays:
    """How long each worker has taken to pause of late, so that not every hold must find it out."""

    def __init__(self) -> None:
        self._forgotten_at: dict[int, float] = {}

    def note(self, number: int, asked_at: float) -> None:
        now = trio.current_time()
        forgotten_at = now + min(now - asked_at, _MUTUAL_PATIENCE) / _FORGETTING
        self._forgotten_at[number] = max(forgotten_at, self._forgotten_at.get(number, now))

    def of_slow(self, numbers: list[int]) -> dict[int, float]:
        now = trio.current_time()
        delays = {each: (self._forgotten_at.get(each, now) - now) * _FORGETTING for each in numbers}
        return {number: delay for number, delay in delays.items() if delay > _FIRST_PATIENCE}


class Holds:
    def __init__(self, fleet: Fleet, commits: Commits) -> None:
        self.commits = commits
        self._fleet = fleet
        self._claims = HoldClaims()
        self._delays = _RecentDelays()
        self._driving: dict[Child, Hold] = {}  # the workers of each hold that runs a command

    @contextlib.asynccontextmanager
    async def between(self, numbers: list[int] | None = None) -> AsyncIterator[None]:
        """While no hold has any of these workers; by default, any worker at all."""
        with self._new_hold(False) as hold:
            hold.goes_first = True
            await hold.claim(self._fleet.workers if numbers is None else numbers)
            yield

    @contextlib.asynccontextmanager
    async def stopped(
        self, numbers: list[int] | None = None, writes: bool = False, urgent: bool = False
    ) -> AsyncIterator[Hold]:
        """Raises ReplyError if a worker is down, loading, or stuck in a script.

        A job's instant is `urgent`: behind every client's hold, the job would count as stalled.
        """
        with self._new_hold(writes) as hold:
            hold.goes_first = urgent
            await self._stop(hold, list(self._fleet.workers) if numbers is None else numbers)
            hold.began = trio.current_time()
            yield hold

    async def run_for(self, driver: Child, wanted: WantHold) -> None:
        """Have a worker run a client's command, with the others taking its steps."""
        async with self.stopped(wanted.workers, wanted.writes) as hold:
            if driver not in hold.stops:
                return  # it has been replaced
            if wanted.writes and wanted.needs_log and hold.log_failure():
                raise ReplyError(hold.log_failure())
            await self._drive(hold, driver, wanted.ticket)

    async def extend(self, driver: Child, wanted: ExtendHold) -> None:
        """Add a worker to the hold of a script that is running. It may have none yet."""
        if driver in self._driving:
            await self._add(self._driving[driver], wanted.worker, wanted.needs_log)
            driver.send(Answer(wanted.ticket))
            return
        with self._new_hold(wanted.writes) as hold:
            hold.share_claim(driver.number)
            self._driving[driver] = hold
            await self._add(hold, wanted.worker, wanted.needs_log)
            hold.count_as_paused(driver)  # No sooner, or a refusal would be followed by a Release.
            driver.send(Answer(wanted.ticket))
            await self._drive(hold, driver, 0)

    @contextlib.contextmanager
    def acting_for(self, driver: Child, numbers: list[int]) -> Iterator[list[Child]]:
        """Gives these workers of the driver's hold, which lasts for the block even if that dies."""
        hold = self._driving.get(driver)
        children = {child.number: child for child in hold.stops} if hold else {}
        if hold is None or driver.dead.is_set() or not children.keys() >= set(numbers):
            raise ReplyError(DIED)
        hold.acted = trio.Event()
        try:
            yield [children[number] for number in numbers]
        except ReplyError:
            raise
        except BaseException:
            _abandon(hold)
            raise
        finally:
            hold.acted.set()

    def forward(self, asker: Child, step: Forward) -> None:
        """It takes no task, which would cost more than the step, while workers stand still."""
        hold = None if step.process == PROXY_NUMBER else self._driving.get(asker)
        target = self._fleet.children.get(step.process)

        def pass_back(answer: Answer) -> None:
            if hold is not None and target is not None:
                hold.note_step(target, answer)
            asker.send(Answer(step.ticket, *answer[1:]))

        if target is not None and step.process == PROXY_NUMBER:
            target.request(Invoke, step.procedure, step.args).then(pass_back)
        elif target is not None and hold is not None and target in hold.stops:
            fields = (step.procedure, step.args, step.now, step.replaying)
            target.request(Step, *fields).then(pass_back)
        else:
            if hold is not None:
                hold.broken = True  # The worker that it had paused has died.
            asker.send(Answer(step.ticket, error=DIED if target is None else OUT_OF_REACH))

    @contextlib.contextmanager
    def _new_hold(self, writes: bool) -> Iterator[Hold]:
        hold = Hold(self._claims, writes)
        try:
            yield hold
        finally:
            self._driving = {child: its for child, its in self._driving.items() if its is not hold}
            hold.release()

    async def _stop(self, hold: Hold, numbers: list[int]) -> None:
        patience = _FIRST_PATIENCE
        delays: dict[int, float] = {}  # how long each slow worker has taken to pause, at most

        def ask_the_first() -> None:
            delays.update(self._delays.of_slow(numbers) | delays)
            for child in self._fleet.living_workers():
                if child.ready and child.number in (delays if len(delays) > 1 else numbers):
                    self._ask_to_pause(hold, child)

        while True:
            self._fleet.ready_workers(numbers)  # a refusal need not wait its turn
            if not hold.claimed:
                await hold.claim(numbers, ask_the_first)
            began = trio.current_time()
            if len(delays) > 1:  # They may take turns at being busy, so they wait for each other.
                with trio.move_on_after(min(2 * sorted(delays.values())[-2], _MUTUAL_PATIENCE)):
                    await self._pause(hold, list(delays))
            with trio.move_on_after(patience):
                await self._pause(hold, numbers)
                return
            patience = min(patience * 2, _LAST_PATIENCE)
            slow = [child for child, stop in hold.stops.items() if not stop.answered.is_set()][:1]
            if not slow and len(hold.stops) == len(numbers):
                continue  # They have all paused, and it was this process that was slow.
            hold.release(kept=[child.number for child in slow])
            for child in slow:
                await _wait_until_stopped(hold.stops[child])
                delay = trio.current_time() - began
                delays[child.number] = max(delay, delays.get(child.number, 0))
            delays.update(self._delays.of_slow(numbers) | delays)

    async def _pause(self, hold: Hold, numbers: list[int]) -> None:
        await hold.claim(numbers)
        for stop in [self._ask_to_pause(hold, each) for each in self._fleet.ready_workers(numbers)]:
            await _wait_until_stopped(stop)

    def _ask_to_pause(self, hold: Hold, child: Child) -> Pending:
        if child not in hold.stops:
            asked_at = trio.current_time()
            hold.stops[child] = stop = child.request(Pause, hold.writes)
            stop.then(lambda _: self._delays.note(child.number, asked_at))
        return hold.stops[child]

    async def _add(self, hold: Hold, number: int, needs_log: bool) -> None:
        if number in hold.claimed:
            return  # A script in a transaction runs on a worker that does not know the others.
        if self._would_deadlock(hold, number):
            raise ReplyError(_DEADLOCK)
        kept = hold.claimed
        hold.awaited = number
        try:
            with trio.fail_after(_EXTENSION_PATIENCE):
                await hold.claim([number])
                (child,) = self._fleet.ready_workers([number])
                await _wait_until_stopped(self._ask_to_pause(hold, child))
            if hold.writes and needs_log and hold.log_failure():
                raise ReplyError(hold.log_failure())
        except (ReplyError, trio.TooSlowError) as error:
            hold.release(kept)
            if isinstance(error, ReplyError):
                raise
            raise ReplyError(WORKER_NOT_ANSWERING) from None
        finally:
            hold.awaited = None
        self._driving[child] = hold

    def _would_deadlock(self, hold: Hold, number: int) -> bool:
        by_number = {child.number: each for child, each in self._driving.items()}
        other = by_number.get(number)
        while other is not None and other is not hold and other.awaited is not None:
            other = by_number.get(other.awaited)
        return other is hold

    async def _drive(self, hold: Hold, driver: Child, ticket: int) -> None:
        self._driving |= dict.fromkeys(hold.stops, hold)
        try:
            with self._fleet.admission.urgent_work():
                answer = await hold.step(driver, driver.request(Execute, ticket))
                if hold.acted is not None:
                    await hold.acted.wait()
                hold.error = DIED if hold.broken else answer.error
                if hold.writes:  # If not, keys may have expired, and each worker logs that itself.
                    paused = list(hold.stops)
                    hold.error = await self.commits.finish(paused, hold.writers, hold.error)
        except BaseException:
            _abandon(hold)
            raise


def _abandon(hold: Hold) -> None:
    """Released now, each would log its part alone. Their logs settle it at the next load."""
    for child in hold.stops:
        child.process.kill()


async def _wait_until_stopped(stop: Pending) -> None:
    if not stop.answered.is_set():
        await stop.answered.wait()
    if stop.answer.error:
        raise ReplyError(LOADING if stop.answer.error == DIED else stop.answer.error)

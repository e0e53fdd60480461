"""Running a procedure in every child, without waiting long for one that does not answer."""

from collections.abc import Callable, Collection, Sequence
from contextlib import nullcontext
from contextvars import ContextVar
from typing import Any

import trio

from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.ipc.messages import Answer, Invoke
from shardkv.ipc.scoreboard import RUNNING
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet

# The worker that serves nobody until this task is done, since it asked in a MULTI or a script.
WAITING_WORKER: ContextVar[Child | None] = ContextVar("waiting worker", default=None)

_GLANCE = 0.002  # seconds
_MOST_UNANSWERED = 2000  # by one child, after which it is asked no more


class Broadcasts:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._unanswered: dict[Child, int] = {}
        self._silent_since: dict[Child, float] = {}

    async def run(
        self,
        procedure: str,
        args: Sequence[Any],
        patience: float,
        on_answer: Callable[[int, Any], None] | None,
        among: Collection[int] | None = None,
    ) -> dict[int, Any]:
        """Gives the answers that come in time. `on_answer` gets the late ones too."""
        if self._fleet.has_frozen_dbs:  # No worker would count them.
            with trio.move_on_after(patience):
                await self._fleet.wait_for_switch()
        asked = {
            child: self._ask(child, procedure, args, on_answer)
            for _, child in sorted(self._fleet.children.items())
            if (child.number != REPLICATOR_NUMBER if among is None else child.number in among)
            if self._unanswered.get(child, 0) < _MOST_UNANSWERED
        }
        # A child that has been silent for long already is not waited for again.
        deadlines = {child: self._silent_since[child] + patience for child in asked}
        admission = self._fleet.admission
        is_urgent = WAITING_WORKER.get() is not None
        with admission.urgent_work() if is_urgent else nullcontext():
            for child, request in asked.items():
                with trio.move_on_at(deadlines[child]):
                    await self._wait(child, request)
        if not is_urgent:
            await admission.wait()
        answers = {child.number: request.answer for child, request in asked.items()}
        return {number: answer.value for number, answer in answers.items() if not answer.error}

    def _ask(
        self,
        child: Child,
        procedure: str,
        args: Sequence[Any],
        on_answer: Callable[[int, Any], None] | None,
    ) -> Pending:
        def answered(answer: Answer) -> None:
            self._silent_since[child] = trio.current_time()
            self._unanswered[child] -= 1
            if not self._unanswered[child]:
                del self._unanswered[child], self._silent_since[child]
            if on_answer is not None and not answer.error:
                on_answer(child.number, answer.value)

        request = child.request(Invoke, procedure, args)
        self._unanswered[child] = self._unanswered.get(child, 0) + 1
        self._silent_since.setdefault(child, trio.current_time())
        request.on_answer = answered
        return request

    async def _wait(self, child: Child, request: Pending) -> None:
        """If a worker is blocked on this broadcast, wait only for those about to answer."""
        if WAITING_WORKER.get() in (None, child) or child.number in (
            PROXY_NUMBER,
            REPLICATOR_NUMBER,
        ):
            await request.answered.wait()
        while not request.answered.is_set():
            # A worker that is neither in a command nor suspended will answer once it gets a core.
            is_held_up = self._fleet.scoreboard.stat(child.number, RUNNING) or child.is_suspended()
            if is_held_up and trio.current_time() - self._silent_since[child] > _GLANCE:
                return
            with trio.move_on_after(_GLANCE):
                await request.answered.wait()

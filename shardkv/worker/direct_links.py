"""Having another worker take one step, without a hold and without the supervisor.

The asker serves nobody until it has the answer, and the other worker runs the step between two
commands. So if the asker changes its own db only afterwards, no client can see half of the work.
Nothing here commits two logs together, so it is only for steps that no sink records.

    asker                                  other worker
      ---- DirectStep (its deadline) --->  publishes the deadline as STEP_TAKEN
      waits                                runs the step, unless the deadline has passed
      <--- Answer -----------------------

The asker gives up shortly after the deadline, unless STEP_TAKEN shows that the step has begun. The
other worker publishes before it reads the clock, so a step that was given up never runs.

Any step may be *declined*, which changes nothing and leaves the command to a hold. A worker that is
waiting declines all, so two that ask each other do not both wait. A link is made at the first need,
and has at most one step on its way.
"""

import select
import socket
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, DirectStep, LinkWorkers
from shardkv.ipc.scoreboard import STEP_TAKEN, Scoreboard
from shardkv.net.poller import READABLE, WRITABLE, Poller
from shardkv.protocol.errors import DIED, ReplyError

_PATIENCE: Final = 2_000_000  # Nanoseconds. A turn takes about half of that.
_MARGIN: Final = 500_000  # Far longer than a store takes to reach another core.
_DECLINED: Final = Answer(0)


@final
class DirectLinks:
    def __init__(
        self, number: i64, poller: Poller, supervisor: Link, scoreboard: Scoreboard
    ) -> None:
        self.steps: list[tuple[Link, DirectStep]] = []  # They wait for `serve`.
        self._number = number
        self._poller = poller
        self._supervisor = supervisor
        self._scoreboard = scoreboard
        self._outgoing: dict[int, Link] = {}  # By worker.
        self._owing: set[Link] = set()  # Outgoing ones with an answer to come that nobody wants.
        self._incoming: dict[int, Link] = {}  # By descriptor.

    # Asking

    def ask(self, worker: int, procedure: str, args: Any, now: int) -> Any:
        """The step's result, or None if it was declined. Raises if that worker dies meanwhile."""
        link = self._outgoing.get(worker)
        if link is None:
            self._connect(worker)
        if link is None or link in self._owing:
            return None
        deadline: int = monotonic_ns() + _PATIENCE
        link.send(DirectStep(deadline, procedure, args, now))
        answers = self._wait(link, deadline + _MARGIN)
        if not answers and self._scoreboard.stat(worker, STEP_TAKEN) == deadline:
            answers = self._wait(link, 0)
        answers = answers or link.receive()  # It may have answered, and taken another's step.
        if answers:
            if answers[0].error:
                raise ReplyError(answers[0].error)
            return answers[0].value
        self._owing.add(link)
        if link.closed:
            self._disconnect(worker)
            raise ReplyError(DIED)
        if link.has_unsent():
            self._disconnect(worker)
        return None

    def _wait(self, link: Link, until: int) -> list[Any]:
        """Until the link has an answer or is closed, or until that time unless it is 0."""
        while not link.closed:
            left = until - monotonic_ns()
            if until and left <= 0:
                break
            link.flush()
            poll = select.poll()
            poll.register(link.fd, READABLE | (WRITABLE if link.has_unsent() else 0))
            for fd in self._incoming:
                poll.register(fd, READABLE)
            for fd, _ in poll.poll(left / 1e6 if until else None):
                if fd != link.fd:
                    self._read_steps(self._incoming[fd])
            while self.steps:
                self._answer(self.steps.pop()[0], _DECLINED)
            answers = link.receive()
            if answers:
                return answers
        return []

    def _connect(self, worker: int) -> None:
        """The other worker answers once it has its end. If it is down, that end is closed."""
        try:
            ours, theirs = socket.socketpair()
        except OSError:
            return
        link = Link(ours.detach())
        self._supervisor.send(LinkWorkers(worker), theirs.detach())
        if self._watch(link, lambda ready: self._read_late_answer(worker)):
            self._outgoing[worker] = link
            self._owing.add(link)

    def _read_late_answer(self, worker: int) -> None:
        link = self._outgoing[worker]
        if link.receive():
            self._owing.discard(link)
        if link.closed:
            self._disconnect(worker)

    def _disconnect(self, worker: int) -> None:
        link = self._outgoing.pop(worker)
        self._owing.discard(link)
        self._close(link)

    # Answering

    def accept(self, fd: int) -> None:
        if fd >= 0:
            link = Link(fd)
            if self._watch(link, lambda ready: self._read_steps(link)):
                self._incoming[fd] = link
                self._answer(link, _DECLINED)

    def serve(self, run: Callable[[DirectStep], Answer]) -> None:
        """Call it between commands, after catching up with shared state."""
        while self.steps:
            link, step = self.steps.pop(0)
            self._scoreboard.publish(self._number, STEP_TAKEN, step.deadline)
            self._answer(link, run(step) if monotonic_ns() < step.deadline else _DECLINED)

    def _read_steps(self, link: Link) -> None:
        for step in link.receive():
            self.steps.append((link, step))
        if link.closed:
            del self._incoming[link.fd]
            self.steps = [each for each in self.steps if each[0] is not link]
            self._close(link)

    def _answer(self, link: Link, answer: Answer) -> None:
        """It is sent before the next step is taken. The socket has room, since it is empty."""
        link.send(answer)
        link.flush()
        while link.has_unsent():
            link.wait()
            link.flush()

    def _watch(self, link: Link, on_ready: Callable[[i64], None]) -> bool:
        try:
            self._poller.register(link.fd, READABLE, on_ready)
        except OSError:
            link.close()
            return False
        return True

    def _close(self, link: Link) -> None:
        self._poller.unregister(link.fd)
        link.close()

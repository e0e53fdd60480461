"""One child process, and the conversation with it."""

import contextlib
import os
import signal
import socket
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import trio

from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.procedures import Procedure
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Invoke
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.protocol.errors import FileReplyError, ReplyError
from shardkv.proxy.main import main as proxy_main
from shardkv.runtime.bootstrap import process_name
from shardkv.worker.main import main as worker_main
from shardkv_supervisor.children.forking import Fork

DIED = b"ERR A worker died while this command ran, so it may or may not have taken effect"

# Every child is a fork of this process, and so has the implementation.
_PING: Procedure[None] = Procedure("ping")
_PING.implement(lambda context: None)


class Pending:
    """A request whose answer has yet to come. A child's death answers it with DIED."""

    def __init__(self, ticket: int = 0) -> None:
        self.ticket = ticket
        self.answered = trio.Event()
        self.answer = Answer(0, error=DIED)
        self.on_answer: Callable[[Answer], None] | None = None

    def resolve(self, answer: Answer) -> None:
        self.answer = answer
        self.answered.set()
        if self.on_answer is not None:
            self.on_answer(answer)

    async def value(self) -> Any:
        await self.answered.wait()
        if self.answer.error and self.answer.value:
            kind, path, offset = self.answer.value
            raise FileReplyError(self.answer.error, (kind, path, offset))
        if self.answer.error:
            raise ReplyError(self.answer.error)
        return self.answer.value


class Child:
    def __init__(self, number: int, scoreboard: Scoreboard, inherited: Iterable[int]) -> None:
        self.number = number
        self.name = process_name(number)
        self.ready = False  # a worker, that has loaded
        self.dead = trio.Event()
        main = proxy_main if number == PROXY_NUMBER else worker_main
        ours, theirs = socket.socketpair()
        with ours, theirs:
            link = theirs.fileno()
            self.process = Fork(partial(main, link, scoreboard), [link, *inherited])
            self._link = Link(ours.detach())
        self._pending: dict[int, Pending] = {}
        self._last_ticket = 0
        self._ping: Pending | None = None
        self._pinged_at = 0.0
        self._backed_up = trio.Event()

    def send(self, message: Any, descriptor: int = -1) -> None:
        if self.dead.is_set() and descriptor < 0:
            return
        self._link.send(message, descriptor)
        self._link.flush()
        if self._link.has_unsent():
            self._backed_up.set()

    def request(self, kind: Any, *fields: Any, descriptor: int = -1) -> Pending:
        self._last_ticket += 1
        pending = Pending(self._last_ticket)
        if self.dead.is_set():
            pending.answered.set()
            if descriptor >= 0:
                os.close(descriptor)
        else:
            self.send(kind(pending.ticket, *fields), descriptor)
            self._pending[pending.ticket] = pending
        return pending

    def ask(self, message: Any) -> Pending:
        """Make a request of a ready-made message, whose own ticket is ignored."""
        return self.request(type(message), *message[1:])

    def take_descriptor(self) -> int:
        return self._link.take_descriptor()

    async def converse(self, on_message: Callable[["Child", Any], None]) -> None:
        """Until it dies. If cancelled, this kills it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self._send_backlog)
                while not self._link.closed:
                    await trio.lowlevel.wait_readable(self._link.fd)
                    for message in self._link.receive():
                        if isinstance(message, Answer):
                            self._pending.pop(message.ticket).resolve(message)
                        else:
                            on_message(self, message)
                nursery.cancel_scope.cancel()
        finally:
            self.ready = False
            self.process.kill()
            with trio.CancelScope(shield=True):
                await self.process.wait()
            self._link.close()
            self.dead.set()
            for pending in self._pending.values():
                pending.resolve(Answer(0, error=DIED))

    def ping(self) -> None:
        """Ask for a sign of life, unless the last such request is still unanswered."""
        if self._ping is None or self._ping.answered.is_set():
            self._ping = self.request(Invoke, _PING.name, ())
            self._pinged_at = trio.current_time()

    def silent_seconds(self) -> float:
        """For how long a ping has gone unanswered, be the cause a signal or an endless command."""
        is_waiting = self._ping is not None and not self._ping.answered.is_set()
        return trio.current_time() - self._pinged_at if is_waiting else 0.0

    def is_suspended(self) -> bool:
        """Whether a signal or a debugger has stopped it."""
        with contextlib.suppress(OSError):
            status = Path(f"/proc/{self.process.pid}/stat").read_bytes()
            return status.rpartition(b")")[2].split()[0] in (b"T", b"t")
        return False

    def cause_of_death(self) -> str:
        code = self.process.returncode or 0
        return f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"exit status {code}"

    async def _send_backlog(self) -> None:
        while True:
            await self._backed_up.wait()
            self._backed_up = trio.Event()
            while self._link.has_unsent():
                await trio.lowlevel.wait_writable(self._link.fd)
                self._link.flush()


async def all_values(requests: list[Pending]) -> list[Any]:
    """Raises as soon as any of them fails."""
    failures: list[ReplyError] = []

    async def watch(request: Pending) -> None:
        try:
            await request.value()
        except ReplyError as error:
            failures.append(error)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for request in requests:
            nursery.start_soon(watch, request)
    if failures:
        raise failures[0]
    return [request.answer.value for request in requests]

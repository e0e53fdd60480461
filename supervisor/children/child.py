"""One child process, and the conversation with it."""

import contextlib
import signal
import socket
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import trio

from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.engine.procedures import Procedure
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Invoke
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.protocol.errors import ReplyError
from shardkv.proxy.main import main as proxy_main
from shardkv.runtime.bootstrap import process_name
from shardkv.worker.main import main as worker_main
from shardkv_supervisor.children.conversation import Conversation, Pending
from shardkv_supervisor.children.forking import Fork
from shardkv_supervisor.replicator.main import main as replicator_main

_MAINS = {PROXY_NUMBER: proxy_main, REPLICATOR_NUMBER: replicator_main}

# Every child is a fork of this process, and so has the implementation.
_PING: Procedure[None] = Procedure("ping")
_PING.implement(lambda context: None)


class Child(Conversation):
    def __init__(self, number: int, scoreboard: Scoreboard, inherited: Iterable[int]) -> None:
        self.number = number
        self.name = process_name(number)
        self.ready = False  # a worker, that has loaded
        main = _MAINS.get(number, worker_main)
        ours, theirs = socket.socketpair()
        with ours, theirs:
            link = theirs.fileno()
            self.process = Fork(partial(main, link, scoreboard), [link, *inherited])
            super().__init__(Link(ours.detach()))
        self._ping: Pending | None = None
        self._pinged_at = 0.0

    async def converse(self, on_message: Callable[["Child", Any], None]) -> None:
        """Until it dies. If cancelled, this kills it."""
        try:
            async with trio.open_nursery() as nursery:
                nursery.start_soon(self.send_backlog)
                while not self._link.closed:
                    await trio.lowlevel.wait_readable(self._link.fd)
                    for message in self._link.receive():
                        if isinstance(message, Answer):
                            self.take_answer(message)
                        else:
                            on_message(self, message)
                nursery.cancel_scope.cancel()
        finally:
            self.ready = False
            self.process.kill()
            with trio.CancelScope(shield=True):
                await self.process.wait()
            self.end()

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

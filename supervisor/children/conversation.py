"""Requests and their answers over one link, for a process that runs trio tasks."""

import os
from collections.abc import Callable
from typing import Any

import trio

from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer
from shardkv.protocol.errors import DIED, FileReplyError, ReplyError


class Pending:
    """A request whose answer has yet to come. The other's death answers it with DIED."""

    def __init__(self, ticket: int = 0) -> None:
        self.ticket = ticket
        self.answered = trio.Event()
        self.answer = Answer(0, error=DIED)
        self.on_answer: Callable[[Answer], None] | None = None

    def then(self, on_answer: Callable[[Answer], None]) -> None:
        if self.answered.is_set():
            on_answer(self.answer)
        else:
            self.on_answer = on_answer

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


class Conversation:
    def __init__(self, link: Link) -> None:
        self.dead = trio.Event()
        self._link = link
        self._pending: dict[int, Pending] = {}
        self._last_ticket = 0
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

    def take_answer(self, answer: Answer) -> None:
        self._pending.pop(answer.ticket).resolve(answer)

    def end(self) -> None:
        self._link.close()
        self.dead.set()
        for pending in self._pending.values():
            pending.resolve(Answer(0, error=DIED))

    async def send_backlog(self) -> None:
        """A task that sends what the socket had no room for."""
        while True:
            await self._backed_up.wait()
            self._backed_up = trio.Event()
            while self._link.has_unsent():
                await trio.lowlevel.wait_writable(self._link.fd)
                self._link.flush()

"""A child's requests to the supervisor, and its copy of the state that the supervisor owns."""

from collections.abc import Callable
from typing import Any

from mypy_extensions import i64

from shardkv.engine.client import Client
from shardkv.engine.surroundings import Supervisor, Surroundings
from shardkv.ipc.messages import (
    Answer,
    FetchScript,
    FlushedAll,
    ServerCommand,
    Share,
    ShareScript,
)
from shardkv.ipc.scoreboard import SUPERVISOR_VERSION, Scoreboard
from shardkv.net.links import Links
from shardkv.protocol.errors import ReplyError


class SupervisorLink(Supervisor):
    def __init__(self, surroundings: Surroundings, links: Links, scoreboard: Scoreboard) -> None:
        super().__init__(surroundings.shared)
        self.link = links.supervisor
        self._links = links
        self._scoreboard = scoreboard
        self._execution = surroundings.execution
        self._version: i64 = 0
        self._last_ticket = 0
        self._expected: dict[int, Callable[[Answer], None]] = {}

    def any_link_has_unsent(self) -> bool:
        return self._links.has_unsent()

    def catch_up(self) -> None:
        """Apply every change to shared state that has been acknowledged to anyone."""
        wanted = self._scoreboard.get(SUPERVISOR_VERSION)
        while self._version < wanted:
            self._links.wait_for(self.link)

    def note_version(self, version: i64) -> None:
        self._version = version

    def expect(self, on_answer: Callable[[Answer], None]) -> int:
        """Gives the ticket for a request whose answer is to go to `on_answer`."""
        self._last_ticket += 1
        self._expected[self._last_ticket] = on_answer
        return self._last_ticket

    def withdraw(self, ticket: int) -> None:
        self._expected.pop(ticket, None)

    def take_answer(self, answer: Answer) -> None:
        on_answer = self._expected.pop(answer.ticket, None)
        if on_answer is not None:
            on_answer(answer)

    def ask(self, request: Callable[[int], Any]) -> Any:
        """Send the request that is made from a ticket, in the middle of a command, and wait."""
        answers: list[Answer] = []
        self.link.send(request(self.expect(answers.append)))
        self.wait_until(lambda: len(answers) > 0)
        if answers[0].error:
            raise ReplyError(answers[0].error)
        return answers[0].value

    def wait_until(self, condition: Callable[[], bool]) -> None:
        """Set the running command aside, until the supervisor's messages have made this true."""
        suspended = self._execution.suspend()
        while not condition():
            self._links.wait_for(self.link)
        self._execution.resume(suspended)

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        self.ask(lambda ticket: Share(ticket, topic, key, value))

    def share_script(
        self, tenant: int, topic: str, sha: bytes, listing: list[int], text: bytes
    ) -> None:
        self.ask(lambda ticket: ShareScript(ticket, tenant, topic, sha, listing, text))

    def fetch_script(self, tenant: int, sha: bytes) -> bytes | None:
        text: bytes | None = self.ask(lambda ticket: FetchScript(ticket, tenant, sha))
        return text

    def run_command(self, client: Client, name: bytes, args: list[bytes]) -> bytes:
        state = client.export()
        encoded: bytes = self.ask(lambda ticket: ServerCommand(ticket, state, name, args, True))
        return encoded

    def flushed_all(self, tenant: int) -> None:
        self.ask(lambda ticket: FlushedAll(ticket, tenant))

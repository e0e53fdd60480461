"""The supervisor's control messages, which wait here until the worker is between commands."""

from collections.abc import Callable
from typing import Any, final

from shardkv.ipc.messages import Pause


@final
class ControlQueue:
    def __init__(self) -> None:
        self.messages: list[Any] = []
        self._descriptors: list[int] = []  # Those that came with messages, in the same order.
        self._handler: Callable[[], None] | None = None

    def set_handler(self, handler: Callable[[], None]) -> None:
        self._handler = handler

    def handle(self) -> None:
        if self._handler is not None:
            self._handler()

    def add_descriptor(self, fd: int) -> None:
        self._descriptors.append(fd)

    def take_descriptor(self) -> int:
        return self._descriptors.pop(0)

    def has_pause(self) -> bool:
        return any(isinstance(message, Pause) for message in self.messages)

    def take(self, skips_pauses: bool) -> Any:
        """The next message, or None."""
        for at, message in enumerate(self.messages):
            if not (skips_pauses and isinstance(message, Pause)):
                return self.messages.pop(at)
        return None

    def take_pauses(self, ticket: int | None = None) -> list[int]:
        """Remove every Pause, or the one with that ticket, and give their tickets."""
        taken: list[int] = []
        kept: list[Any] = []
        for message in self.messages:
            if isinstance(message, Pause) and ticket in (None, message.ticket):
                taken.append(message.ticket)
            else:
                kept.append(message)
        self.messages = kept
        return taken

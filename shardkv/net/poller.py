"""One epoll descriptor for all of a process's sockets, which trio waits on as one."""

import select
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

READABLE: Final = 0x001
WRITABLE: Final = 0x004
BROKEN: Final = 0x008 | 0x010
PEER_DONE: Final = 0x2000
ONCE: Final = 1 << 30  # BROKEN is reported whether or not it is asked for

_MOST_EVENTS: Final = 256
_FEW_EVENTS: Final = 32  # An array for this many events comes from Python's fast allocator.


@final
class Poller:
    def __init__(self) -> None:
        self._epoll = select.epoll()
        self._wait = self._epoll.poll
        self._register = self._epoll.register
        self._unregister = self._epoll.unregister
        self.polls: i64 = 0
        self._room = _FEW_EVENTS
        self._handlers: list[Callable[[i64], None] | None] = []  # by descriptor

    def fileno(self) -> int:
        return self._epoll.fileno()

    def register(self, fd: int, interest: int, handler: Callable[[i64], None]) -> None:
        self._register(fd, interest)
        while len(self._handlers) <= fd:
            self._handlers.append(None)
        self._handlers[fd] = handler

    def modify(self, fd: int, interest: int) -> None:
        self._epoll.modify(fd, interest)

    def unregister(self, fd: int) -> None:
        # epoll tracks the open file, not the descriptor: a lent socket would keep waking us.
        self._unregister(fd)
        self._handlers[fd] = None

    def poll(self, timeout: float) -> bool:
        """Call the handlers of what is ready. False if nothing was."""
        self.polls += 1
        events = self._wait(timeout, self._room)
        self._room = _FEW_EVENTS if len(events) < _FEW_EVENTS else _MOST_EVENTS
        for fd, ready in events:
            handler = self._handlers[fd]
            if handler is not None:
                handler(ready)
        return len(events) > 0

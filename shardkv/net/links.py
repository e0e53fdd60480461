"""A child's links to the other processes, as its event loop watches them."""

import os
from collections.abc import Callable
from typing import Any, final

from shardkv.ipc.link import Link
from shardkv.net.poller import READABLE, WRITABLE, Poller


@final
class Links:
    def __init__(
        self,
        poller: Poller,
        supervisor: Link,
        on_message: Callable[[Link, Any], None],
        on_close: Callable[[Link], None],
    ) -> None:
        """`on_message` can be called in the middle of a command that waits for an answer."""
        self.supervisor = supervisor
        self._poller = poller
        self._on_message = on_message
        self._on_close = on_close
        self._links: list[Link] = []
        self._closers: dict[Link, Callable[[Link], None]] = {}
        self.watch(supervisor)

    def watch(self, link: Link, on_close: Callable[[Link], None] | None = None) -> None:
        """`on_close` replaces the usual one."""
        self._closers[link] = on_close or self._on_close
        self._links.append(link)
        self._poller.register(link.fd, READABLE, lambda ready: self.read(link))

    def read(self, link: Link) -> None:
        if link not in self._links:
            return
        # A handler may wait on this very link, and must then find the next message first.
        link.inbox.extend(link.receive())
        while link.inbox:
            self._on_message(link, link.inbox.popleft())
        if link.closed:
            self._drop(link)

    def retire(self, link: Link) -> None:
        """Its peer has been replaced. What the peer sent before it died still counts."""
        self.read(link)
        self._drop(link)

    def has_unsent(self) -> bool:
        return any(link.has_unsent() for link in self._links)

    def flush(self) -> None:
        """Send what fits, and have the poller report when a full link has room again."""
        for link in self._links:
            if link.is_clogged or link.has_unsent():
                link.flush()
                if link.has_unsent() != link.is_clogged:
                    link.is_clogged = not link.is_clogged
                    room = WRITABLE if link.is_clogged else 0
                    self._poller.modify(link.fd, READABLE | room)

    def wait_for(self, link: Link) -> None:
        """Block, serving no client, until the link has news or has sent some of its queue.

        The supervisor's messages are handled meanwhile, since the peer may be waiting for those.
        """
        supervisor = self.supervisor
        had_unsent = link.has_unsent()
        link.flush()
        if link.inbox or supervisor.inbox:
            self.read(supervisor)
        elif link is supervisor:
            link.wait()
        elif not had_unsent or link.has_unsent():
            supervisor.flush()
            link.wait(supervisor)
            self.read(supervisor)
        self.read(link)

    def _drop(self, link: Link) -> None:
        if link is self.supervisor:
            os._exit(1)
        if link in self._links:
            self._links.remove(link)
            self._poller.unregister(link.fd)
            self._closers.pop(link)(link)
            link.close()

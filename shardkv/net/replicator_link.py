"""A worker's or the proxy's link to the replicator, which exists only while replication is used."""

from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.ipc.link import Link
from shardkv.ipc.messages import Gap, Writes
from shardkv.ipc.scoreboard import FED_AT, Scoreboard
from shardkv.net.links import Links

_MOST_UNSENT: Final = 256 << 20


@final
class ReplicatorLink:
    """Nothing here waits: if the replicator falls too far behind, its replicas sync again."""

    def __init__(self, number: i64, links: Links, scoreboard: Scoreboard) -> None:
        self.link: Link | None = None
        self.on_message: Callable[[Any], None] = lambda message: None
        self.on_attach: Callable[[], None] = lambda: None
        self._is_corked = False
        self._number = number
        self._links = links
        self._scoreboard = scoreboard
        self._broken_feeds: set[int] = set()
        self._unsent: i64 = 0  # At least as many bytes as the link has yet to send.

    def attach(self, link: Link) -> None:
        if self.link is not None:
            self._links.retire(self.link)
        self.link = link
        self._broken_feeds.clear()
        self._links.watch(link, self._detach)
        self.on_attach()

    def send(self, message: Any) -> None:
        if self.link is not None:
            self.link.send(message)
            if not self._is_corked:
                self.link.flush()

    def cork(self) -> None:
        """Keep messages until `uncork`, so that they wake the replicator only once."""
        self._is_corked = True

    def uncork(self) -> None:
        self._is_corked = False
        if self.link is not None:
            self.link.flush()

    def feed(self, writes: Writes) -> None:
        """Call it before anyone is told of the writes. It stamps them."""
        link = self.link
        if link is None or writes.feed in self._broken_feeds:
            return
        if not link.has_unsent() or self._unsent > _MOST_UNSENT:
            self._unsent = link.unsent_size()
        if self._unsent > _MOST_UNSENT:
            self.break_feed(writes.feed, "the replicator fell behind")
            return
        self._unsent += len(writes.data)
        stamp = monotonic_ns()
        self._scoreboard.publish(self._number, FED_AT, stamp)
        self.send(Writes(stamp, *writes[1:]))

    def break_feed(self, feed: int, cause: str) -> None:
        """The data has changed in a way that the feed does not show."""
        if feed not in self._broken_feeds:
            self._broken_feeds.add(feed)
            self.send(Gap(feed, cause))

    def _detach(self, link: Link) -> None:
        self.link = None

"""A worker's link to the proxy: events and finished batches go out, and subscriptions come in."""

from collections.abc import Sequence
from time import monotonic_ns
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.client import ClientState
from shardkv.engine.procedures import INVALIDATE, INVALIDATE_ALL, INVALIDATE_PREFIX
from shardkv.engine.shared_state import PROXY_TOPICS, SharedState
from shardkv.engine.surroundings import Events
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Changes, Closed, Event, RelayResults
from shardkv.ipc.scoreboard import LOANS_TAKEN, PROXY_VERSION, RESULTS_SENT_AT, Scoreboard
from shardkv.net.links import Links
from shardkv.worker.lent_trackers import LentTrackers

_INVALIDATIONS: Final = (INVALIDATE.name, INVALIDATE_PREFIX.name, INVALIDATE_ALL.name)


@final
class ProxyLink(Events):
    def __init__(
        self, shared: SharedState, number: i64, links: Links, scoreboard: Scoreboard
    ) -> None:
        super().__init__()
        self.link: Link | None = None  # There is none between a proxy's death and its replacement.
        self.trackers = LentTrackers(scoreboard.push_marks)
        self._shared = shared
        self._number = number
        self._links = links
        self._scoreboard = scoreboard
        self._version: i64 = 0
        self._events: list[Event] = []
        self._marked: list[int] = []  # Those whom the unsent invalidations are for.
        self._batches: list[tuple[int, ClientState, bytes, bytes]] = []

    def attach(self, link: Link) -> None:
        if self.link is not None:
            self._links.retire(self.link)
        self.link = link
        self._links.watch(link)

    def detach(self) -> None:
        """The proxy has died, and its subscribers with it."""
        self.link = None
        self._version = 0
        self._batches = []
        for topic in list(self._shared.topics):
            if topic.startswith(PROXY_TOPICS):
                self._shared.apply(topic, None, None)

    def send(self, message: Any) -> None:
        if self.link is not None:
            self.link.send(message)

    def count_loan(self) -> None:
        taken = self._scoreboard.stat(self._number, LOANS_TAKEN)
        self._scoreboard.publish(self._number, LOANS_TAKEN, taken + 1)

    def report_closed(self, client_id: i64, lender: Link) -> None:
        was_tracker = self.trackers.by_id.pop(client_id, None) is not None
        # A later proxy learns of the client from a message, which this news must not overtake.
        is_urgent = was_tracker or lender is not self.link
        if is_urgent or not self._scoreboard.closed_clients.add(self._number, client_id):
            self.send(Closed(client_id))

    def catch_up(self) -> bool:
        """Apply every change to the proxy's topics. True if any had yet to arrive."""
        wanted = self._scoreboard.get(PROXY_VERSION)
        if self._version >= wanted:
            return False
        while self.link is not None and self._version < wanted:
            self._links.wait_for(self.link)
        return True

    def apply(self, changes: Changes) -> None:
        self._version = changes.version
        for topic, entries in changes.changes.items():
            self._shared.apply(topic, None, entries)

    def add(self, name: str, args: Any) -> None:
        if name == INVALIDATE.name:
            tenant, db, key, readers, writer = args
            others = self.trackers.invalidate(tenant, db, key, readers, writer)
            if not others:
                self.emitted -= 1
                return
            args = (tenant, db, key, others, writer)
            self._mark(others)
        elif name == INVALIDATE_ALL.name:
            self._mark([~args[0]])
        self._events.append((monotonic_ns(), name, args, self.payer))

    def withdraw(self, since: i64) -> None:
        """Invalidations stay, since their readers have been forgotten and must not be missed."""
        first = len(self._events) - (self.emitted - since)
        kept = [event for event in self._events[first:] if event[1] in _INVALIDATIONS]
        self._events[first:] = kept

    def count_events(self) -> int:
        return len(self._events)

    def take_events(self, first: int) -> list[Event]:
        self._emit_deferred()
        taken = self._events[first:]
        del self._events[first:]
        self.emitted -= len(taken)
        return taken

    def adopt(self, events: Sequence[Any]) -> None:
        """Events from another worker of a hold."""
        for _, name, args, _ in events:
            self.emitted += 1
            self.add(name, args)

    def add_batch(self, stamp: int, client: ClientState, replies: bytes, unread: bytes) -> None:
        self._batches.append((stamp, client, replies, unread))

    def send_results(self) -> None:
        """Events must be with the proxy before anyone hears that their command has run."""
        self._emit_deferred()
        if self.trackers.unsent_fetches:
            self._events += self.trackers.unsent_fetches
            self.trackers.unsent_fetches = []
        marked = self._marked
        if marked:
            self._marked = []
        if self._events or self._batches:
            self._send_batches_and_events()
        if marked:
            self.trackers.marks.change(marked)  # A fetch since `_mark` may have come too early.

    def _send_batches_and_events(self) -> None:
        results = RelayResults(monotonic_ns(), self._batches, self._events)
        self._batches = []
        self._events = []
        link = self.link
        if link is not None:
            self._scoreboard.publish(self._number, RESULTS_SENT_AT, results.sent)
            link.send(results)
            link.flush()
            while results.events and link.has_unsent():
                self._links.wait_for(link)

    def _mark(self, owners: list[int]) -> None:
        """At once, so that what this turn goes on to tell them comes after the event."""
        self.trackers.marks.change(owners)
        self._marked += owners

    def _emit_deferred(self) -> None:
        while self.deferred:
            self.deferred.pop()()

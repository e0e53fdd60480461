"""Pushes for tracking clients whose sockets this worker has.

Such a client's invalidations nearly all arise here, and go straight into its replies. The rest,
such as a flush on another worker, go to the proxy like any event. The proxy holds them until this
worker *fetches* them, with a request that takes its own place in the order of events.

A worker that sends the proxy an invalidation also changes the reader's *mark* on the scoreboard,
before anyone hears that the write has run. If a client's mark has changed since its last fetch, a
new fetch goes ahead of its next request or push. So it sees what a relayed client would:

    worker 1      FLUSHDB -> event to the proxy -> mark -> +OK
    worker 0                                                 GET k -> fetch -> push, then reply

Clients share marks, which can only cause a needless fetch. An idle client's pushes are fetched when
the proxy says that it holds some.
"""

from time import monotonic_ns
from typing import final

from mypy_extensions import i64

from shardkv.engine.client import PINNED, TRACKING, Client
from shardkv.engine.events.invalidations import invalidate_here
from shardkv.ipc.messages import FETCH_PUSHES, Event, Push
from shardkv.ipc.scoreboard import PushMarks
from shardkv.net.connection_state import LEAVING, ConnectionState


@final
class LentTrackers:
    def __init__(self, marks: PushMarks) -> None:
        self.marks = marks
        self.by_id: dict[int, ConnectionState] = {}
        # They are kept apart from the other events, which a script or a hold may take back.
        self.unsent_fetches: list[Event] = []

    def invalidate(
        self, tenant: i64, db: int, key: bytes, readers: list[int], writer: int
    ) -> list[int]:
        """Tell the readers that are here, and return the others."""
        others: list[int] = []
        for reader in readers:
            connection = self.by_id.get(reader)
            if connection is None or not _is_staying(connection):
                others.append(reader)
            elif connection.client.tenant == tenant:  # It may have logged in to another since.
                invalidate_here(connection, db, key, writer)
        return others


def _is_staying(connection: ConnectionState) -> bool:
    return connection.state != LEAVING and connection.client.mode & (TRACKING | PINNED) == TRACKING


@final
class PushQueue:
    """One client's pushes, in order, until they can go between two of its replies."""

    def __init__(self, trackers: LentTrackers, client: Client) -> None:
        self.ready: list[Push] = []
        self.fetches: list[list[Push]] = []  # For each under way, the pushes that follow its own.
        self._trackers = trackers
        self._client = client
        self._mark: i64 = -1  # The first fetch brings what arose while the socket was on its way.

    def add(self, push: Push) -> None:
        self.fetch_if_marked()
        (self.fetches[-1] if self.fetches else self.ready).append(push)

    def fetch_if_marked(self) -> None:
        if self._trackers.marks.read(self._client.id, self._client.tenant) != self._mark:
            self.fetch()

    def fetch(self) -> None:
        client = self._client
        self._mark = self._trackers.marks.read(client.id, client.tenant)
        self.fetches.append([])
        fetch: Event = (monotonic_ns(), FETCH_PUSHES, (client.tenant, client.id), client.db)
        self._trackers.unsent_fetches.append(fetch)

    def finish_fetch(self, pushes: list[Push]) -> None:
        self.ready += pushes + self.fetches.pop(0)

"""The proxy's record of the clients that track keys, and of those that monitor."""

from typing import final

from shardkv.engine.events.subscriptions import Registry
from shardkv.engine.shared_state import LISTENERS, PREFIXES, scoped
from shardkv.engine.surroundings import Supervisor


@final
class Tracker:
    def __init__(self, redirect: int, broadcast: bool, no_loop: bool) -> None:
        self.redirect = redirect  # a client's id, or 0
        self.broadcast = broadcast
        self.no_loop = no_loop
        self.redirect_is_broken = False


@final
class Listeners:
    def __init__(self, supervisor: Supervisor, tenant: int) -> None:
        self.trackers: dict[int, Tracker] = {}
        self.redirect_targets: set[int] = set()  # Each stays one for as long as it is connected.
        self.prefixes = Registry(supervisor, scoped(PREFIXES, tenant))
        self.monitors: set[int] = set()
        self._supervisor = supervisor
        self._topic = scoped(LISTENERS, tenant)

    def add_tracker(self, client_id: int, tracker: Tracker) -> None:
        self.trackers[client_id] = tracker
        if tracker.redirect:
            self.redirect_targets.add(tracker.redirect)
        self._share(b"trackers", len(self.trackers))

    def remove_tracker(self, client_id: int) -> None:
        if self.trackers.pop(client_id, None) is not None:
            self.prefixes.remove_client(client_id)
            self._share(b"trackers", len(self.trackers))

    def redirect_of(self, client_id: int) -> int:
        """As CLIENT GETREDIR gives it: -1 for a client that does not track."""
        tracker = self.trackers.get(client_id)
        return -1 if tracker is None else tracker.redirect

    def add_monitor(self, client_id: int) -> None:
        self.monitors.add(client_id)
        self._share(b"monitors", len(self.monitors))

    def remove_monitor(self, client_id: int) -> None:
        if client_id in self.monitors:
            self.monitors.remove(client_id)
            self._share(b"monitors", len(self.monitors))

    def _share(self, kind: bytes, count: int) -> None:
        self._supervisor.share(self._topic, kind, count or None)

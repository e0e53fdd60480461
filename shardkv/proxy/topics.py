"""The shared state that the proxy owns: who subscribes, tracks and monitors."""

from typing import Any, final

from shardkv.engine.shared_state import PROXY_TOPICS
from shardkv.engine.surroundings import Surroundings
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Changes
from shardkv.ipc.scoreboard import PROXY_VERSION
from shardkv.net.links import Links
from shardkv.net.supervisor_link import SupervisorLink
from shardkv.proxy.worker_links import WorkerLinks

# By topic, the keys that have changed, each with the value that the workers still have.
Unshared = dict[str, dict[bytes, Any]]


@final
class ProxyTopics(SupervisorLink):
    """It changes the proxy's own topics here, and sends the workers each turn's net change."""

    def __init__(self, surroundings: Surroundings, links: Links, workers: WorkerLinks) -> None:
        super().__init__(surroundings, links, workers.scoreboard)
        self._workers = workers
        self._unshared: Unshared = {}
        self._held_back: dict[Link, Unshared] = {}  # For workers whose links are full.

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        if not topic.startswith(PROXY_TOPICS):
            super().share(topic, key, value)
            return
        assert key is not None
        before = self._unshared.get(topic)
        if before is None:
            before = self._unshared[topic] = {}
        if key not in before:
            before[key] = self.shared.topic(topic).get(key)
        self.shared.apply(topic, key, value)

    def send_all(self, link: Link) -> None:
        """To a new worker. No change may be waiting for `send_changes`."""
        topics = self.shared.topics
        state = {topic: topics[topic] for topic in topics if topic.startswith(PROXY_TOPICS)}
        link.send(Changes(self._workers.scoreboard.get(PROXY_VERSION), state))

    def send_changes(self) -> None:
        """Call it before anyone is told that they were made."""
        if not self._unshared:
            return
        unshared = self._unshared
        self._unshared = {}
        by_topic = self._net_changes(unshared)
        if not by_topic:
            return
        scoreboard = self._workers.scoreboard
        changes = Changes(scoreboard.get(PROXY_VERSION) + 1, by_topic)
        for link in self._workers.links:
            if link is not None and (link.is_clogged or link in self._held_back):
                self._hold_back(unshared, self._held_back.setdefault(link, {}))
            elif link is not None:
                link.send(changes)
        scoreboard.set(PROXY_VERSION, changes.version)

    def send_held_back(self) -> bool:
        """To the workers whose links have room again. True if there were any."""
        if not self._held_back:
            return False
        free = [link for link in self._held_back if link.closed or not link.is_clogged]
        version = self._workers.scoreboard.get(PROXY_VERSION)
        for link in free:
            link.send(Changes(version, self._net_changes(self._held_back.pop(link))))
        return len(free) > 0

    def _net_changes(self, unshared: Unshared) -> dict[str, dict[bytes, Any]]:
        by_topic: dict[str, dict[bytes, Any]] = {}
        for topic, before in unshared.items():
            now = self.shared.topic(topic)
            changed = {key: now.get(key) for key, value in before.items() if now.get(key) != value}
            if changed:
                by_topic[topic] = changed
        return by_topic

    def _hold_back(self, unshared: Unshared, held: Unshared) -> None:
        """Keep only the net change for a worker that does not read, so that nothing piles up."""
        for topic, before in unshared.items():
            now = self.shared.topic(topic)
            known = held.setdefault(topic, {})
            for key, value in before.items():
                if known.setdefault(key, value) == now.get(key):
                    del known[key]

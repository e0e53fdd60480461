"""Who subscribes to what. The proxy has the clients; every process has the counts."""

from typing import final

from mypy_extensions import i64

from shardkv.engine.procedures import PUBLISH
from shardkv.engine.shared_state import CHANNELS, PATTERNS, SHARD_CHANNELS, scoped
from shardkv.engine.surroundings import NO_DB, Supervisor, Surroundings
from shardkv.protocol.glob import matches
from shardkv.store.value import BYTES_OVERHEAD


@final
class _Subscriber:
    def __init__(self) -> None:
        self.names: dict[bytes, None] = {}
        self.footprint: i64 = 0


@final
class Registry:
    """The subscriptions of one kind, and the topic that carries their counts."""

    def __init__(self, supervisor: Supervisor, topic: str) -> None:
        self.counts = supervisor.shared.topic(topic)
        self.by_name: dict[bytes, dict[int, None]] = {}
        self.by_client: dict[int, _Subscriber] = {}
        self._supervisor = supervisor
        self._topic = topic

    def names_of(self, client_id: int) -> list[bytes]:
        subscriber = self.by_client.get(client_id)
        return [] if subscriber is None else list(subscriber.names)

    def count_of(self, client_id: int) -> i64:
        subscriber = self.by_client.get(client_id) if self.by_client else None
        return 0 if subscriber is None else len(subscriber.names)

    def footprint_of(self, client_id: int) -> i64:
        subscriber = self.by_client.get(client_id)
        return i64(0) if subscriber is None else subscriber.footprint

    def add(self, client_id: int, name: bytes) -> None:
        subscriber = self.by_client.get(client_id)
        if subscriber is None:
            subscriber = self.by_client[client_id] = _Subscriber()
        elif name in subscriber.names:
            return
        subscriber.names[name] = None
        subscriber.footprint += len(name) + BYTES_OVERHEAD
        clients = self.by_name.get(name)
        if clients is None:
            clients = self.by_name[name] = {}
        clients[client_id] = None
        self._supervisor.share(self._topic, name, len(clients))

    def remove(self, client_id: int, name: bytes) -> None:
        subscriber = self.by_client.get(client_id)
        if subscriber is None or name not in subscriber.names:
            return
        del subscriber.names[name]
        subscriber.footprint -= len(name) + BYTES_OVERHEAD
        if not subscriber.names:
            del self.by_client[client_id]
        clients = self.by_name[name]
        del clients[client_id]
        if not clients:
            del self.by_name[name]
        self._supervisor.share(self._topic, name, len(clients) if clients else None)

    def remove_client(self, client_id: int) -> None:
        for name in self.names_of(client_id):
            self.remove(client_id, name)


@final
class Subscriptions:
    """Those of one namespace."""

    def __init__(self, surroundings: Surroundings, tenant: int) -> None:
        supervisor = surroundings.supervisor
        self.tenant = tenant
        self.channels = Registry(supervisor, scoped(CHANNELS, tenant))
        self.patterns = Registry(supervisor, scoped(PATTERNS, tenant))
        self.shard_channels = Registry(supervisor, scoped(SHARD_CHANNELS, tenant))
        self.kinds = [self.channels, self.patterns, self.shard_channels]
        self._events = surroundings.events

    def includes(self, client_id: int) -> bool:
        return any(kind.count_of(client_id) for kind in self.kinds)

    def publish(self, channel: bytes, message: bytes, db: i64 = NO_DB) -> i64:
        """Send a message on its way, and count its receivers. Only a keyspace event has a db."""
        receivers: i64 = self.channels.counts.get(channel, 0)
        if self.patterns.counts:
            for pattern, count in self.patterns.counts.items():
                if matches(pattern, channel):
                    receivers += count
        if receivers:
            self._events.emit(PUBLISH, self.tenant, channel, message, db)
        return receivers

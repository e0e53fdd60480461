"""Who subscribes to what. The proxy has the clients; every process has the counts."""

from typing import TYPE_CHECKING, Final, final

from mypy_extensions import i64

from shardkv.commands.shared import CHANNELS, PATTERNS, SHARD_CHANNELS
from shardkv.protocol.glob import matches
from shardkv.store.value import BYTES_OVERHEAD

if TYPE_CHECKING:
    from shardkv.commands.host import Host

NO_DB: Final = -1  # of a message that says nothing of any db's keys


@final
class Registry:
    """The subscriptions of one kind, and the topic that carries their counts."""

    def __init__(self, host: "Host", topic: str) -> None:
        self.counts = host.shared.topic(topic)
        self.by_name: dict[bytes, dict[int, None]] = {}
        self.by_client: dict[int, dict[bytes, None]] = {}
        self._footprints: dict[int, int] = {}
        self._host = host
        self._topic = topic

    def names_of(self, client_id: int) -> list[bytes]:
        names = self.by_client.get(client_id)
        return [] if names is None else list(names)

    def count_of(self, client_id: int) -> i64:
        names = self.by_client.get(client_id)
        return 0 if names is None else len(names)

    def footprint_of(self, client_id: int) -> int:
        return self._footprints.get(client_id, 0)

    def add(self, client_id: int, name: bytes) -> None:
        names = self.by_client.setdefault(client_id, {})
        if name in names:
            return
        names[name] = None
        self._footprints[client_id] = self.footprint_of(client_id) + len(name) + BYTES_OVERHEAD
        clients = self.by_name.setdefault(name, {})
        clients[client_id] = None
        self._host.share(self._topic, name, len(clients))

    def remove(self, client_id: int, name: bytes) -> None:
        names = self.by_client.get(client_id)
        if names is None or name not in names:
            return
        del names[name]
        self._footprints[client_id] -= len(name) + BYTES_OVERHEAD
        if not names:
            del self.by_client[client_id]
            del self._footprints[client_id]
        clients = self.by_name[name]
        del clients[client_id]
        if not clients:
            del self.by_name[name]
        self._host.share(self._topic, name, len(clients) if clients else None)

    def remove_client(self, client_id: int) -> None:
        for name in self.names_of(client_id):
            self.remove(client_id, name)


@final
class Subscriptions:
    def __init__(self, host: "Host") -> None:
        self.channels = Registry(host, CHANNELS)
        self.patterns = Registry(host, PATTERNS)
        self.shard_channels = Registry(host, SHARD_CHANNELS)
        self.kinds = [self.channels, self.patterns, self.shard_channels]
        self._host = host

    def includes(self, client_id: int) -> bool:
        return any(client_id in kind.by_client for kind in self.kinds)

    def publish(self, channel: bytes, message: bytes, db: i64 = NO_DB) -> i64:
        """Send a message on its way, and count its receivers."""
        receivers: i64 = self.channels.counts.get(channel, 0)
        if self.patterns.counts:
            for pattern, count in self.patterns.counts.items():
                if matches(pattern, channel):
                    receivers += count
        if receivers:
            self._host.emit("publish", [channel, message, db])
        return receivers

"""maxmemory-clients, over all processes.

Each process publishes the memory that its clients hold. When the total is over the limit, the
process that has the largest client closes it.
"""

import logging
from typing import Final, final

from shardkv.engine.client import NO_EVICT
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.shared_state import SETTINGS
from shardkv.engine.stats.client_rows import client_footprint
from shardkv.engine.stats.origin import client_label
from shardkv.ipc.scoreboard import CLIENT_MEMORY, LARGEST_CLIENT, Scoreboard
from shardkv.net.connection_state import ConnectionState
from shardkv.net.connection_table import ConnectionTable

_log: Final = logging.getLogger("shardkv")

_SMALLEST_LIMIT: Final = 128 * 1024  # so that an administrator can still get in
_RECOUNT_PERIOD: Final = 100  # milliseconds


@final
class ClientMemory:
    def __init__(
        self, context: ServerContext, connections: ConnectionTable, scoreboard: Scoreboard
    ) -> None:
        self.limit = 0
        self._context = context
        self._connections = connections
        self._scoreboard = scoreboard
        self._sizes: dict[ConnectionState, int] = {}
        self._total = 0
        self._largest = 0  # may be too large between recounts
        self._timer = 0
        context.shared.listen(SETTINGS, self._configure)
        self._configure(None)

    def review(self, active: list[ConnectionState]) -> None:
        """Take in the new sizes of the connections that a turn has dealt with."""
        for connection in active:
            self._measure(connection)
        if self._must_evict():
            self._recount()

    def _configure(self, key: bytes | None) -> None:
        settings = self._context.shared.settings
        limit = settings.maxmemory_clients
        if limit < 0:
            limit = settings.maxmemory * -limit // 100
        self.limit = max(limit, _SMALLEST_LIMIT) if limit else 0
        self._context.timers.cancel(self._timer)
        self._tick()

    def _tick(self) -> None:
        """Recount on a timer, since the largest client may be in a process that runs no turns."""
        self._recount()
        if self.limit:
            self._timer = self._context.timers.after(_RECOUNT_PERIOD, self._tick)

    def _recount(self) -> None:
        self._sizes = {}
        self._total = self._largest = 0
        if self.limit:
            for connection in self._connections.by_id.values():
                self._measure(connection)
        if self._must_evict():
            self._evict()

    def _measure(self, connection: ConnectionState) -> None:
        absent = connection.socket is None or connection.killed
        exempt = absent or connection.client.mode & NO_EVICT != 0
        size = 0 if exempt else client_footprint(connection)
        self._total += size - self._sizes.pop(connection, 0)
        if size:
            self._sizes[connection] = size
            self._largest = max(self._largest, size)

    def _must_evict(self) -> bool:
        scoreboard = self._scoreboard
        scoreboard.publish(self._context.number, CLIENT_MEMORY, self._total)
        scoreboard.publish(self._context.number, LARGEST_CLIENT, self._largest)
        total = largest = 0
        for host in range(PROXY_NUMBER, int(scoreboard.workers)):
            total += int(scoreboard.stat(host, CLIENT_MEMORY))
            largest = max(largest, int(scoreboard.stat(host, LARGEST_CLIENT)))
        return total > self.limit and self._largest >= largest > 0

    def _evict(self) -> None:
        by_size = sorted(self._sizes, key=self._sizes.__getitem__)
        while self._must_evict():
            connection = by_size.pop()
            _log.warning("closing %s: over maxmemory-clients", client_label(connection))
            connection.namespace.stats.evicted_clients += 1
            connection.kill()
            self._total -= self._sizes.pop(connection)
            self._largest = self._sizes[by_size[-1]] if by_size else 0

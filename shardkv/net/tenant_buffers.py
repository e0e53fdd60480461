"""Bounds the memory that one tenant's clients hold in this process.

That is unrun input, unread replies, queued transactions, watches, subscriptions and names. Past the
limit the tenant's largest clients are closed, so a neighbour's never are.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.namespace import Namespace
from shardkv.engine.stats.client_rows import client_footprint
from shardkv.engine.stats.origin import client_label
from shardkv.net.connection_state import READY, ConnectionState

_NOTABLE: Final = 4096  # Bytes. Smaller clients are bounded by `maxclients`.
_CLOSED: Final = b"OOM The tenant's clients have passed its limit client-buffers, which is %d bytes"


@final
class TenantBuffers:
    def __init__(self) -> None:
        self._sizes: dict[ConnectionState, int] = {}

    def review(self, active: list[ConnectionState]) -> None:
        """Take in the new sizes of the connections that a turn has dealt with."""
        for connection in active:
            if connection.client.tenant:
                size: i64 = 0 if connection.socket is None else client_footprint(connection)
                if size > _NOTABLE and not connection.killed:
                    self._grow(connection, size)
                elif self._sizes:
                    connection.namespace.buffered -= self._sizes.pop(connection, 0)

    def _grow(self, connection: ConnectionState, size: i64) -> None:
        namespace = connection.namespace
        namespace.buffered += size - self._sizes.get(connection, 0)
        self._sizes[connection] = size
        if namespace.buffered > namespace.buffer_limit:
            self._close_largest(namespace)

    def _close_largest(self, namespace: Namespace) -> None:
        sizes = self._sizes
        own = sorted([each for each in sizes if each.namespace is namespace], key=sizes.__getitem__)
        # A connection that has changed tenants was counted for the wrong one.
        namespace.buffered = sum([sizes[each] for each in own])
        while namespace.buffered > namespace.buffer_limit:
            connection = own.pop()
            size = sizes.pop(connection)
            namespace.buffered -= size
            namespace.stats.evicted_clients += 1
            what = f"closing {client_label(connection)}, which holds {size} bytes"
            namespace.note_refusal(b"client-buffers", what)
            if connection.state == READY:  # Otherwise it would pass for a running command's reply.
                connection.reply.error(_CLOSED % namespace.buffer_limit)
            connection.kill()

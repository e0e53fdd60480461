"""What is undone when a client goes."""

from shardkv.engine.client import PINNED, TRACKING_MODES, Client
from shardkv.engine.context import Host
from shardkv.engine.watches import drop_watches


def client_left(host: Host, client: Client) -> None:
    """Runs where its socket was and, for one that was lent, in the proxy as well."""
    drop_watches(host, client)
    stop_listening(host, client)


def stop_listening(host: Host, client: Client) -> None:
    """The proxy's copy of a lent client's modes may be stale, so they are not consulted."""
    for registry in host.subscriptions.kinds:
        registry.remove_client(client.id)
    host.listeners.remove_tracker(client.id)
    host.listeners.remove_monitor(client.id)
    client.mode &= ~(PINNED | TRACKING_MODES)

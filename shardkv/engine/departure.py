"""What is undone when a client goes."""

from shardkv.engine.client import PINNED, TRACKING_MODES, Client
from shardkv.engine.context import ServerContext
from shardkv.engine.watches import drop_watches


def client_left(context: ServerContext, client: Client) -> None:
    """Runs where the socket was. For a lent client it runs in the proxy as well."""
    drop_watches(context, client)
    stop_listening(context, client)


def stop_listening(context: ServerContext, client: Client) -> None:
    """The proxy's copy of a lent client's modes may be stale, so they are not consulted."""
    for registry in context.subscriptions.kinds:
        registry.remove_client(client.id)
    context.listeners.remove_tracker(client.id)
    context.listeners.remove_monitor(client.id)
    client.mode &= ~(PINNED | TRACKING_MODES)

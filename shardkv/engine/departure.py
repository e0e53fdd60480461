"""What is undone when a client goes."""

from shardkv.engine.call import Call
from shardkv.engine.client import GETS_PUSHES, TRACKING_MODES
from shardkv.engine.watches import drop_watches


def client_left(call: Call) -> None:
    """Runs where the socket was. For a lent client it runs in the proxy as well."""
    drop_watches(call.context, call.client)
    stop_listening(call)
    call.namespace.listeners.redirect_targets.discard(call.client.id)


def stop_listening(call: Call) -> None:
    """The proxy's copy of a lent client's modes may be stale, so they are not consulted."""
    client, namespace = call.client, call.namespace
    for registry in namespace.subscriptions.kinds:
        registry.remove_client(client.id)
    namespace.listeners.remove_tracker(client.id)
    namespace.listeners.remove_monitor(client.id)
    client.mode &= ~(GETS_PUSHES | TRACKING_MODES)

"""What is undone when a client goes."""

from shardkv.commands.client import Client
from shardkv.commands.host import Host
from shardkv.commands.watching import drop_watches


def client_left(host: Host, client: Client) -> None:
    """Runs where its socket was and, for one that was lent, in the proxy as well."""
    drop_watches(host, client)

"""Who a client is, and what it may do."""

import hmac

from shardkv.commands.client import UNAUTHENTICATED, Client
from shardkv.commands.command import Command
from shardkv.commands.host import Host
from shardkv.config.text import to_bytes
from shardkv.protocol.errors import ReplyError


def is_open(host: Host) -> bool:
    """Whether the default user has no password."""
    return not host.shared.settings.requirepass


def greet(host: Host, client: Client) -> None:
    """Make a client that is new, or has been reset, the default user."""
    client.user = b"default"
    client.mode = client.mode & ~UNAUTHENTICATED if is_open(host) else client.mode | UNAUTHENTICATED


def needs_auth(host: Host, client: Client) -> bool:
    return client.mode & UNAUTHENTICATED != 0 and not is_open(host)


def authenticate(host: Host, client: Client, user: bytes, password: bytes) -> None:
    matches = hmac.compare_digest(password, to_bytes(host.shared.settings.requirepass))
    if user != b"default" or not (matches or is_open(host)):
        raise ReplyError(b"WRONGPASS invalid username-password pair or user is disabled.")
    client.mode &= ~UNAUTHENTICATED


def may_see_db(host: Host, user: bytes, db: int) -> bool:
    return user == b"default"


def redacted(command: Command, args: list[bytes]) -> list[bytes]:
    """The arguments as SLOWLOG and MONITOR may show them."""
    return [b"(redacted)"] * len(args) if command.name in (b"auth", b"hello") else args

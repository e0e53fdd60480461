"""The ACL command."""

from typing import Any

from shardkv.commands.admin.server import Server
from shardkv.config.settings import Settings


def initial_users(settings: Settings) -> dict[bytes, Any]:
    """The USERS topic at start-up. Raises ConfigError."""
    return {}


def settings_changed(server: Server, old: Settings, new: Settings) -> None:
    """Make a new `requirepass` the default user's password."""

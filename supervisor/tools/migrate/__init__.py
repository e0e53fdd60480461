"""`shardkv migrate`: moves a running Redis, or a tenant of another shardkv, into a server."""

from shardkv_supervisor.tools.migrate.command_line import main

__all__ = ["main"]

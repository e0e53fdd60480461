"""`shardkv tenant`: adds, changes, lists and removes the tenants of a running server."""

import argparse
import secrets
import sys
from typing import Any
from urllib.parse import quote

import redis

from shardkv.config.tenant_options import (
    OPTIONS,
    PASSWORD_HASH,
    Options,
    option_words,
    parse_options,
)
from shardkv.config.text import to_bytes
from shardkv_supervisor.tools.selection import list_tenants, tenant_name, tenant_named
from shardkv_supervisor.tools.server_client import DiscreetParser, add_connection_options, connect

_PATIENCE = 120  # Seconds. A change of appendfsync waits while the tenant is written to the log.
_PASSWORD_BYTES = 16
_ACTIONS = {
    "add": "Creates a tenant and prints its URL. The password is generated unless one is given.",
    "set": "Changes a tenant's options. An empty value restores the default.",
    "list": "Shows each tenant, with the options that differ from their defaults.",
    "remove": "Deletes a tenant and its users.",
}
_OPTION_HELP = {
    "password": "for its login, whose user name is the tenant's",
    PASSWORD_HASH: "the same, as a hash",
    "port": "a port of its own, where no user name is needed",
    "unixsocket": "a Unix socket of its own",
    "databases": "how many dbs it has (default: 16)",
    "dbs": "dbs of the host that a new tenant takes over, with their keys",
    "maxmemory": "one limit over its dbs, scripts and functions",
    "maxmemory-policy": "what happens at that limit",
    "compression": "whether its values are compressed in memory (default: as on the server)",
    "appendfsync": "how durable its writes are; off keeps it off the disk",
    "maxclients": "the most connections that it may have",
    "weight": "its share of a contended worker (default: 1)",
    "worker": "where it runs (default: the least loaded)",
    "replicaof": "a Redis to follow, whose data replaces its own; see `shardkv migrate`",
    "min-replicas-to-write": "it refuses writes while it has fewer replicas",
    "notify-keyspace-events": "the keyspace events that it publishes",
}


def main(arguments: list[str]) -> None:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        with connect(options, db=0, socket_timeout=_PATIENCE) as client:
            match options.action:
                case "add":
                    print(add_tenant(client, options.name, _given(options)), flush=True)
                    warn_of_open_host(options)
                case "set":
                    _set(client, options)
                case "list":
                    _list(client)
                case "remove":
                    _remove(client, options)
    except (redis.RedisError, ValueError) as error:
        sys.exit(f"shardkv: {str(error).replace('Add FORCE', 'Pass --force')}")
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    parser = DiscreetParser(
        "shardkv tenant", description="Manages the tenants of a running server, as its host."
    )
    actions = parser.add_subparsers(dest="action", required=True)
    for action, summary in _ACTIONS.items():
        each = actions.add_parser(
            action, help=summary, description=summary, add_help=False, allow_abbrev=False
        )
        if action != "list":
            each.add_argument("name", type=tenant_name, metavar="NAME")
        if action == "remove":
            each.add_argument("--force", action="store_true", help="delete its data too")
        if action in ("add", "set"):
            group = each.add_argument_group("the tenant's options")
            for name, kind in OPTIONS.items():
                group.add_argument(
                    f"--{name}",
                    dest=f"new {name}",
                    metavar=kind.syntax,
                    help=_OPTION_HELP.get(name),
                )
        add_connection_options(each)
    return parser


def _given(options: argparse.Namespace) -> dict[str, str]:
    """The tenant's options that have a flag on the command line."""
    values = {name: getattr(options, f"new {name}") for name in OPTIONS}
    given = {name: value for name, value in values.items() if value is not None}
    if given.keys() >= {"password", PASSWORD_HASH}:
        raise ValueError(f"give --password or --{PASSWORD_HASH}, not both")
    return given


def _parsed(given: dict[str, str]) -> Options:
    """A password becomes its hash here, so the password itself is never sent."""
    try:
        return parse_options([f"{name}={value}" for name, value in given.items()])
    except ValueError as error:
        raise ValueError(f"--{error}") from None


def _send(client: Any, name: str, changes: Options) -> None:
    client.execute_command("TENANT", "SET", name, *map(to_bytes, option_words(changes)))


def add_tenant(client: redis.Redis, name: str, given: dict[str, str]) -> str:
    """Returns its URL."""
    if not given.keys() & {"password", PASSWORD_HASH}:
        given["password"] = secrets.token_hex(_PASSWORD_BYTES)
    changes = _parsed(given)
    if name in list_tenants(client):
        raise ValueError(f"tenant {name} exists. Change it with `shardkv tenant set {name}`")
    _send(client, name, changes)
    return _url(client, name, given.get("password", ""), changes)


def warn_of_open_host(options: argparse.Namespace) -> None:
    if _admits_anyone(options):
        print(
            "shardkv: the host has no password, so any client can read, change or delete every"
            " tenant. Set requirepass.",
            file=sys.stderr,
        )


def _url(client: redis.Redis, name: str, password: str, options: Options) -> str:
    """The login at the address that the tool used. With no password, the tenant's own address."""
    pool = client.connection_pool
    path, host = pool.connection_kwargs.get("path"), pool.connection_kwargs.get("host", "localhost")
    port = pool.connection_kwargs.get("port", 6379)
    scheme = "rediss" if pool.connection_class is redis.SSLConnection else "redis"
    login = f"{name}:{quote(to_bytes(password), safe='')}@" if password else f"{name}@"
    if not options[PASSWORD_HASH] and int(options.get("port") or 0):
        scheme, login, port, path = "redis", "", options["port"], None
    elif not options[PASSWORD_HASH] and options.get("unixsocket"):
        login, path = "", options["unixsocket"]
    if path:
        return f"unix://{login}{quote(to_bytes(path))}"
    return f"{scheme}://{login}{f'[{host}]' if ':' in host else host}:{port}"


def _admits_anyone(options: argparse.Namespace) -> bool:
    try:
        with connect(
            options, db=0, username=None, password=None, socket_timeout=_PATIENCE
        ) as guest:
            return bool(guest.ping())
    except redis.RedisError:
        return False


def _set(client: redis.Redis, options: argparse.Namespace) -> None:
    changes = _parsed(_given(options))
    if not changes:
        raise ValueError("name an option to change. `shardkv tenant set --help` lists them")
    tenant_named(client, options.name)
    _send(client, options.name, changes)


def _list(client: redis.Redis) -> None:
    rows = [("name", "dbs", "worker", "password", "options")]
    for name, tenant in list_tenants(client).items():
        shown = {option: tenant[option] for option in OPTIONS if tenant.get(option)}
        password = shown.pop("password")
        workers = ",".join(map(str, tenant["workers"]))
        words = " ".join(option_words(shown))
        rows.append((name, str(len(tenant["server-dbs"])), workers, password, words))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def _remove(client: Any, options: argparse.Namespace) -> None:
    client.execute_command("TENANT", "DELETE", options.name, *(["FORCE"] if options.force else []))

"""How a tool is told which tenant and which db: `--tenant NAME`, and a db's number or name.

The functions that ask the server raise RedisError, with a message for the user.
"""

import argparse
from typing import Any

import redis

from shardkv.config.tenant_options import check_name
from shardkv.config.text import split_text, to_text


def tenant_name(text: str) -> str:
    """An argparse type."""
    try:
        return check_name(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def db_number_or_name(text: str) -> int | str:
    """An argparse type. `db_number` turns a name into a number."""
    if not text or text.startswith("-"):
        raise argparse.ArgumentTypeError("a db is a number from 0 up, or a name given by db-name")
    return int(text) if text.isdecimal() else text


def list_tenants(client: Any) -> dict[str, dict[str, Any]]:
    """The fields of TENANT LIST, by tenant."""
    tenants = [_fields(entry) for entry in client.execute_command("TENANT", "LIST")]
    return {tenant["name"]: tenant for tenant in tenants}


def tenant_named(client: redis.Redis, name: str) -> dict[str, Any]:
    tenant = list_tenants(client).get(name)
    if tenant is None:
        raise redis.ResponseError(f"there is no tenant {name}")
    return tenant


def db_number(client: Any, db: int | str, tenant: str | None = None) -> int:
    """The db's number: the tenant's own if one is given, and otherwise the host's."""
    if isinstance(db, int):
        return db
    words = split_text(
        _fields(client.execute_command("CONFIG", "GET", "db-name")).get("db-name", "")
    )
    named = [
        int(number) for number, name in zip(words[::2], words[1::2], strict=True) if name == db
    ]
    if tenant is not None:
        own = tenant_named(client, tenant)["server-dbs"]
        named = [own.index(number) for number in named if number in own]
    if not named:
        owner = "there is" if tenant is None else f"tenant {tenant} has"
        raise redis.ResponseError(f"{owner} no db named {db!r}")
    if len(named) > 1:
        raise redis.ResponseError(f"dbs {named[0]} and {named[1]} are both named {db!r}")
    return named[0]


def map_of(reply: Any) -> dict[bytes, Any]:
    """A map in either protocol, since a URL may ask for RESP3."""
    return reply if isinstance(reply, dict) else dict(zip(reply[::2], reply[1::2], strict=True))


def _fields(reply: Any) -> dict[str, Any]:
    return {
        to_text(name): to_text(value) if isinstance(value, bytes) else value
        for name, value in map_of(reply).items()
    }

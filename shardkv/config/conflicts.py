"""Rules that involve more than one directive."""

from collections import Counter
from collections.abc import Iterator

from shardkv.config.catalog import EFFECTIVE, value_of
from shardkv.config.compound_kinds import PerDatabase
from shardkv.config.placement import highest_pin, worker_count
from shardkv.config.settings import Settings


def conflicts(settings: Settings) -> Iterator[tuple[str, str]]:
    """Yield the name of each directive whose value conflicts with another's, and the reason."""
    for directive in EFFECTIVE:
        if isinstance(directive.kind, PerDatabase):
            db = max(value_of(settings, directive), default=0)
            if db >= settings.databases:
                yield directive.name, f"there is no db {db}: databases is {settings.databases}"
    worker = highest_pin(settings)
    if worker and worker >= (workers := worker_count(settings)):
        yield "db-shard", f"there is no worker {worker}: they are numbered 0 to {workers - 1}"
        yield "workers", f"db-shard pins a db to worker {worker}"
    if any(lines > 1 for lines in Counter(user[0] for user in settings.user).values()):
        yield "user", "a user is declared twice"
    if settings.user and settings.aclfile:
        yield "user", "users are declared either here or in aclfile, not in both"
    yield from _shared_addresses(settings)


def _shared_addresses(settings: Settings) -> Iterator[tuple[str, str]]:
    ports = (settings.port, settings.tls_port, settings.metrics_port)
    owners = dict.fromkeys([*map(str, ports), settings.unixsocket], "the server")
    for name, options in settings.tenant.items():
        for option in ("port", "unixsocket"):
            address = options.get(option, "")
            if address not in ("", "0") and address in owners:
                yield "tenant", f"{name}: {option}: {owners[address]} has {address} already"
            owners[address] = f"tenant {name}"

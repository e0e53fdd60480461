"""What the supervisor keeps for the host and for each tenant, such as a slow log."""

from collections.abc import Callable
from functools import cache
from typing import Generic, TypeVar

from shardkv.commands.admin.server import Server
from shardkv.config.tenant import Tenant
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.shared_state import TENANTS

Kept = TypeVar("Kept")


class PerNamespace(Generic[Kept]):
    """Makes a namespace's object when it is first needed, and drops it with its tenant."""

    def __init__(self, make: Callable[[Server], Kept]) -> None:
        self._make = make
        self._table_of = cache(self._new_table)

    def __call__(self, server: Server, tenant: Tenant | None = None) -> Kept:
        table = self._table_of(server)
        name = None if tenant is None else tenant.name.encode()
        if name not in table:
            table[name] = self._make(server)
        return table[name]

    def _new_table(self, server: Server) -> dict[bytes | None, Kept]:
        table: dict[bytes | None, Kept] = {}

        def drop_if_deleted(name: bytes | None) -> None:
            if name not in server.shared.topic(TENANTS):
                table.pop(name, None)

        server.shared.listen(TENANTS, drop_if_deleted)
        return table


def processes_of(tenant: Tenant | None) -> set[int] | None:
    """The processes that can have a tenant's clients or dbs. For the host, None stands for all."""
    return None if tenant is None else {PROXY_NUMBER, *tenant.workers}

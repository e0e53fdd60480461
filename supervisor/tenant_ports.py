"""The listening sockets of tenants. The supervisor keeps them, so they outlive any one proxy."""

import contextlib
import os
from collections.abc import Iterator

from shardkv.config.errors import ConfigError
from shardkv.config.tenant import Tenant
from shardkv.engine.context import PROXY_NUMBER
from shardkv.ipc.messages import Listen, StopListening
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.system.listening_sockets import (
    Listener,
    close_listener,
    open_tenant_listeners,
)

Address = tuple[str, str]  # An option and its value.


class TenantPorts:
    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet
        self._open: dict[int, dict[Address, list[Listener]]] = {}  # by tenant
        fleet.on_new_proxy = self._send_all

    @contextlib.contextmanager
    def changing(self, tenant: Tenant) -> Iterator[None]:
        """Bind the tenant's new addresses. Only if the block succeeds do they replace the old."""
        old = self._open.get(tenant.id, {})
        wanted = [(option, tenant.text(option)) for option in ("port", "unixsocket")]
        wanted = [address for address in wanted if address[1] not in ("", "0")]
        added: dict[Address, list[Listener]] = {}
        try:
            for address in wanted:
                if address not in old:
                    added[address] = self._bind(tenant, address)
            yield
        except BaseException:
            self._close(added)
            raise
        self._close({address: old.pop(address) for address in old.keys() - wanted})
        self._open[tenant.id] = old | added
        if PROXY_NUMBER in self._fleet.children:
            _send(self._fleet.children[PROXY_NUMBER], tenant.id, added)

    def close(self, tenant: int) -> None:
        self._close(self._open.pop(tenant, {}))

    def close_all(self) -> None:
        for tenant in list(self._open):
            self.close(tenant)

    def _bind(self, tenant: Tenant, address: Address) -> list[Listener]:
        try:
            return open_tenant_listeners(self._fleet.shared.settings, *address)
        except FatalError as error:
            raise ConfigError(f"tenant {tenant.name}: {address[0]}: {error}") from None

    def _close(self, sockets: dict[Address, list[Listener]]) -> None:
        proxy = self._fleet.children.get(PROXY_NUMBER)
        for listeners in sockets.values():
            for listener in listeners:
                close_listener(listener)
                if proxy is not None:
                    proxy.send(StopListening(listener.place))

    def _send_all(self, proxy: Child) -> None:
        for tenant, sockets in self._open.items():
            _send(proxy, tenant, sockets)


def _send(proxy: Child, tenant: int, sockets: dict[Address, list[Listener]]) -> None:
    for listeners in sockets.values():
        for listener in listeners:
            proxy.send(Listen(tenant, listener.place), os.dup(listener.socket.fileno()))

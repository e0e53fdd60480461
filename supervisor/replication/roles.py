"""Bringing each scope's role into line with `replicaof`, the directive or a tenant's option.

A scope becomes read-only at once when it is told to follow. It becomes writable only after the
replicator has applied what it has, so that its stream can continue the master's. That needs all
its workers, but Sentinel promotes inside a transaction, which keeps one worker waiting. So the
promotion runs in a task of its own.
"""

import logging
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import trio

from shardkv.config.master_address import MasterAddress, address_of_directive, address_of_url
from shardkv.engine.roles import WHOLE_SERVER, Role, role_of
from shardkv.engine.shared_state import ROLES, SETTINGS, TENANTS
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.replication.calls import FOLLOW, PROMOTE
from shardkv_supervisor.replication.process import ReplicatorProcess

_log = logging.getLogger("shardkv")

_PROMOTION_PATIENCE = 15.0


class Roles:
    def __init__(
        self, fleet: Fleet, process: ReplicatorProcess, loaded: trio.Event, nursery: trio.Nursery
    ) -> None:
        self.on_change: Callable[[bytes], None] = lambda scope: None  # Of a scope's master.
        self.is_handing_over = False  # A failover makes the first link itself.
        self._fleet = fleet
        self._process = process
        self._loaded = loaded
        self._nursery = nursery
        self._masters: dict[bytes, MasterAddress] = {}
        self._explicit: set[bytes] = set()  # Someone has asked, and no link has come up since.
        self._locks: defaultdict[bytes, trio.StrictFIFOLock] = defaultdict(trio.StrictFIFOLock)
        fleet.shared.listen(SETTINGS, self._settings_changed)
        fleet.shared.listen(TENANTS, self._tenant_changed)
        self._settings_changed(None)
        self._review_tenants()

    def of(self, scope: bytes) -> Role:
        return role_of(self._fleet.shared, scope)

    def master_of(self, scope: bytes) -> MasterAddress | None:
        return self._masters.get(scope)

    def scopes(self) -> list[bytes]:
        """Those that follow or have replicas."""
        return [*self._fleet.shared.topic(ROLES)]

    def change(self, scope: bytes, fields: dict[str, Any]) -> None:
        exists = not scope or scope in self._fleet.shared.topic(TENANTS)
        role = self.of(scope)._replace(**fields) if exists else Role()
        if role.link_is_up:
            self._explicit.discard(scope)
        if role != self.of(scope):
            self._fleet.share(ROLES, scope, None if role == Role() else list(role))

    def insist(self, scope: bytes) -> None:
        """Someone has named the master, so even one that has far fewer keys is to be copied."""
        self._explicit.add(scope)
        self._nursery.start_soon(self.settle, scope)

    async def settle(self, scope: bytes) -> None:
        """Returns once the role is as it should be. A link need not be up by then."""
        await self._loaded.wait()
        async with self._locks[scope]:
            if scope not in self._masters and self.of(scope).follows:
                await self._promote(scope)
            if scope in self._masters:
                endpoint = await self._process.endpoint()
                must_wait = self.of(WHOLE_SERVER).follows if scope else self.is_handing_over
                if scope in self._masters and not must_wait:
                    endpoint.tell(
                        FOLLOW, scope, list(self._masters[scope]), scope in self._explicit
                    )

    def replicator_died(self) -> None:
        for scope in self.scopes():
            self.change(scope, {"feed": 0, "link_is_up": False, "good_replicas": 0})
            self._nursery.start_soon(self.settle, scope)

    async def _promote(self, scope: bytes) -> None:
        try:
            with trio.fail_after(_PROMOTION_PATIENCE):
                if (endpoint := self._process.running) is not None:
                    await endpoint.call(PROMOTE, scope)
        except trio.TooSlowError:
            self._process.kill()
        except ReplyError:
            pass  # It has died, or the tenant has been deleted.
        follows = scope in self._masters
        self.change(scope, {"follows": follows, "link_is_up": False, "master_is_foreign": False})
        if not follows:
            whose = f"tenant {scope.decode()}" if scope else "the server"
            _log.info("%s no longer follows a master", whose)
        for tenant in [each for each in self._masters if each and not scope]:
            self._nursery.start_soon(self.settle, tenant)

    def _settings_changed(self, key: bytes | None) -> None:
        master = address_of_directive(self._fleet.shared.settings.replicaof)
        if master != self._masters.get(WHOLE_SERVER):
            self._set_master(WHOLE_SERVER, master)
            self._review_tenants()

    def _review_tenants(self) -> None:
        for name in list(self._fleet.shared.topic(TENANTS)):
            self._tenant_changed(name)

    def _tenant_changed(self, name: bytes | None) -> None:
        """A tenant of a replica gets its own master's writes through the server's."""
        assert name is not None
        tenant = self._fleet.layout.tenants.get(name.decode())
        url = "" if tenant is None or WHOLE_SERVER in self._masters else tenant.text("replicaof")
        master = address_of_url(url) if url else None
        if master != self._masters.get(name):
            self._set_master(name, master)
        if tenant is None:
            self.change(name, {})

    def _set_master(self, scope: bytes, master: MasterAddress | None) -> None:
        self._explicit.discard(scope)
        if master is None:
            del self._masters[scope]
        else:
            self._masters[scope] = master
            self.change(scope, {"follows": True, "link_is_up": False})
            whose = f"tenant {scope.decode()}" if scope else "the server"
            _log.info("%s follows the master %s", whose, master)
        self.on_change(scope)
        self._nursery.start_soon(self.settle, scope)

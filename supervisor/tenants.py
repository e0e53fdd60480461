"""Creating, changing and deleting tenants on a running server.

A change is planned on a copy of the layout, and everything that can fail is tried first. Replacing
the manifest commits it. Only then do the children hear of it, through shared state.
"""

import contextlib
import logging
import math
import os
from collections.abc import AsyncIterator, Awaitable, Callable, Set
from dataclasses import replace
from typing import Protocol

import trio

from shardkv.commands.admin.acl import delete_users_of
from shardkv.commands.admin.config import require_log_room
from shardkv.commands.admin.server import Server
from shardkv.config.errors import ConfigError
from shardkv.config.layout import Layout
from shardkv.config.tenant import HOST, Tenant
from shardkv.config.tenant_options import Options
from shardkv.engine.procedures import COUNT_KEYS
from shardkv.engine.roles import READ_ONLY, WHOLE_SERVER, role_of
from shardkv.engine.scripts.libraries import library_codes
from shardkv.engine.shared_state import FUNCTIONS, PAUSES, TENANTS, USERS, scoped
from shardkv.ipc.scoreboard import MEMORY
from shardkv.persistence.files import describe
from shardkv.protocol.errors import TENANT_DELETED, WORKER_NOT_ANSWERING, ReplyError
from shardkv_supervisor.children.broadcasts import WAITING_WORKER
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.children.library_trial import describe_stored
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.manifest import Manifest
from shardkv_supervisor.persistence.scheduler import Saves
from shardkv_supervisor.script_texts import ScriptTexts
from shardkv_supervisor.tenant_ports import TenantPorts

_log = logging.getLogger("shardkv")

_COUNT_PATIENCE = 2.0  # seconds
_NESTED_PATIENCE = 0.5


class Placing(Protocol):
    """As in placing/placer.py."""

    def arranged(
        self, plan: Callable[[Layout], object]
    ) -> contextlib.AbstractAsyncContextManager[Layout]: ...

    def check_soon(self) -> None: ...


class Tenants:
    """The methods that change something raise ConfigError or ReplyError, and then nothing has.

    The exception is a deletion that the disk fails half-way, which may have emptied the tenant.
    """

    def __init__(
        self,
        server: Server,
        fleet: Fleet,
        directory: DataDirectory,
        lines: dict[str, Options],
        follow_layout: Callable[[], None],
        wait_until_logged: Callable[[frozenset[int]], Awaitable[None]],
        saves: Callable[[], Saves],
        add_worker: Callable[[Callable[[Manifest], Manifest]], Awaitable[None]],
        placer: Callable[[], Placing],
    ) -> None:
        self.ports = TenantPorts(fleet)
        self._server = server
        self._fleet = fleet
        self._directory = directory
        self._lines = lines
        self._follow_layout = follow_layout
        self._wait_until_logged = wait_until_logged
        self._saves = saves
        self._add_worker = add_worker
        self._placer = placer
        self._by_id: dict[int, Tenant] = {}
        self._scripts: dict[int, ScriptTexts] = {}
        self._changing = fleet.layout_lock

    def start(self) -> None:
        for tenant in self.all():
            with self.ports.changing(tenant):
                self.share(tenant)
            hidden = [db for db in tenant.dbs if db < self._fleet.layout.databases]
            if len(hidden) > len(tenant.text("dbs").replace(",", " ").split()):
                _log.warning(
                    "`databases` covers tenant %s's dbs up to %d, so the host cannot use those",
                    *(tenant.name, max(hidden)),
                )

    async def load_functions(self) -> None:
        manifest = self._directory.manifest
        owners = [(HOST, ""), *((tenant.id, tenant.name) for tenant in self.all())]
        codes = {
            (owner, library): code
            for owner, name in owners
            for library, code in manifest.libraries(name).items()
        }
        for (owner, library), described in (await describe_stored(codes)).items():
            self._fleet.share(scoped(FUNCTIONS, owner), library, described)

    # Reading

    def all(self) -> list[Tenant]:
        return list(self._fleet.layout.tenants.values())

    def named(self, name: str) -> Tenant | None:
        return self._fleet.layout.tenants.get(name)

    def with_id(self, tenant_id: int) -> Tenant | None:
        """None for the host."""
        if tenant_id != HOST and tenant_id not in self._by_id:
            raise ReplyError(TENANT_DELETED)
        return self._by_id.get(tenant_id)

    def config_lines(self) -> dict[str, Options]:
        """The `tenant` lines, updated so that the next start does not undo later changes."""
        return {
            name: {option: tenant.text(option) for option in stated}
            for name, stated in self._lines.items()
            if (tenant := self.named(name)) is not None
        }

    def scripts_of(self, tenant_id: int) -> ScriptTexts:
        if tenant_id not in self._scripts:
            self.with_id(tenant_id)
            self._scripts[tenant_id] = ScriptTexts(self._fleet.shared, tenant_id)
        return self._scripts[tenant_id]

    def script_bytes(self) -> int:
        return sum(texts.size for texts in self._scripts.values())

    # Changing

    async def set(self, name: str, changes: Options, by_tenant: int = HOST) -> None:
        """A tenant's own change is a CONFIG SET, so it does not make the server keep files."""

        def plan(layout: Layout) -> Tenant:
            if name not in layout.tenants and role_of(self._fleet.shared, WHOLE_SERVER).follows:
                raise ReplyError(READ_ONLY)  # The master may have deleted it during the move.
            purged = set(self._directory.manifest.purged)
            return layout.set(name, changes, purged, self._fleet.scoreboard.stats(MEMORY))

        self._require_name(name)
        # Its dbs move first. Then the plan is made again, and has nothing left to move.
        async with self._placer().arranged(plan) if by_tenant == HOST else contextlib.nullcontext():
            await self._define(name, plan, by_tenant)

    async def mirror(self, name: str, dbs: list[int], options: Options) -> None:
        """Make a replica's tenant what it is on the master."""
        if not self.are_vacant(dbs):
            raise ReplyError(b"TRYAGAIN A deleted tenant's keys are still being purged")
        memory = self._fleet.scoreboard.stats(MEMORY)
        await self._define(name, lambda layout: layout.mirror(name, dbs, options, memory), HOST)
        if min(dbs) < self._fleet.layout.databases:
            self._placer().check_soon()  # They may have to move, and the stream must not wait.

    async def amend(self, change: Callable[[Layout], None]) -> None:
        """Change the layout in some way that moves no db and leaves the tenants as they are."""
        async with self._changing:
            layout = self._fleet.layout.copy()
            change(layout)
            if layout != self._fleet.layout:
                unlogged = layout.applied_to(self._fleet.shared.settings).unlogged_dbs()
                await self._commit(layout, unlogged, set(), attach=False)
                self._fleet.share_placement()
                self._follow_layout()

    def are_vacant(self, dbs: list[int]) -> bool:
        """Whether no file can have a deleted tenant's keys in these dbs."""
        unpurged = frozenset(self._fleet.layout.retired).difference(self._directory.manifest.purged)
        return not self._directory.is_attached or unpurged.isdisjoint(dbs)

    async def _define(self, name: str, plan: Callable[[Layout], Tenant], by_tenant: int) -> None:
        shared = self._fleet.shared
        async with self._turn():
            self.with_id(by_tenant)
            self._require_name(name)
            layout, old = self._fleet.layout.copy(), self.named(name)
            tenant = plan(layout)
            if self._fleet.layout.moves_to(layout):
                raise ReplyError(b"TRYAGAIN The tenant's dbs have yet to come together")
            if tenant == old and (by_tenant != HOST or self._directory.is_attached):
                return
            if old is None and self._has_dbs_of_host(tenant):
                # Or a crash could give the tenant keys that the host has removed from those dbs.
                await self._saves().bring_files_up_to_date()
            unlogged = layout.applied_to(shared.settings).unlogged_dbs()
            joining = shared.settings.unlogged_dbs() - unlogged
            await require_log_room(self._server, joining.difference(self._fleet.layout.retired))
            # New dbs are in no file, so turning them off takes no rewrite.
            new = {db for db in tenant.dbs if db >= len(self._fleet.placement)}
            with self.ports.changing(tenant):
                await self._commit(layout, unlogged, new, attach=by_tenant == HOST)
                self._follow_layout()
                self.share(tenant)
            if by_tenant == HOST:
                _log.info("tenant %s was %s", name, "changed" if old else "created")
        await self._wait_until_logged(joining)

    async def delete(self, name: str, force: bool) -> None:
        shared = self._fleet.shared
        async with self._changing:
            tenant = self.named(name)
            if tenant is None:
                raise ConfigError(f"there is no tenant {name}")
            keys, libraries = await self._count_keys(tenant), len(library_codes(shared, tenant.id))
            if (keys or libraries) and not force:
                raise ConfigError(
                    f"tenant {name} has {keys} keys and {libraries} function libraries."
                    " Add FORCE to delete them too"
                )
            layout = self._fleet.layout.copy()
            layout.delete(name)
            unlogged = layout.applied_to(shared.settings).unlogged_dbs()
            # Dbs that go back to the host are not retired, so no load may bring their keys back.
            emptied = self._saves().emptied(tenant.dbs)
            async with emptied if self._has_dbs_of_host(tenant) else contextlib.nullcontext():
                await self._commit(layout, unlogged, set(), attach=False)
                del self._by_id[tenant.id]
                self._scripts.pop(tenant.id, None)
                self.ports.close(tenant.id)
                self._fleet.share(TENANTS, name.encode(), None)
                if name.encode() in shared.topic(PAUSES):
                    self._fleet.share(PAUSES, name.encode(), None)
                shared.forget_topics_of(tenant.id)
                delete_users_of(self._server, name)
                self._follow_layout()
            _log.info("tenant %s was deleted, with %d keys", name, keys)
        if min(tenant.dbs) < self._fleet.layout.databases:
            self._placer().check_soon()  # The host's pins apply to those dbs again.

    def _require_name(self, name: str) -> None:
        if name.encode() in self._fleet.shared.topic(USERS):
            raise ConfigError(
                f"tenant {name}: an ACL user has that name, which the tenant's login needs."
                " Delete the user, or choose another name"
            )

    def _has_dbs_of_host(self, tenant: Tenant) -> bool:
        """False on a replica, where the master decides what those dbs hold."""
        is_replica = role_of(self._fleet.shared, WHOLE_SERVER).follows
        return min(tenant.dbs) < self._fleet.layout.databases and not is_replica

    @contextlib.asynccontextmanager
    async def _turn(self) -> AsyncIterator[None]:
        """A CONFIG SET in a transaction gives up, since the change ahead may need its worker."""
        with trio.move_on_after(_NESTED_PATIENCE if WAITING_WORKER.get() else math.inf) as waiting:
            await self._changing.acquire()
        if waiting.cancelled_caught:
            raise ReplyError(b"TRYAGAIN The server is changing its tenants")
        try:
            yield
        finally:
            self._changing.release()

    async def _count_keys(self, tenant: Tenant) -> int:
        self._fleet.ready_workers(sorted(set(tenant.workers)))
        counts = await self._server.broadcast(COUNT_KEYS, tenant.dbs, patience=_COUNT_PATIENCE)
        if not counts.keys() >= set(tenant.workers):
            raise ReplyError(WORKER_NOT_ANSWERING)
        return sum(counts.values())

    async def _commit(
        self, layout: Layout, unlogged: frozenset[int], new: Set[int], attach: bool
    ) -> None:
        directory = self._directory
        before = self._fleet.layout

        def change(old: Manifest) -> Manifest:
            # A purge that ended while a db was being turned on may have left it in the list.
            purged = self._fleet.shared.settings.unlogged_dbs().intersection(old.purged) | new
            return replace(old.with_layout(layout), purged=sorted(unlogged & purged))

        try:
            if attach:
                await directory.attach()
            needs_worker = layout.workers > len(self._fleet.workers)
            await (self._add_worker if needs_worker else directory.commit)(change)
        except OSError as error:
            if directory.manifest.tenants != before.stored_tenants():  # Only the last sync failed.
                with contextlib.suppress(OSError):
                    await directory.commit(lambda old: old.with_layout(before))
            raise ReplyError(b"MISCONF " + os.fsencode(describe(error))) from None
        self._fleet.layout = layout

    def share(self, tenant: Tenant) -> None:
        self._by_id[tenant.id] = tenant
        self._fleet.share(TENANTS, tenant.name.encode(), tenant.fields())

"""Changing the placement: starting workers, moving dbs, and retiring workers.

One change runs at a time. It is planned on a copy of the layout, and then the dbs move, one group
after another. The setting that asked for it changes last. So if a step fails, the dbs that have
moved go back and the old settings are still true. After a crash the dbs stay where they had got to,
as far as the configuration allows (config/layout.py).
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import replace

import trio

from shardkv.commands.admin.server import Server
from shardkv.commands.admin.stats_collector import report_for
from shardkv.config.errors import ConfigError
from shardkv.config.layout import UNUSED, Layout
from shardkv.config.live import config_failure
from shardkv.config.placement import worker_count
from shardkv.config.settings import Settings
from shardkv.engine.shared_state import CONDITIONS
from shardkv.persistence.files import describe
from shardkv.protocol.errors import LOADING, ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.moves import Moves
from shardkv_supervisor.persistence.directory import DataDirectory
from shardkv_supervisor.persistence.growth import Growth
from shardkv_supervisor.tenants import Tenants

_log = logging.getLogger("shardkv")

_RETIREMENT_PATIENCE = 5.0  # Seconds for which a command waits for the workers that it has emptied.

Change = Callable[[Settings], Settings]


def placement_directive(old: Settings, new: Settings) -> str:
    """The name of a directive that has changed and concerns the placement, if there is one."""
    names = ("databases", "workers", "db_shard")
    changed = (name for name in names if getattr(old, name) != getattr(new, name))
    return next(changed, "").replace("_", "-")


class Placer:
    def __init__(
        self,
        server: Server,
        fleet: Fleet,
        directory: DataDirectory,
        tenants: Tenants,
        moves: Moves,
        growth: Growth,
    ) -> None:
        self.may_be_misplaced = False  # A pin may not hold, and `follow_pins` is due.
        self.has_emptied_workers = True  # They are idle, and to be retired at once.
        self.on_change: Callable[[], None] = lambda: None
        self._server = server
        self._fleet = fleet
        self._directory = directory
        self._tenants = tenants
        self._moves = moves
        self._growth = growth
        self.lock = trio.StrictFIFOLock()  # Held throughout a change.

    async def configure(self, change: Change, apply: Callable[[Change], Awaitable[None]]) -> None:
        """Carry out a CONFIG SET. `apply` puts the settings into effect."""
        if b"loading" in self._fleet.shared.topic(CONDITIONS):
            raise ReplyError(LOADING)

        def plan(layout: Layout) -> None:
            old = self._fleet.shared.settings
            new = _with_worker_count(change(old))
            try:
                self._follow(layout, old, new)
            except ConfigError as error:
                raise config_failure(placement_directive(old, new), str(error)) from None

        async with self.arranged(plan) as wanted:
            old = self._fleet.shared.settings
            new = _with_worker_count(change(old))
            await self._start_workers(wanted.workers)
            await self._tenants.amend(lambda now: _set_shared(now, wanted.shared_workers))
            try:
                await apply(
                    lambda now: replace(_with_worker_count(change(now)), databases=now.databases)
                )
                if new.databases != old.databases:  # Last, since it cannot be taken back.
                    await self._tenants.amend(lambda now: self._grow(now, wanted))
                    self.check_soon()  # A deleted tenant's dbs join the host where they are.
            except (ReplyError, ConfigError):
                await self._tenants.amend(lambda now: _set_shared(now, old.workers))
                changed = {n: v for n, v in old.as_fields().items() if getattr(new, n) != v}
                await apply(lambda now: replace(now, **changed))
                raise

    @contextlib.asynccontextmanager
    async def arranged(self, plan: Callable[[Layout], object]) -> AsyncIterator[Layout]:
        """Move the dbs to where `plan` puts them in a layout, and back if the block fails."""
        fleet, may_have_emptied = self._fleet, False
        try:
            async with self.lock:
                before, wanted = fleet.layout.copy(), fleet.layout.copy()
                plan(wanted)
                moves = before.moves_to(wanted)
                may_have_emptied = bool(moves) or wanted.shared_workers != before.shared_workers
                try:
                    await self._start_workers(wanted.shared_workers)
                    await self._carry_out(moves)
                    yield wanted
                except (ReplyError, ConfigError):
                    await self._go_back(before, moves)
                    raise
        finally:
            if may_have_emptied:
                with trio.move_on_after(_RETIREMENT_PATIENCE):
                    await self.retire_idle_workers()
                self.has_emptied_workers = self.has_idle_workers()
            self.on_change()

    async def follow_pins(self) -> bool:
        """For what changed without a move: a master's tenants, or dbs that went to the host.

        False if a move has failed.
        """

        def plan(layout: Layout) -> None:
            layout.arrange(self._fleet.shared.settings, self._fleet.shared.settings)

        self.may_be_misplaced = False
        try:
            async with self.arranged(plan):
                return True
        except (ReplyError, ConfigError):
            self.may_be_misplaced = True
            return False

    def check_soon(self) -> None:
        self.may_be_misplaced = True
        self.on_change()

    def has_idle_workers(self) -> bool:
        """Whether any can be retired. A read-only directory must keep all its shards."""
        workers = len(self._fleet.workers)
        may_have = workers > self._fleet.layout.shared_workers and not self._directory.is_read_only
        return may_have and self._workers_needed() < workers

    def _workers_needed(self) -> int:
        """Only the last workers can be retired, since workers are numbered without gaps."""
        layout = self._fleet.layout
        return max(layout.shared_workers, max(layout.occupied_workers()) + 1)

    async def retire_idle_workers(self) -> None:
        """It gives up if a worker is in the way, and can be called again later."""
        fleet = self._fleet
        if not self.has_idle_workers():
            return
        try:
            async with self.lock:
                needed = self._workers_needed()
                retired = [db for db in fleet.layout.retired if fleet.placement[db] >= needed]
                await self._moves.move(retired, 0)
            if needed < len(fleet.workers):
                await report_for(self._server, None, by_tenant=True)  # INFO keeps their counts.
                await self._growth.remove_workers(needed, self.lock)
        except (ReplyError, OSError) as error:
            _log.info("the idle workers stay for now: %s", describe(error).removeprefix("ERR "))

    def _follow(self, layout: Layout, old: Settings, new: Settings) -> None:
        if new.databases != old.databases:
            layout.grow(new.databases, self._purged())
        for tenant in layout.tenants.values():
            pin = tenant.text("worker")
            if pin.isdigit() and new.workers <= int(pin) < old.workers:
                raise ConfigError(f"tenant {tenant.name} is pinned to worker {pin}")
            for db in new.db_shard.keys() & tenant.dbs:
                if new.db_shard[db] != old.db_shard.get(db):
                    use = f"`TENANT SET {tenant.name} worker={new.db_shard[db]}`"
                    raise ConfigError(f"db {db} belongs to a tenant. Move it with {use}")
        layout.arrange(new, old)

    def _purged(self) -> set[int]:
        directory = self._directory
        return set(
            directory.manifest.purged if directory.is_attached else self._fleet.layout.retired
        )

    def _grow(self, layout: Layout, wanted: Layout) -> None:
        layout.grow(wanted.databases, self._purged())
        for db, worker in enumerate(layout.placement[: wanted.databases]):
            if worker == UNUSED:
                layout.placement[db] = wanted.placement[db]

    async def _start_workers(self, count: int) -> None:
        while len(self._fleet.workers) < count:
            try:
                await self._growth.add_worker(lambda manifest: manifest)
            except OSError as error:
                raise ReplyError(f"MISCONF {describe(error)}".encode()) from None

    async def _carry_out(self, moves: Sequence[tuple[list[int], int]]) -> None:
        for dbs, worker in moves:
            await self._start_workers(worker + 1)
            await self._moves.move(dbs, worker)

    async def _go_back(self, before: Layout, moves: Sequence[tuple[list[int], int]]) -> None:
        try:
            for dbs, _ in reversed(moves):
                await self._moves.move(dbs, before.placement[dbs[0]])
        except ReplyError:
            self.may_be_misplaced = True


def _set_shared(layout: Layout, workers: int) -> None:
    layout.shared_workers = workers


def _with_worker_count(settings: Settings) -> Settings:
    count = worker_count(settings)
    return settings if count == settings.workers else settings.adjusted(workers=count)

"""The replicator as the supervisor keeps it: started when it is first needed, and then for ever."""

import logging
from collections.abc import Awaitable, Callable
from time import monotonic_ns
from typing import Any

import trio

from shardkv.engine.context import REPLICATOR_NUMBER
from shardkv.ipc.messages import Writes
from shardkv.ipc.scoreboard import SUPERVISOR_FED_AT
from shardkv_supervisor.children.child import Child
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.replication.calls import Endpoint

_log = logging.getLogger("shardkv")

_RETRY_PERIOD = 1.0


class ReplicatorProcess:
    def __init__(self, fleet: Fleet, nursery: trio.Nursery) -> None:
        self.running: Endpoint | None = None
        self.on_first_use: Callable[[], Awaitable[None]] = trio.lowlevel.checkpoint
        self.on_start: Callable[[Endpoint], None] = lambda endpoint: None
        self.on_death: Callable[[], None] = lambda: None
        self._fleet = fleet
        self._nursery = nursery
        self._is_kept = False
        self._started = trio.lowlevel.ParkingLot()

    async def endpoint(self) -> Endpoint:
        if not self._is_kept:
            self._is_kept = True
            self._nursery.start_soon(self._keep)
            self._nursery.start_soon(self.on_first_use)
        while self.running is None:
            await self._started.park()
        return self.running

    def feed(self, writes: Writes) -> None:
        """Call it before anyone is told of the change. It stamps the writes."""
        if (child := self._fleet.children.get(REPLICATOR_NUMBER)) is not None:
            stamp = monotonic_ns()
            self._fleet.scoreboard.set(SUPERVISOR_FED_AT, stamp)
            child.send(writes._replace(stamp=stamp))

    def kill(self) -> None:
        if (child := self._fleet.children.get(REPLICATOR_NUMBER)) is not None:
            child.process.kill()

    def started(self, value: None = None) -> None:
        """As a trio task status, which hears of the first process."""
        self._nursery.start_soon(self._serve, self._fleet.children[REPLICATOR_NUMBER])

    async def _keep(self) -> None:
        async def take_in(child: Child) -> None:
            self.started()

        while True:
            try:
                await self._fleet.keep(REPLICATOR_NUMBER, self._on_message, take_in, self)
            except FatalError as error:
                _log.error("%s; trying again", error)
            await trio.sleep(_RETRY_PERIOD)

    async def _serve(self, child: Child) -> None:
        """The calls that it has made end with it."""
        async with trio.open_nursery() as calls:
            self.running = Endpoint(child, calls)
            self.on_start(self.running)
            self._started.unpark_all()
            await child.dead.wait()
            self.running = None
            self.on_death()
            calls.cancel_scope.cancel()

    def _on_message(self, child: Child, message: Any) -> None:
        assert self.running is not None
        self.running.handle(message)

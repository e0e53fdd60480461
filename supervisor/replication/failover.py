"""FAILOVER: changing places with a replica, so that no write is lost.

    no-failover -> waiting-for-sync -> failover-in-progress -> no-failover

Writes are paused throughout. Once a replica has them all, this server follows it, and its PSYNC
tells that replica to promote itself. If that is refused, times out or is aborted, it stays master.
"""

import logging
import math
import os
from collections.abc import Callable

import trio

from shardkv.config.master_address import address_of_directive
from shardkv.engine.roles import WHOLE_SERVER
from shardkv.engine.shared_state import CONDITIONS
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.replication.calls import CATCH_UP, HAND_OVER, THAW, Endpoint
from shardkv_supervisor.replication.roles import Roles

_log = logging.getLogger("shardkv")

NO_FAILOVER = "no-failover"


class Failover:
    def __init__(
        self, fleet: Fleet, holds: Holds, roles: Roles, set_replicaof: Callable[[str], None]
    ) -> None:
        self.state = NO_FAILOVER
        self.ended = trio.Event()
        self._fleet = fleet
        self._holds = holds
        self._roles = roles
        self._set_replicaof = set_replicaof
        self._scope = trio.CancelScope()

    def begin(self) -> None:
        """Call `run` next."""
        self.state, self.ended, self._scope = "waiting-for-sync", trio.Event(), trio.CancelScope()
        self._fleet.share(CONDITIONS, b"failover", True)

    def abort(self) -> None:
        self._scope.cancel()

    async def run(
        self, replicator: Endpoint, target: str | None, force: bool, seconds: float
    ) -> None:
        failure = "it was aborted"
        with self._scope:
            try:
                failure = await self._hand_over(replicator, target, force, seconds)
            except ReplyError as error:
                failure = os.fsdecode(error.text)
        self._roles.is_handing_over = False
        if failure:
            _log.warning("the failover has failed, so this server stays master: %s", failure)
            self._set_replicaof("")
        await self._roles.settle(WHOLE_SERVER)
        replicator.tell(THAW, WHOLE_SERVER)
        self._fleet.share(CONDITIONS, b"failover", None)
        self.state = NO_FAILOVER
        self.ended.set()

    async def _hand_over(
        self, replicator: Endpoint, target: str | None, force: bool, seconds: float
    ) -> str:
        chosen = target if force else None
        with trio.move_on_after(seconds or math.inf) as waiting:
            async with self._holds.stopped():
                pass  # No worker is in the middle of a write after this.
            chosen = await replicator.call(CATCH_UP, WHOLE_SERVER, target, False)
        if chosen is None:
            return "no replica caught up before the timeout"
        if waiting.cancelled_caught:
            _log.warning("replica %s has not caught up, but the failover is forced", chosen)
        host, _, port = chosen.rpartition(":")
        self.state, self._roles.is_handing_over = "failover-in-progress", True
        self._set_replicaof(f"{host} {port}")
        return await replicator.call(HAND_OVER, list(address_of_directive(f"{host} {port}") or ()))

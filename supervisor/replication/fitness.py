"""Deciding when Sentinel should count this server as down, although its proxy answers.

A worker that is slow, or is loading after one death, will be back. One that keeps dying, or cannot
write its log, is a reason to fail over.

A master says so only while it has a replica to take over. Without one, Sentinel could only turn
clients away from the dbs that still work. And once it has been replaced it must answer again, since
Sentinel demotes no server that is down, and its clients would go on writing to it.
"""

import logging
import math
from collections.abc import Awaitable, Callable

import trio

from shardkv.commands.admin.replication_report import ReplicationReport
from shardkv.engine.sentinel import UNFIT
from shardkv.engine.shared_state import CONDITIONS
from shardkv.ipc.scoreboard import LOG_FAILING
from shardkv_supervisor.children.fleet import Fleet

_log = logging.getLogger("shardkv")

_PERIOD = 0.25
_REPLICA_MEMORY = 3.0  # Seconds. Each death drops the replicas, which then connect again.


def fault_of(fleet: Fleet) -> str:
    for number in fleet.workers:
        if fleet.keeps_dying(number):
            return f"worker {number} keeps dying"
        if fleet.scoreboard.stat(number, LOG_FAILING):
            return f"worker {number} cannot write its log"
    return ""


async def keep_judging(fleet: Fleet, report: Callable[[], Awaitable[ReplicationReport]]) -> None:
    replaceable_at = -math.inf
    while True:
        await trio.sleep(_PERIOD)
        if fault := fault_of(fleet):
            state = await report()
            if state.link is not None or state.replicas:
                replaceable_at = trio.current_time()
        is_unfit = fault and trio.current_time() - replaceable_at < _REPLICA_MEMORY
        error = f"UNFIT {fault}".encode() if is_unfit else None
        if error != fleet.shared.topic(CONDITIONS).get(UNFIT):
            fleet.share(CONDITIONS, UNFIT, error)
            verdict = f"down: {fault}" if is_unfit else "up again"
            _log.warning("a Sentinel that asks is told that this server is %s", verdict)

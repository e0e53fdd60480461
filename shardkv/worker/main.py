"""A worker process, as the supervisor starts it."""

from typing import Any, cast

import trio

from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import IS_DRAINED
from shardkv.engine.shared_state import SETTINGS
from shardkv.ipc.messages import Stalled
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.loop_driver import LoopDriver
from shardkv.runtime.bootstrap import bootstrap
from shardkv.worker.control import ControlHandler
from shardkv.worker.housekeeping import keep_log_synced, run_housekeeping
from shardkv.worker.moves import WorkerMoves
from shardkv.worker.persistence import WorkerPersistence
from shardkv.worker.runaways import WorkerRunaways
from shardkv.worker.worker import Worker


async def main(link: int, scoreboard: Scoreboard) -> None:
    startup = bootstrap(link)
    start = startup.start
    worker = Worker(startup.shared, start.placement, start.number, scoreboard, startup.supervisor)
    worker.context.runaways = WorkerRunaways(worker)
    _report_stalls(worker)
    worker.status.set_loading(True)
    loop_driver = LoopDriver(worker)
    async with trio.open_nursery() as nursery:
        moves = WorkerMoves(worker, loop_driver, nursery)
        ControlHandler(worker, WorkerPersistence(worker, loop_driver), moves, nursery)
        nursery.start_soon(run_housekeeping, worker, loop_driver)
        nursery.start_soon(keep_log_synced, worker)
        await loop_driver.run()


def _report_stalls(worker: Worker) -> None:
    def report(rows: list[Any]) -> None:
        worker.supervisor.link.send(Stalled(rows))

    def follow_settings(key: bytes | None) -> None:
        is_on = worker.context.shared.settings.auto_isolate > 0
        worker.connections.stalls.report_to(report if is_on else None, worker.context.timers)

    worker.context.shared.listen(SETTINGS, follow_settings)
    follow_settings(None)


@IS_DRAINED.implement
def _is_drained(context: ServerContext) -> bool:
    """Its links may still have replies, pushes or writes for replicas, after the clients left."""
    connections = cast(ConnectionTable, context.clients)
    return not connections.by_id and not connections.supervisor.any_link_has_unsent()

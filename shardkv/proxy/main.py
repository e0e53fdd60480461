"""The proxy process, as the supervisor starts it."""

import trio

from shardkv.engine.context import ServerContext
from shardkv.engine.procedures import HAS_CLIENTS_AT
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.connection_state import LENT, RELAYED
from shardkv.net.loop_driver import LoopDriver
from shardkv.proxy.connection import ProxyConnection
from shardkv.proxy.listeners import ProxyListeners
from shardkv.proxy.proxy import Proxy
from shardkv.runtime.bootstrap import bootstrap
from shardkv.runtime.malloc import TRIM_PERIOD, HeapTrimmer


async def main(link: int, scoreboard: Scoreboard) -> None:
    startup = bootstrap(link)
    proxy = Proxy(startup.shared, startup.start.placement, scoreboard, startup.supervisor)
    listeners = ProxyListeners(proxy)
    proxy.catch_up()
    listeners.open(startup.start.listeners)
    trimmer = HeapTrimmer()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(LoopDriver(proxy).run)
        while True:
            await trio.sleep(TRIM_PERIOD)
            await trimmer.trim(proxy.idle_seconds(), 0)


@HAS_CLIENTS_AT.implement
def _has_clients_at(context: ServerContext, worker: int) -> bool:
    connections: list[ProxyConnection] = context.clients.calls()
    return any(each.state in (RELAYED, LENT) and each.worker == worker for each in connections)

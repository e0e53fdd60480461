"""The proxy process, as the supervisor starts it."""

from functools import partial

import trio

from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.loop_driver import LoopDriver
from shardkv.proxy.acceptor import Acceptor, admit
from shardkv.proxy.proxy import Proxy
from shardkv.proxy.tls import TlsGate
from shardkv.runtime.bootstrap import adopt_listener, bootstrap
from shardkv.runtime.malloc import TRIM_PERIOD, HeapTrimmer


async def main(link: int, scoreboard: Scoreboard) -> None:
    startup = bootstrap(link)
    proxy = Proxy(startup.shared, startup.start.placement, scoreboard, startup.supervisor)
    proxy.catch_up()
    tls = TlsGate(proxy)
    for fd, purpose in startup.start.listeners:
        Acceptor(
            proxy, adopt_listener(fd), tls.admit if purpose == "tls" else partial(admit, proxy)
        )
    trimmer = HeapTrimmer()
    async with trio.open_nursery() as nursery:
        nursery.start_soon(LoopDriver(proxy).run)
        while True:
            await trio.sleep(TRIM_PERIOD)
            await trimmer.trim(proxy.idle_seconds(), 0)

"""The proxy process, as the supervisor starts it."""

from functools import partial

import trio

from shardkv.ipc.scoreboard import Board
from shardkv.net.loop_driver import Turns
from shardkv.proxy.acceptor import Acceptor, admit
from shardkv.proxy.proxy import Router
from shardkv.proxy.tls import TlsGate
from shardkv.runtime.bootstrap import adopt_listener, be_born
from shardkv.runtime.malloc import TRIM_PERIOD, trim_heap


async def main(link: int, board: Board) -> None:
    birth = be_born(link)
    router = Router(birth.shared, birth.start.placement, board, birth.supervisor)
    router.catch_up()
    tls = TlsGate(router)
    for fd, purpose in birth.start.listeners:
        Acceptor(
            router, adopt_listener(fd), tls.admit if purpose == "tls" else partial(admit, router)
        )
    async with trio.open_nursery() as nursery:
        nursery.start_soon(Turns(router).run)
        while True:
            await trio.sleep(TRIM_PERIOD)
            await trim_heap(router.idle_seconds())

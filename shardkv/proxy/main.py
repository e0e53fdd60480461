"""The proxy process, as the supervisor starts it."""

from functools import partial

import trio

from shardkv.net.board import Board
from shardkv.net.heap import TRIM_PERIOD, trim_heap
from shardkv.net.process import adopt_listener, be_born
from shardkv.net.turns import Turns
from shardkv.proxy.accepting import Acceptor, admit
from shardkv.proxy.router import Router
from shardkv.proxy.tls import TlsGate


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

"""The proxy process, as the supervisor starts it."""

import trio

from shardkv.net.process import Turns, adopt_listener, be_born
from shardkv.proxy.accepting import Acceptor
from shardkv.proxy.router import Router


async def main() -> None:
    birth = be_born()
    router = Router(birth.shared, birth.start.placement, birth.board, birth.supervisor)
    router.catch_up()
    for fd, _purpose in birth.start.listeners:
        Acceptor(router, adopt_listener(fd))
    await Turns(router).run()


trio.run(main)

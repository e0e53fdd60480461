"""A worker process, as the supervisor starts it."""

import trio

from shardkv.ipc.scoreboard import Board
from shardkv.net.loop_driver import Turns
from shardkv.runtime.bootstrap import be_born
from shardkv.worker.control import Orders
from shardkv.worker.housekeeping import keep_log_synced, run_housekeeping
from shardkv.worker.persistence import ShardFiles
from shardkv.worker.worker import Shard


async def main(link: int, board: Board) -> None:
    birth = be_born(link)
    start = birth.start
    shard = Shard(birth.shared, start.placement, start.number, board, birth.supervisor)
    shard.set_loading(True)
    turns = Turns(shard)
    async with trio.open_nursery() as nursery:
        Orders(shard, ShardFiles(shard, turns), nursery)
        nursery.start_soon(run_housekeeping, shard, turns)
        nursery.start_soon(keep_log_synced, shard)
        await turns.run()

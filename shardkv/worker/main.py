"""A worker process, as the supervisor starts it."""

import trio

from shardkv.net.board import Board
from shardkv.net.process import be_born
from shardkv.net.turns import Turns
from shardkv.worker.cycles import keep_log_synced, run_housekeeping
from shardkv.worker.files import ShardFiles
from shardkv.worker.orders import Orders
from shardkv.worker.shard import Shard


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

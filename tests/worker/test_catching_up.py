import socket

from shardkv.config.settings import Settings
from shardkv.engine.client import Client
from shardkv.engine.registry import load_commands
from shardkv.engine.shared_state import CHANNELS, CONDITIONS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Change, Changes, Visit
from shardkv.ipc.scoreboard import PROXY_VERSION, SUPERVISOR_VERSION, Board
from shardkv.worker.worker import Shard


def test_a_request_that_arrives_while_catching_up_sees_what_was_acknowledged_before_it():
    load_commands()
    to_supervisor, supervisor, to_proxy, proxy = (
        Link(end.detach()) for _ in range(2) for end in socket.socketpair()
    )
    board = Board(1)
    shard = Shard(SharedState(Settings()), [0] * 16, 0, board, to_supervisor)
    shard.peer_started(-1, to_proxy)

    def acknowledge_a_change(key):
        board.set(SUPERVISOR_VERSION, 1)
        supervisor.send(Change(1, CONDITIONS, b"loading", True))
        supervisor.flush()

    shard.shared.listen(CHANNELS, acknowledge_a_change)
    proxy.send(Changes(1, {CHANNELS: {b"news": 1}}))
    proxy.send(Visit(Client(1).export(), b"GET", [b"key"], b""))
    proxy.flush()
    board.set(PROXY_VERSION, 1)
    shard.catch_up()
    assert shard.has_work()
    assert b"loading" in shard.shared.topic(CONDITIONS)

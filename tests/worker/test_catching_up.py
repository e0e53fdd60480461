import socket

from shardkv.config.settings import Settings
from shardkv.engine.client import Client
from shardkv.engine.registry import load_commands
from shardkv.engine.shared_state import CHANNELS, CONDITIONS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Change, Changes, RelayBatch
from shardkv.ipc.scoreboard import PROXY_VERSION, SUPERVISOR_VERSION, Scoreboard
from shardkv.worker.worker import Worker


def test_a_request_that_arrives_while_catching_up_sees_what_was_acknowledged_before_it():
    load_commands()
    to_supervisor, supervisor, to_proxy, proxy = (
        Link(end.detach()) for _ in range(2) for end in socket.socketpair()
    )
    scoreboard = Scoreboard(1)
    worker = Worker(SharedState(Settings()), [0] * 16, 0, scoreboard, to_supervisor)
    worker.peer_started(-1, to_proxy)

    def acknowledge_a_change(key):
        scoreboard.set(SUPERVISOR_VERSION, 1)
        supervisor.send(Change(1, CONDITIONS, b"loading", True))
        supervisor.flush()

    worker.context.shared.listen(CHANNELS, acknowledge_a_change)
    proxy.send(Changes(1, {CHANNELS: {b"news": 1}}))
    proxy.send(RelayBatch(Client(1).export(), b"GET", [b"key"], b""))
    proxy.flush()
    scoreboard.set(PROXY_VERSION, 1)
    worker.catch_up()
    assert worker.has_work()
    assert b"loading" in worker.context.shared.topic(CONDITIONS)

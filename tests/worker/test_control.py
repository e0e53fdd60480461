"""How a worker divides its time between a queue of holds and its own clients."""

import socket
import time

import pytest

from shardkv.config.settings import Settings
from shardkv.engine.shared_state import SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Pause, Release
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.worker.control import ControlHandler
from shardkv.worker.worker import Worker


@pytest.mark.parametrize(
    ("turn_seconds", "hold_seconds", "served"),
    [
        (0.001, 0.01, 1),
        (0.035, 0.01, 4),
        (60, 0.2, 3),  # The share has a limit.
        (60, 0, 1),  # The hold gave up.
    ],
)
def test_holds_in_a_row_get_the_time_of_the_turn_that_they_waited_for(
    monkeypatch, turn_seconds, hold_seconds, served
):
    ours, supervisor = (Link(end.detach()) for end in socket.socketpair())
    worker = Worker(SharedState(Settings()), [0] * 16, 0, Scoreboard(1), ours)
    ControlHandler(worker, None, None, None)
    worker.control.messages.append(Pause(1, False))
    for ticket in range(1, 10):
        worker.control.messages += [Pause(ticket + 1, False), Release(ticket, b"", hold_seconds)]
    monkeypatch.setattr(time, "time", lambda: worker.turn_began + turn_seconds)
    worker.control.handle()
    worker.flush_links()
    assert [answer.ticket for answer in supervisor.receive()] == list(range(1, served + 1))
    assert not worker.peers.holding

import errno
import itertools
import os
from types import SimpleNamespace

import pytest
import trio

from shardkv.config.settings import Settings
from shardkv.engine.shared_state import CONDITIONS, SharedState
from shardkv.ipc.scoreboard import SUPERVISOR_VERSION
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.errors import FatalError


def test_once_one_child_can_know_of_a_change_the_others_wait_for_it():
    """Or the proxy could answer PING with PONG, and a worker the next command with LOADING."""
    fleet = Fleet(SharedState(Settings(workers=2)), [], -1)
    versions = []

    class Listening:
        def send(self, change):
            versions.append((change.version, fleet.scoreboard.get(SUPERVISOR_VERSION)))

    fleet.children = dict.fromkeys([-1, 0, 1], Listening())
    fleet.share(CONDITIONS, b"loading", None)
    assert versions == [(1, 1)] * 3


def refuse(*arguments):
    raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))


async def test_a_limit_on_processes_is_named(monkeypatch):
    monkeypatch.setattr("shardkv_supervisor.children.child.Fork", refuse)
    with pytest.raises(FatalError, match="cannot start proxy: Resource temporarily unavailable"):
        await Fleet(SharedState(Settings(workers=2)), [], -1).keep(-1, None, None)


async def test_restarts_back_off_for_ever_and_a_healthy_life_resets_them(
    monkeypatch, autojump_clock
):
    lives = itertools.chain([0] * 6 + [60, None], itertools.repeat(0))
    births = []

    class ShortLived:
        name = "worker-0"
        process = SimpleNamespace(pid=1, returncode=1)

        def __init__(self, number, scoreboard, inherited):
            self.number = number
            self.life = next(lives)
            births.append(trio.current_time())
            if self.life is None:
                refuse()

        def request(self, *fields):
            return SimpleNamespace(value=trio.lowlevel.checkpoint)

        def send(self, message):
            pass

        async def converse(self, on_message):
            await trio.sleep(self.life)

        def cause_of_death(self):
            return "boredom"

    monkeypatch.setattr("shardkv_supervisor.children.fleet.Child", ShortLived)
    fleet = Fleet(SharedState(Settings(workers=2)), [], -1)
    with trio.move_on_after(200):
        await fleet.keep(0, None, lambda child: trio.lowlevel.checkpoint())
    gaps = [later - earlier for earlier, later in itertools.pairwise(births)]
    growing = [0.05, 0.1, 0.2, 0.4, 0.8, 1, 1, 1, 1, 2, 2, 2]
    assert gaps == pytest.approx([0, 0, 0, *growing[:3], 60, 0, 0, *growing, *[5] * 25])

"""The expiry cycle and the log's sync, on a mock clock."""

import contextlib
from types import SimpleNamespace

import pytest
import trio

from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.worker import housekeeping as cycles
from support.local import START


class ClockedShard:
    """A host whose clock is trio's."""

    def __init__(self, local):
        self._host = local.host
        self.log = None
        self.shortage = Shortage()
        self.idle_seconds = float
        self.syncs_in_background = True
        self.syncs_every_turn = False

    def __getattr__(self, name):
        return getattr(self._host, name)

    def read_clock(self):
        self.keyspace.moment.now = START + round(trio.current_time() * 1000)

    def catch_up(self):
        pass

    post_figures = nudge = nudge_if_behind = review_log = catch_up


@pytest.fixture
def shard(local, monkeypatch):
    monkeypatch.setattr(cycles, "relieve", lambda shard: False)
    return ClockedShard(local)


async def test_keys_go_when_they_fall_due_with_nobody_touching_them(
    local, r, shard, nursery, autojump_clock
):
    local.configure(hz=1)
    for number in range(3000):
        r("SET", number, "v", "PX", [2500, 2700, 10**6][number % 3])
    local.effects()
    nursery.start_soon(
        cycles.run_housekeeping, shard, SimpleNamespace(chore=contextlib.nullcontext)
    )
    for seconds, keys in [(2.49, 3000), (2.52, 2000), (2.69, 2000), (2.72, 1000)]:
        await trio.sleep_until(seconds)
        assert local.keyspace.database(0).size() == keys
    assert sum(words[0] == b"DEL" for words in local.effects()) == 2000


async def test_the_log_is_synced_each_second_if_it_has_grown(
    shard, nursery, autojump_clock, monkeypatch, tmp_path
):
    syncs = []

    async def run_here(function, *args):
        syncs.append(trio.current_time())
        return function(*args)

    monkeypatch.setattr(trio.to_thread, "run_sync", run_here)  # the clock would outrun a thread
    (tmp_path / "log").touch()
    shard.log = AppendLog(str(tmp_path / "log"))
    nursery.start_soon(cycles.keep_log_synced, shard)
    for seconds in (0.2, 0.7, 1.5, 4.5):
        await trio.sleep_until(seconds)
        shard.log.append([b"effects"], False)
    await trio.sleep_until(10)
    assert syncs == [1, 2, 5]
    shard.log.close()

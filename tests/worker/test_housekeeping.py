"""The expiry cycle and the log's sync, on a mock clock."""

import contextlib
from types import SimpleNamespace

import pytest
import trio

from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.worker import housekeeping
from support.local import START


class ClockedWorker:
    """A worker whose clock is trio's."""

    def __init__(self, local):
        self.context = local.context
        self.idle_seconds = float
        self.status = SimpleNamespace(publish=self.catch_up, call_at_next_change=bool)
        self.log_writer = SimpleNamespace(
            move_log=SimpleNamespace(retry=lambda: None),
            log=None,
            shortage=Shortage(),
            syncs_in_background=True,
            syncs_every_turn=False,
            review=self.catch_up,
            review_joining=self.catch_up,
        )

    def read_clock(self):
        self.context.keyspace.execution.now = START + round(trio.current_time() * 1000)

    def catch_up(self):
        pass

    wake = wake_if_behind = catch_up


@pytest.fixture
def worker(local, monkeypatch):
    monkeypatch.setattr(housekeeping, "relieve", lambda worker: False)
    return ClockedWorker(local)


async def test_keys_go_when_they_fall_due_with_nobody_touching_them(
    local, r, worker, nursery, autojump_clock
):
    local.configure(hz=1)
    for number in range(3000):
        r("SET", number, "v", "PX", [2500, 2700, 10**6][number % 3])
    local.effects()
    nursery.start_soon(
        housekeeping.run_housekeeping,
        worker,
        SimpleNamespace(background_work=contextlib.nullcontext),
    )
    for seconds, keys in [(2.49, 3000), (2.52, 2000), (2.69, 2000), (2.72, 1000)]:
        await trio.sleep_until(seconds)
        assert local.keyspace.database(0).size() == keys
    assert sum(words[0] == b"DEL" for words in local.effects()) == 2000


async def test_the_log_is_synced_each_second_if_it_has_grown(
    worker, nursery, autojump_clock, monkeypatch, tmp_path
):
    syncs = []

    async def run_here(function, *args):
        syncs.append(trio.current_time())
        return function(*args)

    monkeypatch.setattr(trio.to_thread, "run_sync", run_here)  # the clock would outrun a thread
    (tmp_path / "log").touch()
    worker.log_writer.log = AppendLog(str(tmp_path / "log"))
    nursery.start_soon(housekeeping.keep_log_synced, worker)
    for seconds in (0.2, 0.7, 1.5, 4.5):
        await trio.sleep_until(seconds)
        worker.log_writer.log.append([b"effects"], False)
    await trio.sleep_until(10)
    assert syncs == [1, 2, 5]
    worker.log_writer.log.close()

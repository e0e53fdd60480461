"""Save points, retries, restarts and holds, on a mock clock and with no processes."""

import itertools
import math
from types import SimpleNamespace

import pytest
import trio

from shardkv.config.settings import Settings
from shardkv.engine.shared_state import CONDITIONS, SharedState
from shardkv.ipc.messages import Answer, Pause, Release
from shardkv.ipc.scoreboard import CHANGES
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds
from shardkv_supervisor.persistence import scheduler
from shardkv_supervisor.persistence.commits import Commits
from shardkv_supervisor.persistence.log_state import LogEvent


def new_fleet(**settings):
    return Fleet(SharedState(Settings(workers=2, **settings)), [], -1)


def gaps(times):
    return [later - earlier for earlier, later in itertools.pairwise(times)]


class Worker:
    """It hears a message only between commands, each of which takes `command_seconds`."""

    def __init__(self, number, nursery, command_seconds=0):
        self.number = number
        self.ready = True
        self.stalls = []
        self._orders, inbox = trio.open_memory_channel(math.inf)
        nursery.start_soon(self._run, inbox, command_seconds)

    def is_suspended(self):
        return False

    def ping(self):
        pass

    def silent_seconds(self):
        return 0

    def send(self, message, pending=None):
        self._orders.send_nowait((message, pending))

    def request(self, kind, *fields):
        pending = Pending()
        self.send(kind(0, *fields), pending)
        return pending

    async def _run(self, inbox, command_seconds):
        async for message, pending in inbox:
            if isinstance(message, Pause):
                if not inbox.statistics().current_buffer_used:
                    await trio.sleep(command_seconds)
                stopped_at = trio.current_time()
                pending.answer = Answer(0)
                pending.answered.set()
            elif isinstance(message, Release):
                self.stalls.append(trio.current_time() - stopped_at)


class TimedJobs:
    """Each takes a second, or fails at once while the disk is full."""

    def __init__(self, scoreboard):
        self.scoreboard = scoreboard
        self.disk_is_full = False
        self.log_size = 0
        self.began = []

    async def snapshot(self, at_instant):
        self.began.append(trio.current_time())
        changes = self.scoreboard.stats(CHANGES)
        at_instant()
        if self.disk_is_full:
            raise OSError(28, "No space left on device")
        await trio.sleep(1)
        return changes

    def names_for_rewrite(self):
        return "base", "log"

    async def rewrite_shard(self, shard, base, log, before_pause, at_instant):
        if shard == 0:
            await self.snapshot(at_instant)

    async def record_flush(self, dbs):
        pass

    async def publish(self):
        pass


async def watch_saves(nursery, monkeypatch, **settings):
    fleet = new_fleet(**settings)
    fleet.children = {number: Worker(number, nursery) for number in fleet.workers}
    jobs = TimedJobs(fleet.scoreboard)
    monkeypatch.setattr(scheduler, "Jobs", lambda *parts: jobs)
    holds = Holds(fleet, Commits(fleet, None, None))
    if fleet.shared.settings.appendonly:
        holds.commits.log.advance(LogEvent.BASED)
    directory = SimpleNamespace(
        log_size=lambda: jobs.log_size,
        load_size=lambda shard: jobs.log_size // 2,
        move_log_size=lambda: 0,
        remove_unused=trio.lowlevel.checkpoint,
    )
    recovery = SimpleNamespace(saved_changes=[0, 0], report=dict)
    saves = scheduler.Saves(fleet, holds, directory, recovery, nursery)
    nursery.start_soon(saves.watch)
    await trio.sleep(0.01)
    return fleet, jobs, saves


async def test_a_save_point_sums_the_workers_and_counts_from_the_last_save(
    nursery, monkeypatch, autojump_clock
):
    fleet, jobs, saves = await watch_saves(nursery, monkeypatch, save=[[100, 6]])
    fleet.scoreboard.publish(0, CHANGES, 3)
    fleet.scoreboard.publish(1, CHANGES, 2)
    await trio.sleep_until(150)
    assert jobs.began == []
    fleet.scoreboard.publish(1, CHANGES, 3)
    await trio.sleep(0.5)
    fleet.scoreboard.publish(1, CHANGES, 9)  # while it saves
    await trio.sleep(5)
    assert saves.report()["rdb_changes_since_last_save"] == 6
    await trio.sleep_until(400)
    assert jobs.began == pytest.approx([150.05, 251.15], abs=0.11)


async def test_a_failed_save_stops_writes_and_is_tried_until_it_works(
    nursery, monkeypatch, autojump_clock
):
    fleet, jobs, saves = await watch_saves(nursery, monkeypatch, save=[[3600, 1]])
    jobs.disk_is_full = True
    await saves.background_save(schedule=False, defer=False)
    await trio.sleep(7)
    assert b"save-failed" in fleet.shared.topic(CONDITIONS)
    jobs.disk_is_full = False
    await trio.sleep(20)
    assert b"save-failed" not in fleet.shared.topic(CONDITIONS)
    assert gaps(jobs.began) == pytest.approx([2.05] * 4, abs=0.06)


async def test_the_save_after_flushall_is_tried_until_it_works(
    nursery, monkeypatch, autojump_clock
):
    _, jobs, saves = await watch_saves(nursery, monkeypatch, save=[[3600, 1]])
    jobs.disk_is_full = True
    await saves.after_flush([0], is_host=True)
    await trio.sleep(1)
    jobs.disk_is_full = False
    await trio.sleep(20)
    assert len(jobs.began) == 2
    assert saves.report()["rdb_saves"] == 1


async def test_automatic_rewrites_back_off(nursery, monkeypatch, autojump_clock):
    _, jobs, saves = await watch_saves(nursery, monkeypatch, save=[])
    jobs.disk_is_full, jobs.log_size = True, 1 << 30
    await trio.sleep(40)
    assert gaps(jobs.began) == pytest.approx([5, 10, 20], abs=0.11)
    assert saves.report()["aof_rewrites_consecutive_failures"] == 4

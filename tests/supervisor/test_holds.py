"""Holds and surveys, on a mock clock and with no processes."""

import contextlib
import math
from types import SimpleNamespace

import pytest
import trio

from shardkv.config.settings import Settings
from shardkv.engine.shared_state import SharedState
from shardkv.ipc.messages import Answer, ExtendHold, Invoke, Pause, Release
from shardkv.ipc.scoreboard import RUNNING
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.children.admission import Admission
from shardkv_supervisor.children.broadcasts import WAITING_WORKER, Broadcasts
from shardkv_supervisor.children.conversation import Pending
from shardkv_supervisor.children.fleet import Fleet
from shardkv_supervisor.holds import Holds


class Worker:
    """It hears a request only between commands, each of which takes `command_seconds`."""

    def __init__(self, number, nursery, command_seconds):
        self.number = number
        self.ready = True
        self.is_suspended = bool
        self.process = SimpleNamespace(kill=bool)
        self.stalls = []
        self.requests = 0
        self.heard = []
        self._nursery = nursery
        self._command_seconds = command_seconds
        self._stopped_at = {}

    def send(self, message):
        self.heard.append(type(message))
        if isinstance(message, Release) and message.pause in self._stopped_at:
            self.stalls.append(trio.current_time() - self._stopped_at.pop(message.pause))

    def request(self, kind, *fields):
        self.requests += 1
        self.heard.append(kind)
        pending = Pending(self.requests)
        if kind in (Pause, Invoke):
            self._nursery.start_soon(self._answer, pending)
        return pending

    async def _answer(self, pending):
        await trio.sleep(self._command_seconds)
        self._stopped_at[pending.ticket] = trio.current_time()
        pending.resolve(Answer(pending.ticket, b""))


def fleet_of(nursery, *command_seconds):
    fleet = Fleet(SharedState(Settings(workers=len(command_seconds))), [], -1)
    fleet.children = {n: Worker(n, nursery, each) for n, each in enumerate(command_seconds)}
    return fleet


async def hold_for(holds, numbers, seconds=0):
    async with holds.stopped(numbers) as hold:
        assert all(stop.answered.is_set() for stop in hold.stops.values())
        await trio.sleep(seconds)


async def test_a_busy_worker_neither_stalls_the_other_nor_starves_the_hold(nursery, autojump_clock):
    fleet = fleet_of(nursery, 0, 3)
    await hold_for(Holds(fleet, None), [0, 1])
    assert trio.current_time() < 4
    assert 0 < sum(fleet.children[0].stalls) < 0.005


async def test_many_holds_that_wait_for_a_stuck_worker_stall_the_other_once(
    nursery, autojump_clock
):
    fleet = fleet_of(nursery, 0, math.inf, 0)
    holds = Holds(fleet, None)
    for _ in range(100):
        nursery.start_soon(hold_for, holds, [0, 1])
    await trio.sleep(1)
    assert sum(fleet.children[0].stalls) < 0.005
    with trio.fail_after(0.001):
        await hold_for(holds, [0, 2])


async def test_patience_grows_until_two_busy_workers_are_stopped_together(nursery, autojump_clock):
    fleet = fleet_of(nursery, 0.09, 0.09)
    with trio.fail_after(2):
        await hold_for(Holds(fleet, None), [0, 1])
    assert max(fleet.children[0].stalls + fleet.children[1].stalls) <= 0.1


async def test_two_workers_with_long_commands_wait_for_each_other_alone(nursery, autojump_clock):
    fleet = fleet_of(nursery, 0.7, 0.5, 0)
    with trio.fail_after(3):
        await hold_for(Holds(fleet, None), [0, 1, 2])
    assert sum(fleet.children[2].stalls) < 0.02


async def test_workers_that_are_known_to_be_slow_are_paused_at_the_first_attempt(
    nursery, autojump_clock
):
    fleet = fleet_of(nursery, 0.07, 0.05)
    holds = Holds(fleet, None)
    await hold_for(holds, [0, 1])
    with trio.fail_after(0.071):
        await hold_for(holds, [0, 1])


async def test_a_worker_that_is_quick_again_soon_stops_waiting_for_a_slow_one(
    nursery, autojump_clock
):
    fleet = fleet_of(nursery, 0.05, 0.5)
    holds = Holds(fleet, None)
    await hold_for(holds, [0, 1])
    quick = fleet.children[0] = Worker(0, nursery, 0)
    await trio.sleep(0.5)
    await hold_for(holds, [0, 1])
    assert sum(quick.stalls) < 0.005


async def test_the_next_pause_precedes_a_release(nursery, autojump_clock):
    fleet = fleet_of(nursery, 0, 0)
    holds = Holds(fleet, None)
    async with trio.open_nursery() as both:
        for _ in range(2):
            both.start_soon(hold_for, holds, [0, 1], 0.001)
    assert fleet.children[0].heard == [Pause, Pause, Release, Release]


async def test_holds_on_the_same_workers_go_in_batches_in_the_order_of_arrival(
    nursery, autojump_clock
):
    holds = Holds(fleet_of(nursery, 0, 0, 0), None)
    served = []

    async def hold(name, numbers):
        await hold_for(holds, numbers, 1)
        served.append(name)

    async with trio.open_nursery() as all_holds:
        all_holds.start_soon(hold, "all", [0, 1, 2])
        for name in ("a1", "b1", "a2", "b2", "a3", "b3"):
            await trio.sleep(0.001)
            all_holds.start_soon(hold, name, [0, 1] if name[0] == "a" else [1, 2])
    assert served == ["all", "a1", "b1", "a2", "a3", "b2", "b3"]


async def test_an_urgent_hold_goes_ahead_of_the_queue(nursery, autojump_clock):
    holds = Holds(fleet_of(nursery, 0, 0), None)
    for _ in range(100):
        nursery.start_soon(hold_for, holds, [0, 1], 0.5)
    await trio.sleep(0.1)
    with trio.fail_after(0.5):
        async with holds.stopped(urgent=True) as hold:
            assert len(hold.stops) == 2


async def test_a_hold_is_refused_while_a_worker_loads(nursery):
    fleet = fleet_of(nursery, 0, 0)
    fleet.children[1].ready = False
    with pytest.raises(ReplyError, match="LOADING"):
        await hold_for(Holds(fleet, None), [0, 1])


@pytest.mark.parametrize(("scale", "patience"), [(1, 0.01), (100, 2)])
async def test_narrow_holds_do_not_starve_a_wide_one(nursery, autojump_clock, scale, patience):
    holds = Holds(fleet_of(nursery, 0, 0, 0, 0), None)

    async def again_and_again(numbers, seconds):
        while True:
            await hold_for(holds, numbers, seconds)

    for _ in range(3):
        nursery.start_soon(again_and_again, [0, 1], 0.001123 * scale)
        nursery.start_soon(again_and_again, [2, 3], 0.001731 * scale)
    await trio.sleep(0.1)
    with trio.fail_after(patience):
        await hold_for(holds, None)


async def test_of_two_scripts_that_wait_for_each_other_the_second_is_refused(
    nursery, autojump_clock
):
    fleet = fleet_of(nursery, 1, 1)
    holds = Holds(fleet, None)
    nursery.start_soon(holds.extend, fleet.children[0], ExtendHold(1, 1, True))
    await trio.sleep(0.001)
    with pytest.raises(ReplyError, match="TRYAGAIN"), trio.fail_after(0.001):
        await holds.extend(fleet.children[1], ExtendHold(1, 0, True))


async def test_a_worker_that_asks_in_a_transaction_waits_for_no_busy_worker(
    nursery, autojump_clock
):
    fleet = fleet_of(nursery, 0, 10, 0.05)  # the last is idle, but gets no CPU for a while
    fleet.scoreboard.publish(1, RUNNING, 1)
    heard = []
    WAITING_WORKER.set(fleet.children[0])
    answers = await Broadcasts(fleet).run("any", [], 0.2, lambda number, _: heard.append(number))
    assert (list(answers), trio.current_time()) == ([0, 2], pytest.approx(0.05))
    await trio.sleep(10)
    assert heard == [0, 2, 1]


async def test_commands_that_are_answered_together_go_on_one_in_each_pass(nursery, autojump_clock):
    surveys = Broadcasts(fleet_of(nursery, 0.01))
    done = []

    async def command():
        done.append(await surveys.run("any", [], 0.2, None))

    for _ in range(100):
        nursery.start_soon(command)
    await trio.sleep(0.01)
    for _ in range(10):
        await trio.lowlevel.checkpoint()
    assert 0 < len(done) <= 10
    await trio.sleep(0.001)
    assert len(done) == 100


@pytest.mark.parametrize(("is_urgent", "share"), [(False, 1), (True, 0.25)])
async def test_commands_leave_most_of_the_time_to_urgent_work(autojump_clock, is_urgent, share):
    admission = Admission()

    async def command():
        await admission.wait()
        autojump_clock.jump(0.002)

    with admission.urgent_work() if is_urgent else contextlib.nullcontext():
        async with trio.open_nursery() as commands:
            for _ in range(100):
                commands.start_soon(command)
    assert 100 * 0.002 / trio.current_time() == pytest.approx(share, rel=0.05)


async def test_surveys_of_a_stuck_worker_wait_once_and_do_not_pile_up(nursery, autojump_clock):
    fleet = fleet_of(nursery, 0, math.inf)
    surveys = Broadcasts(fleet)
    for _ in range(3000):
        assert list(await surveys.run("any", [], 0.2, None)) == [0]
    assert trio.current_time() == pytest.approx(0.2)
    assert fleet.children[1].requests == 2000

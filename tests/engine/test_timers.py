from shardkv.engine.timers import Timers
from support.local import WAITING


def timers_at(clock):
    timers = Timers()
    timers.clock = lambda: clock[0]
    return timers


def test_what_an_action_schedules_waits_for_the_next_run():
    timers, runs = timers_at([20]), []

    def again():
        runs.append(len(runs))
        if len(runs) < 5:
            timers.after(0, again)

    timers.after(0, again)
    timers.run_due()
    assert (runs, timers.next_due) == ([0], 20)


def test_an_action_can_cancel_another_that_is_due():
    clock = [0]
    timers, runs = timers_at(clock), []
    second = timers.after(11, lambda: runs.append("second"))
    timers.after(10, lambda: timers.cancel(second))
    clock[0] = 20
    timers.run_due()
    assert runs == []


def test_a_blocked_client_times_out_though_the_wall_clock_is_set_back(local, r):
    clock = [0]
    local.context.timers.clock = lambda: clock[0]
    r("BLPOP q 1")
    local.advance(-3_600_000)
    assert r.read() is WAITING
    clock[0] = 1001
    local.context.timers.run_due()
    assert r.read() is None

from shardkv.commands.timers import Timers


def test_what_an_action_schedules_waits_for_the_next_run():
    timers, runs = Timers(), []

    def again():
        runs.append(len(runs))
        if len(runs) < 5:
            timers.schedule(10, again)

    timers.schedule(10, again)
    timers.run_due(20)
    assert (runs, timers.next_due) == ([0], 10)


def test_an_action_can_cancel_another_that_is_due():
    timers, runs = Timers(), []
    second = timers.schedule(11, lambda: runs.append("second"))
    timers.schedule(10, lambda: timers.cancel(second))
    timers.run_due(20)
    assert runs == []

import trio

from shardkv.net.loop_driver import LoopDriver


class NeverIdle:
    """Each stay takes a millisecond of the mock clock."""

    def __init__(self, clock):
        self.clock = clock
        self.turns_served = 0
        self.lingers = []

    def take_turns(self, seconds, linger):
        self.clock.jump(0.001)
        self.lingers.append(linger)
        self.turns_served += 1
        return True


async def test_a_station_that_is_never_idle_keeps_no_task_waiting_long(mock_clock):
    async with trio.open_nursery() as nursery:
        nursery.start_soon(LoopDriver(NeverIdle(mock_clock)).run)
        for delay in (0, 0, 0.003, 0.1, 0.0205):
            due = trio.current_time() + delay
            await trio.sleep_until(due)
            assert trio.current_time() - due < 0.005
        nursery.cancel_scope.cancel()


async def test_beside_a_chore_the_station_waits_for_a_client_that_it_has_just_served(mock_clock):
    loop = NeverIdle(mock_clock)
    loop_driver = LoopDriver(loop)
    async with trio.open_nursery() as nursery:
        with loop_driver.background_work():
            nursery.start_soon(loop_driver.run)
            while len(loop.lingers) < 3:
                await trio.lowlevel.checkpoint()
            nursery.cancel_scope.cancel()
    assert loop.lingers[0] == 0 < loop.lingers[1]


async def test_beside_slow_commands_a_chore_gets_as_much_time_as_they_take(mock_clock):
    loop = NeverIdle(mock_clock)
    loop.take_turns = lambda seconds, linger: mock_clock.jump(0.08) or True
    loop_driver = LoopDriver(loop)
    async with trio.open_nursery() as nursery:
        nursery.start_soon(loop_driver.run)
        with loop_driver.background_work():
            for _ in range(300):
                mock_clock.jump(0.001)
                await trio.lowlevel.checkpoint()
        nursery.cancel_scope.cancel()
    assert 0.45 < trio.current_time() < 0.75

from shardkv.engine.stalls import StallMeter
from shardkv.engine.timers import Timers


class Worker:
    def __init__(self):
        self.now, self.cpu, self.reports = 100.0, 0.0, []
        self.timers, self.meter = Timers(), StallMeter()
        self.timers.clock = lambda: int(self.now * 1000)
        self.meter.cpu_clock = lambda: self.cpu
        self.meter.report_to(self.reports.append, self.timers)

    def run(self, db, seconds, cpu, waiting=(), arrived=()):
        self.meter.before_command(self.now)
        self.now, self.cpu = self.now + seconds, self.cpu + cpu
        self.meter.note_slow(db, seconds, list(waiting))
        self.timers.run_due()
        if self.meter.is_open:
            self.meter.close(list(arrived))


def test_the_first_stall_is_reported_at_once_and_the_rest_once_a_second():
    worker = Worker()
    worker.run(1, 0.25, 0.25, waiting=[3, 1], arrived=[5])
    assert worker.reports == [[[1, 1, 0.25, 0.25, {3: 0.25, 5: 0.25}]]]
    for arrived in ([3], [], [3], [1]):
        worker.run(1, 0.25, 0.25, arrived=arrived)
    assert worker.reports[1:] == [[[1, 4, 1.0, 0.25, {3: 0.5}]]]


def test_a_wait_for_a_core_is_no_stall_even_after_background_work():
    worker = Worker()
    worker.now, worker.cpu = worker.now + 1, worker.cpu + 1
    worker.run(1, 0.5, 0.001, arrived=[3])
    assert worker.reports == []


def test_a_stall_that_mostly_waited_for_a_core_counts_for_less():
    worker = Worker()
    worker.run(1, 2.0, 0.125, arrived=[3])
    assert worker.reports == [[[1, 1, 0.5, 2.0, {3: 0.5}]]]

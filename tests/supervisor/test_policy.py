"""The decisions of auto-isolate, with no process and no clock."""

from dataclasses import replace

import pytest

from shardkv.config.assignment import Unit
from shardkv_supervisor.placing.policy import CALM, REST, Evidence, Situation, Stalls, decide

MB = 1 << 20


class World:
    """Dbs 0 to 5, dealt out over the shared workers. It carries out what is decided."""

    def __init__(self, shared=2, most_extra=2, pins=(), **sizes):
        self.now, self.shared, self.most_extra, self.absent = 1000.0, shared, most_extra, set()
        self.units = [
            Unit(f"db {db}", (db,), db % shared, str(db % shared) if db in pins else "")
            for db in range(6)
        ]
        self.evidence = Evidence(sizes={f"db {n}": sizes.get(f"db{n}", 0) * MB for n in range(6)})

    def stall(self, culprit, *victims, seconds=0.9, times=3):
        worker = self.units[culprit].worker
        delays = {f"db {db}": seconds for db in victims if self.units[db].worker == worker}
        for _ in range(times):
            self.now += 1
            self.evidence.note_stalls(
                Stalls(self.now, worker, f"db {culprit}", 6, seconds, 0.15, delays)
            )

    def die(self, worker, running):
        self.now += 5
        self.evidence.note_death(self.now, worker, None if running is None else f"db {running}")

    def decisions(self):
        situation = Situation(self.now, self.units, self.shared, self.most_extra, self.absent)
        return decide(situation, self.evidence)

    def step(self, succeeds=True):
        """The dbs that were moved, each with its new worker."""
        for decision in (each for each in self.decisions() if each.units):
            self.evidence.note_attempt(self.now, decision, succeeds)
            for unit in decision.units if succeeds else ():
                self.units[unit.dbs[0]] = replace(unit, worker=decision.worker)
            return {unit.dbs[0]: decision.worker for unit in decision.units}
        return {}


def test_small_victims_go_to_a_calm_worker_and_the_figures_are_given():
    world = World(db1=100, db3=1, db5=2)
    world.stall(1, 3, 5)
    assert world.decisions()[0].reason == (
        "db 1 has delayed db 3, db 5 on worker 1 for up to 2.7 s of the last 3 s, with 18 commands"
        " of up to 150 ms; it has 100.0 MB, and the others 3.0 MB"
    )
    assert [world.step(), world.step()] == [{3: 0, 5: 0}, {}]


def test_a_db_that_waited_once_is_left_out():
    world = World(db1=100, db5=500)
    world.stall(1, 3, 5, times=1)
    world.stall(1, 3)
    assert world.step() == {3: 0}


def test_a_small_culprit_goes_to_an_extra_worker():
    world = World(db1=1, db3=100)
    world.stall(1, 3)
    assert world.step() == {1: 2}


def test_victims_get_an_extra_worker_only_if_no_other_is_calm():
    world = World(db1=100)
    world.stall(0)
    world.stall(1, 3)
    assert world.step() == {3: 2}
    world.stall(1, 5)
    assert world.step() == {5: 2}


@pytest.mark.parametrize(
    "stalls",
    [
        {"victims": (), "times": 30},
        {"victims": (3,), "times": 2, "seconds": 20},
        {"victims": (3,), "times": 100, "seconds": 0.01},
    ],
    ids=["nobody waits", "one burst", "too slight"],
)
def test_nothing_is_decided_without_lasting_delays(stalls):
    world = World()
    world.stall(1, *stalls.pop("victims"), **stalls)
    assert world.decisions() == []


@pytest.mark.parametrize(
    ("pins", "moves"), [((3,), {1: 2}), ((1,), {3: 0, 5: 0}), ((1, 3), {5: 0}), ((1, 3, 5), {})]
)
def test_pins_are_respected(pins, moves):
    world = World(pins=pins, db1=100)
    world.stall(1, 3, 5)
    assert world.step() == moves


def test_the_extra_workers_are_bounded_and_the_obstacle_is_named():
    world = World(shared=1, most_extra=1, db0=100)
    world.stall(1, 0)
    assert world.step() == {1: 1}
    world.stall(2, 0)
    (decision,) = world.decisions()
    assert not decision.units
    assert decision.reason.endswith("auto-isolate allows no more than 1 extra workers")


def test_a_victim_that_stalls_too_is_not_sent_among_others():
    world = World(db1=100, db3=50)
    world.stall(1, 3)
    world.stall(3, 1)
    assert world.step() == {3: 2}


def test_after_a_failure_the_other_move_is_tried_and_then_both_rest():
    world = World(db1=100)
    world.stall(1, 3)
    assert [world.step(succeeds=False) for _ in range(3)] == [{3: 0}, {1: 2}, {}]
    world.stall(1, 3, times=int(REST))
    assert world.step() == {3: 0}


def test_nothing_moves_from_or_to_an_absent_worker():
    world = World(db1=100)
    world.stall(1, 3)
    world.absent = {1}
    assert world.step() == {}
    world.absent = {0}
    assert world.step() == {3: 2}


@pytest.mark.parametrize(
    ("running", "moves"),
    [([1], {}), ([1, 1], {1: 2}), ([1, 3], {}), ([1, None, 1], {}), ([3, 1, 1], {1: 2})],
)
def test_a_unit_that_runs_at_each_death_is_separated(running, moves):
    world = World(db1=100, db3=1)
    for db in running:
        world.die(1, db)
    assert [world.step(), world.step()] == [moves, {}]


def test_deaths_that_hurt_nobody_else_move_nothing():
    world = World(db1=100)
    world.die(1, 1)
    world.die(1, 1)
    assert world.decisions() == []


def test_an_extra_worker_is_emptied_once_it_is_calm_and_idle():
    world = World(db3=100)
    world.stall(1, 3)
    assert world.step() == {1: 2}
    world.stall(1, times=int(2 * CALM))
    assert world.step() == {}
    world.now += CALM
    world.evidence.note_load(world.now, 2, 0.5)
    assert world.step() == {}
    world.now += CALM
    assert world.step() == {1: 1}


def test_a_job_that_comes_every_ten_minutes_soon_stays_apart():
    world, moves = World(shared=1, db0=100), []
    for _ in range(144):
        world.stall(1, 0)
        for _ in range(10):
            moves += world.step().items()
            world.now += 60
    assert moves == [(1, 1), (1, 0), (1, 1)]

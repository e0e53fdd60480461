"""Planning where dbs and tenants go, with no process."""

import random
from collections import Counter
from dataclasses import replace

import pytest

from shardkv.config.errors import ConfigError
from shardkv.config.layout import Layout
from shardkv.config.settings import Settings

TWO = Settings(workers=2)


def start(settings, before=None):
    if before is None:
        return Layout.at_start(settings, {})
    stored = (before.stored_tenants(), before.placement, before.retired, before.shared_workers)
    return Layout.at_start(settings, *stored)


def arranged(layout, before, **changes):
    wanted = layout.copy()
    wanted.arrange(replace(before, **changes), before)
    return wanted


def moved(layout, wanted):
    return {db: worker for dbs, worker in layout.moves_to(wanted) for db in dbs}


def test_a_pin_moves_one_db_and_removing_it_moves_none():
    layout, pinned = start(TWO), replace(TWO, db_shard={3: "0"})
    wanted = arranged(layout, TWO, db_shard={3: "0"})
    assert moved(layout, wanted) == {3: 0}
    assert not moved(wanted, arranged(wanted, pinned, db_shard={}))


def test_an_own_worker_has_nothing_else_and_is_left_with_the_pin():
    layout, pinned = start(TWO), replace(TWO, db_shard={3: "own", 4: "own"})
    wanted = arranged(layout, TWO, db_shard=pinned.db_shard)
    assert moved(layout, wanted) == {3: 2, 4: 3}
    assert moved(wanted, arranged(wanted, pinned, db_shard={4: "own"})) == {3: 1}


@pytest.mark.parametrize(("before", "after", "count"), [(2, 3, 5), (2, 4, 8), (1, 2, 8), (3, 4, 4)])
def test_new_workers_take_their_share_and_nothing_else_moves(before, after, count):
    settings = Settings(workers=before)
    layout = start(settings)
    wanted = arranged(layout, settings, workers=after)
    assert len(moved(layout, wanted)) == count
    assert set(moved(layout, wanted).values()) == set(range(before, after))
    loads = Counter(wanted.placement).values()
    assert max(loads) - min(loads) <= 1


def test_only_the_dbs_of_removed_workers_move_and_own_workers_close_up():
    settings = Settings(workers=4, tenant={"shop": {"worker": "own", "databases": "1"}})
    layout = start(settings)
    wanted = arranged(layout, settings, workers=2)
    assert moved(layout, wanted).keys() == {db for db in range(16) if db % 4 > 1} | {16}
    assert layout.moves_to(wanted)[-1] == ([16], 2)
    assert layout.moves_to(arranged(layout, settings, workers=5))[0] == ([16], 5)


def test_thousands_of_dbs_take_few_moves():
    settings = Settings(workers=2, databases=3000)
    layout = start(settings)
    moves = layout.moves_to(arranged(layout, settings, workers=3))
    assert (len(moves), sum(len(dbs) for dbs, _ in moves)) == (32, 1000)


def test_a_start_keeps_the_placement_as_far_as_the_settings_allow():
    layout = arranged(start(TWO), TWO, db_shard={3: "0", 4: "own", 5: "own"})
    assert start(TWO, layout).placement == layout.placement
    assert moved(layout, start(replace(TWO, db_shard={3: "1"}), layout)) == {3: 1}
    assert moved(layout, start(replace(TWO, auto_isolate=1), layout)).keys() == {5}
    assert start(Settings(workers=3), layout).placement == [db % 3 for db in range(16)]


def test_a_stored_pin_to_a_worker_that_is_gone_does_not_stop_a_start():
    pinned = {"shop": {"worker": "3"}}
    assert start(TWO, start(Settings(workers=4, tenant=pinned))).tenants["shop"].workers[0] < 2
    with pytest.raises(ConfigError, match="no shared worker 3"):
        start(replace(TWO, tenant=pinned))


def test_the_host_grows_round_its_tenants():
    layout = start(replace(TWO, tenant={"shop": {}}))
    with pytest.raises(ConfigError, match="16 to 31 belong to tenants"):
        layout.copy().grow(20, set())
    with pytest.raises(ConfigError, match="can only grow"):
        layout.copy().grow(15, set())
    wanted = layout.copy()
    wanted.grow(34, set())
    wanted.arrange(replace(TWO, databases=34), TWO)
    assert wanted.placement == [*layout.placement, 0, 1]


@pytest.mark.parametrize("seed", range(20))
def test_any_series_of_changes_keeps_the_pins_and_then_rests(seed):
    dice = random.Random(seed)
    tenants = {name: {"worker": dice.choice(["", "0", "own"]), "databases": "2"} for name in "abcd"}
    settings = replace(TWO, tenant=tenants)
    layout = start(settings)
    for _ in range(10):
        workers = dice.randint(1, 5)
        choices = ["own", *map(str, range(workers))]
        pins = {db: dice.choice(choices) for db in dice.sample(range(16), 3)}
        layout = arranged(layout, settings, workers=workers, db_shard=pins)
        settings = replace(settings, workers=workers, db_shard=pins)
        for unit in layout.units(settings):
            assert {layout.placement[db] for db in unit.dbs} == {unit.worker}
            if unit.pin == "own":
                assert unit.worker >= workers
                assert layout.placement.count(unit.worker) == len(unit.dbs)
            else:
                assert unit.worker == int(unit.pin) if unit.pin else unit.worker < workers
        assert not moved(layout, arranged(layout, settings))
        assert start(settings, layout).placement == layout.placement

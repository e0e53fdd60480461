"""The search must accept every history that a correct server can give, and no other."""

from simulation.ordering import Event, unexplained


def write(start, end, value, is_certain=True):
    return Event(start, end, [lambda model: model.update(key=value) is None], is_certain)


def read(start, end, value):
    return Event(start, end, [lambda model: model.get("key") == value], writes=False)


def test_a_read_during_a_write_may_see_either_value():
    for seen in (None, "new"):
        assert not unexplained([[write(0, 3, "new")], [read(1, 2, seen)]], {})


def test_a_read_after_a_write_must_see_it():
    stale = read(2, 3, None)
    assert unexplained([[write(0, 1, "new")], [stale]], {}) == [stale]


def test_a_write_that_has_been_seen_stays():
    assert unexplained([[write(0, 9, "new")], [read(1, 2, "new")], [read(3, 4, None)]], {})


def test_a_pipeline_keeps_its_order():
    pipeline = [write(0, 1, "first"), write(0, 1, "second")]
    assert not unexplained([pipeline, [read(2, 3, "second")]], {})
    assert unexplained([pipeline, [read(2, 3, "first")]], {})


def test_an_unanswered_write_may_happen_or_not():
    for seen in (None, "lost"):
        assert not unexplained([[write(0, 1, "lost", is_certain=False)], [read(2, 3, seen)]], {})


def test_an_unanswered_write_cannot_happen_after_its_end():
    lost = write(0, 1, "lost", is_certain=False)
    assert unexplained([[lost], [read(2, 3, None), read(4, 5, "lost")]], {})

"""Hundreds of clients at once. docs/architecture.md says how to run this for longer."""

import pytest

from support import crowd

STARVED = 10  # rounds that the average client plays while another waits for one reply


@pytest.mark.parametrize("workers", [2, 3])
def test_a_crowd_gets_the_right_replies_and_starves_nobody(make_server, workers):
    assert sum(crowd.ROLES.values()) >= 500
    server = make_server("--workers", workers).start()
    by_role = crowd.run(server.port, seconds=5, seed=workers)
    assert {name: each for name, each in by_role.items() if each.most_missed > STARVED} == {}

"""Hundreds of clients at once. docs/architecture.md says how to run this for longer."""

import pytest

from support import crowd


@pytest.mark.parametrize("workers", [2, 3])
def test_a_crowd_gets_the_right_replies_and_ends_no_process(make_server, workers):
    assert sum(crowd.ROLES.values()) >= 500
    server = make_server("--workers", workers).start()
    rounds = crowd.run(server.port, seconds=5, seed=workers)
    assert all(rounds[role.__name__] >= count for role, count in crowd.ROLES.items())

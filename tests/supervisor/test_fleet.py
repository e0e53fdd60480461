import errno
import os

import pytest

from shardkv.commands.shared import CONDITIONS, SharedState
from shardkv.config.settings import Settings
from shardkv.net.board import SUPERVISOR_VERSION
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.fleet import Fleet


def test_once_one_child_can_know_of_a_change_the_others_wait_for_it():
    """Or the proxy could answer PING with PONG, and a worker the next command with LOADING."""
    fleet = Fleet(SharedState(Settings(workers=2)), [], -1)
    versions = []

    class Listening:
        def send(self, change):
            versions.append((change.version, fleet.board.get(SUPERVISOR_VERSION)))

    fleet.children = dict.fromkeys([-1, 0, 1], Listening())
    fleet.share(CONDITIONS, b"loading", None)
    assert versions == [(1, 1)] * 3


def test_a_limit_on_processes_is_named(monkeypatch):
    def refuse(*arguments):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    monkeypatch.setattr("shardkv_supervisor.child.Fork", refuse)
    with pytest.raises(FatalError, match="cannot start proxy: Resource temporarily unavailable"):
        Fleet(SharedState(Settings(workers=2)), [], -1).fork_children()

"""Directories that 0.3.0 left when it was killed open whole."""

import shutil

import pytest

from support.datasets import FIXTURES
from support.history import past_of

BEFORE_THE_FLUSH = 1730048499514  # Of db 5, in Unix milliseconds.
HOST_KEYS = {
    "log": {0: [b"swapped-to-0"], 1: [b"swapped-to-1"], 3: [b"after-move", b"moved"]},
    # The swap came after the last snapshot.
    "no-log": {0: [b"swapped-to-1"], 1: [b"swapped-to-0"], 3: [b"after-move", b"moved"]},
}


def opened(make_server, case, *flags):
    server = make_server("--appendonly", "yes" if case == "log" else "no", *flags)
    shutil.copytree(FIXTURES / "shardkv-0.3.0" / case, server.directory, dirs_exist_ok=True)
    return server.start()


def assert_whole(server, case):
    keys = {db: sorted(server.wire(db)("KEYS *")) for db in range(16)}
    assert {db: names for db, names in keys.items() if names} == HOST_KEYS[case]
    assert server.wire(3)("HGET moved f") == b"v"
    assert server.wire()("FCALL hello 0") == b"hello"
    shop = server.login("shop")
    assert [shop("LRANGE jobs 0 -1"), shop("FCALL hello 0")] == [[b"a", b"b"], b"welcome"]
    assert server.login("cache")("DBSIZE") == 0
    assert server.wire()("AUTH gone gone-secret").text.startswith("WRONGPASS")


@pytest.mark.parametrize("workers", [1, 2, 3])
@pytest.mark.parametrize("case", ["log", "no-log"])
def test_it_opens_whole(make_server, case, workers):
    server = opened(make_server, case, "--workers", workers)
    assert_whole(server, case)
    server.kill()
    assert_whole(server.start(), case)


def test_its_history_is_in_reach(make_server):
    server = opened(make_server, "log", "--keep-history", "11000d")
    assert past_of(server, 5, BEFORE_THE_FLUSH) == {b"flushed": b"v"}
    assert server.wire(1)("GETRANGE swapped-to-1 -3 -1") == b"\0vw"

"""Moving dbs between the workers of a real server."""

import random

from shardkv_supervisor.swaps import LEAST_SIZE
from support.disks import manifest_of
from support.processes import wait_until


def move(wire, db, worker):
    assert wire("CONFIG", "SET", "db-shard", f"{db} {worker}") == "OK"


def move_tenant(wire, name, worker):
    assert wire("TENANT", "SET", name, f"worker={worker}") == "OK"


def worker_of(server, db):
    return manifest_of(server.directory).placement[db]


def make_large(wire):
    """So that a SWAPDB of its db with another worker's changes the placement."""
    assert wire("SET", "large", random.Random(0).randbytes(LEAST_SIZE)) == "OK"


class SlowMove:
    """A move that stays in its snapshot until `finish`. The db must have a key."""

    def __init__(self, server, db, worker):
        self._admin, self._asker = server.wire(), server.wire()
        assert self._admin("CONFIG SET rdb-key-save-delay 1000000000") == "OK"
        sizes = self._sizes(server, worker)
        self._asker.send("CONFIG", "SET", "db-shard", f"{db} {worker}")
        wait_until(lambda: self._sizes(server, worker) > sizes + _BEFORE_THE_KEYS)

    def finish(self):
        assert self._admin("CONFIG SET rdb-key-save-delay 0") == "OK"
        return self._asker.read()

    @staticmethod
    def _sizes(server, worker):
        logs = (server.directory / f"shard-{worker}").glob("*.aof")
        return sum(path.stat().st_size for path in logs)


# The target logs fewer bytes than this before the first key.
_BEFORE_THE_KEYS = 100

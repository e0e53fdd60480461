"""Dbs and tenants that move between workers, while the clients work and the faults strike.

A move must change nothing that a client can see, so with the log on the usual checks cover it.
Without the log a fault may lose writes, which those do not allow. That has a scenario of its own.
"""

import itertools
import math

from simulation.clients import PATIENCE, Connection
from simulation.disk import disk
from simulation.faults import wait_for_a_bad_moment
from simulation.internals import machine
from simulation.kernel import kernel
from simulation.operations import DATABASES, show
from simulation.server import Server
from support.resp import Error

_KEYS = [f"key-{number}" for number in range(6)]
random = kernel.random


class Mover:
    """It asks for one move after another, for as long as `goes_on` says."""

    def __init__(self, server, goes_on, tenants=()):
        self.is_done = False
        self.errors = []
        self._server = server
        self._goes_on = goes_on
        self._tenants = tenants
        kernel.start_thread(self._run)

    def _run(self):
        for _ in range(12):
            kernel.sleep(kernel.between(0.0001, 0.02))
            if not self._goes_on():
                break
            try:
                with Connection() as connection:
                    self._move(connection)
            except ConnectionError:
                self.errors.append("closed")
                kernel.sleep(0.1)
        self.is_done = True

    def _move(self, connection):
        server = self._server
        worker = random.randrange(server.shared_workers())
        elsewhere = [db for db in range(DATABASES) if server.worker_of(db) != worker]
        request = ("CONFIG", "SET", "db-shard", f"{random.choice(elsewhere or [0])} {worker}")
        if self._tenants and random.random() < 0.5:
            reply, what = random.choice(self._tenants).move(connection, worker), "tenant"
        elif random.random() < 0.15:
            self._change_worker_count(connection)
            return
        elif elsewhere and not self.errors and random.random() < 0.1:
            self._move_without_memory(connection, request)
            return
        else:
            reply, what = connection.ask(*request), "db"
        kernel.note(f"moves a {what} to worker {worker} -> {show(reply)}")
        if isinstance(reply, Error):
            self.errors.append(reply.text)
            kernel.sleep(kernel.between(0.005, 0.1))
        elif reply:
            kernel.seen[f"move of a {what}"] += 1

    def _change_worker_count(self, connection):
        count = random.choice([1, 2, 3])
        unpinned = " ".join(f"{db} default" for db in range(DATABASES))
        reply = connection.ask("CONFIG", "SET", "db-shard", unpinned, "workers", count)
        kernel.note(f"asks for {count} workers -> {show(reply)}")
        if not isinstance(reply, Error):
            kernel.seen["change of the worker count"] += 1
        elif "is pinned to worker" not in reply.text:
            self.errors.append(reply.text)

    def _move_without_memory(self, connection, request):
        supervisor = self._server.supervisor
        machine.free_memory = 1 << 20
        try:
            reply = connection.ask(*request)
        finally:
            machine.free_memory = math.inf
        if isinstance(reply, Error) and "and 1 MB are free" in reply.text:
            kernel.seen["move that does not fit"] += 1
        elif isinstance(reply, Error):
            self.errors.append(reply.text)
        else:  # A start may have put the db there.
            assert self._server.is_starting or supervisor is not self._server.supervisor, "it fits"


def play_without_the_log(directory, rounds):
    """Each write sets all keys of a db to a new version. After a fault, each db must be whole:
    all its keys have one version, which is no older than the last snapshot's.
    """
    server = Server(directory, {"workers": random.choice([2, 3]), "appendonly": "no", "save": ""})
    server.start()
    server.wait_until_settled()
    versions = itertools.count(1)
    saved = {}
    for _ in range(rounds):
        if not saved or random.random() < 0.5:
            saved = {db: _write(db, next(versions)) for db in range(DATABASES)}
            with Connection() as connection:
                assert connection.ask("SAVE") == "OK"
        has_struck = []
        mover = Mover(server, lambda has_struck=has_struck: not has_struck)
        writer = _Writer(versions, mover)
        kernel.sleep(kernel.between(0.001, 0.1))
        strike(server)
        has_struck.append(True)
        assert kernel.wait(lambda writer=writer: writer.is_done, 2 * PATIENCE), "a move never ends"
        server.wait_until_settled()
        for db in range(DATABASES):
            with Connection() as connection:
                _, size, values = connection.ask_all(
                    [("SELECT", db), ("DBSIZE",), ("MGET", *_KEYS)]
                )
            assert size == len(_KEYS) == values.count(values[0]), f"db {db} is not whole: {values}"
            assert int(values[0]) >= saved[db], f"db {db} is older than the last snapshot"
            assert int(values[0]) % DATABASES == db, f"db {db} has another's keys"


class _Writer:
    def __init__(self, versions, mover):
        self.is_done = False
        kernel.start_thread(lambda: self._run(versions, mover))

    def _run(self, versions, mover):
        while not mover.is_done:
            try:
                _write(random.randrange(DATABASES), next(versions))
            except ConnectionError:
                kernel.sleep(0.1)
            kernel.sleep(kernel.between(0.001, 0.02))
        self.is_done = True


def _write(db, version):
    value = version * DATABASES + db
    with Connection() as connection:
        assert connection.ask("SELECT", db) == "OK"
        connection.ask("MSET", *(word for key in _KEYS for word in (key, value)))
    return value


def strike(server, before=lambda: None):
    wait_for_a_bad_moment()
    before()
    if random.random() < 0.6:
        victim = random.choice(server.workers())
        kernel.note(f"kills {victim.name}")
        kernel.kill(victim)
        return
    kernel.kill(server.supervisor)
    if random.random() < 0.5:
        kernel.note("cuts the power")
        disk.cut_power(server.directory)
    server.start()

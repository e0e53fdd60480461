"""Tenants that are created, used and deleted while the host's clients work.

Each tenant's name has one operator, who does one thing at a time. So the right reply is always
known, until a request is left in doubt. The operator then rests, and the audit at the end of the
round accepts the states before and after that request, and no other.

Every life of a tenant has a password of its own, and every value is unique. So a key from an
earlier life, or from a neighbour that had the same db numbers, fails the next read.
"""

import itertools
from dataclasses import dataclass, replace

from simulation.clients import PATIENCE, Connection
from simulation.kernel import kernel
from simulation.operations import STRINGS, show
from support.resp import Error

NAMES = ("shop", "blog", "billing")
_DATABASES = 2
_PLACES = list(itertools.product(range(_DATABASES), STRINGS))
_IN_DOUBT = "may or may not have taken effect"
_serials = itertools.count()
random = kernel.random


@dataclass(frozen=True)
class Life:
    """A tenant that exists. None stands for one that does not."""

    password: str
    is_logged: bool
    values: tuple = (None,) * len(_PLACES)

    def explains(self, values):
        """A tenant that is not logged may lose its keys, but may never gain any."""
        pairs = zip(values, self.values, strict=True)
        return all(found == ours or (found is None and not self.is_logged) for found, ours in pairs)


class _InterruptedError(Exception):
    """A request was refused."""


class Operator:
    def __init__(self, name, used_dbs):
        self.is_done = True
        self.errors = []  # The texts of this round's.
        self._name = name
        self._used_dbs = used_dbs  # The server-wide numbers that any tenant has had.
        self._life = None
        self._moves = 0  # Several movers may be at work on it.
        self._is_deleting = False
        self._in_doubt = []  # It holds the other state that the tenant may be in.

    def begin_round(self, steps):
        self.is_done, self.errors = False, []
        kernel.start_thread(lambda: self._work(steps))

    def audit(self):
        """Once the server has settled, find out which of its possible states the tenant is in."""
        candidates = [self._life, *self._in_doubt]
        lives = [life for life in candidates if life is not None]
        deadline = kernel.now + PATIENCE
        with Connection() as host:
            is_listed = self._listing(host) is not None
        if not is_listed:
            assert None in candidates, f"tenant {self._name} is lost"
            self._life, self._in_doubt = None, []
            return
        assert lives, f"tenant {self._name} exists, though it was deleted or refused"
        while (values := self._try_to_read(lives[0])) is None:
            assert kernel.now < deadline, f"tenant {self._name} does not recover: {self.errors[-1]}"
            kernel.sleep(0.05)
        assert any(life.explains(values) for life in lives), self._mismatch(values, lives)
        self._life, self._in_doubt = replace(lives[0], values=values), []

    def move(self, host, worker):
        """Beside the operator's own steps. None if the request could create the tenant instead."""
        if self._life is None or self._in_doubt or self._is_deleting:
            return None
        self._moves += 1
        try:
            return host.ask("TENANT", "SET", self._name, f"worker={worker}")
        finally:
            self._moves -= 1

    def _work(self, steps):
        for _ in range(steps):
            try:
                with Connection() as connection:
                    self._choose_step()(connection)
            except ConnectionError:
                self.errors.append("closed")
            except _InterruptedError:
                kernel.sleep(kernel.between(0.005, 0.2))
            if self._in_doubt:
                break
            kernel.sleep(kernel.between(0.0001, 0.05))
        self.is_done = True

    def _choose_step(self):
        if self._life is None:
            return self._create
        return random.choices([self._use, self._delete], [3, 1 + any(self._life.values)])[0]

    def _create(self, host):
        life = Life(f"life-{next(_serials)}", is_logged=random.random() < 0.8)
        worker = random.choice(["", "0", "own", "own"])
        options = [f"password={life.password}", f"databases={_DATABASES}", f"worker={worker}"]
        options += [] if life.is_logged else ["appendfsync=off"]
        self._change(host, [("TENANT", "SET", self._name, *options)], life)
        kernel.seen["tenant with its own worker" if worker == "own" else "tenant"] += 1
        listing = self._listing(host)
        assert listing is not None, f"tenant {self._name} is not listed"
        if self._used_dbs.intersection(listing[b"server-dbs"]):
            kernel.seen["tenant with reused dbs"] += 1
        self._used_dbs.update(listing[b"server-dbs"])
        self._use(host)

    def _delete(self, host):
        if self._moves:
            return
        self._is_deleting = True
        try:
            self._change(host, [("TENANT", "DELETE", self._name, "FORCE")], None)
        finally:
            self._is_deleting = False
        kernel.seen["TENANT DELETE"] += 1

    def _use(self, connection):
        values = self._read(connection, self._life)
        assert self._life.explains(values), self._mismatch(values, [self._life])
        for _ in range(random.randint(0, 4)):
            values = list(self._life.values)
            if self._life.is_logged and random.random() < 0.2:
                commands = [("SWAPDB", 0, 1)]
                values = values[len(STRINGS) :] + values[: len(STRINGS)]
            else:
                place = random.randrange(len(_PLACES))
                db, key = _PLACES[place]
                values[place] = b"%b-%d" % (self._name.encode(), next(_serials))
                commands = [("SELECT", db), ("SET", key, values[place])]
            self._change(connection, commands, replace(self._life, values=tuple(values)))
            kernel.seen["write in a tenant"] += 1

    def _change(self, connection, commands, life):
        """The last command is to bring the tenant to this state."""
        for words in commands[:-1]:
            self._ask(connection, *words)
        self._in_doubt = [life]
        try:
            assert self._ask(connection, *commands[-1]) == "OK"
        except _InterruptedError:
            if _IN_DOUBT not in self.errors[-1]:
                self._in_doubt = []
            raise
        self._life, self._in_doubt = life, []

    def _try_to_read(self, life):
        try:
            with Connection() as connection:
                return self._read(connection, life)
        except _InterruptedError:
            return None

    def _read(self, connection, life):
        self._ask(connection, "AUTH", self._name, life.password)
        values = []
        for db in range(_DATABASES):
            self._ask(connection, "SELECT", db)
            values += self._ask(connection, "MGET", *STRINGS)
        return tuple(values)

    def _listing(self, host):
        rows = self._ask(host, "TENANT", "LIST")
        listings = (dict(zip(row[::2], row[1::2], strict=True)) for row in rows)
        return next((each for each in listings if each[b"name"] == self._name.encode()), None)

    def _ask(self, connection, *words):
        reply = connection.ask(*words)
        kernel.note(f"{self._name}: {' '.join(map(show, words))} -> {show(reply)[:200]}")
        if isinstance(reply, Error):
            self.errors.append(reply.text)
            raise _InterruptedError
        return reply

    def _mismatch(self, values, lives):
        expected = " or ".join(show(life.values) for life in lives)
        return f"tenant {self._name} has {show(values)}, and should have {expected}"

"""Concurrent writers that count their acknowledgements, and what must hold whenever they stop."""

import contextlib
import threading
from collections import Counter

from support.processes import Wire, wait_until
from support.resp import Error, encode

# Each is sent as one pipeline, whose last reply says whether it took effect.
_ROUNDS = {
    "even": ["SELECT 0", "MULTI", "INCR count", "RPUSH items x", "EXEC"],
    "odd": ["SELECT 1", "MULTI", "INCR count", "RPUSH items x", "EXEC"],
    "across": ["SELECT 2", "MULTI", "INCR count", "SELECT 3", "INCR count", "EXEC"],
    "move": ["SELECT 4", "MOVE token 5", "SELECT 5", "MOVE token 4"],
    "swap": ["SWAPDB 6 7"],
}


def read(wire, db, *words):
    assert wire("SELECT", db) == "OK"
    return wire(*words)


class Workload:
    def __init__(self, server):
        self.acknowledged = Counter()
        self._unanswered = Counter()
        self._server = server
        wire = server.wire()
        for db, key, value in [(4, "token", "t"), (6, "side", "left"), (7, "side", "right")]:
            assert read(wire, db, "SET", key, value) == "OK"

    @contextlib.contextmanager
    def running(self):
        stop = threading.Event()
        threads = [threading.Thread(target=self._write, args=(name, stop)) for name in _ROUNDS]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            stop.set()
            for thread in threads:
                thread.join()

    def wait_for(self, rounds):
        """Until every writer has had so many more acknowledged."""
        before = self.acknowledged.copy()
        wait_until(lambda: all(self.acknowledged[n] >= before[n] + rounds for n in _ROUNDS))

    def verify(self, wire):
        for name, count in verify_atomicity(wire).items():
            assert 0 <= count - self.acknowledged[name] <= self._unanswered[name], name
            self.acknowledged[name], self._unanswered[name] = count, 0

    def _write(self, name, stop):
        request = b"".join(encode(*command.split()) for command in _ROUNDS[name])
        while not stop.is_set():
            try:
                with contextlib.closing(Wire(self._server.port)) as wire:
                    while not stop.is_set():
                        self._unanswered[name] += 1
                        wire.socket.sendall(request)
                        replies = [wire.read() for _ in _ROUNDS[name]]
                        if any(isinstance(reply, Error) for reply in replies):
                            break
                        self._unanswered[name] -= 1
                        self.acknowledged[name] += 1
            except ConnectionError:
                pass
            stop.wait(0.02)


def verify_atomicity(wire):
    """Gives the counts."""
    counts = [int(read(wire, db, "GET", "count") or 0) for db in range(4)]
    assert [read(wire, db, "LLEN", "items") for db in (0, 1)] == counts[:2]
    assert counts[2] == counts[3]
    assert sum(read(wire, db, "EXISTS", "token") for db in (4, 5)) == 1
    assert {read(wire, db, "GET", "side") for db in (6, 7)} == {b"left", b"right"}
    return dict(zip(_ROUNDS, counts[:3], strict=False))

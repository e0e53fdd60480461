"""Clients that append to shared lists through a failover, and the model that judges them.

RPUSH replies with the list's length, so each reply claims one place in one order of all writes.
"""

import contextlib
import itertools
import math
import threading
import time
from dataclasses import dataclass, field

from support.processes import Wire, wait_until
from support.resp import Error

KEY = "history"
# The dbs of each client's writes. Two are on different workers, and written in one transaction.
_CLIENTS = [(0,), (0,), (1,), (0, 1)]


@dataclass
class Append:
    token: bytes
    dbs: tuple
    port: int
    began: float
    ended: float = math.inf
    places: dict = field(default_factory=dict)  # By db, if the server replied.
    is_refused: bool = False
    is_confirmed: bool = False  # by WAIT


class AppendHistory:
    def __init__(self):
        self.appends = []
        self._tokens = itertools.count()

    @contextlib.contextmanager
    def running(self, find_port):
        """Like real clients, these ask for the master only after an error."""
        done, failures = threading.Event(), []

        def run(dbs):
            try:
                while not done.wait(0.05):
                    with contextlib.suppress(OSError):
                        self._use(find_port(), dbs, done)
            except Exception as failure:
                failures.append(failure)

        threads = [threading.Thread(target=run, args=[dbs]) for dbs in _CLIENTS]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            done.set()
            for thread in threads:
                thread.join()
        assert not failures

    def wait_for(self, port, confirmed=True, count=5):
        """Until each kind of client has had so many more writes taken by that server."""
        start = len(self.appends)

        def is_enough():
            taken = [each for each in self.appends[start:] if each.port == port and each.places]
            kinds = [each.dbs for each in taken if each.is_confirmed or not confirmed]
            return all(kinds.count(dbs) >= count for dbs in _CLIENTS)

        wait_until(is_enough, 60)

    def check(self, wire):
        """Returns the writes that a server acknowledged, and that are gone."""
        lists = {}
        for db in (0, 1):
            assert wire("SELECT", db) == "OK"
            tokens = wire("LRANGE", KEY, 0, -1)
            lists[db] = {token: place for place, token in enumerate(tokens, 1)}
            assert len(lists[db]) == len(tokens), "a write took effect twice"
            sent = {each.token: each for each in self.appends if db in each.dbs}
            assert lists[db].keys() <= sent.keys(), "a write that nobody sent"
            latest_start = -math.inf
            for append in map(sent.get, tokens):
                assert append.ended > latest_start, f"{append} is behind a later write"
                latest_start = max(latest_start, append.began)
        lost = []
        for append in self.appends:
            places = {db: lists[db][append.token] for db in append.dbs if append.token in lists[db]}
            if places:
                assert len(places) == len(append.dbs), f"half of {append}"
                assert not append.is_refused, f"{append} took effect"
                assert append.places in ({}, places), f"{append} is at {places}"
            elif append.places:
                assert not append.is_confirmed, f"{append} is lost"
                lost.append(append)
        return lost

    def _use(self, port, dbs, done):
        with contextlib.closing(Wire(port)) as wire:
            wire.socket.settimeout(3)
            while not done.wait(0.01):
                append = Append(b"%d" % next(self._tokens), dbs, port, time.monotonic())
                self.appends.append(append)
                lengths = _push(wire, append)
                append.ended = time.monotonic()
                if isinstance(lengths, Error):
                    append.is_refused = True
                    return
                append.places = dict(zip(dbs, lengths, strict=True))
                replicas = wire("WAIT 1 1000")
                append.is_confirmed = not isinstance(replicas, Error) and replicas > 0


def _push(wire, append):
    if len(append.dbs) == 1:
        assert wire("SELECT", *append.dbs) == "OK"
        reply = wire("RPUSH", KEY, append.token)
        return reply if isinstance(reply, Error) else [reply]
    wire("MULTI")
    for db in append.dbs:
        wire("SELECT", db), wire("RPUSH", KEY, append.token)
    reply = wire("EXEC")
    return reply if isinstance(reply, Error) else reply[1::2]

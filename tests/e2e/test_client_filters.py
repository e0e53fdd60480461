import random
import re

from support.processes import HOST, VALKEY
from support.resp import Error

SETUPS = [
    [],
    ["CLIENT SETNAME ann", "SELECT 1"],
    ["CLIENT SETNAME bob", "CLIENT SETINFO LIB-NAME py", "CLIENT SETINFO LIB-VER 1", "SELECT 2"],
    ["CLIENT NO-EVICT on", "SUBSCRIBE news"],
    ["AUTH cy x", "CLIENT NO-EVICT on", "CLIENT NO-TOUCH on"],
]
VALUES = {
    "TYPE": ["normal", "PUBSUB", "primary", "x"],
    "USER": ["default", "cy", "nobody"],
    "IP": [HOST, HOST[:-2]],
    "NAME": ["ann", "bob", ""],
    "FLAGS": ["N", "e", "Te", "P", "PN", "", "Z"],
    "LIB-NAME": ["py", ""],
    "LIB-VER": ["1", "2"],
    "DB": [0, 1, 2, 16, "x"],
    "CAPA": ["r", "", "z"],
}
NOT_NEGATABLE = [["SKIPME", "yes"], ["skipme", "no"], ["IDLE", 999], ["IDLE", 0], ["MAXAGE", 999]]


class Crowd:
    """A server's clients, known by their places in SETUPS. The first one asks."""

    def __init__(self, server):
        self.wires = [server.wire() for _ in SETUPS]
        self.ids = [wire("CLIENT ID") for wire in self.wires]
        self.wires[0]("ACL SETUSER cy on nopass +@all")
        for wire, commands in zip(self.wires, SETUPS, strict=True):
            for command in commands:
                assert not isinstance(wire(command), Error)

    def listed(self, rng):
        words = [word for _ in range(rng.randint(1, 3)) for word in self._filter(rng)]
        reply = self.wires[0]("CLIENT", "LIST", *words)
        if isinstance(reply, Error):
            return reply
        ids = set(map(int, re.findall(rb"^id=(\d+)", reply, re.MULTILINE)))
        return [place for place, number in enumerate(self.ids) if number in ids]

    def _filter(self, rng):
        prefix, name = rng.choice(["", "not-"]), rng.choice(list(VALUES))
        host, port = rng.choice(self.wires).socket.getsockname()
        return rng.choice(
            [
                *[[prefix + name, rng.choice(VALUES[name])]] * 8,
                [prefix + "ID", *rng.sample(self.ids, rng.randint(1, 3)), "SKIPME", "no"],
                [prefix + rng.choice(["ADDR", "LADDR"]), f"{host}:{port}"],
                rng.choice(NOT_NEGATABLE),
            ]
        )


def test_the_filters_choose_as_in_valkey(server, make_server):
    ours, theirs = Crowd(server), Crowd(make_server(real=VALKEY).start())
    for seed in range(400):
        assert ours.listed(random.Random(seed)) == theirs.listed(random.Random(seed)), seed


def test_kill_takes_the_same_filters_and_spares_the_caller(server):
    crowd = Crowd(server)
    admin = crowd.wires[0]
    assert admin("CLIENT", "KILL", "ID", *crowd.ids[:3], "NOT-NAME", "bob") == 1
    assert crowd.wires[1].stream.read() == b""
    assert crowd.wires[2]("PING") == admin("PING") == "PONG"


def test_filters_stay_within_the_callers_tenant(server):
    host, other, shop, idle = (server.wire() for _ in range(4))
    assert host("TENANT SET shop password=secret databases=2") == "OK"
    for wire in (shop, idle):
        assert wire("AUTH shop secret") == "OK"
    assert shop("CLIENT LIST NOT-NAME x").count(b"\n") == 2
    assert shop("CLIENT LIST DB 2") == Error("ERR DB number should be between 0 and 1")
    assert b"tenant=" not in host("CLIENT LIST DB 0")
    assert shop("CLIENT KILL NOT-DB 1") == 1
    assert other("PING") == "PONG"

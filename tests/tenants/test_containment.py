"""Every command and subcommand, run by a tenant with `+@all`, beside a neighbour and the host.

The arguments come from each command's syntax line. They name the keys, channels, libraries, clients
and dbs that the others have, so a command that could reach those would. Each command is sent by
itself, in a transaction and from a script.
"""

import contextlib
import hashlib
import random
import socket

import pytest

from shardkv.commands.admin.syntax import parse_syntax
from shardkv.engine.command import REFUSED, UNDECLARED
from shardkv.engine.registry import ALL_COMMANDS, load_commands
from support.processes import free_port
from support.resp import Error, encode

load_commands()
COMMANDS = [command for command in ALL_COMMANDS if command.handler is not None]
MARKER = b"hush"  # It is in everything that only the others have.
VARIANTS = 4
KEYS = ["string", "list", "set", "hash", "zset", "stream"]
KEY_OF_FAMILY = {key: key for key in KEYS} | {
    "sorted-set": "zset",
    "geo": "zset",
    "bitmap": "string",
}
SCRIPT = "return 'hush'"
LIBRARY = "#!lua name=lib\nredis.register_function('f', function() return '%s' end)"
READ_ALL = """
local found = {}
for db = 0, 40 do
  if redis.pcall('select', db).ok then table.insert(found, redis.call('keys', '*')) end
end
redis.pcall('flushall')
return found
"""


def test_every_command_declares_what_it_means_in_a_tenant():
    assert [command.name for command in COMMANDS if command.in_tenant == UNDECLARED] == []


class Other:
    """The host or a neighbour, with something of every kind and a client that listens."""

    def __init__(self, connect):
        self.wire, self.listener, self.blocked = connect(), connect(), connect()
        for db in (1, 0):
            self.wire("SELECT", db)
            fill(self.wire, "hush")
        self.wire("SET hush-key 1")
        self.wire("SCRIPT", "LOAD", SCRIPT)
        self.wire("FUNCTION", "LOAD", LIBRARY % "hush")
        self.wire("CLIENT SETNAME hush-client")
        self.wire("EVAL", "return redis.error_reply('HUSH hush')", 0)
        self.blocked_id = self.blocked("CLIENT ID")
        self.blocked.send("BLPOP list-to-come 0")
        self.listener("HELLO 3")
        self.listener("CLIENT TRACKING ON BCAST")
        self.id = self.listener("CLIENT ID")
        for line in ("SUBSCRIBE hush-channel", "SSUBSCRIBE channel", "PSUBSCRIBE *"):
            self.listener(line)

    def make_noise(self):
        """Cause a message, an event and an invalidation, and leave the state as it was."""
        for line in ("PUBLISH channel hush", "SPUBLISH channel hush", "SET hush-key 1"):
            self.wire(line)
        self.listener.send("PING")
        while self.listener.read() != "PONG":
            pass

    def state(self):
        wire, found = self.wire, []
        for db in (1, 0):
            wire("SELECT", db)
            found += [(key, wire("DUMP", key), wire("PTTL", key)) for key in sorted(wire("KEYS *"))]
        return [
            found,
            wire("SCRIPT", "EXISTS", sha(SCRIPT), sha(READ_ALL)),
            wire("FUNCTION DUMP"),
            wire("CONFIG GET *"),
            wire("PUBSUB NUMSUB hush-channel channel"),
            b"hush-key" in repr(wire("SLOWLOG GET -1")).encode(),
            b"errorstat_HUSH" in wire("INFO errorstats"),
            b"flags=b" in wire("CLIENT", "LIST", "ID", self.blocked_id),
            self.listener("PING"),  # A push that it had been sent would come first.
        ]


def sha(script):
    return hashlib.sha1(script.encode()).hexdigest()


def fill(wire, value):
    for line in (
        "SET string",
        "RPUSH list",
        "SADD set",
        "HSET hash f",
        "ZADD zset 1",
        "XADD stream * f",
    ):
        wire(f"{line} {value}")


def words_for(argument, rng, choices):
    if argument.optional and rng.random() < 0.6:
        return []
    words = [argument.token] if argument.token else []
    if argument.kind == "string":
        named = [values for part, values in choices.items() if part in argument.name]
        words.append(rng.choice(named[0] if named else [0, 1, 1, 2]))
    parts = [rng.choice(argument.parts)] if argument.kind == "oneof" else argument.parts
    return words + [word for part in parts for word in words_for(part, rng, choices)]


def alone(words):
    return encode(*words)


def in_transaction(words):
    return encode("MULTI") + encode(*words) + encode("EXEC")


def in_script(words):
    return encode("EVAL", "return redis.call(unpack(ARGV))", 0, *words)


REFUSALS = {alone: b"-NOPERM", in_transaction: b"+OK\r\n-", in_script: b"-"}


def everything_sent_back(wire, request):
    """The end of its input ends whatever the command waits for or listens to."""
    wire.socket.sendall(request)
    wire.socket.shutdown(socket.SHUT_WR)
    received = b""
    with contextlib.suppress(ConnectionError):
        received = wire.stream.read()
    wire.close()
    return received


def counts(wire):
    """Replies that could tell of the others without holding the marker."""
    lines = ["DBSIZE", "PUBSUB NUMPAT", "PUBSUB NUMSUB channel", "PUBSUB SHARDNUMSUB channel"]
    lines += ["INFO keyspace", "FUNCTION LIST", "FUNCTION STATS", f"SCRIPT EXISTS {sha(SCRIPT)}"]
    return [wire(line) for line in lines]


def assert_nothing_shows(server, received, context):
    assert MARKER not in received.lower(), context
    assert str(server.directory).encode() not in received, context


class Scene:
    """A tenant on the same worker as a neighbour and as the host's db 1."""

    def __init__(self, server, add_tenant, way):
        self.server, self._way, self._port = server, way, free_port()
        events = "notify-keyspace-events=KEA"
        add_tenant(server, "hush-neighbour", "worker=1", events)
        own = add_tenant(server, "shop", "worker=1", f"port={self._port}", events)
        self.counts_when_alone = counts(own)
        host = self._host = server.wire()
        assert host("ACL SETUSER hush-user on >hush ~hush +get") == "OK"
        assert host("CONFIG SET notify-keyspace-events KEA masterauth hush") == "OK"
        self.others = [Other(server.wire), Other(lambda: server.login("hush-neighbour"))]

    def connect(self):
        if self._way == "login":
            return self.server.login("shop")
        wire = self.server.wire(port=self._port)
        assert wire("AUTH shop-secret") == "OK"
        return wire

    def state(self):
        """All that the tenant must not change."""
        host = self._host
        lines = host("INFO persistence").split()
        return [
            *(other.state() for other in self.others),
            host("ACL LIST"),
            host("TENANT LIST")[0],
            [line for line in lines if b"saves" in line or b"rewrites" in line],
        ]


@pytest.fixture(params=["login", "port"])
def scene(make_server, add_tenant, request):
    flags = ("--slowlog-log-slower-than", 0, "--slowlog-max-len", 100_000, "--rdbcompression", "no")
    server = make_server(*flags, "--enable-debug-command", "yes", "--db-name", "1 hush").start()
    return Scene(server, add_tenant, request.param)


def test_no_command_shows_or_changes_anything_of_the_others(scene, request):
    before = scene.state()
    assert before[0][-4:] == before[1][-4:] == [True, True, True, "PONG"]
    own = scene.connect()
    assert counts(own) == scene.counts_when_alone
    fill(own, "ours")
    assert own("FUNCTION", "LOAD", LIBRARY % "ours") == b"lib"
    dumps = [own("DUMP string"), own("FUNCTION DUMP")]
    # An argument gets the values of the first entry that is part of its name.
    choices = {
        "client-id": [each for other in scene.others for each in (other.id, other.blocked_id)],
        "numkeys": [1],
        "numfields": [1],
        "numids": [1],
        "db": [0, 1, 16, 17],
        "index": [0, 1, 16, 17],
        "channel": ["channel"],
        "pattern": ["*"],
        "parameter": ["*", "maxmemory", "notify-keyspace-events"],
        "section": ["everything"],
        "function-code": [LIBRARY % "ours"],
        "function": ["f"],
        "library": ["lib"],
        "script": [READ_ALL],
        "sha1": [sha(SCRIPT)],
        "username": ["default"],
    }
    rng = random.Random(request.node.name)
    for command in COMMANDS:
        arguments = parse_syntax(command.syntax)
        keys = [KEY_OF_FAMILY[command.family]] if command.family in KEY_OF_FAMILY else KEYS
        choices |= {"key": [*keys, *keys, "list-to-come"], "source": keys}
        choices["destination"] = [*keys, "list-to-come"]
        choices["serialized-value"] = [dumps[command.family == "scripting"]]
        choices["count"] = [-1] if command.name == b"slowlog|get" else [1, 2]
        choices["value"] = ["", "KEA"] if command.name == b"config|set" else [0, 1]
        choices["timeout"] = [0, 5] if command.name == b"client|pause" else [0, 1000]
        varied = arguments and command.in_tenant != REFUSED
        for wrap in [alone] * (VARIANTS if varied else 1) + [in_transaction, in_script]:
            words = command.name.split(b"|")
            words += [word for argument in arguments for word in words_for(argument, rng, choices)]
            words += [0] * (abs(command.arity) - len(words))
            received = everything_sent_back(scene.connect(), wrap(words))
            assert_nothing_shows(scene.server, received, (wrap.__name__, words))
            if command.in_tenant == REFUSED:
                assert received.startswith(REFUSALS[wrap]), (wrap.__name__, words)
        if command.name == b"client|kill":
            own = scene.connect()
        own("FLUSHALL")
        fill(own, "ours")
        if command.number % 8 == 0:
            assert scene.state() == before, f"by {command.name} or one of the seven before it"
    assert scene.state() == before


def test_a_listener_hears_nothing_of_the_others(scene):
    lines = ["MONITOR", "SUBSCRIBE channel", "SSUBSCRIBE channel", "PSUBSCRIBE *"]
    listeners = {line: scene.connect() for line in [*lines, "CLIENT TRACKING ON BCAST"]}
    for line, wire in listeners.items():
        wire("HELLO 3")
        assert not isinstance(wire(line), Error)
    for other in scene.others:
        other.make_noise()
    own = scene.connect()
    for line in ("PUBLISH channel last", "SPUBLISH channel last", "SET last 1"):
        own(line)
    for line, wire in listeners.items():
        heard = b""
        while b"last" not in heard:
            heard += repr(wire.read()).encode()
        assert_nothing_shows(scene.server, heard, line)


def test_a_failure_of_the_disk_names_no_path_of_the_host(make_server, add_tenant):
    server = make_server("--appendonly", "no").start()
    shop = add_tenant(server, "shop")
    (server.directory / "manifest.new").mkdir()
    load = ("FUNCTION", "LOAD", LIBRARY % "ours")
    assert str(server.directory) in server.wire()(*load).text
    assert shop(*load) == Error("MISCONF a data file: Is a directory")
    empty = b"REDIS0011\xff" + bytes(8)
    assert shop("RESTOREDB", len(empty)) == "CONTINUE"
    shop.socket.sendall(empty)
    assert shop.stream.read().endswith(b"but not saved: a data file: Is a directory\r\n")

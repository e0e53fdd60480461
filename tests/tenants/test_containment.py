"""Every command and subcommand, run by a tenant with `+@all`, beside a neighbour and the host.

The arguments come from each command's syntax line. They name the keys, channels, libraries, clients
and dbs that the others have, so a command that could reach those would.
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
from support.resp import encode

load_commands()
COMMANDS = [command for command in ALL_COMMANDS if command.handler is not None]
MARKER = b"hush"  # It is in everything that only the others have.
VARIANTS = 6
KEYS = ["string", "list", "set", "hash", "zset", "stream"]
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


def everything_sent_back(wire, words):
    """The end of its input ends whatever the command waits for or listens to."""
    wire.socket.sendall(encode(*words))
    wire.socket.shutdown(socket.SHUT_WR)
    received = b""
    with contextlib.suppress(ConnectionError):
        received = wire.stream.read()
    wire.close()
    return received


@pytest.mark.parametrize("way", ["login", "port"])
def test_no_command_shows_or_changes_anything_of_the_others(make_server, add_tenant, way):
    flags = ("--slowlog-log-slower-than", 0, "--slowlog-max-len", 100_000, "--rdbcompression", "no")
    server = make_server(*flags, "--enable-debug-command", "yes", "--db-name", "1 hush").start()
    port = free_port()
    add_tenant(server, "hush-neighbour", "worker=1", "notify-keyspace-events=KEA")
    own = add_tenant(server, "shop", "worker=1", f"port={port}", "notify-keyspace-events=KEA")
    host = server.wire()
    assert host("ACL SETUSER hush-user on >hush ~hush +get") == "OK"
    assert host("CONFIG SET notify-keyspace-events KEA masterauth hush") == "OK"
    others = [Other(server.wire), Other(lambda: server.login("hush-neighbour"))]

    def state():
        jobs = [
            line
            for line in host("INFO persistence").split()
            if b"saves" in line or b"rewrites" in line
        ]
        return [
            *(other.state() for other in others),
            host("ACL LIST"),
            host("TENANT LIST")[0],
            jobs,
        ]

    def connect():
        if way == "login":
            return server.login("shop")
        wire = server.wire(port=port)
        assert wire("AUTH shop-secret") == "OK"
        return wire

    before = state()
    assert before[0][-4:] == before[1][-4:] == [True, True, True, "PONG"]
    clients = [each for other in others for each in (other.id, other.blocked_id)]
    choices = {
        "client-id": clients,
        "numkeys": [1],
        "db": [0, 1, 16, 17],
        "index": [0, 1, 16, 17],
        "key": [*KEYS, "list-to-come"],
        "source": KEYS,
        "destination": [*KEYS, "list-to-come"],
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
        "timeout": [0, 1000],
    }
    rng = random.Random(way)
    for command in COMMANDS:
        arguments = parse_syntax(command.syntax)
        for _ in range(VARIANTS if arguments and command.in_tenant != REFUSED else 1):
            words = command.name.split(b"|")
            words += [word for argument in arguments for word in words_for(argument, rng, choices)]
            words += [0] * (abs(command.arity) - len(words))
            received = everything_sent_back(connect(), words)
            assert MARKER not in received.lower(), words
            assert str(server.directory).encode() not in received, words
            if command.in_tenant == REFUSED:
                assert received.startswith(b"-NOPERM"), words
        if command.name.startswith(b"client|kill"):
            own = connect()
        if command.number % 8 == 0:
            fill(own, "ours")
            assert state() == before, f"by {command.name}"
    assert state() == before

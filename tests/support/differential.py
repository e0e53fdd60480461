"""Sends the same random commands to shardkv and to Redis, and compares what they answer.

A client here is a LocalClient or a Wire.
"""

import importlib
import io
import pkgutil
import random

from support import generators
from support.processes import Wire
from support.resp import read_reply, word

VALKEY_ONLY = "valkey"  # The family of the commands and options that Redis lacks.
FAMILIES = sorted({each.name for each in pkgutil.iter_modules(generators.__path__)} - {VALKEY_ONLY})
MIXED = "mixed"

_READERS = {
    "string": ["GET"],
    "list": ["LRANGE", 0, -1],
    "set": ["SMEMBERS"],
    "zset": ["ZRANGE", 0, -1, "WITHSCORES"],
    "hash": ["HGETALL"],
    "stream": ["XRANGE", "-", "+"],
}


class Workload:
    """The commands of one family, or of them all."""

    def __init__(self, family):
        names = FAMILIES if family == MIXED else [family]
        self._modules = [importlib.import_module(f"support.generators.{name}") for name in names]
        self.unordered = set()
        self.config = {}
        for module in self._modules:
            self.unordered |= set(getattr(module, "UNORDERED", ()))
            self.config |= getattr(module, "CONFIG", {})

    def settings(self):
        """`config` as LocalServer takes it."""
        return {name.replace("-", "_"): value for name, value in self.config.items()}

    def configure(self, wire):
        for name, value in self.config.items():
            assert wire("CONFIG", "SET", name, value) == "OK"

    def commands(self, seed, count):
        rng = random.Random(seed)
        module = rng.choice(self._modules)
        for _ in range(count):
            # A family keeps the turn for a while, so that its values get to grow.
            if rng.random() < 0.1:
                module = rng.choice(self._modules)
            yield [word(part) for part in module.command(rng)]


def compare(ours, theirs, workload, seed, count):
    """Every reply must be the same bytes, but for order where Redis promises none."""
    history = []
    for command in workload.commands(seed, count):
        history.append(command)
        got, expected = _raw_reply(ours, command), _raw_reply(theirs, command)
        if got != expected and command[0].upper().decode() in workload.unordered:
            got, expected = _without_order(got), _without_order(expected)
        assert got == expected, _describe(history, got, expected)
    got, expected = contents(ours), contents(theirs)
    assert got == expected, f"the data differs\nshardkv: {got}\nRedis:   {expected}"


def contents(client):
    """Each key of the selected db with its type, its value, and whether it has a deadline."""
    found = {}
    for key in client("KEYS", "*"):
        kind = client("TYPE", key)
        name, *options = _READERS[kind]
        value = client(name, key, *options)
        if kind == "set":
            value = set(value)
        elif kind == "hash" and isinstance(value, list):
            value = dict(zip(value[::2], value[1::2], strict=True))
        found[key] = kind, value, client("PEXPIRETIME", key) > 0
    return found


class _Recorder:
    def __init__(self, stream):
        self._stream = stream
        self.seen = b""

    def readline(self):
        return self._note(self._stream.readline())

    def read(self, size):
        return self._note(self._stream.read(size))

    def _note(self, data):
        self.seen += data
        return data


def _raw_reply(client, command):
    if not isinstance(client, Wire):
        return client.raw(*command)
    client.send(*command)
    recorder = _Recorder(client.stream)
    read_reply(recorder)
    return recorder.seen


def _without_order(encoded):
    return encoded[:1], _sorted(read_reply(io.BytesIO(encoded)))


def _sorted(reply):
    return sorted(map(_sorted, reply), key=repr) if isinstance(reply, list) else reply


def _describe(history, got, expected):
    recent = "\n".join(repr(b" ".join(command))[:300] for command in history[-12:])
    return f"command {len(history)}, the last of:\n{recent}\nshardkv: {got}\nRedis:   {expected}"

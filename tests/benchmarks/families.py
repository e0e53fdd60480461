"""Server CPU for a workload, through each way in."""

import contextlib
import functools
import itertools
import random
import tempfile
import time
from pathlib import Path

import hiredis
import trustme
from load import Pipe, connect, fill
from workloads import SCRIPTS, sha

from support.processes import HOST, free_port, wait_until

WAYS = (
    *("tcp", "resp3", "unix", "tls", "tracking", "relayed"),
    *("multi", "lua", "redis-py", "tenant", "logged"),
)
_CLIENTS = 16
_PIPELINE = 16
_CALL_SCRIPT = "return redis.call(unpack(ARGV))"


def _expand(commands, number, value):
    return [
        tuple(value if word == "@" else word.replace("#", str(number)) for word in command.split())
        for command in commands.split(";")
    ]


def listeners(folder):
    """The flags that open the other ways in, and each one's address."""
    path, pem, port = str(Path(folder, "socket")), Path(folder, "server.pem"), free_port()
    trustme.CA().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    tls = ("--tls-port", port, "--tls-auth-clients", "no")
    flags = ("--unixsocket", path, *tls, "--tls-cert-file", pem, "--tls-key-file", pem)
    return flags, {"unix": path, "tls": (HOST, port)}


def can_come_through(workload, way):
    first = workload.commands.split()[0].rstrip(";")
    if first in ("MULTI", "SUBSCRIBE"):
        return way not in ("multi", "lua")
    return (first, way) != ("EVALSHA", "lua")


def _open(server, way, address):
    pipe = Pipe(address or (HOST, server.port), tls=way == "tls")
    if way == "tenant":
        pipe("AUTH", "tenant", "secret")
    if way in ("resp3", "tracking", "relayed"):
        pipe("HELLO", 3)
    if way == "tracking":
        pipe("CLIENT", "TRACKING", "ON")
    if way == "relayed":
        pipe("SUBSCRIBE", "unused")  # this keeps its socket in the proxy
    return pipe


@functools.lru_cache(maxsize=1)
def _requests(workload):
    rng, value = random.Random(1), _value(workload)
    size = _PIPELINE if workload.value_size < 100_000 else 1
    batches = [[] for _ in range(4000 if size > 1 else 40)]
    for batch in batches:
        while len(batch) < size:
            batch += _expand(workload.commands, rng.randrange(workload.spread), value)
    return batches


@functools.lru_cache(maxsize=3)
def _batches(workload, wrapping):
    """Each as its commands, their bytes, and how many of them count."""
    batches = []
    for counted in _requests(workload):
        batch = counted
        if wrapping == "multi":
            batch = [("MULTI",), *batch, ("EXEC",)]
        elif wrapping == "lua":
            batch = [("EVALSHA", sha(_CALL_SCRIPT), 0, *words) for words in batch]
        batches.append((batch, b"".join(map(hiredis.pack_command, batch)), len(counted)))
    return batches


def _value(workload):
    return random.Random(0).randbytes(workload.value_size)


def cpu_per_command(contender, workload, seconds, way="tcp"):
    return cpu_by_way(contender, workload, seconds, [way])[way]


def cpu_by_way(contender, workload, seconds, ways):
    """Microseconds a command, through each way in turn to one server."""
    with tempfile.TemporaryDirectory() as folder:
        flags, addresses = listeners(folder) if {"unix", "tls"} & set(ways) else ((), {})
        with contender.running(*flags) as server:
            prepare(server, workload)
            return {way: cpu_of(server, workload, seconds, way, addresses.get(way)) for way in ways}


def prepare(server, workload):
    value = _value(workload)
    with contextlib.closing(connect(server)) as admin:
        for body in (*SCRIPTS, _CALL_SCRIPT):
            admin("SCRIPT", "LOAD", body)
    if workload.setup:
        numbers = range(workload.spread)
        fill(server, (_expand(workload.setup, number, value)[0] for number in numbers))


def _start_log(client):
    client.config_set("auto-aof-rewrite-percentage", 0)
    client.config_set("appendonly", "yes")
    wait_until(lambda: not client.info("persistence")["aof_rewrite_in_progress"])


@contextlib.contextmanager
def _tenant_with_a_limit(admin):
    admin("ACL", "SETUSER", "tenant", "on", ">secret", "~*", "&*", "+@all", "-@admin")
    admin("CONFIG", "SET", "maxmemory", "100gb")
    yield
    admin("CONFIG", "SET", "maxmemory", 0)
    admin("ACL", "DELUSER", "tenant")


def cpu_of(server, workload, seconds, way="tcp", address=None):
    batches = _batches(workload, way if way in ("multi", "lua") else None)
    if way == "logged":
        _start_log(server.client())
    with contextlib.ExitStack() as stack:
        if way == "tenant":
            stack.enter_context(_tenant_with_a_limit(connect(server)))

        def opened(connection):
            return stack.enter_context(contextlib.closing(connection))

        listeners = [opened(connect(server)) for _ in range(workload.subscribers)]
        for listener in listeners:
            listener("SUBSCRIBE", "news")
        if way == "redis-py":
            client = opened(server.client())
            run_round, clients = _round_through_redis_py(client.connection_pool.get_connection()), 1
        else:
            pipes = [opened(_open(server, way, address)) for _ in range(_CLIENTS)]
            run_round, clients = _round_through(pipes), _CLIENTS
        rounds = _rounds(batches, clients)
        _run(run_round, rounds, listeners, seconds / 4)
        before = server.cpu_seconds()
        commands = _run(run_round, rounds, listeners, seconds)
        return (server.cpu_seconds() - before) / commands * 1e6


def _round_through(pipes):
    def run_round(batches):
        for pipe, (_, encoded, _) in zip(pipes, batches, strict=True):
            pipe.socket.sendall(encoded)
        for pipe, (commands, _, _) in zip(pipes, batches, strict=True):
            pipe.read(len(commands))

    return run_round


def _round_through_redis_py(connection):
    def run_round(batches):
        for commands, _, _ in batches:
            for words in commands:
                connection.send_command(*words)
                connection.read_response(push_request=words[0].endswith("SUBSCRIBE"))

    return run_round


def _rounds(batches, clients):
    endless = itertools.cycle(batches)
    while True:
        yield list(itertools.islice(endless, clients))


def _run(run_round, rounds, listeners, seconds):
    total = done = 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or done < 4:
        chosen = next(rounds)
        run_round(chosen)
        commands = sum(counted for _, _, counted in chosen)
        for listener in listeners:
            listener.read(commands)
        total += commands
        done += 1
    return total

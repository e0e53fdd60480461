"""Server CPU for a workload, through each way in."""

import random
import tempfile
import time
from pathlib import Path

import hiredis
import trustme
from load import Pipe, connect, fill
from workloads import SCRIPTS

from support.processes import HOST, free_port

WAYS = ("tcp", "resp3", "unix", "tls", "relayed", "multi", "lua", "redis-py")
_CLIENTS = 16
_PIPELINE = 16
_CALL_SCRIPT = "return redis.call(unpack(ARGV))"


def _expand(commands, number, value):
    return [
        tuple(value if word == "@" else word.replace("#", str(number)) for word in command.split())
        for command in commands.split(";")
    ]


def _flags_for(way, folder):
    if way == "unix":
        path = str(Path(folder, "socket"))
        return ("--unixsocket", path), path
    if way == "tls":
        pem = Path(folder, "server.pem")
        trustme.CA().issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
        port = free_port()
        files = ("--tls-cert-file", pem, "--tls-key-file", pem)
        return ("--tls-port", port, "--tls-auth-clients", "no", *files), (HOST, port)
    return (), None


def _open(server, way, address):
    pipe = Pipe(address or (HOST, server.port), tls=way == "tls")
    if way in ("resp3", "relayed"):
        pipe("HELLO", 3)
    if way == "relayed":
        pipe("CLIENT", "TRACKING", "ON", "OPTIN")  # it tracks nothing, but keeps it in the proxy
    return pipe


def _batches(workload, way, value, call_sha):
    rng = random.Random(1)
    size = _PIPELINE if workload.value_size < 100_000 else 1
    for _ in range(4000 if size > 1 else 40):
        batch = []
        while len(batch) < size:
            batch += _expand(workload.commands, rng.randrange(workload.spread), value)
        counted = len(batch)
        if way == "multi":
            batch = [("MULTI",), *batch, ("EXEC",)]
        elif way == "lua":
            batch = [("EVALSHA", call_sha, 0, *words) for words in batch]
        yield batch, b"".join(map(hiredis.pack_command, batch)), counted


def cpu_per_command(contender, workload, seconds, way="tcp"):
    """In microseconds."""
    value = random.Random(0).randbytes(workload.value_size)
    with tempfile.TemporaryDirectory() as folder:
        flags, address = _flags_for(way, folder)
        with contender.running(*flags) as server:
            admin = connect(server)
            *_, call_sha = [admin("SCRIPT", "LOAD", body) for body in (*SCRIPTS, _CALL_SCRIPT)]
            if workload.setup:
                numbers = range(workload.spread)
                fill(server, (_expand(workload.setup, number, value)[0] for number in numbers))
            batches = list(_batches(workload, way, value, call_sha))
            listeners = [connect(server) for _ in range(workload.subscribers)]
            for listener in listeners:
                listener("SUBSCRIBE", "news")
            if way == "redis-py":
                run_round = _round_through_redis_py(server.client())
            else:
                run_round = _round_through([_open(server, way, address) for _ in range(_CLIENTS)])
            _run(run_round, batches, listeners, seconds / 4)
            before = server.cpu_seconds()
            commands = _run(run_round, batches, listeners, seconds)
            return (server.cpu_seconds() - before) / commands * 1e6


def _round_through(pipes):
    def run_round(batches):
        for pipe, (_, encoded, _) in zip(pipes, batches, strict=True):
            pipe.socket.sendall(encoded)
        for pipe, (commands, _, _) in zip(pipes, batches, strict=True):
            pipe.read(len(commands))

    return run_round


def _round_through_redis_py(client):
    def run_round(batches):
        for commands, _, _ in batches:
            for words in commands:
                client.execute_command(*words)

    return run_round


def _run(run_round, batches, listeners, seconds):
    total = rounds = 0
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline or rounds < 4:
        chosen = [batches[(rounds * _CLIENTS + at) % len(batches)] for at in range(_CLIENTS)]
        run_round(chosen)
        commands = sum(counted for _, _, counted in chosen)
        for listener in listeners:
            listener.read(commands)
        total += commands
        rounds += 1
    return total

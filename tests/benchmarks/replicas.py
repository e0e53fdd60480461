"""A master and one replica of the same kind."""

import contextlib
import statistics
import time

from load import connect, fill, requests_per_second, small_strings, start_redis_benchmark
from scenarios import MILLION

from support.processes import HOST, wait_until
from support.resp import encode

_PROMPT = ("--repl-diskless-sync-delay", 0, "--client-output-buffer-limit", "replica 0 0 0")


def _follow(replica, master):
    """Returns the seconds until the link is up. It asks seldom, since INFO has a cost."""
    with contextlib.closing(connect(replica)) as pipe:
        began = time.perf_counter()
        pipe("REPLICAOF", HOST, master.port)
        while pipe("ROLE")[3] != b"connected":
            time.sleep(0.02)
        return time.perf_counter() - began


@contextlib.contextmanager
def _pair(contender, keys, linked=True):
    with contender.running(*_PROMPT) as master, contender.running() as replica:
        fill(master, small_strings(keys))
        if linked:
            _follow(replica, master)
            wait_until(lambda: connect(master)("WAIT", 1, 100))
        yield master, replica


def cpu_per_set(contender, side):
    requests = 1_500_000
    with _pair(contender, 100_000) as servers:
        master, measured = servers[0], servers[side == "replica"]
        before = measured.cpu_seconds()
        requests_per_second(start_redis_benchmark(master, "set", requests, 16))
        pipe = connect(master)
        pipe("SET", "last", 1), pipe("WAIT", 1, 0)
        return (measured.cpu_seconds() - before) / requests * 1e6


def full_sync_seconds(contender):
    with _pair(contender, 2 * MILLION, linked=False) as (master, replica):
        return _follow(replica, master)


def full_sync_peak(contender):
    """The master's memory over what it was, while its keys are overwritten at full speed."""
    keys = 2 * MILLION
    with _pair(contender, keys, linked=False) as (master, replica):
        before = peak = master.memory()
        writes = start_redis_benchmark(master, "set", 100 * MILLION, 16, keys=keys)
        try:
            pipe = connect(replica)
            pipe("REPLICAOF", HOST, master.port)
            while pipe("ROLE")[3] != b"connected":
                peak = max(peak, master.memory())
                time.sleep(0.02)
        finally:
            writes.kill()
            writes.communicate()
        return peak / before


def wait_round_trip(contender):
    with _pair(contender, 1000) as (master, _):
        pipe, request = connect(master), encode("SET", "key", "value") + encode("WAIT", 1, 0)
        times = []
        for _ in range(3000):
            began = time.perf_counter()
            pipe.socket.sendall(request)
            pipe.read(2)
            times.append(time.perf_counter() - began)
        return statistics.median(times) * 1e6

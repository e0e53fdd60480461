"""Compares a cache's hit rate with Redis's, on one skewed trace and with as many keys.

Run from tests/, with redis-server on PATH: python -m benchmarks.hit_rate
"""

import itertools
import random
import tempfile
import time
from pathlib import Path

from support.local import LocalServer
from support.processes import real_redis

UNIVERSE = 100_000
SKEW = 0.9
CAPACITY = 10_000
BATCH = 20
BATCHES = 10_000
PER_SECOND = 500  # batches; LRU clocks count whole seconds, so both caches get one pace
VALUE = b"x" * 100


def make_trace():
    weights = list(itertools.accumulate(rank**-SKEW for rank in range(1, UNIVERSE + 1)))
    keys = [b"key:%06d" % number for number in range(UNIVERSE)]
    rng = random.Random(1)
    return [rng.choices(keys, cum_weights=weights, k=BATCH) for _ in range(BATCHES)]


def play(run, wait_for, trace):
    """The hit rate over the second half of the trace."""
    hits = []
    for number, keys in enumerate(trace):
        wait_for(number / PER_SECOND)
        missed = [key for key, value in zip(keys, run("MGET", *keys), strict=True) if not value]
        if missed:
            run("MSET", *[word for key in missed for word in (key, VALUE)])
        hits.append(1 - len(missed) / BATCH)
    later = hits[len(hits) // 2 :]
    return sum(later) / len(later)


def fill(run, count):
    for number in range(count):
        run("SET", b"old:%06d" % number, VALUE)


def measure_redis(policy, trace):
    with tempfile.TemporaryDirectory() as directory:
        server = real_redis(Path(directory, "data"), "--maxmemory-policy", policy).start()
        try:
            client = server.client()
            run = client.execute_command
            fill(run, CAPACITY)
            client.config_set("maxmemory", client.info("memory")["used_memory"])
            start = time.monotonic()
            rate = play(run, lambda due: time.sleep(max(start + due - time.monotonic(), 0)), trace)
            return rate, client.dbsize()
        finally:
            server.kill()


def measure_shardkv(policy, trace, capacity):
    local = LocalServer(maxmemory_policy=policy, compression=False)
    local.keyspace.journal.enabled = False
    run = local.client()
    fill(run, capacity)
    local.configure(maxmemory=local.keyspace.footprint())
    return play(run, lambda _: local.advance(1000 // PER_SECOND), trace), run("DBSIZE")


if __name__ == "__main__":
    trace = make_trace()
    for policy in ("allkeys-lru", "allkeys-lfu"):
        theirs, their_keys = measure_redis(policy, trace)
        ours, our_keys = measure_shardkv(policy, trace, their_keys)
        print(f"{policy}: Redis {theirs:.2%} ({their_keys} keys), shardkv {ours:.2%} ({our_keys})")

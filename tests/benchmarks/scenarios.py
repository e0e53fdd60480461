"""Whole-server measurements. Each gives a cost for one contender: less is better."""

import random
import statistics
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

from load import (
    Pipe,
    connect,
    fill,
    requests_per_second,
    small_strings,
    start_redis_benchmark,
)

from support.mixed import mixed_keys
from support.processes import HOST, SHARDKV, wait_until
from support.resp import encode

MILLION = 1_000_000
_SETTLING = 12  # seconds; jemalloc takes ten to return free pages
WITH_LOG = ("--appendonly", "yes", "--auto-aof-rewrite-percentage", "0")


def _seconds(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def _persistence(server, field):
    return server.client().info("persistence")[field]


def cpu_per_request(contender, test, pipeline, keys=300_000):
    requests = {1: 150_000, 16: 1_500_000, 128: 3_000_000}[pipeline]
    with contender.running() as server:
        fill(server, small_strings(keys))
        before = server.cpu_seconds()
        requests_per_second(start_redis_benchmark(server, test, requests, pipeline, keys=keys))
        return (server.cpu_seconds() - before) / requests * 1e6


def two_dbs_logged(contender):
    """Wall microseconds a SET."""
    requests = 2 * MILLION
    with contender.running(*WITH_LOG) as server:

        def write_both():
            runs = [start_redis_benchmark(server, "set", requests, 128, 8, db=db) for db in (0, 1)]
            for run in runs:
                requests_per_second(run)

        return _seconds(write_both) / (2 * requests) * 1e6


def round_trip(contender):
    with contender.running() as server:
        return 1e6 / requests_per_second(start_redis_benchmark(server, "get", 50_000, 1, clients=1))


def short_connection(contender):
    def visit():
        pipe = connect(server, db=1)
        pipe("GET", "key")
        pipe.close()

    with contender.running() as server:
        return statistics.median(_seconds(visit) for _ in range(3000)) * 1e6


def cpu_per_visit(contender, db, visits=4000):
    """A connection that lasts for one web request, as PHP's do."""
    with contender.running() as server:
        before = server.cpu_seconds()
        for number in range(visits):
            pipe = Pipe((HOST, server.port))
            pipe("SELECT", db)
            pipe("GET", f"session:{number % 100}")
            pipe("HGETALL", "settings")
            pipe("INCR", "visits")
            pipe("SET", f"session:{number % 100}", "state" * 40, "EX", 1440)
            pipe.close()
        return (server.cpu_seconds() - before) / visits * 1e6


def cpu_per_move(contender, keys=5000):
    """A command's share of SET and MOVE, from one client that waits for each reply."""
    with contender.running() as server:
        pipe = connect(server)
        before = server.cpu_seconds()
        for number in range(keys):
            pipe("SET", f"key:{number}", "value")
            pipe("MOVE", f"key:{number}", 1)
        return (server.cpu_seconds() - before) / (2 * keys) * 1e6


def cpu_per_wakeup(contender, workers=16, rounds=500):
    """For a job that is pushed to a consumer who is already waiting."""
    with contender.running() as server:
        producer, consumers = connect(server), [connect(server) for _ in range(workers)]
        pushes = encode("LPUSH", "queue", "job") * workers
        before = server.cpu_seconds()
        for _ in range(rounds):
            for consumer in consumers:
                consumer.socket.sendall(encode("BRPOP", "queue", 5))
            producer("EXISTS", "queue")  # by its reply, the pops have been read
            producer.socket.sendall(pushes)
            producer.read(workers)
            for consumer in consumers:
                consumer.read(1)
        return (server.cpu_seconds() - before) / (rounds * workers) * 1e6


def small_hashes(count):
    for number in range(count):
        fields = (b"name", b"user%d" % number, b"visits", number % 1000, b"plan", b"free")
        yield (b"HSET", b"key:%012d" % number, *fields)


def bytes_per_item(contender, commands, count):
    with contender.running() as server:
        fill(server, small_strings(1000), db=2)
        before = server.memory()
        fill(server, commands(count))
        return (server.memory() - before) / count


def bytes_after_churn(contender):
    """Once every key has been replaced four times, with values of other sizes in between."""
    rng = random.Random(0)
    with contender.running() as server:
        before = server.memory()
        fill(server, small_strings(MILLION))
        for turn, size in enumerate((100, 8, 400, 32)):
            for first in range(turn * MILLION, (turn + 1) * MILLION, 5000):
                old = (key for _, key, _ in small_strings(5000, first=first))
                new = (key for _, key, _ in small_strings(5000, first=first + MILLION))
                fill(server, [(b"DEL", *old), *((b"SET", key, rng.randbytes(size)) for key in new)])
        time.sleep(_SETTLING)
        return (server.memory() - before) / MILLION


def bytes_after_thinning(contender):
    """Of a key that is left, when nine in ten have been deleted."""
    with contender.running() as server:
        before = server.memory()
        fill(server, small_strings(3 * MILLION))
        keys = enumerate(small_strings(3 * MILLION))
        fill(server, ((b"DEL", key) for number, (_, key, _) in keys if number % 10))
        time.sleep(_SETTLING)
        return (server.memory() - before) / (0.3 * MILLION)


def memory_after_thinning_mixed(contender):
    """Megabytes above an empty server's, when one key in twenty is left of all types and sizes."""
    with contender.running() as server:
        empty = server.memory()
        commands = list(mixed_keys(40_000))
        fill(server, commands)
        keys = list(dict.fromkeys(words[1] for words in commands))
        fill(server, ((b"DEL", key) for key in random.Random(0).sample(keys, len(keys) * 19 // 20)))
        time.sleep(_SETTLING)
        return (server.memory() - empty) / 1e6


def stream_entries(count):
    for number in range(count):
        yield (b"XADD", b"readings", b"*", b"sensor", b"s%d" % (number % 100), b"value", number)


def _filled(server, count, commands=small_strings):
    for db in (0, 1):
        fill(server, commands(count // 2), db)
    return server


def start_seconds(contender, from_log, commands=small_strings, count=3 * MILLION):
    with contender.running(*(WITH_LOG if from_log else ())) as server:
        _filled(server, count, commands)
        if not from_log:
            connect(server)("SAVE")
        server.stop()
        return _seconds(server.start)


def import_seconds(contender, writer):
    """The file is one that all can read, which Redis 8's is not."""
    with writer.running() as source, contender.running() as server:
        server.stop()
        with tempfile.TemporaryDirectory() as folder:
            _download(_filled(source, MILLION), Path(folder, "dump.rdb"))
            return _seconds(lambda: server.start("--dir", folder))


def _download(server, path):
    argv = ["redis-cli", "-p", str(server.port), "--rdb", path]
    subprocess.run(argv, check=True, capture_output=True)


def save_seconds(contender):
    with contender.running() as server:
        pipe = connect(_filled(server, 3 * MILLION))
        return _seconds(lambda: pipe("SAVE"))


def rewrite_seconds(contender):
    with contender.running(*WITH_LOG) as server:
        pipe = connect(_filled(server, 3 * MILLION))

        def rewrite():
            pipe("BGREWRITEAOF")
            wait_until(lambda: b"aof_rewrite_in_progress:0" in pipe("INFO", "persistence"))

        return _seconds(rewrite)


def backup_seconds(contender):
    with contender.running("--repl-diskless-sync-delay", "0") as server:
        _filled(server, MILLION)
        return _seconds(lambda: _download(server, server.directory / "backup"))


def restore_seconds(contender):
    """Redis cannot restore one db, so its figure is for reloading the same file, blocked."""
    with contender.running("--enable-debug-command", "yes") as server:
        fill(server, small_strings(MILLION))
        pipe, file = connect(server), server.directory / "backup"
        if contender.name != "shardkv":
            pipe("SAVE")
            return _seconds(lambda: pipe("DEBUG", "RELOAD", "NOSAVE"))
        tool = partial(subprocess.run, check=True, capture_output=True)
        where = ["-p", str(server.port), "--db", "0", file]
        tool([*SHARDKV, "backup", *where])
        return _seconds(lambda: tool([*SHARDKV, "restore", "--replace", *where]))


def save_peak(contender):
    """The most memory during a BGSAVE under writes, over what the data took before it."""
    keys, size, rng = 1_300_000, 100, random.Random(0)
    with contender.running() as server:
        empty = server.memory()
        fill(server, ((b"SET", b"key:%012d" % n, rng.randbytes(size)) for n in range(keys)))
        peak = full = server.memory()
        writes = start_redis_benchmark(server, "set", 500 * MILLION, 16, 8, keys, size=size)
        try:
            connect(server)("BGSAVE")
            while _persistence(server, "rdb_bgsave_in_progress"):
                peak = max(peak, server.memory())
                time.sleep(0.05)
        finally:
            writes.kill()
            writes.communicate()
        return (peak - empty) / (full - empty)


def reclaim_seconds(contender, patience=15):
    with contender.running() as server:
        fill(server, small_strings(500_000, b"EX", 100_000))
        due = time.time() + 2
        fill(server, small_strings(100_000, b"PXAT", int(due * 1000), first=500_000))
        pipe = connect(server)
        time.sleep(due - time.time())
        while pipe("DBSIZE") > 500_000 and time.time() < due + patience:
            time.sleep(0.005)
        return time.time() - due


def cpu_at_memory_limit(contender):
    with contender.running("--maxmemory", "32mb", "--maxmemory-policy", "allkeys-lru") as server:
        fill(server, small_strings(MILLION))
        before = server.cpu_seconds()
        fill(server, small_strings(MILLION, first=MILLION))
        return server.cpu_seconds() - before


def memory_after_flush(contender):
    """Megabytes above an empty server's, three seconds after FLUSHALL."""
    with contender.running() as server:
        empty = server.memory()
        connect(_filled(server, 3 * MILLION))("FLUSHALL")
        time.sleep(3)
        return max(server.memory() - empty, 0) / 1e6


def idle_cpu(contender):
    with contender.running() as server:
        before = server.cpu_seconds()
        time.sleep(3)
        return (server.cpu_seconds() - before) / 3 * 100


def idle_memory(contender):
    with contender.running() as server:
        return max(server.memory_by_process()) / 1e6

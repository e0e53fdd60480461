"""What is measured, in the order of the report."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pauses
import real_values
import replicas
import scenarios as s
import starts
from applications import APPLICATIONS, cpu_per_job
from contenders import Contender
from families import WAYS, cpu_per_command
from load import small_strings
from workloads import MOVE_ACROSS_WORKERS, WAYS_IN, WORKLOADS


@dataclass(frozen=True)
class Row:
    group: str
    name: str
    unit: str
    measure: Callable
    what_is_missing: Callable = lambda: None  # If it says anything, the row is skipped.
    rival: Contender | None = None  # In place of the other servers.


def _members(command, *before):
    return lambda count: ((command, b"one", *before, b"member:%09d" % n) for n in range(count))


def _fields(count):
    return ((b"HSET", b"one", key, value) for _, key, value in small_strings(count))


def _scored(count):
    return ((b"ZADD", b"one", n * 7919 % count, b"member:%09d" % n) for n in range(count))


def _entries(count):
    return ((b"XADD", b"one", b"*", b"event", b"done", b"job", n) for n in range(count))


def _pause_rows(group, millions):
    for work in pauses.WORK:
        measure = partial(pauses.longest_pause, keys=millions * s.MILLION, prepare=work)
        yield Row(
            group, f"Longest pause in {work.__name__}, {millions} million keys", "ms", measure
        )


def _start_rows():
    for name, commands, millions in [
        ("keys", small_strings, 3),
        ("varied keys", starts.varied_strings, 3),
        ("stream entries", s.stream_entries, 3),
        ("items of long lists", starts.long_lists, 6),
        ("small hashes", starts.small_hashes, 1),
        ("small sets", starts.small_sets, 1),
        ("small sorted sets", starts.small_sorted_sets, 1),
        ("small lists", starts.small_lists, 1),
    ]:
        count = millions * s.MILLION
        measure = partial(s.start_seconds, from_log=False, commands=commands, count=count)
        yield Row("start", f"{millions} million {name}", "s", measure)


def _compression_rows(shardkv):
    for name, measure, what_is_missing in real_values.sizes():
        yield Row("compression", name, "bytes", measure, what_is_missing)
    cached = real_values.limit_per_cached_key
    yield Row("compression", "JSON record in a cache at maxmemory", "bytes", cached)
    yield Row("compression", "Longest pause while compressing", "ms", real_values.longest_pause)
    start = ("Start, 96 MB of JSON records", "s", real_values.start_seconds)
    yield Row("compression", *start)
    plain = Contender("compression no", (*shardkv.program, "--compression", "no"))
    for name, measure in real_values.loads():
        yield Row("compression's cost", name, "µs CPU", measure, rival=plain)
    yield Row("compression's cost", *start, rival=plain)


def all_rows(shardkv, seconds):
    for pipeline in (128, 16, 1):
        for test in ("get", "set"):
            measure = partial(s.cpu_per_request, test=test, pipeline=pipeline)
            yield Row("speed", f"{test.upper()}, pipeline {pipeline}", "µs CPU", measure)
    yield Row("speed", "SET on two dbs, AOF on", "µs", s.two_dbs_logged)
    yield Row("speed", "One client's round trip", "µs", s.round_trip)
    yield Row("speed", "Connect, SELECT, GET, close", "µs", s.short_connection)
    for db in (0, 1):
        name = f"Connect, SELECT {db}, four commands, close"
        yield Row("speed", name, "µs CPU", partial(s.cpu_per_visit, db=db))
    yield Row("speed", "LPUSH to a waiting BRPOP", "µs CPU", s.cpu_per_wakeup)
    yield Row("speed", "SET at maxmemory", "µs CPU", s.cpu_at_memory_limit)
    yield Row("speed", MOVE_ACROSS_WORKERS.name, "µs CPU", s.cpu_per_move)

    shapes = {
        "String, 16 + 32 bytes": small_strings,
        "The same with a TTL": lambda count: small_strings(count, b"EX", 100_000),
        "Hash of 3 fields": s.small_hashes,
        "Field of a large hash": _fields,
        "Item of a long list": _members(b"RPUSH"),
        "Member of a large set": _members(b"SADD"),
        "Member of a large sorted set": _scored,
        "Entry of a stream": _entries,
    }
    for name, commands in shapes.items():
        measure = partial(s.bytes_per_item, commands=commands, count=s.MILLION)
        yield Row("memory", name, "bytes", measure)
    yield Row("memory", "String, after churn", "bytes", s.bytes_after_churn)
    yield Row("memory", "String, after deleting nine in ten", "bytes", s.bytes_after_thinning)
    yield Row("memory", "Mixed types, after deleting 19 in 20", "MB", s.memory_after_thinning_mixed)
    yield Row("memory", "Peak in BGSAVE under writes", "x data", s.save_peak)
    yield Row("memory", "Left after FLUSHALL of 3 million keys", "MB", s.memory_after_flush)
    yield Row("memory", "Largest process when idle", "MB", s.idle_memory)

    yield from _compression_rows(shardkv)

    yield from _start_rows()

    yield Row("background", "p99 of GET beside KEYS on another db", "ms", pauses.neighbour_p99)
    yield Row("background", "Reclaim 100,000 of 600,000 keys", "s", s.reclaim_seconds)
    yield Row("background", "Replay 3 million SETs", "s", partial(s.start_seconds, from_log=True))
    yield Row("background", "Import 1 million keys", "s", partial(s.import_seconds, writer=shardkv))
    yield Row("background", "SAVE, 3 million keys", "s", s.save_seconds)
    yield Row("background", "Rewrite, 3 million keys", "s", s.rewrite_seconds)
    yield Row("background", "Backup, 1 million keys", "s", s.backup_seconds)
    yield Row("background", "Restore, 1 million keys", "s", s.restore_seconds)
    yield from _pause_rows("background", 2)
    yield Row("background", "CPU when idle", "% of a core", s.idle_cpu)

    for side in ("master", "replica"):
        measure = partial(replicas.cpu_per_set, side=side)
        yield Row("replication", f"SET, pipeline 16, on the {side}", "µs CPU", measure)
    yield Row("replication", "Full sync, 2 million keys", "s", replicas.full_sync_seconds)
    yield Row(
        "replication", "Peak in a full sync under writes", "x before", replicas.full_sync_peak
    )
    yield Row("replication", "SET and WAIT 1, round trip", "µs", replicas.wait_round_trip)

    for application in APPLICATIONS:
        measure = partial(cpu_per_job, application=application)
        yield Row("applications", application.name, "µs CPU", measure, application.what_is_missing)

    for workload in WORKLOADS:
        measure = partial(cpu_per_command, workload=workload, seconds=seconds)
        yield Row("families", workload.name, "µs CPU", measure)
    for way in WAYS:
        measure = partial(cpu_per_command, workload=WAYS_IN, seconds=seconds, way=way)
        yield Row("ways", f"{WAYS_IN.name}: {way}", "µs CPU", measure)

    keys = 20 * s.MILLION
    size = partial(s.bytes_per_item, commands=small_strings, count=keys)
    yield Row("scale", "String, among 20 million", "bytes", size)
    speed = partial(s.cpu_per_request, test="get", pipeline=128, keys=keys)
    yield Row("scale", "GET among 20 million, pipeline 128", "µs CPU", speed)
    yield from _pause_rows("scale", 20)

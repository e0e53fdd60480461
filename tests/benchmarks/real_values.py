"""Values like those that applications store: their memory, and what compressing them costs."""

import gzip
import itertools
import random
import re
import subprocess
import time
from functools import cache, partial
from pathlib import Path

import hiredis
import pauses
from load import connect, fill, small_strings

from support import realistic

_DATA_SIZE = 48 << 20  # Enough that a process's own growth hardly counts.
_PATIENCE = 15  # seconds
_CALM = 5  # Memory has settled once it has not fallen for so many seconds.
_AFTERMATH = 4  # The seconds in which values that a load has used go cold again.
_SKEW = 0.99
_WRITES = 0.2
_PACKAGE_LISTS = Path("/var/lib/apt/lists"), "*_Packages*"
_CHANGELOGS = Path("/usr/share/doc"), "*/changelog*.gz"


def _enough(values):
    """The first of these values, up to the size of a data set."""
    taken, size = [], 0
    for value in values:
        taken.append(value)
        size += len(value)
        if size > _DATA_SIZE:
            break
    return taken


@cache
def generated(kind):
    rng = random.Random(1)
    return _enough(kind(rng) for _ in itertools.count())


@cache
def package_records():
    """Every package that apt knows of, as its lists describe it."""
    text = subprocess.run(["apt-cache", "dumpavail"], capture_output=True, check=True).stdout
    return _enough(filter(None, text.split(b"\n\n")))


@cache
def changelog_entries():
    """Those of the installed packages. Packages of one source share them, and each counts once."""
    paths = sorted(path for path in Path.glob(*_CHANGELOGS) if path.exists())
    texts = dict.fromkeys(gzip.decompress(path.read_bytes()) for path in paths)
    entries = (entry for text in texts for entry in re.split(rb"\n\n(?=\S)", text))
    return _enough(dict.fromkeys(entries))


def _key(number):
    return b"key:%012d" % number


def strings(values):
    return [(b"SET", _key(number), value) for number, value in enumerate(values)]


def job_hashes(values):
    """As BullMQ keeps its jobs."""
    return [
        (b"HSET", _key(n), b"name", b"send", b"data", job, b"timestamp", 1_790_000_000_000 + 7 * n)
        for n, job in enumerate(values)
    ]


def list_items(values):
    return [(b"RPUSH", b"queue", value) for value in values]


def stream_entries(values):
    return [(b"XADD", b"queue", b"*", b"job", value) for value in values]


def _settled_memory(server):
    began = fell_at = time.monotonic()
    least = server.memory()
    while (now := time.monotonic()) < min(fell_at + _CALM, began + _PATIENCE):
        if (memory := server.memory()) < 0.99 * least:
            least, fell_at = memory, now
        time.sleep(0.25)
    return server.memory()


def bytes_per_value(contender, values, commands=strings):
    writes = commands(values())
    with contender.running() as server:
        fill(server, small_strings(1000), db=2)
        before = server.memory()
        fill(server, writes)
        return (_settled_memory(server) - before) / len(writes)


def limit_per_cached_key(contender, limit=12 << 20):
    """The limit over the keys that are held under it, right after more were written than fit."""
    writes = strings(generated(realistic.json_record))
    with contender.running("--maxmemory", limit, "--maxmemory-policy", "allkeys-lru") as server:
        fill(server, writes)
        return limit / connect(server)("DBSIZE")


@cache
def _zipf_requests(kind, count):
    """No stretch of it repeats, or the rare keys would count as busy ones."""
    values, rng = generated(kind), random.Random(2)
    numbers = rng.sample(range(len(values)), len(values))
    gets = [hiredis.pack_command((b"GET", _key(n))) for n in numbers]
    sets = [hiredis.pack_command((b"SET", _key(n), values[n - 1])) for n in numbers]
    weights = [*itertools.accumulate(rank**-_SKEW for rank in range(1, len(values) + 1))]
    ranks = rng.choices(range(len(values)), cum_weights=weights, k=count)
    return [(sets if rng.random() < _WRITES else gets)[rank] for rank in ranks]


def cpu_under_zipf(contender, kind, pipeline, is_settled=True, clients=20):
    """It includes the background work that the load leaves behind.

    Unless `is_settled`, the load follows the fill at once, so the work on the fill counts too.
    """
    requests = _zipf_requests(kind, 2_000_000 if pipeline > 1 else 300_000)
    batches = (b"".join(requests[at : at + pipeline]) for at in range(0, len(requests), pipeline))
    with contender.running() as server:
        fill(server, strings(generated(kind)))
        if is_settled:
            _settled_memory(server)
        pipes = [connect(server) for _ in range(clients)]
        before = server.cpu_seconds()
        for _ in range(len(requests) // pipeline // clients):
            for pipe in pipes:
                pipe.socket.sendall(next(batches))
            for pipe in pipes:
                pipe.read(pipeline)
        time.sleep(_AFTERMATH)
        return (server.cpu_seconds() - before) / len(requests) * 1e6


def longest_pause(contender):
    """Compression is turned on after the fill, so that all its work falls in the measurement."""

    def prepare(server, admin, keys):
        has_setting = bool(admin("CONFIG", "GET", "compression"))
        if has_setting:
            admin("CONFIG", "SET", "compression", "no")
        fill(server, strings(keys))

        def compress():
            if has_setting:
                admin("CONFIG", "SET", "compression", "yes")
            time.sleep(_PATIENCE / 2)

        return compress

    return pauses.longest_pause(contender, generated(realistic.mixed), prepare)


def start_seconds(contender):
    writes = strings(generated(realistic.json_record))
    with contender.running() as server:
        for db in (0, 1):
            fill(server, writes, db)
        connect(server)("SAVE")
        server.stop()
        began = time.perf_counter()
        server.start()
        return time.perf_counter() - began


def _lack_of(folder, pattern):
    return None if any(folder.glob(pattern)) else f"there is no {folder / pattern}"


def sizes():
    """Each row's name, its measurement, and what says why it cannot run."""
    jobs = partial(generated, realistic.queued_job)
    for name, values, commands in [
        ("JSON record", partial(generated, realistic.json_record), strings),
        ("Pickled session", partial(generated, realistic.pickled_session), strings),
        ("HTML fragment", partial(generated, realistic.html_fragment), strings),
        ("Mixed kinds in one db", partial(generated, realistic.mixed), strings),
        ("Job in a hash of its own", jobs, job_hashes),
        ("Job in a long list", jobs, list_items),
        ("Job in a long stream", jobs, stream_entries),
    ]:
        yield name, partial(bytes_per_value, values=values, commands=commands), lambda: None
    for name, values, files in [
        ("Record of a Debian package", package_records, _PACKAGE_LISTS),
        ("Entry of a Debian package's changelog", changelog_entries, _CHANGELOGS),
    ]:
        yield name, partial(bytes_per_value, values=values), partial(_lack_of, *files)


def loads():
    """Each row's name and measurement."""
    for pipeline in (16, 1):
        measure = partial(cpu_under_zipf, kind=realistic.json_record, pipeline=pipeline)
        yield f"Zipf GET and SET of JSON, pipeline {pipeline}", measure
    measure = partial(cpu_under_zipf, kind=realistic.noise, pipeline=16, is_settled=False)
    yield "Zipf GET and SET of random bytes, pipeline 16", measure

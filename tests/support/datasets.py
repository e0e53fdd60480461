"""Whole data sets: making them, looking at them, and moving them in and out of bytes."""

import hashlib
import math
from pathlib import Path

from shardkv.formats.aof.redis_manifest import manifest_files
from shardkv.formats.rdb.reader import RdbReader
from shardkv.formats.rdb.writer import RdbWriter
from shardkv.formats.source import source_of
from shardkv.persistence.replay import Replayer, replay_redis_log
from shardkv.store.snapshot import Snapshot
from support.differential import contents
from support.resp import Error

FIXTURES = Path(__file__).parent.parent / "fixtures"
YEAR_2100 = 4_102_444_800_000
KINDS = ["string", "text", "list", "set", "intset", "zset", "hash", "timed", "stream"]

_INTEGERS = [0, -1, 127, 128, -129, 4096, 2**15, -(2**23) - 1, 2**31, -(2**63), 2**63 - 1, 2**63]


def _item(rng):
    size = rng.choice([0, 1, 5, 20, 63, 64, 200])
    return rng.choice(
        [rng.choice(_INTEGERS), rng.randrange(10**6), b"007", rng.randbytes(size), b"a" * size]
    )


def commands_for(rng, kind, key, size):
    """Commands that make a value of about `size` elements."""
    items = [_item(rng) for _ in range(size)]
    names = [rng.choice([_item(rng), f"n{number}"]) for number in range(size)]
    if kind == "string":
        yield "SET", key, items[0]
    elif kind == "text":
        yield "SET", key, rng.randbytes(rng.choice([1, size])) * 300
        yield "APPEND", key, "!"
    elif kind == "list":
        yield "RPUSH", key, *items
    elif kind == "set":
        yield "SADD", key, *names
    elif kind == "intset":
        yield "SADD", key, *(rng.randrange(-(2**40), 2**40) for _ in items)
    elif kind == "zset":
        for name in names:
            yield "ZADD", key, rng.choice([1, -math.inf, 5e-324, rng.uniform(-1e9, 1e9)]), name
    elif kind == "stream":
        yield from _stream_commands(rng, key, items)
    else:
        for name, item in zip(names, items, strict=True):
            yield "HSET", key, name, item
        for name in names[::2] if kind == "timed" else []:
            yield "HPEXPIREAT", key, YEAR_2100 + rng.randrange(10**10), "FIELDS", 1, name
    if rng.random() < 0.3:
        yield "PEXPIREAT", key, YEAR_2100 + rng.randrange(1000)


def _stream_commands(rng, key, items):
    for number, item in enumerate(items, 1):
        yield "XADD", key, f"{number}-{rng.randrange(3)}", rng.choice("ab"), item
    yield "XTRIM", key, "MAXLEN", rng.choice([0, 2, 1000, 1000])
    yield "XGROUP", "CREATE", key, "readers", 0
    yield "XGROUP", "CREATECONSUMER", key, "readers", "idle"
    yield "XREADGROUP", "GROUP", "readers", "busy", "COUNT", 3, "STREAMS", key, ">"


def populate(client, rng, kinds=KINDS, dbs=(0, 1, 15), sizes=(1, 7, 600)):
    for kind in kinds:
        for size in sizes:
            client("SELECT", rng.choice(dbs))
            for command in commands_for(rng, kind, f"{kind}:{size}", size):
                assert not isinstance(reply := client(*command), Error), reply
    client("SELECT", 0)


def dataset(client):
    """Everything that a restart must keep, by db and key, in a form that every server shares."""
    found = {}
    for db in range(16):
        client("SELECT", db)
        for key, (kind, value, _) in contents(client).items():
            if kind == "set":
                value = sorted(value)
            elif kind == "zset":
                value = value[::2], [float(score) for score in value[1::2]]
            elif kind == "hash":
                value = sorted(value.items()), _field_deadlines(client, key, sorted(value))
            elif kind == "stream":
                value = value, _stream_state(client, key)
            found[db, key] = kind, value, client("PEXPIRETIME", key)
    client("SELECT", 0)
    return found


def _field_deadlines(client, key, fields):
    deadlines = client("HPEXPIRETIME", key, "FIELDS", len(fields), *fields)
    return [-1] * len(fields) if isinstance(deadlines, Error) else deadlines  # before Redis 7.4


def _stream_state(client, key):
    stream = _by_name(client("XINFO", "STREAM", key, "FULL", "COUNT", 0))
    state = [stream[b"last-generated-id"], stream[b"entries-added"]]
    for group in map(_by_name, stream[b"groups"]):
        names = [_by_name(consumer)[b"name"] for consumer in group[b"consumers"]]
        consumers = [name for name in names if name]  # ours for what Redis 8's XNACK released
        state.append([group[b"name"], group[b"last-delivered-id"], group[b"pending"], consumers])
    return state


def _by_name(reply):
    return dict(zip(reply[::2], reply[1::2], strict=True))


def digests(data):
    return {
        f"{db} {repr(key)[2:-1][:60]}": hashlib.sha256(repr((key, value)).encode()).hexdigest()[:8]
        for (db, key), value in sorted(data.items())
    }


def finish_rdb(writer, started=b""):
    data = started + b"".join(iter(writer.step, None))
    return writer.header_patch + data[len(writer.header_patch) :]


def save_rdb(server, functions=(), compress=True, checksum=True):
    snapshot = Snapshot(server.keyspace.owned)
    return finish_rdb(RdbWriter(snapshot, list(functions), compress, checksum))


def load_rdb(server, data, now=0):
    reader = RdbReader(source_of(data), Replayer(server.context).database, now)
    while reader.step():
        pass
    return reader


def load_redis_logs(server, *logs):
    replayer = Replayer(server.context)
    server.keyspace.execution.set_loading(True)
    for number, log in enumerate(logs, 1):
        for _ in replay_redis_log(source_of(log), replayer, is_last=number == len(logs)):
            pass
    server.keyspace.execution.set_loading(False)
    return replayer


def redis_files(path):
    """The content of an RDB file, or of each log in a directory that Redis left."""
    if path.is_file():
        return [path.read_bytes()]
    folder = path / "appendonlydir"
    if not folder.exists():
        return [(path / "appendonly.aof").read_bytes()]
    names = manifest_files((folder / "appendonly.aof.manifest").read_bytes())
    return [(folder / name).read_bytes() for name in names]

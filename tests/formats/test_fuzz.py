"""Damaged input that passes its checksum is refused, or gives values that work."""

import contextlib
import itertools
import random

import pytest

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.checksum import checksum_bytes, crc64
from support.datasets import FIXTURES, dataset, load_rdb, load_redis_logs, populate, save_rdb
from support.local import LocalServer
from support.resp import Error

SMALL = 400


def mutate(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 4])):
        at = rng.randrange(len(data) + 1)
        start = rng.randrange(len(data) + 1)
        odd = rng.choice([b"\0", b"\xff" * 8, b"\x80\x7f\xff\xff\xff", b"\x81", b"\xc3", b"\xf0"])
        patch = rng.choice([rng.randbytes(1), rng.randbytes(1), odd, data[start : start + 6], b""])
        data[at : at + rng.choice([len(patch), len(patch), len(patch), 0, 1])] = patch
    return bytes(data)


def assert_sound(server):
    data = dataset(server.client())
    for kind, value, _ in data.values():
        assert "Error(" not in repr(value) or kind == "string"
        if kind == "zset":
            assert value[0] and value[1] == sorted(value[1]) and len(set(value[0])) == len(value[0])
    twin = LocalServer()
    load_rdb(twin, save_rdb(server))
    assert dataset(twin.client()) == data


def values_in(path):
    """Each small value of an RDB file as its writer encoded it, with the type's number first."""
    data = path.read_bytes()
    server = LocalServer()
    load_rdb(server, data)
    keys = [bytes([len(key)]) + key for _, key in dataset(server.client()) if 3 < len(key) < 20]
    spans = sorted((data.index(key), len(key)) for key in keys if key in data)
    for (at, size), (end, _) in itertools.pairwise(spans):
        if end - at < SMALL:
            yield data[at - 1 : at] + data[at + size : end - 1]


@pytest.mark.parametrize(
    ("writer", "version"), [("redis-6.2.6", 9), ("redis-8.8.0", 14), ("valkey-9.1.0", 80)]
)
def test_restore(writer, version):
    rng = random.Random(version)
    values = list(values_in(FIXTURES / writer / "dump.rdb"))
    outcomes = set()
    for _ in range(15):
        server = LocalServer()
        client = server.client()
        for number in range(100):
            payload = mutate(rng, rng.choice(values)) + version.to_bytes(2, "little")
            outcomes.add(client("RESTORE", number, 0, payload + checksum_bytes(crc64(payload))))
        assert_sound(server)
    assert outcomes == {"OK", Error("ERR Bad data format")}


@pytest.mark.parametrize("form", ["rdb", "log"])
def test_files(local, r, form, caplog):
    rng = random.Random(1)
    populate(r, rng, sizes=[3])
    data = save_rdb(local, checksum=False) if form == "rdb" else local.keyspace.journal.take()
    accepted = 0
    for _ in range(200):
        server = LocalServer()
        with contextlib.suppress(FormatError):
            load_redis_logs(server, mutate(rng, data))
            accepted += 1
        server.keyspace.execution.set_loading(False)
        assert_sound(server)
    assert 0 < accepted < 200
    assert not caplog.records

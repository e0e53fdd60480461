import random
import shutil
import subprocess
import tracemalloc

import pytest

from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.reader import RdbReader
from shardkv.formats.rdb.writer import RdbWriter, join_rdbs
from shardkv.formats.source import Source, source_of
from shardkv.store.snapshot import Snapshot
from support.datasets import (
    FIXTURES,
    KINDS,
    commands_for,
    dataset,
    finish_rdb,
    load_rdb,
    populate,
    save_rdb,
)
from support.local import START, LocalServer

LIBRARY = b"#!lua name=one\nredis.register_function('one', function() return 1 end)"


def loaded(data):
    server = LocalServer()
    load_rdb(server, data)
    return dataset(server.client())


def unchecked(body, header=b"REDIS0011"):
    return header + body + b"\xff" + bytes(8)


@pytest.mark.parametrize("seed", range(4))
def test_every_type_survives_a_round_trip(local, r, seed):
    populate(r, random.Random(seed))
    data = save_rdb(local, [LIBRARY], compress=seed % 2 == 0, checksum=seed < 3)
    twin = LocalServer()
    reader = load_rdb(twin, data)
    assert dataset(twin.client()) == dataset(r)
    assert (reader.keys, reader.functions) == (len(dataset(r)), [LIBRARY])


def test_the_version_rises_only_for_field_deadlines(local, r):
    r("HSET h f v")
    assert save_rdb(local).startswith(b"REDIS0011")
    r("HEXPIRE h 100 FIELDS 1 f")
    assert save_rdb(local).startswith(b"REDIS0012")


def test_a_file_is_the_instant_of_its_snapshot(local, r):
    rng = random.Random(1)
    populate(r, rng, dbs=[0])
    before = dataset(r)
    writer = RdbWriter(Snapshot(local.keyspace.owned), [], True, True)
    started = b""
    for kind in KINDS:
        started += writer.step() or b""
        for command in commands_for(rng, kind, f"{kind}:600", 20):
            r(*command)
        r("DEL", f"{kind}:7")
    assert loaded(finish_rdb(writer, started)) == before != dataset(r)
    assert writer.keys == len(before)


@pytest.mark.parametrize("compressible", [0, 100_000, 3_000_000])
def test_long_strings_come_in_slices(local, r, compressible):
    long = bytes(compressible) + random.Random(1).randbytes(3_000_000 - compressible)
    r("SET", "string", long)
    r("RPUSH", "list", "short", long, *[long[-30_000:]] * 100)
    pieces = list(iter(RdbWriter(Snapshot(local.keyspace.owned), [], True, True).step, None))
    assert max(map(len, pieces)) < 400_000
    assert loaded(b"".join(pieces)) == dataset(r)


def test_input_may_arrive_a_few_bytes_at_a_time(local, r):
    populate(r, random.Random(1), sizes=[7])
    data = save_rdb(local)
    pieces = (data[at : at + 1] for at in range(len(data)))
    twin = LocalServer()
    reader = RdbReader(Source(lambda _: next(pieces), len(data)), twin.keyspace.database, 0)
    while reader.step():
        pass
    assert dataset(twin.client()) == dataset(r)


def test_due_keys_and_unwanted_dbs_are_left_out(local, r):
    for command in ["SET due v PX 5", "SET later v PX 50", "SELECT 1", "RPUSH other v"]:
        r(command)
    twin = LocalServer()
    wanted = {0: twin.keyspace.database(0)}
    reader = RdbReader(source_of(save_rdb(local)), wanted.get, START + 10)
    while reader.step():
        pass
    assert (reader.keys, reader.expired) == (1, 1)
    assert list(dataset(twin.client())) == [(0, b"later")]


@pytest.mark.parametrize(
    "path",
    sorted(set(FIXTURES.glob("*/*.rdb")) - {FIXTURES / "redis-8.8.0/array.rdb"}),
    ids=lambda path: str(path.relative_to(FIXTURES)),
)
def test_every_form_of_value_can_be_passed_over(path):
    source = source_of(path.read_bytes())
    reader = RdbReader(source, lambda db: None, 0)
    while reader.step():
        pass
    assert (reader.keys, source.remaining()) == (0, 0)


def test_a_db_that_is_passed_over_takes_no_memory(local, r):
    populate(r, random.Random(1), sizes=[1], dbs=[0])
    r("SADD", "set", *range(60_000))
    r("ZADD", "zset", *range(60_000))
    source = source_of(save_rdb(local))
    reader = RdbReader(source, lambda db: None, 0)
    tracemalloc.start()
    while reader.step():
        pass
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 800_000  # the source's buffers


def test_any_cut_or_changed_byte_is_refused(local, r):
    populate(r, random.Random(2), sizes=[2])
    data = save_rdb(local)
    for at in range(0, len(data), 5):
        for damaged in data[:at], data[:at] + bytes([data[at] ^ 0x10]) + data[at + 1 :]:
            with pytest.raises(FormatError):
                load_rdb(LocalServer(), damaged)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"not a file of ours", "does not start as an RDB file"),
        (unchecked(b"", b"REDIS0015"), "version 15, which is newer"),
        (unchecked(b"", b"VALKEY081"), "version 81, which is newer"),
        (b"REDIS0011\xff12345678", "checksum mismatch at byte 10"),
        (unchecked(b"\x00\x01k\x81\x7f" + bytes(7)), "truncated"),
        (unchecked(b"\x00\x01k\xc3\x02\x80\x7f\xff\xff\xff\x00a"), "impossible length"),
        (unchecked(b"\x00\x01k\x01v" * 2), "the key 'k' occurs twice"),
        (unchecked(b"\x40\x01k\x01v"), "unknown value type 64"),
        (unchecked(b"\x07\x01k\x81\x45\xe2\x52\x38\xdf\x91\x2c\x03"), "module type ReJSON-RL"),
        (unchecked(b"\xf7\x81\x45\xe2\x52\x38\xdf\x91\x2c\x03"), "module type ReJSON-RL"),
        (unchecked(b"\xfe\x10\x00\x01k\x01v"), "db 16, but `databases` is 16"),
    ],
)
def test_a_refusal_names_its_cause(local, data, cause):
    with pytest.raises(FormatError, match=cause):
        load_rdb(local, data)


def test_an_absurd_size_hint_and_an_empty_collection_are_ignored(local):
    hint = b"\xfe\x00\xfb\x81\x0f" + bytes(8)
    assert load_rdb(local, unchecked(hint + b"\x02\x01s\x00\x00\x01k\x01v")).keys == 1


def test_forms_from_before_redis_4_load(local, r):
    zipmap = b"\x09\x01h\x08\x01\x01f\x01\x01v?\xff"
    scores = b"\x03\x01z\x02\x01a\x031.5\x01b\xfe"
    load_rdb(local, b"REDIS0003" + zipmap + b"\xfd\x00\x00\x00\x7f" + scores + b"\xff")
    assert r("HGETALL h") == [b"f", b"v"]
    assert r("ZRANGE z 0 -1 WITHSCORES") == [b"a", b"1.5", b"b", b"inf"]
    assert r("EXPIRETIME z") == 0x7F000000


def shards(kinds=KINDS):
    servers = [LocalServer(), LocalServer(), LocalServer()]
    populate(servers[0].client(), random.Random(1), ["string", "list"], dbs=[0, 2])
    populate(servers[1].client(), random.Random(2), kinds, dbs=[1, 3])
    data = dataset(servers[0].client()) | dataset(servers[1].client())
    return [save_rdb(server, [LIBRARY]) for server in servers], data


def test_joined_shards_are_one_file_of_the_promised_size():
    files, expected = shards()
    joined = join_rdbs([source_of(data) for data in files])
    data = b"".join(joined)
    assert len(data) == joined.size
    assert data.startswith(b"REDIS0012")
    assert loaded(data) == expected
    assert load_rdb(LocalServer(), data).functions == [LIBRARY]


def test_joining_does_not_hide_damage(local, r):
    r("SET key value")
    with pytest.raises(FormatError, match="checksum mismatch"):
        list(join_rdbs([source_of(save_rdb(local).replace(b"value", b"valve"))]))


def test_redis_loads_what_we_write(make_server):
    server = make_server(real=True)
    files, expected = shards()
    path = server.directory / "dump.rdb"
    path.write_bytes(b"".join(join_rdbs([source_of(data) for data in files])))
    if checker := shutil.which("redis-check-rdb"):
        subprocess.run([checker, path], check=True, capture_output=True)
    wire = server.start().wire()
    assert dataset(wire) == expected
    assert wire("FCALL one 0") == 1


def test_we_load_what_redis_writes(reference):
    wire = reference.wire()
    populate(wire, random.Random(3))
    wire("SAVE")
    assert loaded((reference.directory / "dump.rdb").read_bytes()) == dataset(wire)

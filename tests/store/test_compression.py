"""Compression, with the background's steps taken by hand."""

import gc
import itertools
import math
import random

import pytest

from shardkv.formats.rdb.reader import RdbReader
from shardkv.formats.rdb.writer import RdbWriter
from shardkv.formats.source import source_of
from shardkv.persistence.loader import Loader
from shardkv.persistence.replay import Replayer
from shardkv.store.compression.dictionary import Dictionary, plain_size, train
from shardkv.store.snapshot import Snapshot, release
from shardkv.store.table.table import Table
from shardkv.store.types.unpack import as_collection
from support import realistic
from support.local import LocalServer
from support.realistic import html_fragment, json_record, noise, pickled_session, queued_job, values

COLD = 100_000  # milliseconds


def start(compresses=True, **settings):
    server = LocalServer(**settings)
    server.keyspace.journal.enabled = False
    for db in server.keyspace.owned:
        db.compresses = compresses
    return server, server.client(), server.keyspace.database(0)


def fill(r, kind, count, prefix="k"):
    stored = {f"{prefix}{n}".encode(): value for n, value in enumerate(values(kind, count))}
    for key, value in stored.items():
        r("SET", key, value)
    return stored


def settle(server, db, takes_all=False):
    """Walk until nothing is left to do, or for three passes if some keys are in use."""
    server.keyspace.recount()
    steps = 3 * (db.used_memory() + db.saved_memory()) // 30_000 + 10
    while db.compressor and db.compressor.has_work() and (steps := steps - 1):
        db.compress_some(takes_all)
        server.keyspace.recount()


def go_cold(server, db):
    server.advance(COLD)
    settle(server, db)


def review(server, room=math.inf, evicts=False):
    server.keyspace.recount()
    server.keyspace.compression.review(lambda db: int(min(room, 1 << 40)), lambda db: evicts)


def ratio(db):
    return (db.used_memory() + db.saved_memory()) / db.used_memory()


def dictionaries():
    gc.collect()
    return sum(type(each) is Dictionary for each in gc.get_objects())


@pytest.mark.parametrize("size", [0, 1, 255, 256, 257, 4096, 65791, 65792, 70_000, 512 * 1024])
def test_the_plain_size_is_read_from_a_frame(size):
    frame = train(values(json_record, 1000)).compress(b"a" * size)
    assert plain_size(b"?" + frame, 1) == size


@pytest.mark.parametrize("kind", [json_record, pickled_session, html_fragment, realistic.mixed])
def test_cold_strings_take_under_half(kind):
    server, r, db = start()
    stored = fill(r, kind, 2000 if kind is html_fragment else 6000)
    plain = db.used_memory()
    settle(server, db)
    assert db.used_memory() == plain
    go_cold(server, db)
    assert (db.used_memory() < plain / 2, db.plain_size()) == (True, plain)
    assert not db.compressor.has_work()
    assert r("MGET", *stored) == list(stored.values())


def test_compression_is_no_change():
    server, r, db = start()
    fill(r, json_record, 4000), r("EXPIRE k1 1000"), r("WATCH k1")
    server.keyspace.journal.enabled = True
    changes = server.keyspace.journal.changes
    go_cold(server, db)
    assert db.saved_on(b"k1") > 0
    assert (server.effects(), server.keyspace.journal.changes) == ([], changes)
    assert (r("TTL k1"), r("OBJECT IDLETIME k1")) == (900, 100)
    assert (r("MULTI"), r("EXEC")) == ("OK", [])


def test_a_new_deadline_leaves_a_value_compressed():
    server, r, db = start()
    stored = fill(r, html_fragment, 1000)
    go_cold(server, db)
    saved = db.saved_memory()
    assert (r("EXPIRE k1 5"), db.saved_memory(), r("GET k1")) == (1, saved, stored[b"k1"])


@pytest.mark.parametrize("off", ["setting", "small db", "noise"])
def test_nothing_is_compressed_where_it_would_not_pay(off):
    server, r, db = start(compresses=off != "setting")
    fill(r, noise if off == "noise" else json_record, 1000 if off == "small db" else 5000)
    go_cold(server, db)
    assert db.saved_memory() == 0
    assert db.compressor is None or not db.compressor.has_work()


def test_a_value_turns_plain_at_its_second_read():
    server, r, db = start()
    stored = fill(r, json_record, 5000)
    go_cold(server, db), review(server)
    assert (r("GET k1"), db.saved_on(b"k1") > 0) == (stored[b"k1"], True)
    assert (r("GET k1"), db.saved_on(b"k1")) == (stored[b"k1"], 0)
    settle(server, db)
    assert db.saved_on(b"k1") == 0


@pytest.mark.parametrize("policy", ["allkeys-lfu", "allkeys-lrm"])
def test_a_hot_value_turns_plain_under_other_clocks(policy):
    server, r, db = start(maxmemory_policy=policy)
    fill(r, json_record, 5000), go_cold(server, db), review(server)
    assert db.saved_on(b"k1") > 0
    for _ in range(500):
        r("GET k1")
    assert db.saved_on(b"k1") == 0


def test_reads_stay_within_the_room_that_there_is():
    server, r, db = start()
    stored = fill(r, json_record, 5000)
    go_cold(server, db), review(server, room=20_000)
    before = db.used_memory()
    for _ in range(3):
        r("MGET", *stored)
    assert 0 < db.used_memory() - before < 20_000


def test_dbs_under_one_limit_share_its_room():
    server, r, _ = start()
    dbs = server.keyspace.owned[:6]
    for db in dbs:
        r("SELECT", db.index)
        stored = fill(r, html_fragment, 700)
        go_cold(server, db)
    review(server, room=200_000)
    before = server.keyspace.footprint()
    for db in dbs:
        r("SELECT", db.index), r("MGET", *stored), r("MGET", *stored)
    assert 0 < server.keyspace.footprint() - before < 200_000


@pytest.mark.parametrize("command", ["MSET", "RPUSH", "HSET", "XADD"])
def test_the_plain_size_is_at_most_sixteen_times_the_memory(command):
    server, r, db = start()
    add_records(r, command, [b"%d" % n + bytes(20_000) for n in range(1000)])
    dumps = [r("DUMP", key) for key in ("key", 999)]
    go_cold(server, db)
    assert 10 < ratio(db) <= 16
    assert [r("DUMP", key) for key in ("key", 999)] == dumps


def test_small_collections_cannot_keep_many_dictionaries():
    before = dictionaries()
    server, r, db = start()
    rng = random.Random(1)
    for number in range(12):
        phrases = [rng.randbytes(50) for _ in range(100)]
        texts = [b"".join(rng.sample(phrases, 40)) for _ in range(700)]
        for _ in range(2):
            add_records(r, "MSET", texts), go_cold(server, db), db.compressor.let_pass(100)
        r("RPUSH", f"list{number}", *texts[:10]), go_cold(server, db)
    assert 1 < dictionaries() - before <= 5


def test_waste_makes_keys_take_longer_to_go_cold():
    server, r, db = start()
    fill(r, json_record, 5000), go_cold(server, db), review(server)
    db.compressor.codec.waste = 10**12
    review(server)
    assert db.compressor.cold_after == 4
    review(server), review(server)
    assert db.compressor.cold_after == 2


def test_the_dictionary_follows_what_is_stored():
    server, r, db = start()
    fill(r, json_record, 5000), go_cold(server, db)
    review(server)
    stored = fill(r, pickled_session, 8000)
    go_cold(server, db)
    assert sum(db.saved_on(key) for key in stored) > 0.65 * sum(map(len, stored.values()))
    assert r("MGET", *stored) == list(stored.values())


@pytest.mark.parametrize("how", ["FLUSHDB", "DEL"])
def test_a_dictionary_goes_with_the_data(how):
    before = dictionaries()
    server, r, db = start()
    stored = fill(r, json_record, 5000)
    go_cold(server, db)
    r("RPUSH", "moved", *values(json_record, 500)), go_cold(server, db), r("MOVE moved 1")
    assert dictionaries() == before + 1
    r(how, *(stored if how == "DEL" else ["ASYNC"]))
    while server.keyspace.lazyfree.free_some():
        pass
    review(server)
    assert (dictionaries(), server.keyspace.saved_memory()) == (before, 0)


def collections_of(r, rng):
    for n in range(600):
        r("HSET", f"job{n}", "name", "mail", "data", queued_job(rng), "attempts", 0, "delay", n)
        record = json_record(rng)
        pieces = [record[at : at + 40] for at in range(0, 240, 40)]
        r("HSET", f"user{n}", *(w for at, piece in enumerate(pieces) for w in (at, piece)))
        r("HSET", "cache", n, record)
        r("RPUSH", "queue", queued_job(rng) if n % 9 else html_fragment(rng))
        r("XADD", "events", f"{n + 1}-0", "job", queued_job(rng))


@pytest.mark.parametrize("key", [b"job7", b"user7", b"cache", b"queue", b"events"])
def test_collections_take_under_half(key):
    server, r, db = start()
    collections_of(r, random.Random(1))
    before = db.footprint(key), r("DUMP", key), r("OBJECT", "ENCODING", key)
    go_cold(server, db)
    assert db.footprint(key) < before[0] / 2
    assert db.footprint(key) + db.saved_on(key) == before[0]
    assert (r("DUMP", key), r("OBJECT", "ENCODING", key)) == before[1:]


@pytest.mark.parametrize("read", ["HGETALL cache", "LRANGE queue 0 -1", "XRANGE events - +"])
def test_a_collection_that_is_read_again_and_again_is_expanded(read):
    server, r, db = start()
    key = read.split()[1].encode()
    collections_of(r, random.Random(1)), go_cold(server, db)
    plain = r(read)
    for _ in range(10):
        if db.saved_on(key) > 0:
            [r.raw(read) for _ in range(6)]
            db.compressor.codec.waste = 10**12
            review(server), settle(server, db)
    assert (db.saved_on(key) <= 0, r(read)) == (True, plain)
    server.advance(COLD), db.compressor.note_change(), settle(server, db)
    assert db.saved_on(key) > 0


def test_a_key_is_found_after_a_walk_has_rewritten_it():
    """Python has only one object for each key of one byte, and a table remembers the last one."""
    table = Table()
    table.put(b"a", b"first"), table.put(b"b", b"second")
    table.enter(0), table.advance()
    key = table.key()
    table.rewrite(b"new", 0), table.advance()
    assert (table.find(key), table.key(), table.data()) == (True, key, b"new")


def test_a_collection_may_be_replaced_between_two_steps():
    server, r, db = start()
    fill(r, json_record, 5000), go_cold(server, db)
    r("RPUSH", "key", *values(json_record, 5000)), server.keyspace.recount()
    while db.saved_on(b"key") <= 0:
        db.compress_some(takes_all=True)
    pairs = [b"%040d" % n for n in range(20)]
    r("DEL key"), r("HSET", "key", *pairs), go_cold(server, db)
    assert r("HGETALL key") == pairs


def test_a_snapshot_outlives_the_dictionary():
    server, r, db = start()
    stored = fill(r, json_record, 5000)
    r("HSET", "h", *(w for pair in stored.items() for w in pair)), go_cold(server, db)
    snapshot = Snapshot([db])
    r("HDEL", "h", *stored), r("DEL", *stored), review(server)
    fill(r, pickled_session, 8000), go_cold(server, db)
    entries = []
    while snapshot.read(entries, len(entries) + 256):
        pass
    found = {entry.key: entry.content for entry in entries}
    pairs = as_collection(0, found.pop(b"h")).pairs()
    assert found == stored == dict(zip(pairs[::2], pairs[1::2], strict=True))
    [release(entry) for entry in entries]


@pytest.mark.parametrize("policy", ["allkeys-lru", "noeviction"])
def test_a_db_at_its_limit_holds_twice_the_keys(policy):
    counts = []
    for compresses in (False, True):
        _, r, db = start(compresses, maxmemory=3 << 20, maxmemory_policy=policy)
        fill(r, json_record, 35_000)
        assert db.used_memory() < 3.1 * 2**20
        counts.append(db.size())
    assert counts[1] > 2 * counts[0]


@pytest.mark.parametrize("command", ["MSET", "HSET"])
def test_large_values_are_compressed_and_saved_a_few_at_a_time(command):
    server, r, db = start()
    pages = [b"".join(values(json_record, 600))] * 60
    add_records(r, command, pages), server.keyspace.recount()
    while db.compressor.has_work():
        before = db.saved_memory()
        db.compress_some(takes_all=True)
        assert db.saved_memory() - before < len(pages[0])
    assert ratio(db) > 2
    read = []
    if command == "MSET":
        Snapshot([db]).read(read)
    else:
        db.peek(b"key").content.chunk(0, read)
    assert 0 < len(read) < 50


def add_records(r, command, records):
    if command == "RPUSH":
        r("RPUSH", "key", *records)
    elif command == "XADD":
        [r("XADD", "key", "*", "job", record) for record in records]
    else:
        pairs = [word for pair in enumerate(records) for word in pair]
        r("MSET", *pairs) if command == "MSET" else r("HSET", "key", *pairs)


def load_snapshot_of(db, now=0):
    file = b"".join(iter(RdbWriter(Snapshot([db]), [], False, False).step, None))
    server, r, loaded = start()
    reader = RdbReader(source_of(file), server.keyspace.database, now)
    while reader.step():
        pass
    return r, loaded


@pytest.mark.parametrize(
    ("command", "read"),
    [("RPUSH", "LRANGE key 0 -1"), ("XADD", "XRANGE key - +"), ("HSET", "HVALS key")],
)
def test_a_large_collection_is_compressed_while_it_is_loaded(command, read):
    _, r, db = start(compresses=False)
    add_records(r, command, values(json_record, 15_000))
    twin, loaded = load_snapshot_of(db)
    assert ratio(loaded) > 2
    assert sorted(twin(read)) == sorted(r(read))


@pytest.mark.parametrize("looks", [0, 2, math.inf])
def test_a_load_stays_plain_only_while_there_is_room(looks):
    server, r, _ = start(compresses=False)
    server.keyspace.journal.enabled = True
    stored = fill(r, json_record, 15_000)
    log = server.keyspace.journal.take()
    twin, reader, loaded = start()
    replayer, asked = Replayer(twin.context), itertools.count()
    steps = (replayer.run(log[at : at + 65536]) for at in range(0, len(log), 65536))
    list(Loader(twin.context).plain_while(lambda: next(asked) < looks, steps))
    assert ratio(loaded) == 1 if looks == math.inf else ratio(loaded) > 2
    go_cold(twin, loaded)
    assert ratio(loaded) > 2
    assert reader("MGET", *stored) == list(stored.values())


def test_a_large_collection_that_has_expired_is_not_kept_by_the_compressor():
    _, r, db = start(compresses=False)
    add_records(r, "RPUSH", values(json_record, 5000)), r("EXPIRE key 1")
    _, loaded = load_snapshot_of(db, now=1 << 60)
    assert (loaded.size(), loaded.compressor) == (0, None)


@pytest.mark.parametrize("command", ["RPUSH", "HSET", "MSET"])
def test_a_replay_keeps_up_with_a_large_command(command):
    server, r, _ = start(compresses=False)
    server.keyspace.journal.enabled = True
    add_records(r, command, values(json_record, 15_000))
    twin, _, loaded = start()
    Replayer(twin.context).run(server.keyspace.journal.take())
    assert ratio(loaded) > 2


def random_command(rng):
    def value():
        return rng.choice([json_record, queued_job, html_fragment, noise, lambda _: b"7"])(rng)

    n, end = rng.randrange(300), rng.choice("LR")
    string, job, other = f"k{n}", f"job{n}", rng.choice(["cache", "queue", "events"])
    place = rng.randrange(-600, 600)
    return rng.choice(
        [
            *(("SET", string, value()), ("GET", string), ("APPEND", string, value())),
            *(("STRLEN", string), ("SETRANGE", string, 9, "x"), ("GETRANGE", string, 5, 99)),
            *(("EXPIRE", string, 500), ("DEL", string), ("RENAME", string, f"k{n + 1}")),
            *(("HSET", job, "data", value()), ("HGETALL", job), ("HDEL", job, "name")),
            *(("HINCRBY", job, "attempts", 1), ("HEXPIRE", job, 300, "FIELDS", 1, "delay")),
            *(("COPY", job, f"job{n + 1}", "REPLACE"), ("HGETALL", f"user{n}"), ("TYPE", job)),
            *(("HSET", f"user{n}", 1, "x"), ("OBJECT", "ENCODING", rng.choice([job, string]))),
            *(("HGET", "cache", n), ("HSET", "cache", n, value()), ("HDEL", "cache", n)),
            *(("HEXPIRE", "cache", 300, "FIELDS", 1, n), ("HSTRLEN", "cache", n)),
            *((end + "PUSH", "queue", value()), (end + "POP", "queue", n % 9)),
            *(("LINDEX", "queue", place), ("LSET", "queue", place, value())),
            *(("LRANGE", "queue", place, place + 30), ("LTRIM", "queue", n % 5, -1 - n % 7)),
            *(("LREM", "queue", n % 3 - 1, "7"), ("LINSERT", "queue", "AFTER", "7", value())),
            *(("LPOS", "queue", "7"), ("OBJECT", "ENCODING", other)),
            *(("XADD", "events", "*", "job", value()), ("XDEL", "events", f"{n * 2}-0")),
            *(("XRANGE", "events", n * 2, "+", "COUNT", 20), ("XTRIM", "events", "MINID", n)),
            *(("XREVRANGE", "events", n * 2, "-", "COUNT", 20), ("XINFO", "STREAM", "events")),
            *(("SADD", f"s{n % 20}", f"member of a set {n}"), ("SMEMBERS", f"s{n % 20}")),
            *(("ZADD", f"z{n % 20}", n, f"member of a set {n}"), ("ZRANGE", f"z{n % 20}", 0, -1)),
            *(("COPY", other, "copy", "REPLACE", "DB", n % 2), ("DUMP", "copy")),
        ]
    )


@pytest.mark.parametrize("seed", range(2))
def test_no_client_can_tell(seed):
    rng = random.Random(seed)
    (server, r, db), (plain_server, plain, _) = start(), start(compresses=False)
    for client in (r, plain):
        fill(client, json_record, 300), collections_of(client, random.Random(seed))
    for _ in range(5):
        go_cold(server, db), plain_server.advance(COLD), review(server)
        assert ratio(db) > 1.5
        for _ in range(500):
            command = random_command(rng)
            assert r.raw(*command) == plain.raw(*command), command
            if rng.random() < 0.03:
                db.compress_some(takes_all=True)
    server.run_expiry_cycle()
    keys = r("KEYS *")
    assert db.saved_memory() == sum(map(db.saved_on, keys))
    assert [r("DUMP", key) for key in keys] == [plain("DUMP", key) for key in keys]
    r("DEL", *keys)
    assert (db.saved_memory(), db.table.slots.weight) == (0, 0)

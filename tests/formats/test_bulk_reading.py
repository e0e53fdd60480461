"""Values that are read in bulk are the same as those that commands build, or are refused."""

import math
import random
import struct

import pytest
from librt.strings import BytesWriter

from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.checksum import checksum_bytes, crc64
from shardkv.formats.rdb.encoding import write_length, write_string
from shardkv.formats.rdb.listpack import ListpackWriter
from shardkv.store.types.list.chunk_ring import BARE, CHUNK_BYTES, CHUNK_ITEMS, LONG_ITEM
from shardkv.store.types.list.list import find_list
from shardkv.store.types.stream.stream import find_stream
from support.local import LocalServer
from support.resp import Error

REFUSED = Error("ERR Bad data format")


def string(data):
    out = BytesWriter()
    write_string(out, data, True)
    return out.getvalue()


def length(number):
    out = BytesWriter()
    write_length(out, number)
    return out.getvalue()


def listpack(items):
    writer = ListpackWriter()
    for item in items:
        writer.string(item)
    return string(writer.finish())


def payload(rdb_type, body):
    data = bytes([rdb_type]) + body + b"\x0b\0"
    return data + checksum_bytes(crc64(data))


def payloads(command, items):
    """Both usual forms of the value that the command makes from these arguments."""
    if command == "ZADD":
        pairs = list(zip(items[1::2], items[::2], strict=True))
        plain = b"".join(string(name) + struct.pack("<d", float(score)) for name, score in pairs)
        yield payload(rdb.TYPE_ZSET, length(len(pairs)) + plain)
        yield payload(rdb.TYPE_ZSET_LISTPACK, listpack([word for pair in pairs for word in pair]))
        return
    plain_type, packed_type, before, width = {
        "HSET": (rdb.TYPE_HASH, rdb.TYPE_HASH_LISTPACK, b"", 2),
        "SADD": (rdb.TYPE_SET, rdb.TYPE_SET_LISTPACK, b"", 1),
        "RPUSH": (rdb.TYPE_LIST, rdb.TYPE_LIST_NODES, b"\x01\x02", 1),
    }[command]
    yield payload(plain_type, length(len(items) // width) + b"".join(map(string, items)))
    yield payload(packed_type, before + listpack(items))


def intset(width, numbers):
    data = b"".join(number.to_bytes(width, "little", signed=True) for number in numbers)
    return payload(rdb.TYPE_SET_INTSET, string(struct.pack("<II", width, len(numbers)) + data))


def state(client, command, key):
    encoding = client("OBJECT", "ENCODING", key)
    listing = {
        "HSET": f"HGETALL {key}",
        "SADD": f"SMEMBERS {key}",
        "RPUSH": f"LRANGE {key} 0 -1",
        "ZADD": f"ZRANGE {key} 0 -1 WITHSCORES",
    }
    items = client(listing[command])
    return encoding, sorted(items) if encoding == b"hashtable" else items


def distinct_words(rng, count, sizes):
    words = {}
    while len(words) < count:
        number = b"%d" % rng.randrange(-(10 ** rng.randrange(20)), 10 ** rng.randrange(20))
        words[rng.choice([number, rng.randbytes(rng.choice(sizes))])] = None
    return list(words)


@pytest.mark.parametrize("command", ["HSET", "SADD", "RPUSH", "ZADD"])
@pytest.mark.parametrize("sizes", [[0, 1, 9], [9, 63, 64], [9, 65], [9, 254, 255, 768, 1025]])
def test_a_value_is_what_the_command_makes(command, sizes):
    rng = random.Random(1)
    limits = {f"{kind}_max_listpack_entries": 8 for kind in ("hash", "set", "zset")}
    client = LocalServer(**limits).client()
    for count in [1, 2, 3, 3, 3, 8, 8, 9, 600]:
        items = distinct_words(rng, count * (2 if command == "HSET" else 1), sizes)
        if command == "ZADD":
            pairs = [(rng.choice([-math.inf, -0.0, 0.0, 7, 7.5, 2**60]), item) for item in items]
            pairs = sorted(pairs) if rng.randrange(3) else pairs
            if count > 8 or max(sizes) > 64:  # Which zeros lose their sign depends on the order.
                pairs = [(score or 0, item) for score, item in pairs]
            items = [word for score, item in pairs for word in (repr(score).encode(), item)]
        client("DEL", "made")
        client(command, "made", *items)
        for data in [*payloads(command, items), client("DUMP", "made")]:
            assert client("RESTORE", "read", 0, data, "REPLACE") == "OK"
            assert state(client, command, "read") == state(client, command, "made")


@pytest.mark.parametrize(
    ("command", "items"),
    [
        ("HSET", [b"f", b"1", b"g", b"2", b"f", b"3"]),
        ("HSET", [b"12", b"a", b"12", b"b"]),
        ("SADD", [b"a", b"b", b"a"]),
        ("SADD", [b"", b"", b"a"]),
        ("ZADD", [b"1", b"a", b"1", b"a"]),
        ("ZADD", [b"1", b"a", b"2", b"b", b"3", b"a"]),
        ("ZADD", [b"nan", b"a"]),
        ("ZADD", [b"1", b"a", b"nan", b"b"]),
    ],
)
def test_a_duplicate_or_an_impossible_score_is_refused(r, command, items):
    for data in payloads(command, items):
        assert r("RESTORE", "key", 0, data) == REFUSED


@pytest.mark.parametrize("rdb_type", [rdb.TYPE_HASH_LISTPACK, rdb.TYPE_ZSET_LISTPACK])
def test_a_member_without_its_value_is_refused(r, rdb_type):
    assert r("RESTORE", "key", 0, payload(rdb_type, listpack([b"a", b"1", b"b"]))) == REFUSED


def test_an_intset_is_checked():
    client = LocalServer(set_max_intset_entries=3).client()
    assert client("RESTORE", "twice", 0, intset(2, [1, 1])) == REFUSED
    assert client("RESTORE", "empty", 0, intset(2, [])) == REFUSED
    assert client("RESTORE", "odd", 0, intset(3, [1])) == REFUSED
    for key, data in enumerate([intset(2, [5, -1]), intset(8, [-1, 5])]):
        assert client("RESTORE", key, 0, data) == "OK"
        assert client("SADD", key, 5, 2) == 1
        assert state(client, "SADD", key) == (b"intset", [b"-1", b"2", b"5"])
    assert client("RESTORE", "long", 0, intset(4, [1, 2, 3, 4])) == "OK"
    assert state(client, "SADD", "long") == (b"hashtable", [b"1", b"2", b"3", b"4"])


@pytest.mark.parametrize("top", [2**15 - 1, 2**31 - 1, 2**63 - 1])
def test_redis_takes_our_intsets(r, reference, top):
    theirs = reference.wire()
    theirs("CONFIG", "SET", "sanitize-dump-payload", "yes")
    r("SADD", "set", top, 0, -top)
    assert theirs("RESTORE", "set", 0, r("DUMP", "set"), "REPLACE") == "OK"
    assert theirs("SMEMBERS", "set") == r("SMEMBERS", "set")


@pytest.mark.parametrize("size", [1, 40, 700])
def test_a_long_list_is_read_into_full_chunks(local, r, size):
    items = [b"x" * size] * 1500 + [b"y" * LONG_ITEM, b"last"]
    nodes = [items[at : at + 50] for at in range(0, len(items), 50)]
    body = length(len(nodes)) + b"".join(b"\x02" + listpack(node) for node in nodes)
    full = min(CHUNK_ITEMS, CHUNK_BYTES // (size + (1 if size < 255 else 5)))
    expected = [min(full, 1500 - at) for at in range(0, 1500, full)] + [BARE, 1]
    for data in [*payloads("RPUSH", items), payload(rdb.TYPE_LIST_NODES, body)]:
        r("RESTORE", "list", 0, data, "REPLACE")
        assert r("LRANGE list 0 -1") == items
        chunks = find_list(local.keyspace.database(0), b"list")._chunks
        assert [chunks.count(index) for index in range(chunks.length)] == expected


def test_stream_entries_of_changing_sizes_can_be_read_and_edited(local, r):
    source = LocalServer(stream_node_max_bytes=0).client()
    sizes = [1, 62, 63, 1, 8186, 8187, 0, 70, 40_000, 3]
    for number, size in enumerate(sizes, 1):
        source("XADD", "s", number, "other" if number == 4 else "field", b"v" * size)
    r("RESTORE", "s", 0, source("DUMP", "s"))
    for command in ["XDEL s 4 7", "XADD s 99 field last", "XTRIM s MAXLEN 8"]:
        assert r("XRANGE s - +") == source("XRANGE s - +")
        assert r(command) == source(command)
    assert r("XREVRANGE s + -") == source("XREVRANGE s + -")


def test_a_huge_stream_node_becomes_several_chunks(local, r):
    entries = [word for n in range(100) for word in (b"2", b"%d" % n, b"0", b"v" * 1000, b"4")]
    node = listpack([b"100", b"0", b"1", b"f", b"0", *entries])
    body = b"\x01" + string((1).to_bytes(8, "big") + bytes(8)) + node + b"\x00\x40\x64\x00\x00"
    assert r("RESTORE", "s", 0, payload(15, body)) == "OK"
    assert r("XRANGE s - +") == [[b"%d-0" % n, [b"f", b"v" * 1000]] for n in range(1, 101)]
    assert find_stream(local.keyspace.database(0), b"s").entries.chunks.count() == 4

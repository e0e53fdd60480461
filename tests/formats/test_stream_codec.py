import contextlib
import itertools
import random

import pytest
from librt.strings import BytesWriter

from shardkv.formats.aof.stream_commands import stream_commands
from shardkv.formats.errors import FormatError
from shardkv.formats.rdb.encoding import write_length, write_string
from shardkv.formats.rdb.listpack import ListpackWriter
from shardkv.formats.rdb.stream_codec import read_stream, write_stream
from shardkv.formats.rdb.value_writer import type_of
from shardkv.formats.source import source_of
from shardkv.store.limits import DEFAULT_LIMITS
from shardkv.store.types.stream.stream import Stream, find_stream
from shardkv.store.value import STREAM, Entry
from support.differential import Workload
from support.local import LocalServer
from support.resp import Error
from support.streams import all_streams, stream_state

TOP = 2**64 - 1
# Type 27, from Redis 8.8: two entries added with IDMP, both pending, the second released by XNACK.
RELEASED = bytes.fromhex(
    "0110000001a2d50101df000000000000000028280000000f00020100010101816b02000102010001000181760204"
    "010201000101018177020401ff0281000001a2d50101df0181000001a2d50101df0000000201016781000001a2d5"
    "0101df010202000001a2d50101df0000000000000000df0101d5a201000001000001a2d50101df00000000000000"
    "01000000000000000001010163df0101d5a2010000df0101d5a201000001000001a2d50101df0000000000000000"
    "01000001a2d50101df000000000000000140644064010870726f64756365720205666972737481000001a2d50101"
    "df0010cd2da18b40e2eea29fd855720ba5ad6081000001a2d50101df010200"
)


def read(body, rdb_type=21):
    stream, source = Stream(DEFAULT_LIMITS), source_of(body)
    list(read_stream(source, rdb_type, stream, True))
    return stream, source.remaining()


def written(stream):
    out = BytesWriter()
    list(write_stream(out, stream, False))
    return out.getvalue()


def state_of(stream, consumer_times=True):
    server = LocalServer()
    server.keyspace.by_index[0].load(Entry(b"s", STREAM, stream))
    return stream_state(server.client(), "s", consumer_times)


def random_streams():
    """A client, and the key and value of a stream, at many points of a random history."""
    server = LocalServer(stream_node_max_entries=4)
    client = server.client()
    client("XADD", "wide", f"1-{TOP}", "n", -(2**63), "long", "v" * 70_000)
    for entry_id in [f"2-{TOP}", f"{2**63 + 5}-0", f"{TOP}-{TOP}"]:
        client("XADD", "wide", entry_id, "", "01")
    for number, command in enumerate(Workload("streams").commands(seed=7, count=2500)):
        server.advance(1)
        client(*command)
        for key in client("KEYS", "k*" if number else "*") if number % 100 == 0 else ():
            yield client, key, find_stream(server.keyspace.by_index[0], key)


def node_of(*items):
    node = ListpackWriter()
    for item in items:
        node.string(item if isinstance(item, bytes) else b"%d" % item)
    out = BytesWriter()
    write_length(out, 1)
    write_string(out, (1).to_bytes(8, "big") + bytes(8))
    write_string(out, node.finish())
    return out.getvalue()


def test_a_stream_reads_back():
    for client, key, stream in random_streams():
        copy, left = read(written(stream))
        assert (state_of(copy), left) == (stream_state(client, key, True), 0)


def test_its_commands_rebuild_a_stream_with_pending_entries_that_were_deleted():
    for client, key, stream in random_streams():
        replica = LocalServer(stream_node_max_entries=4)
        replica.keyspace.execution.set_loading(True)
        replayer = replica.client()
        for command in stream_commands(key, stream):
            assert not isinstance(replayer(*command), Error), command
        assert all_streams(replayer) == {key: stream_state(client, key)}


def test_streams_go_to_redis_and_back(reference):
    theirs = reference.wire()
    theirs("CONFIG", "SET", "sanitize-dump-payload", "yes")
    for client, key, _ in random_streams():
        expected = stream_state(client, key, True)
        assert theirs("RESTORE", key, 0, client("DUMP", key), "REPLACE") == "OK"
        assert theirs("XREVRANGE", key, "+", "-") == expected[b"entries"][::-1]
        assert theirs("XLEN", key) == expected[b"length"]
        assert client("RESTORE", "back", 0, theirs("DUMP", key), "REPLACE") == "OK"
        assert stream_state(client, "back", True) == expected


def test_an_entry_that_redis_8_released_stays_pending():
    stream, left = read(RELEASED, 27)
    state = state_of(stream)
    assert left == 0
    assert [fields for _, fields in state[b"entries"]] == [[b"k", b"v"], [b"k", b"w"]]
    held, released = state[b"groups"][0][b"pending"]
    assert (held[1], released[1:]) == (b"c", [b"", 0, 1])


def test_the_oldest_form_gets_its_counters_and_loses_deleted_entries():
    node = node_of(1, 1, 1, b"a", 0, 3, 0, 0, b"gone", 4, 2, 1, 0, b"kept", 4)
    state = state_of(read(node + b"\x01\x02\x00" + b"\x01\x01g\x00\x00\x00\x00", 15)[0])
    assert (state[b"entries"], state[b"entries-added"]) == ([[b"2-0", [b"a", b"kept"]]], 1)
    assert (state[b"groups"][0][b"entries-read"], state[b"groups"][0][b"lag"]) == (0, 1)


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (node_of(2, 0, 1, b"a", 0, 2, 1, 0, b"v", 4, 2, 0, 0, b"v", 4), "out of order"),
        (node_of(1, 0, 0, 0, 2, 0, 0, 3), "malformed"),
        (node_of(1, 0, 2**62, b"a"), "malformed"),
        (node_of(1, 0, 1, b"a", 0, 2, 0, 0, b"v", 5), "malformed"),
        (node_of(1, 0, 1, b"a", 0, 2, 0, 0, b"v", 4) + b"\x01\x00\x05", "above its last id"),
        (node_of(500, 0, 1, b"a" * 99_999, 0, *[0] * 2500), "very long field names"),
    ],
    ids=range(6),
)
def test_an_impossible_stream_is_refused(body, cause):
    with pytest.raises(FormatError, match=cause):
        read(body, 15)


def test_damage_is_refused_or_gives_a_sound_stream():
    rng = random.Random(1)
    for length in range(len(RELEASED)):
        with pytest.raises(FormatError):
            read(RELEASED[:length], 27)
    accepted = []
    for _ in range(1500):
        body = bytearray(RELEASED)
        body[rng.randrange(len(body))] = rng.choice([0, 1, 2, 0x81, 0xFF, rng.randrange(256)])
        with contextlib.suppress(FormatError):
            accepted.append(read(bytes(body), 27)[0])
    assert 0 < len(accepted) < 1500
    for stream in accepted:
        assert written(read(written(stream), type_of(STREAM, stream))[0]) == written(stream)


def test_a_long_pending_list_is_read_in_slices(local, r):
    for number in range(1, 5001):
        r("XADD", "s", number, "f", "v")
    r("XGROUP CREATE s group 0")
    r("XREADGROUP GROUP group reader STREAMS s >")
    source = source_of(written(find_stream(local.keyspace.database(0), b"s")))
    pauses = [
        0,
        *(source.position for _ in read_stream(source, 21, Stream(local.keyspace.limits), True)),
    ]
    assert max(later - earlier for earlier, later in itertools.pairwise(pauses)) < 20_000


@pytest.mark.parametrize("stored", [0, 2])
def test_the_entries_give_the_length_whatever_is_stored(stored):
    node = node_of(1, 0, 1, b"a", 0, 2, 0, 0, b"v", 4)
    assert state_of(read(node + bytes([stored]) + b"\x01\x00\x00", 15)[0])[b"length"] == 1

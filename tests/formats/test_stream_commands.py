"""The commands that rebuild a stream which has the state of Redis 8's features."""

import time

import pytest

from shardkv.formats.aof.stream_commands import stream_commands
from shardkv.store.types.stream.stream import find_stream
from support.local import LocalServer
from support.resp import Error
from support.streams import stream_state


@pytest.mark.parametrize("real", [False, True], ids=["shardkv", "redis"])
def test_records_and_released_entries_are_rebuilt(r, local, make_server, real):
    local.keyspace.execution.now = int(time.time() * 1000)
    r("XGROUP CREATE s g 0 MKSTREAM")
    r("XCFGSET s IDMP-DURATION 1000")
    ids = [r("XADD", "s", "IDMP", "p", number, "*", "f", "v") for number in range(5)]
    r("XREADGROUP GROUP g a COUNT 4 STREAMS s >")
    r("XNACK", "s", "g", "FAIL", "IDS", 3, ids[3], ids[0], ids[1])
    r("XDEL", "s", ids[0], ids[4])

    rebuilt = make_server(real=True).start().wire() if real else LocalServer().client()
    if not real:
        rebuilt.server.keyspace.execution.now = local.keyspace.execution.now
    for words in stream_commands(b"s", find_stream(local.keyspace.database(0), b"s")):
        assert not isinstance(rebuilt(*words), Error), words
    assert stream_state(rebuilt, "s") == stream_state(r, "s")
    assert [rebuilt("XADD", "s", "IDMP", "p", n, "*", "f", "v") for n in range(5)] == ids
    entries = rebuilt("XREADGROUP GROUP g b CLAIM 3600000 STREAMS s >")[0][1]
    assert [entry[0] for entry in entries] == [ids[3], ids[1]]

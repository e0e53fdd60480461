import random

import hiredis
import pytest

from shardkv.engine.read_ahead import Prefetcher
from shardkv.protocol.parser import RequestParser
from shardkv.store.prefetch import AHEAD
from support.local import LocalServer


@pytest.mark.parametrize("adding", ["HSET", "SADD", "ZADD"])
def test_any_input_after_a_request_for_a_large_collection_is_harmless(adding):
    local = LocalServer()
    r = local.client()
    r(adding, "big", *range(10_000))
    before = r.raw("DUMP big")
    request = hiredis.pack_command((adding, "big", "1", "member", "2", "other"))
    rng = random.Random(1)
    for _ in range(300):
        following = bytearray(request * 40)
        following[rng.randrange(len(following))] = rng.choice(b"0189$*\r\n\xff")
        parser = RequestParser()
        parser.feed(request + bytes(following[: rng.randrange(len(following))]))
        assert parser.next()
        assert 0 < Prefetcher().prefetch(local.keyspace.database(0), parser) <= AHEAD
    assert r.raw("DUMP big") == before


def test_prefetching_keys_whose_values_are_objects_changes_nothing():
    local = LocalServer()
    r = local.client()
    names = [b"key:%d" % number for number in range(4000)]
    for number, name in enumerate(names):
        r(*[("SET", name), ("RPUSH", name), ("HSET", name, "field")][number % 3], name * 50)
    r("DEL", *names[::7])  # Some slots are then free.
    assert local.keyspace.database(0).gains_from_prefetch()
    expected = [name * 50 if at % 3 == 0 and at % 7 else None for at, name in enumerate(names)]
    assert r("MGET", *names) == expected

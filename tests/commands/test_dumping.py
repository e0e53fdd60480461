import math
import random
import struct

import pytest

from shardkv.formats.rdb.checksum import checksum_bytes, crc64
from shardkv.formats.rdb.dump import dump_functions, log_entry, restore_functions
from shardkv.store.journal import Journal
from support.datasets import dataset, load_redis_logs, populate
from support.local import START, LocalServer
from support.resp import Error


def sealed(value, version=11):
    payload = value + version.to_bytes(2, "little")
    return payload + checksum_bytes(crc64(payload))


PAYLOAD = sealed(b"\x00\x03bar")


def transfer(origin, target):
    for key in origin("KEYS *"):
        deadline = max(origin("PEXPIRETIME", key), 0)
        assert target("RESTORE", key, deadline, origin("DUMP", key), "ABSTTL") == "OK", key


def test_dump_gives_a_payload_or_nothing(r):
    assert r("DUMP k") is None
    r("SET k bar")
    assert r("DUMP k") == PAYLOAD


def test_every_type_is_restored(r):
    populate(r, random.Random(1), dbs=[0])
    twin = LocalServer().client()
    transfer(r, twin)
    assert dataset(twin) == dataset(r)


def test_every_type_goes_to_redis_and_back(r, reference):
    populate(r, random.Random(2), dbs=[0])
    wire, twin = reference.wire(), LocalServer().client()
    transfer(r, wire)
    transfer(wire, twin)
    assert dataset(r) == dataset(wire) == dataset(twin)


def test_libraries_go_to_redis_and_back(reference):
    code = b"#!lua name=one\nredis.register_function('one', function() return 1 end)"
    wire = reference.wire()
    assert wire("FUNCTION", "RESTORE", dump_functions([code])) == "OK"
    assert restore_functions(wire("FUNCTION DUMP")) == [code]


def test_one_command_recreates_an_entry(local, r):
    populate(r, random.Random(3), dbs=[0], sizes=[5])
    twin, journal = LocalServer(), Journal()
    journal.enabled = True
    for key in r("KEYS *"):
        twin.client()("SET", key, "in the way", "EX", 5)
        log_entry(journal, 0, local.keyspace.database(0).entry(key))
    load_redis_logs(twin, journal.take())
    assert dataset(twin.client()) == dataset(r)


def test_a_key_is_replaced_only_on_request(r):
    r("SET k old EX 100")
    assert r("RESTORE", "k", 0, PAYLOAD) == Error("BUSYKEY Target key name already exists.")
    assert r("RESTORE", "k", 0, PAYLOAD, "replace") == "OK"
    assert (r("GET k"), r("TTL k")) == (b"bar", -1)


def test_the_log_has_an_absolute_deadline(local, r):
    r("RESTORE", "k", 500, PAYLOAD)
    assert r("PTTL k") == 500
    assert local.effects()[-1] == [b"RESTORE", b"k", b"%d" % (START + 500), PAYLOAD, b"ABSTTL"]


def test_a_deadline_that_has_passed_deletes(local, r):
    r("SET k old")
    local.effects()
    for _ in range(2):
        assert r("RESTORE", "k", 1, PAYLOAD, "ABSTTL", "REPLACE") == "OK"
    assert r("EXISTS k") == 0
    assert local.effects() == [[b"DEL", b"k"]]


def test_the_access_clock_can_be_given(local, r):
    db = local.keyspace.database(0)
    r("RESTORE", "idle", 0, PAYLOAD, "IDLETIME", 1000)
    assert db.access.idle_seconds(db.clock(b"idle")) == 1000
    db.access.by_frequency = True
    r("RESTORE", "used", 0, PAYLOAD, "FREQ", 100)
    assert db.access.frequency(db.clock(b"used")) == 100


@pytest.mark.parametrize(
    ("args", "error"),
    [
        ([-1, PAYLOAD], "Invalid TTL value, must be >= 0"),
        ([2**63 - 1, PAYLOAD], "invalid expire time in 'restore' command"),
        ([0, PAYLOAD, "IDLETIME", -1], "Invalid IDLETIME value, must be >= 0"),
        ([0, PAYLOAD, "FREQ", 256], "Invalid FREQ value, must be >= 0 and <= 255"),
        ([0, PAYLOAD, "FREQ", 1, "IDLETIME", 1], "syntax error"),
        ([0, PAYLOAD, "FREQ"], "syntax error"),
        ([0, b"short"], "DUMP payload version or checksum are wrong"),
        ([0, PAYLOAD.replace(b"bar", b"baz")], "DUMP payload version or checksum are wrong"),
        ([0, sealed(b"\x00\x03bar", 15)], "DUMP payload version or checksum are wrong"),
        ([0, sealed(b"\x01\x00")], "Bad data format"),
        ([0, sealed(b"\x02\x02\x01a\x01a")], "Bad data format"),
        ([0, sealed(b"\x04\x02\x01f\x01a\x01f\x01b")], "Bad data format"),
        ([0, sealed(b"\x05\x01\x01a" + struct.pack("<d", math.nan))], "Bad data format"),
        ([0, sealed(b"\x01\x80\xff\xff\xff\xff\x01a")], "Bad data format"),
    ],
)
def test_a_refused_restore_changes_nothing(r, args, error):
    r("SET k old")
    assert r("RESTORE", "k", *args[:2], "REPLACE", *args[2:]) == Error(f"ERR {error}")
    assert r("GET k") == b"old"

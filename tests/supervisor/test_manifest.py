import json
import zlib

import pytest

from shardkv_supervisor.persistence.manifest import Manifest, NewerFormatError, ShardFiles

SHARDS = [
    ShardFiles("base-2.rdb", ["log-2.aof"], ("log-2.aof", 7)),
    ShardFiles(None, ["log-1.aof"]),
    ShardFiles(moves=["moves-4.aof"]),
]
MANIFEST = Manifest([0, 1, 2], SHARDS, "dump-3.rdb", ["ab@3"])


def test_it_comes_back_as_it_was_written():
    libraries = {b"name": bytes(range(256))}
    manifest = MANIFEST.with_functions(libraries)
    assert Manifest.decode(manifest.encode()) == manifest
    assert Manifest.decode(manifest.encode()).libraries() == libraries


def test_logs_win_over_the_snapshot():
    assert [MANIFEST.start(shard) for shard in range(3)] == ["base-2.rdb", None, "dump-3.rdb"]


def test_a_field_from_a_later_version_is_not_taken_for_damage():
    fields = {"format": 2, "placement": [0], "shards": [{}], "unheard_of": 1}
    fields["checksum"] = zlib.crc32(json.dumps(fields, sort_keys=True).encode())
    with pytest.raises(NewerFormatError):
        Manifest.decode(json.dumps(fields).encode())


def test_no_flipped_bit_or_cut_goes_unnoticed():
    data = MANIFEST.encode()
    for at in range(len(data) - 1):
        for damaged in (data[:at], data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]):
            with pytest.raises(ValueError, match=r"corrupt|version is 3"):
                Manifest.decode(damaged)


@pytest.mark.parametrize("data", [b"[]", b"7", b'{"format": 1e999}', b"[" * 100_000, b"\xff"])
def test_what_is_no_manifest_is_corrupt(data):
    with pytest.raises(ValueError, match="corrupt"):
        Manifest.decode(data)


def test_a_newer_version_is_not_taken_for_damage():
    with pytest.raises(NewerFormatError):
        Manifest.decode(b'{"format": 3}')

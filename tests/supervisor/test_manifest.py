from dataclasses import replace

import pytest

from shardkv_supervisor.persistence.manifest import Manifest, NewerFormatError

MANIFEST = Manifest(2, [0, 1], "dump-3.rdb", "base-2.rdb", ["log-2.aof"], marks=[("log-2.aof", 7)])


def test_it_comes_back_as_it_was_written():
    libraries = {b"name": bytes(range(256))}
    manifest = MANIFEST.with_functions(libraries)
    assert Manifest.decode(manifest.encode()) == manifest
    assert Manifest.decode(manifest.encode()).libraries() == libraries


def test_logs_win_over_the_snapshot():
    assert MANIFEST.start() == "base-2.rdb"
    assert replace(MANIFEST, base=None).start() is None
    assert replace(MANIFEST, logs=[]).start() == "dump-3.rdb"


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

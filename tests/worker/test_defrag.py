import itertools
import subprocess
import sys
from unittest.mock import MagicMock, Mock

import pytest

from shardkv.store.snapshot import Snapshot
from shardkv.worker import housekeeping

# In a process of its own, whose heap no other test has used.
THINNING = """
import sys
from shardkv.engine.stats.sample import resident_bytes
from shardkv.runtime.malloc import keep_free_memory
from shardkv.store.keyspace import Keyspace
from shardkv.store.observers import KeyspaceObserver
from shardkv.worker.defrag import Defragmenter

count, size, kept = map(int, sys.argv[1:])
keep_free_memory()
keyspace = Keyspace(1, [0], KeyspaceObserver())
db, defragmenter, empty = keyspace.database(0), Defragmenter(keyspace), resident_bytes()
for number in range(count):
    db.set_string(b"%d" % number, b"%0*d" % (size, number))
defragmenter.note_size()
full = resident_bytes()
for number in range(count):
    if number % kept:
        db.delete(b"%d" % number)
assert defragmenter.is_due()
thinned = resident_bytes()
steps = sum(defragmenter.steps())
assert not defragmenter.is_due()
assert all(db.string(b"%d" % n) == b"%0*d" % (size, n) for n in range(0, count, kept))
print(full - empty, thinned - empty, resident_bytes() - empty, steps)
"""


@pytest.mark.parametrize(("count", "size", "kept"), [(100_000, 400, 20), (20_000, 4000, 2000)])
def test_memory_goes_back_in_steps_although_scattered_keys_stay(count, size, kept):
    argv = [sys.executable, "-P", "-c", THINNING, str(count), str(size), str(kept)]
    full, thinned, shrunk, steps = map(int, subprocess.check_output(argv).split())
    assert thinned > full * 0.8
    assert shrunk < full * 0.4
    assert steps > 50


async def test_steps_are_not_abandoned_when_the_process_loses_the_cpu(monkeypatch):
    """What `release_free_memory` has taken would never be freed."""
    monkeypatch.setattr(housekeeping, "time", Mock(monotonic=itertools.count().__next__))
    steps = iter([True] * 3)
    await housekeeping._work(Mock(), MagicMock(), [lambda: next(steps, False)])
    assert list(steps) == []


def test_a_snapshot_does_not_notice_relocation(local, r):
    values = {b"%d" % number: b"x" * (number % 600) for number in range(3000)}
    r("MSET", *(word for pair in values.items() for word in pair))
    db = local.keyspace.database(0)
    snapshot, entries, originals = Snapshot([db]), [], []
    snapshot.read(entries)
    for relocate in (db.table.relocate, db.table.slots.relocate):
        at = 0
        while at := relocate(at, originals):
            r("SET", at, "changed")
    while snapshot.read(entries, len(entries) + 256):
        pass
    assert len(originals) > 1000
    assert {entry.key: entry.content for entry in entries} == values

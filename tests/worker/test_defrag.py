import itertools
import subprocess
import sys
from unittest.mock import MagicMock, Mock

import pytest

from shardkv.worker import defrag, housekeeping

MB = 1 << 20

# In a process of its own, whose heap no other test has used.
SHRINKING = """
import random, sys
from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.malloc import keep_free_memory
from shardkv.store.keyspace import Keyspace
from shardkv.store.observers import KeyspaceObserver
from shardkv.worker.defrag import Defragmenter

count, size, kept, new_size = map(int, sys.argv[1:])
keep_free_memory()
keyspace = Keyspace(1, [0], KeyspaceObserver())
numbers = random.Random(0).sample(range(count), count)
db, defragmenter, empty = keyspace.database(0), Defragmenter(keyspace), resident_bytes()
for number in range(count):
    db.set_string(b"%d" % number, b"%0*d" % (size, number))
defragmenter.note_size()
for number in numbers:
    if number % kept:
        db.delete(b"%d" % number)
    else:
        db.set_string(b"%d" % number, b"%0*d" % (new_size, number))
assert defragmenter.is_due()
before = resident_bytes()
sizes = [resident_bytes() for step, _ in enumerate(defragmenter.steps()) if step % 10 == 0]
assert len(sizes) > 10 and not defragmenter.is_due()
assert all(db.string(b"%d" % n) == b"%0*d" % (new_size, n) for n in range(0, count, kept))
print(keyspace.footprint(), before - empty, max(sizes) - empty, resident_bytes() - empty)
"""


@pytest.mark.parametrize(
    ("count", "size", "kept", "new_size"),
    [(80_000, 400, 10, 400), (20_000, 2000, 5, 2000), (20_000, 2300, 1, 770)],
)
def test_memory_goes_back_although_scattered_keys_stay(count, size, kept, new_size):
    argv = [sys.executable, "-P", "-c", SHRINKING, *map(str, (count, size, kept, new_size))]
    data, before, peak, after = map(int, subprocess.check_output(argv).split())
    assert before > data * 1.3 + 15 * MB
    assert peak < before + 10 * MB
    assert after < data * 1.3 + 5 * MB


PARKING = """
from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.free_pools import FreePools

def run(steps):
    for _ in steps:
        pass
    return resident_bytes() - empty

pools, empty = FreePools(), resident_bytes()
pins = [b"%0200d" % number for number in range(150_000)][::2000]
sizes = [run(()), run(pools.park())]
others = [b"%0470d" % number for number in range(5000)]
run(pools.unpark())
others += [b"%0470d" % number for number in range(5000, 50_000)]
assert pins == [b"%0200d" % number for number in range(0, 150_000, 2000)]
assert others == [b"%0470d" % number for number in range(50_000)]
print(*sizes, run(()))
"""


def test_free_pools_of_arenas_in_use_are_given_back_and_used_again():
    output = subprocess.check_output([sys.executable, "-P", "-c", PARKING])
    pinned, parked, refilled = map(int, output.split())
    assert pinned > 30 * MB
    assert parked < 6 * MB
    assert refilled < pinned + 10 * MB


def test_parking_does_no_harm_under_another_allocator(monkeypatch):
    monkeypatch.setenv("PYTHONMALLOC", "malloc")
    subprocess.check_output([sys.executable, "-P", "-c", PARKING])


RUNNING_AGAIN = """
from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.malloc import keep_free_memory
from shardkv.store.keyspace import Keyspace
from shardkv.store.observers import KeyspaceObserver
from shardkv.worker.defrag import Defragmenter

def mapped_bytes():
    return int(open("/proc/self/statm").read().split()[0]) * 4096

def run():
    return max(resident_bytes() for _ in defragmenter.steps()) - empty

keep_free_memory()
defragmenter = Defragmenter(Keyspace(1, [0], KeyspaceObserver()))
empty, mapped = resident_bytes(), mapped_bytes()
pins = [b"%0400d" % number for number in range(200_000)][::1000]
peaks = [run(), run()]
del pins
run()
print(*peaks, mapped_bytes() - mapped)
"""


def test_a_run_does_not_take_back_all_that_the_last_one_parked():
    output = subprocess.check_output([sys.executable, "-P", "-c", RUNNING_AGAIN])
    first_peak, second_peak, mapped_when_unpinned = map(int, output.split())
    assert first_peak > 80 * MB
    assert second_peak < 30 * MB
    assert mapped_when_unpinned < 30 * MB


RELEASING = """
from shardkv.engine.stats.resident import resident_bytes
from shardkv.runtime.malloc import keep_free_memory, release_free_memory

keep_free_memory()
b"x" * (200 << 20)
before = resident_bytes()
for _ in release_free_memory():
    buffer = b"x" * 65536
    del buffer
print(resident_bytes() - before)
"""


def test_releasing_the_heap_does_not_chase_its_end_while_clients_are_served():
    assert int(subprocess.check_output([sys.executable, "-P", "-c", RELEASING])) < 5 * MB


class Process:
    """A worker whose sizes and clock a test sets. Its runs free nothing."""

    def __init__(self, monkeypatch):
        self.data, self.resident, self.now = 0, 30 * MB, 0.0
        monkeypatch.setattr(defrag, "resident_bytes", lambda: self.resident)
        monkeypatch.setattr(defrag.Defragmenter, "_run", lambda _: iter(()))
        keyspace = Mock(footprint=lambda: self.data)
        self.defragmenter = defrag.Defragmenter(keyspace, lambda: self.now)

    def runs(self, data, resident):
        """A second passes, which leaves so many megabytes."""
        self.data, self.resident, self.now = data * MB, (30 + resident) * MB, self.now + 1
        self.defragmenter.note_size()
        is_due = self.defragmenter.is_due()
        if is_due:
            list(self.defragmenter.steps())
        return is_due


@pytest.fixture
def process(monkeypatch):
    process = Process(monkeypatch)
    assert not process.runs(1000, 1100)
    return process


def test_a_run_waits_until_the_data_has_halved_or_stopped_shrinking(process):
    runs = [process.runs(data, 1100) for data in (800, 600, 450, 400, 400)]
    assert runs == [False, False, True, False, True]


def test_waste_that_a_run_could_not_remove_starts_no_other(process):
    assert sum(process.runs(300, 1100) for _ in range(1000)) == 1


def test_runs_are_far_apart_while_the_data_goes_up_and_down_a_little(process):
    swings = [(1000, 1000), (900, 1000), (900, 1000), (900, 900)] * 25
    assert 1 <= sum(process.runs(*sizes) for sizes in swings) <= 4


def test_much_waste_starts_a_run_although_the_data_has_not_shrunk(process):
    assert [process.runs(1000, resident) for resident in (1300, 1600, 1600)] == [False, True, False]


async def test_steps_are_not_abandoned_when_the_process_loses_the_cpu(monkeypatch):
    """What `release_free_memory` has taken would never be freed."""
    monkeypatch.setattr(housekeeping, "time", Mock(monotonic=itertools.count().__next__))
    steps = iter([True] * 3)
    await housekeeping._work(Mock(), MagicMock(), [lambda: next(steps, False)])
    assert list(steps) == []

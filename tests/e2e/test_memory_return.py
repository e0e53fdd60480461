from pathlib import Path

from support.disks import shard_info
from support.processes import wait_until

MB = 1 << 20


def test_a_worker_shrinks_after_deletions_and_a_flush(make_server):
    wire = make_server("--appendonly", "no", "--save", "").start().wire()
    rollup = Path(f"/proc/{shard_info(wire, 0)['pid']}/smaps_rollup")

    def resident():
        return int(rollup.read_text().split("Rss:")[1].split()[0]) * 1024

    empty, value = resident(), b"x" * 3000
    for first in range(0, 30_000, 100):
        wire("MSET", *(word for key in range(first, first + 100) for word in (key, value)))
    assert resident() > empty + 80 * MB
    wire("DEL", *(key for key in range(30_000) if key % 4))
    wire("FLUSHALL")
    wait_until(lambda: resident() < empty + 20 * MB)

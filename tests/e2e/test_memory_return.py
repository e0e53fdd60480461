from pathlib import Path

from support import usage
from support.disks import shard_info
from support.processes import wait_until
from support.resp import encode

MB = 1 << 20


def test_a_worker_shrinks_after_deletions_and_a_flush(make_server):
    wire = make_server("--appendonly", "no", "--save", "", "--compression", "no").start().wire()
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


def test_the_server_shrinks_after_slow_readers_have_left(make_server):
    server = make_server("--appendonly", "no", "--save", "").start()
    server.wire(1)("SET", "k", b"x" * MB)
    before = usage.resident(server)
    readers = [server.wire(1) for _ in range(200)]
    for reader in readers:
        reader.socket.sendall(encode("GET", "k") * 500)
    wait_until(lambda: usage.resident(server) > before + 150 * MB)
    for reader in readers:
        reader.close()
    wait_until(lambda: usage.resident(server) < before + 100 * MB)

"""The backlog, against the plain bytes of its stream."""

import random
import tempfile

import pytest

from shardkv.replication.backlog import Backlog

BLOCK = 256 * 1024


def read_all(backlog, offset):
    data = bytearray()
    while offset + len(data) < backlog.end:
        data += backlog.read(offset + len(data))
    return data


@pytest.mark.parametrize("seed", range(8))
def test_it_reads_what_was_appended_whatever_else_is_done(seed):
    rng = random.Random(seed)
    base = rng.choice([0, 12345, 1 << 40])
    backlog, stream = Backlog(base), bytearray()

    def some_offset():
        edges = [*range(backlog.start, backlog.end + 1, BLOCK), backlog.end]
        return rng.choice([rng.choice(edges), rng.randint(backlog.start, backlog.end)])

    for _ in range(150):
        match rng.choice(["append", "append", "append", "truncate", "drop", "spill"]):
            case "append":
                to_edge = -(backlog.end - backlog.start) % BLOCK
                data = rng.randbytes(rng.choice([0, 1, 999, to_edge, to_edge + 1, 2 * BLOCK]))
                backlog.append(data), stream.extend(data)
            case "truncate":
                offset = some_offset()
                backlog.truncate(offset)
                del stream[offset - base :]
            case "drop":
                offset = some_offset()
                backlog.drop_before(offset)
                assert offset - BLOCK < backlog.start <= offset
            case "spill":
                kept = rng.choice([0, 1000, BLOCK])
                backlog.spill(kept, tempfile.TemporaryFile)
                assert backlog.in_memory <= kept + BLOCK
        assert backlog.end == base + len(stream)
        offset = some_offset()
        assert read_all(backlog, offset) == stream[offset - base :]
    backlog.close()


def test_a_read_stops_at_its_limit():
    backlog = Backlog(10)
    backlog.append(b"abcdef")
    assert (backlog.read(11, 2), backlog.read(15, 9)) == (b"bc", b"f")


def test_its_file_reuses_room_and_goes_with_the_last_old_byte():
    backlog = Backlog(0)
    with tempfile.TemporaryFile() as file:
        backlog.append(bytes(4 * BLOCK))
        for _ in range(10):
            backlog.append(bytes(BLOCK)), backlog.spill(0, lambda: file)
            backlog.drop_before(backlog.start + BLOCK)
        assert file.seek(0, 2) == 4 * BLOCK
        backlog.drop_before(backlog.end)
        assert (file.closed, backlog.on_disk) == (True, 0)


def test_a_full_disk_loses_nothing():
    backlog, data = Backlog(0), random.Random(1).randbytes(3 * BLOCK)
    backlog.append(data)
    with open("/dev/full", "r+b") as file, pytest.raises(OSError, match="No space"):
        backlog.spill(0, lambda: file)
    assert read_all(backlog, 0) == data

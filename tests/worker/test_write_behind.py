import errno
import os
import threading

import pytest
import trio

from shardkv.worker import write_behind
from shardkv.worker.write_behind import writing_behind

PIECE = 1 << 16


async def test_writes_go_on_in_order_while_a_sync_is_under_way(tmp_path, monkeypatch):
    may_end, syncs = threading.Event(), []
    monkeypatch.setattr(write_behind, "SYNC_SIZE", 4 * PIECE)
    monkeypatch.setattr(os, "fdatasync", lambda fd: syncs.append(may_end.wait()))
    path, pieces = tmp_path / "file", [bytes([number]) * PIECE for number in range(8)]
    with path.open("wb") as file:
        async with writing_behind(file.fileno(), "") as output:
            for piece in pieces:
                output.append(piece)
                await output.drain_to(0)
            written = path.read_bytes()
            may_end.set()
            output.append(b"end")
    assert written == b"".join(pieces)
    assert path.read_bytes() == written + b"end"
    assert syncs == [True]


async def test_a_failed_sync_stops_the_producer(tmp_path, monkeypatch):
    def fail(fd):
        raise OSError(errno.EIO, "failed")

    monkeypatch.setattr(write_behind, "SYNC_SIZE", 0)
    monkeypatch.setattr(os, "fdatasync", fail)
    with (tmp_path / "file").open("wb") as file, pytest.RaisesGroup(OSError):
        async with writing_behind(file.fileno(), "") as output:
            output.append(b"data")
            await output.drain_to(0)
            await trio.sleep_forever()

import os

import pytest

from shardkv.formats.aof.batches import batch_header
from shardkv.persistence.aof import AppendLog


@pytest.mark.parametrize("most", [7, 100_000, 1 << 30])
def test_a_batch_of_many_large_values_is_whole_however_little_a_write_takes(
    local, r, tmp_path, monkeypatch, most
):
    values = [bytes([number % 256]) * 20_000 for number in range(3 if most == 7 else 300)]
    r("RPUSH", "list", *values)
    pieces = local.keyspace.journal.take_pieces()
    assert any(piece is values[0] for piece in pieces)
    monkeypatch.setattr(os, "writev", lambda fd, some: os.write(fd, b"".join(some)[:most]))
    path = tmp_path / "log"
    path.touch()
    log = AppendLog(str(path))
    assert log.append(pieces, False)
    log.close()
    body = b"".join(pieces)
    assert path.read_bytes() == batch_header(body) + body
    assert log.size == path.stat().st_size


def test_a_log_that_is_cut_keeps_its_opening_and_its_reserved_room(tmp_path):
    path = tmp_path / "log"
    path.touch()
    log = AppendLog(str(path), b"after log-1.aof 5")
    reserved = path.stat().st_blocks
    assert log.append([b"body"], False)
    whole = path.read_bytes()
    log.cut(0)
    assert path.stat().st_size == 0 and path.stat().st_blocks >= reserved // 2
    assert log.append([b"body"], False)
    log.close()
    assert path.read_bytes() == whole

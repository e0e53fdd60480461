"""History makes way on a disk that is full. The disk here is full for as long as a file exists."""

import errno
import os
import shutil
from types import SimpleNamespace

import pytest

from shardkv.persistence import aof
from shardkv.persistence.files import lack_of_room
from shardkv.persistence.kept_files import append_making_room, kept_folders
from shardkv_supervisor.persistence.retention import leave_room

OLDEST, MIDDLE, NEWEST = "1772375400000-1", "1772375400001-0", "1772375400002-0"


@pytest.fixture
def log(tmp_path):
    for name in (MIDDLE, OLDEST, NEWEST, "2026-03"):
        (tmp_path / "history" / name).mkdir(parents=True)
        (tmp_path / "history" / name / "log-1.aof").write_bytes(b"old")
    (tmp_path / "shard-0").mkdir()
    (tmp_path / "shard-0/log-2.aof").touch()
    return tmp_path / "shard-0/log-2.aof"


def fail_while_kept(monkeypatch, log, module, name, code=errno.ENOSPC):
    real = getattr(module, name)

    def call(*arguments):
        if (log.parents[1] / "history" / MIDDLE).exists():
            raise OSError(code, os.strerror(code))
        return real(*arguments)

    monkeypatch.setattr(module, name, call)


def left(log):
    return [folder.name for folder in kept_folders(log.parents[1])]


@pytest.mark.parametrize(("module", "name"), [(os, "writev"), (os, "fdatasync"), (aof, "reserve")])
def test_a_log_gives_up_the_oldest_history_and_does_not_fail(monkeypatch, log, module, name):
    fail_while_kept(monkeypatch, log, module, name)
    appended = aof.AppendLog(str(log))
    assert appended.append([b"effects"], True)
    appended.close()
    assert [log.read_bytes().count(b"effects"), appended.failure, left(log)] == [1, "", [NEWEST]]


def test_a_snapshot_does_so_too(monkeypatch, log):
    with log.open("wb") as file:
        fail_while_kept(monkeypatch, log, os, "write")
        append_making_room(file.fileno(), b"keys", str(log))
    assert [log.read_bytes(), left(log)] == [b"keys", [NEWEST]]


@pytest.mark.parametrize(("data_size", "count"), [(0, 3), (50, 3), (100, 2), (1000, 0)])
def test_history_leaves_room_for_a_save_before_any_write_fails(monkeypatch, log, data_size, count):
    def disk_usage(path):
        return SimpleNamespace(total=1000, free=500 - 100 * len(left(log)))

    monkeypatch.setattr(shutil, "disk_usage", disk_usage)
    leave_room(log.parents[1], data_size)
    assert left(log) == [OLDEST, MIDDLE, NEWEST][3 - count :]
    assert (log.parents[1] / "history/2026-03/log-1.aof").exists()


def test_nothing_is_given_up_in_vain(monkeypatch, log):
    fail_while_kept(monkeypatch, log, os, "posix_fallocate")
    fail_while_kept(monkeypatch, log, os, "writev", errno.EIO)
    appended = aof.AppendLog(str(log))
    assert not appended.append([b"effects"], False)
    appended.close()
    assert lack_of_room(str(log), 0, 1 << 60)
    assert len(left(log)) == 3
    assert [lack_of_room(str(log), 0, 100), left(log)] == ["", [NEWEST]]


def test_a_reader_keeps_no_space_and_a_file_in_use_keeps_its_data(monkeypatch, log):
    history, snapshot = log.parents[1] / "history", log.with_name("dump-1.rdb")
    os.link(history / OLDEST / "log-1.aof", snapshot)
    fail_while_kept(monkeypatch, log, os, "posix_fallocate")
    with (history / MIDDLE / "log-1.aof").open("rb") as reader:
        assert not lack_of_room(str(log), 0, 100)
        assert [reader.read(), snapshot.read_bytes()] == [b"", b"old"]

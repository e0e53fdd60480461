"""`shardkv check FILE`, and where `shardkv backup` writes: standard output, or a dated series."""

import os
import pty
import re
import socket
import subprocess
from pathlib import Path

import pytest

from shardkv_supervisor.tools import check
from support.processes import HOST, SHARDKV, ServerProcess
from support.resp import read_reply

FIXTURES = Path(__file__).parents[1] / "fixtures"
LIBRARY = "#!lua name=lib\nredis.register_function('f', function() return 1 end)"


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    server = ServerProcess(
        SHARDKV, tmp_path_factory.mktemp("files") / "data", "--workers", 2, "--auto-isolate", 0
    )
    try:
        host = server.start().wire()
        host("TENANT SET shop password=shop-secret")
        host("TENANT SET cache password=cache-secret appendfsync=off")
        host("TENANT SET idle password=idle-secret")
        host("MSET a first-value b 2")
        server.wire(3)("RPUSH list x")
        server.login("cache")("SET k v")
        shop = server.login("shop")
        shop("FUNCTION", "LOAD", LIBRARY)
        shop("SELECT 2")
        shop("HSET cart item 1")
        yield server
    finally:
        server.kill()


def backup(port, *arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run([*SHARDKV, "backup", "-p", str(port), *arguments], **options)


@pytest.fixture(scope="module")
def streamed(running):
    result = backup(running.port, "-")
    assert result.returncode == 0
    assert f"{len(result.stdout)} bytes in standard output" in result.stderr.decode()
    return result.stdout


@pytest.fixture
def checked(tmp_path, monkeypatch, capsys):
    """Checks these bytes, and gives the exit status and what was printed."""
    monkeypatch.chdir(tmp_path)

    def run(data, *options):
        Path("x.rdb").write_bytes(data)
        try:
            status = check.main(["x.rdb", *options]) or 0
        except SystemExit as ending:
            status = ending.code
        assert Path("x.rdb").read_bytes() == data
        return status, "".join(capsys.readouterr())

    return run


def rdb(*sections):
    """A file without a checksum, of (db, one-letter key) sections."""
    body = b"".join(b"\xfe%c\x00\x01%b\x01v" % section for section in sections)
    return b"REDIS0011" + body + b"\xff" + bytes(8)


def test_a_streamed_backup_is_listed_by_db_and_tenant(streamed, checked):
    status, text = checked(streamed)
    assert status == 0
    assert text.splitlines() == [
        "db 0: 2 keys",
        "db 3: 1 key",
        "tenant cache: no keys, since it has appendfsync=off",
        "tenant idle: no keys",
        "tenant shop: 1 key in db 2, 1 function library",
        "x.rdb is sound: 4 keys.",
    ]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: data.replace(b"first-value", b"first-valuE"), "checksum mismatch"),
        (lambda data: data[:-9], "truncated"),
        (lambda data: data + data, "more follows"),
        (lambda data: b"", "truncated"),
        (lambda data: b"port 6379\n", "does not start as an RDB file"),
        (lambda data: rdb((0, b"a"), (1, b"a"), (0, b"a")), "occurs twice"),
    ],
)
def test_damage_is_named(streamed, checked, damage, cause):
    status, text = checked(damage(streamed))
    assert status == 1 and cause in text and text.endswith("x.rdb is damaged.\n")


def test_a_db_in_several_sections_is_counted_once_and_no_checksum_is_noted(checked):
    status, text = checked(rdb((0, b"a"), (1, b"a"), (0, b"b")))
    assert status == 0 and text.startswith("db 0: 2 keys\ndb 1: 1 key\n")
    assert "without a checksum" in text


def test_keys_whose_deadlines_have_passed_are_counted_apart(checked):
    data = rdb((0, b"a"), (0, b"b")).replace(b"\x00\x01a", b"\xfc\x01" + bytes(7) + b"\x00\x01a")
    assert checked(data)[1].startswith("db 0: 1 key\n1 key more had deadlines that have passed\n")


@pytest.mark.parametrize("source", ["redis-6.2.6", "redis-8.8.0", "valkey-9.1.0"])
def test_other_servers_files_are_sound(checked, source):
    status, text = checked((FIXTURES / source / "dump.rdb").read_bytes())
    assert status == 0 and re.search(r"is sound: \d\d+ keys", text)


def test_a_type_that_shardkv_lacks_is_not_called_damage(checked):
    status, text = checked((FIXTURES / "redis-8.8.0/array.rdb").read_bytes())
    assert status == 1 and "does not support" in text and "cannot be loaded" in text


def test_a_file_is_not_repaired_and_a_pipe_is_not_read(checked):
    status, text = checked(rdb(), "--repair")
    assert status == 2 and "--repair mends a data directory" in text
    os.mkfifo("pipe")
    with pytest.raises(SystemExit, match="neither a regular file nor a directory"):
        check.main(["pipe"])


def test_progress_on_a_terminal_stays_out_of_the_stream_which_a_terminal_never_gets(
    running, checked
):
    leader, terminal = pty.openpty()
    try:
        assert checked(backup(running.port, "-", stderr=terminal).stdout)[0] == 0
        refused = backup(running.port, "-", stdout=terminal)
    finally:
        os.close(leader)
        os.close(terminal)
    assert refused.returncode == 2 and b"is a terminal" in refused.stderr


def test_a_reader_that_has_gone_fails_the_backup(running):
    reading, writing = os.pipe()
    os.close(reading)
    result = backup(running.port, "-", stdout=writing)
    os.close(writing)
    assert (result.returncode, result.stderr) == (1, b"shardkv: standard output: Broken pipe\n")


def test_keep_deletes_only_the_oldest_of_its_series_and_only_after_a_success(running, tmp_path):
    gone = {"all-20010101T000000Z.rdb", "all-20020101T000000Z.rdb.k1ll3d.partial"}
    kept = {"all-20030101T000000Z.rdb", "all-29990101T000000Z.rdb"}
    foreign = {"all.rdb", "all-by-hand.rdb", "small-20010101T000000Z.rdb"}
    for name in gone | kept | foreign:
        (tmp_path / name).touch()
    assert backup(running.port, "--tenant", "no", "--keep", "1", tmp_path / "all.rdb").returncode
    assert set(os.listdir(tmp_path)) == gone | kept | foreign

    assert backup(running.port, "--keep", "3", tmp_path / "all.rdb").returncode == 0
    (new,) = set(os.listdir(tmp_path)) - kept - foreign
    assert len(os.listdir(tmp_path)) == len(kept | foreign) + 1
    assert (tmp_path / new).read_bytes().startswith(b"REDIS")

    # A name from the future does not displace the file that has just been written.
    assert backup(running.port, "--keep", "1", tmp_path / "all.rdb").returncode == 0
    (last,) = set(os.listdir(tmp_path)) - foreign
    assert last not in kept


@pytest.mark.parametrize("arguments", [("0", "all.rdb"), ("2", "-"), ("2", ".")])
def test_keep_needs_a_count_and_a_files_name(running, tmp_path, arguments):
    result = backup(running.port, "--keep", *arguments, cwd=tmp_path)
    assert result.returncode == 2 and b"--keep" in result.stderr.splitlines()[-1]
    assert not os.listdir(tmp_path)


def test_sigterm_leaves_no_draft(tmp_path):
    with socket.create_server((HOST, 0)) as listener:
        port = str(listener.getsockname()[1])
        tool = subprocess.Popen([*SHARDKV, "backup", "-p", port, tmp_path / "all.rdb"])
        with listener.accept()[0] as peer, peer.makefile("rb") as requests:
            while read_reply(requests) != [b"DUMPALL"]:
                peer.sendall(b"+OK\r\n")
            assert os.listdir(tmp_path)
            tool.terminate()
            assert tool.wait(30) == 143 and not os.listdir(tmp_path)

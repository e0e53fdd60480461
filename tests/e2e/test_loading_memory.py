"""A load takes about the memory that serving did, and a lack of it is never damage."""

import errno
import resource
from pathlib import Path

import lzf
import pytest

from shardkv.engine.registry import COMMANDS, load_commands
from shardkv.formats.source import Source
from shardkv.persistence import loader as loader_module
from shardkv_supervisor.tools.check import main
from support.disks import copy_sample, files_in, shard_info
from support.resp import encode


def peak_memory(wire):
    status = Path(f"/proc/{shard_info(wire, 0)['pid']}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def test_a_replay_frees_what_it_replaces(make_server):
    server = make_server("--compression", "no").start()
    wire = server.wire()
    wire("RPUSH", "list", *(b"%d" % number + bytes(2000) for number in range(1000)))
    serving = peak_memory(wire)
    for _ in range(60):
        assert wire("SORT list BY nosort STORE copy") == 1000
    server.kill()
    assert peak_memory(server.start().wire()) < serving + (20 << 20)


@pytest.mark.parametrize("whose", ["ours", "Redis's"])
def test_a_start_that_runs_out_of_memory_says_so(make_server, whose):
    server = make_server()
    if whose == "ours":
        server.start().wire()("SETRANGE large 500000000 x")
        server.kill()
    else:
        (server.directory / "appendonly.aof").write_bytes(encode("SETRANGE", "k", 500_000_000, "x"))
    before = files_in(server.directory)
    server.program = ["prlimit", f"--data={400 << 20}", *server.program]
    assert server.launch().process.wait(60) == 1
    assert "ran out of memory" in server.log() and "Give shardkv more memory" in server.log()
    assert "corrupt" not in server.log() and "repair" not in server.log()
    assert files_in(server.directory) == before


@pytest.mark.parametrize("place", ["command", "read", "open"])
def test_a_repair_drops_nothing_for_want_of_memory_or_descriptors(tmp_path, monkeypatch, place):
    def fail(*args, **options):
        raise OSError(errno.EMFILE, "Too many open files") if place == "open" else MemoryError

    def source(read, size):
        return Source(fail, size)

    folder = copy_sample(tmp_path / "data")
    before = files_in(folder)
    load_commands()
    if place == "command":
        monkeypatch.setattr(COMMANDS[b"set"], "handler", fail)
    elif place == "read":
        monkeypatch.setattr(loader_module, "Source", source)
    else:
        monkeypatch.setattr(loader_module, "open", fail, raising=False)
    with pytest.raises(SystemExit, match=r"ran out of memory|Too many open files"):
        main(["--repair", str(folder)])
    assert files_in(folder) == before


def test_a_restore_that_runs_out_of_memory_changes_nothing(server):
    wire, restore = server.wire(), server.wire()
    wire("SET old v")
    size = 300 << 20
    packed = lzf.compress(bytes(1 << 20)) * (size >> 20)
    lengths = b"".join(b"\x80" + each.to_bytes(4, "big") for each in (len(packed), size))
    data = b"REDIS0011\0\1k\xc3" + lengths + packed + b"\xff" + bytes(8)
    pid = int(shard_info(wire, 0)["pid"])
    resource.prlimit(pid, resource.RLIMIT_DATA, (size, resource.RLIM_INFINITY))
    assert restore("RESTOREDB", len(data), "REPLACE") == "CONTINUE"
    restore.socket.sendall(data)
    while isinstance(reply := restore.read(), int):
        pass
    assert reply.text.startswith("OOM The worker ran out of memory")
    assert wire("KEYS *") == [b"old"]

"""Starting in a directory that Redis left."""

import json
import os
import re
import shutil
import signal
import time
from pathlib import Path

import pytest

from support.datasets import FIXTURES, dataset, digests
from support.disks import files_in, info, living_processes
from support.processes import wait_until
from support.resp import encode

EXPECTED = json.loads((FIXTURES / "expected.json").read_text())
ONE_KEY = FIXTURES / "redis-4.0.9-one-key.rdb"


@pytest.mark.parametrize(
    "name", ["redis-7.4.7/dump.rdb", "redis-6.2.6/aof-preamble", "valkey-9.1.0/aof-commands"]
)
def test_a_directory_is_imported_and_left_as_it_was(make_server, name):
    server = make_server("--workers", 3, "--appendonly", "yes")
    if name.endswith(".rdb"):
        shutil.copy(FIXTURES / name, server.directory)
    else:
        shutil.copytree(FIXTURES / name, server.directory, dirs_exist_ok=True)
        shutil.copy(ONE_KEY, server.directory / "dump.rdb")
    before = files_in(server.directory)
    wire = server.start().wire()
    assert digests(dataset(wire)) == EXPECTED[name]["keys"]
    assert len(wire("FUNCTION LIST")) == EXPECTED[name]["libraries"]
    assert before.items() <= files_in(server.directory).items()
    assert ("dump.rdb is not imported" in server.log()) != name.endswith(".rdb")
    server.kill()
    wire = server.start().wire()
    assert "not importing" in server.log()
    assert digests(dataset(wire)) == EXPECTED[name]["keys"]
    assert len(wire("FUNCTION LIST")) == EXPECTED[name]["libraries"]


def test_a_file_is_imported_once_into_a_directory_that_never_held_data(server):
    assert server.stop() == 0
    shutil.copy(ONE_KEY, server.directory / "dump.rdb")
    wire = server.start().wire()
    assert [wire("GET tao"), wire("FLUSHALL")] == [b"okamoto", "OK"]
    assert server.stop() == 0
    assert server.start().wire()("DBSIZE") == 0


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGTERM], ids=["logged", "saved"])
def test_a_file_never_replaces_data(make_server, how):
    server = make_server("--appendonly", "yes" if how == signal.SIGKILL else "no").start()
    server.wire(1)("SET mine v")
    server.stop(how)
    shutil.copy(ONE_KEY, server.directory / "dump.rdb")
    assert server.launch().process.wait(30) == 1
    (server.directory / "dump.rdb").unlink()
    server.start()
    assert [server.wire(db)("KEYS *") for db in (0, 1)] == [[], [b"mine"]]


@pytest.mark.parametrize(
    ("name", "content", "cause", "way_out"),
    [
        ("dump.rdb", (FIXTURES / "redis-8.8.0/array.rdb").read_bytes(), "array", "Remove that"),
        ("dump.rdb", b"", "corrupt", "redis-check-rdb"),
        ("dump.rdb", ONE_KEY.read_bytes() + encode("DEL", "tao"), "more follows", "redis-check"),
        ("dump.rdb", b"REDIS0011\xfe\x14\0\1k\1v\xff" + bytes(8), "db 20", "larger --databases"),
        ("appendonly.aof", encode("SELECT", 20), "db 20", "larger --databases"),
        ("appendonly.aof", encode("RENAME", "a", "b"), "RENAME a", "BGREWRITEAOF"),
    ],
    ids=["type", "emptied", "trailing", "saved-db", "logged-db", "command"],
)
def test_what_cannot_be_imported_is_refused_by_name(make_server, name, content, cause, way_out):
    server = make_server()
    (server.directory / name).write_bytes(content)
    assert server.launch().process.wait(30) == 1
    problem, _, advice = server.log().splitlines()[-1].partition(". Nothing was changed. ")
    assert cause in problem.partition(name)[2]
    assert way_out in advice
    assert files_in(server.directory) == {name: content}


def test_a_long_import_shows_its_progress_and_clients_are_told_to_wait(make_server):
    server = make_server()
    log = encode("INCR", "count") * 200_000
    (server.directory / "appendonly.aof").write_bytes(log)
    server.launch()

    def workers():
        titles = {
            pid: Path(f"/proc/{pid}/cmdline").read_bytes() for pid in living_processes(server)
        }
        return [pid for pid, title in titles.items() if re.search(rb"shardkv(\.|: )worker", title)]

    def signal_workers(number):
        for pid in workers():
            os.kill(pid, number)

    def has_begun():
        signal_workers(signal.SIGCONT)
        time.sleep(0.02)  # the length of a step
        signal_workers(signal.SIGSTOP)
        return info(wire)["loading_loaded_bytes"]

    # The workers, and the one that imports, run only in short steps: a long load on any machine.
    wait_until(lambda: len(workers()) == 3)
    signal_workers(signal.SIGSTOP)
    wire = server.wire()
    wait_until(has_begun, 120)
    figures = info(wire)
    assert 0 < figures["loading_loaded_bytes"] < figures["loading_total_bytes"] == len(log)
    assert all(wire(command).text.startswith("LOADING") for command in ("PING", "GET count"))
    wait_until(lambda: "% of 5.0 MB" in server.log())
    signal_workers(signal.SIGCONT)
    wait_until(lambda: wire("GET count") == b"200000")


def test_the_scripts_of_an_old_log_are_run_whatever_the_limits(make_server):
    server = make_server("--maxmemory", 1, "--rename-command", "incr", "")
    script = "redis.call('select', ARGV[1]) redis.call('incr', 'n')"
    log = b"".join(encode("EVAL", script, 0, db) for db in (0, 1, 1))
    (server.directory / "appendonly.aof").write_bytes(log)
    server.start()
    assert [server.wire(db)("GET n") for db in (0, 1)] == [b"1", b"2"]

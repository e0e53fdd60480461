"""What an operator's settings, logs and monitoring rely on."""

import grp
import os
import re
import signal
import subprocess

import pytest

from support.processes import HOST, SHARDKV
from support.resp import Error


def shardkv(*arguments):
    argv = [*SHARDKV, *map(str, arguments)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60)


def test_help_opens_with_examples_and_fits_on_two_screens():
    lines = shardkv("--help").stdout.splitlines()
    assert lines[0] == "Examples:"
    assert len(lines) <= 48 and max(map(len, lines)) <= 80
    assert "--lfu-decay-time" in shardkv("--help", "all").stdout


def test_help_ends_quietly_when_its_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    result = subprocess.run([*SHARDKV, "--help", "all"], stdout=writing, stderr=subprocess.PIPE)
    os.close(writing)
    assert result.stderr == b""


@pytest.mark.parametrize(("typed", "meant"), [("bakup", "backup"), ("--versoin", "--version")])
def test_a_mistyped_command_gets_a_suggestion(typed, meant):
    result = shardkv(typed)
    assert (result.returncode, result.stderr.endswith(f"Did you mean '{meant}'?\n")) == (1, True)


def test_check_config_shows_the_settings_but_no_secret_and_makes_no_file(tmp_path):
    path = tmp_path / "redis.conf"
    path.write_text(
        f"dir {tmp_path}/data\nlogfile {tmp_path}/log\nrequirepass secret\nuser app on >secret\n"
        "rename-command CONFIG secret\nmasterauth secret\nmaxmemory 1kb\n"
    )
    result = shardkv(path, "--check-config", "--hz", 20)
    assert result.returncode == 0 and "secret" not in result.stdout
    assert {"maxmemory 1024", "hz 20"} < set(result.stdout.splitlines())
    assert os.listdir(tmp_path) == ["redis.conf"]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--maxmemroy 1", "Did you mean 'maxmemory'?"),
        ("--user app +nonesuch", "Error in user declaration 'app'"),
        ("--tls-port 1", "tls-port needs tls-cert-file"),
        ("--logfile /missing/log", "cannot open logfile /missing/log: No such file"),
        ("--rename-command FLUSHALL GET", "would have the same name"),
        ("--unixsocket s --unixsocketgroup no-such-group", "there is no group 'no-such-group'"),
    ],
)
def test_check_config_refuses_what_the_start_would(flags, complaint):
    result = shardkv("--check-config", *flags.split())
    assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
    assert complaint in result.stderr


def test_the_unix_socket_gets_its_group(make_server, tmp_path_factory):
    ids = [each.gr_gid for each in grp.getgrall()] if os.getuid() == 0 else os.getgroups()
    group = grp.getgrgid(max(ids, default=os.getgid()))
    path = tmp_path_factory.mktemp("s") / "s"
    make_server("--unixsocket", path, "--unixsocketgroup", group.gr_name).start()
    assert path.stat().st_gid == group.gr_gid


def test_a_log_that_cannot_be_reopened_goes_on_in_the_old_file(make_server, tmp_path):
    folder = tmp_path / "logs"
    folder.mkdir()
    server = make_server("--logfile", folder / "log").start()
    folder.rename(tmp_path / "gone")
    assert server.stop(signal.SIGTERM) == 0
    assert "shardkv has stopped" in (tmp_path / "gone/log").read_text()


@pytest.mark.parametrize("new_name", ["", "secret-name"])
def test_restore_is_no_way_round_a_removed_flushdb(make_server, tmp_path, new_name):
    server = make_server("--rename-command", "FLUSHDB", new_name).start()
    address, file = ("-h", HOST, "-p", server.port), tmp_path / "empty.rdb"
    assert shardkv("backup", *address, "--db", 1, file).returncode == 0
    server.wire()("SET k v")
    refused = shardkv("restore", *address, "--db", 0, "--replace", file)
    assert "does the work of FLUSHDB, which is disabled" in refused.stderr
    assert server.wire()("GET k") == b"v"
    assert shardkv("restore", *address, "--db", 1, file).returncode == 0


@pytest.mark.parametrize(
    ("removed", "line"), [("SYNC", "DUMPALL"), ("DUMP", "DUMPDB"), ("RESTORE", "RESTOREDB 1")]
)
def test_no_transfer_does_the_work_of_a_removed_command(make_server, removed, line):
    reply = make_server("--rename-command", removed, "").start().wire()(line)
    assert reply.text.endswith(f"does the work of {removed}, which is disabled")


@pytest.mark.parametrize(
    ("rules", "is_allowed"),
    [
        ("+@all", True),
        ("+@all -flushdb", False),
        ("+@all -restore", False),
        ("+restoredb", True),
        ("+restoredb -flushdb", False),
    ],
)
def test_replacing_a_db_follows_the_rule_for_flushdb(reused_server, rules, is_allowed):
    admin = reused_server.wire()
    assert admin(f"ACL SETUSER app on ~* {rules}") == "OK"
    assert (admin("ACL DRYRUN app RESTOREDB 1 replace") == "OK") == is_allowed


def test_info_gives_the_policy_of_the_selected_db(make_server):
    flags = ("--maxmemory-policy", "allkeys-lru", "--db-maxmemory-policy", 1, "noeviction")
    server = make_server(*flags).start()
    policies = [server.client(db).info()["maxmemory_policy"] for db in (0, 1)]
    assert policies == ["allkeys-lru", "noeviction"]


def test_fresh_data_does_not_look_fragmented(server):
    client = server.client()
    for batch in range(24):
        client.mset({f"{batch}:{n}": os.urandom(1000) for n in range(1000)})
    info = client.info("memory")
    assert 0.9 < info["mem_fragmentation_ratio"] < 1.3
    parts = ("used_memory", "mem_clients_normal", "mem_process_overhead", "mem_fragmentation_bytes")
    assert sum(info[name] for name in parts) == info["used_memory_rss"]


def test_debug_object_gives_the_sizes_of_strings_as_redis_does(reused_server, make_server):
    reference = make_server("--enable-debug-command", "local", real=True).start()
    wires = [reused_server.wire(), reference.wire()]
    for value in (12, "short", bytes(range(200))):
        assert [wire("SET", "k", value) for wire in wires] == ["OK", "OK"]
        ours, theirs = (re.search(r"refc.* lru:", wire("DEBUG OBJECT k"))[0] for wire in wires)
        assert ours == theirs


def test_redis_py_reads_debug_object(reused_server):
    client = reused_server.client()
    client.rpush("k", *[os.urandom(100) for _ in range(1000)])
    assert client.debug_object("k")["serializedlength"] == pytest.approx(100_000, rel=0.05)
    assert reused_server.wire()("DEBUG OBJECT missing") == Error("ERR no such key")

import io
import random
from dataclasses import asdict
from pathlib import Path

import msgpack
import pytest

from shardkv.config.catalog import BY_NAME
from shardkv.config.errors import ConfigError
from shardkv.config.live import config_get
from shardkv.config.reader import read_settings
from shardkv.config.rewrite import rewrite_config
from shardkv.config.settings import Settings


@pytest.fixture(autouse=True)
def in_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(content, *flags):
    Path("redis.conf").write_bytes(content.encode() if isinstance(content, str) else content)
    return read_settings(["redis.conf", *flags])[0]


def complaint(content, *flags):
    with pytest.raises(ConfigError) as caught:
        read(content, *flags)
    return str(caught.value)


def test_defaults_keep_data_and_stay_local(tmp_path):
    settings, inert = read_settings([])
    assert (settings.appendonly, settings.bind, inert) == (True, ["127.0.0.1", "-::1"], [])
    assert settings == Settings(dir=str(tmp_path / "shardkv-data"))


def test_settings_survive_msgpack():
    settings = read("db-name 1 cache\nuser a on\nrename-command KEYS ''\nio-threads 4")
    packed = msgpack.packb(asdict(settings))
    assert Settings(**msgpack.unpackb(packed, strict_map_key=False)) == settings


def test_file_as_windows_saves_it():
    settings = read(b"\xef\xbb\xbfPORT 7000\r\n  # it's caf\xe9\r\n\r\n\tAppendFsync ALWAYS \r\n")
    assert (settings.port, settings.appendfsync) == (7000, "always")


@pytest.mark.parametrize(
    ("line", "attribute", "value"),
    [
        ("maxmemory 2K", "maxmemory", 2000),
        ("maxmemory 2Gb", "maxmemory", 2 << 30),
        ("maxmemory-clients 10%", "maxmemory_clients", -10),
        ("unixsocketperm 770", "unixsocketperm", 0o770),
        ("hz 9000", "hz", 500),
        ("hash-max-ziplist-entries 5", "hash_max_listpack_entries", 5),
        (r'requirepass "a b\xff#"', "requirepass", "a b\udcff#"),
        ("bind * -::*", "bind", ["*", "-::*"]),
        ("save 900 1\nsave 60 5 30 9", "save", [[900, 1], [60, 5], [30, 9]]),
        ('save 900 1\nsave ""', "save", []),
        ('rename-command FLUSHALL ""', "rename_command", {"flushall": ""}),
        ("user a on >x\nuser b", "user", [["a", "on", ">x"], ["b"]]),
        ("db-shard 3 0\ndb-shard 4 1", "db_shard", {3: "0", 4: "1"}),
        ('tls-protocols "TLSv1.3 TLSv1.2"', "tls_protocols", "tlsv1.2 tlsv1.3"),
        ("notify-keyspace-events EKg$lshzxetd", "notify_keyspace_events", "AKE"),
    ],
)
def test_values(line, attribute, value):
    assert getattr(read(line), attribute) == value


@pytest.mark.parametrize(
    ("flags", "attribute", "value"),
    [
        (["--port", "2", "--port", "3"], "port", 3),
        (["--port=2"], "port", 2),
        (["--port 2"], "port", 2),
        (["--save", ""], "save", []),
        (["--save", "--port", "2"], "save", []),
        (["--save", "100 6"], "save", [[9, 9], [100, 6]]),
        (["--bind", "::1", "-10.0.0.1"], "bind", ["::1", "-10.0.0.1"]),
        (["--requirepass", "--it's so"], "requirepass", "--it's so"),
        (["--requirepass", "-"], "requirepass", "-"),
        (["--db-maxmemory", "1", "1kb", "--db-maxmemory", "2 5"], "db_maxmemory", {1: 1024, 2: 5}),
    ],
)
def test_flags_follow_the_file(flags, attribute, value):
    assert getattr(read("port 1\nsave 9 9", *flags), attribute) == value


@pytest.mark.parametrize("arguments", [["-", "--port", "2"], ["--port", "2", "-"]])
def test_standard_input_comes_before_flags(arguments, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"port 1\nhz 50\n")))
    settings, _ = read_settings(arguments)
    assert (settings.port, settings.hz, settings.config_file) == (2, 50, "")


def test_relative_paths_start_at_dir(tmp_path):
    assert read("logfile log").logfile == str(tmp_path / "log")
    assert read("logfile log\ndir data").logfile == str(tmp_path / "data/log")


def test_includes_are_read_in_place_and_in_order():
    Path("b.inc").write_text("port 2\nhz 2")
    Path("a.inc").write_text("port 1\ntimeout 1")
    settings = read("timeout 9\ninclude *.inc\ninclude none/*\nhz 3")
    assert (settings.port, settings.timeout, settings.hz) == (2, 1, 3)


def test_includes_that_multiply_are_refused():
    for level in range(12):
        Path(f"{level}").write_text(f"include {level + 1}\n" * 9)
    Path("12").write_text("")
    assert "too many includes" in complaint("include 0")


def test_directives_without_effect_are_named_once():
    flags = ["--io-threads", "2", "--slave-read-only", "no", "--io-threads", "4"]
    settings, inert = read_settings([*flags, "--cluster-enabled", "no", "--slaveof", "NO", "ONE"])
    assert inert == ["io-threads"]
    assert config_get(settings, [b"io-threads"]) == [(b"io-threads", b"4")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nmaxmemroy 1", "redis.conf:2: unknown directive 'maxmemroy'. Did you mean 'maxmemory'?"),
        ("port=1", "expected a space after 'port'"),
        ("port 70000", "redis.conf:1: port: argument must be between 0 and 65535"),
        ("port " + "9" * 5000, "couldn't be parsed into an integer"),
        ("port 1 # mine", "a comment needs a line of its own"),
        ("bind ::1 # mine", "a comment needs a line of its own"),
        ("bind", "wrong number of arguments"),
        ("maxmemory 1.5gb", "must be a memory value"),
        ("save 900", "Invalid save parameters"),
        ('dir "a', "redis.conf:1: unbalanced quotes"),
        (r'dir "a\x00"', "NUL"),
        ("dbfilename ../x", "can't be a path"),
        ("replicaof 127.0.0.1 99999", "Invalid master port"),
        ("cluster-enabled yes", "cluster mode is not supported"),
        ("cluster-enabled yes", "cluster mode is not supported"),
        ("loadmodule x.so", "modules are not supported"),
        ("include missing", "redis.conf:1: include: cannot read"),
        ("include ./redis.conf", "includes itself"),
        ("include /dev/zero", "over 16 MB"),
        ("db-name 4 x\ndatabases 4", "redis.conf:1: db-name: there is no db 4"),
        ("workers 2\ndb-shard 0 2", "there is no worker 2"),
        ("tenant a port=6379", "redis.conf:1: tenant: a: port: the server has 6379 already"),
        ("tenant a unixsocket=/s\ntenant b unixsocket=/s", "b: unixsocket: tenant a has /s"),
        ("tenant a dbs=3, 4", "dbs: argument must be db numbers with commas and no spaces"),
        ("user a\nuser a", "declared twice"),
        ("user a\naclfile users", "not in both"),
        ("port 1".encode("utf-16"), "Save it as UTF-8"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_mistakes_name_their_cause(content, message):
    assert message in complaint(content)


@pytest.mark.parametrize(
    "content",
    [
        "requirepass hunter2 x",
        'requirepass "hunter2',
        "requirepas hunter2",
        "requirepass=hunter2",
        "requirepasshunter2",
        "requirepass x\nhunter2",
        "port 1 requirepass hunter2",
        "masterauth hunter2 x",
        "usr a >hunter2",
        "user a >hunter2\nuser a >hunter2",
    ],
)
def test_no_error_repeats_a_password(content):
    assert "hunter2" not in complaint(content)


def test_fuzzed_files_are_refused_in_one_line_or_can_be_written_back():
    rng = random.Random(6)
    names = [name.encode() for name in BY_NAME] + [b"include", b"save", b"db-name", b"user"] * 9
    words = (
        rb"""0 1 3 -1 yes no 1mb 5% "" "a b" '"' " \ # "\x00" "\n" normal KEA 1e9 * now""".split()
    )
    accepted = 0
    for _ in range(1500):
        pool = [*words, rng.randbytes(3), b"9" * 30]
        line = b" ".join([rng.choice(names), *rng.choices(pool, k=rng.choice([0, 1, 1, 2, 4]))])
        try:
            settings = read(line)
        except ConfigError as error:
            assert str(error).startswith("redis.conf") and str(error).isprintable()
            continue
        accepted += 1
        Path("redis.conf").write_bytes(b"")
        rewrite_config(settings)
        assert config_get(read_settings(["redis.conf"])[0], [b"*"]) == config_get(settings, [b"*"])
    assert accepted > 100


def test_a_stated_appendonly_is_told_from_the_default(tmp_path):
    (tmp_path / "redis.conf").write_text("appendonly yes\n")
    assert not read_settings([])[0].appendonly_given
    assert read_settings(["--appendonly", "no"])[0].appendonly_given
    assert read_settings([str(tmp_path / "redis.conf")])[0].appendonly_given


@pytest.mark.parametrize(
    ("flags", "attribute", "value"),
    [
        (["--save", '""'], "save", []),
        (["--save", "''"], "save", []),
        (["--bind", "127.0.0.1", ""], "bind", ["127.0.0.1"]),
        (["--maxmemory", ""], "maxmemory", 0),
        (["--maxmemory", "mb"], "maxmemory", 0),
        (["--maxmemory", str(2**64 - 1)], "maxmemory", 2**63 - 1),
        (["--unixsocketperm", ""], "unixsocketperm", 0),
        (["--dbfilename", ""], "dbfilename", "dump.rdb"),
        (["--user", ""], "user", []),
        (["", "--port", "1"], "port", 1),
        (["--maxmemory-policy", "allkeys-lrm"], "maxmemory_policy", "allkeys-lrm"),
        (["--notify-keyspace-events", "KaAco"], "notify_keyspace_events", "AocK"),
        (["--shutdown-on-sigterm", "failover safe"], "shutdown_on_sigterm", "safe failover"),
        (
            ["--rename-command", "KEYS", "k", "--rename-command", "k", ""],
            "rename_command",
            {"keys": ""},
        ),
    ],
)
def test_what_real_servers_take_is_taken(flags, attribute, value):
    assert getattr(read_settings(flags)[0], attribute) == value


def test_what_has_no_effect_is_named():
    flags = ["--tls-ciphersuites", "TLS_AES_128_GCM_SHA256", "--notify-keyspace-events", "hST"]
    assert read_settings(flags)[1] == ["tls-ciphersuites", "ST in notify-keyspace-events"]

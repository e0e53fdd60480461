import pytest

from shardkv.config.errors import ConfigError
from shardkv.config.live import config_get, config_set
from shardkv.config.settings import Settings


def test_get_matches_in_any_case_and_lists_each_name_once():
    found = config_get(Settings(), [b"MAXMEMORY", b"MAXMEMOR?", b"lua-time-*", b"nothing"])
    assert found == [(b"MAXMEMORY", b"0"), (b"lua-time-limit", b"5000")]


def test_hidden_directives_must_be_spelt_out():
    assert config_get(Settings(), [b"rdb-key-save-*", b"user", b"rename-command"]) == []
    assert config_get(Settings(), [b"rdb-key-save-delay"]) == [(b"rdb-key-save-delay", b"0")]


def test_everything_can_be_set_to_what_get_gives():
    settings = Settings(db_name={1: "my cache", 2: "it's"}, db_shard={3: "0"}, unixsocketperm=0o700)
    pairs = config_get(settings, [b"*"])
    assert config_get(config_set(settings, pairs), [b"*"]) == pairs


@pytest.mark.parametrize(
    ("name", "given", "shown"),
    [
        (b"save", b"100 6", b"100 6"),
        (b"save", b"", b""),
        (b"requirepass", b'a "\xff', b'a "\xff'),
        (b"maxmemory-clients", b"5%", b"5%"),
        (b"repl-backlog-size", b"2kb", b"2048"),
        (b"shutdown-on-sigint", b"now NOSAVE", b"nosave now"),
        (b"latency-tracking-info-percentiles", b"0.0 50.50 100", b"0 50.5 100"),
        (
            b"client-output-buffer-limit",
            b"replica 1kb 2 3 pubsub 4 5 6",
            b"normal 0 0 0 slave 1024 2 3 pubsub 4 5 6",
        ),
    ],
)
def test_set_then_get(name, given, shown):
    assert config_get(config_set(Settings(), [(name, given)]), [name]) == [(name, shown)]


def test_a_db_changes_alone():
    before = Settings(db_maxmemory={1: 5, 2: 6})
    assert config_set(before, [(b"db-maxmemory", b"1 1kb")]).db_maxmemory == {1: 1024, 2: 6}
    assert config_set(before, [(b"db-maxmemory", b"1 0mb")]).db_maxmemory == {2: 6}


def test_a_failed_set_changes_nothing():
    settings = Settings()
    with pytest.raises(ConfigError):
        config_set(settings, [(b"db-name", b"1 a"), (b"io-threads", b"2"), (b"hz", b"x")])
    assert settings == Settings()


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("port", "1", "can't set immutable config"),
        ("tcp-backlog", "1", "can't set immutable config"),
        ("logfile", "x", "can't set immutable config"),
        ("dir", "x", "can't set protected config"),
        ("dbfilename", "../x", "can't set protected config"),
        ("tls-key-file", "x", "can't set protected config"),
        ("timeout", "1", "duplicate parameter"),
        ("appendonly", "1", "argument must be 'yes' or 'no'"),
        ("maxmemory-samples", "0", "argument must be between 1 and 64 inclusive"),
        ("maxmemory-clients", "101%", "percentage argument must be less or equal to 100"),
        ("db-maxmemory", "16 1", "there is no db 16: databases is 16"),
        ("db-name", "1 a,b", "a name has at most 128 printable characters, and no ',' or '='"),
        ("cluster-enabled", "yes", "cluster mode is not supported"),
    ],
)
def test_failures_use_the_words_of_redis(name, value, reason):
    with pytest.raises(ConfigError) as caught:
        config_set(Settings(), [(b"timeout", b"1"), (name.encode(), value.encode())])
    prefix = f"CONFIG SET failed (possibly related to argument '{name}')"
    assert str(caught.value) == f"{prefix} - {reason}"


def test_an_unknown_name_cannot_break_the_reply():
    with pytest.raises(ConfigError) as caught:
        config_set(Settings(), [(b"a\r\n\xffb", b"")])
    assert str(caught.value) == "Unknown option or number of arguments for CONFIG SET - 'a   b'"

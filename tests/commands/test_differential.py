import pytest

from support.datasets import load_redis_logs, redis_files
from support.differential import FAMILIES, MIXED, VALKEY_ONLY, Workload, compare, contents
from support.local import LocalServer
from support.processes import REDIS, REDIS_7_2, VALKEY
from support.resp import Error

COMMANDS = 3000
every_workload = pytest.mark.parametrize("family", [*FAMILIES, MIXED])


@every_workload
@pytest.mark.parametrize("protocol", [2, 3], ids="resp{}".format)
def test_replies_are_those_of_redis(reference, family, protocol):
    workload = Workload(family)
    theirs = reference.wire()
    workload.configure(theirs)
    theirs("HELLO", protocol)
    ours = LocalServer(**workload.settings()).client(resp3=protocol == 3)
    compare(ours, theirs, workload, seed=protocol, count=COMMANDS)


@pytest.mark.parametrize("protocol", [2, 3], ids="resp{}".format)
def test_valkeys_own_commands_reply_as_there(make_server, protocol):
    theirs = make_server(real=VALKEY).start().wire()
    theirs("HELLO", protocol)
    ours = LocalServer().client(resp3=protocol == 3)
    compare(ours, theirs, Workload(VALKEY_ONLY), seed=protocol, count=COMMANDS)


@pytest.mark.parametrize("program", [REDIS_7_2, VALKEY])
@pytest.mark.parametrize("family", ["bitmaps", "streams", "strings", "zsets", VALKEY_ONLY])
def test_servers_that_lack_the_commands_can_replay_the_journal(make_server, program, family):
    workload = Workload(family)
    original = LocalServer(**workload.settings())
    client, theirs = original.client(), make_server(real=program).start().wire()
    for number, command in enumerate(workload.commands(seed=4, count=COMMANDS // 2), 1):
        if program == REDIS_7_2 and command[0] == b"HSETEX" and b"EXAT" in command:
            continue  # It has no deadlines on fields.
        client(*command)
        for effect in original.effects():
            assert not isinstance(theirs(*effect), Error), (command, effect)
        if number % 100 == 0:
            assert _by_value(contents(theirs)) == _by_value(contents(client)), f"by {number}"


@pytest.mark.parametrize(("program", "family"), [(REDIS, MIXED), (VALKEY, VALKEY_ONLY)])
def test_the_effects_that_newer_servers_log_are_replayed(make_server, program, family):
    """They send the same effects to their replicas."""
    server = make_server("--appendonly", "yes", real=program).start()
    workload, theirs = Workload(family), server.wire()
    for command in workload.commands(seed=5, count=COMMANDS):
        theirs(*command)
    expected = contents(theirs)
    server.stop()
    ours = LocalServer()
    load_redis_logs(ours, *redis_files(server.directory))
    assert _by_value(contents(ours.client())) == _by_value(expected)


def _by_value(data):
    """Servers print some scores differently."""
    return {
        key: (value[::2], [*map(float, value[1::2])]) if kind == "zset" else (value, timed)
        for key, (kind, value, timed) in data.items()
    }


@pytest.mark.parametrize("family", [*FAMILIES, MIXED, VALKEY_ONLY])
def test_replaying_the_journal_gives_the_same_data(family):
    workload = Workload(family)
    original, replica = LocalServer(**workload.settings()), LocalServer(**workload.settings())
    client, replayer = original.client(), replica.client()
    replica.advance(12_345)  # a relative time in the journal would show
    replica.keyspace.execution.set_loading(True)
    for number, command in enumerate(workload.commands(seed=1, count=COMMANDS), 1):
        client(*command)
        for effect in original.effects():
            if effect[0] != b"SELECT":
                assert not isinstance(replayer(*effect), Error), (command, effect)
        if number % 20 == 0:
            data = contents(client)
            assert contents(replayer) == data, f"by command {number}"
            for key in data:
                assert replayer("PEXPIRETIME", key) == client("PEXPIRETIME", key)

import pytest

from support.differential import FAMILIES, MIXED, Workload, compare, contents
from support.local import LocalServer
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


@every_workload
def test_replaying_the_journal_gives_the_same_data(family):
    workload = Workload(family)
    original, replica = LocalServer(**workload.settings()), LocalServer(**workload.settings())
    client, replayer = original.client(), replica.client()
    replica.advance(12_345)  # a relative time in the journal would show
    replica.keyspace.execution.loading = True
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

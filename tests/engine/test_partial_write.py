"""A write that fails half-way must not leave memory and log apart."""

import pytest

from shardkv.persistence.replay import Replayer
from shardkv.protocol.errors import ReplyError
from support.datasets import dataset
from support.local import LocalServer
from support.resp import Error

SETUP = ["SET a 1 EX 100", "SET b 2", "RPUSH list x y", "SELECT 1", "SET other 3", "SELECT 0"]


def replayed(local):
    copy = LocalServer()
    copy.keyspace.execution.set_loading(True)
    Replayer(copy.context).run(local.keyspace.journal.take())
    return dataset(copy.client())


@pytest.mark.parametrize("failure", [KeyError("a fault"), ReplyError(b"ERR too late")])
@pytest.mark.parametrize(
    ("sent", "done"),
    [
        ("MSET a 5 b 6 c 7", "a 5"),
        ("DEL a b", "a"),
        ("RPUSH list 1 2 3", "list 1"),
        ("MOVE a 1", "a 1"),
        ("FLUSHDB", ""),
    ],
)
def test_the_log_gets_what_was_really_done(local, r, monkeypatch, sent, done, failure):
    for line in SETUP:
        r(line)
    before = dataset(r)
    command = local.context.commands[sent.split()[0].encode()]
    handler = command.handler

    def fail_half_way(call):
        whole, call.args = call.args, done.encode().split()
        handler(call)
        call.args = whole
        raise failure

    with monkeypatch.context() as patch:
        patch.setattr(command, "handler", fail_half_way)
        assert isinstance(r(sent), Error)
    assert replayed(local) == dataset(r) != before

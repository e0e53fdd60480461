"""The differential tests, inside a tenant and beside a neighbour that sends the same commands."""

import pytest

from support.differential import FAMILIES, MIXED, Workload, compare
from support.processes import free_port
from support.resp import encode

COMMANDS = 600


@pytest.mark.parametrize("protocol", [2, 3], ids="resp{}".format)
@pytest.mark.parametrize("way", ["login", "port"])
def test_replies_are_those_of_redis(server, reference, host, blog, add_tenant, way, protocol):
    port = free_port()
    ours = add_tenant(server, "shop", "worker=1", f"port={port}")
    if way == "port":
        ours = server.wire(port=port)
        assert ours("AUTH shop-secret") == "OK"
    theirs = reference.wire()
    for wire in (ours, theirs):
        wire("HELLO", protocol)
    blog.send("CLIENT REPLY OFF")
    for family in [*FAMILIES, MIXED]:
        workload = Workload(family)
        workload.configure(host)
        workload.configure(theirs)
        for wire in (ours, theirs):
            assert [wire("FLUSHALL"), wire("SCRIPT FLUSH"), wire("SELECT 0")] == ["OK"] * 3
        blog.socket.sendall(b"".join(encode(*words) for words in workload.commands(9, COMMANDS)))
        compare(ours, theirs, workload, seed=protocol, count=COMMANDS)

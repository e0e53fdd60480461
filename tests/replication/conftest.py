import pytest

from support.replication import ScriptedMaster, follow


@pytest.fixture
def standby(make_server):
    """Its dbs are divided otherwise than those of `server`."""
    return make_server("--workers", 3).start()


@pytest.fixture
def master(server):
    return server.wire()


@pytest.fixture
def replica(server, standby):
    wire = standby.wire()
    follow(wire, server.port)
    return wire


@pytest.fixture
def scripted():
    scripted = ScriptedMaster()
    yield scripted
    scripted.close()

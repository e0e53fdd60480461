import pytest


@pytest.fixture
def add_tenant():
    """Creates a tenant whose password is its name and "-secret", and gives a wire in it."""

    def add(server, name, *options):
        host = server.wire()
        assert host("TENANT", "SET", name, f"password={name}-secret", *options) == "OK"
        host.close()
        return server.login(name)

    return add


@pytest.fixture
def host(server):
    return server.wire()


@pytest.fixture
def shop(server, add_tenant):
    return add_tenant(server, "shop", "worker=1")


@pytest.fixture
def blog(server, add_tenant):
    """The shop's neighbour on its worker."""
    return add_tenant(server, "blog", "worker=1")

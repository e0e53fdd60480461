"""A tenant's own CLIENT PAUSE and `min-replicas-to-write`."""

import select

from support.disks import info
from support.processes import wait_until
from support.replication import attach


def is_waiting(wire):
    return not select.select([wire.socket], [], [], 0)[0]


def test_a_pause_holds_back_the_tenants_writes_alone(server, host, shop, blog):
    writer = server.login("shop")
    assert shop("CLIENT PAUSE 100000 WRITE") == "OK"
    writer.send("SET a 1")
    assert blog("SET a 2") == host("SET a 3") == blog("CLIENT UNPAUSE") == "OK"
    assert shop("GET a") is None and is_waiting(writer)
    assert [info(w, "clients")["paused_actions"] for w in (shop, blog)] == ["write", "none"]
    assert shop("CLIENT UNPAUSE") == writer.read() == "OK"


def test_a_pause_ends_by_itself_or_by_the_host_or_with_its_tenant(server, host, shop, add_tenant):
    assert shop("CLIENT PAUSE 20") == shop("SET a 1") == shop("CLIENT PAUSE 100000 ALL") == "OK"
    shop.send("GET a")
    assert host("DBSIZE") == 0 and is_waiting(shop)
    assert (host("CLIENT UNPAUSE"), shop.read()) == ("OK", b"1")
    shop("CLIENT PAUSE 100000 ALL"), host("TENANT DELETE shop FORCE")
    assert add_tenant(server, "shop")("SET a 1") == "OK"


def test_a_paused_tenant_neither_expires_nor_evicts(server, host, shop, blog):
    shop("SETRANGE large 500000 x")
    for command in ("MULTI", "SET due 1 PX 100", "CLIENT PAUSE 100000 WRITE", "EXEC"):
        shop(command)
    host("TENANT SET shop maxmemory=200kb maxmemory-policy=allkeys-lru")
    writer = server.login("shop")
    writer.send("SET a 1")
    blog("SET due 1 PX 100")
    wait_until(lambda: blog("DBSIZE") == 0)
    assert (shop("GET due"), shop("DBSIZE")) == (None, 2)
    assert shop("CLIENT UNPAUSE") == writer.read() == "OK"
    wait_until(lambda: shop("KEYS *") == [b"a"] and shop("DBSIZE") == 1)


def test_a_tenant_can_require_replicas_of_its_own(server, host, shop, blog):
    assert shop("CONFIG SET min-replicas-to-write 1") == "OK"
    assert shop("SET a 1").text.startswith("NOREPLICAS")
    assert blog("SET a 1") == host("SET a 1") == "OK"
    assert [w("CONFIG GET min-replicas-to-write")[1] for w in (shop, blog)] == [b"1", b"0"]
    assert shop("CONFIG SET min-replicas-to-write x").text.startswith("ERR")
    attach(server.login("shop"))
    wait_until(lambda: shop("SET a 1") == "OK")

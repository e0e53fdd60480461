"""Two tenants and the host use the same names, and none can tell."""

import hashlib

from support.listening import pushes, resp3
from support.processes import free_port, wait_until
from support.resp import Error

OUT_OF_RANGE = Error("ERR DB index is out of range")


def test_db_numbers_are_the_tenants_own(server, host, shop, blog):
    for wire, value in ((host, "h"), (shop, "s"), (blog, "b")):
        assert [wire("SET", "k", value), wire("COPY k c DB 1"), wire("COPY k d DB 0")] == [
            "OK",
            1,
            1,
        ]
        assert [wire("MOVE k 2"), wire("SWAPDB 2 15")] == [1, "OK"]
        for line in ("SELECT 16", "SELECT -1", "MOVE d 16", "SWAPDB 0 32", "COPY d e DB 17"):
            assert wire(line) == OUT_OF_RANGE
    server.kill()
    server.start()
    for wire, value in ((server.wire(), b"h"), (server.login("shop"), b"s")):
        script = "redis.call('select', 15) return redis.call('get', 'k')"
        assert [wire("EVAL", script, 0), wire("GET d")] == [value, value]
        assert [wire(line) for line in ("MULTI", "SELECT 1", "GET c", "EXEC")][-1] == ["OK", value]


def test_flushall_empties_one_namespace(host, shop, blog):
    wires = [host, shop, blog]
    for flushing in wires:
        for wire in wires:
            wire("SET k v")
        assert flushing("FLUSHALL") == "OK"
        assert [wire("DBSIZE") for wire in wires] == [int(wire is not flushing) for wire in wires]


def test_channels_and_keyspace_events_stay_in_their_tenant(server, host, shop, blog):
    listeners = {name: server.login(name) for name in ("shop", "blog")} | {"host": server.wire()}
    for listener in listeners.values():
        listener("PSUBSCRIBE *")
    assert shop("CONFIG SET notify-keyspace-events K$") == "OK"
    assert [shop("SELECT 3"), shop("SET k v"), blog("SET k v"), host("SET k v")] == ["OK"] * 4
    assert listeners["shop"].read()[2:] == [b"__keyspace@3__:k", b"set"]
    for name, wire in (("shop", shop), ("blog", blog), ("host", host)):
        assert [wire("PUBLISH", "news", name), wire("PUBSUB NUMPAT")] == [1, 1]
    for name, listener in listeners.items():
        assert listener.read()[2:] == [b"news", name.encode()]
        assert listener("PING") == [b"pong", b""]
    assert blog("CONFIG GET notify-keyspace-events")[1] == b""


def test_invalidations_stay_in_their_tenant(server, host, shop, blog):
    cache = server.login("shop")
    cache("HELLO 3")
    assert cache("CLIENT TRACKING ON BCAST") == "OK"
    assert [blog("SET theirs v"), blog("FLUSHALL"), host("FLUSHALL")] == ["OK"] * 3
    assert shop("SET ours v") == "OK"
    assert cache.read() == [b"invalidate", [b"ours"]]
    assert "does not exist" in blog("CLIENT", "TRACKING", "ON", "REDIRECT", shop("CLIENT ID")).text


def test_a_tracker_hears_nothing_of_the_tenant_that_it_has_left(server, shop, blog):
    shop("CLIENT TRACKING on")  # Or its tracked keys would be dropped with its last tracker.
    cache = resp3(server)
    for name in ("shop", "blog"):
        assert cache("CLIENT TRACKING off") == cache("AUTH", name, f"{name}-secret") == "OK"
        cache("CLIENT TRACKING on")
        for _ in range(64):  # Enough to be lent again.
            cache("GET", f"of-{name}")
    assert shop("SET of-shop v") == blog("SET of-blog v") == "OK"
    assert pushes(cache) == [[b"invalidate", [b"of-blog"]]]


def test_monitor_shows_one_tenant_in_its_own_numbers(server, host, shop, blog):
    monitor = server.login("shop")
    assert monitor("MONITOR") == "OK"
    blog("GET theirs"), host("GET theirs"), shop("MOVE k 2")
    line = monitor.read()
    assert " [0 127" in line
    assert line.endswith('"MOVE" "k" "2"')


def test_the_hosts_monitor_shows_no_tenant(server, host, shop):
    monitor = server.wire()
    assert monitor("MONITOR") == "OK"
    shop("GET theirs"), host("GET ours")
    assert monitor.read().endswith('"GET" "ours"')


def test_a_subscriber_cannot_change_tenants(shop, blog):
    shop("HELLO 3"), shop("SUBSCRIBE news")
    assert "cannot change tenants" in shop("AUTH blog blog-secret").text
    assert [blog("PUBLISH news theirs"), shop("ACL WHOAMI")] == [0, b"shop"]


def test_scripts_are_the_tenants_own(host, shop, blog):
    sha = hashlib.sha1(b"return 1").hexdigest()
    assert shop("SCRIPT", "LOAD", "return 1") == sha.encode()
    assert [wire("SCRIPT", "EXISTS", sha) for wire in (shop, blog, host)] == [[1], [0], [0]]
    assert [blog("SCRIPT FLUSH"), host("SCRIPT FLUSH"), shop("EVALSHA", sha, 0)] == ["OK", "OK", 1]


def test_clients_are_listed_and_killed_within_a_tenant(host, shop, blog):
    assert [shop("SELECT 2"), shop("CLIENT SETNAME worker")] == ["OK", "OK"]
    (line,) = shop("CLIENT LIST").splitlines()
    assert b" db=2 " in line
    assert b"tenant" not in line
    assert b" tenant=shop" in host("CLIENT LIST")
    assert [blog("CLIENT", "KILL", "ID", shop("CLIENT ID")), shop("PING")] == [0, "PONG"]
    assert blog("CLIENT KILL USER shop") == Error("ERR No such user 'shop'")
    assert host("CLIENT KILL USER shop") == 1


def test_a_login_moves_a_lent_connection_and_drops_its_watch(server, host, shop, blog):
    assert [shop("SELECT 1"), shop("WATCH k"), shop("SET k s")] == ["OK"] * 3
    assert [shop("AUTH blog blog-secret"), shop("SET k b"), blog("GET k")] == ["OK", "OK", b"b"]
    assert [shop("MULTI"), shop("AUTH shop shop-secret"), shop("GET k")] == [
        "OK",
        "QUEUED",
        "QUEUED",
    ]
    refusal, value = shop("EXEC")
    assert "cannot change tenants" in refusal.text
    assert value == b"b"


def test_after_reset_a_tenants_client_does_not_reach_an_open_host(shop):
    assert shop("RESET") == "RESET"
    assert shop("SET k v").text.startswith("NOAUTH")
    assert [shop("AUTH shop shop-secret"), shop("SET k v")] == ["OK", "OK"]


def test_a_users_rules_use_its_tenants_numbers(server, host, shop):
    port = free_port()
    assert host("TENANT", "SET", "shop", f"port={port}") == "OK"
    assert host("ACL SETUSER clerk on >clerk-secret ~* +@all db=1 tenant=shop") == "OK"
    assert host("ACL SETUSER admin on >pw ~* +@all") == "OK"
    clerk = server.login("clerk")
    assert clerk("SET k v") == Error("NOPERM No permissions to access database")
    assert [clerk("SELECT 1"), clerk("SET k v"), shop("SELECT 1"), shop("GET k")][-1] == b"v"
    assert clerk("SAVE").text.startswith("NOPERM")
    assert server.wire(port=port)("AUTH clerk clerk-secret") == "OK"
    assert server.wire(port=port)("AUTH admin pw").text.startswith("WRONGPASS")
    assert host("ACL SETUSER clerk tenant=") == "OK"
    wait_until(lambda: b"user=clerk" not in host("CLIENT LIST"))


def test_config_shows_own_values_and_no_secret(server, host, add_tenant):
    shop = add_tenant(server, "shop", "databases=2", "maxmemory-policy=allkeys-lfu")
    assert host("CONFIG", "SET", "requirepass", "hidden", "db-name", "1 hidden") == "OK"
    shown = shop("CONFIG GET *")
    assert not [
        word for word in shown if b"hidden" in word or str(server.directory).encode() in word
    ]
    values = dict(zip(shown[::2], shown[1::2], strict=True))
    assert (values[b"databases"], values[b"maxmemory-policy"]) == (b"2", b"allkeys-lfu")
    assert shop("CONFIG SET maxmemory 1").text.startswith("NOPERM")

"""Creating, changing and deleting tenants, and what a restart makes of them."""

import os
import signal
import socket

import pytest

from support.processes import HOST, free_port, wait_until
from support.resp import Error

LIBRARY = "#!lua name=lib\nredis.register_function('f', function() return '%s' end)"


def listed(wire):
    rows = [dict(zip(row[::2], row[1::2], strict=True)) for row in wire("TENANT LIST")]
    return {row[b"name"].decode(): row for row in rows}


def is_closed(wire):
    try:
        reply = wire("PING")
    except OSError:
        return True
    return reply == Error("ERR The tenant has been deleted")


def files_of(server):
    contents = []
    for path in server.directory.rglob("*"):
        try:
            contents.append(path.read_bytes())
        except (FileNotFoundError, IsADirectoryError):
            continue
    return b"".join(contents)


@pytest.mark.parametrize("flags", [(), ("--workers", 1), ("--workers", 3), ("--databases", 8)])
def test_a_tenant_survives_a_crash_with_its_data_and_code(server, add_tenant, flags):
    for name in ("shop", "blog"):
        wire = add_tenant(server, name, "maxmemory=64mb")
        assert [wire("SELECT 15"), wire("SET", "k", name)] == ["OK", "OK"]
        assert wire("FUNCTION", "LOAD", LIBRARY % name) == b"lib"
    server.kill()
    server.start(*flags)
    for name in ("shop", "blog"):
        wire = server.login(name)
        assert [wire("SELECT 15"), wire("GET k")] == ["OK", name.encode()]
        assert wire("FCALL f 0") == name.encode()
        assert wire("CONFIG GET maxmemory") == [b"maxmemory", b"%d" % (64 << 20)]
    assert server.wire()("FUNCTION LIST") == []
    assert b"shop-secret" not in files_of(server)


def test_a_tenant_survives_on_a_server_that_keeps_no_data(make_server, add_tenant):
    server = make_server("--save", "", "--appendonly", "no").start()
    add_tenant(server, "shop")
    server.kill()
    assert server.start().login("shop")("DBSIZE") == 0


def test_lines_are_applied_at_each_start_and_removing_one_deletes_nothing(make_server):
    server = make_server()
    server.start("--tenant", "shop", "password=shop-secret", "weight=2", "maxclients=9")
    assert server.login("shop")("SET k v") == "OK"
    assert server.wire()("TENANT SET shop weight=5 maxmemory=1gb") == "OK"
    server.stop()
    server.start("--tenant", "shop weight=2 maxclients=")
    row = listed(server.wire())["shop"]
    assert (row[b"weight"], row[b"maxclients"], row[b"maxmemory"]) == (b"2", b"", b"1073741824")
    server.stop()
    assert server.start().login("shop")("GET k") == b"v"


def test_config_rewrite_keeps_lines_from_undoing_changes(make_server, tmp_path):
    path = tmp_path / "shardkv.conf"
    path.write_text("tenant shop password=old weight=2\ntenant gone weight=3\n")
    server = make_server()
    server.program = [*server.program, path]
    host = server.start().wire()
    assert host("TENANT SET shop password=shop-secret weight=4") == "OK"
    assert [host("TENANT DELETE gone"), host("CONFIG REWRITE")] == ["OK", "OK"]
    assert "shop-secret" not in path.read_text()
    server.stop()
    server.start().login("shop")
    assert {name: row[b"weight"] for name, row in listed(server.wire()).items()} == {"shop": b"4"}


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("maxmemroy=1mb", "unknown option 'maxmemroy'. Did you mean 'maxmemory'?"),
        ("maxmemory=lots", "maxmemory: argument must be a memory value"),
        ("maxmemory", "maxmemory: expected maxmemory=SIZE"),
        ("weight=0", "weight: argument must be between 1 and 1000"),
        ("worker=7", "worker: there is no shared worker 7"),
        ("databases=2", "databases: it has 16 dbs, and cannot have fewer"),
        ("dbs=3", "dbs: only a new tenant"),
        ("unixsocket=here.sock", "unixsocket: argument must be an absolute path"),
        ("port={port}", "port: cannot listen on"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(server, host, shop, option, cause):
    before = listed(host)
    reply = host("TENANT", "SET", "shop", "maxclients=5", option.format(port=server.port))
    assert cause in reply.text
    assert listed(host) == before


def test_a_tenant_can_get_more_dbs(host, shop):
    assert shop("SELECT 16") == Error("ERR DB index is out of range")
    assert host("TENANT SET shop databases=20") == "OK"
    assert [shop("SELECT 19"), shop("SET k v"), shop("MOVE k 0")] == ["OK", "OK", 1]


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_a_deleted_tenants_keys_reach_no_successor(make_server, add_tenant, appendonly):
    server = make_server("--appendonly", appendonly, "--rdbcompression", "no").start()
    host, shop = server.wire(), add_tenant(server, "shop", "worker=1")
    assert [shop("SET k shops-value"), host("SAVE")] == ["OK", "OK"]
    assert host("ACL SETUSER clerk on nopass +@all tenant=shop") == "OK"
    assert "has 1 keys" in host("TENANT DELETE shop").text
    assert host("TENANT DELETE shop FORCE") == "OK"
    assert is_closed(shop)
    assert host("ACL USERS") == [b"default"]
    assert add_tenant(server, "shop", "worker=1")("DBSIZE") == 0
    server.kill()
    server.start()
    assert server.login("shop")("DBSIZE") == 0
    wait_until(lambda: b'"purged": [16,' in (server.directory / "manifest").read_bytes())
    wait_until(lambda: b"shops-value" not in files_of(server))
    blog = add_tenant(server, "blog", "worker=1")
    assert listed(server.wire())["blog"][b"server-dbs"] == list(range(16, 32))
    assert [blog("DBSIZE"), blog("SET k blogs-value"), server.wire()("SAVE")] == [0, "OK", "OK"]
    server.kill()
    assert server.start().login("blog")("GET k") == b"blogs-value"


def test_existing_dbs_become_a_tenants_and_go_back_to_the_host(server, host, add_tenant):
    three, waiting = server.wire(3), server.wire(3)
    assert [three("SET k three"), server.wire(4)("SET k four")] == ["OK", "OK"]
    waiting.send("BLPOP jobs 0")
    wait_until(lambda: b"blocked_clients:1" in host("INFO clients"))
    legacy = add_tenant(server, "legacy", "dbs=3,4")
    assert [legacy("GET k"), legacy("SWAPDB 0 1"), legacy("GET k")] == [b"three", "OK", b"four"]
    assert legacy("RPUSH jobs mine") == 1
    taken = Error("ERR DB 3 belongs to tenant legacy. Log in as that tenant to use it")
    assert [three("GET k"), waiting.read(), host("SELECT 3"), host("SWAPDB 0 3")] == [taken] * 4
    assert host("FLUSHALL") == "OK"
    assert listed(host)["legacy"][b"workers"] == [0, 1]
    assert host("TENANT SET legacy maxmemory=1gb") == "OK"
    assert listed(host)["legacy"][b"workers"] == [1]
    server.kill()
    server.start("--tenant", "legacy maxmemory=1gb")
    host = server.wire()
    assert listed(host)["legacy"][b"workers"] == [1]
    assert server.login("legacy")("LRANGE jobs 0 -1") == [b"mine"]
    assert host("TENANT DELETE legacy FORCE") == "OK"
    assert [server.wire(db)("DBSIZE") for db in (3, 4)] == [0, 0]
    server.kill()
    assert [server.start().wire(3)("DBSIZE"), server.wire(4)("DBSIZE")] == [0, 0]


@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_no_crash_gives_the_host_a_deleted_tenants_keys(make_server, add_tenant, appendonly):
    server = make_server("--appendonly", appendonly).start()
    host, legacy = server.wire(), add_tenant(server, "legacy", "dbs=3,4")
    assert [legacy("SET k v"), legacy("SELECT 1"), legacy("SET k v")] == ["OK"] * 3
    assert [host("SET k mine"), host("SAVE"), host("TENANT DELETE legacy FORCE")] == ["OK"] * 3
    server.kill()
    assert [server.start().wire(0)("DBSIZE"), *(server.wire(n)("DBSIZE") for n in (3, 4))] == [
        1,
        0,
        0,
    ]


def test_no_crash_gives_a_tenant_the_keys_that_the_host_had_removed(make_server, add_tenant):
    server = make_server("--appendonly", "no").start()
    host = server.wire(3)
    assert [host("SET secret v"), host("SAVE"), host("DEL secret")] == ["OK", "OK", 1]
    assert host("SET kept v") == "OK"
    add_tenant(server, "legacy", "dbs=3")
    server.kill()
    assert server.start().login("legacy")("KEYS *") == [b"kept"]


def test_adopted_dbs_keep_their_directives_and_leave_the_libraries(server, host, add_tenant):
    def policy():
        return shop("CONFIG GET maxmemory-policy")[1]

    library = "#!lua name=lib\nredis.register_function('f', function() return 1 end)"
    assert host("FUNCTION", "LOAD", library) == b"lib"
    shop = add_tenant(server, "shop", "dbs=3")
    assert [shop("FUNCTION LIST"), host("FCALL f 0")] == [[], 1]
    assert [host("CONFIG SET maxmemory-policy allkeys-lru"), policy()] == ["OK", b"allkeys-lru"]
    assert host("CONFIG", "SET", "db-maxmemory-policy", "3 volatile-ttl") == "OK"
    assert policy() == b"volatile-ttl"
    assert host("TENANT SET shop maxmemory-policy=allkeys-lfu") == "OK"
    assert [policy(), shop("SET k v"), shop("OBJECT FREQ k")] == [b"allkeys-lfu", "OK", 5]


def test_changing_databases_gives_nobody_anothers_keys(make_server, add_tenant):
    server = make_server().start()
    assert [add_tenant(server, "shop")("SET k v"), server.wire(12)("SET k v")] == ["OK", "OK"]
    server.stop()
    server.start("--databases", 40)
    assert "belongs to tenant shop" in server.wire()("SELECT 16").text
    assert server.wire(39)("DBSIZE") == 0
    server.stop()
    assert server.launch("--databases", 8, "--tenant", "blog").process.wait(60) == 1
    assert "holds data in db 12" in server.log()


def test_an_own_port_follows_the_options_and_outlives_the_proxy(server, host, tmp_path):
    first, second, path = free_port(), free_port(), tmp_path / "s"
    assert host("TENANT", "SET", "old", f"port={first}", f"unixsocket={path}") == "OK"
    assert server.wire(port=first)("SET k v") == "OK"
    assert host("AUTH old anything").text.startswith("WRONGPASS")
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(path))
        client.sendall(b"GET k\r\n")
        assert client.recv(99) == b"$1\r\nv\r\n"
    assert host("TENANT", "SET", "old", f"port={second}", "unixsocket=", "password=pw") == "OK"
    assert not path.exists()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection((HOST, first))
    proxy = int(host("INFO shards").split(b"proxy_pid:")[1].split()[0])
    os.kill(proxy, signal.SIGKILL)
    wait_until(lambda: "starting another" in server.log())
    for login in ("AUTH pw", "AUTH default pw", "AUTH old pw"):
        wire = server.wire(port=second)
        assert wire("GET k").text.startswith("NOAUTH")
        assert [wire(login), wire("GET k"), wire("RESET")] == ["OK", b"v", "RESET"]
        assert wire("GET k").text.startswith("NOAUTH")


def test_a_replaced_worker_has_the_tenants_that_came_after_the_start(server, host, shop):
    assert shop("SET k v") == "OK"
    os.kill(int(host("INFO shards").split(b"shard1:pid=")[1].split(b",")[0]), signal.SIGKILL)
    wait_until(lambda: "is ready again" in server.log())
    assert server.login("shop")("GET k") == b"v"


def test_a_tenant_that_is_off_never_reaches_the_disk(server, host, add_tenant):
    cache, queue = add_tenant(server, "cache", "appendfsync=off"), add_tenant(server, "queue")
    assert [cache("SET k cached-value"), queue("SET k queued-value")] == ["OK", "OK"]
    assert b"cached-value" not in files_of(server)
    assert b"aof_rewrites:0" in host("INFO persistence")
    assert host("TENANT SET cache appendfsync=") == "OK"
    server.kill()
    server.start()
    assert [server.login(name)("GET k") for name in ("cache", "queue")] == [
        b"cached-value",
        b"queued-value",
    ]


def test_a_name_is_either_a_tenants_or_a_users(host, shop):
    assert "tenant's login" in host("ACL SETUSER shop on").text
    assert "no such tenant" in host("ACL SETUSER clerk tenant=shpo").text
    assert "belongs to the host" in host("ACL SETUSER default tenant=shop").text
    assert host("ACL SETUSER clerk") == "OK"
    assert "an ACL user has that name" in host("TENANT SET clerk").text

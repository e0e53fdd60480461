"""Tenants on replicas, and tenants that follow or are followed by themselves."""

import pytest

from support.processes import HOST, free_port, wait_until
from support.replication import (
    LIBRARY,
    NO_DELAY,
    assert_same,
    attach,
    catch_up,
    everything,
    follow,
    is_linked,
    state,
    streamed,
    syncs,
)
from support.resp import Error


def add(server, name, *options):
    assert server.wire()("TENANT", "SET", name, f"password={name}-secret", *options) == "OK"
    return server.login(name)


def definitions(wire):
    rows = [dict(zip(row[::2], row[1::2], strict=True)) for row in wire("TENANT LIST")]
    return [{name: row[name] for name in (b"name", b"maxmemory", b"server-dbs")} for row in rows]


def fill(wire, number):
    wire("FUNCTION", "LOAD", "REPLACE", LIBRARY % number)
    for command in (f"SET a {number}", "SELECT 1", f"RPUSH q {number}", "SWAPDB 1 2", "SELECT 0"):
        assert not isinstance(wire(command), Error)


def test_a_replica_takes_libraries_that_are_over_a_lowered_limit(server, standby, master):
    code = LIBRARY % 1 + "--" + "x" * 600_000
    assert add(server, "shop")("FUNCTION", "LOAD", code) == b"lib"
    assert master("TENANT SET shop maxmemory=1mb") == "OK"
    follow(standby.wire(), server.port)
    assert standby.login("shop")("FCALL_RO f 0") == 1


def test_tenants_reach_a_replica_whole(server, standby, master):
    fill(add(server, "shop", "maxmemory=10mb"), 1)
    fill(add(server, "cache", "appendfsync=off", "worker=own"), 2)
    fill(add(standby, "local"), 9)
    replica = standby.wire()
    follow(replica, server.port)
    fill(add(server, "blog", "dbs=9,10,11"), 3)
    master("TENANT SET shop maxmemory=20mb")
    catch_up(master, replica)
    assert definitions(replica) == definitions(master)
    for number, name in enumerate(["shop", "cache", "blog"], 1):
        copy = standby.login(name)
        assert everything(copy, range(3)) == everything(server.login(name), range(3))
        assert copy("FCALL_RO f 0") == number
        assert copy("SET a 1").text.startswith("READONLY")
        assert copy("ROLE")[:3] == [b"slave", b"", 0]

    listeners = [standby.login("shop"), standby.wire()]
    for listener in listeners:
        listener("PSUBSCRIBE *")
    server.login("shop")("PUBLISH c shop's"), master("PUBLISH c host's")
    assert [listener.read()[3] for listener in listeners] == [b"shop's", b"host's"]
    assert "reserved" in master("PUBLISH __shardkv__:tenant x").text


def test_a_deleted_tenants_dbs_show_nothing_to_the_next(server, standby, master, replica):
    for number in range(4):
        fill(add(server, f"t{number}", "worker=0"), number)
        master("TENANT", "DELETE", f"t{number}", "FORCE")
    fill(add(server, "blog", "dbs=3,4,5"), 5)
    master("TENANT DELETE blog FORCE"), master("SELECT 3"), master("SET hosts 1")
    add(server, "last", "worker=0")("SET own 1")
    assert_same(master, replica)
    assert definitions(replica) == definitions(master)
    assert everything(standby.login("last")) == everything(server.login("last"))
    assert syncs(master) == (1, 0)


def test_a_promoted_replica_serves_the_tenant_on_its_own_port(
    make_server, server, master, tmp_path
):
    own_port = free_port()
    standby = make_server("--tenant", "shop", f"port={own_port}").start()
    add(server, "shop", f"port={free_port()}")("SET a 1")
    add(server, "blog", f"port={free_port()}")
    replica = standby.wire()
    follow(replica, server.port)
    replica("REPLICAOF NO ONE")
    shop = standby.wire(port=own_port)
    assert (shop("AUTH shop-secret"), shop("INCR a")) == ("OK", 2)
    assert "blog: port" in standby.log()


def test_several_redis_servers_are_merged_while_the_rest_goes_on(
    make_server, server, master, replica, standby
):
    sources = [make_server(*NO_DELAY, "--requirepass", "p@ss", real=True).start() for _ in range(2)]
    originals = [source.wire() for source in sources]
    for number, (source, original) in enumerate(zip(sources, originals, strict=True)):
        original("AUTH p@ss"), fill(original, number)
        add(server, f"t{number}", f"replicaof=redis://:p%40ss@{HOST}:{source.port}")
    assert master("SET hosts 1") == "OK"
    assert b"ss@" not in repr(master("TENANT LIST")).encode()
    for number, original in enumerate(originals):
        tenant = server.login(f"t{number}")
        catch_up(original, tenant)
        fill(original, 5), original("MOVE a 4"), original("WAIT 1 0")
        assert_same(original, tenant)
        assert tenant("FCALL_RO f 0") == 5
        assert tenant("SET a 1").text.startswith("READONLY")
        wait_until(lambda: syncs(master)[0] > 1)
        catch_up(master, replica)
        assert everything(standby.login(f"t{number}")) == everything(original)

    originals[0]("FLUSHALL"), originals[0]("WAIT 1 0")
    assert (server.login("t0")("DBSIZE"), master("DBSIZE")) == (0, 1)
    assert master("TENANT SET t0 replicaof=") == "OK"
    assert server.login("t0")("SET a 1") == "OK"

    server.kill()
    originals[1]("SET later 1")
    tenant = server.start().login("t1")
    assert_same(originals[1], tenant)
    assert syncs(originals[1])[0] == 1


def test_redis_follows_one_tenant_under_its_own_numbers(make_server, server, master):
    shop, blog = add(server, "shop"), add(server, "blog")
    fill(shop, 1), fill(blog, 2), fill(master, 3)
    copy = (
        make_server("--masteruser", "shop", "--masterauth", "shop-secret", real=True).start().wire()
    )
    follow(copy, server.port)
    fill(shop, 4), fill(blog, 5), fill(master, 6), shop("MOVE a 7")
    assert shop("WAIT 1 0") == 1
    assert master("WAIT 1 10") == blog("WAIT 1 10") == state(master)["connected_slaves"] == 0
    assert_same(shop, copy)
    assert copy("FCALL_RO f 0") == 4


def test_a_tenants_stream_has_nothing_of_its_neighbours(server, master):
    shop, blog = add(server, "shop", "worker=0"), add(server, "blog", "worker=0")
    stream = server.login("shop")
    attach(stream)
    for wire in (master, blog):
        fill(wire, 1), wire("PUBLISH c secret"), wire("FLUSHALL")
    master("TENANT SET blog weight=2"), shop("SET a 1"), shop("PUBLISH c m")
    assert streamed(stream, 3) == ["SELECT 0", "SET a 1", "PUBLISH c m"]


def test_a_tenant_moves_to_another_shardkv(server, standby):
    shop = add(server, "shop")
    fill(shop, 1), add(standby, "first")
    copy = add(standby, "store", f"replicaof=redis://shop:shop-secret@{HOST}:{server.port}")
    wait_until(lambda: is_linked(copy))
    fill(shop, 2)
    assert_same(shop, copy)
    assert copy("FCALL_RO f 0") == 2


def test_redis_is_never_sent_a_db_that_it_lacks(make_server, server, master):
    large = make_server("--databases", 64, real=True).start().wire()
    small = make_server(real=True).start()
    follow(large, server.port), follow(small.wire(), server.port)
    add(server, "shop")("SET a shop's")
    assert small.process.wait(30) == 1
    assert "more than 16 databases" in small.log()
    catch_up(master, large)
    assert (large("GET a"), large("SELECT 16"), large("GET a")) == (None, "OK", b"shop's")


@pytest.mark.parametrize(
    "url", ["localhost:6379", "http://h", "redis://h/3", "redis://h:x", "redis://"]
)
def test_a_bad_url_is_refused(shared_server, url):
    admin = shared_server.wire()
    assert admin("TENANT", "SET", "shop", f"replicaof={url}").text.startswith("ERR replicaof: ")
    assert admin("TENANT LIST") == []


@pytest.mark.parametrize("last", ["min-replicas-to-write 1", "min-replicas-max-lag 10"])
def test_min_replicas_reaches_a_tenant_that_exists(server, master, last):
    shop = add(server, "shop")
    if "lag" in last:
        assert master("CONFIG SET min-replicas-max-lag 0 min-replicas-to-write 1") == "OK"
    assert shop("SET a 1") == "OK"
    assert master(f"CONFIG SET {last}") == "OK"
    assert shop("SET a 2").text.startswith("NOREPLICAS")
    assert master("CONFIG SET min-replicas-to-write 0") == "OK"
    assert shop("SET a 3") == "OK"


@pytest.mark.parametrize("was_a_tenants", [True, False])
def test_a_full_sync_never_shows_a_tenant_the_keys_that_its_db_had_here(
    make_server, standby, was_a_tenants
):
    replica = standby.wire(3)
    replica("SET secret 1"), replica("SELECT 0"), replica("SET own 1")
    if was_a_tenants:
        add(standby, "blog", "dbs=3")
    source = make_server("--databases", 32).start()
    add(source, "shop", "dbs=3")("SET k v")
    source.wire(20)("SET beyond 1")  # So the sync fails after it has made the tenant.
    replica("REPLICAOF", HOST, source.port)
    wait_until(lambda: state(replica)["master_link_halted"])
    assert (standby.login("shop")("KEYS *"), replica("GET own")) == ([], b"1")

"""A tenant's accidents stay at home."""

import contextlib
import os

import pytest

from support.disks import info
from support.processes import free_port, wait_until
from support.resp import Error, encode

OOM = Error("OOM command not allowed when used memory > 'maxmemory'.")
VALUE = b"x" * 10_000


def fill(wire, count):
    """With values that do not compress."""
    return [wire("SET", number, os.urandom(len(VALUE))) for number in range(count)]


def test_one_limit_covers_all_its_dbs(server, host, blog, add_tenant):
    shop = add_tenant(server, "shop", "worker=1", "maxmemory=1mb")
    assert fill(shop, 60) == ["OK"] * 60
    assert shop("SELECT 7") == "OK"
    assert 35 <= fill(shop, 60).count("OK") <= 50
    assert shop("EVAL", "return redis.call('set', 'k', 'v')", 0).text.startswith("OOM")
    assert [shop("MULTI"), shop("SET k v"), shop("EXEC")][1:] != ["QUEUED", ["OK"]]
    assert fill(blog, 200) == fill(host, 200) == ["OK"] * 200
    assert "tenant shop is at its limit maxmemory" in server.log()
    assert [shop("FLUSHDB"), shop("SET k v")] == ["OK", "OK"]


def test_eviction_takes_the_tenants_keys_from_any_of_its_dbs(server, host, blog, add_tenant):
    shop = add_tenant(
        server, "shop", "worker=1", "maxmemory=1mb", "maxmemory-policy=allkeys-random"
    )
    assert fill(blog, 200) + fill(shop, 90) == ["OK"] * 290
    assert [shop("SELECT 1"), *fill(shop, 500)] == ["OK"] * 501
    held = shop("DBSIZE")
    assert [shop("SELECT 0"), blog("DBSIZE")] == ["OK", 200]
    assert shop("DBSIZE") < 90
    assert 90 <= held + shop("DBSIZE") <= 106
    assert host("TENANT SET shop maxmemory=100kb") == "OK"
    assert shop("SELECT 1") == "OK"
    wait_until(lambda: shop("DBSIZE") <= 10)


def test_maxclients_counts_logins_and_the_own_port(server, host, blog, add_tenant):
    port = free_port()
    first = add_tenant(server, "shop", "maxclients=2", f"port={port}")
    assert server.wire(port=port)("AUTH shop-secret") == "OK"
    full = Error("ERR max number of clients reached: the tenant's maxclients is 2")
    assert [server.wire()("AUTH shop shop-secret"), server.wire(port=port).read()] == [full, full]
    assert "tenant shop is at its limit maxclients" in server.log()
    assert first("WATCH k") == "OK"  # Its socket goes to the worker.
    first.close()
    wait_until(lambda: server.wire()("AUTH shop shop-secret") == "OK")


def test_leaked_connections_leave_room_for_a_neighbour_and_the_host(make_server, add_tenant):
    server = make_server("--maxclients", 100).start()
    add_tenant(server, "shop"), add_tenant(server, "blog")
    wait_until(
        lambda: b"connected_clients:3\r" in (asker := server.wire())("INFO") or asker.close()
    )
    admitted = {}
    for name in ("shop", "blog"):
        logins = [server.wire()("AUTH", name, f"{name}-secret") for _ in range(120)]
        admitted[name] = 1 + logins.count("OK")
    assert admitted == {"shop": 81, "blog": 8}
    assert [server.wire()("PING") for _ in range(5)] == ["PONG"] * 5


def test_unread_replies_close_only_the_tenants_clients(server, blog, add_tenant):
    shop = add_tenant(server, "shop", "worker=1", "maxmemory=16mb")
    for wire in (shop, blog):
        assert wire("RPUSH", "list", *[VALUE] * 100) == 100
    blog.socket.sendall(encode("LRANGE", "list", 0, -1) * 50)
    for _ in range(6):
        server.login("shop").socket.sendall(encode("LRANGE", "list", 0, -1) * 100)
    wait_until(lambda: "tenant shop is at its limit client-buffers" in server.log())
    assert shop("LLEN list") == 100
    assert [len(blog.read()) for _ in range(50)] == [100] * 50


def test_a_huge_transaction_is_refused_with_the_limits_name(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=16mb")
    replies = [shop("MULTI")]
    with contextlib.suppress(OSError):
        while len(replies) < 200:
            replies.append(shop("SET", "k", b"x" * (1 << 20)))
    assert len(replies) < 140
    assert "tenant shop is at its limit client-buffers" in server.log()
    assert server.login("shop")("DBSIZE") == 0


@pytest.mark.parametrize("command", [("SCRIPT", "LOAD"), ("FUNCTION", "LOAD")])
def test_code_is_bounded(server, blog, add_tenant, command):
    shop = add_tenant(server, "shop", "maxmemory=1mb")
    padding = "-- " + "x" * 100_000
    header = "#!lua name=l%d\nredis.register_function('f%d', function() end)"
    codes = [(header if command[0] == "FUNCTION" else "return %d + %d") % (n, n) for n in range(7)]
    replies = [shop(*command, code + padding) for code in codes]
    assert [isinstance(reply, Error) for reply in replies] == [False] * 5 + [True] * 2
    assert "limit code-size, which is 524288 bytes" in replies[-1].text
    wait_until(lambda: "tenant shop is at its limit code-size" in server.log())
    assert 45 <= fill(shop, 100).count("OK") <= 60
    assert not any(isinstance(blog(*command, code + padding), Error) for code in codes)


def test_scripts_that_came_by_eval_make_way_for_new_ones(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=1mb")
    assert [shop("EVAL", f"return {n} --" + "x" * 100_000, 0) for n in range(20)] == [*range(20)]


def test_lua_memory_is_bounded(server, blog, add_tenant):
    shop = add_tenant(server, "shop", "worker=1", "maxmemory=1mb")
    script = "local t = {} for i = 1, 150 do t[i] = string.rep('x', 2^20) .. i end return #t"
    assert "limit lua-memory is 67108864 bytes" in shop("EVAL", script, 0).text
    assert "tenant shop is at its limit lua-memory" in server.log()
    assert [shop("EVAL", "return 1", 0), blog("EVAL", script, 0)] == [1, 150]


def test_what_a_library_declares_counts_as_code(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=1mb")
    code = """#!lua name=l%d
        redis.register_function{function_name='f%d', callback=function() end,
                                description=('x'):rep(%d)}"""
    sizes = [1_000_000, 200_000, 200_000, 200_000]
    replies = [shop("FUNCTION", "LOAD", code % (n, n, size)) for n, size in enumerate(sizes)]
    assert replies[1:3] == [b"l1", b"l2"]
    assert all("limit code-size" in replies[n].text for n in (0, 3))


def test_a_library_that_needs_too_much_lua_memory_is_refused(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=1mb")
    code = """#!lua name=big
        local a = ('x'):rep(2^20)
        for i = 1, 7 do a = a .. a end
        redis.register_function('size', function() return #a end)"""
    assert "limit lua-memory is 67108864 bytes" in shop("FUNCTION", "LOAD", code).text
    assert shop("FUNCTION LIST") == []


def test_watched_keys_count_until_they_are_dropped(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=16mb")
    key = b"x" * (8 << 20)
    for _ in range(20):
        assert [shop("WATCH", key), shop("UNWATCH")] == ["OK", "OK"]
    with contextlib.suppress(OSError):
        for number in range(20):
            shop("WATCH", b"%d" % number + key)
    assert "tenant shop is at its limit client-buffers" in server.log()


def test_the_names_of_clients_count(server, add_tenant):
    add_tenant(server, "shop", "maxmemory=16mb")
    for _ in range(20):
        server.login("shop")("CLIENT", "SETNAME", b"x" * (8 << 20))
    assert "tenant shop is at its limit client-buffers" in server.log()


def test_tracked_keys_are_bounded_in_bytes(server, add_tenant):
    shop = add_tenant(server, "shop", "maxmemory=16mb")
    cache = server.login("shop")
    cache("CLIENT TRACKING on")  # In RESP2, and with no redirection, it is sent no invalidations.
    for number in range(20):
        cache("GET", b"%d" % number + b"x" * (8 << 20))
    assert 0 < info(shop, "stats")["tracking_total_keys"] <= 16


def test_a_script_cannot_flood_the_log(server, blog, shop):
    flood = "for i = 1, 500 do redis.log(redis.LOG_WARNING, ARGV[1]) end"
    shop("EVAL", flood, 0, "noise"), blog("EVAL", "redis.log(redis.LOG_WARNING, 'heard')", 0)
    assert (server.log().count("noise"), server.log().count("heard")) == (100, 1)
    assert info(shop, "stats")["refused_log_lines"] == 400

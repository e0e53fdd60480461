"""Nothing of a deleted tenant reaches whoever has its dbs next."""

import json

from support.disks import limit_file_size, shard_info
from support.processes import wait_until
from support.resp import Error


def dbs_of(host, name):
    rows = (dict(zip(row[::2], row[1::2], strict=True)) for row in host("TENANT LIST"))
    return next(row[b"server-dbs"] for row in rows if row[b"name"] == name.encode())


def test_its_script_writes_no_more(server, host, add_tenant):
    old = add_tenant(server, "old", "appendfsync=off", "worker=1")
    assert host("CONFIG SET busy-reply-threshold 0") == "OK"
    # A worker hears of changes to the tenants whenever it waits for the supervisor, as INFO does.
    body = """redis.log(redis.LOG_WARNING, 'has begun')
        repeat redis.pcall('info', 'server') until redis.pcall('set', 'secret', 1).err"""
    old.send("EVAL", body, 0)
    wait_until(lambda: "has begun" in server.log())
    assert host("TENANT DELETE old FORCE") == "OK"
    assert add_tenant(server, "new", "worker=1")("KEYS *") == []


def test_dbs_are_reused_on_a_server_that_keeps_no_data(make_server, add_tenant):
    server = make_server("--appendonly", "no", "--save", "").start()
    host = server.wire()
    assert add_tenant(server, "old", "worker=1")("SET secret 1") == "OK"
    dbs = dbs_of(host, "old")
    assert host("TENANT DELETE old FORCE") == "OK"
    manifest = server.directory / "manifest"
    wait_until(lambda: json.loads(manifest.read_bytes()).get("purged") == dbs)
    new = add_tenant(server, "new", "worker=1")
    assert [dbs_of(host, "new"), new("KEYS *")] == [dbs, []]


def test_a_reload_does_not_put_its_keys_back(server, host, blog, add_tenant):
    assert add_tenant(server, "old", "appendfsync=off", "worker=1")("SET secret 1") == "OK"
    # These make the reload last until the dbs have their next tenant.
    assert blog("EVAL", "for i = 1, 20000 do redis.call('set', i, i) end", 0) is None
    host("CONFIG SET busy-reply-threshold 20")
    blog.send("EVAL", "redis.call('set', 'k', 1) while true do end", 0)
    wait_until(lambda: shard_info(host, 1)["state"] == "busy")
    assert [host("TENANT DELETE old FORCE"), host("SCRIPT KILL FORCE")] == ["OK", "OK"]
    new = add_tenant(server, "new", "worker=1")
    wait_until(lambda: not isinstance(new("DBSIZE"), Error))
    assert new("KEYS *") == []


def test_reused_dbs_take_writes_as_soon_as_the_log_does(server, host, add_tenant):
    add_tenant(server, "old", "appendfsync=off", "worker=1")
    neighbour = server.wire(1)
    assert host("TENANT DELETE old") == "OK"
    limit_file_size(host, 1, 1)
    wait_until(lambda: "MISCONF" in getattr(neighbour("SET k v"), "text", ""))
    new = add_tenant(server, "new", "worker=1")
    limit_file_size(host, 1)
    wait_until(lambda: neighbour("SET k v") == "OK")
    assert new("SET k v") == "OK"


def test_a_transaction_with_config_set_cannot_deadlock_a_deletion(server, host, blog, add_tenant):
    add_tenant(server, "old", "dbs=3")
    # The script keeps the transaction open until the deletion has begun.
    wait = """redis.log(redis.LOG_WARNING, 'has begun')
        local function now() local t = redis.call('time') return t[1] + t[2] / 1e6 end
        local last = now() + 0.5 repeat until now() > last"""
    assert [blog("MULTI"), blog("EVAL", wait, 0)] == ["OK", "QUEUED"]
    assert blog("CONFIG SET notify-keyspace-events KEA") == "QUEUED"
    blog.send("EXEC")
    wait_until(lambda: "has begun" in server.log())
    assert host("TENANT DELETE old") == "OK"
    assert blog.read()[1] == "OK" or blog("CONFIG SET notify-keyspace-events KEA") == "OK"

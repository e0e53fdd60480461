"""Backups and restores of tenants."""

import os
import shutil
import signal
import subprocess

import pytest

from support.processes import SHARDKV, wait_until
from support.resp import Error


def library(name, answer):
    return f"#!lua name={name}\nredis.register_function('{name}', function() return '{answer}' end)"


def tool(server, *words, login=None):
    argv = [*SHARDKV, *map(str, words), "-p", str(server.port)]
    if login:
        argv += ["--user", login, "--pass", f"{login}-secret"]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60)


def succeed(server, *words, login=None):
    done = tool(server, *words, login=login)
    assert done.returncode == 0, done.stderr
    return done.stdout


def fill(wire, marker, dbs=(0, 5)):
    for db in dbs:
        assert wire("SELECT", db) == wire("SET", "k", f"{marker}-{db}") == "OK"
    wire("SELECT 0")
    assert wire("FUNCTION", "LOAD", "REPLACE", library(marker, marker)) == marker.encode()


def content(wire, databases=16):
    found = {}
    for db in range(databases):
        assert wire("SELECT", db) == "OK"
        found |= {(db, key): wire("GET", key) for key in wire("KEYS *")}
    wire("SELECT 0")
    return found, sorted(entry[1] for entry in wire("FUNCTION LIST"))


def filled(marker, dbs=(0, 5)):
    return {(db, b"k"): f"{marker}-{db}".encode() for db in dbs}, [marker.encode()]


def download(wire, *words):
    reply = wire(*words)
    while reply == "WAIT":
        reply = wire.read()
    if isinstance(reply, Error):
        return reply
    data = b""
    while len(data) < reply:
        data += wire.read()
    return data


def finish_upload(wire, data):
    wire.socket.sendall(data)
    while isinstance(reply := wire.read(), int):
        pass
    return reply


def upload(wire, command, data, *words):
    reply = wire(*command.split(), len(data), *words)
    return finish_upload(wire, data) if reply == "CONTINUE" else reply


def worker_pid(host, number):
    line = host("INFO shards").decode().split(f"shard{number}:")[1]
    return int(line.split("pid=")[1].split(",")[0])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "backup.rdb"


@pytest.fixture
def neighbours(host, shop, blog):
    for wire, marker in ((host, "host"), (shop, "shop"), (blog, "blog")):
        fill(wire, marker)


def test_redis_loads_a_tenants_backup(server, neighbours, make_server):
    real = make_server(real=True)
    path = real.directory / "dump.rdb"
    succeed(server, "backup", "--tenant", "shop", path)
    assert b"blog" not in path.read_bytes() and b"host" not in path.read_bytes()
    assert download(server.login("shop"), "DUMPALL") == path.read_bytes()
    assert content(real.start().wire()) == filled("shop")


def test_redis_cli_gets_the_tenant_alone(server, neighbours, path):
    program = shutil.which("redis-cli") or pytest.skip("redis-cli is not on PATH")
    cli = [program, "-p", str(server.port), "--user", "shop", "--pass", "shop-secret"]
    subprocess.run([*cli, "--rdb", path], check=True, capture_output=True)
    assert path.read_bytes() == download(server.wire(), "TENANT DUMP shop")
    path.unlink()  # redis-cli writes over a file without truncating it.
    subprocess.run([*cli, "--functions-rdb", path], check=True, capture_output=True)
    data = path.read_bytes()
    assert b"name=shop" in data and b"shop-0" not in data and b"blog" not in data


@pytest.mark.parametrize("login", [None, "shop"])
@pytest.mark.parametrize("appendonly", ["yes", "no"])
def test_a_tenant_comes_back_whole_and_durably(make_server, add_tenant, path, login, appendonly):
    server = make_server("--appendonly", appendonly).start()
    shop, blog = (add_tenant(server, name, "worker=1") for name in ("shop", "blog"))
    fill(shop, "old")
    fill(blog, "blog")
    succeed(server, "backup", "--tenant", "shop", path, login=login)
    assert shop("FUNCTION FLUSH") == "OK"
    fill(shop, "new", (0, 7))
    words = ["restore", path, *([] if login else ["--tenant", "shop"])]
    assert "Pass --replace" in tool(server, *words, login=login).stderr
    assert "2 keys, 1 libraries" in succeed(server, *words, "--replace", login=login)
    assert content(shop) == filled("old") and shop("FCALL old 0") == b"old"
    server.kill()
    server.start()
    assert content(server.login("shop")) == filled("old")
    assert content(server.login("blog")) == filled("blog")


def test_a_crash_during_the_swap_leaves_every_db_as_it_was(server, shop):
    fill(shop, "same")
    data = download(server.login("shop"), "DUMPALL")
    assert shop("FLUSHALL") == "OK"
    fill(shop, "same", (0, 7))
    assert upload(server.login("shop"), "RESTOREALL", data, "REPLACE")[:2] == [b"keys", 2]
    server.kill()
    (log,) = (server.directory / "shard-1").glob("log-*")
    log.write_bytes(log.read_bytes()[: log.read_bytes().rindex(b"COMMIT")])
    assert content(server.start().login("shop")) == filled("same", (0, 7))


def test_one_db_in_the_tenants_numbers(server, neighbours, shop, path):
    succeed(server, "backup", "--tenant", "shop", "--db", 5, path)
    refused = tool(server, "restore", "--db", 2, path, login="shop")
    assert "The file has no db 2; it has db 5." in refused.stderr
    succeed(server, "restore", "--db", 2, "--from-db", 5, path, login="shop")
    assert (shop("SELECT 2"), shop("GET k")) == ("OK", b"shop-5")
    assert "has no db 16" in tool(server, "backup", "--tenant", "shop", "--db", 16, path).stderr
    assert "no tenant wiki" in tool(server, "backup", "--tenant", "wiki", path).stderr
    assert "permissions" in tool(server, "backup", "--tenant", "blog", path, login="shop").stderr


def test_a_user_of_the_host_is_not_taken_for_a_tenant_of_its_name(server, host, path):
    assert host("ACL SETUSER wiki on >wiki-secret ~* +@all") == "OK"
    succeed(server, "backup", path)
    fill(host, "host")
    refused = tool(
        server, "restore", "--tenant", "wiki", "--db", 0, "--replace", path, login="wiki"
    )
    assert content(host) == filled("host")
    assert "there is no tenant wiki" in refused.stderr


def test_a_db_may_be_given_by_name(server, host, add_tenant, path):
    assert host("CONFIG", "SET", "db-name", '3 "page cache" 4 spare') == "OK"
    fill(host, "host", [3])
    succeed(server, "backup", "--db", "page cache", path)
    legacy = add_tenant(server, "legacy", "dbs=6,4")
    succeed(server, "restore", "--tenant", "legacy", "--db", "spare", "--from-db", 3, path)
    assert content(legacy, 2) == ({(1, b"k"): b"host-3"}, [])
    assert "no db named 'other'" in tool(server, "backup", "--db", "other", path).stderr


def test_a_tenant_comes_out_of_a_whole_servers_file(server, neighbours, add_tenant, shop, path):
    add_tenant(server, "cache", "appendfsync=off")
    succeed(server, "backup", path)
    fill(shop, "later", (0, 9))
    succeed(server, "restore", "--tenant", "shop", "--replace", path)
    assert content(shop) == filled("shop")
    copy = add_tenant(server, "copy")
    assert "it has blog, cache, shop" in tool(server, "restore", "--tenant", "copy", path).stderr
    succeed(server, "restore", "--tenant", "copy", "--from-tenant", "blog", "--db", 5, path)
    assert content(copy) == (filled("blog", [5])[0], [])
    assert "was off" in tool(server, "restore", "--tenant", "cache", "--replace", path).stderr


def test_a_refused_restore_changes_nothing(server, host, shop, add_tenant):
    fill(shop, "shop", (0, 1))
    for db in (0, 1):
        shop("SELECT", db)
        shop("MSET", *(word for n in range(600) for word in (n, os.urandom(1000))))
    data = download(server.login("shop"), "DUMPALL")
    small = add_tenant(server, "small", "maxmemory=1mb", "databases=2")
    fill(small, "small", [1])
    shop("SELECT 2"), shop("FLUSHALL"), shop("SET k v")
    beyond = download(server.login("shop"), "DUMPALL")
    bad_library = beyond.replace(b"return", b"repeat")[:-8] + bytes(8)
    for file, cause in [
        (data, "OOM"),
        (beyond, "The file has db 2, but the tenant's `databases` is 2"),
        (data[:1000], "Bad RDB file"),
        (b"nonsense!", "Bad RDB file"),
        (bad_library, "Error compiling function"),
    ]:
        assert cause in upload(server.login("small"), "RESTOREALL", file, "REPLACE").text
        assert content(small, 2) == filled("small", [1])
    assert "allows a file of" in server.login("small")("RESTOREALL", 1 << 30).text
    assert host("TENANT SET small maxmemory-policy=allkeys-lru") == "OK"
    _, keys, _, _, _, evicted, *_ = upload(server.login("small"), "RESTOREALL", data, "REPLACE")
    assert keys > 600 and evicted > 0 and keys + evicted == 1202


def test_rights_within_a_tenant(server, host, shop):
    rules = {"one": "+@all db=0", "nocode": "+@all -function"}
    for user, rule in rules.items():
        assert host(f"ACL SETUSER {user} on >{user}-secret ~* {rule} tenant=shop") == "OK"
        assert server.login(user)("RESTOREALL 9").text.startswith("NOPERM")
    assert download(server.login("one"), "DUMPALL").text.startswith("NOPERM")
    assert download(server.login("one"), "DUMPDB").startswith(b"REDIS")


def test_a_tenant_that_is_off_stays_off_the_disk(make_server, add_tenant):
    server = make_server("--save", "", "--appendonly", "no").start()
    cache = add_tenant(server, "cache", "appendfsync=off")
    fill(cache, "cache")
    data = download(server.login("cache"), "DUMPALL")
    assert cache("FLUSHALL") == "OK"
    wire = server.login("cache")
    assert wire("RESTOREALL", len(data)) == "CONTINUE"
    folder = f"/proc/{server.process.pid}/fd"
    files = [os.path.realpath(f"{folder}/{fd}") for fd in os.listdir(folder)]
    assert [name for name in files if "(deleted)" in name] == ["/memfd:shardkv (deleted)"]
    assert finish_upload(wire, data)[:2] == [b"keys", 2]
    assert content(cache) == filled("cache")
    on_disk = [path.read_bytes() for path in server.directory.rglob("*") if path.is_file()]
    assert not any(b"cache-5" in data for data in on_disk)


def test_it_needs_only_the_tenants_worker(server, host, shop):
    fill(shop, "shop")
    wires = server.login("shop"), server.login("shop")
    other = worker_pid(host, 0)
    os.kill(other, signal.SIGSTOP)
    data = download(wires[0], "DUMPALL")
    assert upload(wires[1], "RESTOREALL", data, "REPLACE")[:2] == [b"keys", 2]
    os.kill(other, signal.SIGCONT)


def test_a_tenants_stalled_transfers_hold_up_nobody_else(server, shop, blog):
    stalled = [server.login("shop") for _ in range(2)]
    assert [wire("RESTOREALL 100") for wire in stalled] == ["CONTINUE"] * 2
    assert "only 2 backups" in download(server.login("shop"), "DUMPALL").text
    assert download(server.login("blog"), "DUMPALL").startswith(b"REDIS")
    assert download(server.wire(), "TENANT DUMP shop").startswith(b"REDIS")
    stalled[0].close()
    wait_until(lambda: isinstance(download(server.login("shop"), "DUMPALL"), bytes))


def test_dbs_that_change_hands_are_out_of_reach(server, host, add_tenant):
    fill(host, "host", [3])
    data = download(server.wire(3), "DUMPDB")
    early, *late = (server.wire(3) for _ in range(3))
    assert early("RESTOREDB", len(data), "REPLACE") == "CONTINUE"
    add_tenant(server, "first", "dbs=3")
    replies = [finish_upload(early, data), download(late[0], "DUMPDB"), late[1]("RESTOREDB 9")]
    assert all("DB 3 belongs to tenant first" in reply.text for reply in replies)
    leaving = server.login("first")
    assert leaving("RESTOREDB", len(data), "FROM", 3, "REPLACE") == "CONTINUE"
    assert host("TENANT DELETE first FORCE") == "OK"
    heir = add_tenant(server, "first", "dbs=3")
    assert "deleted" in finish_upload(leaving, data).text
    assert heir("DBSIZE") == 0


def test_a_tenant_on_two_workers(server, add_tenant, shop):
    fill(add_tenant(server, "legacy", "dbs=3,4"), "legacy", (0, 1))
    data = download(server.login("legacy"), "DUMPALL")
    assert "several workers" in upload(server.login("legacy"), "RESTOREALL", data, "REPLACE").text
    upload(server.login("shop"), "RESTOREALL", data)
    assert content(shop) == filled("legacy", (0, 1))


# Whole-server files


@pytest.mark.parametrize("source", ["backup", "published"])
def test_an_import_brings_the_tenants_back(server, host, neighbours, make_server, source):
    assert host("TENANT SET blog weight=7 worker=") == host("TENANT SET shop worker=") == "OK"
    new = make_server("--workers", 3, "--tenant", "wiki", "password=wiki-secret")
    new.start("--tenant", "idle", "password=idle-secret").stop()
    if source == "backup":
        succeed(server, "backup", new.directory / "dump.rdb")
    else:
        assert host("SAVE") == "OK"
        shutil.copy(server.directory / "dump.rdb", new.directory)
    for flags in (["--tenant", "shop", "maxmemory=9mb"], []):
        new.start(*flags)
        assert content(new.wire()) == filled("host")
        for name in ("shop", "blog"):
            assert content(new.login(name)) == filled(name)
        assert content(new.login("wiki")) == content(new.login("idle")) == ({}, [])
        listed = {
            each[1]: dict(zip(each[::2], each[1::2], strict=True))
            for each in new.wire()("TENANT LIST")
        }
        assert listed[b"blog"][b"weight"] == b"7" and listed[b"shop"][b"maxmemory"]
        new.kill()


@pytest.mark.parametrize("form", ["dump.rdb", "appendonly.aof"])
def test_a_file_without_tenants_fills_only_dbs_that_are_taken_over(make_server, form):
    old = make_server("--databases", 32).start()
    fill(old.wire(), "old", (3, 20))
    lines = ["--tenant", "shop", "password=shop-secret"]
    lines += ["--tenant", "legacy", "password=legacy-secret", "dbs=3"]
    new, used = make_server(*lines), make_server(*lines, "--save", "")
    used.start().stop()
    for each in (new, used):
        succeed(old, "backup", each.directory / form)
        assert each.launch().process.wait(60) == 1
        assert "holds data for db 20" in each.log()
    assert used.launch("--databases", 32).process.wait(60) == 1
    assert "is a tenant's" in used.log()
    new.start("--databases", 32)
    assert content(new.login("shop")) == ({}, [])
    assert new.login("legacy")("GET k") == b"old-3" and new.wire(20)("GET k") == b"old-20"


def test_no_db_of_the_host_is_skipped_between_the_tenants(make_server, add_tenant):
    old, new = make_server("--databases", 32).start(), make_server()
    fill(old.wire(), "host", [20])
    fill(add_tenant(old, "shop"), "shop")
    succeed(old, "backup", new.directory / "dump.rdb")
    assert new.launch().process.wait(60) == 1
    assert "holds data for db 20, but `databases` is 16" in new.log()


def test_redis_loads_the_whole_server_given_enough_dbs(server, host, neighbours, make_server):
    real = make_server("--databases", 48, real=True)
    assert host("SAVE") == "OK"
    shutil.copy(server.directory / "dump.rdb", real.directory)
    assert real.launch("--databases", 16).process.wait(60) == 1
    real.start()
    assert [real.wire(db)("GET k") for db in (5, 21, 37)] == [b"host-5", b"shop-5", b"blog-5"]
    assert content(real.wire())[1] == [b"host"]


# Repairs


def repair(server):
    argv = [*SHARDKV, "check", "--repair", server.directory]
    return subprocess.run(argv, capture_output=True, text=True, timeout=60, check=True).stdout


def test_a_repair_keeps_the_tenants(server, host, neighbours, add_tenant):
    fill(add_tenant(server, "gone", "worker=1"), "gone")
    assert host("SAVE") == host("TENANT DELETE gone FORCE") == "OK"
    server.kill()
    check = subprocess.run([*SHARDKV, "check", server.directory], capture_output=True, timeout=60)
    assert check.returncode == 0
    for snapshot in (server.directory / "shard-0").glob("dump-*"):
        snapshot.write_bytes(b"damaged")
    assert "old files are in" in repair(server)
    server.start()
    for name in ("shop", "blog"):
        assert content(server.login(name)) == filled(name)
    assert content(add_tenant(server, "heir", "worker=1")) == ({}, [])


def test_without_a_manifest_no_tenant_gets_anothers_keys(server, host, neighbours):
    assert host("SAVE") == "OK"
    server.kill()
    (server.directory / "manifest").unlink()
    told = repair(server)
    dbs = ",".join(map(str, range(16, 32)))
    assert "--databases 48" in told and f"tenant shop dbs={dbs}\n" in told
    blog = ["--tenant", "blog", "password=blog-secret"]
    assert server.launch(*blog).process.wait(60) == 1
    shop = ["--tenant", "shop", "password=shop-secret", f"dbs={dbs}"]
    server.start("--databases", 48, *blog, *shop)
    assert content(server.login("blog")) == ({}, [])
    assert content(server.login("shop"))[0] == filled("shop")[0]

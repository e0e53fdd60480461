"""Compression as clients and operators see it. tests/store/ has the mechanism's own tests."""

import json
import subprocess

import pytest

from support.disks import info, limit_file_size, wait_for_jobs
from support.monitoring import scrape, top, value
from support.moving import move, move_tenant
from support.processes import SHARDKV, free_port, wait_until
from support.realistic import html_fragment, json_record, queued_job, values
from support.replication import catch_up, follow
from support.resp import encode

RECORDS = {b"user:%d" % n: record for n, record in enumerate(values(json_record, 10_000))}
JOBS = values(queued_job, 400)
PAGES = values(html_fragment, 20)
READ_ALL = ["~*", "+@read", "+info", "+memory", "+select"]


def run_all(wire, commands):
    for start in range(0, len(commands), 200):
        batch = commands[start : start + 200]
        wire.socket.sendall(b"".join(encode(*words) for words in batch))
        assert not any(hasattr(wire.read(), "text") for _ in batch)


def fill(wire):
    pairs = [word for pair in RECORDS.items() for word in pair]
    commands = [("MSET", *pairs[at : at + 200]) for at in range(0, len(pairs), 200)]
    for number, job in enumerate(JOBS):
        commands.append(("RPUSH", "queue", job))
        commands.append(("XADD", "events", f"{number + 1}-0", "job", job))
        commands.append(("HSET", f"job:{number}", "state", "waiting", "data", job))
    commands += [("HSET", "pages", number, page) for number, page in enumerate(PAGES)]
    run_all(wire, commands)
    return wire


def assert_intact(wire):
    assert wire("DBSIZE") == len(RECORDS) + len(JOBS) + 3
    assert wire("MGET", *RECORDS) == list(RECORDS.values())
    assert wire("LRANGE queue 0 -1") == JOBS
    assert [fields[1] for _, fields in wire("XRANGE events - +")] == JOBS
    assert [wire("HGET", f"job:{number}", "data") for number in range(len(JOBS))] == JOBS
    assert wire("HMGET", "pages", *range(len(PAGES))) == PAGES


def row(wire, section, name):
    pairs = (pair.split("=") for pair in info(wire, section).get(name, "").split(",") if pair)
    return {field: int(text) for field, text in pairs if text.isdigit()}


def saving(wire, db=0):
    """The share of the db's plain size."""
    figures = row(wire, "databases", f"db{db}")
    saved = figures.get("saved_memory", 0)
    return saved and saved / (saved + figures["used_memory"])


def is_compressed(wire, db=0):
    return saving(wire, db) > 0.4


def fill_and_wait(wire, db=0):
    fill(wire)
    wait_until(lambda: is_compressed(wire, db))
    return wire


def add_tenant(server, name, *options):
    assert server.wire()("TENANT", "SET", name, f"password={name}-secret", *options) == "OK"
    return server.login(name)


def login(server, name, *rules):
    assert server.wire()("ACL", "SETUSER", name, "on", ">secret", *rules) == "OK"
    return server.login(name, "secret")


def run_tool(server, *arguments):
    argv = [*SHARDKV, *map(str, arguments), "-p", str(server.port)]
    done = subprocess.run(argv, capture_output=True, text=True, timeout=60)
    assert done.returncode == 0, done.stderr


# The data


def test_values_read_and_dump_as_they_did(make_server):
    wire = fill(make_server("--compression", "no", "--enable-debug-command", "yes").start().wire())

    def descriptions():
        return [
            (wire("DUMP", key), wire("OBJECT", "ENCODING", key))
            + tuple(wire("DEBUG", "OBJECT", key).split()[:5])
            for key in ("user:1", "user:9999", "queue", "events", "job:7", "pages")
        ]

    before = descriptions()
    assert wire("CONFIG SET compression yes") == "OK"
    wait_until(lambda: is_compressed(wire))
    assert descriptions() == before
    assert_intact(wire)


@pytest.mark.parametrize(
    ("flags", "command"),
    [
        (["--appendonly", "no"], "SAVE"),
        ([], "PING"),
        ([], "BGREWRITEAOF"),
        (["--aof-use-rdb-preamble", "no"], "BGREWRITEAOF"),
    ],
    ids=["snapshot", "log", "rewritten", "rewritten-as-commands"],
)
def test_a_restart_under_a_limit_comes_back_compressed(make_server, flags, command):
    server = make_server("--maxmemory", "1gb", *flags).start()
    wire = fill_and_wait(server.wire())
    assert isinstance(wire(command), str)
    wait_for_jobs(wire)
    server.kill()
    wire = server.start().wire()
    assert saving(wire) > 0.25  # At once, though the first values loaded may still be plain.
    assert_intact(wire)


def test_a_tenant_with_a_limit_comes_back_compressed(server):
    fill(add_tenant(server, "shop", "maxmemory=100mb"))
    server.kill()
    assert saving(server.start().login("shop")) > 0.25


@pytest.mark.parametrize("workers", [2, 3])
def test_without_a_limit_compression_follows_the_start(server, workers):
    fill(server.wire())
    server.kill()
    wire = server.start("--workers", workers).wire()
    wait_until(lambda: is_compressed(wire))
    assert_intact(wire)


def test_a_backup_is_plain_and_its_restore_is_compressed(make_server, tmp_path):
    server = make_server().start()
    fill_and_wait(server.wire())
    plain = add_tenant(server, "plain", "compression=no")

    file = tmp_path / "backup.rdb"
    run_tool(server, "backup", "--db", 0, file)
    run_tool(server, "restore", "--db", 1, "--from-db", 0, file)
    assert saving(server.wire(), 1) > 0.25
    assert_intact(server.wire(1))
    run_tool(server, "restore", "--tenant", "plain", file)
    assert saving(plain) == 0
    assert_intact(plain)


def test_a_tenant_that_is_nearly_full_can_restore_its_backup(server, tmp_path):
    shop = fill_and_wait(add_tenant(server, "shop", "maxmemory-policy=noeviction"))
    used = int(info(shop, "memory")["used_memory"])
    assert server.wire()("TENANT", "SET", "shop", f"maxmemory={used * 21 // 20}") == "OK"
    run_tool(server, "backup", "--tenant", "shop", tmp_path / "shop.rdb")
    run_tool(server, "restore", "--tenant", "shop", "--replace", tmp_path / "shop.rdb")
    assert_intact(shop)


@pytest.mark.parametrize(("setting", "megabytes"), [("yes", 3200), ("no", 400)])
def test_a_tenants_upload_may_be_as_large_as_its_plain_data(server, setting, megabytes):
    shop = add_tenant(server, "shop", "maxmemory=200mb", f"compression={setting}")
    assert f"allows a file of {megabytes << 20} bytes" in shop("RESTOREALL", 1 << 40).text


def test_a_replica_goes_by_its_own_setting(make_server):
    master = make_server().start()
    wire = fill_and_wait(master.wire())
    compressing, plain = (
        make_server("--compression", setting).start().wire() for setting in ("yes", "no")
    )
    for replica in (compressing, plain):
        follow(replica, master.port)
        catch_up(wire, replica)
    assert saving(compressing) > 0.25
    assert saving(plain) == 0
    assert_intact(compressing)
    assert_intact(plain)


def test_a_moved_db_arrives_compressed(server):
    wire = fill_and_wait(server.wire())
    move(server.wire(), 0, 1)
    assert saving(wire) > 0.25
    assert_intact(wire)


@pytest.mark.parametrize("other", [2, 1], ids=["same-worker", "other-worker"])
def test_swapdb_takes_the_saving_along(server, other):
    wire = fill_and_wait(server.wire())
    assert wire("SWAPDB", 0, other) == "OK"
    assert saving(wire) == 0
    wait_until(lambda: is_compressed(wire, other))
    assert_intact(server.wire(other))


@pytest.mark.parametrize("owner", ["host", "tenant"])
def test_a_db_with_a_limit_is_compressed_before_its_move_ends(server, owner):
    """Or one that was full would evict keys, or refuse writes, on its new worker."""
    admin = server.wire(1)
    wire = server.wire() if owner == "host" else add_tenant(server, "shop", "worker=0")
    pages = values(html_fragment, 5000)
    run_all(wire, [("SET", number, page) for number, page in enumerate(pages)])
    if owner == "host":
        assert admin("CONFIG", "SET", "db-maxmemory", "0 100mb") == "OK"
        assert admin("CONFIG", "SET", "db-shard", "0 1") == "OK"
    else:
        assert admin("TENANT SET shop maxmemory=100mb") == "OK"
        assert admin("TENANT SET shop worker=1") == "OK"
    assert admin("CONFIG SET compression no") == "OK"
    assert all(wire("MEMORY", "USAGE", n) < len(page) for n, page in enumerate(pages))


def test_room_in_a_log_is_reckoned_by_the_plain_size(server):
    admin, wire = server.wire(), server.wire(1)
    run_all(wire, [("SET", n, b"%d" % n + b"-" * 10_000) for n in range(1000)])
    wait_until(lambda: saving(wire, 1) > 0.9)
    limit_file_size(admin, 0, 5 << 20)
    assert "its log has no room" in admin("CONFIG", "SET", "db-shard", "1 0").text
    assert admin("CONFIG", "SET", "db-shard", "1 1") == "OK"  # So that a swap copies the keys.
    assert wire("SWAPDB 0 1").text.startswith("MISCONF")
    assert (wire("DBSIZE"), admin("SET key 1")) == (1000, "OK")


def test_a_flush_ends_the_saving(server):
    wire = fill_and_wait(server.wire())
    assert wire("FLUSHDB") == "OK"
    memory = info(wire, "memory")
    assert (int(memory["saved_memory"]), int(memory["used_memory_dataset"])) == (0, 0)


def test_a_cache_at_its_limit_holds_twice_the_keys(make_server):
    limits = ("--maxmemory", "2mb", "--maxmemory-policy", "allkeys-lru", "--appendonly", "no")
    commands = [("SET", f"page:{n}", each) for n, each in enumerate(values(html_fragment, 5000))]
    held = {}
    for setting in ("yes", "no"):
        wire = make_server(*limits, "--compression", setting).start().wire()
        run_all(wire, commands)
        assert int(info(wire, "stats")["evicted_keys"]) > 0
        held[setting] = wire("DBSIZE")
    assert held["yes"] >= 2 * held["no"]


# The settings


def test_a_tenants_option_comes_before_the_servers_setting(make_server):
    server = make_server("--compression", "no").start()
    host = fill(server.wire())
    following = fill(add_tenant(server, "following", "worker=0"))
    own = fill_and_wait(add_tenant(server, "own", "worker=0", "compression=yes"))
    # Those two were filled first, and share its worker, so their turn has passed.
    assert saving(host) == saving(following) == 0
    settings = [wire("CONFIG GET compression")[1] for wire in (host, following, own)]
    assert settings == [b"no", b"no", b"yes"]

    assert host("CONFIG SET compression yes") == host("TENANT SET own compression=no") == "OK"
    wait_until(lambda: is_compressed(host) and is_compressed(following))
    assert_intact(own)
    assert own("FLUSHDB") == following("FLUSHDB") == "OK"
    fill(own)
    fill_and_wait(following)
    assert saving(own) == 0


def test_off_stays_off_through_moves_and_restarts(server):
    host = server.wire()
    fill(add_tenant(server, "plain", "worker=0", "compression=no"))
    move_tenant(host, "plain", 1)
    assert saving(server.login("plain")) == 0
    move_tenant(host, "plain", 0)  # Its old files are now strays, which are loaded apart.
    for workers in (2, 3):
        server.kill()
        server.start("--workers", workers)
        assert saving(server.login("plain")) == 0
    assert_intact(server.login("plain"))


def test_the_settings_are_listed_and_rewritten(make_server, tmp_path):
    path = tmp_path / "shardkv.conf"
    path.write_text("tenant shop password=shop-secret compression=NO\n")
    server = make_server()
    server.program = [*server.program, path]
    wire = server.start().wire()
    assert wire("CONFIG GET compression") == [b"compression", b"yes"]
    assert server.login("shop")("CONFIG GET compression") == [b"compression", b"no"]
    assert server.login("shop")("CONFIG SET compression yes").text.startswith("NOPERM")
    assert (
        "compression: argument must be 'yes' or 'no'" in wire("TENANT SET shop compression=1").text
    )

    run_tool(server, "tenant", "set", "shop", "--compression", "yes")
    (listed,) = wire("TENANT LIST")
    assert listed[listed.index(b"compression") + 1] == b"yes"
    assert wire("CONFIG SET compression no") == wire("CONFIG REWRITE") == "OK"
    assert "compression no" in path.read_text().splitlines()
    assert "compression=yes" in path.read_text()


# What is shown


def test_every_report_has_the_saving(make_server):
    port = free_port()
    server = make_server("--metrics-port", port).start()
    host, shop = fill(server.wire(1)), fill(add_tenant(server, "shop"))
    wait_until(lambda: is_compressed(host, 1) and is_compressed(shop))

    def reports():
        samples, stats = scrape(port), server.client().memory_stats()
        frame = json.loads(top("-p", server.port, "--json").stdout)
        (db,) = [each for each in frame["dbs"] if each["db"] == 1]
        of_db = {
            row(host, "databases", "db1")["saved_memory"],
            stats["db.1"]["saved.bytes"],
            value(samples, "shardkv_db_memory_saved_bytes", db="1"),
            db["saved_memory"],
        }
        of_tenant = {
            row(host, "tenants", "tenant_shop")["saved_memory"],
            int(info(shop, "memory")["saved_memory"]),
            value(samples, "shardkv_tenant_memory_saved_bytes", tenant="shop"),
            frame["tenants"][0]["saved_memory"],
        }
        of_server = {
            int(info(host, "memory")["saved_memory"]),
            stats["saved.bytes"],
            value(samples, "shardkv_memory_saved_bytes"),
            frame["saved_memory"],
        }
        figures = [*of_db, *of_tenant, *of_server]
        return len(figures) == 3 and figures  # They agree once compression has finished.

    of_db, of_tenant, of_server = wait_until(reports)
    assert of_server == of_db + of_tenant
    wait_until(lambda: f" {saving(host, 1):.0%} " in top("-p", server.port, "--once").stdout)


def sizes_shown_to(wire):
    fields = info(wire, "memory")
    stats = wire("MEMORY STATS")
    stats = dict(zip(stats[::2], stats[1::2], strict=True))
    names = ("used_memory", "used_memory_dataset", "used_memory_peak", "used_memory_peak_perc")
    rows = {"databases": "db0", "shards": "shard0", "tenants": "tenant_shop"}
    return {
        **{name: fields[name] for name in (*names, "used_memory_overhead", "saved_memory")},
        **{
            (section, name): row(wire, section, line).get(name)
            for section, line in rows.items()
            for name in ("used_memory", "saved_memory")
        },
        **{name: stats[name] for name in (b"total.allocated", b"peak.allocated", b"db.0")},
        **{name: stats[name] for name in (b"dataset.bytes", b"keys.bytes-per-key", b"saved.bytes")},
    }


def key_sizes_shown_to(wire):
    return [wire("MEMORY", "USAGE", key) for key in ("user:1", "queue", "events", "job:7", "pages")]


def test_a_user_who_may_not_read_every_key_is_shown_plain_sizes(make_server):
    server = make_server("--compression", "no").start()
    host = fill(server.wire())
    patterns = ["~user:1", "~queue", "~events", "~job:7", "~pages"]
    restricted = {
        "by-pattern": login(server, "by-pattern", *patterns, "+@all"),
        "by-db": login(server, "by-db", "~*", "+@all", "db=0"),
        "writer": login(server, "writer", "%W~*", "+@all"),
        "monitor": login(server, "monitor", "~*", "+info", "+memory"),
        "strings": login(server, "strings", *READ_ALL, "-@list"),
        "in-parts": login(server, "in-parts", "~*", "+info", "+memory", "(~user:* +@read)"),
    }
    plain, plain_keys = sizes_shown_to(host), key_sizes_shown_to(host)
    assert host("CONFIG SET compression yes") == "OK"
    wait_until(lambda: is_compressed(host) and key_sizes_shown_to(host)[0] < plain_keys[0])

    for name, wire in restricted.items():
        assert sizes_shown_to(wire) == plain, name
        assert key_sizes_shown_to(wire) == plain_keys, name
        assert info(wire, "memory")["mem_fragmentation_ratio"] == "1.00", name
    script = "return redis.call('MEMORY', 'USAGE', KEYS[1])"
    assert restricted["by-db"]("EVAL", script, 1, "user:1") == plain_keys[0]

    reader = login(server, "reader", "%R~*", *READ_ALL[1:])
    assert is_compressed(reader)
    assert key_sizes_shown_to(reader)[0] < plain_keys[0]


def test_a_tenants_saving_is_shown_only_to_those_who_may_read_its_keys(make_server):
    server = make_server("--compression", "no").start()
    shop = fill(add_tenant(server, "shop", "worker=0"))
    clerk = login(server, "clerk", "tenant=shop", "~user:*", "+@all")
    of_host = login(server, "of-host", *READ_ALL)
    plain, plain_row = sizes_shown_to(shop), row(of_host, "tenants", "tenant_shop")
    assert server.wire()("TENANT SET shop compression=yes") == "OK"
    wait_until(lambda: is_compressed(shop))

    assert sizes_shown_to(clerk) == plain
    assert info(clerk, "memory")["used_memory_rss"] == plain["used_memory"]
    shown = row(of_host, "tenants", "tenant_shop")
    assert (shown["used_memory"], shown["saved_memory"]) == (plain_row["used_memory"], 0)
    assert b"saved_memory:0\r\n" in of_host("INFO memory tenant=shop")
    assert b"saved_memory:0\r\n" not in server.wire()("INFO memory tenant=shop")


def test_the_peak_that_such_a_user_is_shown_is_plain_too(server):
    fill(server.wire())
    server.kill()
    # Loading then compresses, so the real peak is under the plain size.
    host = server.start("--maxmemory", "1gb").wire()
    memory = info(host, "memory")
    assert host("FLUSHALL") == "OK"
    shown = info(login(server, "monitor", "+info"), "memory")
    plain_size = int(memory["used_memory"]) + int(memory["saved_memory"])
    assert int(memory["used_memory_peak"]) < plain_size <= int(shown["used_memory_peak"])

"""SCRIPT KILL FORCE. Even dbs are on one worker, and odd dbs on the other."""

import pytest

from support.processes import wait_until
from support.resp import Error, encode

SPIN = "while true do end"
STUCK = "string.find(string.rep('a', 200), string.rep('a-', 30) .. 'b')"
WRITE = "redis.call('set', 'k', 'new') redis.call('rpush', 'list', 'x') "
ENDINGS = pytest.mark.parametrize("ending", [SPIN, STUCK], ids=["spinning", "stuck"])
UNDONE = Error("ERR Script killed by user with SCRIPT KILL FORCE. Its writes are undone.")
ABORTED = Error("EXECABORT Transaction discarded because its script was killed by force.")


@pytest.fixture
def start(make_server):
    return lambda *flags: make_server("--busy-reply-threshold", 10, *flags).start()


def is_error(reply, code):
    return isinstance(reply, Error) and reply.text.startswith(code)


def wait_until_busy(wire):
    wait_until(lambda: is_error(wire("GET k"), "BUSY"))
    return wire("GET k").text


def once_loaded(wire, command):
    wait_until(lambda: not is_error(wire("DBSIZE"), "LOADING"))
    return wire(command)


def of_shards(server, field):
    shards = server.client().info("shards")
    return [shards[f"shard{number}"][field] for number in (0, 1)]


@ENDINGS
@pytest.mark.parametrize("kind", ["SCRIPT", "FUNCTION"])
def test_its_writes_are_undone_and_nothing_else_is(start, kind, ending):
    server = start()
    runner, lent, blocked, other = server.wire(1), server.wire(3), server.wire(1), server.wire()
    code = f"#!lua name=lib\nredis.register_function('f', function() {WRITE} {ending} end)"
    other("FUNCTION", "LOAD", code)
    blocked.send("BLPOP list 0")
    wait_until(lambda: b"blocked_clients:1" in other("INFO clients"))
    assert [lent("INCR n") for _ in range(4)] == [1, 2, 3, 4]
    before = of_shards(server, "pid")
    request = ("EVAL", WRITE + ending, 0) if kind == "SCRIPT" else ("FCALL", "f", 0)
    runner.socket.sendall(encode("SET", "k", "old") + encode(*request))  # in one turn
    assert f"{kind} KILL FORCE" in wait_until_busy(lent)
    assert f"{kind} KILL FORCE" in lent(kind, "KILL").text
    assert is_error(lent("FUNCTION" if kind == "SCRIPT" else "SCRIPT", "KILL", "FORCE"), "BUSY")
    assert b"used_memory_vm_eval" in other("INFO everything")

    assert lent(kind, "KILL", "force") == "OK"
    assert [runner.read(), runner.read()] == ["OK", Error(UNDONE.text.replace("SCRIPT", kind))]
    assert once_loaded(runner, "MGET k list") == [b"old", None]
    assert lent("GET n") == b"4"
    assert runner("EVAL", "return redis.call('rpush', 'list', 'later')", 0) == 1
    if ending == SPIN:
        assert blocked.read() == [b"list", b"later"] and of_shards(server, "pid") == before
    else:
        reply = blocked.read()
        assert reply == [b"list", b"later"] or is_error(reply, "LOADING")
        assert of_shards(server, "pid")[0] == before[0]
    assert of_shards(server, "restarts") == [0, 0]
    server.kill()
    assert server.start().wire(1)("GET k") == b"old"


def test_blocked_clients_see_nothing_of_the_log_that_is_replayed(start):
    server = start()
    runner, other, popper, reader = (server.wire(1) for _ in range(4))
    assert runner("RPUSH jobs done") == 1
    runner("EVAL", "for i = 1, 10000 do redis.call('incr', 'n') end", 0)  # A load takes slices.
    assert [runner("LPOP jobs"), runner("XGROUP CREATE s g $ MKSTREAM")] == [b"done", "OK"]
    popper.send("BLPOP jobs 0"), reader.send("XREADGROUP GROUP g c BLOCK 0 STREAMS s >")
    wait_until(lambda: b"blocked_clients:2" in other("INFO clients"))
    runner.send("EVAL", WRITE + SPIN, 0)
    wait_until_busy(other)
    assert [other("SCRIPT KILL FORCE"), runner.read()] == ["OK", UNDONE]
    while is_error(other("DBSIZE"), "LOADING"):
        assert other("UNWATCH") == "OK"  # The worker runs this even during a load.
    assert [other("RPUSH jobs next"), other("XADD s 1-1 f v")] == [1, b"1-1"]
    assert popper.read() == [b"jobs", b"next"]
    assert reader.read() == [[b"s", [[b"1-1", [b"f", b"v"]]]]]


@ENDINGS
@pytest.mark.parametrize("first_db", [1, 2], ids=["local", "held"])
def test_the_whole_transaction_is_undone(start, first_db, ending):
    server = start()
    runner, watcher = server.wire(1), server.wire(1)
    for command in ("SET k old", "MULTI", f"SELECT {first_db}", "SET first 1", "SELECT 1"):
        runner(command)
    runner("EVAL", WRITE + ending, 0), runner("SET last 1")
    runner.send("EXEC")
    wait_until_busy(watcher)
    assert watcher("SCRIPT KILL FORCE") == "OK"
    assert runner.read() == ABORTED
    assert once_loaded(runner, "MGET k list last") == [b"old", None, None]
    assert once_loaded(server.wire(first_db), "GET first") is None


@ENDINGS
@pytest.mark.parametrize("opening", ["", "redis.call('flushdb') "], ids=["restarted", "extended"])
def test_a_script_in_a_hold_is_undone_on_each_worker(start, opening, ending):
    server = start()
    runner, watcher, even = server.wire(1), server.wire(1), server.wire(2)
    even("SET k old")
    body = f"{opening} {WRITE} redis.call('sel' .. 'ect', 2) {WRITE} {ending}"
    runner("SCRIPT", "LOAD", body)
    runner.socket.sendall(encode("SET", "k", "old") + encode("EVAL", body, 0))
    wait_until_busy(watcher)
    assert server.wire()("SCRIPT KILL FORCE") == "OK"
    assert [runner.read(), runner.read()] == ["OK", UNDONE]
    for wire in (runner, even):
        assert once_loaded(wire, "MGET k list") == [b"old", None]
    assert runner("MOVE k 4") == 1
    server.kill()
    assert server.start().wire(2)("MGET k list") == [b"old", None]


def test_a_script_that_has_not_written_needs_no_log(start):
    server = start("--appendonly", "no")
    runner, watcher = server.wire(), server.wire()
    assert is_error(watcher("SCRIPT KILL FORCE"), "NOTBUSY")
    for wrong in ("SCRIPT KILL NOW", "FUNCTION KILL FORCE FORCE"):
        assert "only supports the FORCE option" in watcher(wrong).text
    runner("SET k v"), runner.send("EVAL", SPIN, 0)
    wait_until_busy(watcher)
    assert watcher("SCRIPT KILL FORCE") == "OK"
    assert "killed by user" in runner.read().text and runner("GET k") == b"v"


@pytest.mark.parametrize(
    ("setting", "body", "reason"),
    [
        ("--appendonly no", WRITE + SPIN, "appendonly is off"),
        ("--appendonly no", STUCK, "appendonly is off"),
        ("--db-appendfsync 1 off", WRITE + SPIN, "a db whose appendfsync is off"),
        ("--db-appendfsync 2 off", WRITE + "redis.call('move', 'k', 2) " + SPIN, "a db whose"),
        ("--db-appendfsync 3 off", STUCK, "keys that are not on disk"),
    ],
)
def test_it_is_refused_where_other_data_would_be_lost(start, setting, body, reason):
    server = start(*setting.split())
    watcher = server.wire(3)
    watcher("SET cached 1")
    server.wire(1).send("EVAL", body, 0)
    wait_until_busy(watcher)
    refusal = watcher("SCRIPT KILL FORCE")
    assert is_error(refusal, "UNKILLABLE") and reason in refusal.text
    assert is_error(watcher("GET k"), "BUSY")


def test_an_unlogged_db_survives_a_reload_in_place(start):
    server = start("--db-appendfsync", 3, "off")
    runner, cache = server.wire(1), server.wire(3)
    assert cache("EVAL", WRITE + "return 1", 0) == 1
    runner.send("EVAL", WRITE + SPIN, 0)
    wait_until_busy(cache)
    assert cache("SCRIPT KILL FORCE") == "OK" and runner.read() == UNDONE
    assert once_loaded(cache, "GET k") == b"new" and runner("GET k") is None


def test_a_user_with_db_rules_ends_only_scripts_within_its_dbs(start):
    server = start()
    wires = {}
    for name, db in (("runner", 1), ("colleague", 1), ("stranger", 3)):
        server.wire()(f"ACL SETUSER {name} on nopass db={db} ~* +@all")
        wires[name] = server.wire(db)
        wires[name]("AUTH", name, "any")
    wires["runner"].send("EVAL", WRITE + SPIN, 0)
    wait_until_busy(wires["stranger"])
    assert is_error(wires["stranger"]("SCRIPT KILL FORCE"), "NOPERM")
    assert wires["colleague"]("SCRIPT KILL FORCE") == "OK"
    assert wires["runner"].read() == UNDONE


@pytest.mark.parametrize(
    ("killer", "ending"), [("shop", STUCK), ("host", SPIN)], ids=["shop", "host"]
)
def test_a_neighbouring_tenant_neither_ends_it_nor_learns_of_it(start, killer, ending):
    server = start()
    host = server.wire()
    for name in ("shop", "blog"):
        assert host("TENANT", "SET", name, f"password={name}-secret", "worker=1") == "OK"
    runner, shop, blog = server.login("shop"), server.login("shop"), server.login("blog")
    blog("SET k mine")
    runner.send("EVAL", WRITE + ending, 0)
    assert "SCRIPT KILL FORCE" in wait_until_busy(shop)
    for command in ("GET k", "PING", "DUMPDB"):
        stranger = server.login("blog")
        stranger("SELECT 0"), stranger("DBSIZE")
        while (reply := stranger(command) if command else stranger.read()) == "WAIT":
            command = ""
        assert reply == Error("BUSY That db's worker is not answering")
    for command in ("SCRIPT KILL FORCE", "FUNCTION KILL FORCE"):
        assert is_error(blog(command), "NOTBUSY")
    assert (shop if killer == "shop" else host)("SCRIPT KILL FORCE") == "OK"
    assert runner.read() == UNDONE
    assert once_loaded(shop, "DBSIZE") == 0 and blog("GET k") == b"mine"


def start_runaway(server, ending, *options):
    """Tenant shop's script on worker 1. Returns a client of the host on that worker."""
    watcher = server.wire(1)
    assert watcher("TENANT", "SET", "shop", "password=shop-secret", "worker=1", *options) == "OK"
    watcher("SET k mine")
    server.login("shop").send("EVAL", WRITE + ending, 0)
    wait_until_busy(watcher)
    return watcher


def test_deleting_a_tenant_ends_its_script_even_without_a_log(start):
    server = start("--appendonly", "no")
    watcher = start_runaway(server, SPIN)
    assert server.wire()("TENANT DELETE shop FORCE") == "OK"
    wait_until(lambda: watcher("GET k") == b"mine")


@pytest.mark.parametrize("appendfsync", ["everysec", "off"])
def test_a_deleted_tenants_keys_do_not_protect_its_stuck_script(start, appendfsync):
    server = start()
    watcher = start_runaway(server, STUCK, f"appendfsync={appendfsync}")
    assert [server.wire()("TENANT DELETE shop FORCE"), watcher("SCRIPT KILL FORCE")] == ["OK"] * 2
    assert once_loaded(watcher, "GET k") == b"mine"


def test_dbs_go_back_to_the_host_only_once_their_worker_can_empty_them(start):
    server = start()
    host = server.wire()
    assert host("TENANT SET legacy password=legacy-secret dbs=3") == "OK"
    assert server.login("legacy")("SET k v") == "OK"
    watcher = start_runaway(server, STUCK)
    assert is_error(host("TENANT DELETE legacy FORCE"), "BUSY")
    assert host("SCRIPT KILL FORCE") == "OK"
    assert once_loaded(watcher, "GET k") == b"mine"
    wait_until(lambda: host("TENANT DELETE legacy FORCE") == "OK")
    assert server.wire(3)("DBSIZE") == 0

"""`shardkv migrate`."""

import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

from shardkv_supervisor.tools.migrate import main, sides
from support.certificates import Certificates
from support.disks import info
from support.processes import HOST, REDIS, REDIS_7_2, SHARDKV, VALKEY, wait_until
from support.replication import LIBRARY, NO_DELAY, everything, is_linked, state, syncs
from support.resp import Error

PASSWORD = "hush@ /hush"
LOGIN = ":hush%40%20%2Fhush@"


@pytest.fixture
def source(make_server):
    return make_server(*NO_DELAY, real=True).start()


def url_of(source, login=""):
    return f"redis://{login}{HOST}:{source.port}"


def migrate(target, *words, **environment):
    argv = [*SHARDKV, "migrate", *map(str, words), "-p", str(target.port)]
    done = subprocess.run(
        argv, capture_output=True, text=True, env=os.environ | environment, timeout=60
    )
    assert "hush" not in done.stdout + done.stderr + target.log()
    assert "Traceback" not in done.stderr
    return done


def add(server, name, *options):
    assert server.wire()("TENANT", "SET", name, f"password={name}-secret", *options) == "OK"
    return server.login(name)


def fill(wire):
    wire("FUNCTION", "LOAD", LIBRARY % 1)
    for command in ("SET a 1 EX 1000", "SELECT 3", "RPUSH q 1 2", "SELECT 0"):
        assert not isinstance(wire(command), Error)


def count_until_refused(wire):
    """It slows down while the target is behind, or a slow target would never catch up."""
    last = 0
    while isinstance(reply := wire("INCR n"), int):
        last = reply
        if last % 20 == 0:
            wire("WAIT 1 50")
    return last, reply.text


def cut_over_under_writes(writer, target, *words, **environment):
    """Returns the tool's output, and the last count that the source acknowledged."""
    with ThreadPoolExecutor() as pool:
        counting = pool.submit(count_until_refused, writer)
        try:
            done = migrate(target, *words, "--cut-over", **environment)
            assert done.returncode == 0, done.stderr
            last, refusal = counting.result(30)
        finally:
            writer.socket.shutdown(2)
    assert refusal.startswith("NOREPLICAS")
    return done.stdout, last


@pytest.mark.parametrize("program", [REDIS, REDIS_7_2, VALKEY])
def test_a_cut_over_loses_no_acknowledged_write(make_server, server, master, program):
    flags = ("--requirepass", PASSWORD, "--databases", 20, "--min-replicas-max-lag", 0)
    source = make_server(*NO_DELAY, *flags, real=program).start()
    original, writer = source.wire(), source.wire()
    original("AUTH", PASSWORD), writer("AUTH", PASSWORD), fill(original), master("SET own 1")
    said, last = cut_over_under_writes(writer, server, url_of(source, LOGIN), "--tenant", "shop")
    shop = server.login("shop", said.partition("redis://shop:")[2].partition("@")[0])
    assert everything(shop) == everything(original)
    assert (shop("INCR n"), shop("FCALL_RO f 0"), shop("SELECT 19")) == (last + 1, 1, "OK")
    assert master("DBSIZE") == 1
    assert "has all 3 keys" in said
    assert original(said.split("`")[1]) == "OK"
    assert original("INCR n") == last + 1


def test_a_whole_server_follows_and_a_second_run_cuts_over(source, server, master):
    original = source.wire()
    fill(original), original("ACL", "SETUSER", "mover", "on", f">{PASSWORD}", "+@all", "~*")
    url, login = url_of(source, "mover:@"), {"SHARDKV_SOURCE_AUTH": PASSWORD}
    assert "In sync: 2 keys" in migrate(server, url, **login).stdout
    assert (original("SET b 1"), master("SET b 2").text[:8]) == ("OK", "READONLY")
    _, last = cut_over_under_writes(source.wire(), server, url, **login)
    assert master("INCR n") == last + 1
    assert syncs(original)[0] == 1
    assert master("CONFIG GET masterauth")[1] == b""
    assert "cut over already" in migrate(server, url, "--replace", **login).stderr


def test_a_source_that_has_lost_its_data_is_not_copied_unasked(source, server, master):
    fill(source.wire())
    assert migrate(server, url_of(source)).returncode == 0
    source.kill(), (source.directory / "dump.rdb").unlink(missing_ok=True), source.start()
    assert "--replace" in migrate(server, url_of(source), "--cut-over").stderr
    assert master("GET a") == b"1"


def test_a_source_is_reached_over_tls(make_server, tmp_path):
    files = Certificates(tmp_path / "tls")
    make_server(*files.server_flags()).start().wire()("SET a 1")
    target = make_server(*files.server_flags()[2:]).start()
    words = (f"rediss://{HOST}:{files.port}", "--source-cacert", files.ca)
    identity = ("--source-cert", files.client_cert, "--source-key", files.client_key)
    assert "In sync: 1 keys" in migrate(target, *words, *identity).stdout


def test_a_tenant_moves_to_another_shardkv_and_back(server, standby):
    shop, blog = add(server, "shop"), add(server, "blog")
    store = add(standby, "store")
    fill(shop)
    there = (url_of(server, "shop:shop-secret@"), "--tenant", "store")
    _, last = cut_over_under_writes(server.login("shop"), standby, *there)
    assert everything(store) == everything(shop)
    assert (store("INCR n"), blog("INCR n")) == (last + 1, 1)
    server.kill()
    assert server.start().login("shop")("INCR n").text.startswith("NOREPLICAS")

    back = (url_of(standby, "store:store-secret@"), "--tenant", "shop", "--replace")
    _, last = cut_over_under_writes(store, server, *back)
    assert server.login("shop")("INCR n") == last + 1


def test_a_whole_shardkv_moves_with_its_tenants(server, standby):
    fill(add(server, "shop", "dbs=4,5,6,7"))
    assert "has tenants" in migrate(standby, url_of(server), "--tenant", "all").stderr
    _, last = cut_over_under_writes(server.login("shop"), standby, url_of(server))
    assert standby.login("shop")("INCR n") == last + 1


def test_a_source_without_config_is_left_paused_with_a_warning(make_server, server, master):
    source = make_server(*NO_DELAY, "--rename-command", "CONFIG", "", real=True).start()
    original = source.wire()
    fill(original)
    said = migrate(server, url_of(source), "--cut-over").stdout
    assert "left PAUSED" in said and "WARNING" in said
    assert master("INCR a") == 2
    source.wire().send("INCR a")
    wait_until(lambda: info(original, "clients")["blocked_clients"] == 1)
    assert original("GET a") == b"1"
    assert "is paused" in migrate(server, url_of(source), "--replace", "--cut-over").stderr
    assert master("GET a") == b"2"


@pytest.mark.parametrize(
    ("there", "options", "here", "complaint"),
    [
        ("PING", [], "SET own 1", "is not empty (keys: 1)"),
        ("PING", ["databases=3"], "PING", "keys in db 3"),
        ("SETRANGE big 9000000 x", ["maxmemory=5mb"], "PING", "leaves room for 5.00M"),
        ("ARSET list 0 x", [], "PING", "key 'list' in db 0 has the type array"),
        ("VADD v VALUES 1 1 x", [], "PING", "module vectorset (VADD)"),
        ("ACL SETUSER default -client|pause", [], "PING", "needs CLIENT PAUSE"),
        ("ACL SETUSER default -psync", [], "PING", "NOPERM"),
    ],
)
def test_a_refusal_changes_nothing(source, shared_server, there, options, here, complaint):
    original, host = source.wire(), shared_server.wire()
    shop = add(shared_server, "shop", *options)
    try:
        fill(original), shop(here)
        assert not isinstance(original(there), Error)
        before = everything(shop, range(3))
        words = ("--tenant", "shop", "--cut-over", "--timeout", 0)
        done = migrate(shared_server, url_of(source), *words)
        assert done.returncode == 1
        assert complaint in done.stderr and "Nothing was changed" in done.stderr
        assert everything(shop, range(3)) == before
        assert shop("SET k v") == original("SET k v") == "OK"
    finally:
        host("TENANT DELETE shop FORCE")


def test_bad_sources_are_refused_without_showing_the_password(source, shared_server):
    source.wire()("ACL SETUSER default -psync")
    for words, complaint in [
        ([url_of(source), "--timeout", 0], "cannot follow the source"),
        ([url_of(source, LOGIN)], "AUTH"),
        ([url_of(source, LOGIN) + "/3"], "cannot name a db"),
        ([url_of(source), url_of(source, LOGIN)], "unrecognized"),
        ([url_of(shared_server)], "the target itself"),
    ]:
        done = migrate(shared_server, *words, "--tenant", "shop")
        assert done.returncode and complaint in done.stderr
    assert shared_server.wire()("TENANT LIST") == []


def test_a_difference_in_keys_stops_the_cut_over(source, server, master):
    original = source.wire()
    assert migrate(server, url_of(source)).returncode == 0
    master("CONFIG SET replica-read-only no"), master("SET stray 1")
    assert "db 0 has 0 there and 1 here" in migrate(server, url_of(source), "--cut-over").stderr
    assert original("SET a 1") == "OK" and is_linked(master)


@pytest.mark.parametrize(
    ("step", "accident", "is_promoted"),
    [
        (("CLIENT", "PAUSE", 900), "signal", False),
        (("CONFIG", "SET", "min-replicas-to-write", sides.FENCE), "signal", True),
        (("CONFIG", "SET", "min-replicas-to-write", sides.FENCE), "error", False),
    ],
)
def test_an_interrupted_cut_over_leaves_one_side_taking_writes(
    source, server, master, monkeypatch, capsys, step, accident, is_promoted
):
    run = sides.Side.run

    def run_and_fail(side, *words):
        reply = run(side, *words)
        if words[: len(step)] == step:
            if accident == "error":
                raise sides.MigrationError("the connection was lost")
            signal.raise_signal(signal.SIGTERM)
        return reply

    monkeypatch.setattr(sides.Side, "run", run_and_fail)
    handlers = {number: signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGHUP)}
    try:
        with pytest.raises(SystemExit) as ending:
            main([url_of(source), "--cut-over", "-p", str(server.port)])
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
    said = capsys.readouterr().err + str(ending.value)
    assert ("Cut over" if is_promoted else "The source serves as before") in said
    assert (source.wire()("SET a 1") == "OK") != is_promoted
    assert state(master)["role"] == ("master" if is_promoted else "slave")


def test_the_tenant_tool_starts_and_ends_following(source, server):
    source.wire()("SET a 1")
    tool = [*SHARDKV, "tenant"]
    flags = ["shop", "-p", str(server.port), "--password", "shop-secret", "--replicaof"]
    subprocess.run([*tool, "add", *flags, url_of(source)], check=True, capture_output=True)
    shop = server.login("shop")
    wait_until(lambda: shop("GET a") == b"1")
    subprocess.run([*tool, "set", *flags, ""], check=True)
    assert shop("INCR a") == 2

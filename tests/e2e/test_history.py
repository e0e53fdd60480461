"""Restoring to a point in time, on a running server."""

import itertools
import os
import random
import re
import signal
import subprocess
import threading
import time
from datetime import datetime, timedelta, timezone

import pytest

from shardkv.config.times import format_time
from shardkv.formats.aof.batches import batch_header
from shardkv_supervisor.persistence.timeline import MOST_REVISED
from support.disks import (
    WatchedDisk,
    copy_sample,
    manifest_of,
    shard_info,
    wait_for_jobs,
    wait_for_worker,
)
from support.history import contents, past_of, restore, transfer
from support.moving import make_large
from support.processes import SHARDKV, ServerProcess, wait_until
from support.resp import Error, encode

KEEPING = ("--keep-history", "1h", "--save", "")


def moment():
    """A time after all that has been acknowledged, and before all that is sent next."""
    now = time.time_ns() // 1_000_000 + 2
    wait_until(lambda: time.time_ns() // 1_000_000 > now)
    return now


def events(wire, *words):
    return [tuple(event[1:]) for event in transfer(wire, *words)[b"events"]]


def is_refused(reply, code="NOHISTORY"):
    return isinstance(reply, Error) and reply.text.startswith(code)


def rewrite(wire):
    wait_for_jobs(wire)
    assert not isinstance(wire("BGREWRITEAOF"), Error)
    wait_for_jobs(wire)


def move(server, db, worker):
    assert server.wire()("CONFIG", "SET", "db-shard", f"{db} {worker}") == "OK"
    wait_until(lambda: manifest_of(server.directory).placement[db] == worker)


def kept(server):
    return sorted(server.directory.glob("history/*"))


def tool(server, name, *arguments, **options):
    command = [*SHARDKV, name, "-p", server.port, *arguments]
    return subprocess.run([*map(str, command)], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    directory = tmp_path_factory.mktemp("history") / "data"
    server = ServerProcess(SHARDKV, directory, "--workers", 2, "--auto-isolate", 0, *KEEPING)
    yield server.start()
    server.kill()


@pytest.fixture
def shared(running):
    admin = running.wire()
    assert admin("FLUSHALL") == admin("CONFIG SET keep-history 1h") == "OK"
    return running


def test_the_tools_undo_a_flush_with_no_history_kept(server):
    wire, neighbour = server.wire(1), server.wire(3)
    assert [wire("SET a 1"), wire("RPUSH list x y"), neighbour("SET n 1")] == ["OK", 2, "OK"]
    before = contents(wire)
    moment()
    assert [wire("flushdb"), wire("SET later 1"), neighbour("SET n 2")] == ["OK"] * 3
    listing = tool(server, "history").stdout
    assert re.match(r"dbs 0 1 2 .* 15: \S+Z to \S+Z\n", listing)
    (flushed,) = re.findall(r"^(\S+)  db 1  flush$", listing, re.MULTILINE)

    refused = tool(server, "restore", "--db", 1, "--until", flushed)
    assert (refused.returncode, "--replace" in refused.stderr) == (1, True)
    look = tool(server, "restore", "--db", 2, "--from-db", 1, "--until", flushed)
    assert (look.stdout, contents(server.wire(2))) == ("Restored db 2: 2 keys\n", before)
    assert contents(wire) == {b"later": b"1"}
    assert tool(server, "restore", "--db", 1, "--replace", "--until", flushed).returncode == 0
    assert [contents(wire), neighbour("GET n"), kept(server)] == [before, b"2", []]
    assert events(server.wire(1), "HISTORYDB") == [
        (b"", 1, b"flush", None),
        (b"", 1, b"restore", None),
    ]

    too_early = tool(server, "restore", "--db", 1, "--replace", "--until", "10m ago")
    assert re.search(r"out of reach. The history covers \S+Z to \S+Z", too_early.stderr)
    then = moment()
    rewrite(wire)
    assert is_refused(restore(server, 1, then))
    server.kill()
    assert contents(server.start().wire(1)) == before


def test_the_tool_takes_unix_seconds_and_a_time_with_a_zone(shared):
    wire = shared.wire(1)
    wire("SET k old")
    then = moment()
    zoned = datetime.fromtimestamp(then / 1000, timezone(timedelta(hours=-7))).isoformat()
    for text in (f"{then // 1000}.{then % 1000:03}", zoned):
        wire("SET k new")
        assert tool(shared, "restore", "--db", 1, "--replace", "--until", text).returncode == 0
        assert wire("GET k") == b"old"


def test_a_time_that_counts_back_is_the_servers_and_the_future_is_refused(shared):
    shared.wire(1)("SET k v")
    moment()
    assert past_of(shared, 1, -1) == {b"k": b"v"}
    assert is_refused(past_of(shared, 1, moment() + 3_600_000))


@pytest.mark.parametrize("preamble", ["yes", "no"])
def test_every_earlier_state_comes_back_whatever_has_happened_since(make_server, preamble):
    server = make_server(*KEEPING, "--aof-use-rdb-preamble", preamble).start()
    wire, chance, serials = server.wire(), random.Random(preamble), itertools.count()
    states = []

    def write():
        db, other = chance.sample(range(4), 2)
        # A value may look like a command, and a key's type differs from db to db.
        value = f"{next(serials)}\r\n*3\r\n$6\r\nSWAPDB\r\n$1\r\n0\r\n$1\r\n2\r\n"
        key = f"k{chance.randrange(4)}"
        commands = [
            *[("SET", key, value), ("RPUSH", key, value), ("HSET", key, "f", value)] * 3,
            *[("LSET", key, 0, value), ("MOVE", key, other), ("COPY", key, "c", "DB", other)],
            *[("SWAPDB", db, other), ("SWAPDB", db, db ^ 2), ("FLUSHDB",)],
        ]
        wire("SELECT", db)
        if chance.random() < 0.7:
            wire(*chance.choice(commands))
            return
        for command in [("MULTI",), *chance.sample(commands, 3), ("EXEC",)]:
            wire(*command)

    def restart(*flags):
        nonlocal wire
        server.kill()
        wire = server.start(*flags).wire()

    def go_back():
        then, state = chance.choice(states)
        db = chance.randrange(4)
        assert restore(server, db, then)[b"keys"] == len(state[db])

    def use_workers(count):
        assert wire("CONFIG SET workers " + str(count)) == "OK"
        wait_until(lambda: manifest_of(server.directory).workers == count)

    again = [lambda: rewrite(wire), go_back]
    live = [lambda: use_workers(1), go_back, lambda: use_workers(2), lambda: move(server, 2, 1)]
    for step in [
        *again,
        restart,
        *(live if preamble == "yes" else [lambda: restart("--workers", 3)]),
        *again,
    ]:
        for _ in range(15):
            write()
        states.append((moment(), [contents(wire, db) for db in range(4)]))
        for _ in range(5):
            write()
        step()
    for then, state in states:
        assert [past_of(server, db, then) for db in range(4)] == state
    ((_, _, spans),) = transfer(server.wire(2), "HISTORYDB")[b"ranges"]
    assert len(spans) == 1


def test_no_time_around_a_swap_of_placements_mixes_the_dbs_up(make_server):
    server = make_server(*KEEPING).start()
    wire, states = server.wire(0), []
    make_large(wire)
    for step in [lambda: None, lambda: rewrite(wire), lambda: None]:
        wire("SELECT 1"), wire("RPUSH list item"), moment()
        states.append([contents(wire, db) for db in (0, 1)])
        assert wire("SWAPDB 0 1") == "OK"
        moment(), step(), moment()
    departures = manifest_of(server.directory).timeline.departures
    for departure, state in zip(departures[::2], states, strict=True):
        assert [past_of(server, db, departure.time) for db in (1, 0)] == state
        assert [past_of(server, db, departure.time - 1) for db in (0, 1)] == state
    assert events(server.wire(1), "HISTORYDB") == [(b"", 1, b"swap", 0)] * 3


def test_no_time_around_a_move_shows_a_db_empty_or_half_copied(make_server):
    server = make_server(*KEEPING).start()
    wire, counts = server.wire(1), []
    wire("MSET", *(word for n in range(2000) for word in (n, n)))
    has_moved = threading.Event()

    def count():
        while not has_moved.is_set():
            counts.append((wire("INCR count"), moment()))

    counting = threading.Thread(target=count)
    counting.start()
    try:
        wait_until(lambda: counts)
        move(server, 1, 0)
        move(server, 1, 1)
    finally:
        has_moved.set()
        counting.join()
    there, back = manifest_of(server.directory).timeline.departures
    for departure in (there, back):
        for then in (departure.time - 1, departure.time):
            assert restore(server, 14, then, "FROM", 1)[b"keys"] == 2001
            acknowledged = max([1, *(count for count, time in counts if time <= then)])
            assert int(server.wire(14)("GET count")) - acknowledged in (0, 1)
    assert events(server.wire(1), "HISTORYDB") == []


def test_keys_keep_their_deadlines_and_those_that_are_due_are_left_out(shared):
    wire = shared.wire(1)
    late = moment() + 3_600_000
    for line in ["MULTI", "SET due 1 PX 100", "SET renewed 1 PX 100", f"PEXPIREAT renewed {late}"]:
        wire(line)
    assert wire("EXEC") == ["OK", "OK", 1]
    then = moment()
    wire("FLUSHDB")
    wait_until(lambda: time.time() * 1000 > then + 100)
    assert restore(shared, 1, then)[b"keys"] == 1
    assert [wire("KEYS *"), wire("PEXPIRETIME renewed")] == [[b"renewed"], late]


def test_history_is_kept_for_as_long_as_the_directive_says(shared):
    wire = shared.wire(1)
    wire("SET k v")
    then = moment()
    rewrite(wire)
    assert past_of(shared, 1, then) == {b"k": b"v"}
    assert sum(path.stat().st_blocks for path in kept(shared)[-1].iterdir()) * 512 < 1 << 20
    assert wire("CONFIG SET keep-history 1s") == "OK"
    wait_until(lambda: not kept(shared) and not manifest_of(shared.directory).timeline.kept)
    assert is_refused(past_of(shared, 1, then))


def test_damage_to_a_kept_log_refuses_only_the_times_that_need_it(shared):
    wire = shared.wire(1)
    wire("SET k first")
    first = moment()
    wire("SET k second")
    wire("SET k damaged")
    last = moment()
    rewrite(wire)
    (log,) = [path for path in kept(shared) if path.name.endswith("-1")][-1].glob("log-*")
    log.write_bytes(log.read_bytes().replace(b"damaged", b"changed"))
    assert past_of(shared, 1, first) == {b"k": b"first"}
    assert "checksum mismatch" in restore(shared, 1, last).text
    assert wire("GET k") == b"damaged"


def test_a_db_has_no_history_from_before_it_was_last_turned_on(shared):
    wire = shared.wire(5)
    wire("CONFIG", "SET", "db-appendfsync", "5 off")
    wire("SET k unlogged")
    while_off = moment()
    assert "appendfsync is off" in past_of(shared, 5, while_off).text
    wire("CONFIG", "SET", "db-appendfsync", "5 default")
    turned_on = moment()
    wire("DEL k")
    assert is_refused(past_of(shared, 5, while_off))
    assert past_of(shared, 5, turned_on) == {b"k": b"unlogged"}
    assert events(shared.wire(5), "HISTORYDB") == []


def test_what_was_not_logged_stays_out_of_reach_after_a_restart(make_server):
    server = make_server(*KEEPING, "--db-appendfsync", 3, "off").start()
    wire = server.wire(1)
    wire("SET k logged")
    logged = moment()
    wire("CONFIG SET appendonly no")
    wire("SET k unlogged")
    unlogged = moment()
    assert is_refused(past_of(server, 1, unlogged))
    wait_until(lambda: manifest_of(server.directory).timeline.gaps)
    server.kill()
    server.start("--db-appendfsync", 3, "default")
    assert is_refused(past_of(server, 1, unlogged))
    assert is_refused(past_of(server, 3, logged))
    assert past_of(server, 1, logged) == {b"k": b"logged"}
    # The worker may have logged one more write before it closed its log.
    assert past_of(server, 1, moment()) == contents(server.wire(1))


def test_a_hold_that_was_rolled_back_is_not_in_the_history(make_server):
    server = make_server(*KEEPING)
    server.incidents.deaths_are_expected = True
    disk = WatchedDisk(server)
    disk.start()
    wire = server.wire()
    wire("SET k v")
    disk.order("shard-1-dies-before-its-part")
    assert isinstance(wire("MOVE k 1"), Error)
    wait_for_worker(wire, 1)
    then = moment()
    assert [past_of(server, db, then) for db in (0, 1)] == [{b"k": b"v"}, {}]


def test_a_hold_that_a_crash_left_half_logged_is_not_kept_by_a_conversion(make_server):
    server = make_server(*KEEPING).start()
    wire = server.wire()
    wire("SET k v")
    (log,) = server.directory.glob("shard-1/log-*")
    size = log.stat().st_size
    assert wire("MOVE k 1") == 1
    then = moment()
    server.kill()
    os.truncate(log, size)
    server.start("--workers", 1)
    assert [past_of(server, db, then) for db in (0, 1)] == [{b"k": b"v"}, {}]


def test_a_log_of_format_1_has_history_from_its_first_start_here(make_server):
    server = make_server()
    copy_sample(server.directory)
    log = server.directory / "shard-0" / manifest_of(server.directory).shards[0].logs[-1]
    effects = encode("SELECT", 4) + encode("SET", "moved", 1) + encode("MOVE", "moved", 6)
    log.write_bytes(log.read_bytes() + batch_header(effects) + effects)
    server.start()
    wait_until(lambda: manifest_of(server.directory).segments())
    then = moment()
    server.wire()("FLUSHALL")
    assert past_of(server, 6, then) == {b"moved": b"1"}


def test_a_restore_needs_no_other_worker(shared):
    wire = shared.wire(1)
    wire("SET k v")
    then = moment()
    wire("FLUSHDB")
    pid = int(shard_info(wire, 0)["pid"])
    restorer = shared.wire(1)
    os.kill(pid, signal.SIGSTOP)
    try:
        assert transfer(restorer, "RESTOREDB", "UNTIL", then)[b"keys"] == 1
    finally:
        os.kill(pid, signal.SIGCONT)


@pytest.mark.parametrize(
    ("rules", "options", "is_allowed"),
    [
        ("db=1 ~* +restoredb", [], True),
        ("db=1 ~* +@all -restoredb", [], False),
        ("db=1 ~* +@all -flushdb", [], False),
        ("db=1 ~app:* +@all", [], False),
        ("db=1 ~* +@all", ["FROM", 2], False),
        ("db=1,2 ~* +restoredb", ["FROM", 2], True),
        ("db=1 ~* +@all (db=2 %W~* +@all)", ["FROM", 2], False),
        ("db=1 ~* +@all (db=2 ~* +get)", ["FROM", 2], False),
    ],
)
def test_it_takes_the_rights_of_a_restore_on_both_dbs(shared, rules, options, is_allowed):
    wire = shared.wire(1)
    assert wire(f"ACL SETUSER app reset on >secret {rules}") == "OK"
    assert wire("AUTH app secret") == "OK"
    reply = transfer(wire, "RESTOREDB", "UNTIL", moment(), "REPLACE", *options)
    assert reply[b"keys"] == 0 if is_allowed else is_refused(reply, "NOPERM")


@pytest.mark.parametrize(
    "line",
    ["UNTIL", "UNTIL soon", "UNTIL 1 UNTIL 2", "5 UNTIL 1", "UNTIL 0 FROM 99", f"UNTIL {2**62}"],
)
def test_a_bad_request_is_refused(shared, line):
    assert is_refused(transfer(shared.wire(1), "RESTOREDB " + line), "ERR")


def test_a_tenant_goes_back_whole_and_alone(shared):
    admin = shared.wire()
    for name in ("shop", "copy"):
        assert admin(f"TENANT SET {name} password={name}-secret databases=3") == "OK"
    shop = shared.login("shop")
    for line in ["SET a 1", "SWAPDB 0 1", "SET b 2"]:
        shop(line)
    library = "#!lua name=lib\nredis.register_function('f', function() return %d end)"
    assert shop("FUNCTION", "LOAD", library % 1) == b"lib"
    then = moment()
    assert admin("TENANT SET shop databases=4") == admin("SET host 1") == "OK"
    for line in ["FLUSHALL", "SELECT 3", "SET newer 1"]:
        shop(line)
    assert shop("FUNCTION", "LOAD", "REPLACE", library % 2) == b"lib"
    assert admin("TENANT SET shop worker=own") == "OK"
    rewrite(admin)
    wanted = [{b"b": b"2"}, {b"a": b"1"}, {}, {}]

    look = tool(
        shared, "restore", "--tenant", "copy", "--from-tenant", "shop", "--until", format_time(then)
    )
    assert look.stdout == "Restored every db of tenant copy: 2 keys, 1 libraries\n"
    assert [contents(shared.login("copy"), db) for db in range(3)] == wanted[:3]
    theft = transfer(shared.login("copy"), f"RESTOREALL UNTIL {then} FROMTENANT shop REPLACE")
    assert is_refused(theft, "NOPERM")
    assert is_refused(
        transfer(shared.login("copy"), f"RESTOREDB UNTIL {then} FROM 16 REPLACE"), "ERR"
    )

    assert transfer(shared.login("shop"), "RESTOREALL", "UNTIL", then, "REPLACE")[b"keys"] == 2
    assert [contents(shop, db) for db in range(4)] == wanted
    assert [shop("FCALL f 0"), admin("GET host")] == [1, b"1"]
    seen = events(shared.login("shop"), "HISTORYALL")
    assert seen[:2] == [(b"shop", 0, b"swap", 1), (b"shop", 1, b"swap", 0)]
    assert {event[0] for event in seen} == {b"shop"}
    assert "tenant shop db 1  restore" in tool(shared, "history", "--tenant", "shop").stdout

    for size in (MOST_REVISED, 0):
        assert shop("FUNCTION", "LOAD", "REPLACE", library % 3 + " " * size) == b"lib"
    reply = transfer(shared.login("shop"), "RESTOREALL", "UNTIL", then, "REPLACE")
    assert [reply[b"keys"], reply[b"libraries-unknown"], shop("FCALL f 0")] == [2, 1, 3]


@pytest.mark.parametrize("options", ["databases=1", "dbs=6"])
def test_nobody_gets_the_past_of_a_dbs_earlier_owner(make_server, options):
    server = make_server(*KEEPING, "--workers", 1).start()
    admin = server.wire()
    create = f"TENANT SET shop password=shop-secret {options}"
    assert admin(create) == "OK"
    dbs = manifest_of(server.directory).tenants["shop"]["dbs"]
    server.login("shop")("SET secret 1")
    then = moment()
    assert admin("TENANT DELETE shop FORCE") == "OK"
    wait_until(lambda: dbs == [6] or manifest_of(server.directory).purged == dbs)
    assert isinstance(past_of(server, dbs[0], then), Error)
    assert admin(create) == "OK"
    assert manifest_of(server.directory).tenants["shop"]["dbs"] == dbs
    server.kill()
    server.start()
    for command in ("RESTOREALL", "RESTOREDB"):
        assert is_refused(transfer(server.login("shop"), command, "UNTIL", then))
    listing = transfer(server.login("shop"), "HISTORYALL")
    ((_, _, ((first, _),)),) = listing[b"ranges"]
    assert listing[b"events"] == []
    assert transfer(server.login("shop"), "RESTOREALL", "UNTIL", first)[b"keys"] == 0

"""Dividing a master's stream among the workers, wherever its bytes are cut."""

import random

import pytest

from shardkv.engine.registry import load_commands
from shardkv.formats.errors import Fault
from shardkv.protocol.parser import RequestParser
from shardkv.replication.splitter import Splitter, Task
from support.resp import encode

load_commands()

START = 1000
ROUTES = {db: db % 3 for db in range(6)}
UNITS = [
    ["SET a 1"],
    ["set b 2"],
    ["SELECT 1"],
    ["INCR n"],
    ["PING"],
    ["INCR n"],
    ["MULTI", "SELECT 4", "DEL n", "PUBLISH c m", "SELECT 1", "DEL n", "EXEC"],
    ["MOVE n 2"],
    ["FUNCTION FLUSH"],
    ["MULTI", "SET a 1", "SELECT 0", "SET a 2", "EXEC"],
    ["SELECT 99"],
    ["FLUSHALL"],
    ["SELECT 3"],
    ["REPLCONF GETACK *"],
    ["SWAPDB 0 3"],
]


def encoded(*commands):
    return b"".join(encode(*command.split()) for command in commands)


def split(pieces, applied=None):
    splitter, output = Splitter(START, 0), []
    splitter.route(ROUTES, [0, 1, 2])
    splitter.applied = applied or {}
    for piece in pieces:
        splitter.feed(piece)
        while not splitter.is_hungry and splitter.failure is None:
            output += splitter.split()
        if splitter.failure is not None:
            break
    return splitter, output


def writes_in(data, db=None):
    """Each write with the db that is selected for it. The data must be whole commands."""
    parser, writes = RequestParser(), []
    parser.feed(data)
    while parser.next():
        name = parser.name.upper()
        if name == b"SELECT":
            db = int(parser.args[0])
        elif name not in (b"PING", b"REPLCONF", b"PUBLISH", b"FUNCTION"):
            writes.append((db, b" ".join([name, *parser.args]).decode("latin-1")))
    assert parser.is_idle()
    return writes


def outcome(output):
    """What each worker is to do, in order, and the directives."""
    lanes, directives, ends = {}, [], {}
    for work in output:
        if not isinstance(work, Task):
            directives.append((work.start, work.db, work.words))
            continue
        for worker in work.workers:
            assert ends.get(worker, START) <= work.start < work.end
            ends[worker] = work.end
            lanes.setdefault(worker, []).extend(writes_in(work.data))
    return lanes, sorted(directives)


def cut(data, rng):
    places = sorted(rng.sample(range(1, len(data)), min(rng.choice([1, 5, 40]), len(data) - 1)))
    return [data[start:end] for start, end in zip([0, *places], [*places, len(data)], strict=True)]


STREAM = b"".join(encoded(*unit) for unit in UNITS)


def test_each_worker_gets_its_units_under_their_dbs():
    splitter, output = split([STREAM])
    lanes, directives = outcome(output)
    shared = [(1, "MULTI"), (1, "SET a 1"), (0, "SET a 2"), (0, "EXEC"), (99, "FLUSHALL")]
    own = [(1, "MULTI"), (4, "DEL n"), (1, "DEL n"), (1, "EXEC")]
    assert lanes == {
        0: [(0, "SET a 1"), (0, "SET b 2"), *shared, (3, "SWAPDB 0 3")],
        1: [(1, "INCR n"), (1, "INCR n"), *own, (1, "MOVE n 2"), *shared],
        2: [(1, "MOVE n 2"), (99, "FLUSHALL")],
    }
    assert [(db, words[0]) for _, db, words in directives] == [
        (4, b"PUBLISH"),
        (1, b"FUNCTION"),
        (3, b"REPLCONF"),
    ]
    assert (splitter.offset, splitter.db) == (START + len(STREAM), 3)


def test_every_cut_gives_the_same_and_nothing_of_half_a_unit():
    whole = outcome(split([STREAM])[1])
    ends = [len(b"".join(encoded(*unit) for unit in UNITS[:at])) for at in range(len(UNITS) + 1)]
    for at in range(1, len(STREAM)):
        assert outcome(split([STREAM[:at], STREAM[at:]])[1]) == whole
        splitter, output = split([STREAM[:at]])
        end = max(each for each in ends if each <= at)
        assert splitter.offset == START + end
        assert outcome(output) == outcome(split([STREAM[:end]])[1])
    assert outcome(split([bytes([byte]) for byte in STREAM])[1]) == whole


@pytest.mark.parametrize("seed", range(20))
def test_after_a_crash_each_write_is_applied_exactly_once(seed):
    rng = random.Random(seed)
    stream = b""
    for number in range(60):
        select, other = (f"SELECT {rng.randrange(6)}" for _ in range(2))
        write = f"SET k {number}"
        stream += encoded(*rng.choice([[write], [select], ["MULTI", write, other, write, "EXEC"]]))
    splitter, tasks = split(cut(stream, rng))
    assert splitter.offset == START + len(stream)

    # A worker that stops holds back those with which it shares a later task.
    done, stuck, applied = [], set(), {}
    for task in tasks:
        if rng.random() < 0.1 or stuck.intersection(task.workers):
            stuck.update(task.workers)
        else:
            done.append(task)
            applied[task.workers[0]] = task.end
    again = split(cut(stream, rng), applied)[1]
    first, second = outcome(done)[0], outcome(again)[0]
    for worker, writes in outcome(tasks)[0].items():
        assert first.get(worker, []) + second.get(worker, []) == writes


def test_nothing_after_a_change_is_split_before_the_routes_can_be():
    splitter = Splitter(0, 0)
    splitter.route({0: 0}, [0])
    splitter.feed(encoded("SET a 1", "PUBLISH __shardkv__:tenant x", "SELECT 16", "SET a 1"))
    task, change = splitter.split()
    assert (task.end, change.is_change) == (change.start, True)
    splitter.route({0: 0, 16: 1}, [0])
    assert [each.workers for each in splitter.split()] == [[1]]


@pytest.mark.parametrize(
    ("bad", "fault"),
    [
        (encoded("MULTI", "SET a 2", "JSON.SET a $ 1", "EXEC"), Fault.UNSUPPORTED),
        (encoded("SET a"), Fault.UNSUPPORTED),
        (encoded("GET a"), Fault.UNSUPPORTED),
        (encoded("EVAL return 0"), Fault.UNSUPPORTED),
        (encoded("MIGRATE host 1 a 0 1"), Fault.UNSUPPORTED),
        (encoded("SWAPDB 0 -1"), Fault.UNSUPPORTED),
        (encoded("COPY a b DB x"), Fault.UNSUPPORTED),
        (encoded("MOVE a 6"), Fault.TOO_FEW_DATABASES),
        (encoded("MULTI", "SELECT 6", "SET a 2", "EXEC"), Fault.TOO_FEW_DATABASES),
        (encoded("SELECT -1"), Fault.CORRUPT),
        (encoded("EXEC"), Fault.CORRUPT),
        (encoded("MULTI", "MULTI"), Fault.CORRUPT),
        (b"*1\r\n:1\r\n", Fault.CORRUPT),
    ],
    ids=lambda value: "-".join(value.decode().split()[2::2]) if isinstance(value, bytes) else "",
)
def test_it_stops_before_a_unit_that_cannot_be_applied(bad, fault):
    good = encoded("SET a 1")
    splitter, output = split([good + bad + good])
    assert (splitter.failure.kind, splitter.offset) == (fault, START + len(good))
    assert outcome(output) == ({0: [(0, "SET a 1")]}, [])


@pytest.mark.parametrize("bad", ["SET a", "INCR n 1", "GET a", "SELECT -1"])
def test_a_run_of_plain_writes_is_checked_to_its_end_wherever_it_is_cut(bad):
    writes = ["SET a 1", "incr n", "INCR n", "SET a 2 GET", "Set a 3", "DEL a b c"] * 3
    good = encoded(*writes)
    stream = good + encoded(bad, "SET a 4")
    for at in range(1, len(stream)):
        splitter, output = split([stream[:at], stream[at:]])
        assert splitter.failure is not None
        assert splitter.offset == START + len(good)
        assert outcome(output) == ({0: writes_in(good, 0)}, [])


@pytest.mark.parametrize("seed", range(5))
def test_damaged_bytes_give_a_failure_or_whole_commands(seed):
    rng = random.Random(seed)
    scraps = [b"", b"0", b"9", b"-1", b"9" * 20, b"\r\n", b"\n", b"*", b"$", b'"', b"\xff"]
    for _ in range(200):
        damaged = bytearray(rng.choice([STREAM, encoded(*["SET a 1", "INCR n"] * 8)]))
        for _ in range(rng.randint(1, 4)):
            at = rng.randrange(len(damaged))
            damaged[at : at + rng.randint(0, 3)] = rng.choice([*scraps, rng.randbytes(2)])
        splitter, output = split(cut(bytes(damaged), rng))
        whole, expected = split([bytes(damaged)])
        assert (splitter.offset, str(splitter.failure)) == (whole.offset, str(whole.failure))
        assert outcome(output) == outcome(expected)
        handed_on = {write for lane in outcome(output)[0].values() for write in lane}
        accepted = set(writes_in(bytes(damaged[: splitter.offset - START]), 0))
        assert handed_on == accepted

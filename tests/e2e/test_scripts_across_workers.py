"""Scripts that use another worker's db. Even dbs are on one worker, and odd dbs on the other."""

import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.disks import kill_worker, wait_for_worker
from support.listening import figure, is_answered, pushes, resp3, settle, worker_pid
from support.processes import wait_until
from support.resp import Error, encode
from support.usage import stopped

SPELLINGS = {
    "literal": "redis.call('select', ARGV[1])",
    "alias": "c('SELECT', ARGV[1])",
    "joined": "c('sel' .. 'ect', ARGV[1])",
    "argument": "c(ARGV[2], ARGV[1])",
}
every_spelling = pytest.mark.parametrize("spelling", SPELLINGS)
SPIN = "while true do end"


def pass_job(spelling):
    pop = "local c = redis.call local j = c('lpop', 'q') if not j then return 0 end"
    return f"{pop} {SPELLINGS[spelling]} return c('rpush', 'q', j)"


def run(wire, body, db):
    return wire("EVAL", body, 0, db, "select")


@every_spelling
def test_it_works_however_the_command_is_spelled(any_reused_server, spelling):
    server = any_reused_server
    wire = server.wire()
    wire("SCRIPT FLUSH")
    wire("RPUSH q a b c d")
    # The run that stays at home comes first, so the next is not known to need a savepoint.
    assert [run(wire, pass_job(spelling), db) for db in (0, 1, 1, 2)] == [4, 1, 2, 1]
    assert wire("MULTI") == "OK"
    run(wire, pass_job(spelling) + " ", 1)
    assert wire("EXEC") == [3]
    queues = [server.wire(db)("LRANGE q 0 -1") for db in range(3)]
    assert queues == [[], [b"b", b"c", b"a"], [b"d"]]


@every_spelling
def test_scripts_that_cross_each_other_lose_nothing(server, spelling):
    def pass_jobs(db):
        wire = server.wire(db)
        return [run(wire, pass_job(spelling), 1 - db) for _ in range(100)]

    for db in (0, 1):
        server.wire(db)("RPUSH", "q", *range(db * 500, db * 500 + 500))
    with ThreadPoolExecutor(8) as pool:
        replies = [reply for some in pool.map(pass_jobs, [0, 1] * 4) for reply in some]
    assert not [reply for reply in replies if isinstance(reply, Error)]
    queues = [server.wire(db)("LRANGE q 0 -1") for db in (0, 1)]
    assert sorted(map(int, queues[0] + queues[1])) == list(range(1000))
    server.kill()
    server.start()
    assert [server.wire(db)("LRANGE q 0 -1") for db in (0, 1)] == queues


def test_starting_again_leaves_no_trace(server):
    wire, listener = settle(server.wire()), resp3(server)
    wire("ZADD", "large", *(word for n in range(1000) for word in (n, n)))
    wire("SET timed old PX 1000000")
    wire("SET doomed v")
    wire("CONFIG SET notify-keyspace-events E$")
    listener("SUBSCRIBE news")
    listener("SUBSCRIBE __keyevent@0__:append")
    body = """
        local popped = redis.call('zpopmin', 'large')[1]
        redis.call('append', 'timed', '+')
        redis.call('rename', 'doomed', 'renamed')
        redis.call('incr', 'new')
        redis.call('copy', 'new', 'new', 'db', 2)
        redis.call('publish', 'news', popped)
        local ok = pcall(redis.call, 'move', 'renamed', 1)
        return {popped, ok and 1 or 0}"""
    assert wire("EVAL", body, 0) == [b"0", 1]
    assert [push[2] for push in pushes(listener)] == [b"timed", b"0"]
    for _ in range(2):
        assert [wire("ZCARD large"), wire("MGET timed new doomed")] == [999, [b"old+", b"1", None]]
        assert wire("PTTL timed") > 0
        assert [server.wire(db)("KEYS *") for db in (1, 2)] == [[b"renamed"], [b"new"]]
        server.kill()
        wire = server.start().wire()


def test_a_hold_taken_half_way_covers_the_pipeline_around_it(server):
    wire = settle(server.wire())
    body = "redis.call('flushdb') redis.call('select', 1) return redis.call('incr', 'n')"
    wire.socket.sendall((encode("INCR", "n") + encode("EVAL", body, 0)) * 20 + b"INCR n\r\n")
    assert [wire.read() for _ in range(41)] == [n for at in range(1, 21) for n in (1, at)] + [1]
    server.kill()
    server.start()
    assert [server.wire(db)("GET n") for db in (0, 1)] == [b"1", b"20"]


def test_a_script_that_waits_for_a_worker_has_changed_nothing_and_holds_up_nobody(server):
    runner, bystander = server.wire(), settle(server.wire())
    runner("RPUSH q job")
    with stopped(worker_pid(bystander, 1)):
        runner.send("EVAL", pass_job("alias"), 0, 1)
        wait_until(lambda: b"cmdstat_lpop" in bystander("INFO commandstats"))
        assert all(bystander("LLEN q") == 1 for _ in range(100))
        assert not is_answered(runner)
        restarts = kill_worker(bystander, 1)
    assert runner.read().text.startswith("LOADING")
    wait_for_worker(bystander, 1, restarts)
    assert run(runner, pass_job("alias"), 1) == 1


@contextlib.contextmanager
def running_for_ever(server, body):
    """On db 0. The last worker must not be reached."""
    admin = server.wire(15)
    runner = server.wire()
    runner.send("EVAL", body + SPIN, 0)
    wait_until(lambda: "state=busy" in figure(admin, "shard0"))
    yield
    assert not is_answered(runner)


def test_a_worker_that_is_not_really_reached_does_not_wait(make_server):
    server = make_server("--busy-reply-threshold", 0).start()
    body = "redis.call('copy', 'a', 'b') if ARGV[1] then redis.call('select', 1) end "
    with running_for_ever(server, body):
        assert server.wire(1)("SET k v") == "OK"
        assert server.wire(1)("EVAL", "return redis.call('copy', 'k', 'k', 'db', 3)", 0) == 1


def test_unrelated_holds_do_not_queue_behind_each_other(make_server):
    server = make_server("--workers", 4, "--busy-reply-threshold", 0).start()
    wire, queued = server.wire(2), server.wire(2)
    with running_for_ever(server, "redis.call('select', 1) redis.call('get', 'k') "):
        queued.send("MOVE other 1")
        for _ in range(20):
            assert [wire("SET k v"), wire("MOVE k 3"), wire("SWAPDB 2 3")] == ["OK", 1, "OK"]
        assert not is_answered(queued)


def test_a_script_may_use_every_worker(make_server):
    server = make_server("--workers", 4).start()
    body = "for db = 0, 7 do redis.call('select', db) redis.call('incr', 'n') end"
    assert [server.wire(db)("EVAL", body, 0) for db in (0, 1, 0)] == [None] * 3
    server.kill()
    server.start()
    assert [server.wire(db)("GET n") for db in range(8)] == [b"3"] * 8


THREE_DBS = """
    local job = redis.call('lpop', 'q')
    if not job then return 0 end
    redis.call('sort', 'none', 'store', 'nothing')
    redis.call('select', ARGV[1])
    redis.call('publish', 'news', redis.call('incr', 'count'))
    redis.call('select', ARGV[2])
    return redis.call('rpush', 'q', job)"""


def test_scripts_that_use_three_workers_lose_and_repeat_nothing(make_server):
    server = make_server("--workers", 4).start()
    listener = resp3(server)
    listener("SUBSCRIBE news")

    def pass_jobs(seed):
        rng = random.Random(seed)
        wire = server.wire(seed % 4)
        others = [db for db in range(4) if db != seed % 4]
        return [wire("EVAL", THREE_DBS, 0, *rng.sample(others, 2)) for _ in range(40)]

    for db in range(4):
        server.wire(db)("RPUSH", "q", *range(db * 200, db * 200 + 200))
    with ThreadPoolExecutor(12) as pool:
        replies = [reply for some in pool.map(pass_jobs, range(12)) for reply in some]
    assert not [reply for reply in replies if isinstance(reply, Error)]
    assert len(pushes(listener)) == len(replies)
    for _ in range(2):
        wires = [server.wire(db) for db in range(4)]
        assert sum(int(wire("GET count")) for wire in wires) == len(replies)
        jobs = [int(job) for wire in wires for job in wire("LRANGE q 0 -1")]
        assert sorted(jobs) == list(range(800))
        server.kill()
        server.start()


@pytest.mark.parametrize("extra", ["", "redis.call('flushdb')"])
def test_a_script_whose_third_worker_is_busy_changes_nothing(make_server, extra):
    server = make_server("--workers", 3, "--busy-reply-threshold", 1).start()
    wire = server.wire()
    wire("RPUSH q job")
    server.wire(2).send("EVAL", SPIN, 0)
    wait_until(lambda: "state=busy" in figure(wire, "shard2"))
    wire("CONFIG SET busy-reply-threshold 5000")
    body = THREE_DBS.replace("redis.call('publish'", extra + " redis.call('publish'")
    assert wire("EVAL", body, 0, 1, 2).text.startswith("BUSY")
    assert [wire("LRANGE q 0 -1"), server.wire(1)("DBSIZE")] == [[b"job"], 0]


def test_a_script_in_a_transaction_may_come_back_to_the_first_worker(server):
    wire = server.wire()
    server.wire(1)("RPUSH q job")
    assert [wire("MULTI"), wire("SELECT 1")] == ["OK", "QUEUED"]
    run(wire, pass_job("literal"), 0)
    assert wire("EXEC") == ["OK", 1]


def test_a_refused_extension_does_not_end_the_next(make_server):
    server = make_server("--workers", 3, "--busy-reply-threshold", 1).start()
    wire = server.wire()
    server.wire(1).send("EVAL", SPIN, 0)
    wait_until(lambda: "state=busy" in figure(wire, "shard1"))
    wire("CONFIG SET busy-reply-threshold 5000")
    body = """redis.call('flushdb') redis.call('select', 1) redis.pcall('set', 'k', 1)
        redis.call('select', 2) return redis.call('incr', 'n')"""
    assert [wire("EVAL", body, 0), wire("PING"), server.wire(2)("GET n")] == [1, "PONG", b"1"]


def test_a_key_that_expires_before_a_script_starts_again_stays_gone(make_server):
    server = make_server("--enable-debug-command", "local").start()
    wire = server.wire()
    wire("DEBUG SET-ACTIVE-EXPIRE 0")
    for key in ("read", "written"):
        assert [wire("RPUSH", key, "old"), wire("PEXPIRE", key, 1)] == [1, 1]
    wire("BLPOP nothing 0.01")
    body = """redis.call('rpush', 'written', 'new') redis.call('llen', 'read')
        redis.call('select', 1) return redis.call('incr', 'n')"""
    assert [wire("EVAL", body, 0), wire("RPUSH read new")] == [1, 1]
    server.kill()
    wire = server.start().wire()
    assert [wire("LRANGE", key, 0, -1) for key in ("read", "written")] == [[b"new"]] * 2


def test_a_stop_in_the_middle_of_a_hold_commits_no_part_of_it(make_server):
    server = make_server("--busy-reply-threshold", 0).start()
    admin = server.wire()
    admin("RPUSH q job")
    server.wire().send("EVAL", pass_job("literal").replace("return c(", "c(") + SPIN, 0, 1)
    wait_until(lambda: b"1" in server.wire()("INFO keyspace").partition(b"db1:keys=")[2][:1])
    server.wire().send("SHUTDOWN NOSAVE")
    assert server.process.wait(30) == 0
    server.start()
    assert [server.wire(db)("LLEN q") for db in (0, 1)] == [1, 0]


def test_time_stands_still_on_the_other_worker(make_server):
    server = make_server("--workers", 3).start()
    wire, other = server.wire(), server.wire(1)
    script = """redis.call('select', 1)
    if not redis.call('get', 'k') then return false end
    local began = os.clock() while os.clock() - began < 0.2 do end
    return redis.call('incr', 'k')"""
    count = None
    while count is None:  # The key may expire before the script starts.
        assert other("SET k 5 PX 100") == "OK"
        count = wire("EVAL", script, 0)
    assert count == 6

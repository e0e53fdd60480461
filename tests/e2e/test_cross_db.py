"""Work between dbs is the same whether or not they share a worker."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
import redis

from support import cross_db
from support.differential import contents
from support.processes import wait_until
from support.resp import encode


@pytest.fixture
def server(any_reused_server):
    return any_reused_server


@pytest.fixture(params=["one-process", "redis"])
def connect_to_model(request, local):
    if request.param == "redis":
        return request.getfixturevalue("reference").wire
    return local.client


def beside(work, *readers):
    """Run each reader over and over, for as long as the work takes."""

    def repeat(reader):
        reader()
        while not working.done():
            reader()

    with ThreadPoolExecutor(len(readers) + 1) as pool:
        working = pool.submit(work)
        list(pool.map(repeat, readers))
        working.result()


def transaction(wire, *commands):
    wire.socket.sendall("\r\n".join(["MULTI", *commands, "EXEC", ""]).encode())
    return [wire.read() for _ in range(len(commands) + 2)][-1]


def test_replies_and_data_are_the_models(server, connect_to_model):
    rng = random.Random(int(server.flags[-1]))
    pairs = [(server.wire(), connect_to_model()) for _ in range(3)]
    history = []
    for _ in range(500):
        number = rng.randrange(len(pairs))
        ours, theirs = pairs[number]
        batch = [cross_db.command(rng) for _ in range(rng.choice([1, 1, 3, 12]))]
        ours.socket.sendall(b"".join(encode(*words) for words in batch))
        for words in batch:
            history.append(f"{number}: {words}"[:70])
            assert ours.read() == theirs(*words), "\n".join(history[-40:])
    ours, theirs = server.wire(), connect_to_model()
    for db in cross_db.DBS:
        assert ours("SELECT", db) == theirs("SELECT", db)
        assert contents(ours) == contents(theirs)


def test_a_moving_key_is_always_in_exactly_one_db(server):
    mover, counter, early, late = server.wire(), server.wire(), server.wire(), server.wire(1)
    mover("SET k v")

    def move():
        for number in range(100):
            mover("SELECT", number % 2)
            assert mover("MOVE", "k", 1 - number % 2) == 1
        mover("SELECT 0")
        for number in range(100):
            mover("SET", f"once-{number}", "v")
            mover("SET", "latest", number)
            mover("MOVE", f"once-{number}", 1)

    def count():
        replies = transaction(counter, "SELECT 0", "EXISTS k", "SELECT 1", "EXISTS k")
        assert replies[1] + replies[3] == 1

    def follow():
        number = early("GET latest")
        assert (
            number is None
            or early("EXISTS", b"once-" + number)
            or late("EXISTS", b"once-" + number)
        )

    beside(move, count, follow)


def test_a_transaction_across_dbs_is_never_seen_half_done(server):
    writer, reader = server.wire(), server.wire()
    plain = [server.wire(db) for db in range(3)]
    steps = [step for db in range(3) for step in (f"SELECT {db}", "INCR n", "INCR n")]

    def read_together():
        replies = transaction(reader, *(step.replace("INCR", "GET") for step in steps))
        assert len(set(replies) - {"OK"}) == 1

    def read_in_turn():
        seen = [int(wire("GET n") or 0) for wire in plain]
        assert seen == sorted(seen) and not any(count % 2 for count in seen)

    beside(lambda: [transaction(writer, *steps) for _ in range(60)], read_together, read_in_turn)
    assert [wire("GET n") for wire in plain] == [b"120"] * 3


def test_a_swapped_db_is_always_whole(server):
    swapper, reader = server.wire(), server.wire(1)
    keys = [f"k{number}" for number in range(50)]
    for db in (0, 1):
        server.client(db).mset(dict.fromkeys(keys, db))

    def read():
        assert set(reader("MGET", *keys)) in ({b"0"}, {b"1"})

    beside(lambda: [swapper("SWAPDB 0 1") for _ in range(41)], read)
    assert reader("GET k0") == b"0"


def test_a_swap_of_many_parcels_reaches_watchers_waiters_and_the_log(make_server):
    server = make_server().start()
    for db in (0, 1):
        server.client(db).mset({f"{db}:{number}": bytes(300) for number in range(3000 + db)})
        server.client(db).rpush(f"list:{db}", "a", "b")
    watchers, waiters = ([server.wire(db) for db in (0, 1)] for _ in range(2))
    for db in (0, 1):
        watchers[db]("WATCH", f"{1 - db}:2999")
        waiters[db].send("BLPOP", f"list:{1 - db}", 0)
    wait_until(lambda: server.client().info()["blocked_clients"] == 2)
    before = [set(server.client(db).keys()) for db in (0, 1)]
    assert server.wire()("SWAPDB 0 1") == "OK"
    assert [waiter.read() for waiter in waiters] == [[b"list:1", b"a"], [b"list:0", b"a"]]
    assert [transaction(watcher, "PING") for watcher in watchers] == [None, None]
    assert [set(server.client(db).keys()) for db in (1, 0)] == before
    server.kill()
    server.start()
    assert [set(server.client(db).keys()) for db in (1, 0)] == before


def test_flushall_empties_every_db_at_one_instant(server):
    writer, reader = server.wire(), server.wire()
    filling = [step for db in range(3) for step in (f"SELECT {db}", "SET k v")]

    def fill_and_flush():
        for _ in range(20):
            transaction(writer, *filling)
            writer("FLUSHALL")

    def read():
        sizes = transaction(reader, *(step.replace("SET k v", "DBSIZE") for step in filling))[1::2]
        assert sizes in ([0, 0, 0], [1, 1, 1])

    beside(fill_and_flush, read)


def test_optimistic_locking_on_another_db_loses_no_update(server):
    def add(db):
        with server.client(1).pipeline() as pipeline:
            done = 0
            while done < 15:
                pipeline.execute_command("WATCH", "n")
                count = int(pipeline.get("n") or 0)
                pipeline.execute_command("SELECT", db)
                pipeline.multi()
                pipeline.select(1).set("n", count + 1).select(db).incr("tally")
                try:
                    pipeline.execute()
                    done += 1
                except redis.WatchError:
                    pass
                pipeline.select(1).execute()

    with ThreadPoolExecutor() as pool:
        list(pool.map(add, range(3)))
    assert server.wire(1)("GET n") == b"45"
    assert [server.wire(db)("GET tally") for db in range(3)] == [b"15"] * 3

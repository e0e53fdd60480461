"""Hundreds of clients that send every kind of traffic that crosses a link, and check each reply.

Run against a server on this machine, which must hold nothing of value:

    python -m support.crowd --port 6379 --seconds 600
"""

import argparse
import asyncio
import contextlib
import itertools
import random
import time
from collections import Counter
from dataclasses import dataclass

import hiredis

from support.resp import encode

HOST = "127.0.0.1"
SHARED_DBS = range(8)  # dbs 8 and 9 are swapped, and db 10's keyspace events are listened to
PATIENCE = 120  # seconds for any one reply
ROLES = {}


def role(count):
    """A role makes a client do one round, and is given the number of that round."""

    def register(function):
        ROLES[function] = count
        return function

    return register


@dataclass
class Progress:
    """How the clients of one role have fared. A wait ends when the server next sends something."""

    rounds: int = 0
    longest_wait: float = 0.0  # seconds
    # The most rounds that the crowd played during one wait, for each of its clients. Unlike the
    # seconds, this does not grow on a slow machine, and so it tells starvation from slowness.
    most_missed: float = 0.0


class Crowd:
    def __init__(self, port, seconds):
        self.port = port
        self.size = sum(ROLES.values())
        self.rounds = 0
        self._until = time.monotonic() + seconds
        self._early_waits = 0  # those that began before that time, and still last

    def is_done(self):
        """The load outlasts those waits, since its end would rescue a client that is starving."""
        return time.monotonic() > self._until and not self._early_waits

    @contextlib.contextmanager
    def waiting(self, progress):
        began, rounds = time.monotonic(), self.rounds
        self._early_waits += began < self._until
        yield
        self._early_waits -= began < self._until
        progress.longest_wait = max(progress.longest_wait, time.monotonic() - began)
        progress.most_missed = max(progress.most_missed, (self.rounds - rounds) / self.size)


class Client:
    def __init__(self, crowd, progress, name, seed):
        self.crowd = crowd
        self.progress = progress
        self.name = name
        self.rng = random.Random(f"{seed} {name}")
        self.memory = Counter()

    async def connect(self):
        self._incoming, self._outgoing = await asyncio.open_connection(HOST, self.crowd.port)
        self._parser = hiredis.Reader(notEnoughData=...)
        return self

    def another(self):
        return Client(self.crowd, self.progress, self.name, self.rng.random()).connect()

    def send(self, *commands):
        self._outgoing.write(b"".join(encode(*words) for words in commands))

    async def read(self):
        while (reply := self._parser.gets()) is ...:
            self._parser.feed(await self.receive())
        return reply

    async def receive(self):
        with self.crowd.waiting(self.progress):
            async with asyncio.timeout(PATIENCE):
                data = await self._incoming.read(1 << 18)
        assert data, f"{self.name} was disconnected"
        return data

    async def pipeline(self, *commands):
        self.send(*commands)
        replies = [await self.read() for _ in commands]
        for words, reply in zip(commands, replies, strict=True):
            assert not isinstance(reply, Exception), f"{self.name}: {words[0]}: {reply}"
        return replies

    async def __call__(self, *words):
        return (await self.pipeline(words))[0]

    def two_dbs(self):
        return self.rng.sample(SHARED_DBS, 2)

    def close(self):
        self._outgoing.transport.abort()


@role(150)
async def asks_the_server(client, number):
    assert b"redis_version" in await client("INFO", client.rng.choice(["default", "everything"]))
    words = client.rng.choice([("SLOWLOG", "GET"), ("CONFIG", "GET", "*"), ("MEMORY", "STATS")])
    await client(*words)


@role(10)
async def asks_inside_a_transaction(client, number):
    db = client.rng.choice(SHARED_DBS)
    asking = [("INFO",), ("CLIENT", "LIST"), ("CONFIG", "GET", "hz")]
    *_, (info, clients, _) = await client.pipeline(("SELECT", db), ("MULTI",), *asking, ("EXEC",))
    assert b"redis_version" in info and b"id=" in clients


@role(80)
async def counts(client, number):
    """Some stay on one db and are lent to its worker. Others hop, and are relayed."""
    for _ in range(3):
        if client.rng.random() < (0.9 if client.name.endswith(("0", "1", "2")) else 0.02):
            client.memory["db"] = client.rng.choice(SHARED_DBS)
        db, depth = client.memory["db"], client.rng.choice([1, 1, 10, 200])
        _, *replies = await client.pipeline(("SELECT", db), *[("INCR", client.name)] * depth)
        assert replies == list(range(client.memory[db] + 1, client.memory[db] + depth + 1))
        client.memory[db] += depth


@role(10)
async def stores_large_values(client, number):
    here, there = client.two_dbs()
    value = client.rng.randbytes(client.rng.choice([60_000, 200_000, 1_500_000]))
    await client.pipeline(("SELECT", there), ("SET", client.name, value), ("SELECT", here))
    read = [("MULTI",), ("SELECT", there), ("MGET", client.name, client.name), ("EXEC",)]
    assert (await client.pipeline(*read))[-1] == [b"OK", [value, value]]


@role(30)
async def moves_keys(client, number):
    here, there = client.two_dbs()
    name = client.name
    replies = await client.pipeline(
        *[("SELECT", here), ("RPUSH", name, number, "job"), ("MOVE", name, there)],
        *[("SELECT", there), ("COPY", name, name, "DB", here), ("DEL", name)],
        *[("SELECT", here), ("LPOP", name, 5)],
    )
    assert replies[1:] == [2, 1, b"OK", 1, 1, b"OK", [b"%d" % number, b"job"]]


@role(1)
async def swaps_dbs(client, number):
    swap = [("SELECT", 8), ("SET", "side", number), ("SWAPDB", 8, 9), ("SELECT", 9)]
    assert (await client.pipeline(*swap, ("GET", "side")))[-1] == b"%d" % number


@role(20)
async def watches(client, number):
    here, there = client.two_dbs()
    spoils = client.rng.random() < 0.5
    replies = await client.pipeline(
        *[("SELECT", there), ("WATCH", client.name), *[("SET", client.name, 1)] * spoils],
        *[("SELECT", here), ("MULTI",), ("DEL", client.name + "!"), ("EXEC",)],
    )
    assert replies[-1] == (None if spoils else [0])


@role(30)
async def runs_scripts(client, number):
    here, there = client.two_dbs()
    select = client.rng.choice(["'select'", "'sel' .. 'ect'"])
    body = f"redis.call('incr', KEYS[1]) redis.call({select}, ARGV[1])"
    body += f" return redis.call('incr', KEYS[1]) -- {client.name} {number}"
    await client("SELECT", there)
    if client.rng.random() < 0.1 and number < 100:
        words = ("EVALSHA", await client("SCRIPT", "LOAD", body))
    else:
        words = ("EVAL", body)
    client.memory.update([here, there])
    replies = await client.pipeline(("SELECT", here), (*words, 1, client.name, there))
    assert replies[-1] == client.memory[there]


@role(2)
async def calls_functions(client, number):
    name = client.name.replace("-", "_")
    code = f"#!lua name={name}\nredis.register_function('{name}', function() return {number} end)"
    await client.pipeline(("FUNCTION", "LOAD", "REPLACE", code), ("SELECT", number % 8))
    assert await client("FCALL", name, 0) == number


@role(40)
async def waits_for_a_job(client, number):
    here, there = client.two_dbs()
    await client("SELECT", here)
    client.send(("BLPOP", client.name, 0))
    with contextlib.closing(await client.another()) as producer:
        push = [("SELECT", there), ("RPUSH", client.name, number), ("MOVE", client.name, here)]
        await producer.pipeline(*push)
    assert (await client.read())[1] == b"%d" % number


@role(40)
async def publishes_in_order(client, number):
    """It subscribes anew each round, and hears what publishers on two workers take turns to say."""
    await client("SUBSCRIBE", client.name, "everyone")
    with contextlib.closing(await client.another()) as publisher:
        for at in range(6):
            say = [("SELECT", at % 2), ("MULTI",), ("DBSIZE",), ("PUBLISH", client.name, at)]
            assert (await publisher.pipeline(*say, ("EXEC",)))[-1][1] == 1
        await publisher("PUBLISH", "everyone", "hello")
    client.send(("RESET",))
    heard = []
    while (reply := await client.read()) != b"RESET":
        heard += [int(reply[2])] if reply[:2] == [b"message", client.name.encode()] else []
    assert heard == list(range(6))


@role(4)
async def hears_keyspace_events(client, number):
    channel = f"__keyspace@10__:{client.name}"
    await client("SUBSCRIBE", channel)
    with contextlib.closing(await client.another()) as writer:
        await writer.pipeline(("SELECT", 10), *[("SET", client.name, "v")] * 3000)
    assert [(await client.read())[2] for _ in range(3000)] == [b"set"] * 3000
    await client("RESET")


@role(30)
async def caches(client, number):
    db = client.rng.choice(SHARED_DBS)
    with contextlib.closing(await client.another()) as reader:
        tracking = ("CLIENT", "TRACKING", "ON", "REDIRECT", await client("CLIENT", "ID"))
        await client("SUBSCRIBE", "__redis__:invalidate")
        key = f"{client.name}:{number % 10}"
        await reader.pipeline(("SELECT", db), tracking, ("GET", key), ("SET", key, 1))
        while (await client.read())[2] not in (None, [key.encode()]):
            pass  # None comes of a SWAPDB
    client.send(("RESET",))
    while await client.read() != b"RESET":
        pass


@role(1)
async def monitors(client, number):
    with contextlib.closing(await client.another()) as monitor:
        await monitor("MONITOR")
        await client("ECHO", client.name)
        while client.name.encode() not in await monitor.read():
            pass
    await asyncio.sleep(2)


@role(50)
async def leaves_abruptly(client, number):
    endings = [("BLPOP", "never", 0), ("INFO",), ("MOVE", "nothing", 11), ("SUBSCRIBE", "everyone")]
    with contextlib.closing(await client.another()) as leaver:
        await leaver.pipeline(("SELECT", client.rng.choice(SHARED_DBS)), ("WATCH", "k"))
        leaver_id = await leaver("CLIENT", "ID")
        leaver.send(client.rng.choice(endings))
        if client.rng.random() < 0.1:
            assert await client("CLIENT", "KILL", "ID", leaver_id) == 1


@role(3)
async def administers(client, number):
    await client("CONFIG", "SET", "maxmemory-samples", 5 + number % 2)
    await client("ACL", "SETUSER", client.name, "on", "nopass", f"db={number % 8}", "~*", "+@all")
    client.send((client.rng.choice(["BGSAVE", "BGREWRITEAOF"]),))
    reply = await client.read()
    assert not isinstance(reply, Exception) or "progress" in str(reply) or "child" in str(reply)
    await asyncio.sleep(1)


@role(1)
async def takes_backups(client, number):
    with contextlib.closing(await client.another()) as backup:
        backup.send(("REPLCONF", "rdb-only", 1))
        await backup.read()
        backup.send(("SYNC",))
        received = b""
        while b"REDIS" not in received:
            received += await backup.receive()
    await asyncio.sleep(2)


async def _play(function, client):
    with contextlib.closing(await client.connect()):
        for number in itertools.count():
            await function(client, number)
            client.progress.rounds += 1
            client.crowd.rounds += 1
            if client.crowd.is_done():
                return


async def _processes(admin):
    lines = (await admin("INFO", "shards")).decode().splitlines()
    return [line.split(",")[0] for line in lines if "pid" in line]


async def _run(port, seconds, seed):
    crowd = Crowd(port, seconds)
    by_role = {function.__name__: Progress() for function in ROLES}
    with contextlib.closing(await Client(crowd, Progress(), "admin", seed).connect()) as admin:
        await admin.pipeline(("FLUSHALL",), ("CONFIG", "SET", "notify-keyspace-events", "KEA"))
        before = await _processes(admin)
        async with asyncio.TaskGroup() as tasks:
            for function, count in ROLES.items():
                name = function.__name__
                for number in range(count):
                    client = Client(crowd, by_role[name], f"{name}-{number}", seed)
                    tasks.create_task(_play(function, client))
        assert await _processes(admin) == before, "a process was restarted"
    return by_role


def run(port, seconds, seed):
    """Gives each role's Progress, by its name."""
    return asyncio.run(_run(port, seconds, seed))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=1)
    options = parser.parse_args()
    by_role = run(options.port, options.seconds, options.seed)
    print("  rounds  longest wait  rounds missed")
    for name, each in by_role.items():
        print(f"{each.rounds:8} {each.longest_wait:11.1f} s {each.most_missed:14.1f}  {name}")

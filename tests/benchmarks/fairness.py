"""How one worker's time is shared: a quiet neighbour's latency, and the split by weight."""

import argparse
import contextlib
import multiprocessing
import random
import re
import selectors
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from contenders import Contender
from families import listeners
from load import Pipe, connect

from support.processes import HOST, SHARDKV
from support.resp import encode

_SETTLING = 0.5  # seconds


@dataclass(frozen=True)
class Clients:
    """An application's clients. Each sends a pipeline, reads its replies, and sends the next."""

    count: int = 1
    pipeline: int = 1
    way: str = "tcp"  # or "tls", or "tracking", which keeps them relayed
    subscribers: int = 0  # If it has any, its clients publish. If not, they SET.
    weight: int = 1


FLOOD = Clients(200, 500)
NEIGHBOURS = {
    "plain beside SET": (Clients(), FLOOD),
    "plain beside tracking SET": (Clients(), Clients(200, 500, "tracking")),
    "plain beside TLS SET": (Clients(), Clients(200, 500, "tls")),
    "plain beside PUBLISH": (Clients(), Clients(200, 500, subscribers=4)),
    "tracking beside SET": (Clients(way="tracking"), FLOOD),
    "tracking beside tracking SET": (Clients(way="tracking"), Clients(200, 500, "tracking")),
    "tracking beside PUBLISH": (Clients(way="tracking"), Clients(200, 500, subscribers=4)),
    "TLS beside TLS SET": (Clients(way="tls"), Clients(200, 500, "tls")),
    "TLS beside PUBLISH": (Clients(way="tls"), Clients(200, 500, subscribers=4)),
}
RIVALS = {
    "4 clients against 200": (Clients(4, 500), FLOOD),
    "1 client against 200": (Clients(1, 5000), FLOOD),
    "8 clients of weight 3 against 200": (Clients(8, 500, weight=3), FLOOD),
    "200 clients of weight 3 against 8": (Clients(200, 500, weight=3), Clients(8, 500)),
    "pipelines of 16, weight 2": (Clients(100, 16, weight=2), Clients(200, 16)),
    "tracking, weight 3": (Clients(20, 500, "tracking", weight=3), Clients(200, 500, "tracking")),
    "TLS, weight 3": (Clients(20, 500, "tls", weight=3), Clients(200, 500, "tls")),
}


class Application:
    """Clients in a tenant of their own, or else in a db of the host."""

    def __init__(self, server, addresses, clients, number, is_tenant):
        self._clients = clients
        self._plain_address = (HOST, server.port)
        self._address = addresses.get(clients.way, self._plain_address)
        self._entry = ("SELECT", number)
        if is_tenant:
            name = f"tenant{number}"
            connect(server)("TENANT", "SET", name, "password=secret", f"weight={clients.weight}")
            self._entry = ("AUTH", name, "secret")
        self.replies = multiprocessing.RawValue("d")

    def connect(self):
        pipe = Pipe(self._address, tls=self._clients.way == "tls")
        pipe(*self._entry)
        if self._clients.way == "tracking":
            pipe("HELLO", 3)
            pipe("CLIENT", "TRACKING", "ON", "BCAST", "PREFIX", "unused:")
        return pipe

    @contextlib.contextmanager
    def flooding(self):
        forking = multiprocessing.get_context("fork")
        connected = forking.Event()
        process = forking.Process(target=self._flood, args=(connected,))
        process.start()
        try:
            assert connected.wait(60)
            yield
            assert process.is_alive()
        finally:
            process.kill()
            process.join()

    def _flood(self, connected):
        clients = self._clients
        selector = selectors.DefaultSelector()
        for _ in range(clients.subscribers):
            subscriber = Pipe(self._plain_address)
            subscriber(*self._entry), subscriber("SUBSCRIBE", "news")
            selector.register(subscriber.socket, selectors.EVENT_READ)
        if clients.subscribers:
            commands = [("PUBLISH", "news", "x" * 32)] * clients.pipeline
            reply = b":%d\r\n" % clients.subscribers
        else:
            commands = [("SET", f"key:{n:012}", "x" * 32) for n in range(clients.pipeline)]
            reply = b"+OK\r\n"
        requests, replies = b"".join(encode(*each) for each in commands), reply * len(commands)
        for pipe in [self.connect() for _ in range(clients.count)]:
            selector.register(pipe.socket, selectors.EVENT_READ, bytearray())
            pipe.socket.sendall(requests)
        connected.set()
        while True:
            for (socket, _, _, received), _ in selector.select():
                data = socket.recv(1 << 18)
                assert data, "the server closed a connection"
                if received is not None:
                    received += data
                    self.replies.value += len(data) / len(reply)
                    if len(received) >= len(replies):
                        assert received == replies, received[:100]
                        received.clear()
                        socket.sendall(requests)


@contextlib.contextmanager
def _two_applications(contender, pair, are_tenants):
    with tempfile.TemporaryDirectory() as folder:
        flags, addresses = listeners(folder)
        with contender.running(*flags) as server:
            yield [
                Application(server, addresses, clients, number, are_tenants)
                for number, clients in enumerate(pair, 1)
            ]


def neighbour_latencies(contender, pair, are_tenants, seconds):
    """In milliseconds, sorted. The pauses are random, so that they keep no step with the turns."""
    with _two_applications(contender, pair, are_tenants) as (quiet, noisy), noisy.flooding():
        time.sleep(_SETTLING)
        pipe, latencies = quiet.connect(), []
        until = time.perf_counter() + seconds
        while (began := time.perf_counter()) < until:
            pipe("GET", "key")
            latencies.append((time.perf_counter() - began) * 1000)
            time.sleep(random.uniform(0, 0.004))
        return sorted(latencies)


def ratio_of_commands(contender, pair, seconds):
    def commands():
        return [application.replies.value for application in both]

    with _two_applications(contender, pair, True) as both, both[0].flooding(), both[1].flooding():
        time.sleep(_SETTLING)
        before = commands()
        time.sleep(seconds)
        first, second = (now - then for now, then in zip(commands(), before, strict=True))
        return first / second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for the rows' names")
    parser.add_argument("--seconds", type=float, default=3, help="of each measurement")
    parser.add_argument("--program", help="another shardkv")
    options = parser.parse_args()
    program = (options.program,) if options.program else SHARDKV
    contender = Contender("shardkv", (*program, "--workers", "1"))

    print("| a quiet client's GET, ms | dbs: median | p99 | tenants: median | p99 |")
    print("|---|--:|--:|--:|--:|")
    for name, pair in NEIGHBOURS.items():
        if re.search(options.pattern, name):
            cells = []
            for are_tenants in (False, True):
                waits = neighbour_latencies(contender, pair, are_tenants, options.seconds)
                cells += [f"{waits[len(waits) * percent // 100]:.1f}" for percent in (50, 99)]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
    print("\n| two tenants | ratio of weights | of commands |\n|---|--:|--:|")
    for name, pair in RIVALS.items():
        if re.search(options.pattern, name):
            ratio = ratio_of_commands(contender, pair, options.seconds)
            print(f"| {name} | {pair[0].weight / pair[1].weight:g} | {ratio:.2f} |", flush=True)


main()

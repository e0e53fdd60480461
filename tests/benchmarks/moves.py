"""How long clients wait while a db moves to another worker under writes."""

import argparse
import multiprocessing
import os
import sys
import time
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from contenders import Contender
from load import connect, fill

from support.processes import SHARDKV
from support.resp import encode

MOVED = 1
CLIENTS = {MOVED: "its own", 3: "on the source", 2: "on the target"}
_WRITES = 5  # In each of the moved db's requests.
_AROUND_SWITCH = 0.3  # Seconds.


def probe(server, db, options, stop, results):
    """Sends a request about every millisecond. Reports when each ended, and how long it took."""
    pipe, value, waits = connect(server, db), os.urandom(options.size), []
    while not stop.is_set():
        keys = [f"k{(len(waits) * 7919 + n) % options.keys}" for n in range(_WRITES)]
        requests = [("SET", key, value) for key in keys] if db == MOVED else [("GET", "k")]
        began = time.time()
        pipe.socket.sendall(b"".join(encode(*words) for words in requests))
        pipe.read(len(requests))
        waits.append((time.time(), time.time() - began))
        time.sleep(0.001)
    results.put((db, waits))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_000_000)
    parser.add_argument("--size", type=int, default=32, help="of each value")
    options = parser.parse_args()
    flags = ("--appendonly", "yes", "--auto-aof-rewrite-percentage", 0)
    with Contender("shardkv", (*SHARDKV, "--workers", "2")).running(*flags) as server:
        noise = os.urandom(options.keys + options.size)
        numbers = range(options.keys)
        fill(server, ((b"SET", b"k%d" % n, noise[n : n + options.size]) for n in numbers), MOVED)
        stop, results = multiprocessing.Event(), multiprocessing.Queue()
        for db in CLIENTS:
            arguments = (server, db, options, stop, results)
            multiprocessing.Process(target=probe, args=arguments, daemon=True).start()
        time.sleep(2)
        began = time.time()
        connect(server)("CONFIG", "SET", "db-shard", f"{MOVED} 0")
        switch = time.time() - _AROUND_SWITCH
        print(f"moved in {time.time() - began:.1f} s; the longest wait of each client, ms:")
        time.sleep(_AROUND_SWITCH)
        stop.set()
        for db, waits in sorted(results.get() for _ in CLIENTS):
            copying = max((wait for end, wait in waits if began < end < switch), default=0)
            switching = max(wait for end, wait in waits if end >= switch)
            print(f"  {CLIENTS[db]}: {copying * 1e3:.1f} in the copy,", end=" ")
            print(f"{switching * 1e3:.1f} at the switch")


main()

"""How soon auto-isolate frees a quiet db from a neighbour that runs KEYS in a loop."""

import argparse
import multiprocessing
import sys
import time
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from contenders import Contender
from load import connect

from support.processes import SHARDKV

NOISY, QUIET = 1, 3  # With two workers they start on the same one.
GOAL = 5.0  # Milliseconds, for the quiet db's p99.
_INTERVAL = 0.002  # Between its requests.


def fill(server, db, keys):
    pipe = connect(server)
    pipe("SELECT", db)
    for start in range(0, keys, 500):
        numbers = range(start, min(start + 500, keys))
        pipe("MSET", *(word for number in numbers for word in (f"key:{number:012}", "x" * 32)))
    return pipe


def run_keys(pipe, pattern):
    while True:
        pipe("KEYS", pattern)


def p99_by_second(pipe, seconds):
    """A request counts from when it was due, so that a long wait is not just one sample."""
    waits, began = defaultdict(list), time.perf_counter()
    due = began
    while due < began + seconds:
        time.sleep(max(due - time.perf_counter(), 0))
        sent = time.perf_counter()
        pipe("GET", "key:000000000000")
        answered = time.perf_counter()
        waits[int(sent - began)].append(answered - sent)
        due = sent + _INTERVAL
        while due < answered:
            waits[int(due - began)].append(answered - due)
            due += _INTERVAL
    return [sorted(waits[n])[len(waits[n]) * 99 // 100] * 1000 for n in range(seconds)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keys", type=int, default=1_500_000, help="of the noisy db")
    parser.add_argument("--quiet-keys", type=int, default=10_000)
    parser.add_argument("--pattern", default="*no-such-key*")
    parser.add_argument("--seconds", type=int, default=15)
    parser.add_argument("--appendonly", default="yes")
    parser.add_argument("--program", help="another shardkv")
    options = parser.parse_args()
    program = (options.program,) if options.program else SHARDKV
    contender = Contender("shardkv", (*program, "--workers", "2"))

    with contender.running("--appendonly", options.appendonly) as server:
        noisy, quiet = fill(server, NOISY, options.keys), fill(server, QUIET, options.quiet_keys)
        before = p99_by_second(quiet, 3)
        loop = multiprocessing.get_context("fork").Process(
            target=run_keys, args=(noisy, options.pattern)
        )
        loop.start()
        try:
            p99s = p99_by_second(quiet, options.seconds)
            assert loop.is_alive()
        finally:
            loop.kill()
            loop.join()
        print(*(line for line in server.log().splitlines() if " mov" in line), sep="\n")
    print("the quiet db's p99 in each second, ms")
    print("  before the loop:", *(f"{p99:.1f}" for p99 in before))
    print("  beside it:", *(f"{p99:.1f}" for p99 in p99s))
    slow = max((second + 1 for second, p99 in enumerate(p99s) if p99 >= GOAL), default=0)
    print(f"under {GOAL:g} ms after {slow} s" if slow < len(p99s) else f"never under {GOAL:g} ms")


main()

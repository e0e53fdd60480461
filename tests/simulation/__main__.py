"""Runs the simulation: `python -m simulation --seeds 1000`, in tests/."""

import argparse
import faulthandler
import os
import sys
import tempfile
from os import _exit, waitpid  # the real ones, which `stand_ins.install` replaces
from pathlib import Path

from shardkv.version import build
from simulation import stand_ins
from simulation.kernel import kernel

_REAL_PATIENCE = 120  # seconds for one seed, against a loop that makes no system call


def main():
    if build() == "compiled":
        sys.exit("The simulation patches the server's modules, so it needs an interpreted build.")
    if os.environ.get("PYTHONHASHSEED") != "0":  # the order of a set of strings depends on it
        os.execve(sys.executable, sys.orig_argv, {**os.environ, "PYTHONHASHSEED": "0"})
    stand_ins.install()
    from simulation import faults, internals, operations, scenario

    topics = [*operations.topics(), *scenario.TOPICS]
    options = _parse_arguments(faults.FAULTS, topics, internals.BUGS)
    internals.prepare()
    if options.bug:
        internals.BUGS[options.bug]()
    for seed in range(options.seed, options.seed + options.seeds):
        # A path's length changes the size of messages, so it must not depend on TMPDIR.
        with tempfile.TemporaryDirectory(prefix="shardkv-", dir="/tmp") as scratch:
            child = os.fork()
            if not child:
                _run_seed(seed, scenario.play, Path(scratch, "data"), options)
            if waitpid(child, 0)[1]:
                sys.exit(f"To replay it: python -m simulation {_replay_flags(seed, options)}")


def _parse_arguments(faults, topics, bugs):
    parser = argparse.ArgumentParser("python -m simulation", description="Simulates the server.")
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=1, help="how many to run, until one fails")
    parser.add_argument("--rounds", type=int, default=6, help="for each seed")
    parser.add_argument("--fault", action="append", choices=faults, help="use only these")
    parser.add_argument("--topic", choices=topics, help="favour these operations in every round")
    parser.add_argument("--bug", choices=bugs, help="plant this in the server first")
    parser.add_argument("--trace", action="store_true", help="print all that happens")
    parser.add_argument("--seen", action="store_true", help="count the things that were tried")
    return parser.parse_args()


def _run_seed(seed, play, directory, options):
    faulthandler.dump_traceback_later(_REAL_PATIENCE, exit=True)
    kernel.run(seed, lambda: play(directory, options.rounds, options.fault, options.topic))
    if options.trace:
        print(*kernel.trace, sep="\n")
    if options.seen:
        for name, count in sorted(kernel.seen.items()):
            print(f"seen: {name}: {count}")
    verdict = "passed" if kernel.failure is None else f"failed {kernel.failure}"
    print(
        f"seed {seed}, {kernel.now:.1f} simulated s, run {kernel.digest()}: {verdict}", flush=True
    )
    _exit(kernel.failure is not None)


def _replay_flags(seed, options):
    flags = [f"--seed {seed}", f"--rounds {options.rounds}"]
    flags += [f"--fault {name}" for name in options.fault or ()]
    flags += [f"--topic {options.topic}"] if options.topic else []
    flags += [f"--bug {options.bug}"] if options.bug else []
    return " ".join([*flags, "--trace"])


main()

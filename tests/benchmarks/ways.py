"""Every workload through every way in: Redis's CPU over shardkv's, as a mean for each family."""

import argparse
import re
import statistics
import sys
from collections import defaultdict
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from contenders import find_contenders
from families import WAYS, can_come_through, cpu_by_way
from workloads import WORKLOADS

from shardkv.engine.registry import COMMANDS, load_commands

_ALL = "all"


def _family(workload):
    return COMMANDS[workload.commands.split()[0].rstrip(";").lower().encode()].family


def _line(label, cells):
    return f"| {label} | {' | '.join(cells)} |"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="for the workloads' names")
    parser.add_argument("--seconds", type=float, default=0.1, help="of each way")
    options = parser.parse_args()
    load_commands()
    contenders = find_contenders(2, with_valkey=False)
    ratios = defaultdict(lambda: defaultdict(dict))  # by family, way and workload
    for workload in WORKLOADS:
        if re.search(options.pattern, workload.name):
            ways = [way for way in WAYS if can_come_through(workload, way)]
            ours, theirs = (cpu_by_way(one, workload, options.seconds, ways) for one in contenders)
            for way in ways:
                ratios[_family(workload)][way][workload.name] = theirs[way] / ours[way]
    ratios[_ALL] = {
        way: {name: ratio for by_way in ratios.values() for name, ratio in by_way[way].items()}
        for way in WAYS
    }

    print(_line("family", WAYS) + "\n|---|" + "--:|" * len(WAYS))
    for family, by_way in ratios.items():
        means = (by_way[way] and statistics.geometric_mean(by_way[way].values()) for way in WAYS)
        print(_line(family, [f"{mean:.2f}" if mean else "" for mean in means]))
    print("\n| way | worst workload | ratio |\n|---|---|--:|")
    for way, by_name in ratios[_ALL].items():
        if by_name:
            worst = min(by_name, key=by_name.get)
            print(_line(way, [worst, f"{by_name[worst]:.2f}"]))


main()

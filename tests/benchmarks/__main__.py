"""Runs shardkv beside Redis with the same settings, and prints Redis's cost over shardkv's."""

import argparse
import re
import statistics
import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

import report
from contenders import Contender, find_contenders
from rows import all_rows


def main():
    parser = argparse.ArgumentParser(prog="tests/benchmarks", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="^(?!scale)",
        help="a regular expression for 'group: row' (default: all but the group 'scale')",
    )
    parser.add_argument("--repeat", type=int, default=3, help="runs a row; the median counts")
    parser.add_argument("--seconds", type=float, default=0.5, help="of each family's workload")
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--valkey", action="store_true", help="also run valkey-server from PATH")
    parser.add_argument("--baseline", metavar="PROGRAM", help="another shardkv, in place of Redis")
    parser.add_argument("--chart", type=Path, metavar="FILE.svg")
    options = parser.parse_args()

    contenders = find_contenders(options.workers, options.valkey)
    if options.baseline:
        contenders[1] = Contender("baseline", (options.baseline, "--workers", str(options.workers)))
    results = []
    for row in all_rows(contenders[0], options.seconds):
        if not re.search(options.pattern, f"{row.group}: {row.name}"):
            continue
        if missing := row.what_is_missing():
            print(f"Skipping '{row.name}': {missing}.", file=sys.stderr)
            continue
        compared = contenders if row.rival is None else [contenders[0], row.rival]
        if not results or results[-1].row.group != row.group:
            print(report.table_head(row.group, [contender.name for contender in compared]))
        # Alternating spreads the machine's noise over all of them.
        runs = [[row.measure(contender) for contender in compared] for _ in range(options.repeat)]
        costs = [statistics.median(costs) for costs in zip(*runs, strict=True)]
        results.append(report.Result(row, costs))
        print(report.table_line(results[-1]), flush=True)
    print(report.summary(results))
    if options.chart:
        charted = [result for result in results if result.row.rival is None]
        options.chart.write_text(report.chart(charted, contenders[1].name))


main()

"""`shardkv history`: the times that a restore can go back to, and the flushes and restores."""

import argparse
from itertools import groupby
from typing import Any

from shardkv.config.text import to_text
from shardkv.config.times import format_time
from shardkv_supervisor.tools.selection import map_of
from shardkv_supervisor.tools.server_client import add_connection_options
from shardkv_supervisor.tools.transferring import add_selection_options, conversation


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv history",
        description="Lists the times that `shardkv restore --until` can reach, and the flushes,"
        " restores and swaps among them. To undo one of those, restore until its time.",
        add_help=False,
    )
    add_selection_options(parser, "one db (default: the URL's, or all)")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    with conversation(options) as talk:
        if talk.tenant is None:
            talk.server.send_command("HISTORYALL" if talk.db is None else "HISTORYDB")
        else:
            talk.server.send_command("TENANT", "HISTORY", talk.tenant, *talk.tenant_db())
        talk.bars.add_task("Reading the logs", total=None)
        while (reply := talk.server.read_response()) in (b"WAIT", "WAIT"):
            pass
    listing = map_of(reply)
    _print_ranges(listing[b"ranges"])
    if listing[b"is-partial"]:
        print("\nOnly the latest events follow. --db or --tenant may show earlier ones.")
    print("" if listing[b"events"] else "\nNo flushes or restores.")
    for time, tenant, db, kind, other in listing[b"events"]:
        what = to_text(kind) + ("" if other is None else f" with db {other}")
        print(f"{format_time(time)}  {_subject(tenant, [db])}  {what}")


def _print_ranges(rows: list[Any]) -> None:
    """Dbs that have the same range share a line."""
    for (tenant, spans), group in groupby(sorted(rows, key=_range_of), _range_of):
        ranges = ", and ".join(f"{format_time(a)} to {format_time(b)}" for a, b in spans)
        print(f"{_subject(tenant, [row[1] for row in group])}: {ranges or 'no history'}")


def _range_of(row: list[Any]) -> tuple[bytes, list[Any]]:
    return row[0], row[2]


def _subject(tenant: bytes, dbs: list[int | None]) -> str:
    words = [f"tenant {to_text(tenant)}"] if tenant else []
    if numbers := [str(db) for db in dbs if db is not None]:
        words += ["db" if len(numbers) == 1 else "dbs", *numbers]
    return " ".join(words)

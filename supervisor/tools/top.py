"""`shardkv top`: a live view of workers and dbs."""

import argparse
import itertools
import json
import sys
import time
from collections.abc import Iterator
from datetime import timedelta
from typing import Any

import redis
from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.table import Table
from rich.text import Text

from shardkv.commands.admin.memory_report import human_size
from shardkv_supervisor.tools.activity import Info, activity, parse_info
from shardkv_supervisor.tools.server_client import add_connection_options, connect

_SECTIONS = ("server", "clients", "memory", "persistence", "stats", "shards", "databases")
_PATIENCE = 10  # seconds
_STATE_STYLES = {"ready": "green", "busy": "yellow", "loading": "yellow"}
_BAR = 5  # characters


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv top", description="Shows what workers and dbs are doing.", add_help=False
    )
    parser.add_argument("--once", action="store_true", help="print one interval, and exit")
    parser.add_argument("--json", action="store_true", help="the same, as JSON")
    parser.add_argument(
        "-i", "--interval", type=_interval, default=1.0, help="seconds (default: %(default)s)"
    )
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    client = connect(options, socket_timeout=_PATIENCE)
    client.set_response_callback("INFO", lambda reply, **_: reply.decode(errors="replace"))
    frames = itertools.starmap(activity, itertools.pairwise(_samples(client, options.interval)))
    console = Console()
    try:
        first = next(frames)
        if options.json:
            print(json.dumps(first))
        elif options.once or not console.is_terminal:
            console.print(render(first))
        else:
            with Live(render(first), console=console, screen=True, auto_refresh=False) as live:
                live.refresh()
                for frame in frames:
                    live.update(render(frame), refresh=True)
    except (redis.RedisError, OSError) as error:
        sys.exit(f"shardkv top: {error}")
    except KeyboardInterrupt:
        pass


def _interval(text: str) -> float:
    if not 0.01 <= float(text) <= 3600:
        raise argparse.ArgumentTypeError("an interval is from 0.01 to 3600 seconds")
    return float(text)


def _samples(client: redis.Redis, interval: float) -> Iterator[Info]:
    while True:
        info = parse_info(str(client.info(*_SECTIONS)))
        if "shards" not in info:
            sys.exit("shardkv top: that server is not shardkv")
        yield info
        time.sleep(interval)


def render(frame: dict[str, Any]) -> Group:
    """Every cell is a Text, so that nothing in a name is read as markup."""
    headline = Text.assemble(
        (f"shardkv {frame['version']}", "bold"),
        f"  up {timedelta(seconds=frame['uptime_seconds'])}  {frame['clients']:,} clients",
        f"  {frame['ops_per_second']:,.0f} ops/s  memory ",
        _memory(frame),
    )
    return Group(headline, _saving(frame), Text(), _workers(frame), Text(), _dbs(frame))


def _saving(frame: dict[str, Any]) -> Text:
    state = frame["persistence"]
    log = "on" if state["appendonly"] else "off"
    line = Text(f"AOF {log}  {state['unsaved_changes']:,} changes since the last snapshot")
    if state["running"] == "loading":
        line.append("  loading", "yellow")
    elif state["running"]:
        share = state["keys_saved"] / max(sum(worker["keys"] for worker in frame["workers"]), 1)
        line.append(f"  {state['running']} running: {min(share, 1):.0%}", "yellow")
    for part in state["failing"]:
        line.append(f"  {part} failing", "bold red")
    return line


def _workers(frame: dict[str, Any]) -> Table:
    table = _table("worker", "state", "pid", "ops/s", "load", "keys", "memory", "restarts")
    for worker in frame["workers"]:
        table.add_row(
            _count(worker["worker"]),
            Text(worker["state"], _STATE_STYLES.get(worker["state"], "bold red")),
            Text(str(worker["pid"])),
            _count(worker["ops_per_second"]),
            _load(worker["load"]),
            _count(worker["keys"]),
            Text(human_size(worker["used_memory"])),
            _count(worker["restarts"], "yellow"),
        )
    return table


def _dbs(frame: dict[str, Any]) -> Table:
    """The table of dbs, with the busiest first."""
    table = _table("db", "name", "wk", "ops/s", "load", "keys", "memory", "hits", "evict/s")
    for db in sorted(frame["dbs"], key=lambda db: -db["load"]):
        name = Text(db["name"], "bold")
        name.truncate(24, overflow="ellipsis")
        table.add_row(
            Text(str(db["db"])),
            name,
            _count(db["worker"]),
            _count(db["ops_per_second"]),
            _load(db["load"]),
            _count(db["keys"]),
            _memory(db),
            Text("-" if db["hit_rate"] is None else f"{db['hit_rate']:.0%}"),
            _count(db["evicted_per_second"], "yellow"),
        )
    return table


def _table(*headings: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for position, heading in enumerate(headings):
        is_words = position == 1
        table.add_column(heading, justify="left" if is_words else "right", no_wrap=not is_words)
    return table


def _count(amount: float, style_unless_zero: str = "") -> Text:
    return Text(f"{amount:,.0f}", style_unless_zero if amount else "")


def _load(share: float) -> Text:
    filled = round(min(share, 1) * _BAR)
    style = "red" if share >= 0.6 else "yellow" if share >= 0.3 else "green"
    return Text.assemble((f"{share:.0%} " + "█" * filled, style), ("░" * (_BAR - filled), "dim"))


def _memory(owner: dict[str, Any]) -> Text:
    used, limit = owner["used_memory"], owner["maxmemory"]
    if not limit:
        return Text(human_size(used))
    return Text(f"{used / limit:.0%} of {human_size(limit)}", "red" if used >= 0.9 * limit else "")

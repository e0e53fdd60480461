"""`shardkv top`: a live view of workers, tenants and dbs."""

import argparse
import itertools
import json
import math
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
from shardkv.config.text import listed
from shardkv_supervisor.tools.activity import Info, activity, parse_info
from shardkv_supervisor.tools.selection import db_number, db_number_or_name, tenant_name
from shardkv_supervisor.tools.server_client import add_connection_options, connect

_SECTIONS = (
    *("server", "clients", "memory", "persistence", "stats", "replication", "cpu"),
    *("shards", "tenants", "databases"),
)
_MOST_TENANTS = 10  # Of the busiest, and as many again of the others that are being refused.
_PATIENCE = 10  # seconds
_STATE_STYLES = {"ready": "green", "busy": "yellow", "loading": "yellow"}
_LINK_STYLES = {"up": "green", "sync": "yellow"}
_BAR = 5  # characters


def main(arguments: list[str]) -> None:
    parser = argparse.ArgumentParser(
        "shardkv top", description="Shows what workers, tenants and dbs are doing.", add_help=False
    )
    parser.add_argument("--once", action="store_true", help="print one interval, and exit")
    parser.add_argument("--json", action="store_true", help="the same, as JSON")
    parser.add_argument(
        "-i", "--interval", type=_interval, default=1.0, help="seconds (default: %(default)s)"
    )
    parser.add_argument("--tenant", type=tenant_name, help="show one tenant, as it sees itself")
    parser.add_argument("--db", type=db_number_or_name, help="list only this db: a number or name")
    add_connection_options(parser)
    options = parser.parse_args(arguments)
    client = connect(options, socket_timeout=_PATIENCE)
    client.set_response_callback("INFO", lambda reply, **_: reply.decode(errors="replace"))
    frames = _frames(client, options)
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


def _frames(client: redis.Redis, options: argparse.Namespace) -> Iterator[dict[str, Any]]:
    only = None if options.db is None else db_number(client, options.db, options.tenant)
    sections = (*_SECTIONS, f"tenant={options.tenant}") if options.tenant else _SECTIONS
    for before, after in itertools.pairwise(_samples(client, sections, options.interval)):
        frame = activity(before, after)
        yield frame | {"dbs": [db for db in frame["dbs"] if only in (None, db["db"])]}


def _samples(client: redis.Redis, sections: tuple[str, ...], interval: float) -> Iterator[Info]:
    while True:
        info = parse_info(str(client.info(*sections)))
        if "shardkv_version" not in info.get("server", {}):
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
    if frame["saved_memory"] > 0:
        headline.append(f"  saved {human_size(frame['saved_memory'])}")
    links: list[Table | Text] = [_replication(frame), Text()] if frame["replication"] else []
    if not frame["workers"]:
        return Group(headline, _own_share(frame), Text(), *links, _dbs(frame))
    tenants: list[Table | Text] = [_tenants(frame), Text()] if frame["tenants"] else []
    tables = (_workers(frame), *map(_move, frame["moves"]), Text(), *links, *tenants, _dbs(frame))
    return Group(headline, _saving(frame), Text(), *tables)


def _own_share(frame: dict[str, Any]) -> Text:
    """For one tenant, what its line in the host's table has beyond the headline."""
    line = Text.assemble(
        "load ",
        _load(frame["load"]),
        f"  in {human_size(frame['input_per_second'])}/s",
        f"  out {human_size(frame['output_per_second'])}/s",
    )
    for limit, rate in frame["refusals_per_second"].items():
        line.append(f"  {limit} refuses {rate:,g}/s", "bold red")
    for part in frame["persistence"]["failing"]:
        line.append(f"  {part} failing", "bold red")
    return line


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
    if proxy := frame["proxy"]:
        cells = (Text(str(proxy["pid"])), _count(proxy["ops_per_second"]), _load(proxy["load"]))
        table.add_row(Text("proxy"), Text(), *cells)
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


def _move(move: dict[str, Any]) -> Text:
    names = [*(f"tenant {name}" for name in move["tenants"]), *(f"db {db}" for db in move["dbs"])]
    return Text(
        f"moving {listed(names)} from worker {move['from']} to {move['to']}:"
        f" {move['phase']}, {move['percent']}% of {human_size(move['size'])}",
        "yellow",
    )


def _tenants(frame: dict[str, Any]) -> Table:
    """The table of tenants, with the busiest first."""
    table = _table(
        "wk", "tenant", "ops/s", "load", "memory", "saved", "clients", "in/s", "out/s", "refused/s"
    )
    tenants = sorted(frame["tenants"], key=lambda each: (-each["load"], -each["ops_per_second"]))
    refused = [each for each in tenants[_MOST_TENANTS:] if each["refusals_per_second"]]
    shown = tenants[:_MOST_TENANTS] + refused[:_MOST_TENANTS]
    for tenant in shown:
        table.add_row(
            _count(tenant["worker"]),
            _name(tenant["tenant"]),
            _count(tenant["ops_per_second"]),
            _load(tenant["load"]),
            _memory(tenant),
            _saved(tenant),
            _count(tenant["clients"]),
            Text(human_size(tenant["input_per_second"])),
            Text(human_size(tenant["output_per_second"])),
            _count(math.ceil(sum(tenant["refusals_per_second"].values())), "bold red"),
        )
    if len(shown) < len(tenants):
        table.caption = f"and {len(tenants) - len(shown):,} quieter tenants"
    return table


def _replication(frame: dict[str, Any]) -> Table:
    """The server comes first, and then the tenants whose links are worst."""
    table = _table("link", "replication of", "unapplied", "replicas", "behind", "silent")
    rows = sorted(
        frame["replication"],
        key=lambda row: (
            row["tenant"] is not None,
            row["link"] in (None, "up"),
            -max(row["link_unapplied"] or 0, row["replica_lag_bytes"] or 0),
        ),
    )
    for row in rows[:_MOST_TENANTS]:
        sizes = (row["link_unapplied"], row["replica_lag_bytes"])
        unapplied, behind = (Text("-" if size is None else human_size(size)) for size in sizes)
        syncing = f" +{row['replicas_syncing']} syncing" if row["replicas_syncing"] else ""
        silences = [row[n] for n in ("link_silence", "replica_silence") if row[n] is not None]
        table.add_row(
            Text(row["link"], _LINK_STYLES.get(row["link"], "bold red"))
            if row["link"]
            else Text("-"),
            _name(row["tenant"] or "(all)"),
            unapplied,
            Text.assemble(str(row["replicas"] or 0), (syncing, "yellow")),
            behind,
            Text(f"{max(silences)} s" if silences else "-"),
        )
    if len(rows) > _MOST_TENANTS:
        table.caption = f"and {len(rows) - _MOST_TENANTS:,} more"
    return table


def _dbs(frame: dict[str, Any]) -> Table:
    """The table of dbs, with the busiest first."""
    table = _table(
        "db", "name", "wk", "ops/s", "load", "keys", "memory", "saved", "hits", "evict/s"
    )
    for db in sorted(frame["dbs"], key=lambda db: -db["load"]):
        table.add_row(
            Text(str(db["db"])),
            _name(db["name"]),
            Text("-") if db["worker"] is None else _count(db["worker"]),
            _count(db["ops_per_second"]),
            _load(db["load"]),
            _count(db["keys"]),
            _memory(db),
            _saved(db),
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


def _name(name: str) -> Text:
    text = Text(name, "bold")
    text.truncate(24, overflow="ellipsis")
    return text


def _count(amount: float, style_unless_zero: str = "") -> Text:
    return Text(f"{amount:,.0f}", style_unless_zero if amount else "")


def _load(share: float) -> Text:
    filled = round(min(share, 1) * _BAR)
    style = "red" if share >= 0.6 else "yellow" if share >= 0.3 else "green"
    return Text.assemble((f"{share:.0%} " + "█" * filled, style), ("░" * (_BAR - filled), "dim"))


def _saved(owner: dict[str, Any]) -> Text:
    """The share of the data's plain size that compression saves."""
    saved = owner["saved_memory"]
    return Text(f"{saved / (owner['used_memory'] + saved):.0%}" if saved > 0 else "-")


def _memory(owner: dict[str, Any]) -> Text:
    used, limit = owner["used_memory"], owner["maxmemory"]
    if not limit:
        return Text(human_size(used))
    return Text(f"{used / limit:.0%} of {human_size(limit)}", "red" if used >= 0.9 * limit else "")

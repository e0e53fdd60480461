"""What a server did between two INFO replies, as plain data."""

import re
from typing import Any

# The fields of each section, by its name in lower case.
Info = dict[str, dict[str, str]]


def parse_info(text: str) -> Info:
    """Parse INFO. redis-py's parser merges the sections, and reads a db named 007 as a number."""
    info: Info = {}
    fields: dict[str, str] = {}
    for line in text.split("\r\n"):
        if line.startswith("# "):
            fields = info.setdefault(line[2:].lower(), {})
        elif line:
            name, _, value = line.partition(":")
            fields[name] = value
    return info


def activity(before: Info, after: Info) -> dict[str, Any]:
    micros = int(after["server"]["server_time_usec"]) - int(before["server"]["server_time_usec"])
    seconds = max(micros, 1) / 1e6
    earlier = _numbered(before["databases"], "db")
    dbs = [
        _db(number, earlier.get(number, {}), row, seconds)
        for number, row in _numbered(after["databases"], "db").items()
    ]
    workers = [
        _worker(number, row, [db for db in dbs if db["worker"] == number])
        for number, row in _numbered(after["shards"], "shard").items()
    ]
    commands = _rise(before["stats"], after["stats"], "total_commands_processed")
    return {
        "version": after["server"]["shardkv_version"],
        "uptime_seconds": int(after["server"]["uptime_in_seconds"]),
        "clients": int(after["clients"]["connected_clients"]),
        "ops_per_second": round(commands / seconds, 1),
        "used_memory": int(after["memory"]["used_memory"]),
        "maxmemory": int(after["memory"]["maxmemory"]),
        "persistence": _persistence(after["persistence"]),
        "workers": workers,
        "dbs": dbs,
    }


def _numbered(section: dict[str, str], prefix: str) -> dict[int, dict[str, str]]:
    """Lines such as `db1:keys=2,expires=0`, by their numbers."""
    return {
        int(name.removeprefix(prefix)): dict(re.findall(r"([^,=]+)=([^,]*)", line))
        for name, line in section.items()
        if re.fullmatch(prefix + r"\d+", name)
    }


def _rise(before: dict[str, str], after: dict[str, str], counter: str) -> int:
    """How much a counter has grown. One that has fallen was reset, so its whole value counts."""
    old, new = int(before.get(counter, 0)), int(after[counter])
    return new - old if new >= old else new


def _db(number: int, before: dict[str, str], after: dict[str, str], seconds: float) -> Any:
    hits, misses = _rise(before, after, "hits"), _rise(before, after, "misses")
    return {
        "db": number,
        "name": after["name"],
        "worker": int(after["shard"]),
        **{name: int(after[name]) for name in ("keys", "clients", "used_memory", "maxmemory")},
        "ops_per_second": round(_rise(before, after, "commands") / seconds, 1),
        "load": round(_rise(before, after, "usec") / 1e6 / seconds, 3),
        "hit_rate": round(hits / (hits + misses), 3) if hits + misses else None,
        "evicted_per_second": round(_rise(before, after, "evicted") / seconds, 1),
        "expired_per_second": round(_rise(before, after, "expired") / seconds, 1),
    }


def _worker(number: int, row: dict[str, str], dbs: list[dict[str, Any]]) -> Any:
    sums = ("ops_per_second", "load", "used_memory")
    return {
        "worker": number,
        "state": row["state"],
        **{name: int(row[name]) for name in ("pid", "keys", "restarts")},
        **{name: round(sum(db[name] for db in dbs), 3) for name in sums},
    }


def _persistence(fields: dict[str, str]) -> Any:
    jobs = {
        "loading": "loading",
        "snapshot": "rdb_bgsave_in_progress",
        "rewrite": "aof_rewrite_in_progress",
    }
    statuses = {
        "snapshot": "rdb_last_bgsave_status",
        "rewrite": "aof_last_bgrewrite_status",
        "log": "aof_last_write_status",
    }
    return {
        "running": next((job for job, field in jobs.items() if fields[field] == "1"), None),
        "keys_saved": int(fields["current_save_keys_processed"]),
        "failing": [part for part, field in statuses.items() if fields[field] != "ok"],
        "appendonly": fields["aof_enabled"] == "1",
        "unsaved_changes": int(fields["rdb_changes_since_last_save"]),
    }

"""What a server did between two INFO replies, as plain data."""

import re
from dataclasses import dataclass
from typing import Any

# The fields of each section, by its name in lower case.
Info = dict[str, dict[str, str]]

_LAG_FIGURES = (
    *("link_unapplied", "link_silence"),
    *("replicas", "replicas_syncing", "replica_lag_bytes", "replica_silence"),
)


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
    """A tenant's replies have no workers, proxy or tenants."""
    micros = int(after["server"]["server_time_usec"]) - int(before["server"]["server_time_usec"])
    seconds = max(micros, 1) / 1e6

    def changes(section: str, name_pattern: str) -> dict[str, _Change]:
        old, new = (_rows(info.get(section, {}), name_pattern) for info in (before, after))
        return {name: _Change(old.get(name, {}), row, seconds) for name, row in new.items()}

    stats = _Change(before["stats"], after["stats"], seconds)
    cpu = _Change(before["cpu"], after["cpu"], seconds)
    proxy = changes("shards", "(proxy)_stats").get("proxy")
    frame: dict[str, Any] = {
        "version": after["server"]["shardkv_version"],
        "uptime_seconds": int(after["server"]["uptime_in_seconds"]),
        "clients": int(after["clients"]["connected_clients"]),
        "ops_per_second": stats.rate("total_commands_processed"),
        "load": round((cpu.rise("used_cpu_user") + cpu.rise("used_cpu_sys")) / seconds, 3),
        "input_per_second": stats.rate("total_net_input_bytes"),
        "output_per_second": stats.rate("total_net_output_bytes"),
        "refusals_per_second": _refusals(stats),
        "used_memory": int(after["memory"]["used_memory"]),
        "saved_memory": int(after["memory"].get("saved_memory", 0)),
        "maxmemory": int(after["memory"]["maxmemory"]),
        "persistence": _persistence(after["persistence"]),
        "proxy": proxy and {"pid": int(after["shards"]["proxy_pid"]), **_process(proxy)},
        "workers": [_worker(*each) for each in changes("shards", r"shard(\d+)").items()],
        "moves": [_move(row) for row in changes("shards", r"move(\d+)").values()],
        "tenants": [_tenant(*each) for each in changes("tenants", "tenant_(.+)").items()],
        "replication": _replication(after),
        "dbs": [_db(*each) for each in changes("databases", r"db(\d+)").items()],
    }
    if proxy is not None:
        _fit_loads(frame)
    return frame


def _fit_loads(frame: dict[str, Any]) -> None:
    """Scale the loads of tenants and dbs down to the CPU that the processes had.

    Theirs are timed by the clock, which runs on while a crowded machine keeps a process waiting.
    """
    users = frame["tenants"] + frame["dbs"]
    charged = sum(each["load"] for each in users)
    used = sum(each["load"] for each in [frame["proxy"], *frame["workers"]])
    if charged > used:
        for each in users:
            each["load"] = round(each["load"] * used / charged, 3)


def _rows(section: dict[str, str], name_pattern: str) -> dict[str, dict[str, str]]:
    """Lines such as `db1:keys=2,expires=0`, by what the pattern's group finds in their names."""
    return {
        found[1]: dict(re.findall(r"([^,=]+)=([^,]*)", line))
        for name, line in section.items()
        if (found := re.fullmatch(name_pattern, name))
    }


@dataclass(frozen=True)
class _Change:
    """The same fields in two replies. A field that is missing reads as 0."""

    before: dict[str, str]
    after: dict[str, str]
    seconds: float

    def levels(self, *names: str) -> dict[str, int]:
        return {name: int(self.after.get(name, 0)) for name in names}

    def rise(self, counter: str) -> float:
        """A counter that has fallen was reset, so its whole value counts."""
        old, new = float(self.before.get(counter, 0)), float(self.after.get(counter, 0))
        return new - old if new >= old else new

    def rate(self, counter: str) -> float:
        return round(self.rise(counter) / self.seconds, 1)

    def load(self, microseconds: str) -> float:
        return round(self.rise(microseconds) / 1e6 / self.seconds, 3)


def _key_activity(row: _Change) -> dict[str, Any]:
    hits, misses = row.rise("hits"), row.rise("misses")
    return {
        "worker": int(row.after["shard"]) if "shard" in row.after else None,
        **row.levels("keys", "clients", "used_memory", "saved_memory", "maxmemory"),
        "ops_per_second": row.rate("commands"),
        "hit_rate": round(hits / (hits + misses), 3) if hits + misses else None,
        "evicted_per_second": row.rate("evicted"),
        "expired_per_second": row.rate("expired"),
    }


def _db(number: str, row: _Change) -> Any:
    return {
        "db": int(number),
        "name": row.after["name"],
        **_key_activity(row),
        "load": row.load("usec"),
    }


def _tenant(name: str, row: _Change) -> Any:
    return {
        "tenant": name,
        **_key_activity(row),
        "load": row.load("cpu_usec"),
        "input_per_second": row.rate("net_input_bytes"),
        "output_per_second": row.rate("net_output_bytes"),
        "refusals_per_second": _refusals(row),
    }


def _refusals(row: _Change) -> dict[str, float]:
    """By limit, for those that have refused something in the interval."""
    return {
        name.removeprefix("refused_").replace("_", "-"): row.rate(name)
        for name in row.after
        if name.startswith("refused_") and row.rise(name)
    }


def _process(row: _Change) -> dict[str, Any]:
    """A busy worker's figures are old, and come all at once when it answers again."""
    is_busy = row.after.get("state") == "busy"
    return {
        "ops_per_second": row.rate("commands"),
        "load": 1.0 if is_busy else min(row.load("cpu_usec"), 1.0),
    }


def _worker(number: str, row: _Change) -> Any:
    return {
        "worker": int(number),
        "state": row.after["state"],
        **row.levels("pid", "keys", "restarts", "used_memory"),
        **_process(row),
    }


def _move(row: _Change) -> Any:
    return {
        "dbs": [int(db) for db in row.after["dbs"].split(";") if db],
        "tenants": [name for name in row.after["tenants"].split(";") if name],
        "phase": row.after["phase"],
        **row.levels("from", "to", "percent", "size"),
    }


def _replication(info: Info) -> list[dict[str, Any]]:
    """A row for the server, whose tenant is None, and for each tenant, if it has links."""
    rows: dict[str | None, dict[str, str]] = {
        None: _rows(info["replication"], "(repl_summary)").get("repl_summary", {})
    }
    rows.update(_rows(info.get("tenants", {}), "tenant_(.+)").items())
    return [
        {
            "tenant": tenant,
            "link": row.get("link"),
            **{name: int(row[name]) if name in row else None for name in _LAG_FIGURES},
        }
        for tenant, row in rows.items()
        if "link" in row or "replicas" in row
    ]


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

"""INFO. A field of Redis's that has no true meaning here is left out."""

import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from functools import cache, partial

from shardkv.commands.admin.memory_report import memory_fields
from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.admin.stats_collector import Report, collector_of
from shardkv.config.text import to_bytes, to_text
from shardkv.engine.command import ANY_TIME, SERVER
from shardkv.engine.registry import Family
from shardkv.engine.shared_state import CONDITIONS
from shardkv.engine.stats.histogram import percentile
from shardkv.engine.timers import monotonic_milliseconds
from shardkv.version import REDIS_VERSION, build, version

Fields = Mapping[str, object]

command = Family("server", scope=SERVER)

_DEFAULT = ("default", "all")
_FIELD_NAME_SAFE = str.maketrans("#:\r\n", "____")
_ONE_LINE = str.maketrans("\r\n", "  ")


@command(
    "INFO [section [section ...]]",
    "Returns figures about the whole server.",
    arity=-1,
    flags=ANY_TIME,
    categories="dangerous",
)
async def info(call: ServerCall) -> None:
    asked = {to_text(arg).lower() for arg in call.args} or {"default"}
    report = await collector_of(call.server).take()
    sections = []
    for title, groups, fields in _sections(call.client.db):
        if not asked.isdisjoint([title.lower(), "everything", *groups]):
            rows = (f"{name}:{value}" for name, value in fields(call.server, report).items())
            sections.append("".join(f"{row}\r\n" for row in (f"# {title}", *rows)))
    call.reply.verbatim(to_bytes("\r\n".join(sections)))


def _pairs(fields: Fields) -> str:
    return ",".join(f"{name}={value}" for name, value in fields.items())


@cache
def _identity() -> Fields:
    system = platform.uname()
    return {
        "redis_version": REDIS_VERSION,
        "shardkv_version": version(),
        "shardkv_build": build(),
        "python_version": platform.python_version(),
        "redis_mode": "standalone",
        "os": f"{system.system} {system.release} {system.machine}",
        "arch_bits": sys.maxsize.bit_length() + 1,
        "multiplexing_api": "epoll",
        "executable": os.path.abspath(sys.argv[0]).translate(_ONE_LINE),
    }


def _server(server: Server, report: Report) -> Fields:
    settings = server.shared.settings
    now = time.time()
    uptime = int(now - server.started)
    return {
        **_identity(),
        "process_id": os.getpid(),
        "process_supervised": "systemd" if server.under_systemd else "no",
        "run_id": collector_of(server).run_id,
        "tcp_port": settings.port or settings.tls_port,
        "server_time_usec": int(now * 1e6),
        "uptime_in_seconds": uptime,
        "uptime_in_days": uptime // 86400,
        "hz": settings.hz,
        "configured_hz": settings.hz,
        "lru_clock": int(now) % 2**24,
        "config_file": settings.config_file.translate(_ONE_LINE),
        "io_threads_active": 0,
    }


def _clients(server: Server, report: Report) -> Fields:
    levels = report.total.levels
    processes = [context.levels for context in report.processes.values()]
    return {
        "connected_clients": levels["connected_clients"],
        "cluster_connections": 0,
        "maxclients": server.shared.settings.maxclients,
        "client_recent_max_input_buffer": max(context["largest_input"] for context in processes),
        "client_recent_max_output_buffer": max(context["largest_output"] for context in processes),
        "blocked_clients": levels["blocked_clients"],
        "tracking_clients": levels["tracking_clients"],
        "pubsub_clients": levels["pubsub_clients"],
        "watching_clients": levels["watching_clients"],
        "clients_in_timeout_table": levels["clients_in_timeout_table"],
        "total_watched_keys": levels["total_watched_keys"],
        "total_blocking_keys": levels["total_blocking_keys"],
        "total_blocking_keys_on_nokey": levels["total_blocking_keys_on_nokey"],
        **_pause(server),
    }


def _pause(server: Server) -> Fields:
    """The fields about CLIENT PAUSE. Redis 7.4 has none, so the names are Valkey's."""
    until, of_reads = server.shared.topic(CONDITIONS).get(b"pause", (0, False))
    left = max(until - monotonic_milliseconds(), 0)
    actions = "all" if of_reads else "write"
    return {"paused_actions": actions if left else "none", "paused_timeout_milliseconds": left}


def _stats(server: Server, report: Report) -> Fields:
    total = report.total
    counts = total.counts

    def counted(*names: str) -> Fields:
        return {name: counts[name] for name in names}

    def present(*names: str) -> Fields:
        return {name: total.levels[name] for name in names}

    return {
        **counted("total_connections_received", "total_commands_processed"),
        "instantaneous_ops_per_sec": total.levels["commands_per_second"],
        **counted("total_net_input_bytes", "total_net_output_bytes"),
        "instantaneous_input_kbps": f"{total.levels['input_per_second'] / 1024:.2f}",
        "instantaneous_output_kbps": f"{total.levels['output_per_second'] / 1024:.2f}",
        **counted("rejected_connections"),
        "sync_full": 0,
        "sync_partial_ok": 0,
        "sync_partial_err": 0,
        "expired_subkeys": total.over_dbs("expired_fields"),
        "expired_keys": total.over_dbs("expired"),
        "evicted_keys": total.over_dbs("evicted"),
        **counted("evicted_clients", "evicted_scripts"),
        "keyspace_hits": total.over_dbs("hits"),
        "keyspace_misses": total.over_dbs("misses"),
        **present("pubsub_channels", "pubsub_patterns", "pubsubshard_channels"),
        "latest_fork_usec": 0,
        "total_forks": 0,
        **present("tracking_total_keys", "tracking_total_items", "tracking_total_prefixes"),
        **counted("total_error_replies", "total_reads_processed", "total_writes_processed"),
        **counted("client_query_buffer_limit_disconnections"),
        **counted("client_output_buffer_limit_disconnections"),
        "acl_access_denied_auth": counts["denied_auth"],
        "acl_access_denied_cmd": counts["denied_command"],
        "acl_access_denied_key": counts["denied_key"],
        "acl_access_denied_channel": counts["denied_channel"],
        "acl_access_denied_db": counts["denied_database"],
    }


def _replication(server: Server, report: Report) -> Fields:
    return {
        "role": "master",
        "connected_slaves": 0,
        "master_failover_state": "no-failover",
        "master_replid": collector_of(server).run_id,
        "master_replid2": "0" * 40,
        "master_repl_offset": 0,
        "second_repl_offset": -1,
        "repl_backlog_active": 0,
        "repl_backlog_size": 0,
        "repl_backlog_first_byte_offset": 0,
        "repl_backlog_histlen": 0,
    }


def _cpu(server: Server, report: Report) -> Fields:
    """The first two fields cover all processes.

    Redis's "children" are forks, and there are none.
    """
    cpu = report.total.cpu
    used = {"sys": cpu["sys"], "user": cpu["user"], "sys_children": 0, "user_children": 0}
    return {f"used_cpu_{name}": f"{amount / 1e6:.6f}" for name, amount in used.items()}


def _commandstats(server: Server, report: Report) -> Fields:
    return {
        f"cmdstat_{name.decode()}": _pairs(
            {
                "calls": row["calls"],
                "usec": row["usec"],
                "usec_per_call": f"{row['usec'] / max(row['calls'], 1):.2f}",
                "rejected_calls": row["rejected_calls"],
                "failed_calls": row["failed_calls"],
            }
        )
        for name, row in report.total.commands.items()
    }


def _errorstats(server: Server, report: Report) -> Fields:
    return {
        "errorstat_" + code.decode(errors="replace").translate(_FIELD_NAME_SAFE): f"count={count}"
        for code, count in sorted(report.total.errors.items())
    }


def _latencystats(server: Server, report: Report) -> Fields:
    settings = server.shared.settings
    points = settings.latency_tracking_info_percentiles if settings.latency_tracking else []
    return {
        f"latency_percentiles_usec_{name.decode()}": _pairs(
            {f"p{point}": f"{percentile(counts, float(point)):.3f}" for point in points}
        )
        for name, counts in report.total.histograms.items()
        if points
    }


def _shards(server: Server, report: Report) -> Fields:
    fields: dict[str, object] = {"proxy_pid": server.proxy_pid()}
    for shard in report.shards:
        fields[f"shard{shard.number}"] = _pairs(
            {
                "pid": shard.pid,
                "state": shard.state,
                "dbs": ";".join(map(str, shard.dbs)),
                "keys": report.keys_of(shard),
                "restarts": shard.restarts,
            }
        )
    return fields


def _databases(server: Server, report: Report) -> Fields:
    settings = server.shared.settings
    fields = {}
    for db, shard in report.dbs.items():
        levels, counts = report.total.db_levels[db], report.total.db_counts[db]
        fields[f"db{db}"] = _pairs(
            {
                "name": settings.db_name.get(db, ""),
                "shard": shard,
                **{name: levels[name] for name in ("keys", "expires", "used_memory")},
                "maxmemory": settings.db_maxmemory.get(db, 0),
                **{name: counts[name] for name in ("commands", "usec", "hits", "misses")},
                **{name: counts[name] for name in ("expired", "evicted")},
                "clients": levels["clients"],
            }
        )
    return fields


def _keyspace(server: Server, report: Report) -> Fields:
    names = ("keys", "expires", "avg_ttl", "subexpiry")
    return {
        f"db{db}": _pairs({name: levels[name] for name in names})
        for db, levels in sorted(report.total.db_levels.items())
        if levels["keys"]
    }


def _sections(db: int) -> list[tuple[str, tuple[str, ...], Callable[[Server, Report], Fields]]]:
    """Each section's title, the groups of sections that include it, and its fields."""
    return [
        ("Server", _DEFAULT, _server),
        ("Clients", _DEFAULT, _clients),
        ("Memory", _DEFAULT, partial(memory_fields, db=db)),
        ("Persistence", _DEFAULT, lambda server, _: server.persistence.report()),
        ("Stats", _DEFAULT, _stats),
        ("Replication", _DEFAULT, _replication),
        ("CPU", _DEFAULT, _cpu),
        ("Modules", _DEFAULT, lambda *_: {}),
        ("Commandstats", ("all",), _commandstats),
        ("Errorstats", _DEFAULT, _errorstats),
        ("Latencystats", ("all",), _latencystats),
        ("Cluster", _DEFAULT, lambda *_: {"cluster_enabled": 0}),
        ("Shards", _DEFAULT, _shards),
        # It is in no group: it reuses Keyspace's field names, and most clients merge all sections.
        ("Databases", (), _databases),
        ("Keyspace", _DEFAULT, _keyspace),
    ]

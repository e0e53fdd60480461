"""INFO. A field of Redis's that has no true meaning here is left out.

A tenant is shown itself as a whole server. Where a field would tell of the host or a neighbour, and
tools expect it, the tenant gets a neutral value.
"""

import os
import platform
import sys
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cache

from shardkv.commands.admin.clients import pause_fields
from shardkv.commands.admin.config import settings_seen_by
from shardkv.commands.admin.memory_report import memory_fields, report_shown_to
from shardkv.commands.admin.replication import replication_of
from shardkv.commands.admin.replication_report import replication_fields
from shardkv.commands.admin.server import Server, ServerCall
from shardkv.commands.admin.stats_collector import Report, StatsSample, collector_of
from shardkv.config.text import to_bytes, to_text
from shardkv.engine.client import client_from
from shardkv.engine.command import ANY_TIME, OWN, SERVER
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.registry import Family
from shardkv.engine.roles import WHOLE_SERVER, role_of
from shardkv.engine.shared_state import CONDITIONS, TENANTS
from shardkv.engine.stats.histogram import percentile
from shardkv.protocol.errors import ReplyError
from shardkv.version import REDIS_VERSION, build, version

Fields = Mapping[str, object]

command = Family("server", scope=SERVER)

_DEFAULT = ("default", "all")
_FIELD_NAME_SAFE = str.maketrans("#:\r\n", "____")
_ONE_LINE = str.maketrans("\r\n", "  ")
_LOG_FIGURES = ("aof_current_size", "aof_base_size", "aof_pending_rewrite")
_SYNC_KINDS = ("full", "partial_ok", "partial_err")
_OF_TENANT = b"tenant="
_TENANT_FIGURES = (
    *("keys", "used_memory", "saved_memory", "maxmemory", "lua_memory", "clients", "client_memory"),
    *("connections", "commands", "cpu_usec", "net_input_bytes", "net_output_bytes", "errors"),
    *("hits", "misses", "expired", "evicted", "refusals"),
)


@command(
    "INFO [section [section ...]]",
    "Returns figures about the whole server, or about one tenant.",
    arity=-1,
    flags=ANY_TIME,
    categories="dangerous",
    in_tenant=OWN,
)
async def info(call: ServerCall) -> None:
    asked = set()
    for arg in call.args:
        if arg.lower().startswith(_OF_TENANT):
            call = _as_tenant(call, arg[len(_OF_TENANT) :])
        else:
            asked.add(to_text(arg).lower())
    by_tenant = call.tenant is None and not asked.isdisjoint(["tenants", "all", "everything"])
    report = await report_shown_to(call, by_tenant)
    chosen = {
        title: fields
        for title, groups, fields in _sections(call, by_tenant)
        if not (asked or {"default"}).isdisjoint([title.lower(), "everything", *groups])
    }
    if "Stats" in chosen or "Replication" in chosen:
        report = replace(report, replication=await replication_of(call))
    sections = []
    for title, fields in chosen.items():
        rows = (f"{name}:{value}" for name, value in fields(call, report).items())
        sections.append("".join(f"{row}\r\n" for row in (f"# {title}", *rows)))
    call.reply.verbatim(to_bytes("\r\n".join(sections)))


def _as_tenant(call: ServerCall, name: bytes) -> ServerCall:
    """The same call, as a client of that tenant would make it. A tenant can name only itself."""
    tenant = call.server.tenants.named(to_text(name))
    if tenant is None or (call.tenant is not None and call.tenant.id != tenant.id):
        raise ReplyError(b"ERR there is no tenant %b" % name[:128])
    client = client_from(call.client.export())
    client.tenant, client.db = tenant.id, tenant.dbs[0]
    return replace(call, client=client)


def _pairs(fields: Fields) -> str:
    return ",".join([f"{name}={value}" for name, value in fields.items()])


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


def _server(call: ServerCall, report: Report) -> Fields:
    server, settings = call.server, settings_seen_by(call)
    now = time.time()
    uptime = int(now - server.started)
    fields = {
        **_identity(),
        "process_id": os.getpid(),
        "process_supervised": "systemd" if server.under_systemd else "no",
        "run_id": collector_of(call.server, call.tenant).run_id,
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
    if call.tenant is not None:
        fields |= {"os": "Linux", "executable": "", "process_id": 1, "process_supervised": "no"}
        fields["config_file"] = ""
        del fields["python_version"]
    return fields


def _clients(call: ServerCall, report: Report) -> Fields:
    levels = report.total.levels
    processes = [context.levels for context in report.processes.values()]
    return {
        "connected_clients": levels["connected_clients"],
        "cluster_connections": 0,
        "maxclients": settings_seen_by(call).maxclients,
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
        **pause_fields(call),
    }


def _persistence(call: ServerCall, report: Report) -> Fields:
    """A tenant learns whether its data is safe, and nothing of the size of the files or jobs."""
    fields = call.server.persistence.report()
    if call.tenant is None:
        return fields
    settings = settings_seen_by(call)
    is_on_disk = call.client.db not in call.server.shared.settings.unlogged_dbs()

    def status(name: str) -> Fields:
        return {name: fields[name] if is_on_disk else "ok"}

    is_starting = b"loading" in call.server.shared.topic(CONDITIONS)
    return {
        "loading": int(is_starting or any(s.state in ("loading", "down") for s in report.shards)),
        "async_loading": 0,
        "current_save_keys_processed": 0,
        "rdb_changes_since_last_save": 0,
        "rdb_bgsave_in_progress": 0,
        "rdb_last_save_time": fields["rdb_last_save_time"],
        **status("rdb_last_bgsave_status"),
        "rdb_last_bgsave_time_sec": -1,
        "rdb_current_bgsave_time_sec": -1,
        "rdb_saves": 0,
        "rdb_last_cow_size": 0,
        "rdb_last_load_keys_expired": 0,
        "rdb_last_load_keys_loaded": 0,
        "aof_enabled": int(settings.appendonly),
        "aof_rewrite_in_progress": 0,
        "aof_rewrite_scheduled": 0,
        "aof_last_rewrite_time_sec": -1,
        "aof_current_rewrite_time_sec": -1,
        **status("aof_last_bgrewrite_status"),
        "aof_rewrites": 0,
        "aof_rewrites_consecutive_failures": 0,
        **status("aof_last_write_status"),
        "aof_last_cow_size": 0,
        **dict.fromkeys(_LOG_FIGURES if settings.appendonly else (), 0),
    }


def _stats(call: ServerCall, report: Report) -> Fields:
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
        **{f"sync_{kind}": report.replication.syncs.get(kind, 0) for kind in _SYNC_KINDS},
        "expired_subkeys": counts["expired_fields"],
        "expired_keys": counts["expired"],
        "evicted_keys": counts["evicted"],
        **counted("evicted_clients", "evicted_scripts"),
        "keyspace_hits": counts["hits"],
        "keyspace_misses": counts["misses"],
        **present("pubsub_channels", "pubsub_patterns", "pubsubshard_channels"),
        "latest_fork_usec": 0,
        "total_forks": 0,
        **present("migrate_cached_sockets"),
        **present("tracking_total_keys", "tracking_total_items", "tracking_total_prefixes"),
        **counted("total_error_replies", "total_reads_processed", "total_writes_processed"),
        **counted("client_query_buffer_limit_disconnections"),
        **counted("client_output_buffer_limit_disconnections"),
        "acl_access_denied_auth": counts["denied_auth"],
        "acl_access_denied_cmd": counts["denied_command"],
        "acl_access_denied_key": counts["denied_key"],
        "acl_access_denied_channel": counts["denied_channel"],
        "acl_access_denied_db": counts["denied_database"],
        **_refusals(report, call.client.tenant),
    }


def _refusals(report: Report, tenant: int) -> Fields:
    """How often each of a tenant's limits has refused something, if it ever has."""
    counts = sorted(report.refusals_of(tenant).items())
    return {f"refused_{limit.decode().replace('-', '_')}": count for limit, count in counts}


def _replication(call: ServerCall, report: Report) -> Fields:
    server = call.server
    role, run_id = role_of(server.shared, WHOLE_SERVER), collector_of(server, call.tenant).run_id
    state = server.replication.failover_state
    return replication_fields(report.replication, server.shared.settings, role, state, run_id)


def _cpu(call: ServerCall, report: Report) -> Fields:
    """The first two fields cover all processes.

    Redis's "children" are forks, and there are none.
    """
    cpu = report.total.cpu
    used = {"sys": cpu["sys"], "user": cpu["user"], "sys_children": 0, "user_children": 0}
    return {f"used_cpu_{name}": f"{amount / 1e6:.6f}" for name, amount in used.items()}


def _commandstats(call: ServerCall, report: Report) -> Fields:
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


def _errorstats(call: ServerCall, report: Report) -> Fields:
    return {
        "errorstat_" + code.decode(errors="replace").translate(_FIELD_NAME_SAFE): f"count={count}"
        for code, count in sorted(report.total.errors.items())
    }


def _latencystats(call: ServerCall, report: Report) -> Fields:
    settings = call.server.shared.settings
    points = settings.latency_tracking_info_percentiles if settings.latency_tracking else []
    return {
        f"latency_percentiles_usec_{name.decode()}": _pairs(
            {f"p{point}": f"{percentile(counts, float(point)):.3f}" for point in points}
        )
        for name, counts in report.total.histograms.items()
        if points
    }


def _shards(call: ServerCall, report: Report) -> Fields:
    fields: dict[str, object] = {
        "proxy_pid": call.server.proxy_pid(),
        "proxy_stats": _pairs(_process_figures(report.processes[PROXY_NUMBER])),
    }
    for shard in report.shards:
        fields[f"shard{shard.number}"] = _pairs(
            {
                "pid": shard.pid,
                "state": shard.state,
                "dbs": ";".join(map(str, shard.dbs)),
                "keys": report.keys_of(shard),
                "restarts": shard.restarts,
                **_process_figures(report.processes[shard.number]),
            }
        )
    return fields | _moves(call.server)


def _moves(server: Server) -> dict[str, object]:
    moves = server.moves.progress()
    fields: dict[str, object] = {
        "moves_in_progress": len(moves),
        "moves_completed": server.moves.completed,
        "moves_failed": server.moves.failed,
    }
    for number, move in enumerate(moves):
        dbs = set(move.dbs)
        tenants = [each for each in server.tenants.all() if not dbs.isdisjoint(each.dbs)]
        fields[f"move{number}"] = _pairs(
            {
                "dbs": ";".join(map(str, sorted(dbs.difference(*(each.dbs for each in tenants))))),
                "tenants": ";".join(each.name for each in tenants),
                "from": move.source,
                "to": move.target,
                "phase": move.phase,
                "percent": move.percent,
                "size": move.size,
            }
        )
    return fields


def _process_figures(process: StatsSample) -> Fields:
    return {
        "used_memory": process.levels["used_memory"],
        "commands": process.counts["total_commands_processed"],
        "cpu_usec": process.cpu.total(),
    }


def _tenant_summary(call: ServerCall, report: Report) -> Fields:
    total = report.total
    hosts_keys = sum(levels["keys"] for levels in total.db_levels.values())
    return {
        "tenants": len(call.server.shared.topic(TENANTS)),
        "tenants_keys": total.levels["keys"] - hosts_keys,
    }


def _tenants(call: ServerCall, report: Report) -> Fields:
    fields = dict(_tenant_summary(call, report))
    for tenant in sorted(call.server.tenants.all(), key=lambda tenant: tenant.name):
        row = report.tenant_row(tenant)
        figures = {name: row[name] for name in _TENANT_FIGURES}
        stream = report.streams.get(tenant.name.encode())
        lag = {} if stream is None else stream.summary()
        fields[f"tenant_{tenant.name}"] = _pairs(
            {"shard": tenant.workers[0], **figures, **_refusals(report, tenant.id), **lag}
        )
    return fields


def _databases(call: ServerCall, report: Report) -> Fields:
    settings = settings_seen_by(call)
    fields = {}
    for db, shard in report.dbs.items():
        levels, counts = report.total.db_levels[db], report.total.db_counts[db]
        fields[f"db{db}"] = _pairs(
            {
                "name": settings.db_name.get(db, ""),
                **({"shard": shard} if call.tenant is None else {}),
                **{
                    name: levels[name]
                    for name in ("keys", "expires", "used_memory", "saved_memory")
                },
                "maxmemory": settings.db_maxmemory.get(db, 0),
                **{name: counts[name] for name in ("commands", "usec", "hits", "misses")},
                **{name: counts[name] for name in ("expired", "evicted")},
                "clients": levels["clients"],
            }
        )
    return fields


def _keyspace(call: ServerCall, report: Report) -> Fields:
    names = ("keys", "expires", "avg_ttl", "subexpiry")
    return {
        f"db{db}": _pairs({name: levels[name] for name in names})
        for db, levels in sorted(report.total.db_levels.items())
        if levels["keys"]
    }


Section = tuple[str, tuple[str, ...], Callable[[ServerCall, Report], Fields]]


def _sections(call: ServerCall, by_tenant: bool) -> list[Section]:
    """Each section's title, the groups of sections that include it, and its fields."""
    of_host: list[Section] = [("Shards", _DEFAULT, _shards)]
    if call.server.shared.topic(TENANTS):
        of_host.append(("Tenants", _DEFAULT, _tenants if by_tenant else _tenant_summary))
    return [
        ("Server", _DEFAULT, _server),
        ("Clients", _DEFAULT, _clients),
        ("Memory", _DEFAULT, memory_fields),
        ("Persistence", _DEFAULT, _persistence),
        ("Stats", _DEFAULT, _stats),
        ("Replication", _DEFAULT, _replication),
        ("CPU", _DEFAULT, _cpu),
        ("Modules", _DEFAULT, lambda *_: {}),
        ("Commandstats", ("all",), _commandstats),
        ("Errorstats", _DEFAULT, _errorstats),
        ("Latencystats", ("all",), _latencystats),
        ("Cluster", _DEFAULT, lambda *_: {"cluster_enabled": 0}),
        *(of_host if call.tenant is None else []),
        # It is in no group: it reuses Keyspace's field names, and most clients merge all sections.
        ("Databases", (), _databases),
        ("Keyspace", _DEFAULT, _keyspace),
    ]

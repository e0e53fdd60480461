"""INFO's statistics as Prometheus series."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily

from shardkv.commands.admin.replication_report import LINK_STATES
from shardkv.commands.admin.server import Server
from shardkv.commands.admin.stats_collector import Report
from shardkv.engine.stats.histogram import count_within
from shardkv.ipc.scoreboard import STATE_NAMES
from shardkv.runtime.bootstrap import process_name
from shardkv.version import REDIS_VERSION, build, version

_BOUNDS = [4**power for power in range(1, 13)]  # microseconds: from 4 to about 17 seconds

# Each entry is a series' name, the statistic that it shows, and its help text. A name that ends in
# _total is a counter.
_SERVER = [
    ("connected_clients", "connected_clients", "Client connections."),
    ("blocked_clients", "blocked_clients", "Clients that wait in a blocking command."),
    ("memory_used_bytes", "used_memory", "The figure that maxmemory limits."),
    ("memory_saved_bytes", "saved_memory", "What compression saves."),
    ("connections_total", "total_connections_received", "Connections accepted."),
    ("rejected_connections_total", "rejected_connections", "Connections turned away."),
    ("net_input_bytes_total", "total_net_input_bytes", "Bytes read from clients."),
    ("net_output_bytes_total", "total_net_output_bytes", "Bytes written to clients."),
]
_DB = [
    ("db_keys", "keys", "Keys."),
    ("db_expiring_keys", "expires", "Keys with a deadline."),
    ("db_memory_used_bytes", "used_memory", "The figure that db-maxmemory limits."),
    ("db_memory_saved_bytes", "saved_memory", "What compression saves."),
    ("db_clients", "clients", "Clients that have the db selected."),
    ("db_commands_total", "commands", "Commands run with the db selected."),
    ("db_hits_total", "hits", "Reads that found their key."),
    ("db_misses_total", "misses", "Reads that did not."),
    ("db_expired_keys_total", "expired", "Keys deleted at their deadline."),
    ("db_evicted_keys_total", "evicted", "Keys deleted to make room."),
]
_TENANT = [
    ("tenant_commands_total", "commands", "Commands run."),
    ("tenant_errors_total", "errors", "Error replies."),
    ("tenant_keys", "keys", "Keys."),
    ("tenant_memory_used_bytes", "used_memory", "The figure that its maxmemory limits."),
    ("tenant_memory_saved_bytes", "saved_memory", "What compression saves."),
    ("tenant_memory_limit_bytes", "maxmemory", "Its maxmemory; 0 is none."),
    ("tenant_lua_memory_bytes", "lua_memory", "Memory of its Lua states."),
    ("tenant_client_memory_bytes", "client_memory", "Memory of its clients' buffers."),
    ("tenant_clients", "clients", "Client connections."),
    ("tenant_net_input_bytes_total", "net_input_bytes", "Bytes read from its clients."),
    ("tenant_net_output_bytes_total", "net_output_bytes", "Bytes written to its clients."),
    ("tenant_hits_total", "hits", "Reads that found their key."),
    ("tenant_misses_total", "misses", "Reads that did not."),
    ("tenant_evicted_keys_total", "evicted", "Keys deleted to make room."),
    ("tenant_refusals_total", "refusals", "Times that one of its limits refused something."),
]
_PERSISTENCE = [
    ("loading", "loading", "1 while a worker is loading or down."),
    ("unsaved_changes", "rdb_changes_since_last_save", "Changes since the last snapshot."),
    ("snapshot_in_progress", "rdb_bgsave_in_progress", "1 while a snapshot is written."),
    ("snapshot_timestamp_seconds", "rdb_last_save_time", "When the last snapshot was taken."),
    ("snapshot_ok", "rdb_last_bgsave_status", "0 if the last snapshot failed."),
    ("snapshots_total", "rdb_saves", "Snapshots."),
    ("aof_enabled", "aof_enabled", "1 with appendonly yes."),
    ("aof_size_bytes", "aof_current_size", "Size of all logs."),
    ("aof_write_ok", "aof_last_write_status", "0 while a log cannot be written."),
    ("aof_rewrite_in_progress", "aof_rewrite_in_progress", "1 while the logs are rewritten."),
    ("aof_rewrite_ok", "aof_last_bgrewrite_status", "0 if the last rewrite failed."),
    ("aof_rewrites_total", "aof_rewrites", "Rewrites."),
]
_AS_MASTER = [
    ("replicas", "replicas", "Replicas that are online."),
    ("replicas_syncing", "replicas_syncing", "Replicas in a full sync."),
    ("replica_lag_bytes", "replica_lag_bytes", "The most that a replica has not acknowledged."),
    ("replica_silence_seconds", "replica_silence", "The longest that a replica has been silent."),
]
_AS_REPLICA = [
    ("master_link_unapplied_bytes", "link_unapplied", "Received from the master, not applied."),
    ("master_link_silence_seconds", "link_silence", "How long the master has been silent."),
]
_STATUSES: dict[int | str, int] = {"ok": 1, "err": 0}


def _family(
    name: str, meaning: str, labels: list[str], rows: Iterable[tuple[Iterable[object], float]]
) -> Metric:
    kind = Counter if name.endswith("_total") else Gauge
    family = kind(f"shardkv_{name}", meaning, labels=labels)
    for values, amount in rows:
        family.add_metric([str(value) for value in values], amount)
    return family


def _single(name: str, meaning: str, amount: float) -> Metric:
    return _family(name, meaning, [], [([], amount)])


@dataclass
class Series:
    """All the series for one report of statistics, which must have been taken by tenant."""

    server: Server
    report: Report

    def collect(self) -> Iterator[Metric]:
        yield from self._of_server()
        yield from _of_persistence(self.server.persistence.report())
        yield from self._of_processes()
        yield from self._of_dbs()
        yield from self._of_tenants()
        yield from self._of_replication()
        yield from self._of_commands()

    def _of_server(self) -> Iterator[Metric]:
        total = self.report.total
        settings = self.server.shared.settings
        identity = ((version(), build(), REDIS_VERSION), 1)
        yield _family("info", "Always 1.", ["version", "build", "redis_version"], [identity])
        yield _single("start_time_seconds", "When the server started.", self.server.started)
        yield _single("memory_limit_bytes", "maxmemory; 0 is none.", settings.maxmemory)
        yield _single("max_clients", "maxclients.", settings.maxclients)
        stats = total.levels + total.counts
        for name, source, meaning in _SERVER:
            yield _single(name, meaning, stats[source])
        errors = [([code.decode(errors="backslashreplace")], n) for code, n in total.errors.items()]
        yield _family("errors_total", "Error replies, by their first word.", ["code"], errors)

    def _of_processes(self) -> Iterator[Metric]:
        report = self.report
        named = {process_name(number): stats for number, stats in report.processes.items()}
        processes = {"supervisor": report.supervisor, **named}.items()
        cpu = [([name], stats.cpu.total() / 1e6) for name, stats in processes]
        yield _family("process_cpu_seconds_total", "CPU time.", ["process"], cpu)
        resident = [([name], stats.levels["used_memory_rss"]) for name, stats in processes]
        yield _family("process_resident_bytes", "Resident memory.", ["process"], resident)
        states = [
            ((s.number, name), s.state == name) for s in report.shards for name in STATE_NAMES
        ]
        yield _family("worker_state", "1 for the present state.", ["worker", "state"], states)
        restarts = [([shard.number], shard.restarts) for shard in report.shards]
        yield _family("worker_restarts_total", "Times it was replaced.", ["worker"], restarts)
        keys = [([shard.number], report.keys_of(shard)) for shard in report.shards]
        yield _family("worker_keys", "Keys in its dbs.", ["worker"], keys)

    def _of_dbs(self) -> Iterator[Metric]:
        settings = self.server.shared.settings
        total = self.report.total
        rows = {
            (db, settings.db_name.get(db, ""), worker): total.db_levels[db] + total.db_counts[db]
            for db, worker in self.report.dbs.items()
        }.items()
        labels = ["db", "name", "worker"]
        for name, source, meaning in _DB:
            yield _family(name, meaning, labels, [(db, row[source]) for db, row in rows])
        seconds = [(db, row["usec"] / 1e6) for db, row in rows]
        yield _family("db_command_seconds_total", "Time spent on its clients.", labels, seconds)
        limits = [(db, settings.db_maxmemory.get(db[0], 0)) for db, _ in rows]
        yield _family("db_memory_limit_bytes", "db-maxmemory; 0 is none.", labels, limits)

    def _of_tenants(self) -> Iterator[Metric]:
        """A tenant has one set of series, however many dbs it has."""
        tenants = self.server.tenants.all()
        if not tenants:
            return
        placed = [((tenant.name, tenant.workers[0]), 1) for tenant in tenants]
        yield _family("tenant_info", "Always 1.", ["tenant", "worker"], placed)
        rows = [([tenant.name], self.report.tenant_row(tenant)) for tenant in tenants]
        seconds = [(name, row["cpu_usec"] / 1e6) for name, row in rows]
        yield _family("tenant_cpu_seconds_total", "Time spent on its clients.", ["tenant"], seconds)
        for series, source, meaning in _TENANT:
            yield _family(series, meaning, ["tenant"], [(name, row[source]) for name, row in rows])
        refusals = [
            ((tenant.name, limit.decode()), count)
            for tenant in tenants
            for limit, count in self.report.refusals_of(tenant.id).items()
        ]
        meaning = "Refusals by each limit that has made any."
        yield _family("tenant_limit_refusals_total", meaning, ["tenant", "limit"], refusals)

    def _of_replication(self) -> Iterator[Metric]:
        """The whole server has an empty `tenant`, which to Prometheus is no label."""
        streams = {scope.decode(): each for scope, each in self.report.streams.items()}
        rows = {tenant: stream.summary() for tenant, stream in streams.items()}.items()
        for name, source, meaning in _AS_MASTER:
            amounts = [([tenant], int(row.get(source, 0))) for tenant, row in rows]
            yield _family(name, meaning, ["tenant"], amounts)
        for name, source, meaning in _AS_REPLICA:
            amounts = [([tenant], int(row[source])) for tenant, row in rows if source in row]
            yield _family(name, meaning, ["tenant"], amounts)
        links = [(tenant, row["link"]) for tenant, row in rows if "link" in row]
        states = [((tenant, name), link == name) for tenant, link in links for name in LINK_STATES]
        yield _family("master_link_state", "1 for the present state.", ["tenant", "state"], states)
        offsets = [([tenant], stream.offset) for tenant, stream in streams.items()]
        yield _family("replication_offset_bytes", "The end of the stream.", ["tenant"], offsets)
        syncs = [([tenant], stream.syncs.get("full", 0)) for tenant, stream in streams.items()]
        yield _family("full_syncs_total", "Full syncs served to replicas.", ["tenant"], syncs)

    def _of_commands(self) -> Iterator[Metric]:
        total = self.report.total
        for name, source, meaning in [
            ("commands_total", "calls", "Commands run."),
            ("commands_failed_total", "failed_calls", "Commands that ran and gave an error."),
            ("commands_rejected_total", "rejected_calls", "Commands refused without running."),
        ]:
            rows = [([command.decode()], row[source]) for command, row in total.commands.items()]
            yield _family(name, meaning, ["command"], rows)
        durations = HistogramMetricFamily(
            "shardkv_command_duration_seconds", "Time to run a command.", labels=["command"]
        )
        for command, counts in total.histograms.items():
            buckets = [(str(bound / 1e6), count_within(counts, bound)) for bound in _BOUNDS]
            seconds = total.commands[command]["usec"] / 1e6
            durations.add_metric([command.decode()], [*buckets, ("+Inf", counts.total())], seconds)
        yield durations


def _of_persistence(fields: Mapping[str, int | str]) -> Iterator[Metric]:
    for name, source, meaning in _PERSISTENCE:
        value = fields.get(source, 0)
        yield _single(name, meaning, float(_STATUSES.get(value, value)))

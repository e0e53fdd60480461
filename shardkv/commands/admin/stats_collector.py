"""The statistics of the whole server or of one tenant, added up from a sample of each process."""

import secrets
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

from shardkv.commands.admin.per_namespace import PerNamespace, processes_of
from shardkv.commands.admin.replication_report import ReplicationReport
from shardkv.commands.admin.server import Server, ShardStatus
from shardkv.config.tenant import HOST, Tenant
from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.engine.procedures import SAMPLE_STATS
from shardkv.engine.shared_state import ROLES, STATS_EPOCH
from shardkv.engine.stats.sample import cpu_microseconds, resident_bytes, running_db

PATIENCE = 0.2  # Seconds, after which a worker that has not answered counts as busy.
# With no earlier sample to fall back on, a tenant would look empty. So its first waits longer.
_FIRST_PATIENCE = 5.0
_EMPTY_TENANT = 1024  # Bytes. Tools divide by `used_memory`, which in Redis is never 0.
_LEVELS = ("levels", "db_levels", "tenant_levels")
_BY_TENANT = ("tenant_counts", "tenant_levels", "refusals")


def _table() -> Any:
    return field(default_factory=lambda: defaultdict(Counter))


@dataclass
class StatsSample:
    """The statistics of one process, or the sum of several. What is missing reads as 0."""

    cpu: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)
    errors: Counter[bytes] = field(default_factory=Counter)
    commands: defaultdict[bytes, Counter[str]] = _table()  # noqa: RUF009
    histograms: defaultdict[bytes, Counter[int]] = _table()  # noqa: RUF009
    db_counts: defaultdict[int, Counter[str]] = _table()  # noqa: RUF009
    levels: Counter[str] = field(default_factory=Counter)
    db_levels: defaultdict[int, Counter[str]] = _table()  # noqa: RUF009
    # These are by the tenant's id.
    tenant_counts: defaultdict[int, Counter[str]] = _table()  # noqa: RUF009
    tenant_levels: defaultdict[int, Counter[str]] = _table()  # noqa: RUF009
    refusals: defaultdict[int, Counter[bytes]] = _table()  # noqa: RUF009

    def add(self, sample: dict[str, Any]) -> None:
        for name, own in vars(self).items():
            if isinstance(own, Counter):
                own.update(sample.get(name, {}))
            else:
                for key, row in sample.get(name, {}).items():
                    own[key].update(row)


@dataclass(frozen=True)
class Report:
    """A tenant's has its own db numbers, and only the processes that serve it."""

    total: StatsSample
    processes: dict[int, StatsSample]  # By process number. They have no rows of tenants.
    supervisor: StatsSample
    shards: list[ShardStatus]
    peak_memory: int
    peak_plain_size: int
    dbs: dict[int, int]  # The worker of each db that is in use or has settings of its own.
    replication: ReplicationReport = field(default_factory=ReplicationReport)  # Only INFO asks.
    # By scope. Only a report that was taken `by_tenant` has them.
    streams: dict[bytes, ReplicationReport] = field(default_factory=dict)

    def keys_of(self, shard: ShardStatus) -> int:
        return self.processes[shard.number].levels["keys"]

    def tenant_row(self, tenant: Tenant) -> dict[str, int]:
        """Only for a report that was taken `by_tenant`. What is missing reads as 0."""
        total = self.total
        row = defaultdict(int, total.tenant_counts.get(tenant.id, {}))
        row.update(total.tenant_levels.get(tenant.id, {}))
        row["maxmemory"] = tenant.number("maxmemory")
        row["refusals"] = sum(self.refusals_of(tenant.id).values())
        return row

    def refusals_of(self, tenant: int) -> dict[bytes, int]:
        return self.total.refusals.get(tenant, {})


class _RunningTime:
    """Adds the time of commands that are still running to the counters that will have it later.

    That time is an estimate, and a worker that dies never counts it. Where a counter would fall
    for either reason, the difference stays in it, since Prometheus takes a fall for a restart.
    """

    def __init__(self) -> None:
        self._shown: dict[int, int] = {}
        self._kept: Counter[int] = Counter()

    def add(self, running: Counter[int], table: defaultdict[int, Counter[str]], name: str) -> None:
        for key in running.keys() | self._shown.keys():
            amount = table[key][name] + running[key]
            self._kept[key] = max(self._kept[key], self._shown.get(key, 0) - amount)
            table[key][name] = self._shown[key] = amount + self._kept[key]


class StatsCollector:
    """The host has one, and so has each tenant that asks."""

    def __init__(self, server: Server) -> None:
        self.run_id = secrets.token_hex(20)
        self._server = server
        self._epoch = 0
        self._peak_memory = self._peak_plain_size = 0
        self._latest: dict[int, dict[str, Any]] = {}
        self._of_the_dead: defaultdict[int, StatsSample] = defaultdict(StatsSample)
        self._silent_since: dict[int, float] = {}  # By pid: when its unanswered requests began.
        self._db_time, self._tenant_time = _RunningTime(), _RunningTime()

    def note_memory(self, used: int, plain_size: int) -> None:
        self._peak_memory = max(self._peak_memory, used)
        self._peak_plain_size = max(self._peak_plain_size, plain_size)

    def reset(self) -> None:
        """Reset the counters of every namespace."""
        self._server.share(STATS_EPOCH, b"", self._shared_epoch() + 1)
        self._follow_epoch()

    async def take(self, tenant: Tenant | None = None, by_tenant: bool = False) -> Report:
        """Sample the processes. For one that does not answer in time, its last sample is used."""
        server = self._server
        asked_at = time.monotonic()
        for shard in self._shards_of(tenant):
            self._silent_since.setdefault(shard.pid, asked_at)
        is_first = tenant is not None and not self._latest.keys() >= set(tenant.workers)
        is_replicated = tenant is None or tenant.name.encode() in server.shared.topic(ROLES)
        replicator = [REPLICATOR_NUMBER] if is_replicated else []
        answers = await server.broadcast(
            SAMPLE_STATS,
            HOST if tenant is None else tenant.id,
            by_tenant,
            patience=_FIRST_PATIENCE if is_first else PATIENCE,
            on_answer=self._take_in,
            among={PROXY_NUMBER, *(each.number for each in self._shards_of(tenant)), *replicator},
        )
        streams = await server.replication.reports() if by_tenant else {}
        self._follow_epoch()
        shards = [
            replace(shard, state="busy")
            if shard.state == "ready" and shard.number not in answers
            else shard
            for shard in self._shards_of(tenant)
        ]
        by_tenant = by_tenant or tenant is not None
        supervisor = self._own_sample() if tenant is None else StatsSample()
        total = StatsSample()
        total.add(vars(supervisor))
        processes = {}
        pids = {PROXY_NUMBER: server.proxy_pid(), **{shard.number: shard.pid for shard in shards}}
        if is_replicated and REPLICATOR_NUMBER in self._latest:
            pids[REPLICATOR_NUMBER] = self._latest[REPLICATOR_NUMBER]["pid"]
        for number, pid in pids.items():
            self._retire_unless(number, pid)
            processes[number] = StatsSample()
            for sample in (vars(self._of_the_dead[number]), self._latest.get(number, {})):
                processes[number].add(sample | {name: {} for name in _BY_TENANT})
                if by_tenant:
                    total.add({name: sample.get(name, {}) for name in _BY_TENANT})
            total.add(vars(processes[number]))
        for number in {*self._latest, *self._of_the_dead} - pids.keys():
            if number >= 0 and tenant is None:  # A worker that has been retired.
                self._retire_unless(number, 0)
                gone = vars(self._of_the_dead[number])
                total.add(gone if by_tenant else gone | {name: {} for name in _BY_TENANT})
        self._add_running_time(total, dict(self._running(shards)), tenant, by_tenant)
        if tenant is None:
            dbs = self._dbs_of_note(total, shards)
        else:
            _as_whole_server(total, tenant)
            dbs = {db: tenant.workers[db] for db in sorted({*total.db_counts, *total.db_levels})}
        used = total.levels["used_memory"]
        self.note_memory(used, used + total.levels["net_saving"])
        peaks = (self._peak_memory, self._peak_plain_size)
        return Report(total, processes, supervisor, shards, *peaks, dbs, streams=streams)

    def _shards_of(self, tenant: Tenant | None) -> list[ShardStatus]:
        wanted = processes_of(tenant)
        return [each for each in self._server.shards() if wanted is None or each.number in wanted]

    def _own_sample(self) -> StatsSample:
        scripts = self._server.tenants.script_bytes()
        return StatsSample(
            cpu=Counter(cpu_microseconds()),
            levels=Counter(used_memory=scripts, used_memory_rss=resident_bytes()),
        )

    def _shared_epoch(self) -> int:
        epoch: int = self._server.shared.topic(STATS_EPOCH).get(b"", 0)
        return epoch

    def _follow_epoch(self) -> None:
        """Forget the counts from before the last CONFIG RESETSTAT."""
        if self._epoch == self._shared_epoch():
            return
        self._epoch = self._shared_epoch()
        self._peak_memory = self._peak_plain_size = 0
        self._latest = {number: _without_counts(old) for number, old in self._latest.items()}
        for number, old in self._of_the_dead.items():
            self._of_the_dead[number] = StatsSample(cpu=old.cpu)
        self._db_time, self._tenant_time = _RunningTime(), _RunningTime()

    def _take_in(self, number: int, sample: dict[str, Any]) -> None:
        self._follow_epoch()
        self._retire_unless(number, sample["pid"])
        self._silent_since.pop(sample["pid"], None)
        if sample["epoch"] != self._epoch:
            sample = _without_counts(sample)
        # A sample that has no rows of tenants leaves the last ones in place.
        self._latest[number] = self._latest.get(number, {}) | sample

    def _retire_unless(self, number: int, pid: int) -> None:
        """If the process has been replaced since its last sample, keep the dead one's counts."""
        if number in self._latest and self._latest[number]["pid"] != pid:
            last = self._latest.pop(number)
            self._silent_since.pop(last["pid"], None)
            self._of_the_dead[number].add(last | {name: {} for name in _LEVELS})

    def _running(self, shards: list[ShardStatus]) -> Iterator[tuple[int, int]]:
        """The server-wide db of each long command that is running, and its microseconds so far.

        A busy script's worker says so itself. One that does not answer has been in the command on
        its scoreboard since it was asked, near enough.
        """
        for shard in shards:
            db, microseconds = self._latest.get(shard.number, {}).get("running", (-1, 0))
            if shard.state == "busy" and shard.pid in self._silent_since:
                if db != running_db(shard.running):
                    db, microseconds = running_db(shard.running), 0
                microseconds += int((time.monotonic() - self._silent_since[shard.pid]) * 1e6)
            if db >= 0:
                yield db, microseconds

    def _add_running_time(
        self, total: StatsSample, running: dict[int, int], tenant: Tenant | None, by_tenant: bool
    ) -> None:
        of_dbs: Counter[int] = Counter()
        of_tenants: Counter[int] = Counter()
        for db, microseconds in running.items():
            candidates = self._server.tenants.all() if tenant is None else [tenant]
            owner = next((each for each in candidates if db in each.dbs), None)
            if owner is not None:
                of_tenants[owner.id] += microseconds
            if owner is tenant:
                of_dbs[db if owner is None else owner.dbs.index(db)] += microseconds
        self._db_time.add(of_dbs, total.db_counts, "usec")
        if by_tenant:
            self._tenant_time.add(of_tenants, total.tenant_counts, "cpu_usec")

    def _dbs_of_note(self, total: StatsSample, shards: list[ShardStatus]) -> dict[int, int]:
        settings = self._server.shared.settings
        configured = (
            settings.db_name,
            settings.db_shard,
            settings.db_maxmemory,
            settings.db_maxmemory_policy,
        )
        noted = set(total.db_counts).union(total.db_levels, *configured)
        for tenant in self._server.tenants.all():
            if tenant.dbs[0] < settings.databases:
                noted.difference_update(tenant.dbs)
        placed = [(db, shard.number) for shard in shards for db in shard.dbs if db in noted]
        return dict(sorted(placed))


def _as_whole_server(total: StatsSample, tenant: Tenant) -> None:
    """A tenant has no process of its own, so its share stands in for a process's figures."""
    used = max(total.levels["used_memory"], _EMPTY_TENANT)
    total.levels["used_memory"] = total.levels["used_memory_rss"] = used
    total.cpu["user"] = total.tenant_counts[tenant.id]["cpu_usec"]


def _without_counts(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: sample[name] for name in ("pid", "cpu", *_LEVELS) if name in sample}


collector_of = PerNamespace(StatsCollector)


async def report_for(server: Server, tenant: Tenant | None, by_tenant: bool = False) -> Report:
    """With `by_tenant`, the host's report has a row for each tenant."""
    return await collector_of(server, tenant).take(tenant, by_tenant)

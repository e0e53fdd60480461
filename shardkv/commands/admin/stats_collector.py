"""The whole server's statistics, added up from a sample of each process."""

import secrets
from collections import Counter, defaultdict
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from shardkv.commands.admin.server import Server, ShardStatus
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.procedures import SAMPLE_STATS
from shardkv.engine.shared_state import STATS_EPOCH
from shardkv.engine.stats.sample import cpu_microseconds, resident_bytes

PATIENCE = 0.2  # Seconds, after which a worker that has not answered counts as busy.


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

    def add(self, sample: dict[str, Any]) -> None:
        for name, own in vars(self).items():
            if isinstance(own, Counter):
                own.update(sample.get(name, {}))
            else:
                for key, row in sample.get(name, {}).items():
                    own[key].update(row)

    def over_dbs(self, name: str) -> int:
        return sum(row[name] for row in (*self.db_counts.values(), *self.db_levels.values()))


@dataclass(frozen=True)
class Report:
    total: StatsSample
    processes: dict[int, StatsSample]  # By process number.
    supervisor: StatsSample
    shards: list[ShardStatus]
    peak_memory: int
    dbs: dict[int, int]  # The worker of each db that is in use or has settings of its own.

    def keys_of(self, shard: ShardStatus) -> int:
        return self.processes[shard.number].over_dbs("keys")


class StatsCollector:
    def __init__(self, server: Server) -> None:
        self.run_id = secrets.token_hex(20)
        self._server = server
        self._epoch = 0
        self._peak_memory = 0
        self._latest: dict[int, dict[str, Any]] = {}
        self._of_the_dead: defaultdict[int, StatsSample] = defaultdict(StatsSample)

    def note_memory(self, used: int) -> None:
        self._peak_memory = max(self._peak_memory, used)

    def reset(self) -> None:
        self._epoch += 1
        self._server.share(STATS_EPOCH, b"", self._epoch)
        self._peak_memory = 0
        self._latest = {number: _without_counts(old) for number, old in self._latest.items()}
        for number, old in self._of_the_dead.items():
            self._of_the_dead[number] = StatsSample(cpu=old.cpu)

    async def take(self) -> Report:
        """Sample every process. For one that does not answer in time, its last sample is used."""
        server = self._server
        answers = await server.broadcast(SAMPLE_STATS, patience=PATIENCE, on_answer=self._take_in)
        shards = server.shards()
        pids = {PROXY_NUMBER: server.proxy_pid(), **{shard.number: shard.pid for shard in shards}}
        supervisor = StatsSample(
            cpu=Counter(cpu_microseconds()),
            levels=Counter(
                used_memory=server.tenants.script_bytes(), used_memory_rss=resident_bytes()
            ),
        )
        total = StatsSample()
        total.add(vars(supervisor))
        processes = {}
        for number, pid in pids.items():
            processes[number] = self._sample_of(number, pid)
            total.add(vars(processes[number]))
        self.note_memory(total.levels["used_memory"])
        shards = [
            replace(shard, state="busy")
            if shard.state == "ready" and shard.number not in answers
            else shard
            for shard in shards
        ]
        dbs = self._dbs_of_note(total, shards)
        return Report(total, processes, supervisor, shards, self._peak_memory, dbs)

    def _take_in(self, number: int, sample: dict[str, Any]) -> None:
        self._retire_unless(number, sample["pid"])
        is_current = sample["epoch"] == self._epoch
        self._latest[number] = sample if is_current else _without_counts(sample)

    def _retire_unless(self, number: int, pid: int) -> None:
        """If the process has been replaced since its last sample, keep the dead one's counts."""
        if number in self._latest and self._latest[number]["pid"] != pid:
            last = self._latest.pop(number)
            self._of_the_dead[number].add(last | {"levels": {}, "db_levels": {}})

    def _sample_of(self, number: int, pid: int) -> StatsSample:
        self._retire_unless(number, pid)
        total = StatsSample()
        total.add(vars(self._of_the_dead[number]))
        total.add(self._latest.get(number, {}))
        return total

    def _dbs_of_note(self, total: StatsSample, shards: list[ShardStatus]) -> dict[int, int]:
        settings = self._server.shared.settings
        configured = (
            settings.db_name,
            settings.db_shard,
            settings.db_maxmemory,
            settings.db_maxmemory_policy,
        )
        noted = set(total.db_counts).union(total.db_levels, *configured)
        placed = [(db, shard.number) for shard in shards for db in shard.dbs if db in noted]
        return dict(sorted(placed))


def _without_counts(sample: dict[str, Any]) -> dict[str, Any]:
    return {name: sample[name] for name in ("pid", "cpu", "levels", "db_levels")}


@cache
def collector_of(server: Server) -> StatsCollector:
    return StatsCollector(server)

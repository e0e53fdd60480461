"""How many workers run, and which of them owns each db."""

import math
import os
from pathlib import Path

from shardkv.config.kinds import MAX_WORKERS
from shardkv.config.settings import Settings
from shardkv.config.tenant_options import OWN


def worker_count(settings: Settings) -> int:
    """Of those that are shared."""
    wanted = settings.workers or max(usable_cores(), 2, highest_pin(settings) + 1)
    return min(wanted, settings.databases, MAX_WORKERS)


def highest_pin(settings: Settings) -> int:
    return max((int(pin) for pin in settings.db_shard.values() if pin != OWN), default=0)


def placement(settings: Settings) -> list[int]:
    """The worker of each db in a new directory, before those that have their own get it."""
    workers = worker_count(settings)
    pins = {db: int(pin) for db, pin in settings.db_shard.items() if pin != OWN}
    return [pins.get(db, db % workers) for db in range(settings.databases)]


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its cgroups' CPU quota if that is less."""
    cores = len(os.sched_getaffinity(0))
    mount = root / "sys/fs/cgroup"
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        # The quotas of parent cgroups apply too, and in a container the process's own cgroup may be
        # mounted as the root. So check every level.
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            cores = min(cores, _quota(mount / controllers / level) or cores)
    return cores


def _quota(group: Path) -> int:
    version_1 = _read(group / "cpu.cfs_quota_us") + " " + _read(group / "cpu.cfs_period_us")
    match (_read(group / "cpu.max") or version_1).split():
        case [quota, period] if quota.isdigit():
            return math.ceil(int(quota) / int(period))
    return 0


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes())
    except OSError:
        return ""

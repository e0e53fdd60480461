import pytest

from shardkv.config.placement import placement, usable_cores, worker_count
from shardkv.config.settings import Settings


def test_dbs_take_turns_unless_pinned():
    assert placement(Settings(workers=3, databases=5, db_shard={3: "2"})) == [0, 1, 2, 2, 1]


@pytest.mark.parametrize(
    ("cores", "settings", "workers"),
    [
        (1, Settings(), 2),
        (6, Settings(), 6),
        (64, Settings(), 16),
        (8, Settings(workers=1), 1),
        (8, Settings(workers=4, databases=1), 1),
        (2, Settings(db_shard={0: "4"}), 5),
    ],
)
def test_worker_count(cores, settings, workers, monkeypatch):
    monkeypatch.setattr("shardkv.config.placement.usable_cores", lambda: cores)
    assert worker_count(settings) == workers


@pytest.mark.parametrize(
    ("membership", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 3),
        ("0::/a/b", {"a/cpu.max": "400000 100000", "a/b/cpu.max": "600000 100000"}, 4),
        ("3:cpu:/docker/x", {"cpu/cpu.cfs_quota_us": "500", "cpu/cpu.cfs_period_us": "100"}, 5),
        ("3:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100"}, 8),
    ],
)
def test_cpu_quota(membership, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: set(range(8)))
    tree = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in {**tree, "proc/self/cgroup": membership}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores

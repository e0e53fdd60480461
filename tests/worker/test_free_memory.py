import math

import pytest

from shardkv.runtime.free_memory import free_memory

MEMINFO = {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"}
V2, V1 = "sys/fs/cgroup/", "sys/fs/cgroup/memory/"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, math.inf),
        (MEMINFO, 8000 * 1024),
        (
            MEMINFO
            | {
                "proc/self/cgroup": "0::/slice/unit\n",
                V2 + "slice/unit/memory.max": "max\n",
                V2 + "slice/unit/memory.current": "100\n",
                V2 + "slice/memory.max": "5000\n",
                V2 + "slice/memory.current": "4000\n",
                V2 + "slice/memory.stat": "anon 3000\nactive_file 200\ninactive_file 30\n",
            },
            1230,
        ),
        (
            MEMINFO
            | {
                "proc/self/cgroup": "5:cpu:/a\n4:memory:/docker/a\n",
                V1 + "memory.limit_in_bytes": "5000\n",
                V1 + "memory.usage_in_bytes": "4000\n",
                V1 + "memory.stat": "inactive_file 7\ntotal_inactive_file 30\n",
            },
            1030,
        ),
    ],
)
def test_the_tightest_limit_counts(tmp_path, files, expected):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_memory(tmp_path) == expected

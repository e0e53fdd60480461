"""How much more memory the server can take before the kernel starts to kill."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

# For each version of cgroups: the files of the limit and of the use, and the line of memory.stat
# that gives the page cache, which the kernel would drop first.
_VERSION_1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", r"total_(?:in)?active_file")
_VERSION_2 = ("memory.max", "memory.current", r"(?:in)?active_file")


def free_memory(root: Path = Path("/")) -> float:
    """The least that the machine or any of this process's cgroups has left, in bytes."""
    found = re.search(r"MemAvailable: +(\d+) kB", _read(root / "proc/meminfo"))
    return min([int(found[1]) * 1024 if found else math.inf, *_left_in_cgroups(root)])


def _left_in_cgroups(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        limit_file, use_file, cache = _VERSION_1 if controllers else _VERSION_2
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):  # In a container, its own may be mounted as the root.
            folder = root / "sys/fs/cgroup" / controllers / level
            limit, use = _read(folder / limit_file).strip(), _read(folder / use_file).strip()
            if limit.isdigit() and use.isdigit():
                cached = re.findall(
                    rf"^{cache} (\d+)$", _read(folder / "memory.stat"), re.MULTILINE
                )
                yield int(limit) - int(use) + sum(map(int, cached))


def _read(path: Path) -> str:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace")
    return ""

"""The servers that are compared, and what all their processes cost."""

import contextlib
import shutil
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from support.processes import SHARDKV, ServerProcess

SAME_SETTINGS = ("--save", "", "--appendonly", "no")


class Measured(ServerProcess):
    def pids(self):
        pid = self.process.pid
        with contextlib.suppress(OSError):
            return [pid, *map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split())]
        return [pid]

    def cpu_seconds(self):
        threads = [path for pid in self.pids() for path in Path(f"/proc/{pid}/task").iterdir()]
        return sum(int(_read(thread / "schedstat").split()[0]) for thread in threads) / 1e9

    def memory_by_process(self):
        """Proportional set sizes, so that pages shared with a forked child count once."""
        rollups = [_read(Path(f"/proc/{pid}/smaps_rollup")).split() for pid in self.pids()]
        return [int(words[words.index("Pss:") + 1]) * 1024 for words in rollups if "Pss:" in words]

    def memory(self):
        return sum(self.memory_by_process())


def _read(path):
    try:
        return path.read_text()
    except OSError:
        return "0"  # it has just ended


@dataclass(frozen=True)
class Contender:
    name: str
    program: tuple

    @contextlib.contextmanager
    def running(self, *flags):
        with tempfile.TemporaryDirectory(prefix="shardkv-benchmark-") as folder:
            server = Measured(self.program, Path(folder, "data"), *SAME_SETTINGS, *flags)
            try:
                yield server.start()
            finally:
                server.kill()


def find_contenders(workers, with_valkey):
    """shardkv first, then Redis, then Valkey if it is installed."""
    if not shutil.which("redis-server") or not shutil.which("redis-benchmark"):
        raise SystemExit("redis-server and redis-benchmark must be on PATH")
    found = [Contender("shardkv", (*SHARDKV, "--workers", str(workers)))]
    for name in ("Redis", "Valkey")[: 1 + with_valkey]:
        if program := shutil.which(f"{name.lower()}-server"):
            banner = subprocess.check_output([program, "--version"], text=True)
            version = banner.split(" v=")[1].split()[0]
            found.append(Contender(f"{name} {version}", (program,)))
    return found

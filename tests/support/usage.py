"""What a running server's processes hold and use, as /proc shows it."""

import contextlib
import os
import signal
from pathlib import Path

from support.processes import wait_until

MB = 1 << 20


def pids(server):
    """The supervisor's, then its children's."""
    tasks = Path(f"/proc/{server.process.pid}/task").iterdir()
    children = [int(pid) for task in tasks for pid in (task / "children").read_text().split()]
    return [server.process.pid, *children]


def descriptors(server):
    return sum(len(os.listdir(f"/proc/{pid}/fd")) for pid in pids(server))


def cpu_seconds(server):
    ticks = sum(int(field) for pid in pids(server) for field in _stat(pid)[11:13])
    return ticks / os.sysconf("SC_CLK_TCK")


def resident(server):
    pages = [int(Path(f"/proc/{pid}/statm").read_text().split()[1]) for pid in pids(server)]
    return sum(pages) * os.sysconf("SC_PAGE_SIZE")


def is_running(pid):
    try:
        return _stat(pid)[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


class Peak:
    """From now on, how far each process's resident memory has ever risen, summed."""

    def __init__(self, server, only=None):
        self._pids = only or pids(server)
        for pid in self._pids:
            Path(f"/proc/{pid}/clear_refs").write_text("5")
        self._start = self._high_water()

    def growth(self):
        return self._high_water() - self._start

    def _high_water(self):
        statuses = [Path(f"/proc/{pid}/status").read_text() for pid in self._pids]
        return sum(int(status.split("VmHWM:")[1].split()[0]) for status in statuses) * 1024


@contextlib.contextmanager
def stopped(pid):
    os.kill(pid, signal.SIGSTOP)
    try:
        wait_until(lambda: _stat(pid)[0] == "T")
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


def _stat(pid):
    """From the state onwards."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()

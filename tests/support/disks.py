"""Data directories, and the disks and processes behind them."""

import json
import os
import resource
import shutil
import signal
from pathlib import Path

from shardkv_supervisor.persistence.manifest import Manifest
from support.datasets import FIXTURES
from support.processes import wait_until

SAMPLE = FIXTURES / "shardkv-format-1"


def copy_sample(directory):
    shutil.copytree(SAMPLE, directory, dirs_exist_ok=True)
    return directory


def files_in(directory):
    return {name: (directory / name).read_bytes() for name in _names_in(directory)}


def _names_in(directory):
    paths = [path for path in directory.rglob("*") if path.is_file() and path.name != "lock"]
    return {str(path.relative_to(directory)) for path in paths}


def manifest_of(directory):
    return Manifest.decode((directory / "manifest").read_bytes())


def stray_files(directory):
    """A running server has some for a moment, whenever it replaces its manifest."""
    manifest = manifest_of(directory)
    named = {f"shard-{n}/{name}" for n in range(manifest.workers) for name in manifest.names(n)}
    return _names_in(directory) - named - {"manifest", *manifest.published}


def edit(path, change):
    path.write_bytes(change(path.read_bytes()))


def info(wire, section="persistence"):
    lines = wire("INFO", section).decode().splitlines()
    fields = dict(line.split(":", 1) for line in lines if ":" in line)
    return {name: int(value) if value.isdigit() else value for name, value in fields.items()}


def shard_info(wire, number):
    return dict(pair.split("=") for pair in info(wire, "shards")[f"shard{number}"].split(","))


def wait_for_jobs(wire):
    signs = ["rdb_bgsave_in_progress", "aof_rewrite_in_progress", "aof_rewrite_scheduled"]
    wait_until(lambda: not any(map(info(wire).get, signs)))


def kill_worker(wire, number):
    """`wire` must be on another worker's db. Gives the count of restarts before."""
    shard = shard_info(wire, number)
    os.kill(int(shard["pid"]), signal.SIGKILL)
    return int(shard["restarts"])


def wait_for_worker(wire, number, restarts=0):
    def is_back():
        shard = shard_info(wire, number)
        return shard["state"] == "ready" and int(shard["restarts"]) > restarts

    wait_until(is_back)
    wait_until(lambda: not info(wire)["loading"])


def living_processes(server):
    """Those of the server's session, which began with the supervisor."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/stat"):
        try:
            state, _, _, session = path.read_bytes().rpartition(b")")[2].split()[:4]
        except OSError:
            continue
        if int(session) == server.process.pid and state != b"Z":
            pids.append(int(path.parent.name))
    return pids


def limit_file_size(wire, number, size=resource.RLIM_INFINITY):
    pid = int(shard_info(wire, number)["pid"])
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


class WatchedDisk:
    """Starts a server with disk_hook/ on Python's path."""

    def __init__(self, server):
        self._server = server
        self._control = server.directory.with_name(server.directory.name + "-control")
        self._control.mkdir()

    def start(self, *flags):
        paths = [str(Path(__file__).with_name("disk_hook")), os.environ.get("PYTHONPATH")]
        variables = {
            "PYTHONPATH": os.pathsep.join(filter(None, paths)),
            "WATCHED_DATA": str(self._server.directory.resolve()),
            "WATCHED_CONTROL": str(self._control),
        }
        return self._server.start(*flags, env=os.environ | variables)

    def order(self, fault):
        (self._control / fault).mkdir()

    def note(self, **event):
        with (self._control / "events").open("a") as events:
            events.write(json.dumps(event) + "\n")

    def note_present_files(self):
        """They count as synced, and as promised."""
        root = self._server.directory
        names = {}
        for folder in [root, *filter(Path.is_dir, root.iterdir())]:
            entries = names[str(folder.relative_to(root))] = {}
            for path in folder.iterdir():
                entries[path.name] = inode = None if path.is_dir() else path.stat().st_ino
                if inode is not None:
                    os.link(path, self._control / f"inode-{inode}")
                    self.note(inode=inode, content=path.read_bytes().hex())
        for folder, entries in names.items():
            self.note(folder=folder, entries=entries)
        self.note(names=names, promised=1)

    def events(self):
        lines = (self._control / "events").read_text().split("\n")[:-1]
        return [json.loads(line) for line in lines]

    def syncs_of(self, name):
        return sum(event.get("synced", "").startswith(name) for event in self.events())

"""What a power cut would leave of the data directory.

The files are real, but are never really synced. A sync instead records a file's bytes, or a
directory's names, as durable.
"""

import os
import shutil
import stat
from os import open as real_open
from pathlib import Path

from simulation.kernel import kernel


class Disk:
    def __init__(self):
        self.is_full = False  # for logs; files that Python buffers are written as ever
        self._contents = {}  # by inode: a file's synced bytes
        self._names = {}  # by inode: a directory's synced entries, from name to inode
        self._pinned = {}  # by inode: a descriptor, which keeps the number from being used again

    def sync(self, fd):
        inode = self._pin(f"/proc/self/fd/{fd if isinstance(fd, int) else fd.fileno()}")
        # Only what was written before the call is promised to be durable after it.
        if self._is_directory(inode):
            durable, synced = self._names, self._entries(inode)
        else:
            durable, synced = self._contents, self._path(inode).read_bytes()
        ticket = kernel.now
        kernel.call("sync")
        kernel.sleep(kernel.between(0.00005, 0.005))
        if ticket >= durable.get(inode, (0, None))[0]:
            durable[inode] = ticket, synced

    def cut_power(self, root):
        """Replace the tree with one that the disk might hold now. No process may be alive."""
        survivor = self._survivor(self._pin(root))
        shutil.rmtree(root)
        self._restore(root, survivor)

    def _survivor(self, inode):
        """A directory has its synced names or its present ones. A file may have a torn tail."""
        if self._is_directory(inode):
            _, synced = self._names.get(inode, (0, {}))
            entries = kernel.random.choice([synced, self._entries(inode)])
            return {name: self._survivor(entry) for name, entry in entries.items()}
        _, synced = self._contents.get(inode, (0, b""))
        present = self._path(inode).read_bytes()
        if not present.startswith(synced):
            return kernel.random.choice([synced, present])
        torn = present[: kernel.random.randint(len(synced), len(present))]
        return kernel.random.choice([synced, torn, present])

    def _restore(self, path, survivor):
        if isinstance(survivor, bytes):
            path.write_bytes(survivor)
            self._contents[self._pin(path)] = 0, survivor
            return
        path.mkdir()
        for name, entry in survivor.items():
            self._restore(path / name, entry)
        inode = self._pin(path)
        self._names[inode] = 0, self._entries(inode)

    def _entries(self, inode):
        return {path.name: self._pin(path) for path in sorted(self._path(inode).iterdir())}

    def _pin(self, path):
        inode = os.stat(path).st_ino
        if inode not in self._pinned:
            self._pinned[inode] = real_open(path, os.O_RDONLY)
        return inode

    def _path(self, inode):
        return Path(f"/proc/self/fd/{self._pinned[inode]}")

    def _is_directory(self, inode):
        return stat.S_ISDIR(os.fstat(self._pinned[inode]).st_mode)


disk = Disk()

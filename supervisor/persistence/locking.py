"""Keeping two servers out of one data directory."""

import errno
import fcntl
import os
import time
from pathlib import Path

_PATIENCE = 2.0  # The children of a server that was just killed take a moment to exit.
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP, errno.EINVAL, errno.EBADF)


class DirectoryLock:
    """It locks both the file `lock`, for other NFS clients, and the directory, for 0.2.0.

    Children inherit `fd`, so that no writer of an earlier server is left once the lock is free.
    Its number stays the same whether or not the lock is held.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._unlocked = os.open(os.devnull, os.O_RDONLY)
        self.fd = os.dup(self._unlocked)
        self._directory_fd = os.dup(self._unlocked)

    def acquire(self, as_found: bool) -> None:
        """Raises BlockingIOError if another server has it. With `as_found`, no file is created."""
        folder, file = self._path, self._path / "lock"
        # A server that cannot write takes a shared lock. On NFS, an exclusive one needs a writable
        # descriptor.
        shared = as_found and not os.access(folder, os.W_OK)
        kind = fcntl.LOCK_SH if shared else fcntl.LOCK_EX
        locked = _lock(self._directory_fd, folder, os.O_RDONLY | os.O_DIRECTORY, kind)
        if not as_found or file.exists():
            flags = os.O_RDONLY if shared else os.O_RDWR | os.O_CREAT
            if _lock(self.fd, file, flags, kind):
                return
        if not locked and not shared:
            raise OSError(errno.ENOLCK, "its file system has no locks", folder)
        os.dup2(self._directory_fd, self.fd, inheritable=False)

    def release(self) -> None:
        for fd in (self.fd, self._directory_fd):
            os.dup2(self._unlocked, fd, inheritable=False)

    def close(self) -> None:
        for fd in (self.fd, self._directory_fd, self._unlocked):
            os.close(fd)


def _lock(fd: int, path: Path, flags: int, kind: int) -> bool:
    """Open `path` as `fd`, and lock it. Returns False if its file system has no locks."""
    opened = os.open(path, flags, 0o644)
    os.dup2(opened, fd, inheritable=False)
    os.close(opened)
    deadline = time.monotonic() + _PATIENCE
    while True:
        try:
            fcntl.flock(fd, kind | fcntl.LOCK_NB)
            return True
        except BlockingIOError:
            if time.monotonic() > deadline:
                cause = "it is in use by another shardkv"
                raise BlockingIOError(errno.EAGAIN, cause, path) from None
            time.sleep(0.02)
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                raise
            return False

"""Room on the disk for the log.

A write that turns out not to fit can be taken back only by loading the log again, so it is far
better refused beforehand. The log therefore keeps some of the disk reserved past its end.
"""

import ctypes
import errno
import os
import time

from shardkv.persistence.files import lack_of_room

LEAST_ROOM = 64 << 10
_WANTED_ROOM = 4 << 20
_KEEP_SIZE = 1  # FALLOC_FL_KEEP_SIZE
_FIRST_REST = 0.25
# After so long, writes that need less room than the failed one are let in again.
_MEMORY_SECONDS = 60

_fallocate = ctypes.CDLL(None, use_errno=True).fallocate
_fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_int64, ctypes.c_int64]


def reserve(fd: int, size: int) -> int:
    """Reserve room past a file's end, and say how much. Raises OSError if the disk is full."""
    for room in (_WANTED_ROOM, LEAST_ROOM):
        if _fallocate(fd, _KEEP_SIZE, size, room) == 0:
            return room
        code = ctypes.get_errno()
        if code not in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            # This file system cannot reserve, so only a write can find it full.
            return _WANTED_ROOM
    raise OSError(code, os.strerror(code))


class Shortage:
    """The state after a batch could not be logged. Writes are refused while `cause` is set."""

    def __init__(self) -> None:
        self.cause = ""
        self._size = 0
        self._since = -float(_MEMORY_SECONDS)
        self._rest = 0.0

    def begin(self, cause: str, size: int) -> None:
        """Refuse writes for a while, even if probes find room.

        That time doubles with each relapse, in case the disk fails for a reason that no probe
        shows.
        """
        now = time.monotonic()
        is_relapse = now - self._since < 2 * _MEMORY_SECONDS
        self._rest = min(max(2 * self._rest * is_relapse, _FIRST_REST), _MEMORY_SECONDS)
        self.cause, self._size, self._since = cause, size, now

    def review(self, path: str, log_size: int) -> None:
        age = time.monotonic() - self._since
        if age >= self._rest:
            needed = LEAST_ROOM + (self._size if age < _MEMORY_SECONDS else 0)
            self.cause = lack_of_room(path, log_size, needed)

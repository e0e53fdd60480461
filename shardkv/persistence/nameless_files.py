"""Files with no name, which no crash can leave behind. They are on disk or in memory."""

import contextlib
import ctypes
import os
import re
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from shardkv.formats.source import Source

_CLOSE_ON_EXEC = 1


def file_on_disk(directory: str | os.PathLike[str]) -> BinaryIO:
    os.makedirs(directory, 0o700, exist_ok=True)
    return tempfile.TemporaryFile(dir=directory)


def file_in_memory() -> BinaryIO:
    # conda-forge's Python has no os.memfd_create.
    fd = ctypes.CDLL(None, use_errno=True).memfd_create(b"shardkv", _CLOSE_ON_EXEC)
    if fd < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return open(fd, "r+b")


def nameless_file(directory: str, off_disk: bool) -> tuple[BinaryIO, int]:
    """A file, and the bytes that it may take. It is in memory if the directory cannot have it."""
    if not off_disk:
        with contextlib.suppress(OSError):
            return file_on_disk(directory), room_on_disk(directory)
    return file_in_memory(), room_in_memory()


def room_on_disk(directory: str | os.PathLike[str]) -> int:
    """One file may take half of what is free, so that several together cannot take it all."""
    return shutil.disk_usage(directory).free // 2


def room_in_memory() -> int:
    found = re.search(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    assert found is not None
    return int(found[1]) * 1024 // 2


def source_of_descriptor(fd: int) -> Source:
    """It keeps an offset of its own, since other processes may be reading the same open file."""
    offset = 0

    def read(size: int) -> bytes:
        nonlocal offset
        data = os.pread(fd, size, offset)
        offset += len(data)
        return data

    return Source(read, os.fstat(fd).st_size)

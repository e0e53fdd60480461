"""Making and syncing data files."""

import errno
import os
import tempfile
from typing import BinaryIO

from shardkv.protocol.errors import ReplyError


class FileError(Exception):
    """Its text names a file and what is wrong with it."""


def describe(failure: Exception) -> str:
    if isinstance(failure, OSError):
        return f"{failure.filename or 'a data file'}: {failure.strerror}"
    return os.fsdecode(failure.text) if isinstance(failure, ReplyError) else str(failure)


def create_private(path: str | os.PathLike[str]) -> BinaryIO:
    return open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600))


def lack_of_room(path: str, size: int, more: int) -> str:
    """Why a file could not grow by so much, as a nameless file beside it finds out."""
    try:
        with tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(path)) as probe:
            os.posix_fallocate(probe.fileno(), size, more)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return str(error.strerror)
    return ""


def sync_path(path: str | os.PathLike[str]) -> None:
    """Of a file or a directory."""
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)

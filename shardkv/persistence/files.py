"""Making and syncing data files."""

import contextlib
import errno
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import BinaryIO, Literal

from shardkv.formats.errors import Fault
from shardkv.persistence.kept_files import making_room
from shardkv.protocol.errors import FileReplyError, ReplyError

OUT_OF_MEMORY = "ran out of memory"
# A long file is synced after this many bytes, since one large sync at its end would delay the logs'
# syncs.
SYNC_SIZE = 32 << 20
_FAULTS: dict[int | None, Fault] = {
    errno.ENOMEM: Fault.MEMORY,
    errno.EMFILE: Fault.DESCRIPTORS,
    errno.ENFILE: Fault.DESCRIPTORS,
}


class FileError(Exception):
    """Its text names a file and what is wrong with it. `offset` is how far it had been read."""

    def __init__(
        self, text: str, kind: Fault = Fault.SYSTEM, path: str = "", offset: int = 0
    ) -> None:
        super().__init__(text)
        self.kind = kind
        self.path = path
        self.offset = offset

    def details(self) -> tuple[str, bytes, int]:
        """The fields that are sent with its text from a worker to the supervisor."""
        return self.kind.value, os.fsencode(self.path), self.offset


class DamageError(FileError):
    """The fault is in the file itself. A lack of memory, descriptors or rights is never this."""


def as_file_error(failure: OSError | FileError | ReplyError) -> FileError:
    if isinstance(failure, FileError):
        return failure
    if isinstance(failure, FileReplyError):
        kind, path, offset = failure.details
        return FileError(describe(failure), Fault(kind), os.fsdecode(path), offset)
    if isinstance(failure, OSError):
        return FileError(describe(failure), fault_of(failure), str(failure.filename or ""))
    return FileError(describe(failure))


def fault_of(error: OSError) -> Fault:
    return _FAULTS.get(error.errno, Fault.SYSTEM)


def describe(failure: Exception) -> str:
    if isinstance(failure, OSError):
        return f"{failure.filename or 'a data file'}: {failure.strerror}"
    return os.fsdecode(failure.text) if isinstance(failure, ReplyError) else str(failure)


@contextlib.contextmanager
def naming(path: str | os.PathLike[str]) -> Iterator[None]:
    """Put the file's name into the errors of calls that know only its descriptor."""
    try:
        yield
    except OSError as error:
        error.filename = error.filename or os.fspath(path)
        raise


def create_private(path: str | os.PathLike[str], mode: Literal["wb", "ab"] = "wb") -> BinaryIO:
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))


def lack_of_room(path: str, size: int, more: int) -> str:
    """Why a file of `size` could not grow by `more`, if so. A nameless file beside it tries."""

    def probe() -> None:
        with tempfile.TemporaryFile(buffering=0, dir=os.path.dirname(path)) as file:
            os.posix_fallocate(file.fileno(), size, more)

    try:
        making_room(path, probe, more)
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return str(error.strerror)
    return ""


def sync_path(path: str | os.PathLike[str]) -> None:
    """Sync a file or a directory."""
    fd = os.open(path, os.O_RDONLY)
    try:
        with naming(path):
            os.fsync(fd)
    except OSError as error:
        # Some network and FUSE file systems cannot sync a directory, and say so in these ways.
        unsupported = error.errno in (errno.EINVAL, errno.EBADF, errno.ENOTSUP, errno.ENOSYS)
        if not (unsupported and stat.S_ISDIR(os.fstat(fd).st_mode)):
            raise
    finally:
        os.close(fd)

"""The folder of older bases and logs, which gives way to anything else that needs the disk.

It has a folder `UNTIL-SHARD` for each kept segment. Any process may delete those at any time, so
a worker whose log meets a full disk makes room by itself, and asks nobody.
"""

import contextlib
import errno
import logging
import os
import re
import shutil
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

Result = TypeVar("Result")

HISTORY = "history"

_log = logging.getLogger("shardkv")
# `dir` may be shared, and a folder of someone else's, such as history/2026-03, must never match.
_FOLDER = re.compile(r"\d{13}-\d{1,3}")


def kept_folders(directory: Path) -> list[Path]:
    """Those in a data directory, oldest first."""
    try:
        names = [name for name in os.listdir(directory / HISTORY) if _FOLDER.fullmatch(name)]
    except OSError:
        return []
    return [directory / HISTORY / name for name in sorted(names)]


def remove_folder(folder: Path) -> bool:
    """Returns whether it is gone."""
    with contextlib.suppress(OSError):
        for path in list(folder.iterdir()):
            with contextlib.suppress(FileNotFoundError), path.open("r+b") as file:
                path.unlink()
                # A restore that is reading the file must not keep its space in use.
                if not os.fstat(file.fileno()).st_nlink:
                    file.truncate(0)
        folder.rmdir()
    return not folder.exists()


def give_up_oldest(directory: Path) -> bool:
    """Returns False if there is nothing to give up."""
    for folder in kept_folders(directory):
        if remove_folder(folder):
            _log.warning("the disk is short of space, so %s is given up", folder)
            return True
    return False


def made_room(error: OSError, path: str, needed: int = 0) -> bool:
    """After a failure to write that data file: whether history has made way for another try.

    Nothing is given up for `needed` bytes that would not fit even without any history.
    """
    folder = Path(path).parent
    directory = folder if (folder / "lock").exists() else folder.parent
    if error.errno not in (errno.ENOSPC, errno.EDQUOT):
        return False
    with contextlib.suppress(OSError):
        if needed and shutil.disk_usage(directory).free + _size_of_all(directory) < needed:
            return False
    return give_up_oldest(directory)


def making_room(path: str, write: Callable[[], Result], needed: int = 0) -> Result:
    """Call `write` again for as long as it fails for lack of the space that history takes."""
    while True:
        try:
            return write()
        except OSError as error:
            if not made_room(error, path, needed):
                raise


def append_making_room(fd: int, data: bytes, path: str) -> None:
    """Write all of `data`. Nothing is given up for a backup, whose file has no path."""
    rest = memoryview(data)
    while rest:
        write = partial(os.write, fd, rest)
        rest = rest[making_room(path, write) if path else write() :]


def _size_of_all(directory: Path) -> int:
    return sum(path.stat().st_size for each in kept_folders(directory) for path in each.iterdir())

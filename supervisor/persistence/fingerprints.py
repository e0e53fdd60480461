"""Recognising a file by its content, since copying a directory changes its inodes and times."""

import os
import zlib
from pathlib import Path

import trio

_BLOCK = 1 << 20


class Fingerprint:
    """A size and a CRC-32. It cannot be RDB's CRC-64, which is zero for every whole RDB file."""

    def __init__(self) -> None:
        self.size = 0
        self._crc = 0

    def add(self, data: bytes) -> None:
        self.size += len(data)
        self._crc = zlib.crc32(data, self._crc)

    def __str__(self) -> str:
        return f"{self.size}-{self._crc:08x}"


async def fingerprint_of(path: Path) -> str:
    """The fingerprint of a file, or of the names and contents of a directory's files."""
    fingerprint = Fingerprint()

    def add_file(path: Path) -> None:
        with path.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK):
                trio.from_thread.check_cancelled()
                fingerprint.add(block)

    if path.is_dir():
        for member in sorted(filter(Path.is_file, path.iterdir())):
            fingerprint.add(os.fsencode(member.name))
            await trio.to_thread.run_sync(add_file, member)
    else:
        await trio.to_thread.run_sync(add_file, path)
    return str(fingerprint)

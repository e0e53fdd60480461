"""Appends to a file from threads, so that its producer goes on while the disk writes and syncs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import trio

from shardkv.persistence.files import SYNC_SIZE
from shardkv.persistence.kept_files import append_making_room

_LEAST_WRITE = 1 << 19


class WriteBehind:
    def __init__(self, fd: int, path: str, nursery: trio.Nursery) -> None:
        self.size = 0  # of all that was appended
        self._fd = fd
        self._path = path
        self._nursery = nursery
        self._pieces: list[bytes] = []
        self._written = 0
        self._synced = 0  # The size when the last sync began.
        self._writing: trio.Event | None = None  # It is set when the write under way ends.
        self._syncing = trio.Semaphore(1)

    def append(self, piece: bytes) -> None:
        self._pieces.append(piece)
        self.size += len(piece)

    async def drain_to(self, unwritten: int) -> None:
        """Start a write if enough has gathered, and wait until at most so many bytes are left."""
        while True:
            left = self.size - self._written
            if self._writing is None and left > min(unwritten, _LEAST_WRITE):
                self._writing = trio.Event()
                self._nursery.start_soon(self._write, self._writing)
            if self._writing is None or left <= unwritten:
                return
            await self._writing.wait()

    async def _write(self, done: trio.Event) -> None:
        data = b"".join(self._pieces)
        self._pieces.clear()
        await trio.to_thread.run_sync(append_making_room, self._fd, data, self._path)
        self._written += len(data)
        if self._written - self._synced > SYNC_SIZE:
            await self._syncing.acquire()
            self._synced = self._written
            self._nursery.start_soon(self._sync)
        self._writing = None
        done.set()

    async def _sync(self) -> None:
        await trio.to_thread.run_sync(os.fdatasync, self._fd)
        self._syncing.release()


@asynccontextmanager
async def writing_behind(fd: int, path: str) -> AsyncIterator[WriteBehind]:
    """All is written on exit, though not all is synced. Errors come in an exception group."""
    async with trio.open_nursery() as nursery:
        output = WriteBehind(fd, path, nursery)
        yield output
        await output.drain_to(0)

"""The data directory: its lock, its manifest, and the files that the manifest names."""

import contextlib
import fcntl
import os
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import trio

from shardkv.worker.disk import FileError, create_private, sync_path
from shardkv.worker.loading import notes_in
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.manifest import Manifest
from shardkv_supervisor.refusals import own_file_refused

_DATA_FILE = re.compile(r"(?:dump|base|log)-(\d+)\.(?:rdb|aof)")
_SHARD = re.compile(r"shard-\d+")
_LOCK_PATIENCE = 2.0  # the children of a server that was just killed take a moment to go


class DataDirectory:
    def __init__(self, path: Path, lock: int) -> None:
        self.path = path
        self.lock = lock  # children inherit it, so no writer of an earlier server is left
        self.manifest_path = path / "manifest"
        self.manifest = Manifest(0, [])
        self.stored_manifest: Manifest | None = None  # what the file has
        self.snapshot_draft_path = path / "snapshot.new"
        self._draft_path = path / "manifest.new"
        self._temporary_names: set[str] = set()
        self._committing = trio.Lock()
        self._generation = max((number for _, number in self.data_files()), default=0)

    @staticmethod
    @contextlib.contextmanager
    def locked(path: Path, *, as_found: bool = False) -> Iterator["DataDirectory"]:
        """Unless it is taken as found, it is made if need be, and must be writable."""
        try:
            if not as_found and not path.exists():
                path.mkdir(0o700, parents=True)
                sync_path(path.parent)
            lock = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
            _acquire(lock, path)
            directory = DataDirectory(path, lock)
        except OSError as error:
            raise FatalError(f"cannot use the directory {path}: {error.strerror}") from None
        if not as_found and not os.access(path, os.W_OK | os.X_OK):
            raise FatalError(f"the directory {path} is not writable; choose another with --dir")
        try:
            yield directory
        finally:
            os.close(lock)

    def read_manifest(self) -> bool:
        """False for a directory that is new to shardkv."""
        try:
            self.manifest = self.stored_manifest = Manifest.decode(self.manifest_path.read_bytes())
        except FileNotFoundError:
            if any(self.data_files()):
                problem = f"{self.manifest_path} is missing, though there are shard files"
                raise own_file_refused(problem, self.path) from None
            return False
        except ValueError as error:
            raise own_file_refused(f"{self.manifest_path}: {error}", self.path) from error
        return True

    def never_held_data(self) -> bool:
        manifest = self.manifest
        logs = [Path(path) for name in manifest.logs for path in self.files(name)]
        logs_are_empty = all(path.is_file() and not path.stat().st_size for path in logs)
        return manifest.pristine and logs_are_empty and not manifest.functions

    def load_order(self, shard: int, logging: bool) -> tuple[Any, ...]:
        """The fields of the Load for a shard, after its ticket."""
        manifest = self.manifest
        logs = [[self.file(n, log) for log in manifest.logs] for n in range(manifest.workers)]
        start = manifest.start()
        return start and self.file(shard, start), logs[shard], logs, logging

    def load_size(self, shard: int) -> int:
        return self.size_of([self.manifest.start(), *self.manifest.logs], shard)

    def end_of_logs(self, shard: int) -> tuple[str, int]:
        """The name and size of the last log that has anything in it."""
        sizes = [(name, self.size_of([name], shard)) for name in self.manifest.logs]
        return next((mark for mark in reversed(sizes) if mark[1]), sizes[0])

    async def secure_batch(self, shard: int, after: tuple[str, int], note: bytes) -> bool:
        """Whether a dead worker logged this after an earlier `end_of_logs`. If so, it is synced."""
        first, offset = after
        logs = self.manifest.logs  # a rewrite may have dropped the first meanwhile
        names = logs[logs.index(first) :] if first in logs else logs

        def search() -> bool:
            for name in names:
                if note in notes_in(self.file(shard, name), offset if name == first else 0):
                    sync_path(self.file(shard, name))
                    return True
            return False

        try:
            return await trio.to_thread.run_sync(search)
        except (OSError, FileError):
            return False

    def file(self, shard: int, name: str) -> str:
        return str(self.path / f"shard-{shard}" / name)

    def files(self, name: str) -> list[str]:
        return [self.file(shard, name) for shard in range(self.manifest.workers)]

    def size_of(self, names: list[str | None], shard: int | None = None) -> int:
        total = 0
        for number in range(self.manifest.workers) if shard is None else [shard]:
            for name in filter(None, names):
                with contextlib.suppress(OSError):
                    total += os.stat(self.file(number, name)).st_size
        return total

    def new_generation(self) -> int:
        self._generation += 1
        return self._generation

    @contextlib.contextmanager
    def temporary_name(self) -> Iterator[str]:
        """A name for snapshot files that last until the block ends, whatever job ends meanwhile."""
        name = f"dump-{self.new_generation()}.rdb"
        self._temporary_names.add(name)
        try:
            yield name
        finally:
            self._temporary_names.remove(name)
            for path in self.files(name):
                with contextlib.suppress(OSError):  # it was never made, or goes after the next job
                    os.unlink(path)

    async def make_shard_directories(self, workers: int) -> None:
        for shard in range(workers):
            (self.path / f"shard-{shard}").mkdir(0o700, exist_ok=True)
        await trio.to_thread.run_sync(sync_path, self.path)

    async def create_logs(self, name: str) -> None:
        def create() -> None:
            for path in self.files(name):
                with create_private(path) as file:
                    os.fsync(file.fileno())
                sync_path(os.path.dirname(path))

        await trio.to_thread.run_sync(create)

    async def sync_logs(self, shard: int | None = None) -> None:
        """This needs no worker's help, so a busy one cannot hold it up."""
        for name in self.manifest.logs:
            for path in self.files(name) if shard is None else [self.file(shard, name)]:
                try:
                    await trio.to_thread.run_sync(sync_path, path)
                except FileNotFoundError:
                    if name in self.manifest.logs:  # otherwise a rewrite has just replaced it
                        raise

    async def commit(self, change: Callable[[Manifest], Manifest]) -> None:
        """Once begun, it is seen through."""
        async with self._committing:
            await trio.to_thread.run_sync(self._replace_manifest, change(self.manifest))

    async def remove_unused(self) -> None:
        """Not while a job is writing files that the manifest does not name yet."""

        def remove() -> None:
            sync_path(self.path)  # a commit may have failed at this last step
            self._draft_path.unlink(missing_ok=True)
            self.snapshot_draft_path.unlink(missing_ok=True)
            shards = {f"shard-{shard}" for shard in range(self.manifest.workers)}
            for path, _ in list(self.data_files()):
                is_named = path.name in self.manifest.names() or path.name in self._temporary_names
                if not is_named or path.parent.name not in shards:
                    path.unlink(missing_ok=True)
            for folder in self._shard_directories():
                if folder.name not in shards and not any(folder.iterdir()):
                    folder.rmdir()

        with contextlib.suppress(OSError):  # what stays does no harm, and goes next time
            async with self._committing:
                await trio.to_thread.run_sync(remove)

    def _replace_manifest(self, manifest: Manifest) -> None:
        with create_private(self._draft_path) as file:
            file.write(manifest.encode())
            file.flush()
            os.fsync(file.fileno())
        self._draft_path.replace(self.manifest_path)
        self.manifest = self.stored_manifest = manifest
        sync_path(self.path)

    def _shard_directories(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _SHARD.fullmatch(path.name)]

    def data_files(self) -> Iterator[tuple[Path, int]]:
        """Each with its generation, whether or not the manifest names it."""
        for folder in self._shard_directories():
            for path in folder.iterdir():
                if match := _DATA_FILE.fullmatch(path.name):
                    yield path, int(match[1])


def _acquire(lock: int, path: Path) -> None:
    deadline = time.monotonic() + _LOCK_PATIENCE
    while True:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        except BlockingIOError:
            if time.monotonic() > deadline:
                raise FatalError(
                    f"the directory {path} is already in use by another shardkv; stop that one,"
                    " or choose another with --dir"
                ) from None
            time.sleep(0.02)

"""The data directory: its lock, its manifest, and the files that the manifest names."""

import contextlib
import errno
import os
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path

import trio

from shardkv.formats.errors import Fault
from shardkv.ipc.messages import Load
from shardkv.persistence.files import FileError, create_private, describe, naming, sync_path
from shardkv.persistence.kept_files import HISTORY, making_room
from shardkv.persistence.loader import annotations_in
from shardkv.worker.snapshot_job import write_rdb
from shardkv_supervisor.errors import FatalError
from shardkv_supervisor.persistence.load_errors import own_file_refused
from shardkv_supervisor.persistence.locking import DirectoryLock
from shardkv_supervisor.persistence.manifest import (
    FieldTexts,
    Manifest,
    NewerFormatError,
    ShardFiles,
)
from shardkv_supervisor.persistence.succession import link_into_history, succeed

OWN_NAMES = {"lock", "manifest", "manifest.new", "snapshot.new", HISTORY}
_DATA_FILE = re.compile(r"(?:dump|base|log|moves|part)-(\d+)\.(?:rdb|aof)")
_SHARD = re.compile(r"shard-\d+")


class DataDirectory:
    """A directory is *attached* once this server has locked it and may write there.

    Until then nothing is written, and a commit changes only the `manifest` attribute.
    """

    def __init__(self, path: Path, lock: DirectoryLock) -> None:
        self.path = path
        self.lock = lock.fd
        self.is_attached = False
        self.is_read_only = False  # It has data to load, but can never be attached.
        self.keeps_history = False
        # Until the workers serve no data changes, so all that a start commits has this one time.
        self.opened_at = int(time.time() * 1000)
        self.is_served = False
        self._lock = lock
        self.manifest_path = path / "manifest"
        self.manifest = Manifest([], [])
        self.stored_manifest: Manifest | None = None  # The manifest as it is on disk.
        self.snapshot_draft_path = path / "snapshot.new"
        self._draft_path = path / "manifest.new"
        # Each shard's move logs since its files in the manifest were written. A name is listed
        # before its file exists, since the first move creates the file.
        self.move_logs: dict[int, list[str]] = defaultdict(list)
        # The dbs whose FLUSHALL the manifest has recorded since the last job's instant.
        self.flushed_dbs: set[int] = set()
        self._kept: list[str] = []  # Paths in use, which stay whatever the manifest says.
        self._field_texts = FieldTexts()
        self._committing = trio.Lock()
        self._generation = 0

    @staticmethod
    @contextlib.contextmanager
    def locked(path: Path, *, as_found: bool = False) -> Iterator["DataDirectory"]:
        """Lock the directory. Unless `as_found`, it is created if need be and must be writable."""
        with contextlib.closing(DirectoryLock(path)) as lock:
            directory = DataDirectory(path, lock)
            with _refusing_to_start(path):
                directory._take(as_found)
            directory.is_attached = True
            yield directory

    @staticmethod
    @contextlib.contextmanager
    def optional(path: Path, redis_files: Callable[[], list[Path]]) -> Iterator["DataDirectory"]:
        """Like `locked`, for a server that keeps no files. It locks only a directory with data."""
        with contextlib.closing(DirectoryLock(path)) as lock:
            directory = DataDirectory(path, lock)
            with _refusing_to_start(path):
                if os.path.isdir(path) and (directory._has_own_files() or redis_files()):
                    directory.is_attached = os.access(path, os.W_OK | os.X_OK)
                    directory.is_read_only = not directory.is_attached
                    directory._take(as_found=directory.is_read_only)
            yield directory

    async def attach(self) -> None:
        """Make and lock the directory, if the start did not. Raises OSError."""
        if self.is_read_only:
            raise OSError(errno.EROFS, "it was not writable when the server started", self.path)
        if not self.is_attached:
            async with self._committing:
                await trio.to_thread.run_sync(self._attach)

    def _attach(self) -> None:
        if self.is_attached:
            return
        try:
            self._take(as_found=False)
            if self.stored_manifest is None and self._has_own_files():
                raise OSError(errno.EEXIST, "another shardkv has put its data there", self.path)
            self._make_shard_directories(self.manifest.workers)
            self._replace_manifest(self.manifest)
        except OSError:
            self._lock.release()
            raise
        self.is_attached = True

    def _take(self, as_found: bool) -> None:
        if not as_found:
            if not self.path.exists():
                self.path.mkdir(0o700, parents=True, exist_ok=True)
                sync_path(self.path.parent)
            if not os.access(self.path, os.W_OK | os.X_OK):
                raise OSError(errno.EACCES, "it is not writable", self.path)
        self._lock.acquire(as_found)
        self._generation = max((number for _, number in self.data_files()), default=0)

    def _has_own_files(self) -> bool:
        return any(self.data_files()) or self.manifest_path.exists()

    def read_manifest(self) -> bool:
        """Read the manifest. Returns False if shardkv has never used this directory."""
        try:
            self.manifest = self.stored_manifest = Manifest.decode(self.manifest_path.read_bytes())
        except FileNotFoundError:
            if any(self.data_files()):
                problem = f"{self.manifest_path} is missing, though there are shard files"
                raise self._refusal(problem, Fault.MISSING) from None
            return False
        except ValueError as error:
            kind = Fault.NEWER if isinstance(error, NewerFormatError) else Fault.CORRUPT
            raise self._refusal(f"{self.manifest_path}: {error}", kind) from error
        return True

    def _refusal(self, problem: str, kind: Fault) -> FatalError:
        return own_file_refused(FileError(problem, kind, str(self.manifest_path)), self.path)

    def never_held_data(self) -> bool:
        manifest = self.manifest
        logs = [Path(path) for shard in range(manifest.workers) for path in self.logs(shard)]
        logs_are_empty = all(path.is_file() and not path.stat().st_size for path in logs)
        has_libraries = bool(manifest.functions or manifest.tenant_functions)
        return manifest.pristine and logs_are_empty and not has_libraries

    def may_import(self) -> bool:
        """Whether the directory has no data of its own. Call `read_manifest` first."""
        return self.stored_manifest is None or self.manifest.importing or self.never_held_data()

    def load_order(self, shard: int, logging: bool) -> Load:
        """The message that has a worker load this shard. `Child.ask` fills in the ticket."""
        manifest = self.manifest
        if shard >= manifest.workers:  # It is added once the others have been found sound.
            return Load(0, None, [], [], logging)
        start = manifest.start(shard)
        return Load(
            0,
            start and self.file(shard, start),
            self.logs(shard),
            [self.logs(number) for number in range(manifest.workers)],
            logging,
            move_logs=[self.file(shard, name) for name in self.all_move_logs(shard)],
            strays=manifest.strays(shard),
            swaps=manifest.swaps_of(shard),
        )

    def all_move_logs(self, shard: int) -> list[str]:
        return list(dict.fromkeys([*self.manifest.shards[shard].moves, *self.move_logs[shard]]))

    def load_size(self, shard: int) -> int:
        return self.size_of(shard, self.manifest.load_names(shard))

    def log_size(self) -> int:
        """The total size of all shards' bases and logs."""
        shards = enumerate(self.manifest.shards)
        return sum(self.load_size(shard) for shard, files in shards if files.logs)

    def move_log_size(self) -> int:
        return sum(self.size_of(shard, names) for shard, names in self.move_logs.items())

    def end_of_logs(self, shard: int) -> tuple[str, int]:
        """The name and size of the last log that has anything in it."""
        sizes = [(name, self.size_of(shard, [name])) for name in self.manifest.shards[shard].logs]
        return next((end for end in reversed(sizes) if end[1]), sizes[0])

    async def secure_batch(self, shard: int, after: tuple[str, int], annotation: bytes) -> bool:
        """Look for a hold's part in a dead worker's logs, and sync it if it is there.

        The search starts at `after`, which `end_of_logs` returned before the worker was asked to
        log it.
        """
        first, offset = after
        logs = self.manifest.shards[shard].logs  # A rewrite may have dropped `first` meanwhile.
        names = logs[logs.index(first) :] if first in logs else logs

        def search() -> bool:
            for name in names:
                if annotation in annotations_in(
                    self.file(shard, name), offset if name == first else 0
                ):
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

    def logs(self, shard: int) -> list[str]:
        return [self.file(shard, name) for name in self.manifest.shards[shard].logs]

    def size_of(self, shard: int, names: Iterable[str]) -> int:
        total = 0
        for name in names:
            with contextlib.suppress(OSError):
                total += os.stat(self.file(shard, name)).st_size
        return total

    def total_size(self) -> int:
        """The size of all data files, including those that are being written."""
        total = 0
        with contextlib.suppress(OSError):
            for path in [*(path for path, _ in self.data_files()), self.snapshot_draft_path]:
                total += path.stat().st_size
        return total

    def new_generation(self) -> int:
        self._generation += 1
        return self._generation

    def new_move_log(self, shard: int) -> str:
        """Name the shard's next move log, and return its path."""
        self.move_logs[shard].append(f"moves-{self.new_generation()}.aof")
        return self.file(shard, self.move_logs[shard][-1])

    @contextlib.contextmanager
    def keeping(self, paths: list[str]) -> Iterator[None]:
        """No job that ends during the block removes these files."""
        self._kept = self._kept + paths
        try:
            yield
        finally:
            kept = self._kept.copy()  # A thread may be reading the list.
            for path in paths:
                kept.remove(path)
            self._kept = kept

    @contextlib.contextmanager
    def temporary_name(self, kind: str = "dump") -> Iterator[str]:
        """A name for snapshot files that last until the block ends, whatever job ends meanwhile."""
        name = f"{kind}-{self.new_generation()}.rdb"
        paths = self.files(name)
        try:
            with self.keeping(paths):
                yield name
        finally:
            for path in paths:
                with contextlib.suppress(OSError):  # It was never made, or the next job removes it.
                    os.unlink(path)

    async def make_shard_directories(self, workers: int) -> None:
        await trio.to_thread.run_sync(self._make_shard_directories, workers)

    async def create_logs(self, paths: list[str]) -> None:
        await trio.to_thread.run_sync(_create_logs, paths)

    async def add_log(self, shard: int, log: str) -> None:
        """Add an empty log to a shard's entry, for its worker to switch to."""
        await self.create_logs([self.file(shard, log)])
        await self.commit(
            lambda old: old.with_shard(shard, lambda files: replace(files, logs=[*files.logs, log]))
        )
        # The worker syncs its log while it is paused, so leave it little to sync. If this sync
        # fails, that one reports it.
        with contextlib.suppress(OSError):
            await self.sync_logs(shard)

    async def add_shards(self, workers: int, change: Callable[[Manifest], Manifest]) -> None:
        """Commit a change, together with as many empty shards as it takes to have so many."""
        async with self._committing:
            old = self.manifest
            new = range(old.workers, workers)
            logs = [f"log-{self.new_generation()}.aof"] if new and old.has_logs() else []
            shards = [*old.shards, *(ShardFiles(logs=logs) for _ in new)]
            manifest = change(replace(old, shards=shards))

            def write() -> None:
                self._make_shard_directories(workers)
                _create_logs([self.file(shard, log) for shard in new for log in logs])
                self._write_empty_parts(manifest.snapshot, new)
                self._replace_manifest(manifest)

            if self.is_attached:
                await trio.to_thread.run_sync(write)
            else:
                self.manifest = manifest

    async def sync_logs(self, shard: int | None = None) -> None:
        """Sync one shard's logs, or all. No worker takes part, so a busy one cannot delay it."""

        def listed() -> list[str]:
            shards = [n for n in range(self.manifest.workers) if shard in (None, n)]
            return [path for number in shards for path in self.logs(number)]

        for path in listed() if self.is_attached else []:
            try:
                await trio.to_thread.run_sync(sync_path, path)
            except FileNotFoundError:
                if path in listed():  # If not, a rewrite or a retirement has just dropped it.
                    raise

    async def commit(self, change: Callable[[Manifest], Manifest]) -> None:
        """Durably replace the manifest. Cancellation does not interrupt the write."""
        async with self._committing:
            if self.is_attached:
                await trio.to_thread.run_sync(self._replace_manifest, change(self.manifest))
            else:
                self.manifest = change(self.manifest)

    async def wait_for_commit(self) -> None:
        async with self._committing:
            pass

    async def commit_snapshot(self, written: int, change: Callable[[Manifest], Manifest]) -> None:
        """Commit a snapshot of the first so many shards. Any others are newer than its instant."""
        async with self._committing:
            manifest = change(self.manifest)
            if manifest.workers > written:
                newer = range(written, manifest.workers)
                await trio.to_thread.run_sync(self._write_empty_parts, manifest.snapshot, newer)
            await trio.to_thread.run_sync(self._replace_manifest, manifest)

    async def remove_unused(self) -> None:
        """Delete the data files that the manifest does not name.

        Do not call it while a job is writing its files, which are not named yet.
        """

        def remove() -> None:
            sync_path(self.path)  # The last commit may have failed before this sync.
            self._draft_path.unlink(missing_ok=True)
            self.snapshot_draft_path.unlink(missing_ok=True)
            shards = {f"shard-{shard}": shard for shard in range(self.manifest.workers)}
            for path, _ in list(self.data_files()):
                shard = shards.get(path.parent.name)
                if shard is None or not self._is_in_use(shard, path):
                    path.unlink(missing_ok=True)
            for folder in self._shard_directories():
                if folder.name not in shards and not any(folder.iterdir()):
                    folder.rmdir()

        with contextlib.suppress(OSError):  # A file that stays does no harm, and goes next time.
            async with self._committing:
                if self.is_attached:
                    await trio.to_thread.run_sync(remove)

    def _is_in_use(self, shard: int, path: Path) -> bool:
        names = {*self.manifest.names(shard), *self.move_logs.get(shard, [])}
        return path.name in names or str(path) in self._kept

    def _make_shard_directories(self, workers: int) -> None:
        for shard in range(workers):
            (self.path / f"shard-{shard}").mkdir(0o700, exist_ok=True)
        sync_path(self.path)

    def _write_empty_parts(self, snapshot: str | None, shards: range) -> None:
        if snapshot is not None:
            for shard in shards:
                with naming(path := self.file(shard, snapshot)):
                    write_rdb(path, [], [])

    def _replace_manifest(self, manifest: Manifest) -> None:
        manifest = succeed(
            self.stored_manifest or Manifest([], []),
            manifest,
            int(time.time() * 1000) + 1 if self.is_served else self.opened_at,
            lambda segment: self.keeps_history and link_into_history(self.path, segment),
            self.end_of_logs,
        )
        making_room(str(self._draft_path), lambda: self._write_draft(manifest))
        self._draft_path.replace(self.manifest_path)
        self.manifest = self.stored_manifest = manifest
        sync_path(self.path)

    def _write_draft(self, manifest: Manifest) -> None:
        with naming(self._draft_path), create_private(self._draft_path) as file:
            file.write(manifest.encode(self._field_texts))
            file.flush()
            os.fsync(file.fileno())

    def _shard_directories(self) -> list[Path]:
        return [path for path in self.path.iterdir() if _SHARD.fullmatch(path.name)]

    def data_files(self) -> Iterator[tuple[Path, int]]:
        """Every data file and its generation, whether or not the manifest names it."""
        for folder in self._shard_directories():
            for path in folder.iterdir():
                if match := _DATA_FILE.fullmatch(path.name):
                    yield path, int(match[1])


def _create_logs(paths: list[str]) -> None:
    for path in paths:
        with naming(path), create_private(path) as file:
            os.fsync(file.fileno())
        sync_path(os.path.dirname(path))


@contextlib.contextmanager
def _refusing_to_start(path: Path) -> Iterator[None]:
    try:
        yield
    except BlockingIOError:
        raise FatalError(
            f"the directory {path} is already in use by another shardkv; stop that one,"
            " or choose another with --dir"
        ) from None
    except OSError as error:
        raise FatalError(
            f"cannot use the directory {path}: {describe(error).removeprefix(f'{path}: ')};"
            " choose another with --dir"
        ) from None

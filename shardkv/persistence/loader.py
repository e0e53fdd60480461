"""Reading a shard's files, or Redis's, into a process's dbs a step at a time."""

import errno
import logging
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

from shardkv.config.settings import Settings
from shardkv.engine.context import ServerContext
from shardkv.engine.shared_state import SharedState
from shardkv.engine.surroundings import Surroundings
from shardkv.formats.aof.annotations import (
    END_OF_BASE,
    hold_shown_by,
    is_uncommitted_swap,
    predecessor_of,
    workers_of,
)
from shardkv.formats.aof.batches import BatchReader, Run, read_runs, read_stamp
from shardkv.formats.aof.positions import Position
from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.rdb.reader import RdbReader, starts_rdb, verify_padding
from shardkv.formats.source import Source
from shardkv.ipc.messages import Import, Load, Loaded
from shardkv.persistence.files import DamageError, FileError, fault_of
from shardkv.persistence.last_holds import LastHolds
from shardkv.persistence.replay import Lineage, Replayer, replay_redis_log
from shardkv.store.database import Database

_log = logging.getLogger("shardkv")

_REPLAY_SLICE = 32768
_STEPS_PER_LOOK = 16
_DAMAGE_ERRORS = (errno.EIO, errno.EBADMSG, errno.EUCLEAN, errno.EISDIR, errno.ENOTDIR)
_PLAIN_FAULTS = (Fault.CORRUPT, Fault.CHECKSUM, Fault.TORN_TAIL, Fault.NEWER)


@contextmanager
def open_source(path: str, offset: int = 0, end: int | None = None) -> Iterator[Source]:
    try:
        with open(path, "rb", buffering=0) as file:
            file.seek(offset)
            end = os.fstat(file.fileno()).st_size if end is None else end
            source = Source(file.read, max(end - offset, 0))
            try:
                yield source
            except FormatError as error:
                at = offset + source.position
                raise DamageError(f"{path}: {error}", error.kind, path, at) from None
    except FileNotFoundError:
        raise DamageError(f"{path}: the file is missing", Fault.MISSING, path) from None
    except OSError as error:
        if error.filename not in (None, path):
            raise  # It concerns a file that the caller is writing.
        error_class = DamageError if error.errno in _DAMAGE_ERRORS else FileError
        raise error_class(f"{path}: {error.strerror}", fault_of(error), path) from None


@contextmanager
def _open_own(path: str, offset: int = 0, end: int | None = None) -> Iterator[Source]:
    """Open one of shardkv's own files, in which anything that cannot be loaded is damage."""
    with open_source(path, offset, end) as source:
        try:
            yield source
        except FormatError as error:
            if error.kind in _PLAIN_FAULTS:
                raise
            raise FormatError(f"corrupt: it {error}") from None


def annotations_in(path: str, offset: int = 0) -> Iterator[bytes]:
    """The notes of the log's sound batches. Each run of batches with none gives an empty one."""
    with _open_own(path, offset) as source:
        for run in read_runs(BatchReader(source)):
            yield run.annotation


def bare_context(settings: Settings, owned: Iterable[int], now: int) -> ServerContext:
    """Dbs to load into, apart from any server. Today's limits must not refuse what a log holds."""
    settings = replace(
        settings, maxmemory=0, db_maxmemory={}, rename_command={}, busy_reply_threshold=0
    )
    context = ServerContext(Surroundings(SharedState(settings)), owned)
    context.keyspace.execution.set_loading(True)
    context.keyspace.execution.now = now
    return context


class Loader:
    """Its generators yield the bytes read so far, about every millisecond."""

    def __init__(self, context: ServerContext) -> None:
        self.commands = 0
        self.last_time = 0  # That of the last batch that was replayed, if it had a stamp.
        self.last_holds = LastHolds()
        self.positions: dict[bytes, Position] = {}  # In a master's stream, by scope.
        self.salvaging = False  # In a repair, damage in another shard's log does not stop the load.
        self.lineage: Lineage | None = None  # If set, only those dbs are loaded.
        self.sizes: dict[str, int] = {}  # These logs are read only so far.
        self._owner = context
        self._context = context  # The context whose dbs are being filled.
        self._done = 0  # The size of the files before the one that is open.
        self._expired = 0
        self._truncate_to: dict[str, int] = {}
        self._functions: list[bytes] = []

    def result(self) -> Loaded:
        keys = {db.index: db.size() for db in self._context.keyspace.owned if db.size()}
        return Loaded(keys, self._expired, self._truncate_to, self._functions)

    def discard(self) -> None:
        """Free what has been loaded, at once."""
        for db in self._context.keyspace.owned:
            db.clear(at_once=True)

    def load_shard(self, order: Load, log_offset: int = 0) -> Iterator[int]:
        """Load a shard's files. The base already has the first log's writes up to `log_offset`."""
        steps = self._load_shard(order, log_offset)
        if order.is_foreign:
            return self._apart(steps, range(self._owner.shared.settings.databases), order.strays)
        if order.strays:  # They are replayed too, since a SWAPDB may give their keys to another db.
            return self._apart(steps, [db.index for db in self._owner.keyspace.owned], order.strays)
        return steps

    def load_redis(self, order: Import) -> Iterator[int]:
        steps = self._load_redis(order)
        if order.is_snapshot:
            return steps
        return self._apart(steps, range(self._owner.shared.settings.databases), [])

    def plain_while(self, has_room: Callable[[], bool], steps: Iterator[int]) -> Iterator[int]:
        """Run a load. Compression is left to the background, unless the room runs out."""
        self._context.keyspace.execution.defers_compression = True
        try:
            for number, done in enumerate(steps):
                yield done
                if number % _STEPS_PER_LOOK == 0 and not has_room():
                    keyspace = self._context.keyspace
                    keyspace.execution.defers_compression = False
                    yield from (done for db in keyspace.owned for _ in db.compress_all())
                    yield from steps
        finally:
            keyspace = self._owner.keyspace
            keyspace.execution.defers_compression = False
            for db in keyspace.owned:
                keyspace.compression.note_change(db)

    def _apart(
        self, steps: Iterator[int], dbs: Iterable[int], strays: Sequence[int]
    ) -> Iterator[int]:
        """Replay into a separate set of dbs, and give the owner its own, except for strays."""
        owner = self._owner
        settings, now = owner.shared.settings, owner.keyspace.execution.now
        self._context = bare_context(settings, sorted({*dbs, *strays}), now)
        execution = self._context.keyspace.execution
        execution.defers_compression = owner.keyspace.execution.defers_compression
        kept = {db.index: db for db in owner.keyspace.owned if db.index not in strays}
        pairs = [(db, kept[db.index]) for db in self._context.keyspace.owned if db.index in kept]
        for db, own in pairs:
            db.access, db.compresses = own.access, own.compresses
        try:
            yield from steps
        finally:  # A repair keeps what came before the damage.
            for db, own in pairs:
                if db.size():
                    own.take_keys_of(db)
            self.discard()
            self._context = owner

    def _load_shard(self, order: Load, log_offset: int) -> Iterator[int]:
        if order.base is not None and order.base.endswith(".rdb"):
            # A log may extend a key's deadline, so with one no key is dropped as expired.
            has_log = order.logging or bool(order.logs) or order.keeps_due
            with _open_own(order.base) as source:
                database_for = Replayer(self._context, self.lineage).database_if_wanted
                yield from self._read_rdb(source, database_for, not has_log)
        elif order.base is not None:
            yield from self._replay_base(order.base)
        written = [path for path in order.logs if not os.path.isfile(path) or os.stat(path).st_size]
        for path in written:
            offset = log_offset if path == order.logs[0] else 0
            yield from self._replay_log(path, offset, order, path == written[-1])
        for path in filter(os.path.exists, order.move_logs):
            yield from self._replay_moves(path, order.swaps)
            self.positions.clear()

    def _load_redis(self, order: Import) -> Iterator[int]:
        replayer = Replayer(self._context)
        allowed = frozenset(order.dbs)
        for path in order.paths:
            with open_source(path) as source:
                # Otherwise an emptied snapshot would pass for a log with no commands.
                if (order.is_snapshot or path.endswith(".rdb")) and not starts_rdb(source):
                    raise FormatError("corrupt at byte 0: it does not start as an RDB file does")
                if order.is_snapshot:
                    yield from self._import_snapshot(source, replayer, allowed)
                else:
                    for _ in replay_redis_log(source, replayer, path == order.paths[-1]):
                        yield self._done + source.position
                    self._done += source.position
                    for db in self._context.keyspace.in_use if path == order.paths[-1] else []:
                        self._require_allowed(db.index, allowed)
        self._functions = replayer.functions

    def _require_allowed(self, index: int, allowed: frozenset[int]) -> None:
        if index in allowed:
            return
        databases = self._context.shared.settings.databases
        if index >= databases:
            text = f"holds data for db {index}, but `databases` is {databases}"
            raise FormatError(text, Fault.TOO_FEW_DATABASES)
        text = f"holds data for db {index}, which in this directory is a tenant's"
        raise FormatError(text, Fault.TENANTS_DB)

    def _import_snapshot(
        self, source: Source, replayer: Replayer, allowed: frozenset[int]
    ) -> Iterator[int]:
        def database_if_owned(index: int) -> Database | None:
            self._require_allowed(index, allowed)
            return self._context.keyspace.by_index[index]

        yield from self._read_rdb(source, database_if_owned, drops_due=True)
        replayer.add_libraries(self._functions)
        verify_padding(source)

    def _read_rdb(
        self, source: Source, database_for: Callable[[int], Database | None], drops_due: bool
    ) -> Iterator[int]:
        reader = RdbReader(
            source, database_for, self._context.keyspace.execution.now if drops_due else 0
        )
        while reader.step():
            yield self._done + source.position
        self._done += source.position
        self._expired += reader.expired
        self._functions = reader.functions

    def _replay_base(self, path: str) -> Iterator[int]:
        replayer = Replayer(self._context, self.lineage)
        with _open_own(path) as source:
            reader = BatchReader(source)
            for run in read_runs(reader):
                yield from self._apply(replayer, run)
            if reader.torn or reader.annotation != END_OF_BASE:
                raise FormatError(f"truncated or corrupt after byte {reader.sound_size}")
            self._done += source.position

    def _replay_log(self, path: str, offset: int, order: Load, is_last: bool) -> Iterator[int]:
        """Replay one log. Only the last that is not empty may have an unfinished tail."""
        replayer = Replayer(self._context, self.lineage)
        replayer.positions = self.positions
        with _open_own(path, offset, self.sizes.get(path)) as source:
            reader = BatchReader(source)
            for run in read_runs(reader):
                if run.start == 0:
                    _check_predecessor(run.annotation, path, order.logs)
                is_void = is_uncommitted_swap(run.annotation, order.swaps)
                if is_void and not is_last:
                    raise FormatError(f"corrupt: the manifest lacks the SWAPDB at byte {run.start}")
                in_doubt = is_last and run.is_last
                if is_void or (in_doubt and not (yield from self._took_place(run, order))):
                    _log.warning("%s: undoing work across workers that did not finish", path)
                    self._truncate_to[path] = run.start
                    break
                self.last_holds.see(run.annotation)
                yield from self._apply(replayer, run)
                self.last_time = read_stamp(run.last_stamp)[1] or self.last_time
            if reader.torn:
                sound = reader.sound_size
                if not is_last:
                    raise FormatError(f"truncated or corrupt after byte {sound}")
                if not self._context.shared.settings.aof_load_truncated:
                    raise FormatError(
                        f"truncated after byte {sound}, and aof-load-truncated is no",
                        Fault.TORN_TAIL,
                    )
                _log.warning("%s: dropping an unfinished write after byte %d", path, sound)
                self._truncate_to.setdefault(path, sound)
            self._done += source.position

    def _replay_moves(self, path: str, swaps: int) -> Iterator[int]:
        """Replay a move log. A last batch that the worker's death left torn is ignored."""
        replayer = Replayer(self._context)
        with _open_own(path) as source:
            for run in read_runs(BatchReader(source)):
                if is_uncommitted_swap(run.annotation, swaps):
                    self._truncate_to[path] = run.start  # The next swap will have its number.
                    break
                yield from self._apply(replayer, run)

    def _apply(self, replayer: Replayer, run: Run) -> Iterator[int]:
        before = replayer.commands
        body = b"".join(run.bodies)
        try:
            for at in range(0, len(body), _REPLAY_SLICE):
                replayer.run(body[at : at + _REPLAY_SLICE])
                yield self._done + run.start + at
        finally:
            self.commands += replayer.commands - before

    def _took_place(self, run: Run, order: Load) -> Generator[int, None, bool]:
        """Whether the run counts. A hold's part does only if each of its workers' logs shows it."""
        for worker in workers_of(run.annotation):
            try:
                if not (yield from self._find(run, order.logs_by_shard[worker])):
                    return False
            except (DamageError, IndexError):
                if not self.salvaging:
                    raise
        return True

    def _find(self, run: Run, logs: list[str]) -> Generator[int, None, bool]:
        for path in reversed(logs):
            for annotation in annotations_in(path):
                if hold_shown_by(annotation) == run.annotation:
                    return True
                yield self._done + run.start
        return False


def _check_predecessor(annotation: bytes, path: str, logs: list[str]) -> None:
    """Check the size of the log that this one continues, since lost batches leave no trace."""
    name, size = predecessor_of(annotation) or ("", 0)
    earlier = os.path.join(os.path.dirname(path), name)
    if earlier in logs and (found := os.stat(earlier).st_size) != size:
        text = f"{earlier}: truncated or corrupt: it has {found} bytes, and had {size}"
        raise DamageError(text, Fault.CORRUPT, earlier, found)

"""Loading an RDB file, ours or Redis's or Valkey's, in short steps."""

import re
import time
from collections.abc import Callable, Iterator
from typing import Final, final

from librt.strings import read_i32_le
from mypy_extensions import i64

from shardkv.formats.errors import Fault, FormatError, quote, unsupported
from shardkv.formats.rdb import codes as rdb
from shardkv.formats.rdb.checksum import CHECKSUM_SIZE
from shardkv.formats.rdb.encoding import read_count, read_length, read_string
from shardkv.formats.rdb.foreign_values import skip_key_metadata, skip_module_data, skip_value
from shardkv.formats.rdb.value_reader import ValueReader, module_refusal
from shardkv.formats.source import Source
from shardkv.store.database import Database
from shardkv.store.load_batch import LoadBatch
from shardkv.store.value import NO_DEADLINE, STRING, Value

_STEP_SECONDS: Final = 0.001
_BYTES_PER_GLANCE: Final = 2048  # The clock is checked after reading this many bytes.
_HEADER: Final = re.compile(rb"(?:REDIS\d|VALKEY)\d{3}")
_SMALLEST_ENTRY: Final = 3
_LONGEST_IDLE: Final = (1 << 24) - 1
_UNSAID: Final = -1


def starts_rdb(source: Source) -> bool:
    return source.peek(rdb.HEADER_SIZE).startswith((rdb.REDIS_MAGIC, rdb.VALKEY_MAGIC))


def read_version(source: Source) -> i64:
    header = source.take(rdb.HEADER_SIZE)
    if not _HEADER.fullmatch(header):
        raise FormatError("corrupt at byte 0: it does not start as an RDB file does")
    version = int(header.lstrip(rdb.REDIS_MAGIC + rdb.VALKEY_MAGIC))
    if not rdb.is_known_version(version):
        raise FormatError(
            f"has RDB format version {version}, which is newer than shardkv reads", Fault.NEWER
        )
    return version


def verify_checksum(source: Source) -> bool:
    """Read and check the checksum. False if it is zero: the file was written without one."""
    position = source.position
    expected = source.crc()
    stored = int.from_bytes(source.take(CHECKSUM_SIZE), "little")
    if stored and stored != expected:
        raise FormatError(f"checksum mismatch at byte {position}", Fault.CHECKSUM)
    return stored != 0


def verify_padding(source: Source) -> None:
    """Read what follows the checksum in a file that holds nothing else."""
    end = source.position
    if not source.only_padding_left():
        raise FormatError(f"corrupt at byte {end}: more follows the end of the snapshot")


@final
class RdbReader:
    """`database_for` returns the db that gets a file's db's keys, or None to skip them.

    Keys whose deadlines are before `now` are left out. A db that is skipped may hold types that
    shardkv lacks.
    """

    def __init__(
        self, source: Source, database_for: Callable[[int], Database | None], now: int
    ) -> None:
        self.expired: i64 = 0
        self.skipped: i64 = 0
        self.functions: list[bytes] = []
        self.has_checksum = False
        self.only_keys = False  # If set, modules' auxiliary data is skipped too, and not refused.
        self._source = source
        self._database_for = database_for
        self._now: i64 = now
        self._version: i64 = _UNSAID
        self._db: Database | None = None
        self._selected = False
        self._ended = False
        self._batch = LoadBatch()  # The keys that have been read and not yet stored.
        # The entry that is being read.
        self._key = b""
        self._deadline: i64 = NO_DEADLINE
        self._clock: i64 = _UNSAID
        self._collection: ValueReader | None = None
        self._skipping: Iterator[None] | None = None

    @property
    def keys(self) -> i64:
        return self._batch.loaded

    def step(self) -> bool:
        """Load for about a millisecond. False once the end has been read and verified."""
        if self._version == _UNSAID:
            self._version = read_version(self._source)
        until = time.perf_counter() + _STEP_SECONDS
        try:
            while not self._ended and time.perf_counter() < until:
                enough = self._source.position + _BYTES_PER_GLANCE
                while not self._ended and self._source.position < enough:
                    self._read_next()
        finally:
            self._load_entries()  # A repair keeps the keys that come before the damage.
        return not self._ended

    def _read_next(self) -> None:
        collection = self._collection
        if collection is not None:
            if not collection.step():
                self._collection = None
                self._store(collection.value.kind, collection.value)
            elif self._db is not None and not self._has_expired():
                self._db.compress_unfinished(collection.value)
            return
        if self._skipping is not None:
            for _ in self._skipping:
                return
            self._skipping = None
        source = self._source
        code = source.byte()
        if code >= rdb.FIRST_OPCODE:
            self._obey(code)
            return
        if not self._selected:
            self._select(0)
        self._key = read_string(source)
        if self._db is None:
            self.skipped += 1
        if code == rdb.TYPE_STRING:
            self._store(STRING, read_string(source))
            return
        if self._db is None:
            self._skipping = skip_value(source, code, self._version)
        if self._skipping is None:
            self._collection = ValueReader(
                source, code, self._version, None if self._db is None else self._db.limits
            )
        else:
            self._deadline = NO_DEADLINE

    def _store(self, kind: i64, content: bytes | Value) -> None:
        db = self._db
        # Bugs in old versions of Redis left empty collections in files. Redis skips them too.
        if db is not None and (isinstance(content, bytes) or not content.is_gone()):
            if self._has_expired():
                self.expired += 1
            else:
                is_full = self._batch.add(self._key, kind, content, self._deadline)
                if is_full or self._clock != _UNSAID:
                    self._load_entries()
                if self._clock != _UNSAID:
                    db.set_clock(self._key, self._clock)
        self._deadline = NO_DEADLINE
        self._clock = _UNSAID

    def _has_expired(self) -> bool:
        return self._deadline != NO_DEADLINE and self._deadline < self._now

    def _load_entries(self) -> None:
        repeated = None if self._db is None else self._batch.load_into(self._db)
        if repeated is not None:
            raise self._source.corrupt(f"the key {quote(repeated)} occurs twice")

    def _obey(self, opcode: i64) -> None:
        source = self._source
        db = self._db
        if opcode == rdb.OP_DEADLINE:
            self._deadline = max(source.int64(), i64(1))
        elif opcode == rdb.OP_DEADLINE_SECONDS:
            self._deadline = max(i64(read_i32_le(source.take(4), 0)) * 1000, i64(1))
        elif opcode == rdb.OP_IDLE:
            seconds = min(read_length(source), i64(_LONGEST_IDLE))
            if db is not None and not db.access.by_frequency:
                self._clock = db.access.idle_for(seconds)
        elif opcode == rdb.OP_FREQUENCY:
            frequency = source.byte()
            if db is not None and db.access.by_frequency:
                self._clock = db.access.with_frequency(frequency)
        elif opcode == rdb.OP_SELECT:
            self._select(read_length(source))
        elif opcode == rdb.OP_TABLE_SIZES:
            keys = read_length(source)
            read_length(source)
            if db is not None and keys <= source.remaining() // _SMALLEST_ENTRY:
                db.reserve(keys)
        elif opcode == rdb.OP_FUNCTION:
            self.functions.append(read_string(source))
        elif opcode == rdb.OP_END:
            if self._version >= rdb.FIRST_CHECKSUM_VERSION:
                self.has_checksum = verify_checksum(source)
            self._ended = True
        else:
            self._pass_over(opcode)

    def _pass_over(self, opcode: i64) -> None:
        """Skip an opcode that describes the server that wrote the file, and refuse any other."""
        source = self._source
        if opcode == rdb.OP_AUXILIARY:
            read_string(source)
            read_string(source)
        elif opcode == rdb.OP_SLOT_SIZES:
            for _ in range(3):
                read_length(source)
        elif opcode == rdb.OP_SLOT_IMPORT and self._version == rdb.VALKEY_VERSION:
            read_string(source)
            for _bound in range(read_count(source) * 2):
                read_length(source)
        elif opcode == rdb.OP_KEY_METADATA:
            if self._db is not None or not self._selected:
                raise unsupported("a module's metadata on a key")
            self._skipping = skip_key_metadata(source)
        elif opcode == rdb.OP_MODULE_DATA:
            if not self.only_keys:
                raise module_refusal(source)
            self._skipping = skip_module_data(source)
        else:
            raise source.corrupt(f"unknown opcode {opcode}")

    def _select(self, index: i64) -> None:
        self._load_entries()
        self._db = self._database_for(index)
        self._selected = True

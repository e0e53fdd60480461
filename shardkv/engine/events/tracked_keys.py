"""The keys that clients may have cached, kept by the process that owns them."""

from collections import OrderedDict
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.procedures import INVALIDATE, INVALIDATE_ALL, INVALIDATE_PREFIX
from shardkv.engine.shared_state import PREFIXES, scoped
from shardkv.engine.surroundings import Surroundings
from shardkv.store.value import NEVER

EVERY_DB: Final = -1
_NOBODY: Final = 0  # Stands for a key's writer when NOLOOP must hide the change from no one.
_TRIMMED_AT_ONCE: Final = 1000
_KEY_OVERHEAD: Final = 350  # Bytes, for its entry and its set of readers.
_READER_SIZE: Final = 64


@final
class TrackedKeys:
    def __init__(self, surroundings: Surroundings, tenant: int) -> None:
        self._tenant = tenant
        self.key_count: i64 = 0
        self.item_count: i64 = 0  # pairs of a key and a client
        self.memory_limit: i64 = NEVER  # A tenant's.
        self._key_bytes: i64 = 0
        self.flushing_all = False  # one notice will cover every db
        self._shared = surroundings.shared
        self._events = surroundings.events
        self._timers = surroundings.timers
        self._prefixes = self._shared.topic(scoped(PREFIXES, tenant))
        self._readers: dict[int, OrderedDict[bytes, set[int]]] = {}  # by db, oldest key first
        self._broadcasts: dict[tuple[int, bytes], dict[bytes, int]] = {}  # each key's writer

    def remember(self, db: int, key: bytes, client_id: int) -> None:
        table = self._readers.get(db)
        if table is None:
            table = self._readers[db] = OrderedDict()
        readers = table.get(key)
        if readers is None:
            table[key] = {client_id}
            self.key_count += 1
            self.item_count += 1
            self._key_bytes += len(key)
            if self._is_over_limit():
                self._drop_oldest()
        elif client_id not in readers:
            readers.add(client_id)
            self.item_count += 1
        while self._memory() > self.memory_limit:
            self._drop_oldest()

    def changed(self, db: int, key: bytes, writer: int) -> None:
        for prefix in self._prefixes:
            if key.startswith(prefix):
                if not self._broadcasts:
                    self._events.defer(self._broadcast)
                writers = self._broadcasts.setdefault((db, prefix), {})
                writers[key] = writer if writers.get(key, writer) == writer else _NOBODY
        table = self._readers.get(db)
        if table is not None and key in table:
            self._invalidate(db, key, table.pop(key), writer)

    def readers_in(self, db: int) -> OrderedDict[bytes, set[int]]:
        return self._readers.get(db) or OrderedDict()

    def forget(self, db: int) -> None:
        table = self._readers.pop(db, None)
        if table is not None:
            self.key_count -= len(table)
            self._key_bytes -= sum(map(len, table))
            self.item_count -= sum(len(readers) for readers in table.values())

    def flushed(self, db: int) -> None:
        self.forget(db)
        if not self.flushing_all:
            self._events.emit(INVALIDATE_ALL, self._tenant, db)

    def trim_soon(self) -> None:
        """Call it when the limit may have been lowered."""
        if self._is_over_limit():
            self._timers.after(1, self._trim)

    def clear(self) -> None:
        self._readers.clear()
        self.key_count = self.item_count = self._key_bytes = 0

    def _broadcast(self) -> None:
        """Emit one event for each prefix under which keys have changed."""
        if self._broadcasts:
            for db, prefix in sorted(self._broadcasts):
                writers = self._broadcasts[db, prefix]
                self._events.emit(INVALIDATE_PREFIX, self._tenant, db, prefix, writers)
            self._broadcasts = {}

    def _invalidate(self, db: int, key: bytes, readers: set[int], writer: int) -> None:
        self.key_count -= 1
        self._key_bytes -= len(key)
        self.item_count -= len(readers)
        self._events.emit(INVALIDATE, self._tenant, db, key, list(readers), writer)

    def _memory(self) -> i64:
        return self._key_bytes + self.key_count * _KEY_OVERHEAD + self.item_count * _READER_SIZE

    def _is_over_limit(self) -> bool:
        return 0 < self._shared.settings.tracking_table_max_keys < int(self.key_count)

    def _drop_oldest(self) -> None:
        _, db = max([(len(table), db) for db, table in self._readers.items()])
        key, readers = self._readers[db].popitem(last=False)
        self._invalidate(db, key, readers, _NOBODY)

    def _trim(self) -> None:
        for _ in range(_TRIMMED_AT_ONCE):
            if not self._is_over_limit():
                return
            self._drop_oldest()
        self.trim_soon()

"""Carries a store's changes to subscribers and to clients' caches."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.db_numbers import DbNumbers
from shardkv.engine.events.subscriptions import Subscriptions
from shardkv.engine.events.tracked_keys import TrackedKeys
from shardkv.engine.shared_state import CHANNELS, LISTENERS, PATTERNS, scoped
from shardkv.engine.surroundings import Surroundings
from shardkv.protocol.numbers import format_int
from shardkv.store.observers import (
    EVICTED,
    EXPIRED,
    GENERIC,
    KEY_MISS,
    NEW_KEY,
    OVERWRITTEN,
    TYPE_CHANGED,
    KeyspaceObserver,
)
from shardkv.store.value import HASH, LIST, SET, STREAM, STRING, ZSET

_CLASSES: Final = {
    "g": GENERIC,
    "$": 1 << STRING,
    "l": 1 << LIST,
    "s": 1 << SET,
    "h": 1 << HASH,
    "z": 1 << ZSET,
    "t": 1 << STREAM,
    "x": EXPIRED,
    "e": EVICTED,
    "m": KEY_MISS,
    "n": NEW_KEY,
    "o": OVERWRITTEN,
    "c": TYPE_CHANGED,
}
_IN_A: Final = "g$lshztxe"


@final
class KeyspaceNotifier(KeyspaceObserver):
    """While nobody listens, it sets flags that make the store skip these calls altogether."""

    def __init__(
        self, surroundings: Surroundings, subscriptions: Subscriptions, dbs: DbNumbers
    ) -> None:
        super().__init__()
        shared, tenant = surroundings.shared, subscriptions.tenant
        self.tracked = TrackedKeys(surroundings, tenant)
        self._listeners = shared.topic(scoped(LISTENERS, tenant))
        self._dbs = dbs
        self._execution = surroundings.execution
        self._subscriptions = subscriptions
        self._wanted_classes: i64 = 0
        self._by_key = False
        self._by_event = False
        shared.listen(scoped(CHANNELS, tenant), self._subscriptions_changed)
        shared.listen(scoped(PATTERNS, tenant), self._subscriptions_changed)
        shared.listen(scoped(LISTENERS, tenant), self._listeners_changed)
        self._listeners_changed(None)

    def notify(self, db: i64, event: bytes, key: bytes) -> None:
        if self._execution.loading:
            return
        subscriptions = self._subscriptions
        place = format_int(self._dbs.number_of(db)) + b"__:"
        if self._by_key:
            subscriptions.publish(b"__keyspace@" + place + key, event, db)
        if self._by_event:
            subscriptions.publish(b"__keyevent@" + place + event, key, db)

    def invalidate(self, db: i64, key: bytes, by_client: bool) -> None:
        execution = self._execution
        if not execution.loading:
            self.tracked.changed(db, key, execution.client_id if by_client else i64(0))

    def invalidate_all(self, db: i64) -> None:
        self.tracked.flushed(db)

    def configure(self, notify_keyspace_events: str) -> None:
        self.tracked.trim_soon()
        letters = notify_keyspace_events.replace("A", _IN_A)
        self._by_key = "K" in letters
        self._by_event = "E" in letters
        self._wanted_classes = 0
        if self._by_key or self._by_event:
            for letter in letters:
                self._wanted_classes |= _CLASSES.get(letter, 0)
        self._subscriptions_changed(None)

    def _subscriptions_changed(self, key: bytes | None) -> None:
        subscriptions = self._subscriptions
        heard = len(subscriptions.channels.counts) + len(subscriptions.patterns.counts) > 0
        self.event_classes = self._wanted_classes if heard else i64(0)

    def _listeners_changed(self, key: bytes | None) -> None:
        self.tracking = b"trackers" in self._listeners
        if not self.tracking:
            self.tracked.clear()

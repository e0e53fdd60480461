"""What the store tells of changes: watches, blocked clients, subscribers and client caches."""

from typing import Final, final

from mypy_extensions import i64

# Classes of keyspace event. The class of a value type's events is `1 << kind`.
GENERIC: Final = 1 << 6
EXPIRED: Final = 1 << 7
EVICTED: Final = 1 << 8
KEY_MISS: Final = 1 << 9
NEW_KEY: Final = 1 << 10
OVERWRITTEN: Final = 1 << 11
TYPE_CHANGED: Final = 1 << 12

_WATCHED_KEY_OVERHEAD: Final = 350  # Mostly its set of watches.


@final
class Watch:
    """One client's WATCH on the keys of one db."""

    def __init__(self) -> None:
        self.keys: set[bytes] = set()
        self.size = 0  # About the bytes that it takes.
        self.spoiled = False


@final
class Watches:
    """The watches on one db, by their clients' tokens."""

    def __init__(self) -> None:
        self.by_token: dict[int, Watch] = {}
        self.by_key: dict[bytes, set[Watch]] = {}

    def add(self, token: int, key: bytes) -> None:
        watch = self.by_token.setdefault(token, Watch())
        if key not in watch.keys:
            watch.keys.add(key)
            watch.size += len(key) + _WATCHED_KEY_OVERHEAD
        self.by_key.setdefault(key, set()).add(watch)

    def drop(self, token: int) -> None:
        watch = self.by_token.pop(token, None)
        if watch is None:
            return
        for key in watch.keys:
            watching = self.by_key[key]
            watching.remove(watch)
            if not watching:
                del self.by_key[key]

    def spoil(self, key: bytes) -> None:
        watching = self.by_key.get(key)
        if watching is not None:
            for watch in watching:
                watch.spoiled = True


class Waiter:
    """A client that is blocked on some keys. The store only keeps the queues."""


class KeyspaceObserver:
    """Carries keyspace events and invalidations out of the store. This base class drops them."""

    def __init__(self) -> None:
        self.event_classes: i64 = 0
        self.tracking = False

    def notify(self, db: i64, event: bytes, key: bytes) -> None:
        """An event of one of the `event_classes` has happened."""

    def invalidate(self, db: i64, key: bytes, by_client: bool) -> None:
        """A key was changed, or else expired or was evicted. Called while `tracking`."""

    def invalidate_all(self, db: i64) -> None:
        """A db has been emptied or replaced. Called while `tracking`."""

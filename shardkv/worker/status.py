"""What a worker shows the other processes on the scoreboard: its state, changes and memory."""

from collections.abc import Callable
from typing import final

from mypy_extensions import i64

from shardkv.engine.conditions import IS_BUSY
from shardkv.engine.context import ServerContext
from shardkv.engine.shared_state import SETTINGS
from shardkv.ipc.scoreboard import (
    BUSY,
    BUSY_TENANT,
    CHANGES,
    DOWN,
    EVICTABLE,
    EXITING,
    LOADING,
    MEMORY,
    PLAIN_SIZE,
    READY,
    STATE,
    Scoreboard,
)


@final
class WorkerStatus:
    def __init__(self, context: ServerContext, scoreboard: Scoreboard) -> None:
        self._context = context
        self._scoreboard = scoreboard
        self._changes: i64 = 0
        self._evictable: i64 = 0
        self._state: i64 = DOWN
        self._on_next_change: Callable[[], None] | None = None
        context.shared.listen(SETTINGS, self._settings_changed)

    def call_at_next_change(self, callback: Callable[[], None]) -> None:
        self._on_next_change = callback

    def set_loading(self, loading: bool) -> None:
        self._context.conditions.set_loading(loading)
        self.publish()

    def set_exiting(self) -> None:
        self._state = EXITING
        self.publish_one(STATE, EXITING)

    def publish_if_changed(self) -> None:
        if self._context.keyspace.journal.changes != self._changes or self._state == BUSY:
            self.publish()

    def publish(self) -> None:
        context = self._context
        # The callback uses trio, which the thread that stands in for a stuck script must not.
        if self._on_next_change is not None and not context.keyspace.execution.is_suspended:
            self._on_next_change()
            self._on_next_change = None
        self._changes = context.keyspace.journal.changes
        self.publish_one(CHANGES, self._changes)
        self.publish_one(MEMORY, context.keyspace.footprint())
        self.publish_one(PLAIN_SIZE, context.keyspace.plain_size())
        evictable = context.eviction.evictable()
        if evictable != self._evictable:
            self._evictable = evictable
            self.publish_one(EVICTABLE, evictable)
        self.publish_state()

    def publish_state(self) -> None:
        state: i64 = BUSY if self._context.mode & IS_BUSY else READY
        if self._context.conditions.loading:
            state = LOADING
        if state != self._state and self._state != EXITING:
            self._state = state
            self.publish_one(BUSY_TENANT, self._context.conditions.busy_tenant)
            self.publish_one(STATE, state)

    def publish_one(self, stat: i64, value: i64) -> None:
        self._scoreboard.publish(self._context.number, stat, value)

    def _settings_changed(self, key: bytes | None) -> None:
        self._changes = -1  # A new policy changes what can be evicted.

"""Frees large values and flushed tables a slice at a time, so that no client waits for it.

Deleting data only moves it to the queue here, which takes no more memory. But commands that build
and drop large values can fill the queue faster than it is freed. Once the data and the queue
together have grown by some megabytes, such commands free what they drop at once.
"""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.table.table import Table
from shardkv.store.value import STRING, Value

_FREED_AT_ONCE: Final = 32768  # Anything up to this many bytes is not worth queueing.
_ALLOWED_GROWTH: Final = 8 << 20


@final
class LazyFree:
    def __init__(self) -> None:
        self.freed: i64 = 0
        self.has_grown = False  # Something was queued since the last `keep_bounded`.
        self._values: list[tuple[Value, int]] = []  # Each with its share of `_size`.
        self._tables: list[tuple[Table, int]] = []
        self._size: i64 = 0
        self._ceiling: i64 = 0  # The bound on data and queue together, or 0 while none is set.

    def pending(self) -> i64:
        return len(self._values) + len(self._tables)

    def add_value(self, value: Value) -> None:
        # A string is one block, so waiting would only keep its memory from being used again.
        if value.charged > _FREED_AT_ONCE and value.kind != STRING:
            self._values.append((value, value.charged))
            self._size += value.charged
            self.has_grown = True

    def add_table(self, table: Table) -> None:
        size = table.footprint()
        if size > _FREED_AT_ONCE:
            self._tables.append((table, size))
            self._size += size
            self.has_grown = True

    def keep_bounded(self, data_size: i64) -> None:
        """Free what exceeds the ceiling. Call it after a command that has added to the queue.

        It frees no more than commands have added, so none pays for a large backlog.
        """
        self.has_grown = False
        if not self._ceiling:
            self._ceiling = data_size + self._size + _ALLOWED_GROWTH
        room = self._ceiling - data_size
        while self._values and 0 < self._values[-1][1] <= self._size - room:
            self._drop_last_value()
        while self._tables and self._tables[-1][1] <= self._size - room:
            self._size -= self._tables.pop()[1]

    def free_some(self) -> bool:
        """Do one short step of freeing. False when there is nothing that can be freed now."""
        if self._values:
            value = self._values[-1][0]
            in_use = value.shared or value.stored
            if in_use or value.charged <= _FREED_AT_ONCE or value.free_part():
                self._drop_last_value()
            return True
        for at, (table, size) in enumerate(self._tables):
            if table.snapshot_cursor is None:
                contents: list[Value] = []
                if table.free_part(contents):
                    del self._tables[at]
                    self._size -= size
                self._values = [(value, 0) for value in contents]
                return True
        if not self._tables:
            self._ceiling = 0
        return False

    def _drop_last_value(self) -> None:
        self._size -= self._values.pop()[1]
        self.freed += 1

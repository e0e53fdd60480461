"""Large values and flushed tables, freed a slice at a time."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.store.table import Table
from shardkv.store.value import STRING, Value

_FREED_AT_ONCE: Final = 32768  # bytes


@final
class Garbage:
    def __init__(self) -> None:
        self.freed: i64 = 0
        self._values: list[Value] = []
        self._tables: list[Table] = []

    def pending(self) -> i64:
        return len(self._values) + len(self._tables)

    def add_value(self, value: Value) -> None:
        # A string is one block, so waiting would only keep its memory from being used again.
        if value.charged > _FREED_AT_ONCE and value.kind != STRING:
            self._values.append(value)

    def add_table(self, table: Table) -> None:
        if table.footprint() > _FREED_AT_ONCE:
            self._tables.append(table)

    def free_some(self) -> bool:
        """False when there is nothing that can be freed now."""
        if self._values:
            value = self._values[-1]
            in_use = value.shared or value.stored
            if in_use or value.charged <= _FREED_AT_ONCE or value.shred():
                self._values.pop()
                self.freed += 1
            return True
        for table in self._tables:
            if table.sweep is None:
                if table.shred(self._values):
                    self._tables.remove(table)
                return True
        return False

"""Nested values on their way into Lua."""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.scripting.lua_memory import ITEM_OVERHEAD, MOST_AT_ONCE, SMALL, Heap, NoRoom
from shardkv.scripting.outcomes import BadInput

_TABLE_OVERHEAD: Final = 2 * ITEM_OVERHEAD


@final
class Builder:
    """A stack of values, the top ones of which become a table. Any method may raise NoRoom.

    It must not outlive Lua's call: lupa's view of a table points at the coroutine that made it.
    """

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._stack: list[Any] = [None, None, None, None, None, None, None, None]
        self._top: i64 = 0
        self._has_nil = False
        self._room: i64 = SMALL  # what may be added before Lua is measured again

    def add(self, value: object) -> None:
        """A number, a boolean or an object of Lua's."""
        if self._top < len(self._stack):
            self._stack[self._top] = value
        else:
            self._stack.append(value)
        self._top += 1
        self._take_room(ITEM_OVERHEAD)

    def add_text(self, text: bytes) -> None:
        self._room -= len(text)
        self.add(text)

    def add_nil(self) -> None:
        self.add(None)
        self._has_nil = True

    def expect_tables(self, count: i64) -> None:
        """For a reader that has so many tables open, each of which takes memory of Python's."""
        if count > MOST_AT_ONCE:
            self._heap.require(count * _TABLE_OVERHEAD)

    def make_array(self, size: i64) -> None:
        """Of the last `size` values."""
        self._take_room(_TABLE_OVERHEAD)
        items = self._stack[self._top - size : self._top]
        self._top -= size
        # With a nil among the items, `#` depends on whether the table grew one by one.
        if self._has_nil or size > MOST_AT_ONCE:
            self.add(self._heap.table_from(items))
        else:
            self.add(self._heap.list_of(items))

    def make_map(self, size: i64) -> None:
        """Of the last `size` values, which are keys and their values in turn."""
        self._take_room(_TABLE_OVERHEAD)
        stack = self._stack
        end = self._top
        self._top -= size
        members: dict[object, object] = {}
        for at in range(self._top, end, 2):
            key = stack[at]
            if not isinstance(key, bytes):
                self.add(self._odd_map(stack[self._top : end]))
                return
            members[key] = stack[at + 1]
        self.add(self._heap.table_from(members))

    def only_value(self) -> object:
        return self._stack[0]

    def _odd_map(self, items: list[Any]) -> object:
        keys = items[::2]
        for key in keys:
            if key is None or key != key:
                raise BadInput(b"table index is nil" if key is None else b"table index is NaN")
        # In one dict, true and 1 would be the same key.
        pairs = [{key: value} for key, value in zip(keys, items[1::2], strict=True)]
        return self._heap.table_from(*pairs)

    def _take_room(self, size: i64) -> None:
        self._room -= size
        if self._room < 0:
            self._measure_room(size)

    def _measure_room(self, size: i64) -> None:
        """The estimates are generous, so tables that are in Lua by now have left some."""
        for at in range(self._top):
            item = self._stack[at]
            size += ITEM_OVERHEAD + (len(item) if isinstance(item, bytes) else 0)
        self._room = self._heap.room() - size
        # A margin keeps this scan of the stack rare.
        if self._room < size // 32:
            raise NoRoom

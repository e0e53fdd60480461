"""Building nested Lua tables from Python, within the memory limit."""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.scripting.lua_memory import ITEM_OVERHEAD, MOST_AT_ONCE, SMALL, LuaMemory, NoRoom
from shardkv.scripting.outcomes import ITEMS, BadInput

_TABLE_OVERHEAD: Final = 2 * ITEM_OVERHEAD


@final
class Builder:
    """A stack of values. `make_array` and `make_map` replace the top ones with a Lua table.

    Any method may raise NoRoom. A Builder must not outlive the call from Lua that made it, because
    lupa's handle on a table points at the calling coroutine.
    """

    def __init__(self, memory: LuaMemory) -> None:
        self._memory = memory
        self._stack: list[Any] = [None, None, None, None, None, None, None, None]
        self._top: i64 = 0
        self._has_nil = False
        self._room: i64 = SMALL  # Bytes that may be added before Lua's memory is measured again.

    def add(self, value: object) -> None:
        """Push a number, a boolean or a Lua object."""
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
        """Check the limit for a decoder that is `count` tables deep, as each level takes memory."""
        if count > MOST_AT_ONCE:
            self._memory.require(count * _TABLE_OVERHEAD)

    def make_array(self, size: i64) -> None:
        """Replace the top `size` values with an array of them."""
        self._take_room(_TABLE_OVERHEAD)
        items = self._stack[self._top - size : self._top]
        self._top -= size
        # With a nil among the items, `#` depends on whether the table grew one by one.
        if self._has_nil or size > MOST_AT_ONCE:
            self.add(self._memory.table_from(items))
        else:
            self.add(self._memory.list_of(items))

    def make_map(self, size: i64) -> None:
        """Replace the top `size` values, which are alternating keys and values, with a table."""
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
        self.add(self._memory.table_from(members))

    def only_value(self) -> object:
        return self._stack[0]

    def array_for_lua(self) -> object:
        """An array of all the values, as the result of Lua's call.

        If it can, it returns the items and leaves the table to Lua, which saves a call into Lua.
        """
        if self._has_nil or self._top > MOST_AT_ONCE:
            self.make_array(self._top)
            return self.only_value()
        self._take_room(_TABLE_OVERHEAD)
        results: list[object] = [None, ITEMS]
        results.extend(self._stack[: self._top])
        return tuple(results)

    def _odd_map(self, items: list[Any]) -> object:
        keys = items[::2]
        for key in keys:
            if key is None or key != key:
                raise BadInput(b"table index is nil" if key is None else b"table index is NaN")
        # In one dict, true and 1 would be the same key.
        pairs = [{key: value} for key, value in zip(keys, items[1::2], strict=True)]
        return self._memory.table_from(*pairs)

    def _take_room(self, size: i64) -> None:
        self._room -= size
        if self._room < 0:
            self._measure_room(size)

    def _measure_room(self, size: i64) -> None:
        """Replace the running estimate, which errs on the high side, with a measurement."""
        for at in range(self._top):
            item = self._stack[at]
            size += ITEM_OVERHEAD + (len(item) if isinstance(item, bytes) else 0)
        self._room = self._memory.room() - size
        # A margin keeps this scan of the stack rare.
        if self._room < size // 32:
            raise NoRoom

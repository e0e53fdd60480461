"""A Lua state with bounded memory, and the rule for putting Python's values into it."""

from typing import Any, Final, NoReturn, final

from mypy_extensions import i64

# Lua's cost of one more string or table entry beyond its bytes, rounded up.
ITEM_OVERHEAD: Final = 128
_SPARE_REFERENCES: Final = 512


class NoRoom(Exception):
    """The Lua state is too full to take a value."""


@final
class Heap:
    """Lua survives running out of memory only in its own code. Were it to happen while lupa
    copies a value in, Lua would abort or jump over Python's frames. So Python asks `has_room`
    first, and stays within half the limit; the other half covers tables that double.
    """

    def __init__(self, limit: int) -> None:
        from lupa import lua51

        self.runtime: Any = lua51.LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_deny_attribute,
            max_memory=limit,
        )
        self.lua_error: type[Exception] = lua51.LuaError
        self._used: Any = self.runtime.get_memory_used
        self._table_from: Any = self.runtime.table_from
        self.limit: i64 = limit
        self._safe_size: i64 = limit // 2
        # Python's view of a Lua table takes a slot in Lua's registry. Freed slots are reused,
        # so making some now means that a table passed to Python never allocates.
        spare = [self.runtime.table() for _ in range(_SPARE_REFERENCES)]
        spare.clear()

    def close(self) -> None:
        self.runtime = self._used = self._table_from = None

    def used(self) -> i64:
        size: i64 = self._used()
        return size

    def has_room(self, size: i64) -> bool:
        return self.used() + size < self._safe_size

    def table(self, items: object, size: i64) -> object:
        """A Lua table of a list's or dict's items, which take about `size` bytes."""
        if not self.has_room(size + ITEM_OVERHEAD):
            raise NoRoom
        return self._table_from(items)


def _deny_attribute(subject: object, name: object, is_setting: bool) -> NoReturn:
    raise AttributeError("scripts have no access to Python")

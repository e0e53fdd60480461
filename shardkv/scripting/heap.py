"""A Lua state with bounded memory, and the rule for putting Python's values into it."""

from typing import Any, Final, NoReturn, final

from mypy_extensions import i64

NO_MEMORY: Final = b"ERR not enough memory"
# Lua's cost of one more string or table entry beyond its bytes, rounded up.
ITEM_OVERHEAD: Final = 128
# So many values cross in one go. A C function's stack holds 8,000.
MOST_AT_ONCE: Final = 4000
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
        self.table_from: Any = self.runtime.table_from
        self._list_of: Any = self.runtime.eval("function(...) return { ... } end", name="=shardkv")
        self.collect: Any = None  # the Lua function that drops what runs have left, and sweeps
        self.limit: i64 = limit
        self._safe_size: i64 = limit // 2
        # Python's view of a Lua table takes a slot in Lua's registry. Freed slots are reused,
        # so making some now means that a table passed to Python never allocates.
        spare = [self.runtime.table() for _ in range(_SPARE_REFERENCES)]
        spare.clear()

    def close(self) -> None:
        self.runtime = self._used = self.table_from = self._list_of = self.collect = None

    def used(self) -> i64:
        size: i64 = self._used()
        return size

    def room(self) -> i64:
        return self._safe_size - self.used()

    def has_room(self, size: i64) -> bool:
        return size < self.room()

    def require(self, size: i64) -> None:
        if not self.has_room(size):
            raise NoRoom

    def make_room(self, size: i64) -> bool:
        """Only between runs."""
        if self.has_room(size):
            return True
        self.recover()
        return self.has_room(size)

    def recover(self) -> None:
        try:
            self.collect()
        except self.lua_error:
            pass  # Shrinking a table needs memory too; what was swept until then is free.

    def list_of(self, items: list[object]) -> object:
        """Takes up to MOST_AT_ONCE items, in a third of the time of `table_from`."""
        make = self._list_of
        try:
            return make(*items)
        except self.lua_error:  # or the script has been killed, which the watchdog knows
            raise NoRoom from None


def _deny_attribute(subject: object, name: object, is_setting: bool) -> NoReturn:
    raise AttributeError("scripts have no access to Python")

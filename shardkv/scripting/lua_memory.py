"""A Lua state, and the memory limit that applies when Python puts values into it."""

from typing import Any, Final, NoReturn, final

from mypy_extensions import i64

NO_MEMORY: Final = b"ERR not enough memory"
# Lua's cost of one more string or table entry beyond its bytes, rounded up.
ITEM_OVERHEAD: Final = 128
# The most values to pass in one call between Python and Lua. A C function's stack holds 8,000.
MOST_AT_ONCE: Final = 4000
# Measuring the state costs a call into Lua, so values up to this size go in unmeasured.
SMALL: Final = 64 * 1024


class NoRoom(Exception):
    """The Lua state is too full to take a value."""


@final
class LuaMemory:
    """A Lua state with a memory limit.

    Live data may take half the limit, and garbage the rest. lua/watchdog.lua ends a script that
    keeps more. Python asks `has_room` before it copies a large value in.

    lupa's `max_memory` is not used. It makes LuaJIT allocate with malloc, whose addresses on
    aarch64 do not fit in the 47 bits that LuaJIT has for a pointer.
    """

    def __init__(self, limit: int) -> None:
        from lupa import luajit21

        self.runtime: Any = luajit21.LuaRuntime(
            encoding=None,
            register_eval=False,
            register_builtins=False,
            unpack_returned_tuples=True,
            attribute_filter=_deny_attribute,
        )
        # Compiled traces do not call the hook that lets a script be killed.
        self.runtime.execute("jit.off()")
        self.lua_error: type[Exception] = luajit21.LuaError
        self._collector: Any = self.runtime.eval("collectgarbage")
        self.table_from: Any = self.runtime.table_from
        # The Lua function that drops what past runs left, and collects garbage.
        self.collect: Any = None
        self.limit: i64 = limit
        self._is_full = False  # True if the last full collection left no room.

    def close(self) -> None:
        self.runtime = self._collector = self.table_from = self.collect = None

    def used(self) -> i64:
        kilobytes: float = self._collector(b"count")
        return int(kilobytes * 1024)

    def room_for(self, size: i64) -> i64:
        """The bytes that may be added. Garbage is collected if it keeps `size` from fitting."""
        room = self._room()
        if size < room or size >= self.limit // 2:
            return room
        self._collector(b"collect")
        return self._room()

    def has_room(self, size: i64) -> bool:
        return (size <= SMALL and not self._is_full) or size < self.room_for(size)

    def require(self, size: i64) -> None:
        if not self.has_room(size):
            raise NoRoom

    def make_room(self, size: i64) -> bool:
        """Whether `size` bytes fit, after dropping what past runs left if need be.

        No script may be running.
        """
        if self.has_room(size):
            return True
        self.recover()
        return self.has_room(size)

    def recover(self) -> None:
        """Reset the state and collect garbage. No script may be running.

        Call it after any error that Lua raises to Python.
        """
        try:
            self.collect()
        except self.lua_error:
            self.collect()  # The count hook interrupted it, and will not fire again so soon.
        self._is_full = self._room() <= 0

    def _room(self) -> i64:
        return self.limit // 2 - self.used()


def _deny_attribute(subject: object, name: object, is_setting: bool) -> NoReturn:
    raise AttributeError("scripts have no access to Python")

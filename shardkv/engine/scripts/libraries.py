"""The function libraries, as one process sees them.

Shared state has each library's code and the functions that it registers. A process runs a
library's top level only when one of those functions is called there, so a library that is slow to
load delays nobody who does not use it.
"""

import logging
from collections.abc import Iterable
from typing import Any, Final, final

from shardkv.config.tenant import HOST
from shardkv.engine.scripts.script_cache import CODE_OVERHEAD, Program, names_other_dbs
from shardkv.engine.shared_state import FUNCTIONS, SharedState, scoped
from shardkv.protocol.errors import ReplyError
from shardkv.scripting.sandbox import MEMORY_LIMIT, Sandbox

Declaration = tuple[bytes, bytes | None, int]  # A function's name, description and flags.
SharedLibrary = tuple[bytes, list[Declaration]]  # The code as it is stored, and its functions.

# A library that was accepted once gets more time, so that a slow moment does not lose it.
RELOAD_TIME_LIMIT: Final = 10.0
_DECLARATION_OVERHEAD: Final = 32
_log: Final = logging.getLogger("shardkv")


def library_codes(shared: SharedState, tenant: int = HOST) -> dict[bytes, bytes]:
    """Each library's code as it is stored, by the library's name."""
    return {name: library[0] for name, library in shared.topic(scoped(FUNCTIONS, tenant)).items()}


def code_size(codes: Iterable[bytes]) -> int:
    return sum([len(code) + CODE_OVERHEAD for code in codes])


def library_size(code: bytes, functions: list[Any]) -> int:
    """Every process keeps what a library declares, and a loop can make that outgrow its text.

    A Declaration from another process is a list, which compiled code would refuse as a tuple.
    """
    declared = [len(each[0]) + len(each[1] or b"") + _DECLARATION_OVERHEAD for each in functions]
    return max(len(code), sum(declared)) + CODE_OVERHEAD


@final
class Libraries:
    def __init__(self, shared: SharedState, tenant: int) -> None:
        self._shared = shared.topic(scoped(FUNCTIONS, tenant))
        self.lua_limit = MEMORY_LIMIT // 2
        self.text_size = self._measure()
        self._sandbox: Sandbox | None = None
        self._loaded: dict[bytes, list[Program]] = {}  # by library
        # These two are by function name in lower case. The second is rebuilt after a change.
        self._functions: dict[bytes, Program] = {}
        self._library_of: dict[bytes, tuple[bytes, int]] | None = None
        shared.listen(scoped(FUNCTIONS, tenant), self._changed)

    def find(self, name: bytes) -> Program | None:
        """The function of that name, in any case. Its library is loaded if need be."""
        return self._functions.get(name) or self._find_or_load(name.lower())

    def flags_of(self, name: bytes) -> int | None:
        """Those of a function, without running its library, which the proxy must never do."""
        found = self._index().get(name.lower())
        return None if found is None else found[1]

    def used_memory(self, sweep: bool) -> int:
        return 0 if self._sandbox is None else self._sandbox.used_memory(sweep)

    def clear(self) -> None:
        """Drop the Lua state. A running function keeps it until it ends."""
        self._sandbox = None
        self._loaded.clear()
        self._functions.clear()

    def _measure(self) -> int:
        return sum([library_size(entry[0], entry[1]) for entry in self._shared.values()])

    def _index(self) -> dict[bytes, tuple[bytes, int]]:
        """Each function's library and flags."""
        if self._library_of is None:
            self._library_of = {
                function[0].lower(): (library, function[2])
                for library, entry in self._shared.items()
                for function in entry[1]
            }
        return self._library_of

    def _find_or_load(self, name: bytes) -> Program | None:
        found = self._index().get(name)
        if found is not None and found[0] not in self._loaded:
            self._load(found[0])
        return self._functions.get(name)

    def _load(self, library: bytes) -> None:
        if self._sandbox is None:
            self._sandbox = Sandbox(for_functions=True, memory_limit=2 * self.lua_limit)
        sandbox = self._sandbox
        if sandbox.is_running():
            return  # Lua is in use, and the client that asks is about to get BUSY anyway.
        code: bytes = self._shared[library][0]
        programs = self._loaded[library] = []
        try:
            functions = sandbox.load_library(sandbox.compile_library(code), RELOAD_TIME_LIMIT)
        except ReplyError as error:
            _log.error("function library %r does not load: %r", library, error.text)
            return
        crosses = names_other_dbs(code)
        for number, name, _, flags in functions:
            programs.append(Program(sandbox, number, name, code, flags, crosses))
            self._functions[name.lower()] = programs[-1]

    def _changed(self, library: bytes | None) -> None:
        self._library_of = None
        self.text_size = self._measure()
        if library is None:
            self.clear()
            return
        for function in self._loaded.pop(library, []):
            self._functions.pop(function.name.lower(), None)
            function.sandbox.forget(function.number)

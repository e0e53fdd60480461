"""The function libraries. Their code is shared; a process loads them when it first needs them."""

import logging
from typing import Final, final

from shardkv.engine.scripts.script_cache import Program, names_other_dbs
from shardkv.engine.shared_state import FUNCTIONS, SharedState
from shardkv.protocol.errors import ReplyError
from shardkv.scripting.sandbox import LOAD_TIME_LIMIT, Sandbox

# A shared library has loaded in time before. A slow moment must not lose it on one worker.
_RELOAD_TIME_LIMIT: Final = 10.0
_log: Final = logging.getLogger("shardkv")


@final
class Libraries:
    def __init__(self, shared: SharedState) -> None:
        self._codes = shared.topic(FUNCTIONS)
        self._sandbox: Sandbox | None = None
        self._by_library: dict[bytes, list[Program]] = {}
        self._by_name: dict[bytes, Program] = {}
        self._stale = set(self._codes)
        shared.listen(FUNCTIONS, self._changed)

    def find(self, name: bytes) -> Program | None:
        if len(self._stale):
            self._catch_up()
        return self._by_name.get(name) or self._by_name.get(name.lower())

    def functions(self) -> dict[bytes, list[Program]]:
        """By library."""
        self._catch_up()
        return self._by_library

    def try_out(self, code: bytes) -> list[bytes]:
        """The names of the functions that a library would register. Raises ReplyError."""
        functions = self._load(code, LOAD_TIME_LIMIT)
        for function in functions:
            function.sandbox.forget(function.number)
        return [function.name for function in functions]

    def used_memory(self) -> int:
        return 0 if self._sandbox is None else self._sandbox.used_memory()

    def _load(self, code: bytes, time_limit: float) -> list[Program]:
        if self._sandbox is None:
            self._sandbox = Sandbox(for_functions=True)
        crosses = names_other_dbs(code)
        programs: list[Program] = []
        for number, name, description, flags in self._sandbox.load_library(code, time_limit):
            programs.append(Program(self._sandbox, number, name, code, flags, crosses))
            programs[-1].description = description
        return programs

    def _catch_up(self) -> None:
        if self._sandbox is not None and self._sandbox.is_running():
            return  # asked on behalf of a client that is about to hear BUSY
        stale, self._stale = sorted(self._stale), set()
        for library in stale:
            for function in self._by_library.pop(library, []):
                self._by_name.pop(function.name.lower(), None)
                function.sandbox.forget(function.number)
        for library in stale:
            if library in self._codes:
                self._add(library)

    def _add(self, library: bytes) -> None:
        functions: list[Program] = []
        try:
            functions = self._load(self._codes[library], _RELOAD_TIME_LIMIT)
        except ReplyError as error:
            _log.error("function library %r does not load: %r", library, error.text)
        self._by_library[library] = functions
        for function in functions:
            self._by_name[function.name.lower()] = function

    def _changed(self, library: bytes | None) -> None:
        if library is None:
            self._sandbox = None
            self._by_library.clear()
            self._by_name.clear()
            self._stale.clear()
        else:
            self._stale.add(library)

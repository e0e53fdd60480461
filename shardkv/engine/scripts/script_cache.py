"""The scripts that EVALSHA can name.

Every process has their SHA-1s, but only the supervisor has all their text. A worker fetches and
compiles the ones that it runs, and keeps the most recently used compiled.
"""

import re
from functools import cache
from typing import Final, final

from mypy_extensions import i64

from shardkv.engine.command import SERVER
from shardkv.engine.registry import COMMANDS
from shardkv.engine.shared_state import LOADED_SCRIPTS, SEEN_SCRIPTS, scoped
from shardkv.engine.surroundings import Supervisor
from shardkv.scripting.sandbox import MEMORY_LIMIT, Sandbox
from shardkv.scripting.source import script_flags, sha1hex

# Each worker keeps this many of the scripts that came by EVAL and not SCRIPT LOAD, as Redis does.
MOST_SEEN: Final = 500
CODE_OVERHEAD: Final = 512  # What keeping a script or a library costs besides its text.
_MOST_COMPILED: Final = 16 << 20  # Bytes of source text.

# The fields of a script's entry in shared state.
SIZE: Final = 0
FLAGS: Final = 1
_EVICTOR: Final = 2


@cache
def _signs_of_other_dbs() -> tuple[re.Pattern[bytes], list[set[bytes]]]:
    """For each command that can use another db, the words that a script needs for that call.

    The pattern finds any of those words in quotes.
    """
    calls = [
        {command.name, command.dbs.keyword.lower()} - {b""}
        for command in COMMANDS.values()
        if command.dbs.goes_beyond_selected() and command.scope != SERVER
    ]
    words = b"|".join({re.escape(word) for call in calls for word in call})
    return re.compile(rb"""["'\[](%b)["'\]]""" % words, re.I), calls


def names_other_dbs(code: bytes) -> bool:
    """Whether the code looks as if it uses several dbs. This is only a hint."""
    pattern, calls = _signs_of_other_dbs()
    found = {word.lower() for word in pattern.findall(code)}
    return any(call <= found for call in calls)


@final
class Program:
    """A script or a function, ready to run."""

    def __init__(
        self, sandbox: Sandbox, number: int, name: bytes, code: bytes, flags: i64, crosses: bool
    ) -> None:
        self.sandbox = sandbox
        self.number = number
        self.name = name
        self.code = code
        self.flags = flags
        self.looks_as_if_it_crosses = crosses
        self.has_crossed = False  # It has been seen to use another worker's db.
        self.has_run = False
        self.last_use: i64 = 0

    def may_cross(self) -> bool:
        return self.looks_as_if_it_crosses or self.has_crossed


@final
class ScriptCache:
    """One namespace's. It makes a Lua state only when it first compiles a script."""

    def __init__(self, supervisor: Supervisor, process_number: i64, tenant: int) -> None:
        shared = supervisor.shared
        self._process_number = process_number
        self._supervisor = supervisor
        self._tenant = tenant
        self.lua_limit = MEMORY_LIMIT // 2
        self.loaded = shared.topic(scoped(LOADED_SCRIPTS, tenant))
        self._seen = shared.topic(scoped(SEEN_SCRIPTS, tenant))
        self.text_size: i64 = 0  # Of all its scripts, wherever they are kept.
        self._sizes: dict[bytes, int] = {}
        self._sandbox: Sandbox | None = None
        self._by_sha: dict[bytes, Program] = {}
        self.by_body: dict[bytes, Program] = {}
        self.compiled_size: i64 = 0
        self._last_found: Program | None = None
        self.uses: i64 = 0
        self.evicted: i64 = 0
        shared.listen(scoped(LOADED_SCRIPTS, tenant), self._changed)
        shared.listen(scoped(SEEN_SCRIPTS, tenant), self._changed)
        self._changed(None)

    def listing_of(self, sha: bytes) -> list[int] | None:
        """A script's entry in shared state, if it has one. `sha` must be in lower case."""
        listing: list[int] | None = self._seen.get(sha) or self.loaded.get(sha)
        return listing

    def find(self, sha: bytes) -> Program | None:
        program = self._last_found
        if program is not None and program.name == sha:
            return program
        program = self._last_found = self._by_sha.get(sha) or self._by_sha.get(sha.lower())
        if program is not None or self.listing_of(sha.lower()) is None:
            return program
        if self._sandbox is not None and self._sandbox.is_running():
            return None  # Lua is in use, and the client that asks is about to get BUSY anyway.
        body = self._supervisor.fetch_script(self._tenant, sha.lower())
        return None if body is None else self.compile(body)

    def compile(self, body: bytes) -> Program:
        """Compile a script, or raise ReplyError. The caller adds a new one to shared state."""
        program = self.by_body.get(body)
        if program is None:
            flags = script_flags(body)
            if self.compiled_size + len(body) > _MOST_COMPILED:
                self._drop_least_used()
            if self._sandbox is None:
                self._sandbox = Sandbox(memory_limit=2 * self.lua_limit)
            number = self._sandbox.compile(body)
            crosses = names_other_dbs(body)
            program = Program(self._sandbox, number, sha1hex(body), body, flags, crosses)
            self._by_sha[program.name] = self.by_body[body] = program
            self.compiled_size += len(body)
        return program

    def next_to_evict(self, most: i64 = MOST_SEEN) -> bytes | None:
        """If this worker has cached so many scripts for EVAL, the least recently used of them."""
        count: i64 = 0
        oldest = b""
        oldest_use = self.uses + 1
        for sha, seen in self._seen.items():
            if seen[_EVICTOR] == self._process_number:
                count += 1
                program = self._by_sha.get(sha)
                last_use: i64 = i64(0) if program is None else program.last_use
                if last_use < oldest_use:
                    oldest, oldest_use = sha, last_use
        return oldest if count >= most else None

    def used_memory(self, sweep: bool) -> int:
        return 0 if self._sandbox is None else self._sandbox.used_memory(sweep)

    def clear(self) -> None:
        """A new sandbox also forgets cjson's settings. A running script keeps the old one."""
        self._sandbox = self._last_found = None
        self._by_sha.clear()
        self.by_body.clear()
        self.compiled_size = 0

    def _drop(self, sha: bytes) -> None:
        self._last_found = None
        program = self._by_sha.pop(sha, None)
        if program is not None:
            del self.by_body[program.code]
            self.compiled_size -= len(program.code)
            program.sandbox.forget(program.number)

    def _drop_least_used(self) -> None:
        """Drop compiled scripts down to half the limit, so that this sort is seldom needed."""
        for program in sorted(self._by_sha.values(), key=_last_use_of):
            if self.compiled_size > _MOST_COMPILED // 2:
                self._drop(program.name)

    def _changed(self, sha: bytes | None) -> None:
        if sha is None:
            self.clear()
        for each in [*self._sizes, *self._seen, *self.loaded] if sha is None else [sha]:
            self.text_size -= self._sizes.pop(each, 0)
            listing = self.listing_of(each)
            if listing is None:
                self._drop(each)
            else:
                self._sizes[each] = listing[SIZE] + CODE_OVERHEAD
                self.text_size += self._sizes[each]


def _last_use_of(program: Program) -> int:
    return program.last_use

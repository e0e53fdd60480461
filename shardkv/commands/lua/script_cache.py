"""The scripts that EVALSHA can name. Their text is shared; each worker compiles what it runs."""

from typing import Final, final

from mypy_extensions import i64

from shardkv.commands.shared import LOADED_SCRIPTS, SEEN_SCRIPTS, SharedState
from shardkv.scripting.sandbox import Sandbox
from shardkv.scripting.source import literal_commands, script_flags, sha1hex

# Of the scripts that only EVAL has brought, each worker keeps this many, as Redis does.
MOST_SEEN: Final = 500
_CROSS_DB_COMMANDS: Final = frozenset([b"select", b"move", b"copy", b"swapdb", b"flushall"])


def crosses_dbs(code: bytes) -> bool:
    """Whether the code must run under a hold."""
    return not _CROSS_DB_COMMANDS.isdisjoint(literal_commands(code))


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
        self.crosses_dbs = crosses
        self.description: bytes | None = None
        self.last_use: i64 = 0


@final
class ScriptCache:
    def __init__(self, shared: SharedState, host_number: i64) -> None:
        self._host_number = host_number
        self._loaded = shared.topic(LOADED_SCRIPTS)
        self._seen = shared.topic(SEEN_SCRIPTS)
        self._sandbox: Sandbox | None = None
        self._by_sha: dict[bytes, Program] = {}
        self.by_body: dict[bytes, Program] = {}
        self._last_found: Program | None = None
        self.uses: i64 = 0
        self.evicted: i64 = 0
        shared.listen(LOADED_SCRIPTS, self._changed)
        shared.listen(SEEN_SCRIPTS, self._changed)

    def body_of(self, sha: bytes) -> bytes | None:
        """`sha` is in lower case."""
        seen = self._seen.get(sha)
        body: bytes | None = self._loaded.get(sha) if seen is None else seen[0]
        return body

    def find(self, sha: bytes) -> Program | None:
        program = self._last_found  # routing a command and running it both ask
        if program is not None and program.name == sha:
            return program
        program = self._last_found = self._by_sha.get(sha)
        if program is not None:
            return program
        body = self.body_of(sha.lower())
        return None if body is None else self.compile(body)

    def compile(self, body: bytes) -> Program:
        """Raises ReplyError. The caller shares a script that is new."""
        program = self.by_body.get(body)
        if program is None:
            flags = script_flags(body)
            if self._sandbox is None:
                self._sandbox = Sandbox()
            number = self._sandbox.compile(body)
            program = Program(self._sandbox, number, sha1hex(body), body, flags, crosses_dbs(body))
            self._by_sha[program.name] = self.by_body[body] = program
        return program

    def _drop(self, sha: bytes) -> None:
        program = self._by_sha.pop(sha, None)
        if program is not None:
            del self.by_body[program.code]
            program.sandbox.forget(program.number)

    def next_to_evict(self) -> bytes | None:
        """If this worker has its fill of seen scripts, the one that it used longest ago."""
        count: i64 = 0
        oldest = b""
        oldest_use = self.uses + 1
        for sha, seen in self._seen.items():
            if seen[1] == self._host_number:
                count += 1
                program = self._by_sha.get(sha)
                last_use: i64 = i64(0) if program is None else program.last_use
                if last_use < oldest_use:
                    oldest, oldest_use = sha, last_use
        return oldest if count >= MOST_SEEN else None

    def used_memory(self) -> int:
        return 0 if self._sandbox is None else self._sandbox.used_memory()

    def _changed(self, sha: bytes | None) -> None:
        self._last_found = None
        if sha is None:
            # A new sandbox also forgets cjson's settings. A running script keeps the old one.
            self._sandbox = None
            self._by_sha.clear()
            self.by_body.clear()
        elif self.body_of(sha) is None:
            self._drop(sha)

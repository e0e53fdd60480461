"""A Lua state, and the scripts or function libraries that are compiled in it."""

import random
from functools import partial
from importlib import resources
from typing import Any, Final, NamedTuple, final

from shardkv.protocol.errors import ReplyError
from shardkv.scripting import dialect, outcomes, results, tables
from shardkv.scripting.bridge import Bridge
from shardkv.scripting.codecs.exports import Codecs
from shardkv.scripting.lua_memory import ITEM_OVERHEAD, MOST_AT_ONCE, NO_MEMORY, LuaMemory, NoRoom
from shardkv.scripting.outcomes import BadInput
from shardkv.scripting.runner import Runner
from shardkv.scripting.source import BAD_NAME, FLAGS, sha1hex, without_shebang
from shardkv.scripting.watchdog import ScriptHost, Watchdog

MEMORY_LIMIT: Final = 2 * 1024**3
LOAD_TIME_LIMIT: Final = 0.5
_NOT_REGISTERED: Final = b"ERR Error registering functions: "
LOAD_TIMED_OUT: Final = _NOT_REGISTERED + b"ERR FUNCTION LOAD timeout"

_QUICK_TO_SWEEP: Final = 1024**2
# Read at import, since what is installed may change under a running server.
_SOURCES: Final = {
    file.name.removesuffix(".lua").encode(): file.read_bytes()
    for file in (resources.files("shardkv.scripting") / "lua").iterdir()
}


class Function(NamedTuple):
    program: int
    name: bytes
    description: bytes | None
    flags: int


@final
class _LoadingHost(ScriptHost):
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def time_limit(self) -> float:
        return self._seconds

    def pulse(self, is_stuck: bool) -> bool:
        return True


@final
class Sandbox:
    """One Lua state, either for EVAL's scripts or for libraries.

    Compiled code stays in Lua. Python refers to it by a number, called a program.
    """

    _has_lua = False  # If __init__ fails before it sets this, __del__ has nothing to close.

    def __init__(self, for_functions: bool = False, memory_limit: int = MEMORY_LIMIT) -> None:
        self._memory = LuaMemory(memory_limit)
        self._watchdog = Watchdog()
        self._bridge = Bridge(self._memory, self._watchdog)
        self._codecs = Codecs(self._memory, self._watchdog)
        self._dialect = dialect.Dialect(memory_limit)
        self._chunk_name = b"@user_function" if for_functions else b"@user_script"
        self._has_lua = True
        self._registered: list[Function] = []
        self._forgotten: list[int] = []
        exports = self._boot(for_functions)
        self._compile: Any = exports[b"compile"]
        self._load_library: Any = exports[b"load_library"]
        self._forget: Any = exports[b"forget"]
        self._switch_user: Any = exports[b"switch_user"]
        self._memory.collect = exports[b"collect"]
        self.runner = Runner(self._memory, self._watchdog, self._bridge, exports)
        self._user_dbs: frozenset[int] | None = None
        self._switch_to(None)
        self._empty_size = self._last_size = self._memory.used()

    def __del__(self) -> None:
        # Lua and the bridge refer to each other. The server runs no full garbage collections, so
        # the cycle must be broken by hand.
        if self._has_lua:
            self._memory.close()

    def is_running(self) -> bool:
        return self._watchdog.running

    def stand_in(self) -> bool:
        """For another thread. See watchdog.py."""
        return self._watchdog.stand_in()

    def used_memory(self, sweep: bool = True) -> int:
        """The bytes that scripts use. `sweep` collects garbage first, unless that would be slow."""
        if not self._watchdog.is_standing_in:
            if sweep and self._memory.used() < _QUICK_TO_SWEEP and not self.is_running():
                self._memory.recover()
            self._last_size = self._memory.used()
        return max(0, self._last_size - self._empty_size)

    def compile(self, body: bytes) -> int:
        """Compile an EVAL body, whose shebang must be valid. Raises ReplyError."""
        source = without_shebang(body)
        return self._compiled(source, b"ERR Error compiling script (new function): ")

    def compile_library(self, code: bytes) -> int:
        """The program of a library's top level. Its shebang must be valid. Raises ReplyError."""
        return self._compiled(without_shebang(code), b"ERR Error compiling function: ")

    def load_library(self, program: int, time_limit: float) -> list[Function]:
        """Run a library's top level, once, and return what it registered. Raises ReplyError.

        The time limit is checked between Lua's instructions, so a slow string method outlasts it.
        """
        self._watchdog.begin(_LoadingHost(time_limit))
        problem: bytes | None
        try:
            problem = self._load_library(program)
        except self._memory.lua_error:
            problem = NO_MEMORY
        timed_out = self._watchdog.end()
        functions = self._registered.copy()
        self._registered.clear()
        if timed_out or problem is not None:
            self._forgotten.extend([function.program for function in functions])
            self._memory.recover()
            raise ReplyError(LOAD_TIMED_OUT if timed_out else _NOT_REGISTERED + (problem or b""))
        if not functions:
            raise ReplyError(b"ERR No functions registered")
        return functions

    def set_user_dbs(self, dbs: frozenset[int] | None) -> None:
        """Give the next scripts the cjson settings and random state of the users of these dbs.

        None stands for `alldbs`. See lua/user_state.lua.
        """
        if dbs is not self._user_dbs and dbs != self._user_dbs:
            self._switch_to(dbs)

    def forget(self, program: int) -> None:
        """Frees a program at the next compilation, so this is safe while a script runs."""
        self._forgotten.append(program)

    def _switch_to(self, dbs: frozenset[int] | None) -> None:
        owner = b"all" if dbs is None else b",".join([b"%d" % db for db in sorted(dbs)])
        seed = random.getrandbits(32)
        try:
            self._switch_user(owner, seed)
        except self._memory.lua_error:
            self._memory.recover()
            self._switch_user(owner, seed)
        self._user_dbs = dbs

    def _compiled(self, source: bytes, error_prefix: bytes) -> int:
        while self._forgotten:
            try:
                self._forget(self._forgotten[-1])
                self._forgotten.pop()
            except self._memory.lua_error:
                self._memory.recover()
        try:
            source = self._dialect.translate(source, self._chunk_name)
        except BadInput as error:
            raise ReplyError(error_prefix + error.text) from None
        except NoRoom:
            raise ReplyError(NO_MEMORY) from None
        if not self._memory.make_room(len(source) + ITEM_OVERHEAD):
            raise ReplyError(NO_MEMORY)
        try:
            result: int | bytes = self._compile(source)
        except self._memory.lua_error:
            self._memory.recover()
            raise ReplyError(NO_MEMORY) from None
        if isinstance(result, bytes):
            raise ReplyError(error_prefix + result)
        return result

    def _boot(self, for_functions: bool) -> Any:
        table_from = self._memory.table_from
        host = {
            b"call_listed": self._bridge.call_listed,
            b"permits_listed": self._bridge.permits_listed,
            b"set_protocol": self._bridge.set_protocol,
            b"log": self._bridge.log,
            b"must_stop": self._watchdog.must_stop,
            b"configure_json": self._codecs.configure_json,
            b"decode_json": self._codecs.decode_json,
            b"quote_json": self._codecs.quote_json,
            b"decode_msgpack": self._codecs.decode_msgpack,
            b"decode_msgpack_from": self._codecs.decode_msgpack_from,
            b"unpack_float": self._codecs.unpack_float,
            b"sha1hex": sha1hex,
            b"translate": partial(_translate, self._dialect, self._watchdog),
            b"register": partial(_register, self._registered),
            b"for_functions": for_functions,
            b"outcomes": table_from(outcomes.BY_NAME),
            b"results": table_from(results.BY_NAME),
            b"tags": table_from(tables.BY_NAME),
            b"FLAGS": table_from(FLAGS),
            b"CHUNK_NAME": self._chunk_name,
            b"PASS": dialect.PASS,
            b"LIST": dialect.LIST,
            b"ARG": dialect.ARG,
            b"BAD_NAME": BAD_NAME,
            b"MEMORY_LIMIT": self._memory.limit,
            b"MOST_AT_ONCE": MOST_AT_ONCE,
        }
        boot = _SOURCES[b"boot"]
        return self._memory.runtime.execute(
            boot, table_from(_SOURCES), table_from(host), name="=shardkv"
        )


def _translate(lua: dialect.Dialect, watchdog: Watchdog, source: bytes, name: bytes) -> object:
    try:
        return lua.translate(source, name)
    except BaseException as fault:
        return watchdog.answer_for(fault)


def _register(
    registered: list[Function], program: int, name: bytes, description: bytes | None, flags: int
) -> None:
    registered.append(Function(program, name, description, flags))

"""Compiles and runs Lua scripts and function libraries."""

import random
from functools import partial
from importlib import resources
from typing import Any, Final, NamedTuple, final

from mypy_extensions import i64

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import Reply
from shardkv.scripting import bridge
from shardkv.scripting.bridge import Bridge, ScriptHost
from shardkv.scripting.heap import ITEM_OVERHEAD, Heap
from shardkv.scripting.source import BAD_NAME, FLAGS, compilable

MEMORY_LIMIT: Final = 2 * 1024**3
LOAD_TIME_LIMIT: Final = 0.5

_WORDS_AT_ONCE: Final = 32
# A C function's stack holds 8,000 values.
_MOST_DIRECT_ARGUMENTS: Final = 4000
_QUICK_TO_SWEEP: Final = 1024**2
_NO_MEMORY: Final = b"ERR not enough memory"
_KILLED: Final = b"ERR Script killed by user with SCRIPT KILL..."

# A run returns a plain value (a string, a number or nil), or one of these and what it names.
_PLAIN_ARRAY: Final = 1  # its items
_ENCODED: Final = 2  # RESP, and `counted`
_FAILED: Final = 3  # a message, `counted` and a place


class RunError(ReplyError):
    """`counted` if it is a command's error, which the statistics have seen already."""

    def __init__(self, text: bytes, counted: bool) -> None:
        super().__init__(text)
        self.counted = counted


class Function(NamedTuple):
    program: int
    name: bytes
    description: bytes | None
    flags: int


@final
class _LoadingHost(ScriptHost):
    def pulse(self) -> bool:
        return True


@final
class Sandbox:
    """One Lua state, for EVAL's scripts or for libraries. Compiled code is known by number."""

    _has_lua = False  # until then `__del__` has nothing to read

    def __init__(self, for_functions: bool = False, memory_limit: int = MEMORY_LIMIT) -> None:
        self._heap = Heap(memory_limit)
        self._bridge = Bridge(self._heap)
        self._has_lua = True
        self._registered: list[Function] = []
        self._forgotten: list[int] = []
        runner = self._boot(for_functions)
        self._compile: Any = runner[b"compile"]
        self._load_library: Any = runner[b"load_library"]
        self._run: Any = runner[b"run"]
        self._run_with_tables: Any = runner[b"run_with_tables"]
        self._forget: Any = runner[b"forget"]
        self._collect: Any = runner[b"collect"]
        self._empty_size = self._heap.used()

    def __del__(self) -> None:
        # Lua holds the bridge, which holds Lua, and a server never collects old cycles.
        if self._has_lua:
            self._bridge.set_json_null(None)
            self._heap.close()

    def is_running(self) -> bool:
        return self._bridge.running

    def used_memory(self) -> int:
        """What scripts take. It includes their garbage only where sweeping would be slow."""
        if self._heap.used() < _QUICK_TO_SWEEP and not self.is_running():
            self._recover()
        return max(0, self._heap.used() - self._empty_size)

    def compile(self, body: bytes) -> int:
        """The program of an EVAL body whose shebang is sound. Raises ReplyError."""
        return self._compiled(body, b"ERR Error compiling script (new function): ")

    def load_library(self, code: bytes, time_limit: float = LOAD_TIME_LIMIT) -> list[Function]:
        """Runs a library whose shebang is sound. Raises ReplyError."""
        program = self._compiled(code, b"ERR Error compiling function: ")
        self._bridge.begin(_LoadingHost(), time_limit)
        problem: bytes | None
        try:
            problem = self._load_library(program)
        except self._heap.lua_error:
            problem = _NO_MEMORY
        if self._bridge.end():
            problem = b"ERR FUNCTION LOAD timeout"
        functions = self._registered.copy()
        self._registered.clear()
        if problem is not None:
            self._forgotten.extend([function.program for function in functions])
            self._recover()
            raise ReplyError(b"ERR Error registering functions: " + problem)
        if not functions:
            raise ReplyError(b"ERR No functions registered")
        return functions

    def forget(self, program: int) -> None:
        """Frees a program at the next compilation, so this is safe while a script runs."""
        self._forgotten.append(program)

    def run(
        self,
        host: ScriptHost,
        program: int,
        name: bytes,
        arguments: list[bytes],
        key_count: i64,
        reply: Reply,
        time_limit: float,
    ) -> None:
        """Runs a program whose first `key_count` arguments are keys. Raises RunError.

        `name` is for error messages. The host's pulse starts after `time_limit` seconds.
        """
        protocol = 3 if reply.resp3 else 2
        size: i64 = 0
        for argument in arguments:
            size += len(argument) + ITEM_OVERHEAD
        if not self._make_room(size + 3 * ITEM_OVERHEAD):
            raise RunError(_NO_MEMORY, False)
        self._bridge.begin(host, time_limit)
        result: object
        try:
            if len(arguments) <= _MOST_DIRECT_ARGUMENTS:
                result = self._run(program, protocol, key_count, *arguments)
            else:
                keys = self._heap.runtime.table_from(arguments[:key_count])
                others = self._heap.runtime.table_from(arguments[key_count:])
                result = self._run_with_tables(program, protocol, keys, others)
        except self._heap.lua_error:
            result = (_FAILED, _NO_MEMORY, False, False)
        killed = self._bridge.end()
        if not isinstance(result, tuple):
            _write_plain(reply, result)
            return
        form: i64 = result[0]
        if form == _PLAIN_ARRAY:
            reply.array(len(result) - 1)
            for at in range(1, len(result)):
                _write_plain(reply, result[at])
        elif form == _ENCODED:
            encoded: bytes = result[1]
            if encoded.startswith(b"-"):
                raise RunError(encoded[1:-2], result[2])
            reply.raw(encoded)
        else:
            _, message, counted, place = result
            if message == _NO_MEMORY:
                self._recover()
            origin = b" script: " + name + (b", on " + place if place else b"") + b"."
            raise RunError((_KILLED if killed else message) + origin, counted)

    def _compiled(self, body: bytes, error_prefix: bytes) -> int:
        while self._forgotten:
            self._forget(self._forgotten.pop())
        source = compilable(body)
        if not self._make_room(len(source) + ITEM_OVERHEAD):
            raise ReplyError(_NO_MEMORY)
        try:
            result: int | bytes = self._compile(source)
        except self._heap.lua_error:
            raise ReplyError(_NO_MEMORY) from None
        if isinstance(result, bytes):
            raise ReplyError(error_prefix + result)
        return result

    def _make_room(self, size: i64) -> bool:
        if self._heap.has_room(size):
            return True
        self._recover()
        return self._heap.has_room(size)

    def _recover(self) -> None:
        try:
            self._collect()
        except self._heap.lua_error:
            pass  # Shrinking a table needs memory too; what was swept until then is free.

    def _boot(self, for_functions: bool) -> Any:
        sources = {
            file.name.removesuffix(".lua").encode(): file.read_bytes()
            for file in (resources.files("shardkv.scripting") / "lua").iterdir()
        }
        host = {
            b"call": self._bridge.call,
            b"stash": self._bridge.stash,
            b"call_stashed": self._bridge.call_stashed,
            b"permits_stashed": self._bridge.permits_stashed,
            b"must_stop": self._bridge.must_stop,
            b"protocol": self._bridge.get_protocol,
            b"set_protocol": self._bridge.set_protocol,
            b"sha1hex": self._bridge.sha1hex,
            b"format_double": self._bridge.format_double,
            b"set_json_null": self._bridge.set_json_null,
            b"decode_json": self._bridge.decode_json,
            b"log": self._bridge.log,
            b"register": partial(_register, self._registered),
            b"for_functions": for_functions,
            b"seed": random.getrandbits(32),
            b"FLAGS": self._heap.table(FLAGS, 0),
            b"BAD_NAME": BAD_NAME,
            b"WORDS_AT_ONCE": _WORDS_AT_ONCE,
            b"PLAIN_ARRAY": _PLAIN_ARRAY,
            b"ENCODED": _ENCODED,
            b"FAILED": _FAILED,
            b"OK": bridge.OK,
            b"STATUS": bridge.STATUS,
            b"ERROR": bridge.ERROR,
            b"BAD_WORD": bridge.BAD_WORD,
            b"NO_WORDS": bridge.NO_WORDS,
            b"NO_ROOM": bridge.NO_ROOM,
        }
        boot = sources.pop(b"boot")
        return self._heap.runtime.execute(
            boot, self._heap.table(sources, 0), self._heap.table(host, 0), name="=shardkv"
        )


def _register(
    registered: list[Function], program: int, name: bytes, description: bytes | None, flags: int
) -> None:
    registered.append(Function(program, name, description, flags))


def _write_plain(reply: Reply, value: object) -> None:
    if isinstance(value, bytes):
        reply.bulk(value)
    elif isinstance(value, int):
        reply.integer(value)
    elif isinstance(value, float):
        # C's conversion, as on x86.
        reply.integer(int(value) if abs(value) < 2.0**63 else -(2**63))
    else:
        reply.null()

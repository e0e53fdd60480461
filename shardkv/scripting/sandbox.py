"""Compiles and runs Lua scripts and function libraries."""

import random
from functools import partial
from importlib import resources
from typing import Any, Final, NamedTuple, final

from mypy_extensions import i64

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import Reply
from shardkv.scripting import last_call, outcomes, results
from shardkv.scripting.bridge import Bridge
from shardkv.scripting.codecs import Codecs
from shardkv.scripting.command_words import BadWords, listed_words, passed_words
from shardkv.scripting.heap import ITEM_OVERHEAD, MOST_AT_ONCE, Heap, NoRoom
from shardkv.scripting.source import BAD_NAME, FLAGS, keep_frames, without_shebang
from shardkv.scripting.watchdog import ScriptHost, Watchdog

MEMORY_LIMIT: Final = 2 * 1024**3
LOAD_TIME_LIMIT: Final = 0.5

_QUICK_TO_SWEEP: Final = 1024**2
_NO_MEMORY: Final = b"ERR not enough memory"
_KILLED: Final = b"ERR Script killed by user with SCRIPT KILL..."
_OUT_OF_MEMORY: Final[tuple[Any, ...]] = (results.FAILED, _NO_MEMORY, False, False)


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
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds

    def time_limit(self) -> float:
        return self._seconds

    def pulse(self) -> bool:
        return True


@final
class Sandbox:
    """One Lua state, for EVAL's scripts or for libraries. Compiled code is known by number."""

    _has_lua = False  # until then `__del__` has nothing to read

    def __init__(self, for_functions: bool = False, memory_limit: int = MEMORY_LIMIT) -> None:
        self._heap = Heap(memory_limit)
        self._watchdog = Watchdog()
        self._bridge = Bridge(self._heap, self._watchdog)
        self._codecs = Codecs(self._heap, self._watchdog)
        self._has_lua = True
        self._registered: list[Function] = []
        self._forgotten: list[int] = []
        runner = self._boot(for_functions)
        self._compile: Any = runner[b"compile"]
        self._load_library: Any = runner[b"load_library"]
        self._run: Any = runner[b"run"]
        self._next_piece: Any = runner[b"next_piece"]
        self._forget: Any = runner[b"forget"]
        self._collect: Any = runner[b"collect"]
        self._empty_size = self._heap.used()

    def __del__(self) -> None:
        # Lua holds the bridge, which holds Lua, and a server never collects old cycles.
        if self._has_lua:
            self._codecs.set_json_null(None)
            self._heap.close()

    def is_running(self) -> bool:
        return self._watchdog.running

    def used_memory(self) -> int:
        """What scripts take. It includes their garbage only where sweeping would be slow."""
        if self._heap.used() < _QUICK_TO_SWEEP and not self.is_running():
            self._recover()
        return max(0, self._heap.used() - self._empty_size)

    def compile(self, body: bytes) -> int:
        """The program of an EVAL body whose shebang is sound. Raises ReplyError."""
        source = last_call.delegate(without_shebang(body))
        return self._compiled(source, b"ERR Error compiling script (new function): ")

    def load_library(self, code: bytes, time_limit: float = LOAD_TIME_LIMIT) -> list[Function]:
        """Runs a library whose shebang is sound. Raises ReplyError."""
        program = self._compiled(without_shebang(code), b"ERR Error compiling function: ")
        self._watchdog.begin(_LoadingHost(time_limit))
        problem: bytes | None
        try:
            problem = self._load_library(program)
        except self._heap.lua_error:
            problem = _NO_MEMORY
        if self._watchdog.end():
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
        words: list[bytes],
        key_count: i64,
        reply: Reply,
    ) -> None:
        """Runs a program. Raises RunError, whose message has `name` in it.

        `words` are the arguments of EVAL: the keys start at the third.
        """
        size: i64 = ITEM_OVERHEAD
        for word in words:
            size += len(word) + ITEM_OVERHEAD
        if not self._make_room(size):
            raise RunError(_NO_MEMORY, False)
        self._bridge.protocol = 2
        self._watchdog.begin(host)
        result: object
        try:
            result = self._enter(program, words, key_count)
        except self._heap.lua_error:
            result = _OUT_OF_MEMORY
        killed = self._watchdog.end()
        has_booleans = self._bridge.protocol == 3
        if not isinstance(result, tuple):
            results.write_value(reply, result, has_booleans)
            return
        form: i64 = result[0]
        while form == results.MORE:
            results.write_piece(reply, result, has_booleans)
            result = self._another_piece()
            form = result[0]
        if form == results.LAST:
            results.write_piece(reply, result, has_booleans)
        elif form == results.REFUSED:
            raise RunError(results.one_line(result[1]), result[2])
        elif form == results.FAILED:
            _, message, counted, place = result
            if message == _NO_MEMORY:
                self._recover()
            raise RunError((_KILLED if killed else message) + _origin(name, place), counted)
        else:
            self._run_last_call(host, name, result, reply)

    def _run_last_call(
        self, host: ScriptHost, name: bytes, result: tuple[Any, ...], reply: Reply
    ) -> None:
        form: i64 = result[0]
        counted = False
        try:
            if form == results.LAST_CALL:
                command, args = passed_words(result, 2)
            else:
                command, args = listed_words(result[2], result[3], self._heap.limit)
        except BadWords as error:
            message = error.text
        except NoRoom:
            message = _NO_MEMORY
        else:
            encoded = host.dispatch(command, args, 2)
            if encoded[0] != ord("-"):
                last_call.relay(encoded, reply)
                return
            message, counted = encoded[1:-2], True
        raise RunError(message + _origin(name, b"@user_script:%d" % result[1]), counted)

    def _enter(self, program: int, words: list[Any], key_count: i64) -> object:
        run = self._run
        if len(words) > MOST_AT_ONCE:
            table_from = self._heap.table_from
            others = 2 + key_count
            return run(program, None, table_from(words[2:others]), table_from(words[others:]))
        row = words.copy()
        row[0] = program
        row[1] = key_count
        return run(*row)

    def _another_piece(self) -> tuple[Any, ...]:
        try:
            piece: tuple[Any, ...] = self._next_piece()
        except self._heap.lua_error:
            return _OUT_OF_MEMORY
        return piece

    def _compiled(self, source: bytes, error_prefix: bytes) -> int:
        while self._forgotten:
            self._forget(self._forgotten.pop())
        source = keep_frames(source)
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
        table_from = self._heap.table_from
        host = {
            b"call": self._bridge.call,
            b"call_listed": self._bridge.call_listed,
            b"permits_listed": self._bridge.permits_listed,
            b"set_protocol": self._bridge.set_protocol,
            b"log": self._bridge.log,
            b"must_stop": self._watchdog.must_stop,
            b"set_json_null": self._codecs.set_json_null,
            b"configure_json": self._codecs.configure_json,
            b"decode_json": self._codecs.decode_json,
            b"quote_json": self._codecs.quote_json,
            b"decode_msgpack": self._codecs.decode_msgpack,
            b"pack_number": self._codecs.pack_number,
            b"pack_float": self._codecs.pack_float,
            b"unpack_float": self._codecs.unpack_float,
            b"wide_and": self._codecs.wide_and,
            b"sha1hex": self._codecs.sha1hex,
            b"register": partial(_register, self._registered),
            b"for_functions": for_functions,
            b"seed": random.getrandbits(32),
            b"outcomes": table_from(outcomes.BY_NAME),
            b"results": table_from(results.BY_NAME),
            b"FLAGS": table_from(FLAGS),
            b"LAST_CALL": last_call.NAME,
            b"BAD_NAME": BAD_NAME,
            b"MEMORY_LIMIT": self._heap.limit,
            b"MOST_AT_ONCE": MOST_AT_ONCE,
        }
        boot = sources.pop(b"boot")
        return self._heap.runtime.execute(
            boot, table_from(sources), table_from(host), name="=shardkv"
        )


def _register(
    registered: list[Function], program: int, name: bytes, description: bytes | None, flags: int
) -> None:
    registered.append(Function(program, name, description, flags))


def _origin(name: bytes, place: bytes | bool) -> bytes:
    return b" script: " + name + (b", on " + place if isinstance(place, bytes) else b"") + b"."

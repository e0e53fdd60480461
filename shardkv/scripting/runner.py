"""Running a compiled script or function, from passing its arguments to writing its reply.

Scripts run in one long-lived Lua coroutine. Python resumes it with a program and its arguments. It
yields each command that the script calls, is resumed with the reply, and at last yields the result
(see results.py). Lua could call Python instead, but lupa takes twice as long over a call, and
quadratic time over its arguments.
"""

from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import Reply
from shardkv.scripting import results
from shardkv.scripting.bridge import Bridge
from shardkv.scripting.lua_memory import ITEM_OVERHEAD, MOST_AT_ONCE, NO_MEMORY, LuaMemory
from shardkv.scripting.watchdog import ScriptHost, Watchdog

_KILLED: Final = b"ERR Script killed by user with SCRIPT KILL..."
_OUT_OF_MEMORY: Final[tuple[Any, ...]] = (results.FAILED, NO_MEMORY, False, False)


class RunError(ReplyError):
    """A script failed. `counted` means that a command's error caused it, which INFO has counted."""

    def __init__(self, text: bytes, counted: bool) -> None:
        super().__init__(text)
        self.counted = counted


class AbortScript(Exception):
    """Raised by `ScriptHost.dispatch` to end the script at once.

    The script cannot catch it and runs no further command. `Runner.run` writes nothing to the
    reply, and raises the same exception.
    """


@final
class Runner:
    def __init__(self, memory: LuaMemory, watchdog: Watchdog, bridge: Bridge, exports: Any) -> None:
        self._memory = memory
        self._watchdog = watchdog
        self._bridge = bridge
        self._serve: Any = exports[b"serve"]
        self._resume: Any = None  # It is None while there is no coroutine.
        self._next_piece: Any = exports[b"next_piece"]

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
        if not self._memory.make_room(size):
            raise RunError(NO_MEMORY, False)
        self._bridge.protocol = 2
        self._watchdog.begin(host)
        result: object
        try:
            result = self._run_to_end(self._request(program, words, key_count))
        except self._memory.lua_error:
            result = _OUT_OF_MEMORY
        if result is _OUT_OF_MEMORY:
            # Recover first, since `end` may raise an exception from the ScriptHost.
            self._memory.recover()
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
        if form == results.ITEMS:
            reply.array(len(result) - 1)
            results.write_piece(reply, result, has_booleans)
        elif form == results.LAST:
            results.write_piece(reply, result, has_booleans)
        elif form == results.REFUSED:
            raise RunError(results.one_line(result[1]), result[2])
        else:
            _, message, counted, place = result
            if message == NO_MEMORY:
                self._memory.recover()
            raise RunError((_KILLED if killed else message) + _origin(name, place), counted)

    def _request(self, program: int, words: list[Any], key_count: i64) -> tuple[object, ...]:
        if len(words) > MOST_AT_ONCE:
            table_from = self._memory.table_from
            others = 2 + key_count
            return program, None, table_from(words[2:others]), table_from(words[others:])
        row = words.copy()
        row[0] = program
        row[1] = key_count
        return tuple(row)

    def _run_to_end(self, request: tuple[object, ...]) -> object:
        resume = self._resume
        self._resume = None  # A coroutine that an exception interrupts is not used again.
        if resume is None:
            resume = self._serve.coroutine().send
            resume(None)
        yielded: object = resume(request)
        while isinstance(yielded, tuple):
            form: i64 = yielded[0]
            if form != results.COMMAND:
                break
            yielded = resume(self._bridge.call(yielded))
        self._resume = resume
        return yielded

    def _another_piece(self) -> tuple[Any, ...]:
        try:
            piece: tuple[Any, ...] = self._next_piece()
        except self._memory.lua_error:
            return _OUT_OF_MEMORY
        return piece


def _origin(name: bytes, place: bytes | bool) -> bytes:
    return b" script: " + name + (b", on " + place if isinstance(place, bytes) else b"") + b"."

"""What a running script can ask of Python."""

import logging
import time
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.protocol.numbers import format_double, format_int
from shardkv.protocol.words import quote
from shardkv.scripting import replies
from shardkv.scripting.heap import ITEM_OVERHEAD, Heap, NoRoom
from shardkv.scripting.json_decode import JsonReader
from shardkv.scripting.json_tokens import JsonError, Tokens
from shardkv.scripting.source import sha1hex

# A call returns a value, or a value and one of these outcomes.
STATUS: Final = 1
ERROR: Final = 2
BAD_WORD: Final = 3
NO_WORDS: Final = 4
NO_ROOM: Final = 5
STOPPED: Final = 6
OK: Final = 7

NEVER: Final = float("inf")
_SECONDS_BETWEEN_PULSES: Final = 0.001
_LARGEST_WHOLE_WORD: Final = 2**62 - 1
_OK: Final[object] = (None, OK)
_monotonic: Final = time.monotonic
_LOG_LEVELS: Final = (logging.DEBUG, logging.DEBUG + 5, logging.INFO, logging.WARNING)
_log: Final = logging.getLogger("shardkv")


@mypyc_attr(allow_interpreted_subclasses=True)
class ScriptHost:
    """The server, as a script sees it. No method may call back into the sandbox that asked."""

    def dispatch(self, words: list[bytes], protocol: i64) -> bytes:
        """Executes a command and returns its reply in that version of RESP."""
        raise NotImplementedError

    def permits(self, words: list[bytes]) -> bool | None:
        """Whether the caller may run a command, or None if there is no such command."""
        raise NotImplementedError

    def pulse(self) -> bool:
        """Called again and again once the time limit has passed. True kills the script."""
        raise NotImplementedError


@final
class Bridge:
    """No method that Lua calls may raise: lupa would hand the exception to the script."""

    def __init__(self, heap: Heap) -> None:
        self._heap = heap
        self._reader = replies.ReplyReader(heap)
        self._host = ScriptHost()
        self._deadline = NEVER
        self._stashed: list[object] = []
        self._stashed_size: i64 = 0
        self._null: object = None
        self.protocol: i64 = 2
        self.running = False
        self.stopped = False
        self.fault: BaseException | None = None

    def begin(self, host: ScriptHost, time_limit: float) -> None:
        self._host = host
        self._deadline = _monotonic() + time_limit
        self.protocol = 2
        self.running = True

    def end(self) -> bool:
        """Returns whether the script was killed, or raises what the host raised."""
        self._deadline = NEVER
        self.running = False
        if not self.stopped:
            return False
        fault = self.fault
        self.stopped, self.fault = False, None
        if fault is not None:
            raise fault
        return True

    def call(self, *arguments: object) -> object:
        words = _words(arguments)
        if not words:
            return None, BAD_WORD if arguments else NO_WORDS
        if self.stopped:
            return None, STOPPED
        try:
            reply = self._host.dispatch(words, self.protocol)
            kind: i64 = reply[0]
            if kind == replies.STATUS and reply == b"+OK\r\n":
                return _OK
            if kind != replies.INTEGER and not self._heap.has_room(len(reply) + ITEM_OVERHEAD):
                return None, NO_ROOM
            if kind == replies.STATUS:
                return reply[1:-2], STATUS
            if kind == replies.ERROR:
                return reply[1:-2], ERROR
            return self._reader.read(reply)
        except NoRoom:
            return None, NO_ROOM
        except BaseException as fault:
            return self._stop_for(fault)

    def stash(self, position: int, *arguments: object) -> None:
        """Takes one piece of a long command. The first is at position 1."""
        if position == 1:
            self._stashed, self._stashed_size = [], 0
        for argument in arguments:
            # Every word is a copy, even if in Lua they are all one string.
            if isinstance(argument, bytes):
                self._stashed_size += len(argument)
            if self._stashed_size > self._heap.limit:
                self._stashed = []
                return
            # Holding on to a table would use up the heap's spare references.
            self._stashed.append(argument if isinstance(argument, (bytes, int, float)) else None)

    def call_stashed(self) -> object:
        arguments, self._stashed = self._stashed, []
        if self._stashed_size > self._heap.limit:
            return None, NO_ROOM
        return self.call(*arguments)

    def permits_stashed(self) -> object:
        arguments, self._stashed = tuple(self._stashed), []
        if self._stashed_size > self._heap.limit:
            return None, NO_ROOM
        words = _words(arguments)
        if not words:
            return None, BAD_WORD if arguments else NO_WORDS
        try:
            return self._host.permits(words)
        except BaseException as fault:
            return self._stop_for(fault)

    def must_stop(self) -> bool:
        if not self.stopped and _monotonic() >= self._deadline:
            try:
                self.stopped = self._host.pulse()
            except BaseException as fault:
                self._stop_for(fault)
            self._deadline = _monotonic() + _SECONDS_BETWEEN_PULSES
        return self.stopped

    def get_protocol(self) -> int:
        return self.protocol

    def set_protocol(self, protocol: int) -> None:
        self.protocol = protocol

    def set_json_null(self, null: object) -> None:
        self._null = null

    def decode_json(self, text: bytes, deepest: i64, lenient: bool) -> object:
        try:
            return JsonReader(self._heap, Tokens(text, lenient), self._null, deepest).read()
        except JsonError as error:
            return (error.text, ERROR) if self._heap.has_room(ITEM_OVERHEAD) else (None, NO_ROOM)
        except NoRoom:
            return None, NO_ROOM
        except BaseException as fault:
            return self._stop_for(fault)

    def sha1hex(self, text: bytes) -> object:
        return self._short_string(sha1hex(text))

    def format_double(self, value: int | float) -> object:
        return self._short_string(format_double(float(value)))

    def log(self, level: int, message: bytes) -> None:
        if _log.isEnabledFor(_LOG_LEVELS[level]):
            _log.log(_LOG_LEVELS[level], "script says %s", quote(message).decode())

    def _short_string(self, text: bytes) -> object:
        return text if self._heap.has_room(ITEM_OVERHEAD) else (None, NO_ROOM)

    def _stop_for(self, fault: BaseException) -> object:
        self.stopped, self.fault = True, fault
        return None, STOPPED


def _words(arguments: tuple[object, ...]) -> list[bytes]:
    """A command's words, or none if an argument is neither a string nor a number."""
    words: list[bytes] = []
    for argument in arguments:
        if isinstance(argument, bytes):
            words.append(argument)
        elif isinstance(argument, bool):
            return []
        elif isinstance(argument, int) and abs(argument) <= _LARGEST_WHOLE_WORD:
            words.append(format_int(argument))
        elif isinstance(argument, (int, float)):
            words.append(format_double(float(argument)))
        else:
            return []
    return words

"""The Python functions behind redis.call, redis.log and the rest of Lua's `redis` table."""

import logging
from typing import Final, final

from mypy_extensions import i64

from shardkv.protocol.words import quote
from shardkv.scripting import replies
from shardkv.scripting.command_words import listed_words, passed_words
from shardkv.scripting.lua_memory import LuaMemory
from shardkv.scripting.outcomes import STOPPED
from shardkv.scripting.watchdog import Watchdog

_LONGEST_LOG_LINE: Final = 16384
_LOG_LEVELS: Final = (logging.DEBUG, logging.DEBUG + 5, logging.INFO, logging.WARNING)
_log: Final = logging.getLogger("shardkv")


@final
class Bridge:
    def __init__(self, memory: LuaMemory, watchdog: Watchdog) -> None:
        self._watchdog = watchdog
        self._memory = memory
        self.protocol: i64 = 2

    def call(self, yielded: tuple[object, ...]) -> object:
        """Run the command that Lua has yielded, whose words follow the form."""
        try:
            name, args = passed_words(yielded, 1)
            return self._run(name, args)
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def call_listed(self, table: object, count: i64) -> object:
        try:
            name, args = listed_words(table, count, self._memory.limit)
            return self._run(name, args)
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def permits_listed(self, table: object, count: i64) -> object:
        try:
            name, args = listed_words(table, count, self._memory.limit)
            self._watchdog.enter_host()
            try:
                return self._watchdog.host.permits(name, args)
            finally:
                self._watchdog.leave_host()
        except BaseException as fault:
            return self._watchdog.answer_for(fault)

    def set_protocol(self, protocol: int) -> None:
        self.protocol = protocol

    def log(self, level: int, message: bytes) -> None:
        if _log.isEnabledFor(_LOG_LEVELS[level]) and self._watchdog.host.may_log():
            words = (quote(message[:_LONGEST_LOG_LINE]).decode(), self._watchdog.host.caller())
            _log.log(_LOG_LEVELS[level], "script says %s for %s", *words)

    def _run(self, name: bytes, args: list[bytes]) -> object:
        watchdog = self._watchdog
        watchdog.enter_host()
        try:
            if watchdog.stopped:
                return None, STOPPED
            reply = watchdog.host.dispatch(name, args, self.protocol)
        finally:
            watchdog.leave_host()
        return replies.answer(self._memory, reply)

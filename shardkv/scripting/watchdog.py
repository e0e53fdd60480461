"""Tracking the running script's time, and stopping it when it is killed or Python fails."""

import time
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.scripting.lua_memory import NoRoom
from shardkv.scripting.outcomes import BAD_WORDS, ERROR, NO_ROOM, STOPPED, BadInput, BadWords

_SECONDS_BETWEEN_PULSES: Final = 0.001
_monotonic: Final = time.monotonic


@mypyc_attr(allow_interpreted_subclasses=True)
class ScriptHost:
    """The server, as a script sees it. No method may call back into the sandbox that asked."""

    def dispatch(self, name: bytes, args: list[bytes], protocol: i64) -> bytes:
        """Execute a command, and return its reply in that version of RESP."""
        raise NotImplementedError

    def permits(self, name: bytes, args: list[bytes]) -> bool | None:
        """Whether the caller may run a command, or None if there is no such command."""
        raise NotImplementedError

    def caller(self) -> str:
        """Whose script this is, for the log. One that is being loaded or replayed is nobody's."""
        return "no client"

    def time_limit(self) -> float:
        """The seconds after which `pulse` starts to be called. Short scripts never ask for it."""
        raise NotImplementedError

    def pulse(self) -> bool:
        """Called again and again once the time limit has passed. True kills the script."""
        raise NotImplementedError


@final
class Watchdog:
    def __init__(self) -> None:
        self.host = ScriptHost()
        self.running = False
        self.stopped = False
        self._started = 0.0
        self._next_pulse = 0.0
        self._fault: BaseException | None = None

    def begin(self, host: ScriptHost) -> None:
        self.host = host
        self._started = self._next_pulse = _monotonic()
        self.running = True

    def end(self) -> bool:
        """Return whether the script was killed, or raise the exception that stopped it."""
        self.running = False
        if not self.stopped:
            return False
        fault = self._fault
        self.stopped, self._fault = False, None
        if fault is not None:
            raise fault
        return True

    def must_stop(self) -> bool:
        if self.running and not self.stopped:
            try:
                self._pulse_if_due()
            except BaseException as fault:
                self.stopped, self._fault = True, fault
        return self.stopped

    def _pulse_if_due(self) -> None:
        now: float = _monotonic()
        if now >= self._next_pulse and now - self._started >= self.host.time_limit():
            self.stopped = self.host.pulse()
            self._next_pulse = _monotonic() + _SECONDS_BETWEEN_PULSES

    def answer_for(self, fault: BaseException) -> object:
        """Turn an exception into the value and outcome code to return to Lua.

        A function that Lua calls must not raise, because lupa would hand the exception object to
        the script. An unexpected exception stops the script, and `end` raises it again.
        """
        if self.stopped:
            return None, STOPPED
        if isinstance(fault, (BadInput, BadWords)):
            return fault.text, ERROR if isinstance(fault, BadInput) else BAD_WORDS
        if not isinstance(fault, NoRoom):
            self.stopped, self._fault = True, fault
            return None, STOPPED
        return None, NO_ROOM

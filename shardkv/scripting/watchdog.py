"""Tracking the running script's time, and stopping it when it is killed or Python fails.

Once a script has passed its time limit, its host gets a *pulse* every millisecond, in which it
serves other clients. Pulses normally come from Lua's count hook. That hook does not fire inside a
library function, and one `string.find` can take years. So a second thread calls `stand_in`, which
gives the pulses while the script is *stuck*. It can run because lupa releases the GIL in Lua.

Only one thread may use the host at a time, and a short script should not pay for a lock:

- The script's thread clears `_in_lua` before it uses the host, and then reads `_is_overdue`.
  If that is set, it waits for the lock.
- The stand-in takes the lock and sets `_is_overdue`, and then reads `_in_lua`.
  If that is clear, it does nothing.

Each writes before it reads, and the GIL keeps that order, so at least one sees the other.
"""

import threading
import time
from typing import Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.scripting.lua_memory import NoRoom
from shardkv.scripting.outcomes import BAD_WORDS, ERROR, NO_ROOM, STOPPED, BadInput, BadWords

_SECONDS_BETWEEN_PULSES: Final = 0.001
_SECONDS_UNTIL_STUCK: Final = 0.2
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

    def may_log(self) -> bool:
        return True

    def time_limit(self) -> float:
        """The seconds after which `pulse` starts to be called. Short scripts never ask for it."""
        raise NotImplementedError

    def pulse(self, is_stuck: bool) -> bool:
        """Called again and again once the time limit has passed. True kills the script.

        If it is stuck, this is another thread, and the kill waits for Lua to return.
        """
        raise NotImplementedError


@final
class Watchdog:
    def __init__(self) -> None:
        self.host = ScriptHost()
        self.running = False
        self.stopped = False
        self.is_standing_in = False  # If so, a call into this Lua state could wait for ever.
        self._started = 0.0
        self._next_pulse = 0.0
        self._fault: BaseException | None = None
        self._in_lua = False
        self._is_overdue = False
        self._last_sign_of_life = 0.0  # It is kept only while the script is overdue.
        self._lock = threading.Lock()

    def begin(self, host: ScriptHost) -> None:
        self.host = host
        self._started = self._next_pulse = _monotonic()
        self.running = self._in_lua = True

    def end(self) -> bool:
        """Return whether the script was killed, or raise the exception that stopped it."""
        self.running = self._in_lua = False
        if self._is_overdue:
            with self._lock:
                self._is_overdue = False
        if not self.stopped:
            return False
        fault = self._fault
        self.stopped, self._fault = False, None
        if fault is not None:
            raise fault
        return True

    def must_stop(self) -> bool:
        if self._in_lua:
            self.enter_host()
            self._pulse_if_due()
            self.leave_host()
        return self.stopped

    def enter_host(self) -> None:
        """Call it before the script's thread uses the host, and then check `stopped`."""
        self._in_lua = False
        if self._is_overdue:
            with self._lock:
                pass  # The stand-in has ended its pulse, and now begins no other.
            self._pulse_if_due()  # Between slow commands, the hook would take too long to fire.

    def leave_host(self) -> None:
        if self._is_overdue:
            self._last_sign_of_life = _monotonic()
        self._in_lua = True

    def stand_in(self) -> bool:
        """From another thread: give a pulse if the script is stuck, and say whether it is."""
        with self._lock:
            now: float = _monotonic()
            if not self.running or not self._has_overrun(now):
                return False
            if not self._is_overdue:
                self._last_sign_of_life = now
                self._is_overdue = True
            if not self._in_lua or now - self._last_sign_of_life < _SECONDS_UNTIL_STUCK:
                return False
            if not self._has_overrun(now):
                return False  # The next script has begun since the first check.
            self._pulse(True)
            return True

    def _has_overrun(self, now: float) -> bool:
        return now - self._started >= self.host.time_limit()

    def _pulse_if_due(self) -> None:
        now: float = _monotonic()
        if not self.stopped and now >= self._next_pulse and self._has_overrun(now):
            self._pulse(False)

    def _pulse(self, is_stuck: bool) -> None:
        self.is_standing_in = is_stuck
        try:
            if self.host.pulse(is_stuck):
                self.stopped = True
        except BaseException as fault:
            self.stopped, self._fault = True, fault
        self.is_standing_in = False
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

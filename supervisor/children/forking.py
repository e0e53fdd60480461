"""Starting a child as a copy of the supervisor.

A copy runs the supervisor's own code, whatever has been installed since it started, so the two
always speak the same protocol. It also shares the supervisor's pages, and imports nothing.
"""

import gc
import logging
import os
import signal
import traceback
from collections.abc import Awaitable, Callable

import trio
from trio._core._run import GLOBAL_RUN_CONTEXT

_SUPERVISORS_SIGNALS = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP}
_REAP_PERIOD = 0.002  # seconds


class Fork:
    """It runs `main` in a trio of its own, with no descriptors but `kept` and the standard ones.

    Call it from the main thread, whose end the kernel takes for the parent's death.
    """

    def __init__(self, main: Callable[[], Awaitable[None]], kept: list[int]) -> None:
        self.returncode: int | None = None
        # The child keeps these blocked, so a signal to the whole group leaves it for the last save.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SUPERVISORS_SIGNALS)
        try:
            self.pid = os.fork()
            if not self.pid:
                _become_child(main, kept)
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def kill(self) -> None:
        if self.returncode is None:  # until it is reaped, its id is nobody else's
            os.kill(self.pid, signal.SIGKILL)

    async def wait(self) -> None:
        """For one that has been killed. It needs no thread or descriptor, which may be lacking."""
        while not (ended := os.waitpid(self.pid, os.WNOHANG))[0]:
            await trio.sleep(_REAP_PERIOD)
        self.returncode = os.waitstatus_to_exitcode(ended[1])


def _become_child(main: Callable[[], Awaitable[None]], kept: list[int]) -> None:
    try:
        # A collection would copy the shared pages, and could close a descriptor's number twice.
        gc.freeze()
        signal.set_wakeup_fd(-1)
        supervisors_run = vars(GLOBAL_RUN_CONTEXT).copy()  # it must never be finalized here
        vars(GLOBAL_RUN_CONTEXT).clear()
        _disinherit(kept)
        trio.run(main)
        del supervisors_run
    except Exception:
        traceback.print_exc()
    finally:
        os._exit(1)  # the callers would clean up what is the supervisor's


def _disinherit(kept: list[int]) -> None:
    log = logging.getLogger("shardkv")
    for handler in log.handlers[:]:
        log.removeHandler(handler)
        handler.close()
    os.close(0)
    os.open(os.devnull, os.O_RDONLY)
    first = 3
    for fd in sorted(fd for fd in kept if fd >= first):
        os.closerange(first, fd)
        first = fd + 1
    os.closerange(first, max(map(int, os.listdir("/proc/self/fd"))) + 1)

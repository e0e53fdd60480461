"""Starting a child as a copy of the supervisor, which has already imported what it needs."""

import contextlib
import gc
import logging
import os
import runpy
import signal
import sys
import traceback


class Fork:
    """Like a Popen of `python -m program argument`. Only for use before trio or any thread runs."""

    def __init__(self, program: str, argument: str, pass_fds: list[int]) -> None:
        self.returncode: int | None = None
        # A collection would copy the shared pages, and could close a descriptor's number twice.
        gc.freeze()
        self.pid = os.fork()
        if self.pid:
            return
        try:
            _disinherit(pass_fds)
            sys.argv[1:] = [argument]
            runpy.run_module(program, run_name="__main__")
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(1)  # the callers would clean up what is the supervisor's

    def kill(self) -> None:
        if self.returncode is None:
            os.kill(self.pid, signal.SIGKILL)

    def wait(self) -> None:
        # Until it is reaped, its id is nobody else's, so `kill` is safe from another thread.
        ended = os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOWAIT)
        assert ended is not None
        self.returncode = ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status
        os.waitpid(self.pid, 0)


def _disinherit(kept: list[int]) -> None:
    log = logging.getLogger("shardkv")
    for handler in log.handlers[:]:
        log.removeHandler(handler)
        handler.close()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    for fd in set(map(int, os.listdir("/proc/self/fd"))) - {0, 1, 2, *kept}:
        with contextlib.suppress(OSError):  # one was the listing's own
            os.close(fd)

"""The duties of process 1, as in a container: passing signals on, and reaping orphans."""

import os
import signal

import setproctitle

from shardkv_supervisor.errors import FatalError

_PASSED_ON = {signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT}


def leave_init_behind() -> None:
    """Fork, and return in the child, while the parent stays as process 1.

    The server cannot be process 1 itself, because the kernel drops any signal to that process for
    which it has no handler.
    """
    awaited = {*_PASSED_ON, signal.SIGCHLD}
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    try:
        server = os.fork()
    except OSError as error:
        raise FatalError(f"cannot start the supervisor: {error.strerror}") from None
    if not server:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        for variable in ("LISTEN_PID", "WATCHDOG_PID"):
            if os.environ.get(variable) == "1":
                os.environ[variable] = str(os.getpid())
        return
    setproctitle.setproctitle("shardkv: init")  # the command line may hold a password
    while True:
        if (number := signal.sigwait(awaited)) in _PASSED_ON:
            os.kill(server, number)
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == server:
                code = os.waitstatus_to_exitcode(ended[1])
                os._exit(code if code >= 0 else 128 - code)

"""`daemonize` and `pidfile`."""

import contextlib
import logging
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from shardkv.config.errors import ConfigError
from shardkv_supervisor.errors import FatalError

_log = logging.getLogger("shardkv")

_READY = b"\0"


@contextlib.contextmanager
def in_background() -> Iterator[Callable[[], None]]:
    """Fork, and continue in the child, in a new session.

    The parent waits. It exits with 0 when the child calls the function that this yields, or with
    the child's error if the start fails.
    """
    try:
        reading, writing = os.pipe()
        is_starter = os.fork() != 0
    except OSError as error:
        raise FatalError(f"cannot daemonize: {error.strerror}") from None
    if is_starter:
        os.close(writing)
        with open(reading, "rb") as pipe:
            outcome = pipe.read()
        cause = os.fsdecode(outcome) or "the server stopped before it was ready"
        sys.exit(0 if outcome == _READY else f"shardkv: {cause}")
    os.close(reading)
    os.setsid()
    with open(os.devnull, "r+b") as nowhere:
        for standard in range(3):
            os.dup2(nowhere.fileno(), standard)
    with open(writing, "wb", buffering=0) as starter:

        def report(outcome: bytes = _READY) -> None:
            with contextlib.suppress(BrokenPipeError), starter:
                starter.write(outcome)

        try:
            yield report
        except (ConfigError, FatalError) as error:
            if not starter.closed:
                report(os.fsencode(str(error)))
            raise


@contextlib.contextmanager
def pid_file(path: Path) -> Iterator[None]:
    """Keep a pid file while the server runs.

    As in Redis, failing to write it is only a warning: stock configuration files name a place that
    only root may write to.
    """
    try:
        path.write_text(f"{os.getpid()}\n")
    except OSError as error:
        _log.warning("cannot write pidfile %s: %s", path, error.strerror)
        yield
        return
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()

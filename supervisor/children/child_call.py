"""Running one long function in a short-lived child, which has the supervisor's state as it was.

Its time, its memory and its failures then concern no process that serves clients.
"""

import contextlib
import ctypes
import logging
import os
import signal
import socket
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import setproctitle
import trio

from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer
from shardkv.persistence.files import OUT_OF_MEMORY, FileError, describe
from shardkv.protocol.errors import INTERNAL, ReplyError
from shardkv_supervisor.children.forking import Fork

_PR_SET_PDEATHSIG = 1
_NICENESS = 5


async def call_in_child(name: str, work: Callable[[], Any], descriptors: list[int]) -> Any:
    """Returns what `work` does, which must be msgpack data. Cancelling this kills the child."""
    ours, theirs = socket.socketpair()
    with ours, theirs:
        child = Fork(partial(_main, name, work, theirs.fileno()), [theirs.fileno(), *descriptors])
        link = Link(ours.detach())
    try:
        while not link.closed:
            await trio.lowlevel.wait_readable(link.fd)
            for answer in link.receive():
                if answer.error:
                    raise ReplyError(answer.error)
                return answer.value
    finally:
        link.close()
        child.kill()
        with trio.CancelScope(shield=True):
            await child.wait()
    raise ReplyError(f"ERR The {name} process died, perhaps for lack of memory".encode())


async def _main(name: str, work: Callable[[], Any], fd: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    setproctitle.setproctitle(f"shardkv: {name}")
    logging.getLogger("shardkv").addHandler(logging.NullHandler())
    with contextlib.suppress(OSError):  # It is the first to go if memory runs out.
        Path("/proc/self/oom_score_adj").write_text("1000")
    with contextlib.suppress(OSError):
        os.nice(_NICENESS)
    try:
        answer = Answer(0, work())
    except ReplyError as error:
        answer = Answer(0, error=error.text)
    except (OSError, FileError) as error:
        answer = Answer(0, error=b"ERR " + os.fsencode(describe(error)))
    except MemoryError:
        answer = Answer(0, error=f"OOM The {name} process {OUT_OF_MEMORY}".encode())
    except Exception:
        traceback.print_exc()
        answer = Answer(0, error=INTERNAL)
    supervisor = Link(fd)
    supervisor.send(answer)
    supervisor.flush()
    while supervisor.has_unsent():
        supervisor.wait()
        supervisor.flush()

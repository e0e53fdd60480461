"""The start of a child process."""

import ctypes
import gc
import signal
import socket
import sys
from dataclasses import dataclass

import setproctitle

from shardkv.config.settings import Settings
from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER
from shardkv.engine.shared_state import SETTINGS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Start
from shardkv.runtime.log_setup import set_log_level, start_logging
from shardkv.runtime.malloc import keep_free_memory

EXIT_TO_RELOAD = 75  # A worker's exit status when it gives up a stuck script, as asked.
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class Startup:
    start: Start
    shared: SharedState
    supervisor: Link


def process_name(number: int) -> str:
    return {PROXY_NUMBER: "proxy", REPLICATOR_NUMBER: "replicator"}.get(number, f"worker-{number}")


def bootstrap(link: int) -> Startup:
    """Wait for the supervisor's Start message on that descriptor, answer it, and set up."""
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    keep_free_memory()
    supervisor = Link(link)
    while not (messages := supervisor.receive()):
        if supervisor.closed:
            sys.exit(1)
        supervisor.wait()
    (start,) = messages
    supervisor.send(Answer(start.ticket))
    supervisor.flush()
    shared = SharedState(Settings(**start.settings))
    name = process_name(start.number)
    setproctitle.setproctitle(f"shardkv: {name}")
    start_logging(shared.settings, name)
    shared.listen(SETTINGS, lambda _: set_log_level(shared.settings))
    # Turn off full garbage collections, which would visit every stored value. They are not needed,
    # because long-lived objects form no reference cycles.
    gc.set_threshold(2000, 5, 2**31 - 1)
    gc.freeze()
    return Startup(start, shared, supervisor)


def adopt_listener(fd: int) -> socket.socket:
    listener = socket.socket(fileno=fd)
    listener.setblocking(False)
    return listener

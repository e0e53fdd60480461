"""systemd's socket activation and its notification protocol (sd_notify)."""

import logging
import os
import socket
from collections.abc import Callable

import trio

from shardkv.commands.admin.server import Server
from shardkv.engine.shared_state import CONDITIONS, FLEET
from shardkv_supervisor.errors import FatalError

_log = logging.getLogger("shardkv")

_FIRST_PASSED = 3
_REPORT_PERIOD = 0.5  # seconds
_EXTENSION = "EXTEND_TIMEOUT_USEC=30000000"


def take_passed_sockets() -> list[tuple[socket.socket, str]]:
    """The sockets that systemd has passed, each with its FileDescriptorName.

    The environment variables are removed, so that no child inherits them.
    """
    count = _take_number("LISTEN_FDS")
    names = dict(enumerate(os.environ.pop("LISTEN_FDNAMES", "").split(":")))
    if _take_number("LISTEN_PID") != os.getpid():
        return []
    return [(_adopt(_FIRST_PASSED + at), names.get(at, "")) for at in range(count)]


class Notifier:
    """Sends notifications to systemd, or does nothing if NOTIFY_SOCKET is not set.

    The constructor removes the environment variables that it reads.
    """

    def __init__(self) -> None:
        address = os.environ.pop("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self.is_heard = bool(address)
        self._watchdog = _take_number("WATCHDOG_USEC") / 1e6
        if _take_number("WATCHDOG_PID") not in (0, os.getpid()):
            self._watchdog = 0
        self._has_complained = False

    def stopping(self) -> None:
        self._send(["STOPPING=1", _EXTENSION])

    async def keep_reporting(self, server: Server, progress: Callable[[], object]) -> None:
        """Keep systemd told of readiness and status, and feed its watchdog.

        During a start or a stop, the timeout is extended only when the value of `progress()`
        changes.
        """
        if not self.is_heard:
            return
        conditions = server.shared.topic(CONDITIONS)
        changed = trio.Event()
        for topic in (CONDITIONS, FLEET):
            server.shared.listen(topic, lambda _: changed.set())
        period = min(self._watchdog / 3 or _REPORT_PERIOD, _REPORT_PERIOD)
        said: list[str] = []
        last_progress: object = None
        while True:
            state = [f"STATUS={_status(server)}"]
            if b"loading" not in conditions and b"stopping" not in conditions:
                state.append("READY=1")
            lines = [line for line in state if line not in said]
            if b"loading" in conditions or b"stopping" in conditions:
                last_progress, earlier = progress(), last_progress
                if last_progress != earlier:
                    lines.append(_EXTENSION)
            if self._watchdog:
                lines.append("WATCHDOG=1")
            if lines and self._send(lines):
                said = state
            with trio.move_on_after(period):
                await changed.wait()
            changed = trio.Event()

    def _send(self, lines: list[str]) -> bool:
        if not self.is_heard:
            return False
        try:
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as sender:
                sender.sendto("\n".join(lines).encode(), socket.MSG_DONTWAIT, self._address)
        except OSError as error:
            if not self._has_complained:
                _log.warning("cannot notify systemd: %s", error)
            self._has_complained = True
            return False
        return True


def _status(server: Server) -> str:
    conditions = server.shared.topic(CONDITIONS)
    if b"stopping" in conditions:
        return "Saving before it stops"
    report = server.persistence.report()
    if b"loading" in conditions:
        return f"Loading: {report.get('loading_loaded_perc', '100.00')}%"
    faults = [f"worker-{s.number} is {s.state}" for s in server.shards() if s.state != "ready"]
    if report["aof_last_write_status"] != "ok":
        faults.append("the log cannot be written")
    if report["rdb_last_bgsave_status"] != "ok":
        faults.append("the last snapshot failed")
    if report["aof_last_bgrewrite_status"] != "ok":
        faults.append("the last log rewrite failed")
    return f"Degraded: {', '.join(faults)}" if faults else "Ready to accept connections"


def _take_number(variable: str) -> int:
    text = os.environ.pop(variable, "0")
    if not text.isdecimal():
        raise FatalError(f"the environment variable {variable} is {text!r}, not a number")
    return int(text)


def _adopt(fd: int) -> socket.socket:
    try:
        passed = socket.socket(fileno=fd)
    except OSError as error:
        raise FatalError(f"descriptor {fd} of LISTEN_FDS: {error.strerror}") from None
    listens = passed.getsockopt(socket.SOL_SOCKET, socket.SO_ACCEPTCONN)
    if passed.type != socket.SOCK_STREAM or not listens:
        raise FatalError(f"descriptor {fd} of LISTEN_FDS must be a ListenStream with Accept=no")
    passed.set_inheritable(False)
    return passed

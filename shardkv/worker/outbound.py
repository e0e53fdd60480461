"""A worker's blocking connections to other servers, which it keeps for a while between uses."""

import select
import socket
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from functools import partial
from threading import Thread
from typing import Any, Final, final

from shardkv.engine.outbound import Outbound, Target, refusal
from shardkv.engine.timers import Timers
from shardkv.protocol.errors import ReplyError

_IDLE_MILLISECONDS: Final = 10_000
_MOST_IDLE: Final = 8  # They use descriptors that `maxclients` does not count.
_BATCH: Final = 64 * 1024
_LONGEST_ANSWER: Final = 4096
_OK: Final = b"+OK"

_Key = tuple[bytes, int, bytes]


@final
class SocketOutbound(Outbound):
    def __init__(self, timers: Timers) -> None:
        self._timers = timers
        # Each has the ticket of the timer that will close it. The longest idle comes first.
        self._idle: dict[_Key, tuple[socket.socket, int]] = {}

    def idle_count(self) -> int:
        return len(self._idle)

    def exchange(self, target: Target, requests: Iterator[bytes], answers: list[bytes]) -> None:
        key = (target.host, target.port, b"".join(target.preamble))
        connection = self._reuse(key) or _connect(target)
        try:
            _converse(connection, requests, answers, target.seconds)
        except BaseException:
            connection.close()
            raise
        if any(answer != _OK for answer in answers):
            connection.close()  # More may be on its way, which the next command must not read.
            return
        if len(self._idle) == _MOST_IDLE:
            self._close(next(iter(self._idle)))
        ticket = self._timers.after(_IDLE_MILLISECONDS, partial(self._close, key))
        self._idle[key] = connection, ticket

    def _reuse(self, key: _Key) -> socket.socket | None:
        if key not in self._idle:
            return None
        poller = select.poll()
        poller.register(self._idle[key][0], select.POLLIN)
        if poller.poll(0):  # The other side has closed it, or has spoken out of turn.
            self._close(key)
            return None
        return self._take(key)

    def _take(self, key: _Key) -> socket.socket:
        connection, ticket = self._idle.pop(key)
        self._timers.cancel(ticket)
        return connection

    def _close(self, key: _Key) -> None:
        self._take(key).close()


def _connect(target: Target) -> socket.socket:
    try:
        connection = _open(target)
    except (OSError, ValueError):
        raise ReplyError(b"IOERR error or timeout connecting to the client") from None
    try:
        answers: list[bytes] = []
        _converse(connection, target.preamble, answers, target.seconds)
        for answer in answers:
            if answer != _OK:
                raise refusal(answer)
    except BaseException:
        connection.close()
        raise
    return connection


def _open(target: Target) -> socket.socket:
    """Resolving the name and trying all its addresses share one timeout."""
    deadline = time.monotonic() + target.seconds
    for family, kind, protocol, _, address in _resolve(target):
        left = deadline - time.monotonic()
        if left <= 0:
            break
        connection = None
        try:
            connection = socket.socket(family, kind, protocol)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connection.settimeout(left)
            connection.connect(address)
        except OSError:
            if connection is not None:
                connection.close()
        else:
            return connection
    raise ConnectionError


def _resolve(target: Target) -> list[Any]:
    """The resolver takes no timeout, so it runs in a thread that can be left behind."""
    found: Future[list[Any]] = Future()

    def resolve() -> None:
        try:
            found.set_result(socket.getaddrinfo(target.host, target.port, type=socket.SOCK_STREAM))
        except Exception as error:
            found.set_exception(error)

    Thread(target=resolve, daemon=True).start()
    return found.result(target.seconds)


def _converse(
    connection: socket.socket, requests: Iterable[bytes], answers: list[bytes], seconds: float
) -> None:
    try:
        count = _send(connection, requests, seconds)
    except OSError:
        raise ReplyError(b"IOERR error or timeout writing to target instance") from None
    try:
        _receive(connection, count, answers, seconds)
    except OSError:
        raise ReplyError(b"IOERR error or timeout reading from target instance") from None


def _send(connection: socket.socket, requests: Iterable[bytes], seconds: float) -> int:
    """Returns the number of requests."""
    connection.settimeout(seconds)
    count = 0
    batch = b""
    for request in requests:
        count += 1
        batch += request
        if len(batch) >= _BATCH:
            _send_all(connection, batch)
            batch = b""
    _send_all(connection, batch)
    return count


def _send_all(connection: socket.socket, data: bytes) -> None:
    """Unlike `sendall`, it applies the timeout to each step, and so to a large value's progress."""
    unsent = memoryview(data)
    while unsent:
        unsent = unsent[connection.send(unsent) :]


def _receive(connection: socket.socket, count: int, answers: list[bytes], seconds: float) -> None:
    """Only a whole line counts as progress, so a server that drips bytes cannot hold the worker."""
    partial_line = b""
    deadline = time.monotonic() + seconds
    while len(answers) < count:
        left = deadline - time.monotonic()
        if left <= 0 or len(partial_line) > _LONGEST_ANSWER:
            raise TimeoutError
        connection.settimeout(left)
        data = connection.recv(_BATCH)
        if not data:
            raise ConnectionError
        *lines, partial_line = (partial_line + data).split(b"\r\n")
        if lines:
            answers += lines[: count - len(answers)]
            deadline = time.monotonic() + seconds

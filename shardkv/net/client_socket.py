"""A connected socket that the poller watches, for as long as it is in this process."""

import socket
from collections.abc import Callable
from typing import Final, final

from mypy_extensions import i64

from shardkv.net.poller import READABLE, Poller

READ_SIZE: Final = 65536
_LONGEST_READ: Final = 1 << 20  # Used in the middle of a large value.
_SHORT_QUEUE: Final = 262144
_SHORTEST_READ: Final = 448  # A buffer this small comes from Python's fast allocator.


def adopt(fd: int) -> socket.SocketType:
    """A socket object for a descriptor. `socket.socket` would take several times as long."""
    return socket.SocketType(0, 0, 0, fd)


@final
class ClientSocket:
    def __init__(
        self, connected: socket.SocketType, poller: Poller, on_ready: Callable[[i64], None]
    ) -> None:
        """If the poller has no room, this closes the socket and raises OSError."""
        self.fd: int = connected.fileno()
        self._poller = poller
        self._socket = connected
        # recv and send skip the checks that read and write make of any file.
        self._receive = self._socket.recv
        self._send = self._socket.send
        self._interest: i64 = READABLE
        self._read_size: i64 = _SHORTEST_READ
        try:
            poller.register(self.fd, READABLE, on_ready)
        except OSError:
            self._socket.close()
            raise

    def read(self, expected: i64) -> bytes | None:
        """Gives None if nothing has arrived, and b"" at the end of input. May raise OSError."""
        size = min(max(expected, self._read_size), i64(_LONGEST_READ))
        data = self._read(size)
        if data is None:
            return None
        if len(data) == size and size < READ_SIZE:
            data += self._read(READ_SIZE - size) or b""
        # A buffer far larger than what arrives costs as much to make as a command does to run.
        self._read_size = min(max(2 * i64(len(data)), i64(_SHORTEST_READ)), i64(READ_SIZE))
        return data

    def write(self, data: bytes) -> i64:
        """Gives the number of bytes that the kernel took. May raise OSError."""
        try:
            return self._send(data)
        except BlockingIOError:
            return 0

    def shorten_kernel_queue(self) -> None:
        """Or the kernel would queue megabytes for a slow subscriber before its limits applied."""
        try:
            self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NOTSENT_LOWAT, _SHORT_QUEUE)
        except OSError:
            pass  # a unix socket has no such option, and a short queue

    def stop_writing(self) -> None:
        self._socket.shutdown(socket.SHUT_WR)

    def wait_for(self, interest: i64) -> None:
        if interest != self._interest:
            self._interest = interest
            self._poller.modify(self.fd, interest)

    def release(self) -> int:
        """Stop watching the socket. Gives its descriptor, for the caller to close or pass on."""
        self._poller.unregister(self.fd)
        return self._socket.detach()

    def close(self) -> None:
        self._poller.unregister(self.fd)
        self._socket.close()

    def _read(self, size: i64) -> bytes | None:
        try:
            return self._receive(size)
        except BlockingIOError:
            return None
        except ConnectionError:
            return b""

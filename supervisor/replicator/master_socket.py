"""A replica's socket to its master, with or without TLS. Nothing here waits."""

import ssl
from time import monotonic
from typing import Any, Final, final

READ_SIZE: Final = 1 << 18
WOULD_BLOCK: Final = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)

_TLS_RECORD: Final = 1 << 14
_landing: Final[Any] = memoryview(bytearray(READ_SIZE + _TLS_RECORD))


@final
class MasterSocket:
    """Its methods raise OSError, which is one of WOULD_BLOCK if they should be called again."""

    def __init__(self, socket: Any) -> None:
        self.fd: int = socket.fileno()
        self.heard_at = monotonic()
        self.unread = b""  # Put back, for the next `read`.
        self.unsent = b""
        self._socket = socket
        self._is_tls = isinstance(socket, ssl.SSLSocket)

    def read(self) -> bytes:
        """Empty if the master has closed the connection."""
        data: bytes = self.unread
        if len(data):
            self.unread = b""
            return data
        size: int = self._socket.recv_into(_landing)
        self.heard_at = monotonic()
        if self._is_tls and size:
            size = self._read_more_records(size)
        return bytes(_landing[:size])

    def flush(self) -> None:
        while len(self.unsent):
            sent: int = self._socket.send(self.unsent)
            self.unsent = self.unsent[sent:]

    def _read_more_records(self, size: int) -> int:
        """There is always room for a whole one. epoll would not report a rest inside OpenSSL."""
        more = size
        try:
            while more and size < READ_SIZE:
                more = self._socket.recv_into(_landing[size:])
                size += more
        except WOULD_BLOCK:
            pass
        return size

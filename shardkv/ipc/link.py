"""Messages, and descriptors with them, over one end of a socket pair."""

import errno
import logging
import os
import select
import socket
import struct
from collections import deque
from typing import Any, Final, final

from shardkv.ipc.framing import Decoder, Encoder

_log: Final = logging.getLogger("shardkv")

_CHUNK: Final = 65536
_ANCILLARY_SIZE: Final = socket.CMSG_SPACE(4 * 16)
_CLOSE_ON_EXEC: Final = int(socket.MSG_CMSG_CLOEXEC)
_TRUNCATED: Final = int(socket.MSG_CTRUNC)
_LEVEL: Final = int(socket.SOL_SOCKET)
_RIGHTS: Final = int(socket.SCM_RIGHTS)
_DESCRIPTOR: Final = struct.Struct("i")
_landing: Final[Any] = memoryview(bytearray(_CHUNK))


@final
class Link:
    """Nothing here blocks but `wait`. A peer's death shows as `closed`, never as an exception."""

    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.closed = False
        self.is_clogged = False  # The socket is full, and its owner waits for room.
        self.inbox: deque[Any] = deque()  # received, for the owner to handle
        self._socket = socket.socket(fileno=fd)
        self._socket.setblocking(False)
        self._encoder = Encoder()
        self._decoder = Decoder()
        self._outgoing: deque[tuple[Any, int]] = deque()  # data, and a descriptor or -1
        self._descriptors: deque[int] = deque()

    def send(self, message: Any, descriptor: int = -1) -> None:
        """Queue a message. The link takes over the descriptor, and closes it once it is sent.

        If the message cannot be encoded, this raises and the link is as it was.
        """
        for piece in self._encoder.encode(message):
            self._outgoing.append((piece, descriptor))
            descriptor = -1

    def set_buffer_size(self, size: int) -> None:
        """How much the socket holds of what is sent, up to twice net.core.wmem_max."""
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size // 2)  # Linux doubles it.

    def has_unsent(self) -> bool:
        return len(self._outgoing) > 0

    def unsent_size(self) -> int:
        return sum([len(data) for data, _ in self._outgoing])

    def flush(self) -> None:
        outgoing = self._outgoing
        while outgoing:
            data, descriptor = outgoing.popleft()
            if descriptor < 0 and outgoing and len(data) < _CHUNK:
                data = self._gather(data)
            try:
                sent = self._write(data, descriptor)
            except OSError as error:
                outgoing.appendleft((data, descriptor))
                # Any other failure is a passing lack of room, memory or descriptors in flight.
                if isinstance(error, ConnectionError) or error.errno == errno.EBADF:
                    self._drop_unsent()
                return
            if sent < len(data):
                outgoing.appendleft((memoryview(data)[sent:], -1))
                return

    def receive(self) -> list[Any]:
        """Every message that has arrived whole."""
        messages: list[Any] = []
        try:
            # This is more than the socket holds, yet it ends beside a peer that never pauses.
            for _ in range(64):
                if self.closed or not self._read(messages):
                    break
        except Exception:
            # The stream cannot be followed past a lost message, so the peer must be replaced.
            _log.exception("giving up on a link that cannot be read")
            self._socket.shutdown(socket.SHUT_RDWR)
            self.closed = True
        return messages

    def take_descriptor(self) -> int:
        """The descriptor that came with the message being handled, or -1 if none was free."""
        return self._descriptors.popleft()

    def wait(self, other: "Link | None" = None) -> None:
        """Block until there may be something to receive, or room for what is unsent."""
        poll = select.poll()
        for link in (self, other):
            if link is not None and not link.closed:
                poll.register(link.fd, select.POLLIN | (select.POLLOUT if link.has_unsent() else 0))
        poll.poll()

    def close(self) -> None:
        self.closed = True
        self._drop_unsent()
        for descriptor in self._descriptors:
            if descriptor >= 0:
                os.close(descriptor)
        self._descriptors.clear()
        self._socket.close()

    def _gather(self, first: Any) -> bytes:
        pieces = [first]
        size = len(first)
        outgoing = self._outgoing
        while outgoing and outgoing[0][1] < 0 and size + len(outgoing[0][0]) <= _CHUNK:
            pieces.append(outgoing.popleft()[0])
            size += len(pieces[-1])
        return b"".join(pieces)

    def _write(self, data: Any, descriptor: int) -> int:
        if descriptor < 0:
            return self._socket.send(data)
        sent = self._socket.sendmsg([data], [(_LEVEL, _RIGHTS, _DESCRIPTOR.pack(descriptor))])
        os.close(descriptor)
        return sent

    def _drop_unsent(self) -> None:
        for _, descriptor in self._outgoing:
            if descriptor >= 0:
                os.close(descriptor)
        self._outgoing.clear()

    def _read(self, messages: list[Any]) -> bool:
        """Read once. True if there may be more to read."""
        try:
            size, ancillary, flags, _ = self._socket.recvmsg_into(
                (_landing,), _ANCILLARY_SIZE, _CLOSE_ON_EXEC
            )
        except BlockingIOError:
            return False
        except ConnectionError:
            size, ancillary, flags = 0, [], 0
        if size == 0:
            self.closed = True
            return False
        for _level, _kind, packed in ancillary:
            self._descriptors.extend(_DESCRIPTOR.unpack(packed) if packed else ())
        if flags & _TRUNCATED:
            self._descriptors.append(-1)
        self._decoder.feed(_landing[:size].tobytes(), messages)
        # The kernel ends a read at a descriptor.
        return size == _CHUNK or len(ancillary) > 0 or flags & _TRUNCATED != 0

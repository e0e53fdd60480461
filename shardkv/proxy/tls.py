"""TLS: the proxy decrypts into a socket pair, whose other end is a client like any other."""

import logging
import socket
import ssl
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.config.tenant import HOST
from shardkv.net.client_socket import READ_SIZE, ClientSocket
from shardkv.net.connection_table import Chore
from shardkv.net.poller import BROKEN, ONCE, READABLE, WRITABLE
from shardkv.net.tls_context import CurrentContext
from shardkv.proxy.acceptor import admit
from shardkv.proxy.connection import ProxyConnection
from shardkv.proxy.proxy import Proxy

_log: Final = logging.getLogger("shardkv")

MOST_HANDSHAKES: Final = 512
_HANDSHAKE_SECONDS: Final = 10
_FAREWELL_SECONDS: Final = 30  # for a client that has stopped taking its last replies
_STREAM_READ: Final = 262144  # The size of a read, once replies have filled a smaller one.
_RECORD_SIZE: Final = 16384
_MOST_UNSENT: Final = 1 << 20  # Reached only by a client that renegotiates and never reads.


@final
class TlsGate:
    def __init__(self, proxy: Proxy) -> None:
        self.proxy = proxy
        self.handshakes: dict[Tunnel, None] = {}  # the oldest first
        self._context = CurrentContext()
        if proxy.context.shared.settings.tls_port:
            self._context.get(proxy.context.shared.settings)

    def admit(self, accepted: socket.SocketType, address: bytes, local_address: bytes) -> None:
        context = self._context.get(self.proxy.context.shared.settings)
        if context is None:
            accepted.close()
            return
        if len(self.handshakes) >= MOST_HANDSHAKES:
            next(iter(self.handshakes)).close()  # Silent peers must not keep others out.
        self.handshakes[Tunnel(self, context, accepted, address, local_address)] = None


@final
class Tunnel(Chore):
    """One TLS client. Each direction buffers one read, and reads on once that is passed on.

    After the handshake, its work waits in the run queue of the client's tenant or db.
    """

    def __init__(
        self,
        gate: TlsGate,
        context: ssl.SSLContext,
        accepted: socket.SocketType,
        address: bytes,
        local_address: bytes,
    ) -> None:
        self._gate = gate
        self._proxy = gate.proxy
        self._address = address
        self._local_address = local_address
        self._received = ssl.MemoryBIO()
        self._produced = ssl.MemoryBIO()
        self._tls = context.wrap_bio(self._received, self._produced, server_side=True)
        self._outer = ClientSocket(accepted, self._proxy.poller, self._on_outer)
        self._inner: ClientSocket | None = (
            None  # from the handshake until the server closes its end
        )
        self._connection: ProxyConnection | None = None
        self._outer_ready: i64 = 0  # What the poller has reported since the last `run`.
        self._inner_ready: i64 = 0
        self._is_closed = False
        self._replies_expected: i64 = 0
        self._to_client = b""
        self._to_server = b""
        self._established = False
        self._client_done = False
        self._server_done = False
        self._timer = 0
        idle_limit = self._proxy.context.shared.settings.timeout or _HANDSHAKE_SECONDS
        self._close_in(min(idle_limit, _HANDSHAKE_SECONDS))

    def close(self) -> None:
        self._is_closed = True
        self._gate.handshakes.pop(self, None)
        self._proxy.context.timers.cancel(self._timer)
        self._close_inner()
        self._outer.close()

    def run(self) -> None:
        """Deal with what the poller has reported."""
        outer, inner = self._outer_ready, self._inner_ready
        self._outer_ready = self._inner_ready = 0
        if self._is_closed:
            return
        began = time()
        try:
            self._serve_inner(inner)
            self._serve_outer(outer)
            self._carry_on()
        except OSError as error:
            self._fail(error)
        if self._connection is not None:
            self._connection.account().charge(time() - began)

    def _on_outer(self, ready: i64) -> None:
        if ready & self._outer_ready:
            self._outer.wait_for(ONCE)  # It is still in the run queue, so stop the reminders.
        self._note_ready(ready, 0)

    def _on_inner(self, ready: i64) -> None:
        if ready & self._inner_ready and self._inner is not None:
            self._inner.wait_for(ONCE)
        self._note_ready(0, ready)

    def _note_ready(self, outer: i64, inner: i64) -> None:
        is_queued = self._outer_ready | self._inner_ready != 0
        self._outer_ready |= outer
        self._inner_ready |= inner
        if self._connection is None:
            self.run()
        elif not is_queued:
            self._proxy.connections.scheduler.add(self._connection.account().queue, self)

    def _serve_outer(self, ready: i64) -> None:
        # A new descriptor may get the stale event of one that has just had its number.
        if ready & READABLE or (ready & BROKEN and not self._established):
            self._receive()
        elif ready & BROKEN:
            raise ConnectionResetError

    def _serve_inner(self, ready: i64) -> None:
        if ready & WRITABLE:
            self._pass_to_server()
        if ready & BROKEN:
            while self._encrypt_replies():  # at most what the socket pair holds
                pass
        elif ready & READABLE:
            self._encrypt_replies()

    # From the client

    def _receive(self) -> None:
        data = self._outer.read(0)
        if data is None:
            return
        if not data:
            if not self._established:
                raise ConnectionAbortedError
            self._client_done = True  # OpenSSL is not told, since it would then refuse to write
        if self._server_done:
            return
        self._received.write(data)
        try:
            if not self._established:
                self._tls.do_handshake()
                self._establish()
            self._decrypt()
        except ssl.SSLWantReadError:
            pass
        self._pass_to_server()

    def _establish(self) -> None:
        proxy = self._proxy
        ours, theirs = socket.socketpair(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._established = True
        del self._gate.handshakes[self]
        proxy.context.timers.cancel(self._timer)
        self._inner = ClientSocket(ours, proxy.poller, self._on_inner)
        proxy.read_clock()
        proxy.catch_up()
        self._connection = admit(proxy, HOST, theirs, self._address, self._local_address)

    def _decrypt(self) -> None:
        while self._received.pending and not self._client_done:
            record = self._tls.read(_RECORD_SIZE)
            self._to_server += record
            self._client_done = not record

    def _pass_to_server(self) -> None:
        inner = self._inner
        if inner is None:
            return
        try:
            if self._to_server:
                self._to_server = self._to_server[inner.write(self._to_server) :]
        except OSError:
            self._to_server = b""  # the server has closed, and its last replies are still to come
        if self._client_done and not self._to_server:
            inner.stop_writing()

    # From the server

    def _encrypt_replies(self) -> bool:
        """False if there were none."""
        assert self._inner is not None
        replies = self._inner.read(self._replies_expected)
        if replies is None:
            return False
        self._replies_expected = _STREAM_READ if len(replies) >= READ_SIZE else 0
        if replies:
            self._tls.write(replies)
        else:
            self._say_farewell()
        return len(replies) > 0

    def _say_farewell(self) -> None:
        self._close_inner()
        self._server_done = True
        self._to_server = b""
        self._close_in(_FAREWELL_SECONDS)
        try:
            self._tls.unwrap()
        except ssl.SSLError:
            pass  # our notice of closing is written, and the client's is not waited for

    def _send(self) -> None:
        self._to_client += self._produced.read()
        if self._to_client:
            written = self._outer.write(self._to_client)
            self._to_client = self._to_client[written:]
            if written and self._server_done:
                self._close_in(_FAREWELL_SECONDS)

    # Both ways

    def _carry_on(self) -> None:
        self._send()
        if self._server_done and not self._to_client:
            self.close()
            return
        outer: i64 = WRITABLE if self._to_client else 0
        if not self._client_done and not self._to_server and len(self._to_client) < _MOST_UNSENT:
            outer |= READABLE
        self._outer.wait_for(outer)
        inner: i64 = (0 if self._to_client else READABLE) | (WRITABLE if self._to_server else 0)
        if self._inner is not None:
            self._inner.wait_for(inner)

    def _fail(self, error: OSError) -> None:
        if isinstance(error, ssl.SSLError):
            _log.debug("TLS with %s failed: %s", self._address.decode(), error)
            try:
                self._send()  # the alert that tells the client why
            except OSError:
                pass
        self.close()

    def _close_in(self, seconds: int) -> None:
        timers = self._proxy.context.timers
        timers.cancel(self._timer)
        self._timer = timers.after(seconds * 1000, self.close)

    def _close_inner(self) -> None:
        if self._inner is not None:
            self._inner.close()
            self._inner = None

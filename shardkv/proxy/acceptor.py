"""Accepting new connections, and turning away those that may not come in."""

import contextlib
import errno
import logging
import os
import socket
from collections.abc import Callable
from typing import Any, Final, cast, final

from mypy_extensions import i64

from shardkv.acl.user import DEFAULT_USER
from shardkv.config.tenant import HOST
from shardkv.engine.access.authentication import greet
from shardkv.engine.access.reserve import FULL, count_refusal, is_in_reserve, refusal_by_tenant
from shardkv.engine.client import ON_TRIAL, Client, is_local
from shardkv.engine.namespace import Namespace
from shardkv.ipc.scoreboard import LAST_CLIENT_ID
from shardkv.net.client_socket import adopt
from shardkv.net.poller import READABLE
from shardkv.proxy.connection import ProxyConnection
from shardkv.proxy.proxy import Proxy

_log: Final = logging.getLogger("shardkv")

_REST_AFTER_FAILURE: Final = 100  # milliseconds
_MOST_ACCEPTED: Final = 64  # in one turn
_ANY_ADDRESS: Final = ("0.0.0.0", "::")
_TRIAL_TIME: Final = 1000  # milliseconds for which a client in the reserve keeps its place
_PROTECTED: Final = (
    b"DENIED Redis is running in protected mode: the default user has no password, so only"
    b" connections from the loopback interface are accepted. Set requirepass or, on a network"
    b" that you trust, protected-mode no."
)
_TENANT_PROTECTED: Final = (
    b"DENIED Redis is running in protected mode: this tenant has no password, so only connections"
    b" from the loopback interface are accepted. Give it one with TENANT SET."
)


def format_address(address: Any) -> bytes:
    host: str = address[0]
    return (f"[{host}]:{address[1]}" if ":" in host else f"{host}:{address[1]}").encode()


def admit(
    proxy: Proxy, tenant: int, accepted: socket.SocketType, address: bytes, local_address: bytes
) -> ProxyConnection | None:
    """Take over a connected, non-blocking socket as a new client's, or turn it away.

    `tenant` is the one whose port it came to.
    """
    context = proxy.context
    namespace = context.namespaces.of(tenant)
    refusal = _refusal(proxy, namespace, address)
    if refusal:
        with contextlib.suppress(OSError):
            accepted.send(b"-%b\r\n" % refusal)
        accepted.close()
        return None
    namespace.stats.connections += 1
    client = Client(proxy.scoreboard.get(LAST_CLIENT_ID) + 1)
    proxy.scoreboard.set(LAST_CLIENT_ID, client.id)
    client.address = address
    client.local_address = local_address
    client.created = client.last_active = context.keyspace.execution.now
    client.tenant = tenant
    client.on_tenants_port = tenant != HOST
    if tenant == HOST and is_in_reserve(context, len(proxy.connections.by_id)):
        client.mode |= ON_TRIAL
    connection = proxy.new_connection(client)
    greet(connection)
    connection.attach(accepted)
    return connection


def _refusal(proxy: Proxy, namespace: Namespace, address: bytes) -> bytes:
    context = proxy.context
    settings = context.shared.settings
    clients = len(proxy.connections.by_id)
    if clients >= settings.maxclients and not _close_one_on_trial(proxy):
        count_refusal(context, "maxclients is reached")
        return FULL
    if not is_local(address) and settings.protected_mode:
        user = context.user_table.find(namespace.tenant or DEFAULT_USER)
        if user is not None and user.no_password:
            namespace.stats.rejected_connections += 1
            return _TENANT_PROTECTED if namespace.tenant else _PROTECTED
    if namespace.tenant:
        return refusal_by_tenant(context, namespace, is_in_reserve(context, clients))
    return b""


def _close_one_on_trial(proxy: Proxy) -> bool:
    """Connections that never say who they are must not keep the operator out."""
    if not is_in_reserve(proxy.context, len(proxy.connections.by_id)):
        return False
    now = proxy.context.keyspace.execution.now
    for connection in proxy.connections.by_id.values():  # The oldest come first.
        if connection.client.mode & ON_TRIAL and now - connection.client.created >= _TRIAL_TIME:
            cast(ProxyConnection, connection).close()
            return True
    return False


def set_tcp_options(listener: socket.socket, keepalive: int) -> None:
    """Accepted sockets inherit these options, which saves system calls for each client."""
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, int(keepalive > 0))
    if keepalive:
        idle = min(keepalive, 32767)  # the kernel's limit
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, idle)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPINTVL, max(idle // 3, 1))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPCNT, 3)


@final
class Acceptor:
    """`take` is given each new socket, with its address and the local one."""

    def __init__(
        self,
        proxy: Proxy,
        listener: socket.socket,
        take: Callable[[socket.SocketType, bytes, bytes], object],
    ) -> None:
        self._proxy = proxy
        self._take = take
        self._last_poll: i64 = 0  # The last in which the listener was ready.
        self._listener = listener
        self._is_tcp = listener.family != socket.AF_UNIX
        # `accept` wraps this in Python code that costs more than the system call.
        self._accept_descriptor: Callable[[], tuple[int, Any]] = cast(Any, listener)._accept
        local = listener.getsockname()
        self._local_address = b""  # Empty if it differs between clients.
        if not self._is_tcp:
            self._local_address = os.fsencode(local) + b":0"
        elif local[0] not in _ANY_ADDRESS:
            self._local_address = format_address(local)
        self._timer = 0  # While it rests after a failure.
        self.configure()
        self._listen()

    def configure(self) -> None:
        if self._is_tcp:
            set_tcp_options(self._listener, self._proxy.context.shared.settings.tcp_keepalive)

    def close(self) -> None:
        if self._timer:
            self._proxy.context.timers.cancel(self._timer)
        else:
            self._proxy.poller.unregister(self._listener.fileno())
        self._listener.close()

    def _listen(self) -> None:
        self._timer = 0
        self._proxy.poller.register(self._listener.fileno(), READABLE, self._accept)

    def _accept(self, ready: i64) -> None:
        """A lone client is spared the call that finds no more. Epoll reports any others."""
        polls = self._proxy.poller.polls
        has_queue = polls == self._last_poll + 1
        self._last_poll = polls
        for _ in range(_MOST_ACCEPTED if has_queue else 1):
            if not self._accept_one():
                return

    def _accept_one(self) -> bool:
        proxy = self._proxy
        try:
            fd, peer = self._accept_descriptor()
            accepted = adopt(fd)
            accepted.setblocking(False)
            local_address = self._local_address or format_address(accepted.getsockname())
        except (BlockingIOError, ConnectionError):
            return False
        except OSError as error:
            if error.errno != errno.EINVAL:  # That is from a tenant's port that is being closed.
                _log.warning("cannot accept a client: %s", error.strerror)
            proxy.poller.unregister(self._listener.fileno())
            self._timer = proxy.context.timers.after(_REST_AFTER_FAILURE, self._listen)
            return False
        address = format_address(peer) if self._is_tcp else local_address
        proxy.read_clock()
        proxy.catch_up()  # a password that was just set holds for this client
        self._take(accepted, address, local_address)
        return True

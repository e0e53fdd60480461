"""The sockets on which the proxy accepts clients: the server's, and those of tenants."""

import logging
from functools import partial

from shardkv.config.tenant import HOST
from shardkv.engine.shared_state import SETTINGS
from shardkv.ipc.messages import Listen, StopListening
from shardkv.proxy.acceptor import Acceptor, admit
from shardkv.proxy.proxy import Proxy
from shardkv.proxy.tls import TlsGate
from shardkv.runtime.bootstrap import adopt_listener

_log = logging.getLogger("shardkv")


class ProxyListeners:
    def __init__(self, proxy: Proxy) -> None:
        self._proxy = proxy
        self._servers: list[Acceptor] = []
        self._tenants: dict[str, Acceptor] = {}  # by address
        proxy.change_listeners = self._change
        proxy.context.shared.listen(SETTINGS, self._configure)

    def open(self, inherited: list[tuple[int, str]]) -> None:
        proxy = self._proxy
        tls = TlsGate(proxy)
        for fd, purpose in inherited:
            take = tls.admit if purpose == "tls" else partial(admit, proxy, HOST)
            self._servers.append(Acceptor(proxy, adopt_listener(fd), take))

    def _change(self, message: Listen | StopListening) -> None:
        proxy = self._proxy
        if message.place in self._tenants:
            self._tenants.pop(message.place).close()
        if isinstance(message, Listen):
            fd = proxy.supervisor.link.take_descriptor()
            if fd < 0:
                _log.error("cannot listen on %s: out of descriptors", message.place)
            else:
                take = partial(admit, proxy, message.tenant)
                self._tenants[message.place] = Acceptor(proxy, adopt_listener(fd), take)

    def _configure(self, key: bytes | None) -> None:
        for acceptor in (*self._servers, *self._tenants.values()):
            acceptor.configure()

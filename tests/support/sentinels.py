"""A master, its replicas and three real Sentinels, and a network between them that can be cut."""

import contextlib
import socket
import threading

from support.processes import HOST, wait_until
from support.replication import is_linked
from support.resp import Error

NAME = "main"
# Sentinel's own periods, in milliseconds. A loaded machine must not put it into its TILT mode.
QUICK_TIMERS = "SENTINEL DEBUG info-period 500 publish-period 400 tilt-trigger 60000"
_NEVER = 600_000


def fields(row):
    return {name.decode(): value.decode() for name, value in zip(row[::2], row[1::2], strict=True)}


class Relay:
    """The way to one server. While it is cut, bytes wait and nobody is told, as in a partition."""

    def __init__(self, target):
        self._listener = socket.create_server((HOST, 0), backlog=512)
        self.port = self._listener.getsockname()[1]
        self._target = target
        self._sockets = []
        self._is_whole = threading.Event()
        self._is_whole.set()
        threading.Thread(target=self._accept, daemon=True).start()

    def cut(self):
        self._is_whole.clear()

    def heal(self):
        """The connections from before have timed out."""
        for each in self._sockets.copy():
            with contextlib.suppress(OSError), each:
                each.shutdown(socket.SHUT_RDWR)
        self._is_whole.set()

    def close(self):
        self._sockets.insert(0, self._listener)
        self.heal()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                near, _ = self._listener.accept()
                far = socket.socket()
                far.connect_ex((HOST, self._target))
                self._sockets += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, sink):
        with contextlib.suppress(OSError):
            source.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while data := source.recv(65536):
                self._is_whole.wait()
                sink.sendall(data)
        self._is_whole.wait()
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)


class Cluster:
    """The Sentinels suspect nobody until a test says so, since any process may be starved."""

    def __init__(self, make_server):
        self._make_server = make_server
        self.nodes = []
        self.sentinels = []
        self._wires = []
        self.first = self._add_node()
        self.relay = Relay(self.first.port)  # All but the test itself reach `first` through it.
        self.first.flags += ["--replica-announce-port", self.relay.port]

    def start(self, replicas):
        self.first.start()
        for _ in range(replicas):
            self.add_replica()
        for _ in range(3):
            sentinel = self._make_server(real=True)
            file = _file_of(sentinel, f"sentinel monitor {NAME} {HOST} {self.relay.port} 2")
            sentinel.program = [*sentinel.program, file, "--sentinel"]
            self.sentinels.append(sentinel.start())
            self._wires.append(sentinel.wire())
        assert self.ask(QUICK_TIMERS) == ["OK"] * 3
        self.ask(f"SENTINEL SET {NAME} failover-timeout 5000 down-after-milliseconds {_NEVER}")
        for node in self.nodes[1:]:
            wait_until(lambda wire=node.wire(): is_linked(wire))  # noqa: B008
            self.wait_for_replica(node, "slave-priority", "100")
        wait_until(lambda: self.views_of_master("num-other-sentinels") == {"2"})
        return self

    def add_replica(self, *flags):
        return self._add_node(f"replicaof {HOST} {self.relay.port}").start(*flags)

    def ask(self, command):
        return [wire(command) for wire in self._wires]

    def suspect_after(self, milliseconds):
        self.ask(f"SENTINEL SET {NAME} down-after-milliseconds {milliseconds}")

    def port_of(self, node):
        return self.relay.port if node is self.first else node.port

    def views_of_master(self, field):
        return {fields(row)[field] for row in self.ask(f"SENTINEL MASTER {NAME}")}

    def master(self):
        """None while the Sentinels disagree."""
        ports = self.views_of_master("port")
        return next((node for node in self.nodes if ports == {str(self.port_of(node))}), None)

    def await_failover(self):
        """Let the Sentinels notice that `first` is down. Returns the new master."""
        self.suspect_after(1500)
        wait_until(lambda: self.master() not in (None, self.first), 90)
        self.suspect_after(_NEVER)
        return wait_until(self.master)

    def wait_for_replica(self, node, field, value):
        def is_seen_by(rows):
            wanted = (str(self.port_of(node)), value)
            return wanted in [(row["port"], row.get(field)) for row in map(fields, rows)]

        wait_until(lambda: all(map(is_seen_by, self.ask(f"SENTINEL REPLICAS {NAME}"))), 60)

    def events(self):
        return "".join(sentinel.log() for sentinel in self.sentinels)

    def _add_node(self, *lines):
        node = self._make_server()
        node.program = [*node.program, _file_of(node, *lines)]
        self.nodes.append(node)
        return node


def ask_once(server, command):
    """On a connection of its own, since Sentinel closes the others. None if it closes this one."""
    with contextlib.suppress(ConnectionError), contextlib.closing(server.wire()) as wire:
        reply = wire(command)
        assert not isinstance(reply, Error), reply
        return reply
    return None


def _file_of(server, *lines):
    file = server.directory.with_suffix(".conf")
    file.write_text("".join(f"{line}\n" for line in lines))
    return file

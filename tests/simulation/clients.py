"""Clients, and the history of what they sent and got."""

import math
import select
from dataclasses import dataclass, field

from simulation import operations
from simulation.descriptors import connect
from simulation.kernel import kernel
from simulation.operations import Operation
from support.resp import Error, encode, read_reply

PORT = 6379
PATIENCE = 30  # simulated seconds, after which a wait counts as a hang
_HANG_UP_CHANCE = 0.02
_SHARE, _MOST_SENT = 8, 24  # operations of one client in one round


class Connection:
    def __init__(self):
        self._stream = connect(PORT)
        self._input = b""

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._stream.release()

    @property
    def served_by(self):
        """The name of the process that wrote to it last."""
        return self._stream.peer.last_writer.name

    def have_relayed(self):
        """A socket that has come back from a loan is relayed for its next dozen batches."""
        self.ask("EXISTS", "absent")
        self.ask("CLIENT", "GETREDIR")

    def ask(self, *words):
        return self.ask_all([words])[0]

    def ask_all(self, commands):
        self.send(commands)
        return [read_reply(self) for _ in commands]

    def send(self, commands):
        """In pieces, with pauses. It reads meanwhile, so that the server is never kept waiting."""
        data = b"".join(encode(*words) for words in commands)
        while data:
            if self._wait_for(select.EPOLLOUT | select.EPOLLIN) & select.EPOLLIN:
                self._receive()
            elif kernel.random.random() < 0.8:
                data = data[self._stream.send(data) :]
            else:
                data = data[self._stream.send(data[: kernel.random.randint(1, len(data))]) :]
                kernel.sleep(kernel.between(0.00001, 0.002))

    def readline(self):
        while b"\r\n" not in self._input:
            self._receive()
        return self.read(self._input.index(b"\r\n") + 2)

    def read(self, size):
        while len(self._input) < size:
            self._receive()
        data, self._input = self._input[:size], self._input[size:]
        return data

    def _receive(self):
        self._wait_for(select.EPOLLIN)
        data, _ = self._stream.receive(1 << 20)
        if not data:
            raise ConnectionResetError
        self._input += data

    def _wait_for(self, events):
        is_ready = kernel.wait(lambda: self._stream.events() & events, PATIENCE)
        assert is_ready, f"the server hangs: a client has waited for {PATIENCE} s"
        return self._stream.events()


@dataclass(eq=False)
class Request:
    """One operation, as its client saw it."""

    operation: Operation
    sent: float
    answered: float = math.inf
    reply: object = None  # to the operation's last command

    @property
    def is_answered(self):
        return self.answered < math.inf

    @property
    def error(self):
        return self.reply.text if isinstance(self.reply, Error) else ""

    def __str__(self):
        reply = operations.show(self.reply) if self.is_answered else "no reply"
        return f"{self.sent:.6f} to {self.answered:.6f}  {self.operation} -> {reply}"


@dataclass
class History:
    """What happened in one round."""

    connections: list = field(default_factory=list)  # each is a list of requests, in order sent
    subscribers: list = field(default_factory=list)
    lost_connections: int = 0

    def requests(self):
        return [request for connection in self.connections for request in connection]

    def __str__(self):
        return "\n".join(
            f"connection {number}: {request}"
            for number, connection in enumerate(self.connections)
            for request in connection
        )


class Client:
    """It sends pipelines of random operations, and connects again when it is cut off.

    Once it has sent its share, it goes on for a while if a slower client has not.
    """

    def __init__(self, server, history, workload, clients):
        self.is_done = False
        self._server = server
        self._history = history
        self._workload = workload
        self._clients = clients
        self._sent = 0
        self._is_in_doubt = False
        self.has_connected = False
        kernel.start_thread(self._run)

    def _run(self):
        while self._goes_on():
            try:
                with Connection() as connection:
                    self._use(connection)
            except ConnectionError:
                self._history.lost_connections += 1
                kernel.sleep(kernel.between(0.005, 0.2))
        self.is_done = True

    def _goes_on(self):
        return self._sent < _MOST_SENT and any(each._sent < _SHARE for each in self._clients)

    def _use(self, connection):
        requests = []
        self._history.connections.append(requests)
        session = operations.Session(self._server, self._workload)
        assert connection.ask("SELECT", session.db) == "OK"
        if kernel.random.random() < 0.5:
            connection.have_relayed()
        self.has_connected = True
        kernel.wait(lambda: all(each.has_connected for each in self._clients))  # to start together
        while self._goes_on():
            # A look at all the data shows what became of unanswered requests, which keeps the
            # search for an order short.
            looks = self._is_in_doubt
            chosen = [operations.read_everything(session)] if looks else session.next_pipeline()
            pipeline = [Request(each, kernel.now) for each in chosen]
            self._is_in_doubt = True
            self._sent += 0 if looks else len(pipeline)
            requests += pipeline
            connection.send([words for each in pipeline for words in each.operation.commands])
            if kernel.random.random() < _HANG_UP_CHANCE:
                return
            for request in pipeline:
                self._read_replies(connection, request)
            self._is_in_doubt = looks and bool(pipeline[0].error)
            kernel.sleep(kernel.between(0.00001, 0.2 if pipeline[-1].error else 0.005))

    def _read_replies(self, connection, request):
        operation = request.operation
        *preliminary, reply = [read_reply(connection) for _ in operation.commands]
        request.answered = kernel.now
        request.reply = reply if isinstance(reply, Error) else operation.interpret(reply)
        kernel.note(f"gets from {connection.served_by}: {request}")
        if not request.error:
            assert all(each in ("OK", "QUEUED") for each in preliminary), (preliminary, reply)
            way = "through the proxy" if connection.served_by == "proxy" else "on a lent socket"
            kernel.seen.update([operation.name, f"{operation.name} {way}"])


class Subscriber:
    """It has subscribed once it has been made, and listens until `finish`."""

    def __init__(self):
        self.messages = []
        self.was_cut_off = False
        self._is_done = False
        self._connection = Connection()
        assert self._connection.ask("SUBSCRIBE", operations.CHANNEL)[0] == b"subscribe"
        kernel.start_thread(self._listen)

    def finish(self):
        """Whatever was published before a PING must arrive before its reply."""
        if not self._is_done:
            self._connection.send([("PING",)])
            kernel.wait(lambda: self._is_done)

    def _listen(self):
        with self._connection as connection:
            try:
                while (push := read_reply(connection))[0] == b"message":
                    self.messages.append(push[2])
            except ConnectionError:
                self.was_cut_off = True
        self._is_done = True

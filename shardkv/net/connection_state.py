"""A connection's states, and every transition between them.

A connection runs requests only while it is READY. Each other state says what its next request is
waiting for, and `TRANSITIONS` says what ends the wait. `enter` is the only way to change state.

Five flags are independent of the state:

| flag      | means                                                                      |
|-----------|----------------------------------------------------------------------------|
| `again`   | The request in the parser has not run yet, and must run before the next.   |
| `running` | A request is under way. A turn inside a script must leave this one alone.  |
| `hung_up` | No more input will come. What has been read still runs, but may not block. |
| `killed`  | Close at the next flush, whether or not the replies can be sent.           |
| `closed`  | This object is done. One that is RELAYED stays listed until it is back.    |

Invariants:

- A connection is in at most one place at a time: READY in one process, or on its way between two.
  That is why its commands take effect in the order sent.
- Nothing is written to a socket before the end of a turn, which is after the log has been written.
- A state is left only by the event that it waits for, or because the client is being closed.

A BLPOP that the proxy lends to a worker, for example:

    proxy   READY -> LEAVING -> LENT ................................. (Closed) -> closed
    worker                      READY -> WAITING_FOR_KEY -> READY -> ... -> closed
"""

from typing import Final

from mypy_extensions import i64

from shardkv.engine.call import Call
from shardkv.engine.client import Client
from shardkv.engine.context import ServerContext
from shardkv.engine.scheduler import Account
from shardkv.net.client_socket import ClientSocket
from shardkv.protocol.parser import RequestParser

READY: Final = 0
WAITING_FOR_KEY: Final = 1
WAITING_FOR_GATE: Final = 2
WAITING_FOR_SUPERVISOR: Final = 3
WAITING_FOR_HOLD: Final = 4
WAITING_FOR_EVENTS: Final = 5
THROTTLED: Final = 6
RELAYED: Final = 7
LEAVING: Final = 8
LENT: Final = 9

TRANSITIONS: Final = [
    # (from, to), and the event
    (READY, WAITING_FOR_KEY),  # A blocking command has found nothing.
    (WAITING_FOR_KEY, READY),  # It is served, times out or is unblocked, or the client hangs up.
    (READY, WAITING_FOR_GATE),  # CLIENT PAUSE, a shutdown or a short load holds a request back.
    (WAITING_FOR_GATE, READY),  # The conditions have changed, so the request is tried again.
    (READY, WAITING_FOR_SUPERVISOR),  # A command of server scope has been sent there.
    (WAITING_FOR_SUPERVISOR, READY),  # Its reply has come.
    (READY, THROTTLED),  # The client causes events faster than the proxy can deliver them.
    (THROTTLED, READY),  # A millisecond has passed.
    (READY, WAITING_FOR_EVENTS),  # Earlier pushes must be delivered before its next reply.
    (WAITING_FOR_EVENTS, READY),  # They have been.
    (READY, LEAVING),  # The connection belongs in another process, and goes at the next flush.
    (LEAVING, READY),  # The worker has died, replies are backed up, or the handover has failed.
    (LEAVING, LENT),  # The socket has been sent away. On a worker, that ends this object.
    # Only on a worker:
    (READY, WAITING_FOR_HOLD),  # The request needs other workers, or a script has taken a hold.
    (WAITING_FOR_HOLD, READY),  # The hold has ended, or was refused.
    # Only in the proxy:
    (READY, RELAYED),  # A batch of its requests has been sent to a worker.
    (RELAYED, READY),  # The batch is back, or the worker has died.
    (READY, LENT),  # A new proxy learns of a socket that the last one lent.
    (LENT, READY),  # The socket is back, or the worker has died.
]

_ALLOWED: Final = [
    sum([1 << after for before, after in TRANSITIONS if before == state], 1 << state)
    for state in range(LENT + 1)
]


class ConnectionState(Call):
    """The state, and the calls by which the event loop drives it. `Connection` has the rest."""

    def __init__(self, context: ServerContext, client: Client, bulk_limit: i64) -> None:
        super().__init__(context, client)
        self.state: i64 = READY
        self.again = False
        self.running = False
        self.hung_up = False
        self.killed = False
        self.closed = False
        self.is_runnable = False  # It has been woken, and waits for its turn to `advance`.
        self.is_unsent = False  # It is in the list of those that get `flush` at the turn's end.
        self.charged_until = 0.0  # While it runs.
        self.parser = RequestParser(bulk_limit)
        self.socket: ClientSocket | None = None  # It has one while the socket is in this process.

    def enter(self, state: i64) -> None:
        allowed: i64 = _ALLOWED[self.state]
        assert allowed >> state & 1, f"no transition from state {self.state} to {state}"
        self.state = state

    def account(self) -> Account:
        return self.namespace.usage.account(self.client.db)

    def is_blocked(self) -> bool:
        return self.state in (WAITING_FOR_KEY, WAITING_FOR_GATE)

    def advance(self) -> None:
        """Run requests until one has to wait, or this connection has had its share of the turn."""
        raise NotImplementedError

    def flush(self) -> None:
        """Write the replies, and then close or hand over the socket if that is due."""
        raise NotImplementedError

    def push(self, resp2: bytes, resp3: bytes) -> None:
        raise NotImplementedError

    def check_health(self, now: i64, idle_limit: int) -> None:
        """Called about once a second."""
        raise NotImplementedError

    def kill(self) -> None:
        raise NotImplementedError

    def fail(self) -> None:
        """Called while handling an unexpected failure, which must end nothing but this client."""
        raise NotImplementedError

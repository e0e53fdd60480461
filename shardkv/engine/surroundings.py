"""What a command needs from beyond its own dbs, in small interfaces.

The classes here are those of a process that is alone, such as one that checks or converts files.
The proxy and the workers supply their own.
"""

from collections import deque
from collections.abc import Callable
from typing import Any, Final, final

from mypy_extensions import i64, mypyc_attr

from shardkv.engine.client import Client
from shardkv.engine.outbound import Outbound
from shardkv.engine.procedures import Args, Procedure, Result
from shardkv.engine.shared_state import SharedState, scoped
from shardkv.engine.timers import Timers
from shardkv.protocol.errors import ReplyError
from shardkv.store.database import Database
from shardkv.store.execution_context import ExecutionContext

OUT_OF_REACH: Final = b"ERR That db belongs to a worker that this command has not stopped"
_ALONE: Final = b"ERR This command needs a running server"
NO_DB: Final = -1
RUNNING_DB_BITS: Final = 20  # `Peers.running` has the db + 1 in these, and the command above them.


class Supervisor:
    """The owner of shared state and of the files. Each call waits for its answer."""

    def __init__(self, shared: SharedState) -> None:
        self.shared = shared
        self._script_texts: dict[bytes, bytes] = {}  # By SHA-1, which is the same in every tenant.

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        """Change shared state. On return, every later command anywhere sees the change."""
        self.shared.apply(topic, key, value)

    def share_script(
        self, tenant: int, topic: str, sha: bytes, listing: list[int], text: bytes
    ) -> None:
        self._script_texts[sha] = text
        self.share(scoped(topic, tenant), sha, listing)

    def fetch_script(self, tenant: int, sha: bytes) -> bytes | None:
        return self._script_texts.get(sha)

    def run_command(self, client: Client, name: bytes, args: list[bytes]) -> bytes:
        """Run a command of server scope in the middle of another, and return its reply."""
        raise ReplyError(_ALONE)

    def flushed_all(self, tenant: int) -> None:
        """FLUSHALL has run. On return, no snapshot can bring back what it removed."""


class Peers:
    """The workers that own the other dbs, and the proxy."""

    def __init__(self) -> None:
        self.holding = False  # This process is in a hold, so it may call the hold's other workers.
        # If this is set, the hold that this process drives is rolled back with this error.
        self.hold_error = b""
        self.running: i64 = 0
        self.unsent_reply: deque[Any] = deque()  # The rest of a large reply to a hold's driver.
        self.savepoint: Any = None  # Of the script that may yet need another worker.
        self.frozen: frozenset[int] = frozenset()  # Dbs that have no owner, at the end of a move.

    def drop_savepoint(self) -> None:
        if self.savepoint is not None:
            self.savepoint.close()
            self.savepoint = None

    def place(self, db: int, worker: int) -> bool:
        """Learn which worker has a tenant's db. True if that is this process."""
        return True

    def follow(self, placement: list[int]) -> list[int]:
        """Learn which worker has each db. Returns those that this process has."""
        return []

    def is_held(self, db: int) -> bool:
        """Whether the running command has stopped the worker that owns this db."""
        return False

    def extend_hold(self, client_id: int, db: int, writes: bool) -> None:
        """Stop that db's worker in the middle of this client's command. Raises ReplyError."""
        raise ReplyError(OUT_OF_REACH)

    def swap_by_placement(self, command: object, first: int, second: int) -> bool:
        """Have two dbs exchange workers and keys. False if their keys must be copied instead."""
        return False

    def invoke(self, db: int, name: str, args: Any) -> Any:
        raise ReplyError(OUT_OF_REACH)

    def invoke_directly(self, db: int, name: str, args: Any) -> Any:
        """Like `invoke`, but with no hold. None means that it has not run."""
        return None

    def invoke_proxy(self, name: str, args: Any) -> Any:
        raise ReplyError(_ALONE)

    def notify(self, db: int, name: str, args: Any) -> None:
        """Like `invoke`, but it needs no hold and does not wait."""

    def refusal_for(self, db: int, tenant: int) -> bytes:
        """Why the worker that owns `db` cannot serve now, if it cannot, as a tenant may hear it."""
        return b""

    def publish_running(self, running: i64) -> None:
        """Let the supervisor see which command runs on which db, even after a crash."""
        self.running = running

    def memory(self) -> i64:
        """The sum of the other workers' footprints."""
        return 0

    def evictable(self) -> tuple[int, int, int]:
        """What the other workers could evict: the sum, the largest share, and a db of its owner."""
        return 0, 0, 0


class Events:
    """The way to the clients that get pushes: subscribers, monitors and caches."""

    def __init__(self) -> None:
        self.emitted: i64 = 0
        self.payer: i64 = NO_DB  # The db whose client is running. It pays for their delivery.
        self.deferred: list[Callable[[], None]] = []

    def emit(self, procedure: Procedure[Result, *Args], *args: *Args) -> None:
        """Have the proxy run a procedure that delivers pushes, in order across processes."""
        self.emitted += 1
        self.add(procedure.name, args)

    def defer(self, emit_more: Callable[[], None]) -> None:
        """Call this just before the events are next sent, so that it can emit one for many."""
        self.deferred.append(emit_more)

    def add(self, name: str, args: Any) -> None:
        """Queue one event."""

    def withdraw(self, since: i64) -> None:
        """Drop what has been emitted since `emitted` had that value."""

    def deliver(self, tenant: int) -> None:
        """In the proxy: run now the procedures that have been emitted for a tenant so far."""


class Clients:
    """The connections of this process. The proxy also lists those that it has lent."""

    def calls(self) -> list[Any]:
        """The Call of each client that is still open."""
        return []

    def find(self, client_id: int) -> Any:
        """A client's Call, or None."""
        return None

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        """Send a client of this process the form of a push that suits it."""

    def close_all_of(self, tenant: int) -> None:
        """Close a tenant's connections."""

    def retry_postponed(self) -> None:
        """Give the commands that a pause or a load held back another go."""


@mypyc_attr(allow_interpreted_subclasses=True)
class Runaways:
    """What it takes to end a script by force. worker/runaways.py has the whole story."""

    def watch(self, stand_in: Callable[[], bool]) -> None:
        """Have another thread call this regularly."""

    def begin_to_end(self, is_stuck: bool, is_of_deleted: bool = False) -> bytes:
        """If ending the script would lose other data, this only returns the reason.

        `is_of_deleted` says that its tenant has been deleted, so its writes no longer matter.
        """
        return b"there is no log"

    def undo(self, error: bytes) -> None:
        """Take back the writes of the script that has just stopped, and of its transaction."""

    def restart(self, client_id: int, error: bytes) -> None:
        """Do the same by ending the process, since the script does not stop."""


class Replicas:
    """Those of the server and of its tenants. `tenant` is a name, which is empty for the host."""

    def count(self, tenant: bytes, synced: bool) -> int:
        """How many have every write so far, or have it on disk."""
        return 0

    def wait(self, wait: Any, replicas: int, synced: bool) -> None:
        """End a client's Wait once so many do."""

    def add_message(self, context: Any, tenant: int, db: int, words: list[bytes]) -> None:
        """In the proxy: send them a PUBLISH or SPUBLISH."""


def _nothing() -> None:
    pass


@final
class Surroundings:
    """What a `ServerContext` is built from. A process replaces the parts that it has itself."""

    def __init__(self, shared: SharedState) -> None:
        self.shared = shared
        self.execution = ExecutionContext()
        self.timers = Timers()
        self.supervisor = Supervisor(shared)
        self.peers = Peers()
        self.events = Events()
        self.clients = Clients()
        self.outbound = Outbound()
        self.replicas = Replicas()
        self.serve_while_busy: Callable[[], None] = _nothing  # Runs one turn inside a script.
        self.publish_stats: Callable[[], None] = _nothing  # Shows others the memory in use here.
        self.dbs_added: Callable[[list[int]], None] = lambda dbs: None  # They are new and empty.
        # Given the dbs that this process must give up, those that it must take, and the attempt.
        self.dbs_moved: Callable[[list[Database], list[int], int], None] = lambda *changes: None

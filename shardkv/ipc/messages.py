"""Everything that the processes say to each other.

A message with a ticket is a request, and gets an Answer with that ticket.
The functions that Invoke, Forward and Notify name are declared in engine/procedures.py.
"""

from collections.abc import Sequence
from typing import Any, Final, NamedTuple

from shardkv.engine.client import ClientState
from shardkv.formats.aof.annotations import EVERY_SWAP
from shardkv.formats.aof.positions import Position

# Either way between the supervisor and a child.


class Answer(NamedTuple):
    ticket: int
    value: Any = None  # Beside an error, it is None or the details of a FileError.
    error: bytes = b""
    unlogged: bool = False  # The worker has effects that are not in its log yet.
    events: Sequence[Any] = ()  # Those of a Step, which the driver sends on with its own.


class Change(NamedTuple):
    """To shared state that the supervisor owns."""

    version: int
    topic: str
    key: bytes | None
    value: Any


# From the supervisor to any child.


class Start(NamedTuple):
    """The first message, and the only one until it is answered."""

    ticket: int
    number: int
    placement: list[int]
    settings: dict[str, Any]
    listeners: list[tuple[int, str]]  # inherited descriptors, each with its purpose


class Attach(NamedTuple):
    """A new link to the proxy or to a worker. It comes with a descriptor."""

    version: int
    peer: int


class Listen(NamedTuple):
    """To the proxy: accept a tenant's clients on the socket that comes with this."""

    tenant: int
    place: str


class StopListening(NamedTuple):
    place: str


class Invoke(NamedTuple):
    ticket: int
    procedure: str
    args: Sequence[Any]


# From a child to the supervisor.


class ServerCommand(NamedTuple):
    ticket: int
    client: ClientState
    name: bytes
    args: list[bytes]
    nested: bool


class SocketCommand(NamedTuple):
    """A command that takes the client's socket. It comes with the descriptor."""

    ticket: int
    client: ClientState
    name: bytes
    args: list[bytes]


class Share(NamedTuple):
    ticket: int
    topic: str
    key: bytes | None
    value: Any


class ShareScript(NamedTuple):
    """Keep a script's text, and list it in a topic."""

    ticket: int
    tenant: int
    topic: str
    sha: bytes
    listing: list[int]
    text: bytes


class FetchScript(NamedTuple):
    """Answered with its text, or with None if it has just been dropped."""

    ticket: int
    tenant: int
    sha: bytes


class Forward(NamedTuple):
    """Invoke this on the proxy, or on a worker that is held."""

    ticket: int
    process: int
    procedure: str
    args: Sequence[Any]
    now: int
    replaying: bool = False


class FlushedAll(NamedTuple):
    """Answered once no snapshot can bring the keys back."""

    ticket: int
    tenant: int


class SyncLogs(NamedTuple):
    """Answered with whether every acknowledged write is then on disk."""

    ticket: int


class CountReplicas(NamedTuple):
    """For a WAIT or WAITAOF that cannot block."""

    ticket: int
    tenant: bytes
    synced: bool


class Unloaded(NamedTuple):
    """The worker has dropped its data to take back writes that are not in its log."""


class Stalled(NamedTuple):
    """The commands that have lately kept a worker for long (engine/stalls.py)."""

    # A db, its count of them, their seconds, the longest's, and the seconds by db that waited.
    stalls: list[tuple[int, int, float, float, dict[int, float]]]


class SyncFailed(NamedTuple):
    """The kernel may have dropped some of the log, so only a rewrite makes it sound again."""

    refusal: bytes


# The hold.


class WantHold(NamedTuple):
    """Answered only if refused. Otherwise Drive names the ticket."""

    ticket: int
    workers: list[int]
    writes: bool
    needs_log: bool = True  # If it writes. Not so if every db that it names is unlogged.


class ExtendHold(NamedTuple):
    """From the middle of a script. If it had no hold yet, a Drive with `wanted` 0 follows."""

    ticket: int
    worker: int
    writes: bool
    needs_log: bool = True


class WantSwap(NamedTuple):
    """From a hold's driver. Answered with whether the dbs have exchanged workers."""

    ticket: int
    first: int
    second: int


class Pause(NamedTuple):
    """Stop between commands until Release. The answer's value is why the log fails, if it does."""

    ticket: int
    writes: bool  # so the log must have room


class Execute(NamedTuple):
    """Run the command. If the answer is an error, the hold is rolled back."""

    ticket: int
    wanted: int


class Step(NamedTuple):
    """A procedure that another worker of the hold has asked for with Forward."""

    ticket: int
    procedure: str
    args: Sequence[Any]
    now: int  # The driver's, so that no key expires in the middle of its command.
    replaying: bool = False  # The command is a master's.


class Prepare(NamedTuple):
    """Log this worker's part. With a note, there are other parts, and it is synced too."""

    ticket: int
    annotation: bytes


class Rollback(NamedTuple):
    """Take back this worker's part. The answer is True if it had one, and must load again."""

    ticket: int


class Release(NamedTuple):
    pause: int  # The ticket of the Pause, or 0 for the driver of a hold that began as an extension
    error: bytes  # replaces the reply of the command that was driven
    seconds: float = 0.0  # since all the workers had paused, or 0 if the hold has given up


# A step without a hold. worker/direct_links.py has the protocol.


class LinkWorkers(NamedTuple):
    """It comes with a descriptor, which the supervisor passes on to that worker."""

    worker: int


class DirectStep(NamedTuple):
    """From one worker to another. The Answer's value is None if it is declined."""

    deadline: int  # Nanoseconds on the monotonic clock.
    procedure: str
    args: Sequence[Any]
    now: int  # As in a Step.


# A worker's files. Paths are absolute.


class Load(NamedTuple):
    """Add a shard's files to the dbs. Answers with the fields of a Loaded."""

    ticket: int
    base: str | None
    logs: list[str]
    logs_by_shard: list[list[str]]  # to settle a hold that is in doubt
    logging: bool
    is_foreign: bool = False  # the files are of another placement, so some dbs are not wanted
    move_logs: Sequence[str] = ()  # to replay last, if they exist
    keeps_due: bool = False  # Expired keys are loaded too, since a stream goes on from these files.
    strays: Sequence[int] = ()  # Other shards' dbs, of which these files may have stale copies.
    swaps: int = EVERY_SWAP  # A logged swap with a higher number has not been committed.


class Import(NamedTuple):
    """Load what Redis left. Answers with the fields of a Loaded."""

    ticket: int
    paths: list[str]
    is_snapshot: bool  # so the dbs of other workers can be passed over
    dbs: list[int]  # Keys in any other db are refused, since they could reach the wrong tenant.


class Loaded(NamedTuple):
    keys: dict[int, int]  # by db
    expired: int
    truncate_to: dict[str, int]  # the sizes to which logs with unfinished tails must be cut
    functions: list[bytes]


class Serve(NamedTuple):
    """Loading is over. Make the cuts, and append to this log."""

    ticket: int
    truncate_to: dict[str, int]
    log: str | None


class SwitchLog(NamedTuple):
    ticket: int
    log: str | None


class SwitchMoveLog(NamedTuple):
    path: str | None


class BeginSnapshot(NamedTuple):
    """Mark the instant. Answers with the count of changes so far."""

    ticket: int
    dbs: list[int] | None  # None for all that it owns, except those with `db-appendfsync off`
    mark: Any = None  # The fields of the Writes that show the instant in a feed.


class WriteSnapshot(NamedTuple):
    """Answered once the file is durable."""

    ticket: int
    path: str
    as_commands: bool
    functions: list[bytes]
    # For a backup there is no path, and a nameless file comes as a descriptor.
    numbers: dict[int, int] | None = None  # Each db's number in that file.
    room: int = 0  # The bytes that it may take.


class AbortSnapshot(NamedTuple):
    pass


class Stage(NamedTuple):
    """Build the next content of some dbs from an RDB file, which comes as a descriptor."""

    ticket: int
    tenant: int  # The dbs must still be this tenant's, or the host's, when they are swapped.
    sources: dict[int, int]  # For each db that is replaced, the file's db that fills it.
    numbers: dict[int, int] | None  # If the file has several tenants: the own numbers of one's dbs.
    is_whole: bool  # The dbs are all the tenant's, so keys that none of them takes are an error.
    replace: bool
    code_growth: int  # How many more bytes the tenant's libraries will take.
    # For a full sync. No limit applies, the swap is under a hold, and `numbers` has every db.
    scope: bytes | None = None


class SwapStage(NamedTuple):
    """Answers with counts of keys, or with None while writes are paused."""

    ticket: int


class DropStage(NamedTuple):
    pass


class ForgetPosition(NamedTuple):
    """The scope's data is about to stop matching its master's stream. Log that first."""

    ticket: int
    scope: bytes


# A move. supervisor/moves.py has the protocol.


class SendDbs(NamedTuple):
    """To the source, with its end of a socket pair. Answered once it has nearly caught up."""

    ticket: int
    dbs: list[int]


class ReceiveDbs(NamedTuple):
    """To the target, with the other end. Answered at once."""

    ticket: int
    dbs: list[int]
    unlogged: list[int]
    logged_size: int  # The plain size of the other dbs.
    by_frequency: list[int]  # The dbs whose access clocks count uses.
    compressed: list[int]
    is_recorded: bool  # The server has files, so the copy goes to the log or the move log.


class AwaitDbs(NamedTuple):
    """To the target. Answered once it has reached that attempt's milestone, and synced its log."""

    ticket: int
    attempt: int


class EndMove(NamedTuple):
    strays: list[int]  # The dbs that are certain to be the other worker's.


class Parcel(NamedTuple):
    """From the source to the target: runs of commands, each with its db."""

    sections: list[tuple[int, bytes]]


class Clocks(NamedTuple):
    """From the source to the target: the access clocks of keys that it has been sent."""

    db: int
    keys: list[bytes]
    clocks: list[int]


class Milestone(NamedTuple):
    """From the source to the target. It has caught up (attempt 0), or the dbs are frozen."""

    attempt: int
    state: Any  # See worker/db_state.py.


# Between the proxy and a worker.


class Changes(NamedTuple):
    """A turn's, to shared state that the proxy owns: by topic, each key's new value."""

    version: int
    changes: dict[str, dict[bytes, Any]]


class RelayBatch(NamedTuple):
    """A relayed batch: one request, and some of the input after it."""

    client: ClientState
    name: bytes
    args: list[bytes]
    more: bytes


Event = tuple[int, str, Any, int]  # stamp, procedure, arguments, and the db that pays for it


class RelayResults(NamedTuple):
    """A turn's news for the proxy. Stamps are of the monotonic clock; 0 is in no need of order."""

    sent: int
    batches: list[tuple[int, ClientState, bytes, bytes]]  # stamp, client, replies, unread input
    events: list[Event]


class Handover(NamedTuple):
    """A client's socket, lent or given back. It comes with the descriptor."""

    client: ClientState
    unread: bytes


class BufferChunk(NamedTuple):
    """A piece of a client's input or output, ahead of its Handover or of the end of its visit."""

    client_id: int
    unread: bytes
    unsent: bytes


class LentClients(NamedTuple):
    """To a new proxy: the clients that its predecessor lent."""

    clients: list[ClientState]


class PushesHeld(NamedTuple):
    """The proxy has begun to hold pushes for a lent client."""

    client_id: int
    recalls: bool  # Its socket must go back for good. Otherwise the worker fetches them.


FETCH_PUSHES: Final = "fetch pushes"  # In place of an event's procedure. It gets FetchedPushes.
# In RESP2 and in RESP3. A tuple would arrive as a list, which compiled code would refuse.
Push = list[bytes]


class FetchedPushes(NamedTuple):
    client_id: int
    pushes: list[Push]
    is_killed: bool  # It may have lost some, and must be closed.


class HungUp(NamedTuple):
    """A relayed client has stopped sending, so it must not be left to wait for a key."""

    client_id: int


class Closed(NamedTuple):
    client_id: int


class Notify(NamedTuple):
    """Run a procedure where the db lives. Nobody waits for it."""

    db: int
    procedure: str
    args: Sequence[Any]


# Between the replicator and the others. A scope is as in engine/roles.py.


class File(NamedTuple):
    """A descriptor, for a later call of supervisor/replication/calls.py."""

    key: int


class Writes(NamedTuple):
    """Commands for the stream, without the SELECT that they may need first."""

    stamp: int
    feed: int
    data: bytes
    first_db: int = -1
    last_db: int = -1
    starts_multi: bool = False  # A MULTI comes first, even before the SELECT.
    barrier: bytes = b""  # Each of `parties` sends one with the same barrier.
    parties: Sequence[int] = ()
    is_mark: bool = False  # The barrier is the instant of a snapshot, and not a hold.


class Gap(NamedTuple):
    feed: int
    cause: str


class AwaitReplicas(NamedTuple):
    """Answered with ReplicasCounted whenever the count changes, until it is reached."""

    ticket: int
    stamp: int
    tenant: bytes
    replicas: int
    synced: bool


class ReplicasCounted(NamedTuple):
    ticket: int
    replicas: int


class StopAwaiting(NamedTuple):
    ticket: int


class OpenLane(NamedTuple):
    scope: bytes
    session: int


class LaneOpen(NamedTuple):
    scope: bytes
    session: int
    position: Position | None


class Apply(NamedTuple):
    scope: bytes
    session: int
    history: bytes  # With the next two, the position that it reaches.
    end: int
    db: int
    data: bytes
    reach: list[int]  # A db of each other worker that it needs.


class Applied(NamedTuple):
    scope: bytes
    session: int
    tasks: int


class LaneLost(NamedTuple):
    scope: bytes
    session: int
    failure: str  # The command that could not be applied, if that is the cause.


class Deliver(NamedTuple):
    """To the proxy: a master's messages, each with its tenant's name and its db."""

    messages: list[tuple[bytes, int, list[bytes]]]


KINDS: Final[list[Any]] = [
    kind for kind in list(globals().values()) if isinstance(kind, type) and issubclass(kind, tuple)
]

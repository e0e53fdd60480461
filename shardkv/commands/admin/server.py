"""The supervisor, as a command of server scope sees it."""

from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from shardkv.acl.user import User
from shardkv.commands.admin.replication_report import ReplicationReport
from shardkv.config.settings import Settings
from shardkv.config.tenant import HOST, Tenant
from shardkv.config.tenant_options import Options
from shardkv.engine.access.users import UserTable
from shardkv.engine.client import Client
from shardkv.engine.procedures import Args, Procedure
from shardkv.engine.scripts.libraries import Declaration
from shardkv.engine.shared_state import SharedState
from shardkv.protocol.reply import Reply

Result = TypeVar("Result")


@dataclass(frozen=True)
class ShardStatus:
    number: int
    pid: int
    state: str  # loading, ready, busy or down
    dbs: list[int]
    restarts: int
    running: int = 0  # As in `Peers.running`.


class MoveStatus(Protocol):
    dbs: list[int]
    source: int
    target: int
    phase: str
    percent: int  # Of the snapshot's keys.
    size: int


class MoveTable(Protocol):
    completed: int
    failed: int

    def progress(self) -> Sequence[MoveStatus]: ...


class Persistence(Protocol):
    """Saves and the log. The methods raise ReplyError with Redis's messages."""

    @property
    def last_save(self) -> int: ...

    async def save(self) -> None: ...

    async def background_save(self, *, schedule: bool, defer: bool) -> bool:
        """True if it has started, False if it is scheduled."""

    async def rewrite_log(self, *, defer: bool) -> bool: ...

    def report(self) -> dict[str, int | str]:
        """The fields of INFO persistence."""

    def reset_counts(self) -> None: ...


@dataclass(frozen=True)
class Selection:
    """What a backup or a restore covers."""

    tenant: Tenant | None  # None for the host.
    db: int | None  # A server-wide number. None for the whole tenant, or else the whole server.
    by_tenant: bool  # The client is the tenant's own, so the tenant's bounds apply.


@dataclass(frozen=True)
class Upload:
    """The file of a restore, and what to take from it."""

    size: int
    from_db: int | None = None
    from_tenant: str | None = None
    replace: bool = False


@dataclass(frozen=True)
class Past:
    """The time that a restore goes back to, and whose data it takes from then."""

    until: int  # In Unix milliseconds. A time up to 0 counts back from now.
    source: Selection
    replace: bool


# Checks a file's libraries, and gives the function that installs them.
PrepareLibraries = Callable[[list[bytes]], Awaitable[Callable[[], Awaitable[None]]]]


class Transfer(Protocol):
    """The socket of a client whose command has the flag TAKES_SOCKET."""

    @property
    def descriptor(self) -> int: ...

    async def send_rdb(self, selection: Selection, framed: bool, with_keys: bool = True) -> None:
        """The file goes as a series of replies if `framed`, or else as in SYNC."""

    async def restore(
        self, selection: Selection, upload: Upload, prepare_libraries: PrepareLibraries
    ) -> dict[bytes, int]:
        """Receive an RDB file. Returns how many keys were loaded, expired and evicted."""

    async def restore_past(
        self, selection: Selection, past: Past, prepare_libraries: PrepareLibraries
    ) -> dict[bytes, int]: ...

    async def list_history(self, selection: Selection) -> dict[bytes, object]: ...


class TenantTable(Protocol):
    def all(self) -> list[Tenant]: ...

    def config_lines(self) -> dict[str, Options]:
        """The `tenant` lines that CONFIG REWRITE writes."""

    def named(self, name: str) -> Tenant | None: ...

    def with_id(self, tenant_id: int) -> Tenant | None:
        """None for the host. Raises ReplyError if the tenant has been deleted."""

    def script_bytes(self) -> int:
        """The size of all cached scripts' text."""

    async def set(self, name: str, changes: Options, by_tenant: int = HOST) -> None:
        """Raises ConfigError or ReplyError, and then nothing has changed."""

    async def delete(self, name: str, force: bool) -> None: ...


class ReplicationControl(Protocol):
    """A scope is as in engine/roles.py. With `wait`, a promotion has ended on return."""

    @property
    def failover_state(self) -> str: ...

    async def replicate_from(self, master: str, wait: bool) -> None:
        """`master` is the new value of `replicaof`."""

    async def insist(self, scope: bytes, wait: bool) -> None:
        """Someone has just set the scope's master, perhaps to the one that it had."""

    async def serve_replica(self, scope: bytes, fd: int, request: list[Any]) -> None:
        """It returns when the replica has left."""

    def reset_counts(self) -> None: ...

    def drop_master_link(self, scope: bytes) -> None: ...

    def fail_over(self, target: str | None, force: bool, seconds: float) -> None: ...

    async def abort_failover(self, wait: bool) -> None: ...

    def abort_stop(self) -> bool:
        """False unless a stop is waiting for replicas."""

    async def report(self, scope: bytes) -> ReplicationReport: ...

    async def reports(self) -> dict[bytes, ReplicationReport]:
        """Of the server, and of each tenant that follows or is followed."""


class Server(Hashable, Protocol):
    shared: SharedState
    started: float  # seconds since the epoch
    under_systemd: bool

    @property
    def persistence(self) -> Persistence: ...

    @property
    def replication(self) -> ReplicationControl: ...

    @property
    def moves(self) -> MoveTable: ...

    @property
    def tenants(self) -> TenantTable: ...

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        """Change shared state. Every later command, in any process, sees the change."""

    def share_libraries(self, tenant: Tenant | None, changes: dict[bytes, Any] | None) -> None:
        """Set or delete some of a namespace's libraries, or with None all, also on replicas."""

    async def broadcast(
        self,
        procedure: Procedure[Result, *Args],
        *args: *Args,
        patience: float = 0.05,
        on_answer: Callable[[int, Result], None] | None = None,
        among: set[int] | None = None,
    ) -> dict[int, Result]:
        """Run a procedure in every process. Returns the timely answers, by process number.

        `on_answer` is given each process's number and answer, however late that comes.
        With `among`, only the processes that have those numbers are asked. The replicator is asked
        only if it is among them.
        """

    async def configure(self, change: Callable[[Settings], Settings], nested: bool) -> None:
        """Put new settings into effect. `change` may be called several times."""

    async def rewrite_config(self, settings: Settings) -> None: ...

    def functions_lock(self, tenant: int) -> AbstractAsyncContextManager[None]:
        """It is held while that namespace's libraries are changed."""

    async def store_functions(self, libraries: dict[bytes, bytes], tenant: Tenant | None) -> None:
        """Make these the libraries that the next start loads, or else raise ReplyError."""

    async def try_libraries(
        self, codes: list[bytes], tenant: Tenant | None, is_new: bool = True
    ) -> list[list[Declaration]]:
        """Load libraries in a child, and return each one's functions. Raises ReplyError."""

    async def sync_logs(self) -> bool:
        """Sync every log, and return whether all acknowledged writes are now on disk."""

    async def shut_down(self, options: set[str]) -> None:
        """Shut the server down. It does not return, but raises if the final save fails."""

    def proxy_pid(self) -> int: ...

    def shards(self) -> list[ShardStatus]: ...


@dataclass
class ServerCall:
    """A command that runs in the supervisor. `client` is a copy of the connection's state.

    If it is `nested` in MULTI or a script, its worker is waiting for it and cannot join a hold.
    """

    server: Server
    client: Client
    args: list[bytes]
    reply: Reply
    nested: bool
    transfer: Transfer | None = None

    @property
    def tenant(self) -> Tenant | None:
        """The client's. None for the host."""
        return self.server.tenants.with_id(self.client.tenant)

    @property
    def user(self) -> User:
        """The client's, parsed afresh. One that has been deleted may do nothing."""
        users = UserTable(self.server.shared)
        users.refresh(self.client.user)
        return users.find(self.client.user) or users.nobody

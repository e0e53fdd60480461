"""The supervisor, as a command of server scope sees it."""

from collections.abc import Callable, Hashable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from shardkv.config.settings import Settings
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


class Persistence(Protocol):
    """The methods raise ReplyError, in Redis's words."""

    last_save: int

    async def save(self) -> None: ...

    async def background_save(self, *, schedule: bool, defer: bool) -> bool:
        """True if it has started, False if it is scheduled."""

    async def rewrite_log(self, *, defer: bool) -> bool: ...

    def report(self) -> dict[str, int | str]:
        """The fields of INFO persistence."""

    def reset_counts(self) -> None: ...


class Transfer(Protocol):
    """The socket of a client whose command is TAKES_SOCKET."""

    async def send_rdb(self, db: int | None, framed: bool) -> None:
        """Of one db or all. Framed, it is a series of replies; if not, it is as SYNC sends it."""

    async def restore(
        self, db: int, size: int, from_db: int | None, replace: bool
    ) -> dict[bytes, int]:
        """Receive a file. Gives the counts of keys that were loaded, expired and evicted."""


class Server(Hashable, Protocol):
    shared: SharedState
    started: float  # seconds since the epoch
    under_systemd: bool
    functions_lock: AbstractAsyncContextManager[None]  # held to change the libraries

    @property
    def persistence(self) -> Persistence: ...

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        """Change shared state, for every later command anywhere."""

    async def broadcast(
        self,
        procedure: Procedure[Result, *Args],
        *args: *Args,
        patience: float = 0.05,
        on_answer: Callable[[int, Result], None] | None = None,
    ) -> dict[int, Result]:
        """Run a procedure on every host. Gives, by host number, the answers that come in time.

        `on_answer` is given each host's number and answer, however late that comes.
        """

    def script_bytes(self) -> int:
        """The size of the cached scripts' text."""

    async def configure(self, settings: Settings, nested: bool) -> None:
        """Put new settings into effect."""

    async def rewrite_config(self, settings: Settings) -> None: ...

    async def store_functions(self, libraries: dict[bytes, bytes]) -> None:
        """Make these the libraries that the next start loads, or else raise ReplyError."""

    async def try_libraries(self, codes: list[bytes]) -> list[list[Declaration]]:
        """Load libraries in a child, and return each one's functions. Raises ReplyError."""

    async def sync_logs(self) -> bool:
        """Whether every acknowledged write is now on disk."""

    async def shut_down(self, options: set[str]) -> None:
        """Returns only by raising, when the final save fails."""

    def proxy_pid(self) -> int: ...

    def shards(self) -> list[ShardStatus]: ...


@dataclass
class ServerCall:
    """`client` is a copy. While `nested` in MULTI or a script, its worker cannot take a hold."""

    server: Server
    client: Client
    args: list[bytes]
    reply: Reply
    nested: bool
    transfer: Transfer | None = None

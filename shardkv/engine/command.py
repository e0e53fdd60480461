"""What is declared about a command."""

from collections.abc import Callable
from typing import Any, Final, final

from mypy_extensions import i64

from shardkv.engine.argspec import USES_NO_DB, ChannelSpec, SecretSpec
from shardkv.engine.keyspec import KeySpec

# Scopes: where a command runs.
DB: Final = 0  # On the worker that owns the selected db.
CONNECTION: Final = 1  # In whichever process is serving the connection.
PROXY: Final = 2
SERVER: Final = 3  # In the supervisor.

WRITE: Final = 1 << 0
READONLY: Final = 1 << 1
GROWS: Final = 1 << 2
ADMIN: Final = 1 << 3
PUBSUB: Final = 1 << 4
NO_SCRIPT: Final = 1 << 5
BLOCKING: Final = 1 << 6
LOADING_OK: Final = 1 << 7
STALE_OK: Final = 1 << 8
SKIP_MONITOR: Final = 1 << 9
SKIP_SLOWLOG: Final = 1 << 10
FAST: Final = 1 << 11
NO_AUTH: Final = 1 << 12
NO_MULTI: Final = 1 << 13
BUSY_OK: Final = 1 << 14
# These have no name in COMMAND's replies.
ALSO_READS: Final = 1 << 15  # A write whose lookups count as hits and misses.
MAY_WRITE: Final = 1 << 16  # CLIENT PAUSE WRITE holds it back.
UNQUEUED: Final = 1 << 17  # It runs at once inside MULTI.
SUBSCRIBED_OK: Final = 1 << 18  # A RESP2 subscriber may send it.
TAKES_SOCKET: Final = 1 << 19  # The supervisor answers on the socket itself, and closes it.
REACHES_LATE: Final = 1 << 20  # A script, which finds out by running which workers it needs.
RUNS_QUEUE: Final = 1 << 21  # EXEC: the gates judge it by the commands that are queued.
HEALTH_CHECK: Final = 1 << 22  # PING: it fails while writes are refused, so that monitors notice.
LOGS_IN: Final = 1 << 24  # It may take the client into a tenant, which only the proxy does.
HOST_ONLY: Final = 1 << 25  # It follows from `Command.in_tenant`.
TRIES_DIRECTLY: Final = 1 << 29  # MOVE: it runs without a hold, and is `unserved` if it needs one.
REPLICATES: Final = 1 << 30  # Its client becomes a replica.
_ALWAYS: Final = 1 << 26  # Every command has it, so that a mask can select them all.

# What a command means to a tenant's client.
UNDECLARED: Final = 0  # It is refused, and a test fails.
OWN: Final = 1  # It sees and changes only what is the tenant's.
REFUSED: Final = 2

ANY_TIME: Final = LOADING_OK | STALE_OK

FLAG_NAMES: Final = {
    WRITE: "write",
    READONLY: "readonly",
    GROWS: "denyoom",
    ADMIN: "admin",
    PUBSUB: "pubsub",
    NO_SCRIPT: "noscript",
    BLOCKING: "blocking",
    LOADING_OK: "loading",
    STALE_OK: "stale",
    SKIP_MONITOR: "skip_monitor",
    SKIP_SLOWLOG: "skip_slowlog",
    FAST: "fast",
    NO_AUTH: "no_auth",
    NO_MULTI: "no_multi",
    BUSY_OK: "allow_busy",
}


@final
class Command:
    def __init__(self, number: i64, name: bytes, family: str, arity: i64, flags: i64) -> None:
        self.number = number
        self.name = name  # In lower case. A subcommand's is like b"client|setname".
        self.word = name.partition(b"|")[0].upper()
        self.family = family
        self.arity = arity  # It counts the name. A negative arity is a minimum.
        self.flags = flags | _ALWAYS
        self.in_tenant: i64 = UNDECLARED
        self.scope: i64 = DB
        self.keys: list[KeySpec] = []
        self.categories: list[str] = []
        self.syntax = ""
        self.summary = ""
        self.subcommands: dict[bytes, Command] = {}
        self.stands_alone = False  # It is not a subcommand, and has none.
        self.handler: Callable[[Any], Any] | None = None
        self.dbs = USES_NO_DB
        self.channels: ChannelSpec | None = None
        self.secrets: SecretSpec | None = None
        self.every_key = ""  # Access flags as in a KeySpec, if it works on all of a db's keys.
        # Given the arguments, the names of Redis's commands whose work it does.
        self.implies: Callable[[list[bytes]], list[bytes]] | None = None
        # Given (call, db, args), the dbs that it uses besides the selected one. It
        # needs a hold if any of them is on another worker.
        self.reach: Callable[[Any, int, list[bytes]], list[int]] | None = None
        # Given (call, flags, args), the flags of one call. A script's shebang can change them.
        self.adjust_flags: Callable[[Any, int, list[bytes]], int] | None = None

    def flags_for(self, call: Any, args: list[bytes]) -> i64:
        if self.adjust_flags is None:
            return self.flags
        return self.adjust_flags(call, self.flags, args)

    def accepts(self, args: list[bytes]) -> bool:
        words = i64(len(args)) + 1
        return words == self.arity or (self.arity < 0 and words >= -self.arity)

    def redacted(self, args: list[bytes]) -> list[bytes]:
        """The arguments as SLOWLOG and MONITOR may show them."""
        return args if self.secrets is None else self.secrets.redact(args)

    def locate_keys(self, args: list[bytes]) -> list[tuple[bytes, str]]:
        """Each key of a call, with its access flags."""
        return [(args[at - 1], access) for spec in self.keys for at, access in spec.locate(args)]

"""Every function that one process can have another run.

Each is declared here as `Procedure[result, *arguments]`, so that mypy checks both the call and the
implementation. The implementation stands beside the code that it belongs to, and is also given the
`ServerContext` of the process that runs it. Arguments and results travel as msgpack, so they must
be plain data.
"""

from collections.abc import Callable
from typing import Any, Final, Generic, NamedTuple, TypeVar, TypeVarTuple

from shardkv.engine.client import ClientState

Result = TypeVar("Result")
Args = TypeVarTuple("Args")

IMPLEMENTATIONS: Final[dict[str, Callable[..., Any]]] = {}


class DbFigures(NamedTuple):
    """What DESCRIBE_DBS says of a db. It arrives as a list."""

    plain_size: int
    memory: int
    by_frequency: bool  # Its access clocks count uses.
    compresses: bool


class Procedure(Generic[Result, *Args]):
    def __init__(self, name: str, returns_tuple: bool = False) -> None:
        self.name = name
        self._returns_tuple = returns_tuple

    def implement(self, function: Callable[[Any, *Args], Result]) -> Callable[[Any, *Args], Result]:
        assert self.name not in IMPLEMENTATIONS, self.name
        IMPLEMENTATIONS[self.name] = function
        return function

    def result_from(self, received: Any) -> Result:
        """msgpack turns a tuple into a list."""
        result: Any = tuple(received) if self._returns_tuple else received
        typed: Result = result
        return typed


# Steps of a command, on the worker that owns a db. The first `int` is that db.
EXISTS: Final[Procedure[bool, int, bytes]] = Procedure("exists")
PLACE: Final[Procedure[None, int, bytes, bytes]] = Procedure("place")
PLACE_IF_ABSENT: Final[Procedure[bool | None, int, int, bytes, bytes]] = Procedure("offer")
SWAP_DBS: Final[Procedure[None, int, int]] = Procedure("swap dbs")
PACK_DB: Final[Procedure[tuple[bytes, int, int], int, int]] = Procedure("pack db", True)
CLEAR_DB: Final[Procedure[None, int, int, int]] = Procedure("clear db")
FILL_DB: Final[Procedure[None, int, bytes]] = Procedure("fill db")
FLUSH_OWNED: Final[Procedure[list[int], int]] = Procedure("flush owned dbs")
IS_FULL: Final[Procedure[bool, int]] = Procedure("db is full")
SAVE_KEYS: Final[Procedure[bool, int, list[bytes], bool]] = Procedure("save keys")
RESTORE_KEYS: Final[Procedure[None]] = Procedure("restore keys")
RESTORE_LOG: Final[Procedure[None]] = Procedure("restore log")
WATCH_HOLDS: Final[Procedure[bool, int, int]] = Procedure("watch holds")

# Steps of a SWAPDB that changes the placement (supervisor/swaps.py).
SURVEY_DB: Final[Procedure[tuple[int, list[bytes]], int]] = Procedure("survey db", True)
HAS_ANY: Final[Procedure[bool, int, list[bytes]]] = Procedure("has any")
BEGIN_SWAP: Final[Procedure[dict[str, Any] | None, int, int, int, bool]] = Procedure("begin swap")
UNDO_SWAP: Final[Procedure[None]] = Procedure("undo swap")
FINISH_SWAP: Final[Procedure[None, dict[str, Any], bytes]] = Procedure("finish swap")

# One command of a transaction or a script, wherever it belongs. The result is the client's new
# state, the command's error, the start of its reply, and whether MORE_REPLY has the rest.
RunResult = tuple[ClientState, bytes | None, list[bytes], bool]
RUN: Final[Procedure[RunResult, ClientState, bytes, list[bytes], int]] = Procedure("run", True)
MORE_REPLY: Final[Procedure[tuple[list[Any], bool]]] = Procedure("more reply", True)

# Notices to the worker that owns a db. Nobody waits for them.
DROP_WATCH: Final[Procedure[None, int, int]] = Procedure("drop watch")
EVICT_SOON: Final[Procedure[None, int]] = Procedure("evict soon")

# Events, which the proxy delivers as pushes. The first `int` is the tenant.
PUBLISH: Final[Procedure[None, int, bytes, bytes, int]] = Procedure("publish")
SHARD_PUBLISH: Final[Procedure[None, int, bytes, bytes]] = Procedure("shard publish")
REPLICATE_MESSAGE: Final[Procedure[None, int, int, list[bytes]]] = Procedure("replicate message")
MONITOR_LINE: Final[Procedure[None, int, list[int], bytes]] = Procedure("monitor line")
INVALIDATE: Final[Procedure[None, int, int, bytes, list[int], int]] = Procedure("invalidate")
INVALIDATE_PREFIX: Final[Procedure[None, int, int, bytes, dict[bytes, int]]] = Procedure("prefix")
INVALIDATE_ALL: Final[Procedure[None, int, int]] = Procedure("invalidate all")

# Before a worker is retired. The first is for that worker, and the second for the proxy.
IS_DRAINED: Final[Procedure[bool]] = Procedure("is drained")
HAS_CLIENTS_AT: Final[Procedure[bool, int]] = Procedure("has clients at")

# What the supervisor broadcasts to every process, for commands of server scope.
SAMPLE_STATS: Final[Procedure[dict[str, Any], int, bool]] = Procedure("sample stats")
ClientRows = tuple[list[dict[str, Any]], dict[int, int]]
DESCRIBE_CLIENTS: Final[Procedure[ClientRows, int, list[int] | None]] = Procedure("clients", True)
UNBLOCK_CLIENT: Final[Procedure[bool, int, int, bytes | None]] = Procedure("unblock client")
CLIENTS_BEYOND_RIGHTS: Final[Procedure[list[int]]] = Procedure("clients beyond their rights")
TAKE_DENIALS: Final[Procedure[list[list[Any]], float]] = Procedure("take denials")
FORGET_DENIALS: Final[Procedure[None]] = Procedure("forget denials")
SLOW_COMMANDS: Final[Procedure[list[Any], int, dict[int, list[int]]]] = Procedure("slow commands")
LATENCY_SPIKES: Final[Procedure[list[Any], int]] = Procedure("latency spikes")
RETURN_FREE_MEMORY: Final[Procedure[None]] = Procedure("return free memory")
LACK_OF_LOG_ROOM: Final[Procedure[dict[int, bytes], list[int]]] = Procedure("lack of log room")
COUNT_KEYS: Final[Procedure[int, list[int]]] = Procedure("count keys")
DESCRIBE_DBS: Final[Procedure[dict[int, Any], list[int]]] = Procedure("describe dbs")
NOTE_REFUSAL: Final[Procedure[None, int, bytes, str]] = Procedure("note refusal")
KILL_SCRIPT: Final[Procedure[bytes, bytes, bool, int, list[int] | None]] = Procedure("kill script")
BUSY_SCRIPT_INFO: Final[Procedure[list[Any] | None, int, list[int] | None]] = Procedure(
    "busy script"
)

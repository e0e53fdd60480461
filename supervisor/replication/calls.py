"""The calls between the supervisor and the replicator. The first `bytes` is a scope.

Unlike those of engine/procedures.py, they may take time, and many run at once.
"""

import logging
import os
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple

import trio

from shardkv.engine.procedures import Args, Procedure, Result
from shardkv.ipc.messages import Answer, File, Invoke
from shardkv.protocol.errors import INTERNAL, ReplyError
from shardkv_supervisor.children.conversation import Conversation

_log = logging.getLogger("shardkv")

_NO_ANSWER = 0  # In place of a ticket.
# The first auxiliary field of a snapshot that has a db which is never on disk.
OFF_DISK_FIELD = b"shardkv-off-disk"


class SyncRequest(NamedTuple):
    history: bytes
    offset: int  # The replica has the stream up to here.
    ip: str
    port: int
    is_shardkv: bool
    is_plain_sync: bool  # SYNC, whose sender acknowledges nothing.

    @property
    def address(self) -> str:
        return f"{self.ip}:{self.port}"


class Taken(NamedTuple):
    """A snapshot. Its place in the stream is the mark `barrier` or, on a replica, `position`."""

    barrier: bytes
    position: tuple[int, int]  # The offset and the selected db.
    files: list[int]  # Keys for `Endpoint.take_file`.
    fields: list[tuple[bytes, bytes]]
    functions: list[bytes]
    last_db: int


class Record(NamedTuple):
    """A History, as it stood at a clean stop."""

    history: str
    offset: int
    db: int
    previous: str
    previous_end: int


Fields = list[Any]  # Of a named tuple, which msgpack turns into a list.

# In the replicator.
# Given a socket and a SyncRequest. It returns when the replica has left.
SERVE_REPLICA: Procedure[None, bytes, int, Fields] = Procedure("serve replica")
# Given a MasterAddress, and whether someone has just asked for it.
FOLLOW: Procedure[None, bytes, Fields, bool] = Procedure("follow")
# Follow a replica, and have it promote itself. Returns why it has not, if so.
HAND_OVER: Procedure[str, Fields] = Procedure("hand over")
PROMOTE: Procedure[None, bytes] = Procedure("promote")
RESET_COUNTS: Procedure[None] = Procedure("reset counts")
RECONNECT: Procedure[None, bytes] = Procedure("reconnect")
PAUSE_APPLYING: Procedure[None, bytes, bool] = Procedure("pause applying")
APPLIED_POSITION: Procedure[tuple[int, int], bytes] = Procedure("applied position", True)
SETTLE: Procedure[None, bytes] = Procedure("settle")  # Once paused, end the tasks under way.
FREEZE: Procedure[None, bytes] = Procedure("freeze")
CATCH_UP: Procedure[str, bytes, str | None, bool] = Procedure("catch up")
THAW: Procedure[None, bytes] = Procedure("thaw")
STOP_FOLLOWING: Procedure[bool, bytes] = Procedure("stop following")
RECORD: Procedure[Fields | None, bytes] = Procedure("record")
RESUME: Procedure[None, bytes, Fields, bool] = Procedure("resume")  # Given whether it is a master.
REPORT: Procedure[dict[str, Any] | None, bytes] = Procedure("report")
COUNT: Procedure[int, bytes, bool] = Procedure("count replicas")

# In the supervisor. A refusal is why something can never be applied. Other failures are raised.
# Only this sets a role's feed while the replicator lives, so the latest feed always wins.
SET_ROLE: Procedure[None, bytes, dict[str, Any]] = Procedure("set role")
TAKE_SNAPSHOT: Procedure[Fields, bytes, int] = Procedure("take snapshot")  # Given the feed.
# Given a file, whether the master is foreign, and whether the snapshot is of an unknown history.
# Returns a refusal, and the db that the stream has selected.
LOAD_SNAPSHOT: Procedure[tuple[str, int], bytes, int, bool, bool] = Procedure("load", True)
APPLY_CHANGE: Procedure[str, bytes, list[bytes]] = Procedure("apply change")  # Returns a refusal.
SYNC_LOGS: Procedure[bool] = Procedure("sync logs")


class Endpoint:
    """Either end. A call raises ReplyError, also if the other process dies."""

    def __init__(self, conversation: Conversation, nursery: trio.Nursery) -> None:
        self._conversation = conversation
        self._nursery = nursery
        self._served: dict[str, Callable[..., Awaitable[Any]]] = {}
        self._obeyed: dict[str, Callable[..., None]] = {}
        self._files: dict[int, int] = {}
        self._last_key = 0

    def serves(
        self, procedure: Procedure[Result, *Args]
    ) -> Callable[[Callable[[*Args], Awaitable[Result]]], None]:
        """A decorator for the function that answers `call`, each time in a task of its own."""
        return lambda function: self._served.update({procedure.name: function})

    def obeys(self, procedure: Procedure[None, *Args]) -> Callable[[Callable[[*Args], None]], None]:
        """A decorator for the function that `tell` runs, in the order of the messages."""
        return lambda function: self._obeyed.update({procedure.name: function})

    async def call(self, procedure: Procedure[Result, *Args], *args: *Args) -> Result:
        request = self._conversation.request(Invoke, procedure.name, args)
        return procedure.result_from(await request.value())

    def tell(self, procedure: Procedure[None, *Args], *args: *Args) -> None:
        self._conversation.send(Invoke(_NO_ANSWER, procedure.name, args))

    def send_file(self, fd: int) -> int:
        """Send a copy of the descriptor. Returns the key by which the other end must take it."""
        self._last_key += 1
        self._conversation.send(File(self._last_key), os.dup(fd))
        return self._last_key

    def take_file(self, key: int) -> int:
        """-1 if this process had no descriptor free."""
        return self._files.pop(key)

    def handle(self, message: Invoke | File) -> None:
        if isinstance(message, File):
            self._files[message.key] = self._conversation.take_descriptor()
        elif message.ticket != _NO_ANSWER:
            self._nursery.start_soon(self._answer, message)
        else:
            try:
                self._obeyed[message.procedure](*message.args)
            except ReplyError:
                pass  # Its tenant has been deleted meanwhile.

    async def _answer(self, request: Invoke) -> None:
        try:
            answer = Answer(request.ticket, await self._served[request.procedure](*request.args))
        except ReplyError as error:
            answer = Answer(request.ticket, error=error.text)
        except Exception:
            _log.exception("%s failed unexpectedly", request.procedure)
            answer = Answer(request.ticket, error=INTERNAL)
        self._conversation.send(answer)

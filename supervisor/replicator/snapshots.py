"""The snapshots of full syncs. Replicas that ask at about the same time share one."""

import contextlib
import logging
import os
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import trio

from shardkv.formats.rdb.writer import JoinedRdb, join_rdbs
from shardkv.persistence.nameless_files import source_of_descriptor
from shardkv.protocol.errors import ReplyError
from shardkv_supervisor.replication.calls import TAKE_SNAPSHOT, Taken
from shardkv_supervisor.replicator.history import History
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Stream

_log = logging.getLogger("shardkv")

_FIRST_DELAY = 0.1
_LONGEST_DELAY = 10.0


@dataclass(eq=False)
class Snapshot:
    history: History
    offset: int  # Until it is `ready`, a lower bound.
    ready: trio.Event = field(default_factory=trio.Event)
    users: int = 0
    is_dropped: bool = False
    files: list[int] = field(default_factory=list)
    fields: list[tuple[bytes, bytes]] = field(default_factory=list)
    functions: list[bytes] = field(default_factory=list)
    last_db: int = 0

    def rdb(self) -> JoinedRdb:
        sources = [source_of_descriptor(fd) for fd in self.files]
        return join_rdbs(sources, self.fields, self.functions, self.last_db)

    def release(self) -> None:
        self.users -= 1
        while self.files and not self.users:
            if (fd := self.files.pop()) >= 0:
                os.close(fd)


class Snapshots:
    def __init__(self, stream: Stream, peers: Peers, nursery: trio.Nursery) -> None:
        self._stream = stream
        self._peers = peers
        self._nursery = nursery
        self._coming: Snapshot | None = None

    @contextlib.asynccontextmanager
    async def using(self) -> AsyncIterator[Snapshot]:
        """The caller must keep the backlog from the snapshot's offset on, and wait for `ready`."""
        history, snapshot = self._stream.history, self._coming
        assert history is not None
        is_current = snapshot is not None and snapshot.history is history
        if snapshot is None or not is_current or snapshot.offset < history.backlog.start:
            snapshot = self._coming = Snapshot(history, history.end, users=1)
            self._nursery.start_soon(self._take, snapshot)
        snapshot.users += 1
        try:
            yield snapshot
        finally:
            snapshot.release()

    async def _take(self, snapshot: Snapshot) -> None:
        stream = self._stream
        delay, last_cause = _FIRST_DELAY, b""
        while snapshot.users > 1 and snapshot.history is stream.history:
            try:
                await self._try_to_take(snapshot)
                break
            except ReplyError as error:
                if error.text != last_cause:
                    last_cause = error.text
                    _log.warning(
                        "%sa full sync must wait: %s", stream.name, os.fsdecode(last_cause)
                    )
            await trio.sleep(delay)
            delay = min(2 * delay, _LONGEST_DELAY)
        if self._coming is snapshot:
            self._coming = None
        snapshot.release()

    async def _try_to_take(self, snapshot: Snapshot) -> None:
        stream, supervisor = self._stream, self._peers.supervisor
        feed = stream.feed
        answer = await supervisor.call(TAKE_SNAPSHOT, stream.scope, feed.id if feed else 0)
        taken = Taken(*answer)
        snapshot.files = [supervisor.take_file(key) for key in taken.files]
        offset, db = taken.position
        if feed is not None:
            while taken.barrier not in feed.marks and stream.feed is feed:
                await stream.changed.park()
            offset = feed.marks.pop(taken.barrier, -1)
        if snapshot.history is not stream.history:
            return  # Its replicas were dropped with that history.
        if stream.feed is not feed or -1 in snapshot.files:
            stream.drop_readers("the server changed during its full sync")
            return
        own = {b"repl-id": stream.id, b"repl-offset": b"%d" % offset, b"repl-stream-db": b"%d" % db}
        snapshot.offset, snapshot.functions = offset, taken.functions
        snapshot.fields = [*((name, value) for name, value in taken.fields), *own.items()]
        snapshot.last_db = taken.last_db
        snapshot.ready.set()

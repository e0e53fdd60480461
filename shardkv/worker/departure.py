"""The source's side of a move: it sends a snapshot of some dbs, and then their tail.

The *tail* is every effect on those dbs since the snapshot's instant. It waits in a backlog until
the snapshot has been sent. supervisor/moves.py has the whole protocol.

Writers are held back while the backlog is over a ceiling. For each byte that is sent, the ceiling
rises by half a byte during the snapshot, and falls by half a byte after it. So the backlog is
bounded by the size of the dbs, and runs out however fast the clients write.
"""

import time
from collections import deque
from typing import Any

import trio

from shardkv.formats.aof.writer import CommandWriter
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Clocks, Milestone, Parcel
from shardkv.ipc.scoreboard import RESTORE_PROGRESS
from shardkv.protocol.errors import ReplyError
from shardkv.store.access_clocks import some_clocks
from shardkv.store.database import Database
from shardkv.store.journal import NO_SECTION_DB, Batch, CallbackSink
from shardkv.store.snapshot import Snapshot
from shardkv.worker.snapshot_job import yield_to_turns
from shardkv.worker.worker import Worker

# The event loop makes way only for tasks that wait for a time, so a wait for a socket is short.
GLANCE = 0.001
SLICE_SECONDS = 0.001
_BY_CLOCK = ("lru", "lfu", "lrm")  # How the eviction policies end that need access clocks.
_PARCEL_SIZE = 64 << 10
_FIRST_CEILING = 16 << 20
_LAST_CEILING = 128 << 10
# Each wait for the socket costs a millisecond or two, so it should hold a whole slice's output.
_SNAPSHOT_BUFFER = 1 << 20
_TAIL_BUFFER = 208 << 10  # The dbs stay frozen until the target has worked through this much.


class Departure:
    def __init__(self, worker: Worker, dbs: list[Database], link: Link) -> None:
        self.dbs = dbs
        self._worker = worker
        self._link = link
        self._sink = CallbackSink(self._take_batch, frozenset(db.index for db in dbs))
        self._snapshots: list[Snapshot] = []
        self._backlog: deque[tuple[int, bytes]] = deque()
        self._backlog_size = 0
        self._ceiling = _FIRST_CEILING
        self._is_slowing = False
        self._milestone: Milestone | None = None  # It follows the backlog.
        self._slice_ends = 0.0
        self._keys_at_slice = 0
        self.is_stopped = False

    async def send_snapshot(self) -> None:
        """Call it between turns. It returns once the backlog is small, too."""
        self._worker.log_writer.commit()
        self._require_running()
        self._worker.context.keyspace.journal.add_sink(self._sink)
        # One for each db, since the target may log only some of them.
        self._snapshots = [Snapshot([db]) for db in self.dbs]
        self._link.set_buffer_size(_SNAPSHOT_BUFFER)
        total, done = max(sum(db.size() for db in self.dbs), 1), 0
        for db, snapshot in zip(self.dbs, self._snapshots, strict=True):
            writer, keys = CommandWriter(snapshot), 0
            while (batch := writer.step()) is not None:
                done, keys = done + writer.keys - keys, writer.keys
                if batch:
                    self._link.send(Parcel([(db.index, batch.partition(b"\n")[2])]))
                    self._set_ceiling(self._ceiling + len(batch) // 2)
                self._publish_progress(99 * done // total)
                await self._flush(done)
        for db in self.dbs:
            if self._worker.context.eviction.evictor_of(db).policy.endswith(_BY_CLOCK):
                await self._send_clocks(db)
        self._publish_progress(100)
        self._set_ceiling(min(self._ceiling, self._backlog_size))
        while self._backlog_size > _LAST_CEILING:
            self._send_parcel()
            await self._flush()
        self._set_ceiling(_LAST_CEILING)
        self._link.set_buffer_size(_TAIL_BUFFER)
        self._milestone = Milestone(0, None)

    async def send_tail(self) -> None:
        """It ends only by raising ReplyError, once it is stopped."""
        while True:
            self._send_backlog()
            await self._flush()
            await trio.sleep(GLANCE)

    def finish(self, attempt: int, state: Any) -> None:
        """The dbs are frozen. This sends at once what it can, since the next turn may be long."""
        if not self.is_stopped:
            self._milestone = Milestone(attempt, state)
            self._send_backlog()
            self._link.flush()

    def stop(self) -> None:
        """Nothing more is sent. The target learns of that when the link is closed."""
        self.is_stopped = True
        self._worker.context.keyspace.journal.remove_sink(self._sink)
        for snapshot in self._snapshots:
            snapshot.close()
        self._backlog.clear()
        self._backlog_size = 0
        self._milestone = None
        self._review_writers()

    async def _send_clocks(self, db: Database) -> None:
        cursor = 0
        while True:
            keys, clocks, cursor = some_clocks(db, cursor)
            self._link.send(Clocks(db.index, keys, clocks))
            await self._flush()
            if not cursor:
                return

    def _take_batch(self, batch: Batch) -> bool:
        """MULTI and EXEC are left out, since nobody sees the target's copy before it is whole."""
        for db, effects in batch.sections():
            if db > NO_SECTION_DB and effects:
                self._backlog.append((db, effects))
                self._backlog_size += len(effects)
        self._review_writers()
        return True

    def _send_backlog(self) -> None:
        # The usual backlog fits in the socket, and one that does not must keep its writers waiting.
        while self._backlog and not self._link.has_unsent():
            self._send_parcel()
            self._link.flush()
        # The replicator must have this worker's last writes before it gets the target's first.
        replicator = self._worker.replicator.link
        is_fed = replicator is None or not replicator.has_unsent()
        if self._milestone is not None and (
            not self._milestone.attempt or (is_fed and not self._backlog)
        ):
            self._link.send(self._milestone)
            self._milestone = None

    def _send_parcel(self) -> None:
        sections, size = [], 0
        while self._backlog and size < _PARCEL_SIZE:
            sections.append(self._backlog.popleft())
            size += len(sections[-1][1])
        self._link.send(Parcel(sections))
        self._backlog_size -= size
        self._set_ceiling(self._ceiling - size // 2)

    async def _flush(self, keys_sent: int = 0) -> None:
        link = self._link
        link.flush()
        while link.has_unsent():
            began = time.monotonic()
            with trio.move_on_after(GLANCE):
                await trio.lowlevel.wait_writable(link.fd)
            self._slice_ends += time.monotonic() - began  # The clients have had that time.
            link.flush()
        if time.monotonic() > self._slice_ends:
            await yield_to_turns(self._worker, max(keys_sent - self._keys_at_slice, 0))
            self._keys_at_slice = keys_sent
            self._slice_ends = time.monotonic() + SLICE_SECONDS
        self._require_running()

    def _require_running(self) -> None:
        if self.is_stopped:
            raise ReplyError(b"it has to load its files again")

    def _set_ceiling(self, ceiling: int) -> None:
        self._ceiling = max(ceiling, _LAST_CEILING)
        self._review_writers()

    def _review_writers(self) -> None:
        if (self._backlog_size > self._ceiling) != self._is_slowing:
            self._is_slowing = not self._is_slowing
            slowed = self._sink.dbs if self._is_slowing else None
            self._worker.context.conditions.set_slowed(slowed or frozenset())
            self._worker.wake()

    def _publish_progress(self, percent: int) -> None:
        self._worker.status.publish_one(RESTORE_PROGRESS, percent)

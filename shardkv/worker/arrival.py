"""The target's side of a move: it builds a copy of some dbs, and records the commands that do so.

The copy is in a context of its own, where no client and no sink sees it. The record is made under
the dbs' real numbers. It counts only once the manifest gives them to this worker, and until then a
load drops them as strays. supervisor/moves.py has the whole protocol.
"""

import time
from collections.abc import Iterator
from typing import Any

import trio

from shardkv.engine.context import ServerContext
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Clocks, Milestone, Parcel, ReceiveDbs
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.files import SYNC_SIZE, lack_of_room
from shardkv.persistence.replay import Replayer
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import encode_command
from shardkv.store.access_clocks import set_clocks
from shardkv.store.database import Database
from shardkv.worker.db_state import take_positions
from shardkv.worker.departure import GLANCE, SLICE_SECONDS
from shardkv.worker.housekeeping import sync_in_thread
from shardkv.worker.worker import Worker

_REPLAY_STEP = 8192
_FLUSHDB = encode_command(b"FLUSHDB")


def select(db: int) -> bytes:
    return encode_command(b"SELECT", b"%d" % db)


def flushes_of(dbs: list[int]) -> list[bytes]:
    return [select(db) + _FLUSHDB for db in dbs]


class Arrival:
    def __init__(
        self, worker: Worker, order: ReceiveDbs, link: Link, context: ServerContext
    ) -> None:
        """`context` is one for replay, whose dbs are empty."""
        self.order = order
        self.reached = -1  # The attempt of the last milestone, all before which is on disk.
        self.state: Any = None
        self.progressed = trio.lowlevel.ParkingLot()
        self._worker = worker
        self._link = link
        self._context = context
        context.keyspace.make_known(max(order.dbs))
        context.keyspace.limits.configure(worker.context.shared.settings)
        for db in order.dbs:
            if not context.owns(db):
                context.keyspace.add(db)
            self.copy_of(db).access.by_frequency = db in order.by_frequency
            self.copy_of(db).compresses = db in order.compressed
        context.eviction.follow_keyspace(order.dbs)
        self._replayer = Replayer(context)
        self._log: AppendLog | None = None
        self._unsynced = 0
        self._slice_ends = 0.0
        self._began = time.monotonic()
        # The first milestone, and the steps of compression that it waits for.
        self._last_pass: tuple[Milestone, Iterator[bool]] | None = None

    def copy_of(self, db: int) -> Database:
        return self._context.keyspace.database(db)

    async def receive(self) -> None:
        """It ends only by raising ReplyError, also when the source closes the link."""
        if log := self._present_log():
            self._log = log
            room = 2 * self.order.logged_size + 1
            if cause := await trio.to_thread.run_sync(lack_of_room, log.path, log.size, room):
                raise ReplyError(b"its log has no room: " + cause.encode())
        await trio.lowlevel.checkpoint()
        # Even a db that is not logged now may have keys here from an earlier stay.
        self._record(flushes_of(self.order.dbs))
        while not self._link.closed:
            for message in self._link.receive():
                await self._share_time()
                if isinstance(message, Parcel):
                    await self._take_parcel(message)
                elif isinstance(message, Clocks):
                    set_clocks(self.copy_of(message.db), message.keys, message.clocks)
                elif not message.attempt and self._has_limits():
                    self._last_pass = message, self._compress_the_rest()
                else:
                    await self._take_milestone(message)
            if self._last_pass is not None:
                await self._go_on_compressing(*self._last_pass)
                continue
            with trio.move_on_after(GLANCE):
                await trio.lowlevel.wait_readable(self._link.fd)
            self._slice_ends = time.monotonic() + SLICE_SECONDS
        raise ReplyError(b"the source has stopped sending")

    def drop(self, at_once: bool = False) -> None:
        """Free whatever has not been adopted."""
        for db in map(self.copy_of, self.order.dbs):
            if at_once:
                db.clear(at_once=True)
            else:
                self._worker.context.keyspace.discard(db)

    async def _take_parcel(self, parcel: Parcel) -> None:
        commands = [(db, select(db) + effects) for db, effects in parcel.sections]
        self._record([each for db, each in commands if db not in self.order.unlogged])
        await self._replay(b"".join(each for _, each in commands))
        if self._unsynced > SYNC_SIZE:  # Or a neighbour's next sync would have all that to write.
            await self._sync()

    async def _replay(self, commands: bytes) -> None:
        self._context.keyspace.execution.now = self._worker.context.keyspace.execution.now
        for at in range(0, len(commands), _REPLAY_STEP):
            self._replayer.run(commands[at : at + _REPLAY_STEP])
            if time.monotonic() > self._slice_ends:
                await self._share_time()

    async def _share_time(self) -> None:
        """A slice spans messages, since the loop lingers for its clients at each checkpoint."""
        if time.monotonic() > self._slice_ends:
            await trio.lowlevel.checkpoint()
            self._slice_ends = time.monotonic() + SLICE_SECONDS
        else:
            await trio.lowlevel.checkpoint_if_cancelled()

    def _has_limits(self) -> bool:
        context, dbs = self._worker.context, set(self.order.dbs)
        settings, tenants = context.shared.settings, context.namespaces.by_name.values()
        return (
            settings.maxmemory > 0
            or any(map(settings.db_maxmemory.get, dbs))
            or any(each.number("maxmemory") for each in tenants if not dbs.isdisjoint(each.dbs))
        )

    def _compress_the_rest(self) -> Iterator[bool]:
        """A replay leaves the latest keys plain, so a db that was full would arrive over its limit.

        The tail goes on meanwhile, and may give the walk new work, so this lasts no longer than
        the copy did.
        """
        until = 2 * time.monotonic() - self._began
        for db in self.order.dbs:
            for _ in self.copy_of(db).compress_all():
                if time.monotonic() > until:
                    return
                yield True

    async def _go_on_compressing(self, milestone: Milestone, steps: Iterator[bool]) -> None:
        await self._share_time()
        while next(steps, False):
            if time.monotonic() > self._slice_ends:
                return
        self._last_pass = None
        await self._take_milestone(milestone)

    async def _take_milestone(self, milestone: Milestone) -> None:
        if milestone.attempt:
            take_positions(self._worker, milestone.state, self.order)
        await self._sync()
        self.reached, self.state = milestone.attempt, milestone.state
        self.progressed.unpark_all()

    def _present_log(self) -> AppendLog | None:
        writer = self._worker.log_writer
        if not self.order.is_recorded:
            return None
        log = writer.log or writer.move_log.file()
        if log is None or self._log not in (None, log):
            raise ReplyError(b"its log is closed, or has been replaced")
        if log.failure or log.sync_failure:
            raise ReplyError(b"its log fails: " + (log.failure or log.sync_failure).encode())
        return log

    def _record(self, commands: list[bytes]) -> None:
        if commands and (log := self._present_log()):
            self._unsynced += sum(map(len, commands))
            if cause := self._worker.log_writer.append_aside(log, b"".join(commands)):
                raise ReplyError(b"its log fails: " + cause.encode())

    async def _sync(self) -> None:
        """A move log is never synced, since only this machine's next worker reads it."""
        self._unsynced = 0
        if (log := self._present_log()) and log is self._worker.log_writer.log:
            await sync_in_thread(self._worker, log)
        self._present_log()

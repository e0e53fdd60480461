"""Turning the bytes in a replica's backlog into applied writes, delivered messages and changes."""

import os
from collections import deque
from collections.abc import Callable
from typing import Final, final

import trio

from shardkv.engine.context import PROXY_NUMBER
from shardkv.formats.errors import Fault, FormatError
from shardkv.formats.reserved_channels import (
    MESSAGE_CHANNEL,
    RESERVED,
    TENANT_CHANNEL,
    unpack_fields,
    unpack_words,
)
from shardkv.ipc.messages import Deliver
from shardkv.protocol.errors import ReplyError
from shardkv.replication.splitter import Directive, Splitter, Task
from shardkv_supervisor.replication.calls import APPLY_CHANGE
from shardkv_supervisor.replicator.history import History
from shardkv_supervisor.replicator.lanes import Lanes
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Stream
from shardkv_supervisor.replicator.wakeup import Wakeup

_PIECE: Final = 64 * 1024  # The most that makes one task, unless one command is longer.
_PIECES_AT_ONCE: Final = 8
# Beyond these, the stream waits in the backlog, and so one worker holds back the others.
_MOST_QUEUED: Final = 256 << 20
_MOST_MESSAGES: Final = 100_000
_MOST_MESSAGE_BYTES: Final = 64 << 20
_MOST_ACKS_DUE: Final = 100_000  # Beyond this, the oldest are left to the periodic ACK.
_RETRY_PERIOD: Final = 0.1
_SETTLING_PATIENCE: Final = 5.0  # Seconds in which some task must end.


@final
class Dispatcher:
    """It lasts for as long as the data follows from one history, over any number of links."""

    def __init__(self, stream: Stream, peers: Peers, is_foreign: bool) -> None:
        self.lanes = Lanes(stream.scope, peers, self.advance)
        self.history: History | None = None
        # After a restart the workers stand at different offsets, of which this is the highest.
        self.highest: tuple[bytes, int] = (b"", 0)
        self.refusal = ""  # Why the next unit can never be applied.
        self.garbage = ""  # Why the next bytes are no stream. Another link may bring better ones.
        self.obstacle = ""  # Why a change has to wait.
        self.is_paused = False  # For the instant of a snapshot or a move, or for good.
        self.acks_due: deque[int] = deque(maxlen=_MOST_ACKS_DUE)  # The offsets of GETACKs.
        self.progressed = Wakeup()
        self.stopped = Wakeup()  # See `is_stopped`.
        self.on_progress: Callable[[], None] | None = None
        self._stream = stream
        self._peers = peers
        self._is_foreign = is_foreign  # The master is not shardkv.
        self._splitter = Splitter(0, 0)
        self._routes: dict[int, int] = {}
        self._work: deque[Task | Directive] = deque()  # Not empty only behind a change.
        self._messages: deque[Directive] = deque()
        self._message_bytes = 0
        self._has_more = trio.Event()

    @property
    def applied(self) -> int:
        """The offset up to which everything has been applied and logged."""
        first = self.lanes.first_offset()
        offset = self._work[0].start if self._work else self._splitter.offset
        return offset if first is None else min(first, offset)

    def is_whole(self) -> bool:
        """Whether the data is exactly the history, as of its end."""
        history = self.history
        is_idle = self.lanes.first_offset() is None and not self._work and self.lanes.are_open()
        is_sound = history is not None and history.end >= self.highest[1] and not self.lanes.loss
        return is_idle and is_sound

    def is_hungry(self) -> bool:
        """Whether it has split all of the backlog, and so can go on only with more bytes."""
        assert self.history is not None
        return self._splitter.is_hungry and self._splitter.fed == self.history.backlog.end

    def is_stopped(self) -> bool:
        return bool(self.refusal or self.garbage or self.lanes.loss)

    async def wait_for(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.progressed.park()

    def start(self, history: History, applied: dict[int, int]) -> None:
        """`applied` has the offsets of the workers that are past the history's end."""
        self.history = history
        self.lanes.history = history.id
        self._stream.own_offset = history.end
        self._splitter = Splitter(history.end, max(history.db, 0))
        self._splitter.applied = applied
        self.route()
        for lane in self.lanes.by_worker.values():
            lane.applied = applied.get(lane.worker, history.end)
            lane.position = lane.position if lane.worker in applied else None
        self.note_positions()

    def cut(self, is_foreign: bool) -> None:
        """Drop the bytes that are no whole unit yet, since a new link will send them again."""
        assert self.history is not None
        old, self._splitter = self._splitter, Splitter(self._splitter.offset, self._splitter.db)
        self._splitter.applied = old.applied
        self.history.backlog.truncate(old.offset)
        self._stream.own_offset = old.offset
        self.garbage = ""
        self._is_foreign = is_foreign
        self.route()

    def route(self) -> None:
        """A master that is not shardkv knows no tenants, so it may not write their dbs."""
        peers, scope = self._peers, self._stream.scope
        dbs = dict(enumerate(peers.dbs_of(scope)))
        own = dbs
        if not scope:
            taken = {db for tenant in peers.tenants.values() for db in tenant.dbs}
            own = {db: db for db in range(peers.settings.databases) if db not in taken}
            dbs = own if self._is_foreign else {db: db for db in dbs.values()}
        before = self._routes
        self._routes = {number: peers.placement[db] for number, db in dbs.items()}
        workers = set(self._routes.values())
        for worker in workers:
            self.lanes.lane(worker)  # A new worker needs a position even before it has a write.
        by_worker = self.lanes.by_worker
        for number, worker in self._routes.items():
            source = by_worker.get(before.get(number, worker))
            if source is not None and source.worker != worker:  # The position has moved too.
                by_worker[worker].applied = source.applied
        for worker in by_worker.keys() - peers.workers_of(scope):
            if not by_worker[worker].tasks:
                del by_worker[worker]
        self._splitter.route(self._routes, sorted({peers.placement[db] for db in own.values()}))

    def note_positions(self) -> None:
        if self.history is not None and not self._work and not self.lanes.loss:
            self.lanes.catch_up_idle(self._splitter.offset, self._splitter.db)

    async def drain(self) -> None:
        """Wait until all that can be applied has been, and every worker has noted that."""
        for _ in range(2):
            await self.wait_for(self._is_drained)
            self.note_positions()

    async def settle(self) -> None:
        """While it is paused, bring every worker to the same position. Raises ReplyError."""
        while True:
            applied = self.applied
            with trio.move_on_after(_SETTLING_PATIENCE) as waiting:
                await self.drain()
            if not waiting.cancelled_caught:
                break
            if self.applied == applied:
                raise ReplyError(b"a worker is not applying the master's writes")
        if self.history is not None and self.history.end < self.highest[1] and not self.lanes.loss:
            raise ReplyError(b"the replica has not caught up with its master since it started")

    def advance(self) -> None:
        """Do what can be done at once."""
        for _ in range(_PIECES_AT_ONCE):
            if not self._can_split():
                break
            self._split()
        if self._messages:
            self._deliver_messages()
        if self._work or self._can_split() or self._messages:
            self._has_more.set()
        if self.on_progress is not None:
            self.on_progress()
        self.progressed.unpark_all()
        if self.is_stopped():
            self.stopped.unpark_all()

    async def run(self) -> None:
        while True:
            await self._has_more.wait()
            self._has_more = trio.Event()
            if self._work and not self.refusal and not self.lanes.loss:
                await self._make_change()
            elif not self._can_split():
                with trio.move_on_after(_RETRY_PERIOD / 10):  # The messages wait for the proxy.
                    await self.progressed.park()
                if not self._messages:
                    continue
            self.advance()

    # Internals

    def _is_drained(self) -> bool:
        if self.lanes.loss or self.history is None:
            return True
        is_busy = self.lanes.first_offset() is not None or not self.lanes.are_open()
        return not is_busy and not (self._work and not self.refusal) and not self._can_split()

    def _can_split(self) -> bool:
        if self.history is None or self.is_paused or self._work:
            return False
        is_full = (
            self.lanes.size > _MOST_QUEUED
            or len(self._messages) > _MOST_MESSAGES
            or self._message_bytes > _MOST_MESSAGE_BYTES
        )
        return not self.is_hungry() and not self.is_stopped() and not is_full

    def _split(self) -> None:
        splitter, history = self._splitter, self.history
        assert history is not None
        try:
            if splitter.is_hungry:
                splitter.feed(history.backlog.read(splitter.fed, _PIECE))
        except OSError as error:
            self.garbage = f"the backlog cannot be read: {error.strerror}"
            return
        self._work.extend(splitter.split())
        history.end, history.db = splitter.offset, splitter.db
        self._stream.own_offset = splitter.offset
        if splitter.failure is not None:
            self._fail(splitter.failure)
        self._hand_out()
        self._stream.announce()

    def _fail(self, failure: FormatError) -> None:
        text = f"its stream {failure} at offset {self._splitter.offset}"
        if failure.kind is Fault.CORRUPT:
            self.garbage = text
        elif failure.kind is Fault.TOO_FEW_DATABASES:
            self.refusal = f"{text}, which is a tenant's here or is beyond `databases`"
        else:
            self.refusal = text

    def _hand_out(self) -> None:
        while self._work:
            work = self._work[0]
            if isinstance(work, Task):
                self.lanes.add(work)
            elif work.words[0] == b"REPLCONF":
                self.acks_due.append(work.start)
                self._peers.pace.note_wait()
            elif work.start < self.highest[1] or self._is_ignored(work):
                pass
            elif work.is_change:
                return
            else:
                self._messages.append(work)
                self._message_bytes += len(work.words[1]) + len(work.words[2])
            self._work.popleft()

    def _is_ignored(self, directive: Directive) -> bool:
        """Any client of Redis can publish on a reserved channel."""
        is_trusted = not self._is_foreign and not self._stream.scope
        is_message = directive.words[0] != b"FUNCTION"
        return is_message and not is_trusted and directive.words[1].startswith(RESERVED)

    def _deliver_messages(self) -> None:
        """Each waits for the earlier writes to its db, and they keep their order."""
        messages = []
        scope = self._stream.scope
        dbs = self._peers.dbs_of(scope) if scope else []
        while self._messages and not self._peers.proxy_is_behind():
            message = self._messages[0]
            lane = self.lanes.by_worker.get(self._routes.get(message.db, -1))
            if lane is not None and lane.tasks and lane.tasks[0].start <= message.start:
                break
            words = self._messages.popleft().words
            self._message_bytes -= len(words[1]) + len(words[2])
            db = dbs[min(message.db, len(dbs) - 1)] if dbs else message.db
            if words[1] != MESSAGE_CHANNEL:
                messages.append((scope, db, words))
            elif len(wrapped := _unwrapped(words[2])) == 4:
                messages.append((wrapped[0], db, wrapped[1:]))
        if messages:
            self._peers.send(PROXY_NUMBER, Deliver(messages))

    async def _make_change(self) -> None:
        change = self._work[0]
        assert isinstance(change, Directive)
        lanes = [self.lanes.by_worker.get(worker) for worker in self._workers_of(change)]
        await self.wait_for(lambda: self.lanes.loss or not any(n and n.tasks for n in lanes))
        try:
            supervisor = self._peers.supervisor
            refusal = await supervisor.call(APPLY_CHANGE, self._stream.scope, change.words)
        except ReplyError as error:
            self.obstacle = os.fsdecode(error.text)
            await trio.sleep(_RETRY_PERIOD)
            return
        self.obstacle = ""
        if refusal:
            self.refusal = f"its stream {refusal}"
            return
        self._work.popleft()
        self.route()
        self._hand_out()

    def _workers_of(self, change: Directive) -> set[int]:
        """A tenant's dbs must have had its earlier writes before they change hands."""
        if change.words[:2] != [b"PUBLISH", TENANT_CHANNEL]:
            return set()
        try:
            name, *definition = unpack_fields(change.words[2])
            dbs = [*self._peers.dbs_of(name), *(definition[0] if definition else [])]
            return {self._routes[db] for db in dbs if db in self._routes}
        except (FormatError, TypeError):
            return set()  # The supervisor refuses it.


def _unwrapped(message: bytes) -> list[bytes]:
    try:
        return unpack_words(message)
    except FormatError:
        return []

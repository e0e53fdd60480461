"""Following a master: one link after another, each with a partial or a full resync.

    take stock -> connect -> handshake -> +CONTINUE ---------------------> stream
                                       -> +FULLRESYNC -> spool -> load ---^

To *take stock* is to find the id and offset that the data here matches, for PSYNC. The dispatcher
knows them while it lasts. A new one gets them from the server's own history if it was a master or
stopped cleanly, or else from the positions that the workers have logged. With neither, the follower
asks for a snapshot.

A link that fails is made again. But what can never be applied *halts* the follower, which then
waits for a REPLICAOF. Until a full sync has been swapped in, the old data stays, and is served.
"""

import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from time import monotonic
from typing import BinaryIO, NoReturn

import trio

from shardkv.config.master_address import MasterAddress
from shardkv.ipc.messages import Applied, LaneLost, LaneOpen
from shardkv.persistence.files import describe
from shardkv.persistence.nameless_files import nameless_file
from shardkv.protocol.errors import ReplyError
from shardkv.protocol.reply import encode_command
from shardkv.replication.backlog import Backlog
from shardkv_supervisor.replication.calls import LOAD_SNAPSHOT, OFF_DISK_FIELD
from shardkv_supervisor.replicator.acknowledger import Acknowledger
from shardkv_supervisor.replicator.dispatcher import Dispatcher
from shardkv_supervisor.replicator.history import History
from shardkv_supervisor.replicator.intake import Intake
from shardkv_supervisor.replicator.master_connection import (
    LinkError,
    MasterConnection,
    Resync,
    connect,
)
from shardkv_supervisor.replicator.peers import Peers
from shardkv_supervisor.replicator.stream import Stream

_log = logging.getLogger("shardkv")

_RETRY_PERIOD = 1.0
_LONGEST_RETRY = 30.0  # After full syncs that have failed.
_LOADING_PULSE = 0.2

# The states of the link, as ROLE names them.
CONNECT, HANDSHAKE, SYNC, CONNECTED = "connect", "handshake", "sync", "connected"


class _HaltError(Exception):
    pass


class Follower:
    def __init__(
        self, stream: Stream, peers: Peers, nursery: trio.Nursery, merge: Callable[[], None]
    ) -> None:
        self.address: MasterAddress | None = None
        self.state = CONNECT
        self.connection: MasterConnection | None = None
        self.down_since: float | None = None  # None if the link has never been up.
        self.error = ""
        self.is_halted = False
        self.has_synced = False  # Its data is a master's, as of some time.
        self.dispatcher: Dispatcher | None = None
        self.worker_has_died = False  # Since the last snapshot began to load, or stock was taken.
        self._stream = stream
        self._peers = peers
        self._nursery = nursery
        self._merge = merge
        self._is_explicit = False  # An operator or Sentinel asked for it since the last sync.
        self._failed_syncs = 0
        self._is_foreign = True  # The last master was not shardkv.
        self._has_stock = False
        self._on_takeover: Callable[[str], None] | None = None
        self._known_ids: set[bytes] = set()
        self._link_scope = trio.CancelScope()
        self._linking = trio.StrictFIFOLock()
        self._dispatching = trio.CancelScope()

    @property
    def offset(self) -> int:
        dispatcher = self.dispatcher
        return (
            self._stream.offset if not dispatcher or not dispatcher.history else dispatcher.applied
        )

    def follow(
        self,
        address: MasterAddress,
        is_explicit: bool,
        on_takeover: Callable[[str], None] | None = None,
    ) -> None:
        """With `on_takeover`, it asks the other to promote itself, and reports any refusal."""
        if address == self.address and not on_takeover and not (is_explicit and self.is_halted):
            self._is_explicit |= is_explicit and self.state != CONNECTED
            # The supervisor counts the link as down if it has had another master in between.
            self._stream.set_role(link_is_up=self.state == CONNECTED)
            return
        self.address, self._is_explicit = address, is_explicit
        self.reconnect(on_takeover)

    def reconnect(self, on_takeover: Callable[[str], None] | None = None) -> None:
        self._link_scope.cancel()
        self._link_scope = trio.CancelScope()
        self._nursery.start_soon(self._keep_linked, self._link_scope, on_takeover)

    async def disconnect(self, patience: float) -> bool:
        """End the link, and apply what has arrived. True if the data then is the history."""
        self._link_scope.cancel()
        async with self._linking:
            with trio.move_on_after(patience):
                await (await self._take_stock()).drain()
        if self.dispatcher is None or not self.dispatcher.is_whole():
            return False
        self.dispatcher.cut(self._is_foreign)
        return True

    def close(self) -> None:
        self._link_scope.cancel()
        self._dispatching.cancel()
        if self.dispatcher is not None:
            # A turn or a woken task may come before the cancellation, and would pin the backlog.
            self.dispatcher.is_paused = True
        self._stream.own_offset = None

    def handle(self, worker: int, message: LaneOpen | Applied | LaneLost) -> None:
        if self.dispatcher is not None:
            self.dispatcher.lanes.handle(worker, message)

    # Links

    async def _keep_linked(
        self, scope: trio.CancelScope, on_takeover: Callable[[str], None] | None
    ) -> None:
        with scope:
            async with self._linking:
                if self.dispatcher is not None:
                    self.dispatcher.lanes.has_failed = False
                self.is_halted, self.error, self._failed_syncs = False, "", 0
                self._on_takeover = on_takeover
                while not self.is_halted:
                    began = trio.current_time()
                    await self._link_once()
                    delay = min(_RETRY_PERIOD * 2 ** min(self._failed_syncs, 10), _LONGEST_RETRY)
                    await trio.sleep_until(began + delay)

    async def _link_once(self) -> None:
        try:
            await self._link()
        except (LinkError, _HaltError, OSError) as error:
            self.is_halted = isinstance(error, _HaltError)
            if str(error) != self.error:
                ending = ". It stays down until the next REPLICAOF" if self.is_halted else ""
                words = (self._stream.name, self.address, error, ending)
                _log.error("%sthe link to the master %s is down: %s%s", *words)
            self.error = str(error)
            self._report_takeover(self.error)
        finally:
            if self.state == CONNECTED:
                self.down_since = monotonic()
                self._stream.set_role(link_is_up=False)
            self.state, self.connection = CONNECT, None

    async def _link(self) -> None:
        if self.dispatcher is not None and self.dispatcher.lanes.has_failed:
            self.has_synced = False
            raise _HaltError(self.dispatcher.lanes.loss)
        dispatcher = await self._take_stock()
        history = None if dispatcher.refusal else dispatcher.history
        history_id = b"" if history is None else history.id
        if history is not None and history.end < dispatcher.highest[1]:
            # The stream is read from the lowest worker's position. But first check the highest,
            # since a promoted master may share the history only up to some offset in between.
            async with self._connected() as master:
                answer = await master.resync(*dispatcher.highest)
                if answer.offset is not None:
                    await self._go_on(master, answer)
            history_id = answer.history or dispatcher.highest[0]
        async with self._connected() as master:
            if history is not None:
                dispatcher.cut(master.is_foreign)
            offset = 0 if history is None else history.end
            answer = await master.resync(history_id, offset, self._on_takeover is not None)
            self._report_takeover("")
            if history is not None and answer.offset is None:
                new_id = answer.history or history_id
                if offset < dispatcher.highest[1] and new_id != history_id:
                    raise LinkError("its replication id has just changed")
                if new_id != history.id:
                    self._stream.drop_readers("its master has a new replication id")
                history.rename(new_id)
                dispatcher.lanes.history = new_id
                _log.info("%sthe master %s continues its stream", self._stream.name, self.address)
            await self._go_on(master, answer)

    @contextlib.asynccontextmanager
    async def _connected(self) -> AsyncIterator[MasterConnection]:
        assert self.address is not None
        async with connect(self.address, lambda: self._peers.settings) as self.connection:
            self.state = HANDSHAKE
            await self.connection.introduce(self.address, is_tenant=bool(self._stream.scope))
            self._is_foreign = self.connection.is_foreign
            yield self.connection

    async def _go_on(self, master: MasterConnection, answer: Resync) -> NoReturn:
        if answer.offset is not None:
            self.state = SYNC
            self._failed_syncs += 1
            await self._sync_fully(master, History.at(answer.history, answer.offset, 0))
        self.state, self.error, self._failed_syncs = CONNECTED, "", 0
        self.has_synced, self._is_explicit = True, False
        self._stream.set_role(link_is_up=True, master_is_foreign=master.is_foreign)
        dispatcher = self.dispatcher
        assert dispatcher is not None and dispatcher.history is not None
        self._known_ids = {dispatcher.history.id, dispatcher.history.previous_id}
        acks = Acknowledger(master, dispatcher, self._stream.scope, self._peers)
        receive = partial(self._receive, master, dispatcher.history.backlog, dispatcher)
        follow_disk = partial(acks.follow_disk, after_full_sync=answer.offset is not None)
        await _until_one_fails(receive, acks.send, follow_disk, partial(_watch, dispatcher))

    def _report_takeover(self, error: str) -> None:
        on_takeover, self._on_takeover = self._on_takeover, None
        if on_takeover is not None:
            on_takeover(error)

    async def _receive(
        self, master: MasterConnection, backlog: Backlog, dispatcher: Dispatcher | None
    ) -> None:
        intake = Intake(master.socket, backlog, dispatcher, self._stream, self._peers)
        began = monotonic()
        try:
            while True:
                intake.resume()
                if intake.is_reading or intake.failure:
                    master.check_reading(intake.failure, began)
                    with trio.move_on_after(_RETRY_PERIOD):
                        await intake.stopped.park()
                else:
                    await trio.sleep(_LOADING_PULSE)
                    self._stream.trim()
        finally:
            intake.stop()

    # The data

    async def _take_stock(self) -> Dispatcher:
        stream, old = self._stream, self.dispatcher
        if old is not None and self._has_stock and not old.lanes.loss:
            return old
        if old is not None and old.history is not None:
            stream.replace_history(None, old.lanes.loss)
        dispatcher = await self._new_dispatcher()
        self._merge()  # Each worker has sent its last writes as a master before it opened its lane.
        if stream.feed is not None and stream.feed.merge.oldest_stamp() is not None:
            stream.interrupt("work across workers was cut short")
        if self.worker_has_died and stream.history is not None:
            stream.replace_history(None, "a worker died, and may have lost data")
        self.worker_has_died = False
        self.has_synced = stream.history is not None and stream.feed is None
        stream.end_feed()
        lanes = dispatcher.lanes.by_worker
        positions = {worker: lane.position for worker, lane in lanes.items() if lane.position}
        if stream.history is not None:
            dispatcher.start(stream.history, {})
        elif len(positions) == len(lanes):
            ordered = sorted(positions.values(), key=lambda position: position[1])
            history = History.at(*ordered[0])
            stream.replace_history(history, "")
            dispatcher.highest = (ordered[-1][0], ordered[-1][1])
            dispatcher.start(history, {worker: at[1] for worker, at in positions.items()})
            self.has_synced = True
        if stream.history is not None:
            self._known_ids = {stream.history.id, stream.history.previous_id}
        self._has_stock = True
        return dispatcher

    async def _new_dispatcher(self) -> Dispatcher:
        self._dispatching.cancel()
        self._dispatching, self._has_stock = trio.CancelScope(), False
        dispatcher = self.dispatcher = Dispatcher(self._stream, self._peers, self._is_foreign)
        self._nursery.start_soon(_run_within, self._dispatching, dispatcher.run)
        await dispatcher.wait_for(dispatcher.lanes.are_open)
        return dispatcher

    async def _sync_fully(self, master: MasterConnection, history: History) -> None:
        stream, settings = self._stream, self._peers.settings
        old = self.dispatcher
        assert old is not None
        _log.info("%sthe master %s sends a snapshot", stream.name, self.address)
        began = trio.current_time()
        with contextlib.ExitStack() as files:

            def open_file(start: bytes) -> tuple[BinaryIO, int]:
                off_disk = OFF_DISK_FIELD in start[:64] or self._peers.keeps_off_disk(stream.scope)
                file, room = nameless_file(settings.dir, off_disk)
                return files.enter_context(file), room

            file = await master.receive_snapshot(open_file)
            await old.drain()
            # The master goes on writing, and would give up on a replica that did not read.
            keep_reading = partial(self._receive, master, history.backlog, None)
            async with trio.open_nursery() as nursery:
                nursery.start_soon(_ignoring_failure, keep_reading)
                nursery.start_soon(_ignoring_failure, partial(_keep_alive, master))
                with trio.CancelScope(shield=True):  # The supervisor ends it if it is unwanted.
                    self.worker_has_died = False
                    failure = await self._load(file, history, master.is_foreign)
                    if failure is None:
                        stream.replace_history(history, "its master has sent a new snapshot")
                        stream.own_offset = history.end
                        self._dispatching.cancel()
                        self.dispatcher = None
                nursery.cancel_scope.cancel()
        if failure is not None:
            history.backlog.close()
            for worker in old.lanes.by_worker:
                old.lanes.reopen(worker)  # Which shows whether it still has its old data.
            raise failure
        dispatcher = await self._take_stock()
        if dispatcher.history is not history:
            raise LinkError("a worker died during the full sync")
        dispatcher.advance()
        _log.info("%sthe full sync took %.2f s", stream.name, trio.current_time() - began)

    async def _load(self, file: BinaryIO, history: History, is_foreign: bool) -> Exception | None:
        supervisor = self._peers.supervisor
        is_unrelated = not self._is_explicit and history.id not in self._known_ids
        try:
            key = supervisor.send_file(file.fileno())
            refusal, history.db = await supervisor.call(
                LOAD_SNAPSHOT, self._stream.scope, key, is_foreign, is_unrelated
            )
        except (ReplyError, OSError) as error:
            return LinkError(f"its snapshot was not loaded: {describe(error)}")
        return _HaltError(f"its snapshot {refusal}") if refusal else None


async def _watch(dispatcher: Dispatcher) -> None:
    while not dispatcher.is_stopped():
        await dispatcher.stopped.park()
    if dispatcher.refusal:
        raise _HaltError(dispatcher.refusal)
    raise LinkError(dispatcher.lanes.loss or dispatcher.garbage)


async def _keep_alive(master: MasterConnection) -> None:
    """Some masters send nothing more until they get an ACK. One of 0 promises nothing."""
    while True:
        await master.send(
            encode_command(b"REPLCONF", b"ACK", b"0") if master.waits_for_ack else b"\n"
        )
        await trio.sleep(_LOADING_PULSE)


async def _run_within(scope: trio.CancelScope, task: Callable[[], Awaitable[None]]) -> None:
    with scope:
        await task()


async def _ignoring_failure(task: Callable[[], Awaitable[None]]) -> None:
    """A broken link must not stop the load. Its next use will fail again."""
    with contextlib.suppress(LinkError):
        await task()


async def _until_one_fails(*tasks: Callable[[], Awaitable[None]]) -> NoReturn:
    failures: list[Exception] = []

    async def run(task: Callable[[], Awaitable[None]]) -> None:
        try:
            await task()
        except (LinkError, _HaltError) as failure:
            failures.append(failure)
            nursery.cancel_scope.cancel()

    async with trio.open_nursery() as nursery:
        for task in tasks:
            nursery.start_soon(run, task)
    raise failures[0]

"""A worker's host: its dbs, its log, and its side of the links."""

import logging
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Final, cast, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.client import REDIRECT_TARGET, client_from
from shardkv.engine.context import IS_BUSY, PROXY_NUMBER
from shardkv.engine.dispatch import serve_waiters
from shardkv.engine.shared_state import (
    AOF_IS_AUTHORITATIVE,
    CONDITIONS,
    PROXY_TOPICS,
    SETTINGS,
    SharedState,
)
from shardkv.ipc import scoreboard as cells
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    Answer,
    Attach,
    Change,
    Changes,
    Closed,
    ExtendHold,
    FlushedAll,
    Forward,
    Handover,
    HungUp,
    Invoke,
    LentClients,
    Notify,
    Pause,
    Recall,
    RelayBatch,
    RelayResults,
    Release,
    Stage,
    SyncFailed,
    Unloaded,
)
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.event_loop import EventLoop
from shardkv.net.poller import READABLE
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.persistence.move_log import MoveLog
from shardkv.protocol.errors import LOG_UNWRITABLE
from shardkv.worker.connections import LentConnection, RelayedConnection, WorkerConnection

_log: Final = logging.getLogger("shardkv")


@final
class Worker(EventLoop):
    def __init__(
        self,
        shared: SharedState,
        placement: list[int],
        number: i64,
        scoreboard: Scoreboard,
        supervisor: Link,
    ) -> None:
        owned = [db for db, worker in enumerate(placement) if worker == number]
        super().__init__(shared, placement, owned, number, scoreboard, supervisor)
        self.proxy: Link | None = None
        self.log: AppendLog | None = None
        self.syncs_every_turn = False
        self.syncs_in_background = False
        self._saves_running: i64 = 0
        self.orders: list[Any] = []  # from the supervisor, to be obeyed between commands
        self.staged_files: list[int] = []  # the descriptors that came with those
        self.on_next_change: Callable[[], None] | None = None
        self.handle_control: Callable[[], None] | None = None
        self.unload: Callable[[int], None] | None = None
        self.shortage = Shortage()
        self.move_log = MoveLog(self.keyspace)
        self.wanting_holds: dict[
            int, WorkerConnection
        ] = {}  # by ticket; 0 for one that took a hold itself
        self.held_workers: set[int] = set()  # the others in the hold that this one drives
        self.stranded: dict[LentConnection, None] = {}  # ready to go back, while there is no proxy
        self.ended_batches: list[tuple[int, list[Any], bytes, bytes]] = []
        self._events: list[tuple[int, str, list[Any]]] = []
        self._proxy_version: i64 = 0
        self._published_changes: i64 = 0
        self._published_evictable: i64 = 0
        self._state: i64 = cells.DOWN
        shared.listen(SETTINGS, self._apply_sync_policy)
        self._apply_sync_policy(None)

    # The log and the board

    def use_log(self, log: AppendLog | None) -> None:
        if self.log is not None:
            self.log.close()
        self.log = log
        journal = self.keyspace.journal
        journal.enabled = log is not None
        journal.take()
        journal.restart()
        self.review_log()

    def commit(self, annotation: bytes = b"") -> bool:
        """Append the effects so far to the log. False if they are not there."""
        log = self.log
        journal = self.keyspace.journal
        if log is None or journal.size() == 0:
            return True
        began = time()
        size = journal.size()
        logged = log.append(
            journal.take_pieces(), self.syncs_every_turn or len(annotation) > 0, annotation
        )
        self.slowlog.add_spike(b"aof-write", time() - began)
        if len(log.failure):
            if not logged:
                self._deal_with_failure(log, size)
            self.review_log()
        return logged

    def _deal_with_failure(self, log: AppendLog, size: int) -> None:
        """Memory has changed and the log has not. An error reply must mean that neither has."""
        if AOF_IS_AUTHORITATIVE not in self.shared.topic(CONDITIONS):
            return  # nothing is promised of the log yet, so the writes stand
        writers = [cast(WorkerConnection, each) for each in self.unsent if len(each.unlogged)]
        if self.holding or writers:
            self.shortage.begin(log.failure, size)
            self.review_log()
        if writers and not self.holding and self.unload is not None:
            for writer in writers:
                writer.refuse_unlogged(self.log_failure)
            self.unload(log.size)
            self.supervisor.send(Unloaded())

    def review_log(self) -> None:
        log = self.log
        cause = "" if log is None else log.sync_failure or log.failure or self.shortage.cause
        failure = LOG_UNWRITABLE + b": " + cause.encode() if cause else b""
        if failure != self.log_failure:
            if self.log is not None and cause:
                _log.error("%s: %s. Writes are refused until it clears.", self.log.path, cause)
                if self.log.sync_failure:
                    self.supervisor.send(SyncFailed(failure))
                    self.wake()
            elif self.log is not None:
                _log.warning("the log can be written again")
            self.log_failure = failure
            self.scoreboard.publish(self.number, cells.LOG_FAILING, 1 if failure else 0)
            self.review_conditions()
        self.publish_stats()

    def count_save(self, change: i64) -> None:
        self._saves_running += change
        self._apply_sync_policy(None)

    def set_loading(self, loading: bool) -> None:
        self.loading = self.keyspace.execution.loading = loading
        self.review_conditions()
        self.publish_stats()

    def publish_stats(self) -> None:
        scoreboard = self.scoreboard
        if self.on_next_change is not None:
            self.on_next_change()
            self.on_next_change = None
        self._published_changes = self.keyspace.journal.changes
        scoreboard.publish(self.number, cells.CHANGES, self._published_changes)
        scoreboard.publish(self.number, cells.MEMORY, self.keyspace.footprint())
        evictable = self.eviction.evictable()
        if evictable != self._published_evictable:
            self._published_evictable = evictable
            scoreboard.publish(self.number, cells.EVICTABLE, evictable)
        self._publish_state()

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or len(self.orders) > 0

    def catch_up(self) -> None:
        super().catch_up()
        wanted = self.scoreboard.get(cells.PROXY_VERSION)
        if self._proxy_version < wanted:
            while self.proxy is not None and self._proxy_version < wanted:
                self.wait_for(self.proxy)
            super().catch_up()  # for the requests that came with those changes

    def before_requests(self) -> None:
        if self.keyspace.ready and not self.loading:
            serve_waiters(self)

    def finish_turn(self) -> None:
        if self.holding and self.handle_control is not None:
            self.handle_control()  # a script took a hold, which must log this turn
        self.commit_and_reply()
        if self.orders and self.handle_control is not None:
            self.handle_control()
            self.flush_links()
        if self.running and not self.clock_is_stopped:
            self.publish_running(0)

    def commit_and_reply(self) -> None:
        """Write the log, then the events, and only then the replies."""
        if self.clock_is_stopped:
            self._reply_inside_script()
            return
        self.commit()
        if self.keyspace.moves.size():
            self.move_log.write()
        if self.keyspace.journal.changes != self._published_changes or self._state == cells.BUSY:
            self.publish_stats()
        self._send_results_and_replies()

    def send_results(self) -> None:
        """Events must be with the proxy before anyone hears that their command has run."""
        if self.notifier.tracking:
            self.notifier.tracked.broadcast()
        if not self._events and not self.ended_batches:
            return
        outcome = RelayResults(monotonic_ns(), self.ended_batches, self._events)
        self.ended_batches = []
        self._events = []
        proxy = self.proxy
        if proxy is not None:
            self.scoreboard.publish(self.number, cells.RESULTS_SENT_AT, outcome.sent)
            proxy.send(outcome)
            proxy.flush()
            while outcome.events and proxy.has_unsent():
                self.wait_for(proxy)

    # Links

    def handle(self, link: Link, message: Any) -> None:
        if link is self.supervisor:
            if isinstance(message, Answer | Change | Invoke | Attach):
                super().handle(link, message)
            elif not (isinstance(message, Release) and self._withdraw_stop(message.stop)):
                if isinstance(message, Stage):
                    self.staged_files.append(link.take_descriptor())
                self.orders.append(message)
        elif isinstance(message, RelayBatch):
            RelayedConnection(self, message)
        elif isinstance(message, Handover):
            self._take_in(link, message)
        elif isinstance(message, Changes):
            self._proxy_version = message.version
            for topic, changes in message.changes.items():
                self.shared.apply(topic, None, changes)
        elif isinstance(message, Notify):
            self.run_procedure(message.procedure, message.args)
        elif message.client_id in self.connections:
            connection = self.connections[message.client_id]
            if isinstance(message, HungUp):
                connection.hang_up()
            elif isinstance(message, Recall):
                connection.client.mode |= REDIRECT_TARGET
                connection.wake()

    def answer(self, ticket: int, value: Any = None, error: bytes = b"") -> None:
        if self.holding:
            self.move_log.write()
            self.send_results()
        super().answer(ticket, value, error)

    def peer_started(self, peer: int, link: Link) -> None:
        if self.proxy is not None:
            self.read_link(self.proxy)
        if self.proxy is not None:
            self.drop_link(self.proxy)
        self.proxy = link
        self.watch_link(link)
        link.send(LentClients([lent.client.export() for lent in self.calls()]))
        for lent in self.stranded:
            lent.mark_unsent()
        self.stranded.clear()

    def peer_died(self, link: Link) -> None:
        self.proxy = None
        self._proxy_version = 0
        self.ended_batches = []
        for connection in list(self.connections.values()):
            if isinstance(connection, RelayedConnection):
                connection.close()
        for topic in list(self.shared.topics):
            if topic.startswith(PROXY_TOPICS):
                self.shared.apply(topic, None, None)
        # Nobody will drop the watches of the proxy's clients. A lost watch only fails its EXEC.
        living = {lent.client.watch_token() for lent in self.connections.values()}
        for db in self.keyspace.owned:
            for token in db.watches.by_token.keys() - living:
                db.watches.drop(token)

    # Host

    def invoke_owner(self, db: int, procedure: str, args: list[Any]) -> Any:
        self.send_results()  # this worker's events come before those of the next step
        return self.ask(Forward, [self.placement[db], procedure, args])

    def may_reach(self, db: int) -> bool:
        return self.owns(db) or self.placement[db] in self.held_workers

    def extend_hold(self, client_id: int, db: int, writes: bool) -> None:
        self.ask(ExtendHold, [self.placement[db], writes])
        self.held_workers.add(self.placement[db])
        if not self.holding:
            self.holding = self.connections[client_id].took_hold = True

    def invoke_proxy(self, procedure: str, args: list[Any]) -> Any:
        self.send_results()
        value = self.ask(Forward, [PROXY_NUMBER, procedure, args])
        self.clock_is_stopped, was_stopped = True, self.clock_is_stopped
        self.catch_up()
        self.clock_is_stopped = was_stopped
        return value

    def tell(self, db: int, procedure: str, args: list[Any]) -> None:
        if self.owns(db):
            super().tell(db, procedure, args)
        elif self.proxy is not None:
            self.proxy.send(Notify(db, procedure, args))

    def emit(self, procedure: str, args: list[Any]) -> None:
        self.events_emitted += 1
        self._events.append((monotonic_ns(), procedure, args))

    def withdraw_events(self, since: i64) -> None:
        """Invalidations stay, since their readers have been forgotten and must not be missed."""
        first = len(self._events) - (self.events_emitted - since)
        kept = [event for event in self._events[first:] if event[1].startswith("invalidate")]
        self._events[first:] = kept

    def publish_running(self, running: i64) -> None:
        self.running = running
        self.scoreboard.publish(self.number, cells.RUNNING, running)

    def flushed_all(self) -> None:
        self.ask(FlushedAll, [])

    def serve_while_busy(self) -> None:
        execution = self.keyspace.execution
        kept = (execution.reading, execution.writing, execution.touching, execution.client_id)
        ready = self.keyspace.ready.copy()  # nobody is woken until the script has ended
        self.keyspace.ready.clear()
        self.clock_is_stopped, was_stopped = True, self.clock_is_stopped
        self._publish_state()
        running = self.running
        self.turn(0.0)
        self.publish_running(running)
        self.clock_is_stopped = was_stopped
        self.keyspace.ready.extend(ready)
        execution.reading, execution.writing, execution.touching, execution.client_id = kept

    # Internals

    def _reply_inside_script(self) -> None:
        """The script's effects cannot be logged yet, nor can the writes before them be answered."""
        waiting = [connection for connection in self.unsent if len(connection.unlogged)]
        self.unsent = [connection for connection in self.unsent if not len(connection.unlogged)]
        self._send_results_and_replies()
        self.unsent += waiting

    def _send_results_and_replies(self) -> None:
        for connection in self.unsent:
            if isinstance(connection, RelayedConnection) and not connection.running:
                connection.end_batch()
        self.send_results()
        self.send_replies()

    def _withdraw_stop(self, ticket: int) -> bool:
        """A hold has given up on this worker. True if it had yet to stop for that hold."""
        for order in self.orders:
            if isinstance(order, Pause) and order.ticket == ticket:
                self.orders = [each for each in self.orders if each is not order]
                self.answer(ticket)
                return True
        return False

    def _take_in(self, link: Link, handover: Handover) -> None:
        client = client_from(handover.client)
        fd = link.take_descriptor()
        if fd < 0:
            link.send(Closed(client.id))
        else:
            lent = LentConnection(self, client)
            lent.attach(fd, handover.unread)
            lent.on_ready(READABLE)  # one that has left meanwhile must not wait for a key

    def _publish_state(self) -> None:
        state: i64 = cells.BUSY if self.mode & IS_BUSY else cells.READY
        if self.loading:
            state = cells.LOADING
        if state != self._state:
            self._state = state
            self.scoreboard.publish(self.number, cells.STATE, state)

    def _apply_sync_policy(self, key: bytes | None) -> None:
        settings = self.shared.settings
        yields = settings.no_appendfsync_on_rewrite and self._saves_running > 0
        self.syncs_every_turn = settings.appendfsync == "always" and not yields
        self.syncs_in_background = settings.appendfsync != "no" and not yields
        self._published_changes = -1  # a new policy changes what can be evicted

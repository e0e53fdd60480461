"""A worker's host: its dbs, its log, and its side of the links."""

import logging
from collections.abc import Callable
from time import monotonic_ns
from typing import Any, Final, cast, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.client import REDIRECT_TARGET, client_from
from shardkv.engine.context import BUSY as BUSY_MODE
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.dispatch import serve_waiters
from shardkv.engine.shared_state import (
    CONDITIONS,
    LOGS_ARE_THE_DATA,
    PROXY_TOPICS,
    SETTINGS,
    SharedState,
)
from shardkv.ipc import scoreboard as figures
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
    Hosting,
    HungUp,
    Invoke,
    Outcome,
    Recall,
    Release,
    Stage,
    Stop,
    SyncFailed,
    Tell,
    Unloaded,
    Visit,
)
from shardkv.ipc.scoreboard import Board
from shardkv.net.event_loop import Station
from shardkv.net.poller import READABLE
from shardkv.persistence.aof import AppendLog
from shardkv.persistence.aof_room import Shortage
from shardkv.persistence.move_log import MoveLog
from shardkv.protocol.errors import LOG_UNWRITABLE
from shardkv.worker.connections import Guest, Lodger, Visitor

_log: Final = logging.getLogger("shardkv")


@final
class Shard(Station):
    def __init__(
        self, shared: SharedState, placement: list[int], number: i64, board: Board, supervisor: Link
    ) -> None:
        owned = [db for db, worker in enumerate(placement) if worker == number]
        super().__init__(shared, placement, owned, number, board, supervisor)
        self.proxy: Link | None = None
        self.log: AppendLog | None = None
        self.syncs_every_turn = False
        self.syncs_in_background = False
        self._saves_running: i64 = 0
        self.orders: list[Any] = []  # from the supervisor, to be obeyed between commands
        self.staged_files: list[int] = []  # the descriptors that came with those
        self.on_next_change: Callable[[], None] | None = None
        self.obey: Callable[[], None] | None = None
        self.unload: Callable[[int], None] | None = None
        self.shortage = Shortage()
        self.move_log = MoveLog(self.keyspace)
        self.wanting_holds: dict[int, Visitor] = {}  # by ticket; 0 for one that took a hold itself
        self.held_workers: set[int] = set()  # the others in the hold that this one drives
        self.stranded: dict[Lodger, None] = {}  # ready to go back, while there is no proxy
        self.ended_visits: list[tuple[int, list[Any], bytes, bytes]] = []
        self._events: list[tuple[int, str, list[Any]]] = []
        self._proxy_version: i64 = 0
        self._posted_changes: i64 = 0
        self._posted_evictable: i64 = 0
        self._state: i64 = figures.DOWN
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

    def commit(self, note: bytes = b"") -> bool:
        """Append the effects so far to the log. False if they are not there."""
        log = self.log
        journal = self.keyspace.journal
        if log is None or journal.size() == 0:
            return True
        began = time()
        size = journal.size()
        logged = log.append(journal.take_pieces(), self.syncs_every_turn or len(note) > 0, note)
        self.slowness.add_spike(b"aof-write", time() - began)
        if len(log.failure):
            if not logged:
                self._deal_with_failure(log, size)
            self.review_log()
        return logged

    def _deal_with_failure(self, log: AppendLog, size: int) -> None:
        """Memory has changed and the log has not. An error reply must mean that neither has."""
        if LOGS_ARE_THE_DATA not in self.shared.topic(CONDITIONS):
            return  # nothing is promised of the log yet, so the writes stand
        writers = [cast(Visitor, each) for each in self.unsent if len(each.unlogged)]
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
                    self.nudge()
            elif self.log is not None:
                _log.warning("the log can be written again")
            self.log_failure = failure
            self.board.post(self.number, figures.LOG_FAILING, 1 if failure else 0)
            self.review_conditions()
        self.post_figures()

    def count_save(self, change: i64) -> None:
        self._saves_running += change
        self._apply_sync_policy(None)

    def set_loading(self, loading: bool) -> None:
        self.loading = self.keyspace.moment.loading = loading
        self.review_conditions()
        self.post_figures()

    def post_figures(self) -> None:
        board = self.board
        if self.on_next_change is not None:
            self.on_next_change()
            self.on_next_change = None
        self._posted_changes = self.keyspace.journal.changes
        board.post(self.number, figures.CHANGES, self._posted_changes)
        board.post(self.number, figures.MEMORY, self.keyspace.footprint())
        evictable = self.eviction.evictable()
        if evictable != self._posted_evictable:
            self._posted_evictable = evictable
            board.post(self.number, figures.EVICTABLE, evictable)
        self._post_state()

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or len(self.orders) > 0

    def catch_up(self) -> None:
        super().catch_up()
        wanted = self.board.get(figures.PROXY_VERSION)
        if self._proxy_version < wanted:
            while self.proxy is not None and self._proxy_version < wanted:
                self.wait_for(self.proxy)
            super().catch_up()  # for the requests that came with those changes

    def before_requests(self) -> None:
        if self.keyspace.ready and not self.loading:
            serve_waiters(self)

    def finish_turn(self) -> None:
        if self.holding and self.obey is not None:
            self.obey()  # a script has taken a hold, under which this turn's effects are logged
        self.settle()
        if self.orders and self.obey is not None:
            self.obey()
            self.flush_links()
        if self.running and not self.clock_is_stopped:
            self.post_running(0)

    def settle(self) -> None:
        """Write the log, then the events, and only then the replies."""
        if self.clock_is_stopped:
            self._settle_inside_script()
            return
        self.commit()
        if self.keyspace.moves.size():
            self.move_log.write()
        if self.keyspace.journal.changes != self._posted_changes or self._state == figures.BUSY:
            self.post_figures()
        self._send_outcome_and_replies()

    def send_outcome(self) -> None:
        """Events must be with the proxy before anyone hears that their command has run."""
        if self.audience.tracking:
            self.audience.tracked.broadcast()
        if not self._events and not self.ended_visits:
            return
        outcome = Outcome(monotonic_ns(), self.ended_visits, self._events)
        self.ended_visits = []
        self._events = []
        proxy = self.proxy
        if proxy is not None:
            self.board.post(self.number, figures.LAST_OUTCOME, outcome.sent)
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
        elif isinstance(message, Visit):
            Guest(self, message)
        elif isinstance(message, Handover):
            self._take_in(link, message)
        elif isinstance(message, Changes):
            self._proxy_version = message.version
            for topic, changes in message.changes.items():
                self.shared.apply(topic, None, changes)
        elif isinstance(message, Tell):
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
            self.send_outcome()
        super().answer(ticket, value, error)

    def peer_started(self, peer: int, link: Link) -> None:
        if self.proxy is not None:
            self.read_link(self.proxy)
        if self.proxy is not None:
            self.drop_link(self.proxy)
        self.proxy = link
        self.watch_link(link)
        link.send(Hosting([lodger.client.export() for lodger in self.calls()]))
        for lodger in self.stranded:
            lodger.mark_unsent()
        self.stranded.clear()

    def peer_died(self, link: Link) -> None:
        self.proxy = None
        self._proxy_version = 0
        self.ended_visits = []
        for connection in list(self.connections.values()):
            if isinstance(connection, Guest):
                connection.close()
        for topic in list(self.shared.topics):
            if topic.startswith(PROXY_TOPICS):
                self.shared.apply(topic, None, None)
        # Nobody will drop the watches of the proxy's clients. A lost watch only fails its EXEC.
        living = {lodger.client.watch_token() for lodger in self.connections.values()}
        for db in self.keyspace.owned:
            for token in db.watches.by_token.keys() - living:
                db.watches.drop(token)

    # Host

    def invoke_owner(self, db: int, procedure: str, args: list[Any]) -> Any:
        self.send_outcome()  # this worker's events come before those of the next step
        return self.ask(Forward, [self.placement[db], procedure, args])

    def may_reach(self, db: int) -> bool:
        return self.owns(db) or self.placement[db] in self.held_workers

    def extend_hold(self, client_id: int, db: int, writes: bool) -> None:
        self.ask(ExtendHold, [self.placement[db], writes])
        self.held_workers.add(self.placement[db])
        if not self.holding:
            self.holding = self.connections[client_id].took_hold = True

    def invoke_proxy(self, procedure: str, args: list[Any]) -> Any:
        self.send_outcome()
        value = self.ask(Forward, [PROXY_NUMBER, procedure, args])
        self.clock_is_stopped, was_stopped = True, self.clock_is_stopped
        self.catch_up()
        self.clock_is_stopped = was_stopped
        return value

    def tell(self, db: int, procedure: str, args: list[Any]) -> None:
        if self.owns(db):
            super().tell(db, procedure, args)
        elif self.proxy is not None:
            self.proxy.send(Tell(db, procedure, args))

    def emit(self, procedure: str, args: list[Any]) -> None:
        self.events_emitted += 1
        self._events.append((monotonic_ns(), procedure, args))

    def withdraw_events(self, since: i64) -> None:
        """Invalidations stay, since their readers have been forgotten and must not be missed."""
        first = len(self._events) - (self.events_emitted - since)
        kept = [event for event in self._events[first:] if event[1].startswith("invalidate")]
        self._events[first:] = kept

    def post_running(self, running: i64) -> None:
        self.running = running
        self.board.post(self.number, figures.RUNNING, running)

    def flushed_all(self) -> None:
        self.ask(FlushedAll, [])

    def serve_while_busy(self) -> None:
        moment = self.keyspace.moment
        kept = (moment.reading, moment.writing, moment.touching, moment.client_id)
        ready = self.keyspace.ready.copy()  # nobody is woken until the script has ended
        self.keyspace.ready.clear()
        self.clock_is_stopped, was_stopped = True, self.clock_is_stopped
        self._post_state()
        running = self.running
        self.turn(0.0)
        self.post_running(running)
        self.clock_is_stopped = was_stopped
        self.keyspace.ready.extend(ready)
        moment.reading, moment.writing, moment.touching, moment.client_id = kept

    # Internals

    def _settle_inside_script(self) -> None:
        """The script's effects cannot be logged yet, nor can the writes before them be answered."""
        waiting = [connection for connection in self.unsent if len(connection.unlogged)]
        self.unsent = [connection for connection in self.unsent if not len(connection.unlogged)]
        self._send_outcome_and_replies()
        self.unsent += waiting

    def _send_outcome_and_replies(self) -> None:
        for connection in self.unsent:
            if isinstance(connection, Guest) and not connection.running:
                connection.end_visit()
        self.send_outcome()
        self.send_replies()

    def _withdraw_stop(self, ticket: int) -> bool:
        """A hold has given up on this worker. True if it had yet to stop for that hold."""
        for order in self.orders:
            if isinstance(order, Stop) and order.ticket == ticket:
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
            lodger = Lodger(self, client)
            lodger.attach(fd, handover.unread)
            lodger.on_ready(READABLE)  # one that has left meanwhile must not wait for a key

    def _post_state(self) -> None:
        state: i64 = figures.BUSY if self.mode & BUSY_MODE else figures.READY
        if self.loading:
            state = figures.LOADING
        if state != self._state:
            self._state = state
            self.board.post(self.number, figures.STATE, state)

    def _apply_sync_policy(self, key: bytes | None) -> None:
        settings = self.shared.settings
        yields = settings.no_appendfsync_on_rewrite and self._saves_running > 0
        self.syncs_every_turn = settings.appendfsync == "always" and not yields
        self.syncs_in_background = settings.appendfsync != "no" and not yields
        self._posted_changes = -1  # a new policy changes what can be evicted

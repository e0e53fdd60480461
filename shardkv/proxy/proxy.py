"""The proxy's host: its links to the workers, and the state that it owns."""

from time import monotonic_ns
from typing import Any, Final, cast, final

from mypy_extensions import i64

from shardkv.engine.call import ELSEWHERE
from shardkv.engine.client import Client, client_from
from shardkv.engine.context import PROXY_NUMBER
from shardkv.engine.events.tracked_keys import EVERY_DB
from shardkv.engine.shared_state import PROXY_TOPICS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    BufferChunk,
    Changes,
    Closed,
    Handover,
    LentClients,
    Notify,
    RelayResults,
)
from shardkv.ipc.scoreboard import (
    BUSY,
    DELIVERY_BEHIND,
    LOG_FAILING,
    PROXY_VERSION,
    READY,
    RESULTS_SENT_AT,
    STATE,
    Scoreboard,
)
from shardkv.net.connection import AWAY
from shardkv.net.event_loop import EventLoop
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.connection import ProxyConnection
from shardkv.proxy.event_order import EventOrder
from shardkv.proxy.load_shedding import AbandonedRequests

# By topic, the keys that have changed, each with the value that the workers still have.
Unshared = dict[str, dict[bytes, Any]]

# Events that are no procedures, but must take their place in the order of delivery.
_BATCH_ENDED: Final = "visit ended"
_CAUGHT_UP: Final = "caught up"


@final
class Proxy(EventLoop):
    def __init__(
        self, shared: SharedState, placement: list[int], scoreboard: Scoreboard, supervisor: Link
    ) -> None:
        super().__init__(shared, placement, [], PROXY_NUMBER, scoreboard, supervisor)
        self.workers: list[Link | None] = [None] * scoreboard.workers
        self.abandoned = AbandonedRequests(scoreboard.workers)
        self.on_trial: dict[int, None] = {}  # clients that were admitted so, the oldest first
        self.delivery = EventOrder(self._collect_events, self._run_event, monotonic_ns)
        self._published_behind = False
        scoreboard.set(DELIVERY_BEHIND, 0)  # the last proxy may have died while it was
        self._results_sent_at = [0] * scoreboard.workers
        self._unshared: Unshared = {}  # changed in this turn
        self._unshared_with: list[Unshared] = [{} for _ in self.workers]  # while a link is full

    def new_connection(self, client: Client) -> ProxyConnection:
        connection = ProxyConnection(self, client)
        self.connections[client.id] = connection
        return connection

    def is_stuck(self, worker: i64) -> bool:
        return self.abandoned.should_shed(
            worker, self.shared.settings.maxclients, self.timers.clock()
        )

    def deliver(self) -> None:
        self.delivery.finish()

    def wait_for_events(self, connection: ProxyConnection) -> None:
        """Tell the route once everything that has happened so far has been delivered."""
        self.delivery.add(monotonic_ns(), _CAUGHT_UP, [connection])

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or self.delivery.waiting > 0

    def before_requests(self) -> None:
        self.delivery.begin_turn()
        if self.delivery.waiting:
            self.delivery.advance()

    def finish_turn(self) -> None:
        delivery = self.delivery
        if delivery.waiting:
            delivery.advance()
        if delivery.is_behind != self._published_behind:
            self._published_behind = delivery.is_behind
            self.scoreboard.set(DELIVERY_BEHIND, 1 if delivery.is_behind else 0)
        self.flush_links()  # the workers can start while the replies are written
        self.send_replies()

    # Links

    def handle(self, link: Link, message: Any) -> None:
        if link is self.supervisor:
            super().handle(link, message)
        elif isinstance(message, RelayResults):
            self._results_sent_at[self.workers.index(link)] = message.sent
            for batch in cast(list[Any], message.batches):
                if batch[0]:
                    self.delivery.add(batch[0], _BATCH_ENDED, batch)
                else:
                    self._finish_batch(batch)
            for stamp, procedure, args in cast(list[Any], message.events):
                self.delivery.add(stamp, procedure, args)
        elif isinstance(message, Handover):
            connection = self._known(message.client)
            fd = link.take_descriptor()
            if fd < 0:
                connection.abandon()
            else:
                connection.come_back(fd, message)
        elif isinstance(message, BufferChunk):
            cast(ProxyConnection, self.connections[message.client_id]).take_chunk(message)
        elif isinstance(message, Closed):
            closed = self.connections.get(message.client_id)
            if closed is not None:
                closed.close()
        elif isinstance(message, LentClients):
            for state in message.clients:
                connection = self._known(state)
                connection.worker = self.workers.index(link)
                connection.parked = AWAY
        else:
            self.tell(message.db, message.procedure, message.args)

    def flush_links(self) -> None:
        self._send_changes()
        super().flush_links()

    def answer(self, ticket: int, value: Any = None, error: bytes = b"") -> None:
        self._send_changes()
        super().answer(ticket, value, error)

    def peer_started(self, peer: int, link: Link) -> None:
        old = self.workers[peer]
        if old is not None:
            self.read_link(old)
            self.drop_link(old)
        self._send_changes()
        self.workers[peer] = link
        self._unshared_with[peer] = {}
        self.watch_link(link)
        topics = self.shared.topics
        state = {topic: topics[topic] for topic in topics if topic.startswith(PROXY_TOPICS)}
        link.send(Changes(self.scoreboard.get(PROXY_VERSION), state))

    def peer_died(self, link: Link) -> None:
        worker = self.workers.index(link)
        self.workers[worker] = None
        self.emit("invalidate all", [EVERY_DB])  # what was tracked there is lost
        events = self.delivery.events()
        answered = {args[1][0] for _, procedure, args in events if procedure == _BATCH_ENDED}
        for each in list(self.connections.values()):
            connection = cast(ProxyConnection, each)
            absent = connection.parked in (ELSEWHERE, AWAY) and connection.client.id not in answered
            if absent and connection.worker == worker:
                connection.abandon()

    # Host

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        if not topic.startswith(PROXY_TOPICS):
            super().share(topic, key, value)
            return
        assert key is not None
        before = self._unshared.get(topic)
        if before is None:
            before = self._unshared[topic] = {}
        if key not in before:
            before[key] = self.shared.topic(topic).get(key)
        self.shared.apply(topic, key, value)

    def tell(self, db: int, procedure: str, args: list[Any]) -> None:
        link = self.workers[self.placement[db]]
        if link is not None:
            link.send(Notify(db, procedure, args))

    def emit(self, procedure: str, args: list[Any]) -> None:
        self.events_emitted += 1
        self.delivery.add(monotonic_ns(), procedure, args)

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        connection = self.connections.get(client_id)
        if connection is not None:
            cast(ProxyConnection, connection).push(resp2, resp3)

    def refusal_for(self, db: int) -> bytes:
        worker = self.placement[db]
        state = self.scoreboard.stat(worker, STATE)
        if state == READY:
            return LOG_UNWRITABLE if self.scoreboard.stat(worker, LOG_FAILING) else b""
        return BUSY_SCRIPT if state == BUSY else LOADING

    def _send_changes(self) -> None:
        """Before anyone is told that they were made."""
        if not self._unshared:
            return
        unshared = self._unshared
        self._unshared = {}
        by_topic = self._net_changes(unshared)
        if not by_topic:
            return
        changes = Changes(self.scoreboard.get(PROXY_VERSION) + 1, by_topic)
        for worker, link in enumerate(self.workers):
            if link is not None and (link.is_clogged or self._unshared_with[worker]):
                self._hold_back(unshared, self._unshared_with[worker])
            elif link is not None:
                link.send(changes)
        self.scoreboard.set(PROXY_VERSION, changes.version)

    def _net_changes(self, unshared: Unshared) -> dict[str, dict[bytes, Any]]:
        by_topic: dict[str, dict[bytes, Any]] = {}
        for topic, before in unshared.items():
            now = self.shared.topic(topic)
            changed = {key: now.get(key) for key, value in before.items() if now.get(key) != value}
            if changed:
                by_topic[topic] = changed
        return by_topic

    def _hold_back(self, unshared: Unshared, held: Unshared) -> None:
        """Keep only the net change for a worker that does not read, so that nothing piles up."""
        for topic, before in unshared.items():
            now = self.shared.topic(topic)
            known = held.setdefault(topic, {})
            for key, value in before.items():
                if known.setdefault(key, value) == now.get(key):
                    del known[key]

    def link_has_room(self, link: Link) -> None:
        if link is not self.supervisor:
            worker = self.workers.index(link)
            held = self._unshared_with[worker]
            if held:
                self._unshared_with[worker] = {}
                link.send(Changes(self.scoreboard.get(PROXY_VERSION), self._net_changes(held)))

    def _collect_events(self) -> None:
        for worker, link in enumerate(self.workers):
            has_news = (
                self.scoreboard.stat(worker, RESULTS_SENT_AT) != self._results_sent_at[worker]
            )
            if link is not None and has_news:
                self.read_link(link)

    def _run_event(self, procedure: str, args: list[Any]) -> None:
        if procedure == _BATCH_ENDED:
            self._finish_batch(args)
        elif procedure == _CAUGHT_UP:
            cast(ProxyConnection, args[0]).events_are_delivered()
        else:
            self.run_procedure(procedure, args)

    def _known(self, state: list[Any]) -> ProxyConnection:
        known = self.connections.get(state[0])
        return (
            self.new_connection(client_from(state))
            if known is None
            else cast(ProxyConnection, known)
        )

    def _finish_batch(self, batch: list[Any]) -> None:
        _, state, replies, unread = batch
        connection = self._known(state)
        try:
            connection.finish_batch(state, replies, unread)
        except Exception:
            connection.fail()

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
    Baggage,
    Changes,
    Closed,
    Handover,
    Hosting,
    Outcome,
    Tell,
)
from shardkv.ipc.scoreboard import (
    BUSY,
    DELIVERY_BEHIND,
    LAST_OUTCOME,
    LOG_FAILING,
    PROXY_VERSION,
    READY,
    STATE,
    Board,
)
from shardkv.net.connection import AWAY
from shardkv.net.event_loop import Station
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.connection import Route
from shardkv.proxy.event_order import Delivery
from shardkv.proxy.load_shedding import Deserters

# By topic, the keys that have changed, each with the value that the workers still have.
Unshared = dict[str, dict[bytes, Any]]

# Events that are no procedures, but must take their place in the order of delivery.
_VISIT_ENDED: Final = "visit ended"
_CAUGHT_UP: Final = "caught up"


@final
class Router(Station):
    def __init__(
        self, shared: SharedState, placement: list[int], board: Board, supervisor: Link
    ) -> None:
        super().__init__(shared, placement, [], PROXY_NUMBER, board, supervisor)
        self.workers: list[Link | None] = [None] * board.workers
        self.deserters = Deserters(board.workers)
        self.on_trial: dict[int, None] = {}  # clients that were admitted so, the oldest first
        self.delivery = Delivery(self._collect_events, self._run_event, monotonic_ns)
        self._posted_behind = False
        board.set(DELIVERY_BEHIND, 0)  # the last proxy may have died while it was
        self._last_outcomes = [0] * board.workers
        self._unshared: Unshared = {}  # changed in this turn
        self._unshared_with: list[Unshared] = [{} for _ in self.workers]  # while a link is full

    def route(self, client: Client) -> Route:
        route = Route(self, client)
        self.connections[client.id] = route
        return route

    def is_stuck(self, worker: i64) -> bool:
        return self.deserters.crowd(worker, self.shared.settings.maxclients, self.timers.clock())

    def deliver(self) -> None:
        self.delivery.finish()

    def wait_for_events(self, route: Route) -> None:
        """Tell the route once everything that has happened so far has been delivered."""
        self.delivery.add(monotonic_ns(), _CAUGHT_UP, [route])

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
        if delivery.is_behind != self._posted_behind:
            self._posted_behind = delivery.is_behind
            self.board.set(DELIVERY_BEHIND, 1 if delivery.is_behind else 0)
        self.flush_links()  # the workers can start while the replies are written
        self.send_replies()

    # Links

    def handle(self, link: Link, message: Any) -> None:
        if link is self.supervisor:
            super().handle(link, message)
        elif isinstance(message, Outcome):
            self._last_outcomes[self.workers.index(link)] = message.sent
            for visit in cast(list[Any], message.visits):
                if visit[0]:
                    self.delivery.add(visit[0], _VISIT_ENDED, visit)
                else:
                    self._finish_visit(visit)
            for stamp, procedure, args in cast(list[Any], message.events):
                self.delivery.add(stamp, procedure, args)
        elif isinstance(message, Handover):
            route = self._known(message.client)
            fd = link.take_descriptor()
            if fd < 0:
                route.abandon()
            else:
                route.come_back(fd, message)
        elif isinstance(message, Baggage):
            cast(Route, self.connections[message.client_id]).take_baggage(message)
        elif isinstance(message, Closed):
            closed = self.connections.get(message.client_id)
            if closed is not None:
                closed.close()
        elif isinstance(message, Hosting):
            for state in message.clients:
                route = self._known(state)
                route.worker = self.workers.index(link)
                route.parked = AWAY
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
        link.send(Changes(self.board.get(PROXY_VERSION), state))

    def peer_died(self, link: Link) -> None:
        worker = self.workers.index(link)
        self.workers[worker] = None
        self.emit("invalidate all", [EVERY_DB])  # what was tracked there is lost
        events = self.delivery.events()
        answered = {args[1][0] for _, procedure, args in events if procedure == _VISIT_ENDED}
        for connection in list(self.connections.values()):
            route = cast(Route, connection)
            absent = route.parked in (ELSEWHERE, AWAY) and route.client.id not in answered
            if absent and route.worker == worker:
                route.abandon()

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
            link.send(Tell(db, procedure, args))

    def emit(self, procedure: str, args: list[Any]) -> None:
        self.events_emitted += 1
        self.delivery.add(monotonic_ns(), procedure, args)

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        route = self.connections.get(client_id)
        if route is not None:
            cast(Route, route).push(resp2, resp3)

    def refusal_for(self, db: int) -> bytes:
        worker = self.placement[db]
        state = self.board.figure(worker, STATE)
        if state == READY:
            return LOG_UNWRITABLE if self.board.figure(worker, LOG_FAILING) else b""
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
        changes = Changes(self.board.get(PROXY_VERSION) + 1, by_topic)
        for worker, link in enumerate(self.workers):
            if link is not None and (link.is_clogged or self._unshared_with[worker]):
                self._hold_back(unshared, self._unshared_with[worker])
            elif link is not None:
                link.send(changes)
        self.board.set(PROXY_VERSION, changes.version)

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
                link.send(Changes(self.board.get(PROXY_VERSION), self._net_changes(held)))

    def _collect_events(self) -> None:
        for worker, link in enumerate(self.workers):
            has_news = self.board.figure(worker, LAST_OUTCOME) != self._last_outcomes[worker]
            if link is not None and has_news:
                self.read_link(link)

    def _run_event(self, procedure: str, args: list[Any]) -> None:
        if procedure == _VISIT_ENDED:
            self._finish_visit(args)
        elif procedure == _CAUGHT_UP:
            cast(Route, args[0]).events_are_delivered()
        else:
            self.run_procedure(procedure, args)

    def _known(self, state: list[Any]) -> Route:
        known = self.connections.get(state[0])
        return self.route(client_from(state)) if known is None else cast(Route, known)

    def _finish_visit(self, visit: list[Any]) -> None:
        _, state, replies, unread = visit
        route = self._known(state)
        try:
            route.finish_visit(state, replies, unread)
        except Exception:
            route.fail()

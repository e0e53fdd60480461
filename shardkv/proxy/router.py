"""The proxy's host: its links to the workers, the order of pushes, and the state that it owns."""

from time import monotonic_ns
from typing import Any, cast, final

from mypy_extensions import i64

from shardkv.commands.call import ELSEWHERE
from shardkv.commands.client import Client, client_from
from shardkv.commands.host import PROXY_NUMBER
from shardkv.commands.pushes.tracked_keys import EVERY_DB
from shardkv.commands.shared import PROXY_TOPICS, SharedState
from shardkv.net.board import BUSY, LAST_OUTCOME, LOG_FAILING, PROXY_VERSION, READY, STATE, Board
from shardkv.net.connection import AWAY
from shardkv.net.link import Link
from shardkv.net.messages import (
    Baggage,
    Changes,
    Closed,
    Handover,
    Hosting,
    Outcome,
    Tell,
)
from shardkv.net.station import Station
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.deserters import Deserters
from shardkv.proxy.route import Route


@final
class Router(Station):
    def __init__(
        self, shared: SharedState, placement: list[int], board: Board, supervisor: Link
    ) -> None:
        super().__init__(shared, placement, [], PROXY_NUMBER, board, supervisor)
        self.workers: list[Link | None] = [None] * board.workers
        self.deserters = Deserters(board.workers)
        # Stamp, then a procedure and its arguments, or "" and the end of a visit.
        self.undelivered: list[tuple[int, str, list[Any]]] = []
        self._drained = False  # in this turn, since the clients were read
        self._delivering = False
        self._last_outcomes = [0] * board.workers
        self._unshared: dict[str, dict[bytes, Any]] = {}  # changed keys, with what workers have

    def route(self, client: Client) -> Route:
        route = Route(self, client)
        self.connections[client.id] = route
        return route

    def is_stuck(self, worker: i64) -> bool:
        maxclients = self.shared.settings.maxclients
        return self.deserters.crowd(worker, maxclients, self.keyspace.moment.now)

    def deliver(self) -> None:
        """Deliver events in the order of their stamps, as far as no earlier one can still come."""
        if self._delivering or (self._drained and not self.undelivered):
            return
        self._drained = self._delivering = True
        horizon = monotonic_ns()
        for worker, link in enumerate(self.workers):
            has_news = self.board.figure(worker, LAST_OUTCOME) != self._last_outcomes[worker]
            if link is not None and has_news:
                self.read_link(link)
        pending = self.undelivered
        self.undelivered = []
        pending.sort(key=_stamp_of)
        for item in pending:
            stamp, procedure, args = item
            if stamp > horizon:
                self.undelivered.append(item)
            elif procedure:
                self.run_procedure(procedure, args)
            else:
                self._finish_visit(args)
        self._delivering = False

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or len(self.undelivered) > 0

    def before_requests(self) -> None:
        self._drained = False
        if self.undelivered:
            self.deliver()

    def finish_turn(self) -> None:
        if self.undelivered:
            self.deliver()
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
                    self.undelivered.append((visit[0], "", visit))
                else:
                    self._finish_visit(visit)
            for stamp, procedure, args in cast(list[Any], message.events):
                self.undelivered.append((stamp, procedure, args))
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
        self.watch_link(link)
        topics = self.shared.topics
        state = {topic: topics[topic] for topic in topics if topic.startswith(PROXY_TOPICS)}
        link.send(Changes(self.board.get(PROXY_VERSION), state))

    def peer_died(self, link: Link) -> None:
        worker = self.workers.index(link)
        self.workers[worker] = None
        self.emit("invalidate all", [EVERY_DB])  # what was tracked there is lost
        answered = {args[1][0] for _, procedure, args in self.undelivered if not procedure}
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
        self.undelivered.append((monotonic_ns(), procedure, args))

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
        by_topic: dict[str, dict[bytes, Any]] = {}
        for topic, before in self._unshared.items():
            now = self.shared.topic(topic)
            changed = {key: now.get(key) for key, value in before.items() if now.get(key) != value}
            if changed:
                by_topic[topic] = changed
        self._unshared = {}
        if by_topic:
            changes = Changes(self.board.get(PROXY_VERSION) + 1, by_topic)
            for link in self.workers:
                if link is not None:
                    link.send(changes)
            self.board.set(PROXY_VERSION, changes.version)

    def _known(self, state: list[Any]) -> Route:
        known = self.connections.get(state[0])
        return self.route(client_from(state)) if known is None else cast(Route, known)

    def _finish_visit(self, visit: list[Any]) -> None:
        _, state, replies, unread = visit
        self._known(state).finish_visit(state, replies, unread)


def _stamp_of(item: tuple[int, str, list[Any]]) -> int:
    return item[0]

"""The proxy's host: it relays or lends each client to the worker of its db."""

from time import monotonic_ns
from typing import Any, Final, cast, final

from mypy_extensions import i64

from shardkv.commands.call import ELSEWHERE
from shardkv.commands.client import PINNED, Client, client_from
from shardkv.commands.client_options import end_request
from shardkv.commands.command import BLOCKING
from shardkv.commands.dispatch import reject
from shardkv.commands.host import PROXY_NUMBER
from shardkv.commands.pushes.tracked_keys import EVERY_DB
from shardkv.commands.shared import PROXY_TOPICS, SharedState
from shardkv.net.board import BUSY, LAST_OUTCOME, LOG_FAILING, PROXY_VERSION, READY, STATE, Board
from shardkv.net.connection import AWAY, FREE, LEAVING, READ_AHEAD, Connection
from shardkv.net.link import Link
from shardkv.net.messages import (
    Baggage,
    Changes,
    Closed,
    Handover,
    Hosting,
    HungUp,
    Outcome,
    Recall,
    Tell,
    Visit,
)
from shardkv.net.station import Station
from shardkv.protocol.errors import BUSY_SCRIPT, LOADING, LOG_UNWRITABLE
from shardkv.proxy.deserters import NOT_ANSWERING, Deserters

_BATCH_INPUT: Final = 16384
_LARGE_INPUT: Final = 131072
# Batches in a row to one worker, after which it gets the socket. A hopper needs ever more.
_FIRST_SETTLING: Final = 3
_LAST_SETTLING: Final = 192
_NOWHERE: Final = -1


@final
class Route(Connection):
    """The proxy keeps one for every client, also while a worker has the socket."""

    def __init__(self, router: "Router", client: Client) -> None:
        super().__init__(router, client)
        self.router = router
        self.worker: i64 = _NOWHERE  # that has its batch or its socket, or had the last batch
        self.held_pushes: list[tuple[bytes, bytes]] = []
        self._held_size: i64 = 0
        self._arrived_output: list[bytes] = []
        self._got_a_push = False
        self._streak: i64 = 0
        self._settling: i64 = _FIRST_SETTLING

    def advance(self) -> None:
        if self.client.mode & PINNED:
            self.router.deliver()  # what was acknowledged before a request precedes its reply
        super().advance()

    def review(self) -> None:
        if self.client.mode & PINNED and self.router.undelivered:
            self.router.deliver()

    def divert(self, verdict: i64) -> None:
        if verdict != ELSEWHERE:
            super().divert(verdict)
            return
        client = self.client
        client.chose_db = True
        worker: i64 = self.router.placement[client.db]
        link = self.router.workers[worker]
        if link is None or (self.router.deserters.count and self.router.is_stuck(worker)):
            reject(self, LOADING if link is None else NOT_ANSWERING)
            end_request(self)
            return
        self._streak = self._streak + 1 if worker == self.worker else i64(1)
        self.worker = worker
        # Relaying widens the gap between WATCH and EXEC, in which another client's write aborts it.
        watches = self._settling == _FIRST_SETTLING and self.command.name == b"watch"
        settled = watches or self._streak >= self._settling
        if (settled or self.command.flags & BLOCKING) and self._may_be_lent() and self._fits(link):
            self.again = True
            self.parked = LEAVING
        else:
            more = self.parser.take_unread(_BATCH_INPUT)
            link.send(Visit(client.export(), self.name, self.args, more))
            self.parked = ELSEWHERE
            if self.hung_up:
                self._tell_worker_of_hang_up()

    def input_ran_out(self) -> None:
        super().input_ran_out()
        if self.parser.held_size() > _LARGE_INPUT and self._may_be_lent() and not self.hung_up:
            worker: i64 = self.router.placement[self.client.db]
            if self.router.workers[worker] is not None:
                self.worker = worker
                self.parked = LEAVING

    def is_waiting(self) -> bool:
        return self.parked == ELSEWHERE and self.command.flags & BLOCKING != 0

    def hang_up(self) -> None:
        super().hang_up()
        self._tell_worker_of_hang_up()

    def flush(self) -> None:
        super().flush()
        if self.parked == LEAVING and not self.closed:
            link = self.router.workers[self.worker]
            if link is None or self.is_backed_up():
                self.resume()
            else:
                self.hand_over(link)

    def forget(self) -> None:
        # A batch in flight may yet change what has to be undone.
        if self.parked == ELSEWHERE:
            self._tell_worker_of_hang_up()
        else:
            super().forget()

    def take_baggage(self, baggage: Baggage) -> None:
        if baggage.unread:
            self.parser.feed(baggage.unread)
        if baggage.unsent:
            self._arrived_output.append(baggage.unsent)

    def finish_visit(self, state: list[Any], replies: bytes, unread: bytes) -> None:
        self.client.restore(state)
        self.parked = FREE
        if self.router.deserters.count:
            self.router.deserters.discard(self.worker, self.client.id)
        if self.closed:
            self.forget()
            return
        self.reply.resp3 = self.client.resp3
        self._release_output()
        self.reply.raw(replies)
        if unread:
            self.parser.prepend(unread)
        self._release_pushes()
        self.resume()

    def come_back(self, fd: int, handover: Handover) -> None:
        self.client.restore(handover.client)
        self._streak = 0
        self._settling = min(self._settling * 4, i64(_LAST_SETTLING))
        self.attach(fd, handover.unread)
        self._release_output()
        self._release_pushes()
        self.wake()

    def abandon(self) -> None:
        """Its socket or its batch has gone with a worker, so nobody knows what was done."""
        self.parked = FREE
        self.router.deserters.discard(self.worker, self.client.id)
        if self.wire is None:
            self.close()
        else:
            self.dismiss()

    def push(self, resp2: bytes, resp3: bytes) -> None:
        if self.closed or self.dismissed:
            return
        link = self.router.workers[self.worker] if self.parked == AWAY else None
        if link is not None and not self.held_pushes:
            link.send(Recall(self.client.id))
        if self.parked == AWAY or (self.parked == ELSEWHERE and self._replies_come_first()):
            self._hold_push(resp2, resp3)
        else:
            if not self._got_a_push and self.wire is not None:
                self._got_a_push = True
                self.wire.shorten_kernel_queue()
            self.reply.raw(resp3 if self.client.resp3 else resp2)
            self.mark_unsent()

    def _replies_come_first(self) -> bool:
        """The batch may make it a listener, or span processes, whose events outrun its end."""
        return not self.client.mode & PINNED or self.command.reach is not None

    def _hold_push(self, resp2: bytes, resp3: bytes) -> None:
        self.held_pushes.append((resp2, resp3))
        self._held_size += len(resp3)
        hard_limit = self.router.shared.settings.client_output_buffer_limit["pubsub"][0]
        if 0 < hard_limit <= int(self._held_size):
            self.held_pushes = []
            self.drop_for_output()
            self.dismiss()

    def _may_be_lent(self) -> bool:
        return self.parser.trusted and not self.client.mode & PINNED and not self.is_backed_up()

    def _fits(self, link: Link) -> bool:
        """Much input is dear to move, and nobody watches a socket that is stuck in a link."""
        return self.parser.unread_size() <= 2 * READ_AHEAD and not link.is_clogged

    def _release_output(self) -> None:
        if self._arrived_output:
            backlog = self.backlog()
            for piece in self._arrived_output:
                backlog.add(piece)
            self._arrived_output = []

    def _release_pushes(self) -> None:
        if self.held_pushes:
            for resp2, resp3 in self.held_pushes:
                self.reply.raw(resp3 if self.client.resp3 else resp2)
            self.held_pushes = []
            self._held_size = 0
            self.mark_unsent()

    def _tell_worker_of_hang_up(self) -> None:
        link = self.router.workers[self.worker] if self.parked == ELSEWHERE else None
        if link is not None:
            link.send(HungUp(self.client.id))
            self.router.deserters.add(self.worker, self.client.id, self.router.keyspace.moment.now)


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

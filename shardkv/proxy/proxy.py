"""The proxy's event loop: it takes in what the workers send, and delivers events."""

from collections.abc import Callable, Sequence
from time import monotonic_ns
from typing import Any, cast, final

from mypy_extensions import i64

from shardkv.engine.client import Client, ClientState, client_from
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.events.tracked_keys import EVERY_DB
from shardkv.engine.procedures import INVALIDATE_ALL
from shardkv.engine.scheduler import Usage
from shardkv.engine.shared_state import SharedState
from shardkv.engine.surroundings import Surroundings
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    FETCH_PUSHES,
    BufferChunk,
    Closed,
    Handover,
    LentClients,
    Listen,
    RelayResults,
    StopListening,
)
from shardkv.ipc.scoreboard import DELIVERY_BEHIND, RESULTS_SENT_AT, Scoreboard
from shardkv.net.client_socket import adopt
from shardkv.net.connection_state import LENT, RELAYED
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.event_loop import EventLoop
from shardkv.net.links import Links
from shardkv.net.poller import Poller
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.proxy.connection import ProxyConnection
from shardkv.proxy.event_order import BATCH_ENDED, CAUGHT_UP, EventOrder
from shardkv.proxy.replicated_messages import MessageFeed, deliver
from shardkv.proxy.topics import ProxyTopics
from shardkv.proxy.worker_links import WorkerLinks


@final
class Proxy(EventLoop):
    def __init__(
        self, shared: SharedState, placement: list[int], scoreboard: Scoreboard, supervisor: Link
    ) -> None:
        poller = Poller()
        links = Links(poller, supervisor, self.on_message, self.peer_died)
        parts = Surroundings(shared)
        parts.peers = self._workers = WorkerLinks(placement, scoreboard)
        parts.supervisor = self._topics = ProxyTopics(parts, links, self._workers)
        parts.events = self._events = EventOrder(
            self._collect, self._run_event, self._usage_of, monotonic_ns
        )
        parts.clients = connections = ConnectionTable(shared, poller, self._topics, scoreboard)
        self._published_behind: i64 = 0
        replicator = ReplicatorLink(PROXY_NUMBER, links, scoreboard)
        parts.replicas = self._message_feed = MessageFeed(replicator)
        replicator.on_message = lambda message: deliver(self.context, message)
        self.change_listeners: Callable[[Any], None] = lambda message: None
        scoreboard.set(DELIVERY_BEHIND, 0)  # The last proxy may have died while it was behind.
        super().__init__(
            ServerContext(parts, [], PROXY_NUMBER), connections, links, self._workers, replicator
        )

    def new_connection(self, client: Client) -> ProxyConnection:
        return ProxyConnection(self.context, self.connections, client, self._workers, self._events)

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or self._events.waiting > 0

    def catch_up(self) -> None:
        super().catch_up()
        self._forget_closed_clients()

    def before_requests(self) -> None:
        self._events.begin_turn(self.connections.scheduler.is_alone(self.context.instant))
        self._events.advance_all()

    def finish_turn(self) -> None:
        events = self._events
        events.advance_all()
        if events.behind != self._published_behind:
            self._published_behind = events.behind
            self.scoreboard.set(DELIVERY_BEHIND, events.behind)
        if self._message_feed.unsent:
            self._message_feed.send()
        self.flush_links()  # The workers can start while the replies are written.
        self.send_replies()

    def flush_links(self) -> None:
        self._topics.send_changes()
        self.links.flush()
        if self._topics.send_held_back():
            self.links.flush()

    # Messages

    def answer(
        self, ticket: int, value: Any = None, error: bytes = b"", events: Sequence[Any] = ()
    ) -> None:
        self._topics.send_changes()
        super().answer(ticket, value, error, events)

    def handle_supervisor(self, message: Any) -> None:
        self._forget_closed_clients()  # It may be asking who is connected.
        if isinstance(message, Listen | StopListening):
            self.change_listeners(message)
        else:
            super().handle_supervisor(message)

    def handle_peer(self, link: Link, message: Any) -> None:
        if isinstance(message, RelayResults):
            self._take_results(link, message)
        elif isinstance(message, Handover):
            connection = self._known(message.client)
            fd = link.take_descriptor()
            if fd < 0:
                connection.abandon()
            else:
                connection.come_back(adopt(fd), message)
        elif isinstance(message, BufferChunk):
            cast(ProxyConnection, self.connections.by_id[message.client_id]).take_chunk(message)
        elif isinstance(message, Closed):
            self._forget(message.client_id)
        elif isinstance(message, LentClients):
            for state in message.clients:
                self._known(state).is_found_at(self._workers.links.index(link))
        else:
            self._workers.notify(message.db, message.procedure, message.args)

    def peer_started(self, peer: int, link: Link) -> None:
        self._workers.make_room_for(peer)
        old = self._workers.links[peer]
        if old is not None:
            self.links.retire(old)
        self._topics.send_changes()
        self._workers.attach(peer, link)
        self.links.watch(link)
        self._topics.send_all(link)

    def peer_died(self, link: Link) -> None:
        worker = self._workers.links.index(link)
        self._workers.links[worker] = None
        for namespace in self.context.namespaces.live.values():
            if any(self._workers.placement[db] == worker for db in namespace.dbs.all()):
                self._events.emit(
                    INVALIDATE_ALL, namespace.id, EVERY_DB
                )  # What it tracked is lost.
        answered = {each.args[1] for each in self._events.queued() if each.procedure == BATCH_ENDED}
        for each in list(self.connections.by_id.values()):
            connection = cast(ProxyConnection, each)
            is_away = connection.state in (RELAYED, LENT) and connection.client.id not in answered
            if is_away and connection.worker == worker:
                connection.abandon()

    # Internals

    def _forget_closed_clients(self) -> None:
        for client_id in self.scoreboard.closed_clients.take(len(self._workers.links)):
            self._forget(client_id)

    def _forget(self, client_id: int) -> None:
        """A worker has closed the socket."""
        connection = self.connections.by_id.get(client_id)
        if connection is not None:
            cast(ProxyConnection, connection).close()

    def _take_results(self, link: Link, results: RelayResults) -> None:
        self._workers.results_sent_at[self._workers.links.index(link)] = results.sent
        for batch in cast(list[Any], results.batches):
            if batch[0]:
                client = self._known(batch[1]).client
                ended: Any = (client.tenant, client.id, batch)
                self._events.add_stamped(batch[0], BATCH_ENDED, ended, client.db)
            else:
                self._finish_batch(batch)
        for event in cast(list[list[Any]], results.events):
            self._events.add_stamped(event[0], event[1], event[2], event[3])

    def _collect(self) -> None:
        """Read every link on which the scoreboard shows that results have been sent."""
        for worker, link in enumerate(self._workers.links):
            sent_at = self.scoreboard.stat(worker, RESULTS_SENT_AT)
            if link is not None and sent_at != self._workers.results_sent_at[worker]:
                self.links.read(link)

    def _run_event(self, name: str, args: Any) -> None:
        if name == BATCH_ENDED:
            self._finish_batch(args[2])
        elif name == CAUGHT_UP:
            cast(ProxyConnection, args[1]).events_are_delivered()
        elif name == FETCH_PUSHES:
            connection = self.connections.by_id.get(args[1])
            if connection is not None:
                cast(ProxyConnection, connection).answer_fetch()
        else:
            self.run_procedure(name, args)

    def _usage_of(self, tenant: int) -> Usage:
        return self.context.namespaces.of(tenant).usage

    def _known(self, state: ClientState) -> ProxyConnection:
        known = self.connections.by_id.get(state[0])
        if known is None:
            return self.new_connection(client_from(state))
        return cast(ProxyConnection, known)

    def _finish_batch(self, batch: list[Any]) -> None:
        _, state, replies, unread = batch
        connection = self._known(state)
        try:
            connection.finish_batch(state, replies, unread)
        except Exception:
            connection.fail()

"""A worker's event loop: it takes in clients from the proxy, and ends each turn with the log."""

from collections.abc import Callable
from typing import Any, cast, final

from mypy_extensions import i64

from shardkv.engine.client import Client, client_from
from shardkv.engine.context import ServerContext
from shardkv.engine.dispatch import serve_waiters
from shardkv.engine.shared_state import SharedState
from shardkv.engine.surroundings import Surroundings
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    Answer,
    Attach,
    Change,
    Changes,
    Closed,
    DirectStep,
    FetchedPushes,
    Handover,
    HungUp,
    Invoke,
    LentClients,
    LinkWorkers,
    Notify,
    Pause,
    PushesHeld,
    ReceiveDbs,
    RelayBatch,
    Release,
    SendDbs,
    Stage,
    Step,
    WriteSnapshot,
)
from shardkv.ipc.scoreboard import Scoreboard
from shardkv.net.client_socket import adopt
from shardkv.net.connection_state import LEAVING
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.event_loop import EventLoop
from shardkv.net.links import Links
from shardkv.net.poller import Poller
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.net.supervisor_link import SupervisorLink
from shardkv.worker.connections import (
    ConnectionParts,
    LentConnection,
    RelayedConnection,
    WorkerConnection,
)
from shardkv.worker.control_queue import ControlQueue
from shardkv.worker.log_writer import LogWriter
from shardkv.worker.outbound import SocketOutbound
from shardkv.worker.peers import WorkerPeers
from shardkv.worker.proxy_link import ProxyLink
from shardkv.worker.replica_waits import ReplicaWaits
from shardkv.worker.replication import WorkerReplication
from shardkv.worker.status import WorkerStatus


@final
class WorkerSupervisorLink(SupervisorLink):
    """A CONFIG SET in a transaction may turn on a db that the next queued command writes to."""

    def __init__(self, surroundings: Surroundings, links: Links, scoreboard: Scoreboard) -> None:
        super().__init__(surroundings, links, scoreboard)
        self.after_command: Callable[[], None] = lambda: None

    def run_command(self, client: Client, name: bytes, args: list[bytes]) -> bytes:
        encoded = super().run_command(client, name, args)
        self.after_command()
        return encoded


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
        poller = Poller()
        links = Links(poller, supervisor, self.on_message, self.peer_died)
        parts = Surroundings(shared)
        parts.supervisor = supervisor_link = WorkerSupervisorLink(parts, links, scoreboard)
        parts.clients = connections = ConnectionTable(shared, poller, supervisor_link, scoreboard)
        parts.events = self._proxy = ProxyLink(shared, number, links, scoreboard)
        parts.peers = self.peers = WorkerPeers(
            shared, number, placement, scoreboard, connections, self._proxy, parts.execution
        )
        replicator = ReplicatorLink(number, links, scoreboard)
        parts.replicas = self._waits = ReplicaWaits(replicator, supervisor_link)
        parts.outbound = SocketOutbound(parts.timers)
        parts.serve_while_busy = self._turn_inside_script
        parts.publish_stats = lambda: self.status.publish()
        parts.dbs_added = lambda dbs: self.log_writer.add_dbs(dbs, shared.settings.unlogged_dbs())
        parts.dbs_moved = lambda *changes: self.follow_placement(*changes)
        self.follow_placement: Callable[..., None] = lambda *changes: None
        self._notices: list[Notify] = []  # For dbs that are frozen.
        owned = [db for db, worker in enumerate(placement) if worker == number]
        context = ServerContext(parts, owned, number)
        self.status: WorkerStatus = WorkerStatus(context, scoreboard)
        self.log_writer: LogWriter = LogWriter(context, connections, self.status, self.wake)
        supervisor_link.after_command = self.log_writer.let_dbs_join
        self.control = ControlQueue()
        self._parts = ConnectionParts(
            context, connections, self._proxy, self.peers, self.log_writer
        )
        self.replication = WorkerReplication(self._parts, replicator, self._waits)
        self.log_writer.before_unload.append(self.replication.stop)
        super().__init__(context, connections, links, self.peers, replicator)

    # The turn

    def has_work(self) -> bool:
        return super().has_work() or len(self.control.messages) > 0

    def catch_up(self) -> None:
        self.supervisor.catch_up()
        if self._proxy.catch_up():
            self.supervisor.catch_up()  # Requests may have come with those changes.

    def before_requests(self) -> None:
        if self.peers.direct.steps:
            self.peers.direct.serve(self._take_direct_step)
        if self.context.keyspace.ready:
            serve_waiters(self.context)

    def finish_turn(self) -> None:
        if self.peers.holding:
            self.control.handle()  # A script has taken a hold, which must log this turn's effects.
        self.commit_and_reply()
        if self.control.messages:
            self.control.handle()
            self.flush_links()
        if self.peers.running and not self.context.keyspace.execution.is_suspended:
            self.peers.publish_running(0)

    def commit_and_reply(self) -> None:
        """Write the log, then the events, and only then the replies."""
        if self.context.keyspace.execution.is_suspended:
            # A script's effects cannot be logged yet, so the writes before them cannot be answered.
            writers = self.connections.withhold_writers()
            self.send_results_and_replies()
            self.connections.unsent += writers
        else:
            has_waits = len(self._waits.unsent) > 0
            if has_waits:
                self.replicator.cork()
            self.log_writer.commit()
            if self.replication.feeds.has_ended:
                self.replication.feeds.remove_ended()
            if has_waits:
                self._waits.send_requests()
                self.replicator.uncork()
            self.status.publish_if_changed()
            self.send_results_and_replies()

    def send_results_and_replies(self) -> None:
        for connection in self.connections.unsent:
            if isinstance(connection, RelayedConnection) and not connection.running:
                connection.end_batch()
        self._proxy.send_results()
        self.send_replies()

    # Messages

    def handle_supervisor(self, message: Any) -> None:
        if isinstance(message, Answer):
            self._proxy.adopt(message.events)
        if isinstance(message, Answer | Change | Invoke | Attach):
            super().handle_supervisor(message)
        elif isinstance(message, Step):
            self._take_step(message)
        elif isinstance(message, LinkWorkers):
            self.peers.direct.accept(self.supervisor.link.take_descriptor())
        elif isinstance(message, Release) and self.control.take_pauses(message.pause):
            self.answer(message.pause)  # The hold has given up before this worker could pause.
        else:
            if isinstance(message, Stage | SendDbs | ReceiveDbs) or (
                isinstance(message, WriteSnapshot) and not message.path
            ):
                self.control.add_descriptor(self.supervisor.link.take_descriptor())
            elif isinstance(message, Pause):
                # Workers with long turns would never be ready for a hold at the same time.
                self.connections.scheduler.expect_company(self.context.instant)
            self.control.messages.append(message)

    def handle_peer(self, link: Link, message: Any) -> None:
        if isinstance(message, RelayBatch):
            RelayedConnection(self._parts, message)
        elif isinstance(message, Handover):
            self._take_in(link, message)
        elif isinstance(message, Changes):
            self._proxy.apply(message)
        elif isinstance(message, Notify):
            self._take_notice(message)
        elif message.client_id in self.connections.by_id:
            connection = cast(WorkerConnection, self.connections.by_id[message.client_id])
            if isinstance(message, HungUp):
                connection.hang_up()
            elif isinstance(message, PushesHeld):
                connection.hear_of_pushes(message.recalls)
            elif isinstance(message, FetchedPushes):
                cast(LentConnection, connection).take_pushes(message)

    def peer_started(self, peer: int, link: Link) -> None:
        self._proxy.attach(link)
        lent: list[WorkerConnection] = self.connections.calls()
        link.send(LentClients([connection.client.export() for connection in lent]))
        for each in self.connections.by_id.values():
            if each.state == LEAVING:  # It was ready to go back while there was no proxy.
                cast(WorkerConnection, each).mark_unsent()

    def peer_died(self, link: Link) -> None:
        self._proxy.detach()
        for connection in list(self.connections.by_id.values()):
            if isinstance(connection, RelayedConnection):
                connection.close()
        for tracker in self._proxy.trackers.by_id.values():
            tracker.kill()  # The pushes that the proxy held for it are lost.
        # Nobody will drop the watches of the proxy's clients. A lost watch only fails its EXEC.
        living = {lent.client.watch_token() for lent in self.connections.by_id.values()}
        for db in self.context.keyspace.owned:
            for token in db.watches.by_token.keys() - living:
                db.watches.drop(token)

    def forward_notices(self) -> None:
        """The placement has changed."""
        notices, self._notices = self._notices, []
        for notice in notices:
            self._take_notice(notice)

    # Internals

    def _take_notice(self, notice: Notify) -> None:
        if notice.db in self.peers.frozen:
            self._notices.append(notice)
        elif notice.db < len(self.context.keyspace.by_index) and self.context.owns(notice.db):
            self.run_procedure(notice.procedure, notice.args)
        else:
            self._proxy.send(notice)  # The db has moved.

    def _take_step(self, step: Step) -> None:
        """Its events go to the driver, which keeps them in order and may yet take them back."""
        self.read_clock()
        self.context.keyspace.execution.now = step.now
        self.log_writer.let_dbs_join()
        earlier = self._proxy.count_events()
        execution = self.context.keyspace.execution
        # A step may come back to the driver, which is in the middle of a command.
        replaying, writing = execution.replaying, execution.writing
        execution.replaying = step.replaying
        value, error = self.run_procedure(step.procedure, step.args)
        execution.replaying, execution.writing = replaying, writing
        self.answer(step.ticket, value, error, self._proxy.take_events(earlier))

    def _take_direct_step(self, step: DirectStep) -> Answer:
        execution = self.context.keyspace.execution
        if execution.is_suspended or self.peers.holding:
            return Answer(0)
        now, execution.now = execution.now, step.now
        value, error = self.run_procedure(step.procedure, step.args)
        execution.now = now
        self.log_writer.move_log.write()
        self.status.publish_if_changed()
        return Answer(0, value, error)

    def _turn_inside_script(self) -> None:
        keyspace = self.context.keyspace
        ready = keyspace.ready.copy()  # Nobody is woken until the script has ended.
        keyspace.ready.clear()
        running = self.peers.running
        payer = self._proxy.payer
        suspended = keyspace.execution.suspend()
        self.status.publish_state()
        self.turn(0.0)
        keyspace.execution.resume(suspended)
        self.peers.publish_running(running)
        self._proxy.payer = payer
        keyspace.ready.extend(ready)

    def _take_in(self, link: Link, handover: Handover) -> None:
        client = client_from(handover.client)
        fd = link.take_descriptor()
        self._proxy.count_loan()
        if fd < 0:
            link.send(Closed(client.id))
        else:
            LentConnection(self._parts, client, link).attach(adopt(fd), handover.unread)

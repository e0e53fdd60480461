"""A client as the proxy has it: relayed to a worker batch by batch, or lent to one.

A command for a db must run on that db's worker. There are two ways to get it there.

*Relaying* keeps the socket here. The proxy sends the client's state and up to 16 KB of its input
as a RelayBatch. The worker runs as much of that as it can, and returns the new state, the replies
and the input that it did not use. A client has at most one batch under way, which keeps its
commands in order.

*Lending* sends the socket itself, so that the proxy is out of the path. A new client is lent at its
first command for a db, if that worker is keeping up. The worker gives the socket back when the
client selects another worker's db or starts to get pushes. After that, a loan takes a streak of
batches to one worker, a blocking command or a large request. Each return lengthens the streak, so
a client that hops stays relayed.

    client        proxy                        worker
      GET a  -->  Handover, with the socket -> runs it
      reply  <-------------------------------- writes to the socket itself
      SELECT 1 ------------------------------> runs it, and replies
                  <--------------------------- Handover, with the socket
      GET b  -->  RelayBatch  ---------------> another worker runs it
      reply  <--  <--------------------------- RelayResults

Pushes pass through the proxy, so a client that gets them is *pinned* here and always relayed. The
exception is one that tracks the keys that it reads on one worker (worker/lent_trackers.py).
Sentinel stays here too (engine/sentinel.py). If a worker dies, nobody knows which of its clients'
commands ran, so their connections are closed.
"""

from socket import SocketType
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.call import ELSEWHERE
from shardkv.engine.client import GETS_PUSHES, PINNED, SENTINEL, TRACKING, Client, ClientState
from shardkv.engine.command import BLOCKING, PROXY
from shardkv.engine.context import ServerContext
from shardkv.engine.dispatch import reject
from shardkv.engine.request_end import end_request
from shardkv.engine.sentinel import is_reconfiguration, unroll_transaction
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    BufferChunk,
    FetchedPushes,
    Handover,
    HungUp,
    Push,
    PushesHeld,
    RelayBatch,
)
from shardkv.net.connection import READ_AHEAD, Connection
from shardkv.net.connection_state import LEAVING, LENT, READY, RELAYED, WAITING_FOR_EVENTS
from shardkv.net.connection_table import ConnectionTable
from shardkv.protocol.errors import LOADING
from shardkv.proxy.event_order import CAUGHT_UP, EventOrder
from shardkv.proxy.load_shedding import NOT_ANSWERING
from shardkv.proxy.worker_links import WorkerLinks

_BATCH_INPUT: Final = 16384
_LARGE_INPUT: Final = 131072
# How many batches in a row to one worker earn a loan: at first, and after many returns.
_FIRST_SETTLING: Final = 3
_LAST_SETTLING: Final = 192
_NOWHERE: Final = -1


@final
class ProxyConnection(Connection):
    """The proxy keeps one for every client, also while a worker has the socket."""

    def __init__(
        self,
        context: ServerContext,
        table: ConnectionTable,
        client: Client,
        workers: WorkerLinks,
        events: EventOrder,
    ) -> None:
        super().__init__(context, table, client)
        self.namespace.connections += 1
        self._workers = workers
        self._order = events
        self.worker: i64 = _NOWHERE  # The one that has its batch or socket, or had the last batch.
        self.held_pushes: list[Push] = []
        self._held_size: i64 = 0
        self._arrived_output: list[bytes] = []
        self._got_a_push = False
        self._has_waited = False  # The events from before its present input have been delivered.
        self._last_event: i64 = 0
        self._tracked_db: i64 = _NOWHERE  # The last that it used while it tracked keys.
        self._tracks_across_workers = False
        self._streak: i64 = 0
        self._settling: i64 = _FIRST_SETTLING

    def advance(self) -> None:
        self._last_event = self._order.emitted
        if self._has_waited and self.state == WAITING_FOR_EVENTS:
            self.enter(READY)  # Any sooner, and newer input could have been read as well.
        # What was acknowledged to anyone before a request came must precede its reply.
        elif self.client.mode & GETS_PUSHES and self.state == READY and not self._deliver_events():
            self._wait_for_events()
        super().advance()
        self._has_waited = False

    def after_request(self) -> None:
        if self.client.mode & GETS_PUSHES and self._order.emitted != self._last_event:
            self._has_waited = False  # its own events come before its next reply
            if not self._deliver_events():
                self._wait_for_events()

    def may_start_listening(self) -> bool:
        return self.client.mode & GETS_PUSHES != 0 or self._deliver_events()

    def events_are_delivered(self) -> None:
        self._has_waited = True
        self.wake()

    def divert(self, verdict: i64) -> None:
        if verdict != ELSEWHERE:
            super().divert(verdict)
            return
        if self.command.scope == PROXY:
            self.again = True
            self._wait_for_events()  # A new subscriber must not get earlier messages.
            return
        client = self.client
        if client.mode & SENTINEL and is_reconfiguration(self):
            self.parser.prepend(unroll_transaction(self))
            return
        client.chose_db = True
        worker: i64 = self._workers.placement[client.db]
        link = self._workers.link_for_clients(worker)
        if link is None or (self._workers.abandoned.count and self._is_stuck(worker)):
            reject(self, LOADING if link is None else NOT_ANSWERING)
            end_request(self)
            return
        self._streak = self._streak + 1 if worker == self.worker else i64(1)
        self.worker = worker
        if client.mode & TRACKING and client.db != self._tracked_db:
            if self._tracked_db != _NOWHERE and self._workers.placement[self._tracked_db] != worker:
                self._tracks_across_workers = True
            self._tracked_db = client.db
        if self._may_be_lent() and self._is_worth_lending() and self._fits(link):
            self.again = True
            self.enter(LEAVING)
        else:
            more = self.parser.take_unread(_BATCH_INPUT)
            link.send(RelayBatch(client.export(), self.name, self.args, more))
            self.enter(RELAYED)
            if self.hung_up:
                self._tell_worker_of_hang_up()

    def input_ran_out(self) -> None:
        super().input_ran_out()
        if self.parser.held_size() > _LARGE_INPUT and self._may_be_lent() and not self.hung_up:
            worker: i64 = self._workers.placement[self.client.db]
            if self._workers.link_for_clients(worker) is not None:
                self.worker = worker
                self.enter(LEAVING)

    def is_waiting(self) -> bool:
        return self.state == RELAYED and self.command.flags & BLOCKING != 0

    def hang_up(self) -> None:
        super().hang_up()
        self._tell_worker_of_hang_up()

    def flush(self) -> None:
        super().flush()
        if self.state == LEAVING and not self.closed:
            link = self._workers.link_for_clients(self.worker)
            if link is None or self.is_backed_up():
                self.resume()
            else:
                self.hand_over(link)
                self._workers.count_loan(self.worker)

    def forget(self) -> None:
        # A batch that is under way may yet add watches or subscriptions, so wait for it.
        if self.state == RELAYED:
            self._tell_worker_of_hang_up()
        else:
            if self.client.id in self.table.by_id:
                self.namespace.connections -= 1
            super().forget()

    def take_chunk(self, chunk: BufferChunk) -> None:
        if chunk.unread:
            self.parser.feed(chunk.unread)
        if chunk.unsent:
            self._arrived_output.append(chunk.unsent)

    def finish_batch(self, state: ClientState, replies: bytes, unread: bytes) -> None:
        self.client.restore(state)
        self.enter(READY)
        if self._workers.abandoned.count:
            self._workers.abandoned.discard(self.worker, self.client.id)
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

    def come_back(self, connected: SocketType, handover: Handover) -> None:
        self.client.restore(handover.client)
        self._streak = 0
        self._settling = min(self._settling * 4, i64(_LAST_SETTLING))
        self.attach(connected, handover.unread)
        self._release_output()
        self._release_pushes()
        self.wake()

    def is_found_at(self, worker: i64) -> None:
        """An earlier proxy lent its socket to that worker."""
        self.worker = worker
        self.enter(LENT)

    def abandon(self) -> None:
        """Its socket or its batch has gone with a worker, so nobody knows what was done."""
        self.enter(READY)
        self._workers.abandoned.discard(self.worker, self.client.id)
        if self.socket is None:
            self.close()
        else:
            self.kill()

    def push(self, resp2: bytes, resp3: bytes) -> None:
        if self.closed or self.killed:
            return
        link = self._workers.links[self.worker] if self.state == LENT else None
        if link is not None and not self.held_pushes:
            link.send(PushesHeld(self.client.id, not self._may_fetch_pushes()))
        if self.state == LENT or (self.state == RELAYED and self._replies_come_first()):
            self._hold_push(resp2, resp3)
        else:
            if not self._got_a_push and self.socket is not None:
                self._got_a_push = True
                self.socket.shorten_kernel_queue()
            self.reply.raw(resp3 if self.client.resp3 else resp2)
            self.mark_unsent()

    def answer_fetch(self) -> None:
        """The worker that has its socket has asked for its pushes."""
        link = self._workers.links[self.worker] if self.state == LENT else None
        if link is not None:
            link.send(FetchedPushes(self.client.id, self._take_pushes(), self.killed))

    def _is_stuck(self, worker: i64) -> bool:
        maxclients = self.context.shared.settings.maxclients
        return self._workers.abandoned.should_shed(worker, maxclients, self.context.timers.clock())

    def _deliver_events(self) -> bool:
        """Deliver the events so far. False if this turn has no time for them all."""
        self._last_event = self._order.emitted
        if self._has_waited:
            return True
        began = time()
        is_done = self._order.advance(self.client.tenant)
        self.charged_until += time() - began  # Those who caused the events pay for them.
        return is_done

    def _wait_for_events(self) -> None:
        self.enter(WAITING_FOR_EVENTS)
        self._order.add(CAUGHT_UP, (self.client.tenant, self))

    def _replies_come_first(self) -> bool:
        """Whether pushes must wait for this batch's replies, which they could overtake."""
        return not self.client.mode & GETS_PUSHES or self.command.reach is not None

    def _hold_push(self, resp2: bytes, resp3: bytes) -> None:
        self.held_pushes.append([resp2, resp3])
        self._held_size += len(resp3)
        hard_limit = self.context.shared.settings.client_output_buffer_limit["pubsub"][0]
        if 0 < hard_limit <= int(self._held_size):
            self.held_pushes = []
            self.drop_for_output()
            self.kill()

    def _may_be_lent(self) -> bool:
        mode = self.client.mode
        if mode & (PINNED | SENTINEL) or (mode & TRACKING and not self._may_fetch_pushes()):
            return False
        return self.parser.trusted and not self.is_backed_up()

    def _may_fetch_pushes(self) -> bool:
        """Whether it can have its pushes from a worker. A busy one would hold up the others'."""
        if not self.client.mode & TRACKING or self._tracks_across_workers:
            return False
        return self.client.id not in self.namespace.listeners.redirect_targets

    def _is_worth_lending(self) -> bool:
        if self._streak >= self._settling:
            return True
        if self.client.mode & TRACKING:
            return False  # Its loan begins with a fetch, which costs as much as a batch.
        if self.command.flags & BLOCKING:
            return True
        # A loan costs less than one relayed batch, unless the socket has to come back.
        maxclients = self.context.shared.settings.maxclients
        is_new = self._settling == _FIRST_SETTLING
        return is_new and self._workers.is_taking_loans(self.worker, maxclients)

    def _fits(self, link: Link) -> bool:
        """Do not lend if much input must be copied, or if the socket would sit in a full link."""
        return self.parser.unread_size() <= 2 * READ_AHEAD and not link.is_clogged

    def _release_output(self) -> None:
        if self._arrived_output:
            output_buffer = self.output_buffer()
            for piece in self._arrived_output:
                output_buffer.add(piece)
            self._arrived_output = []

    def _release_pushes(self) -> None:
        if self.held_pushes:
            self.write_pushes(self._take_pushes())
            self.mark_unsent()

    def _take_pushes(self) -> list[Push]:
        pushes, self.held_pushes = self.held_pushes, []
        self._held_size = 0
        return pushes

    def _tell_worker_of_hang_up(self) -> None:
        link = self._workers.links[self.worker] if self.state == RELAYED else None
        if link is not None:
            link.send(HungUp(self.client.id))
            self._workers.abandoned.add(self.worker, self.client.id, self.context.timers.clock())

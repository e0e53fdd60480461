"""A client as the proxy has it: relayed to a worker batch by batch, or lent to one."""

from typing import TYPE_CHECKING, Any, Final, final

from mypy_extensions import i64

from shardkv.commands.connection.options import end_request
from shardkv.engine.call import ELSEWHERE
from shardkv.engine.client import PINNED, Client
from shardkv.engine.command import BLOCKING, PROXY
from shardkv.engine.dispatch import reject
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    BufferChunk,
    Handover,
    HungUp,
    Recall,
    RelayBatch,
)
from shardkv.net.connection import AWAITING_EVENTS, AWAY, FREE, LEAVING, READ_AHEAD, Connection
from shardkv.protocol.errors import LOADING
from shardkv.proxy.load_shedding import NOT_ANSWERING

if TYPE_CHECKING:
    from shardkv.proxy.proxy import Proxy

_BATCH_INPUT: Final = 16384
_LARGE_INPUT: Final = 131072
# Batches in a row to one worker, after which it gets the socket. A hopper needs ever more.
_FIRST_SETTLING: Final = 3
_LAST_SETTLING: Final = 192
_NOWHERE: Final = -1


@final
class ProxyConnection(Connection):
    """The proxy keeps one for every client, also while a worker has the socket."""

    def __init__(self, proxy: "Proxy", client: Client) -> None:
        super().__init__(proxy, client)
        self.proxy = proxy
        self.worker: i64 = _NOWHERE  # that has its batch or its socket, or had the last batch
        self.held_pushes: list[tuple[bytes, bytes]] = []
        self._held_size: i64 = 0
        self._arrived_output: list[bytes] = []
        self._got_a_push = False
        self._has_waited = False  # for the events that came before the input that it has
        self._last_event: i64 = 0
        self._streak: i64 = 0
        self._settling: i64 = _FIRST_SETTLING

    def advance(self) -> None:
        self._last_event = self.proxy.events_emitted
        if self._has_waited and self.parked == AWAITING_EVENTS:
            self.parked = FREE  # only now, so that no later input has been read meanwhile
        # What was acknowledged to anyone before a request came must precede its reply.
        elif self.client.mode & PINNED and not self.parked and not self._deliver_events():
            self._wait_for_events()
        super().advance()
        self._has_waited = False

    def after_request(self) -> None:
        if self.client.mode & PINNED and self.proxy.events_emitted != self._last_event:
            self._has_waited = False  # its own events come before its next reply
            if not self._deliver_events():
                self._wait_for_events()

    def may_start_listening(self) -> bool:
        return self.client.mode & PINNED != 0 or self._deliver_events()

    def events_are_delivered(self) -> None:
        self._has_waited = True
        self.wake()

    def divert(self, verdict: i64) -> None:
        if verdict != ELSEWHERE:
            super().divert(verdict)
            return
        if self.command.scope == PROXY:
            self.again = True
            self._wait_for_events()  # they are not for a client that listens only from now on
            return
        client = self.client
        client.chose_db = True
        worker: i64 = self.proxy.placement[client.db]
        link = self.proxy.workers[worker]
        if link is None or (self.proxy.abandoned.count and self.proxy.is_stuck(worker)):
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
            link.send(RelayBatch(client.export(), self.name, self.args, more))
            self.parked = ELSEWHERE
            if self.hung_up:
                self._tell_worker_of_hang_up()

    def input_ran_out(self) -> None:
        super().input_ran_out()
        if self.parser.held_size() > _LARGE_INPUT and self._may_be_lent() and not self.hung_up:
            worker: i64 = self.proxy.placement[self.client.db]
            if self.proxy.workers[worker] is not None:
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
            link = self.proxy.workers[self.worker]
            if link is None or self.is_backed_up():
                self.resume()
            else:
                self.hand_over(link)

    def forget(self) -> None:
        # A batch in flight may yet change what has to be undone.
        if self.parked == ELSEWHERE:
            self._tell_worker_of_hang_up()
        else:
            self.proxy.on_trial.pop(self.client.id, None)
            super().forget()

    def take_chunk(self, chunk: BufferChunk) -> None:
        if chunk.unread:
            self.parser.feed(chunk.unread)
        if chunk.unsent:
            self._arrived_output.append(chunk.unsent)

    def finish_batch(self, state: list[Any], replies: bytes, unread: bytes) -> None:
        self.client.restore(state)
        self.parked = FREE
        if self.proxy.abandoned.count:
            self.proxy.abandoned.discard(self.worker, self.client.id)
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
        self.proxy.abandoned.discard(self.worker, self.client.id)
        if self.socket is None:
            self.close()
        else:
            self.kill()

    def push(self, resp2: bytes, resp3: bytes) -> None:
        if self.closed or self.killed:
            return
        link = self.proxy.workers[self.worker] if self.parked == AWAY else None
        if link is not None and not self.held_pushes:
            link.send(Recall(self.client.id))
        if self.parked == AWAY or (self.parked == ELSEWHERE and self._replies_come_first()):
            self._hold_push(resp2, resp3)
        else:
            if not self._got_a_push and self.socket is not None:
                self._got_a_push = True
                self.socket.shorten_kernel_queue()
            self.reply.raw(resp3 if self.client.resp3 else resp2)
            self.mark_unsent()

    def _deliver_events(self) -> bool:
        """Deliver the events so far. False if this turn has no time for them all."""
        self._last_event = self.proxy.events_emitted
        return self._has_waited or self.proxy.delivery.advance()

    def _wait_for_events(self) -> None:
        self.parked = AWAITING_EVENTS
        self.proxy.wait_for_events(self)

    def _replies_come_first(self) -> bool:
        """The batch may make it a listener, or span processes, whose events outrun its end."""
        return not self.client.mode & PINNED or self.command.reach is not None

    def _hold_push(self, resp2: bytes, resp3: bytes) -> None:
        self.held_pushes.append((resp2, resp3))
        self._held_size += len(resp3)
        hard_limit = self.proxy.shared.settings.client_output_buffer_limit["pubsub"][0]
        if 0 < hard_limit <= int(self._held_size):
            self.held_pushes = []
            self.drop_for_output()
            self.kill()

    def _may_be_lent(self) -> bool:
        return self.parser.trusted and not self.client.mode & PINNED and not self.is_backed_up()

    def _fits(self, link: Link) -> bool:
        """Much input is dear to move, and nobody watches a socket that is stuck in a link."""
        return self.parser.unread_size() <= 2 * READ_AHEAD and not link.is_clogged

    def _release_output(self) -> None:
        if self._arrived_output:
            output_buffer = self.output_buffer()
            for piece in self._arrived_output:
                output_buffer.add(piece)
            self._arrived_output = []

    def _release_pushes(self) -> None:
        if self.held_pushes:
            for resp2, resp3 in self.held_pushes:
                self.reply.raw(resp3 if self.client.resp3 else resp2)
            self.held_pushes = []
            self._held_size = 0
            self.mark_unsent()

    def _tell_worker_of_hang_up(self) -> None:
        link = self.proxy.workers[self.worker] if self.parked == ELSEWHERE else None
        if link is not None:
            link.send(HungUp(self.client.id))
            self.proxy.abandoned.add(self.worker, self.client.id, self.proxy.timers.clock())

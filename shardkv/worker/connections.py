"""Clients as a worker has them: with their sockets on loan, or for one relayed batch."""

from time import monotonic_ns
from typing import Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.blocking import Wait, stop_waiting
from shardkv.engine.call import BLOCKED, DONE, ELSEWHERE, FOR_SERVER, HELD, NEEDS_HOLD, POSTPONED
from shardkv.engine.client import (
    CLOSING,
    GETS_PUSHES,
    PINNED,
    REDIRECT_TARGET,
    RESUMES_WAIT,
    SENTINEL,
    TRACKING,
    Client,
    client_from,
)
from shardkv.engine.command import DB, MAY_WRITE, WRITE
from shardkv.engine.context import ServerContext
from shardkv.engine.dispatch import execute, reject
from shardkv.engine.registry import look_up
from shardkv.engine.request_end import end_request
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, BufferChunk, FetchedPushes, RelayBatch
from shardkv.net.connection import Connection
from shardkv.net.connection_state import (
    LEAVING,
    READY,
    WAITING_FOR_EVENTS,
    WAITING_FOR_HOLD,
    WAITING_FOR_KEY,
    WAITING_FOR_SUPERVISOR,
)
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.poller import READABLE
from shardkv.worker.lent_trackers import PushQueue
from shardkv.worker.log_writer import LogWriter
from shardkv.worker.peers import WorkerPeers
from shardkv.worker.proxy_link import ProxyLink

_BATCH_OUTPUT: Final = 65536
_PIECE_SIZE: Final = 131072


@final
class ConnectionParts:
    """What each of a worker's connections uses."""

    def __init__(
        self,
        context: ServerContext,
        table: ConnectionTable,
        proxy: ProxyLink,
        peers: WorkerPeers,
        log_writer: LogWriter,
    ) -> None:
        self.context = context
        self.table = table
        self.proxy = proxy
        self.peers = peers
        self.log_writer = log_writer


class WorkerConnection(Connection):
    def __init__(self, parts: ConnectionParts, client: Client) -> None:
        super().__init__(parts.context, parts.table, client)
        self.parts = parts
        self._verdict: i64 = DONE  # Of the request that ran under a hold.
        self.is_left_behind = False  # Its db has moved to another worker.

    def divert(self, verdict: i64) -> None:
        if verdict == ELSEWHERE and self._waits_for_its_db():
            super().divert(POSTPONED)
        elif verdict == ELSEWHERE:
            self.again = True
            self.enter(LEAVING)
        elif verdict == NEEDS_HOLD:
            self._want_hold()
        elif verdict == HELD:
            self.enter(WAITING_FOR_HOLD)
            self.took_hold = False
            self._verdict = DONE
            self.table.scheduler.end_turn()
        else:
            super().divert(verdict)

    def after_request(self) -> None:
        if not self.context.owns(self.client.db):
            self.enter(LEAVING)

    def run_under_hold(self) -> None:
        """Run the request that asked for the hold. Its reply waits for `finish_hold`."""
        self.running = True
        # If a db has moved since the hold was asked for, the request starts again.
        self._verdict = DONE if self.parts.peers.drive(self.reach) else i64(POSTPONED)
        self.reply_start = self.reply.size()
        if self._verdict == DONE and not self.closed and not self.killed:
            account, began = self.account(), time()
            self._verdict = execute(self, self.name, self.args)
            account.charge(time() - began)

    def finish_hold(self, error: bytes) -> None:
        self.running = False
        self.resume()
        if self._verdict == NEEDS_HOLD and not error:
            self._want_hold()  # Its script has started to use one more worker.
            return
        if self._verdict != DONE:
            self.again = True  # A pause began meanwhile.
        else:
            if error:
                self.drop_reply()
                self.refuse_unlogged(error)
                self.reply.error(error)
            end_request(self)
        self.after_request()

    def give_up_request(self, error: bytes) -> None:
        """The request that is running will never end."""
        self.running = False
        self.drop_reply()
        self.reply.error(error)
        end_request(self)
        self.enter(READY)

    def leave(self) -> None:
        """Go back to the proxy at the next flush, with any request that has not run."""
        if self.state in (WAITING_FOR_KEY, WAITING_FOR_HOLD):
            stop_waiting(self)
            self.again = True
        if self.state != WAITING_FOR_SUPERVISOR:
            self.enter(READY)
            self.enter(LEAVING)
            self.mark_unsent()

    def follow_db(self) -> None:
        """Its db has moved. A client that is busy with something else leaves after that."""
        wait = self.waiter
        self.is_left_behind = True
        if self.closed or self.running or self.state == WAITING_FOR_HOLD:
            return
        if isinstance(wait, Wait):
            if not wait.keys:
                return  # It waits for replicas.
            self.client.mode |= RESUMES_WAIT
            self.client.wait_deadline = wait.deadline
            self.parser.args = self.args  # XREAD has replaced its `$`.
        self.leave()

    def hear_of_pushes(self, recalls: bool) -> None:
        """The proxy holds pushes for it."""
        if recalls:
            self.client.mode |= REDIRECT_TARGET
            self.wake()

    def send_output_ahead(self, proxy: Link) -> None:
        for piece in self.output_buffer().drain(_PIECE_SIZE):
            proxy.send(BufferChunk(self.client.id, b"", piece))

    def _waits_for_its_db(self) -> bool:
        """With replies to deliver, it goes to the proxy first, and waits when it comes back."""
        is_frozen = self.client.db in self.parts.peers.frozen
        return is_frozen and self.command.scope == DB and not self.reply.size()

    def _want_hold(self) -> None:
        if not self.parts.peers.frozen.isdisjoint(self.reach):
            super().divert(POSTPONED)
            return
        flags = self.command.flags
        for words in self.client.queue:
            flags |= look_up(self.context.commands, words[0], words[1:2]).flags
        self.enter(WAITING_FOR_HOLD)
        ticket = self.table.supervisor.expect(self._hold_refused)
        self.parts.peers.ask_for_hold(ticket, self, flags & (WRITE | MAY_WRITE) != 0)

    def _hold_refused(self, answer: Answer) -> None:
        self.parts.peers.take_asker(answer.ticket)
        if not self.closed:
            self.reply_start = self.reply.size()
            reject(self, answer.error)
            end_request(self)
            self.resume()


@final
class LentConnection(WorkerConnection):
    """Its socket is here until it selects another worker's db, or is pinned to the proxy."""

    def __init__(self, parts: ConnectionParts, client: Client, lender: Link) -> None:
        super().__init__(parts, client)
        self._lender = lender
        self._arrived_in = parts.table.poller.polls
        self._arrived_as = client.user
        self._pushes: PushQueue | None = None  # It has one if it came as a tracking client.
        self._awaited: i64 = 0  # The fetches that its next request waits for.
        self._last_event: i64 = 0
        if client.mode & TRACKING:
            self._pushes = PushQueue(parts.proxy.trackers, client)
            parts.proxy.trackers.by_id[client.id] = self

    def advance(self) -> None:
        pushes = self._pushes
        if pushes is not None and not self.running and not self.closed:
            if self.state == READY:
                self._catch_up_with(pushes)
            elif self.state == WAITING_FOR_EVENTS and not self._awaited:
                self.enter(READY)  # Any sooner, and newer input could have been read as well.
                self._write_pushes(pushes)
        super().advance()

    def divert(self, verdict: i64) -> None:
        super().divert(verdict)
        # It may have left while its socket was on the way, and must not be given an element.
        if self.state == WAITING_FOR_KEY and self.table.poller.polls == self._arrived_in:
            self.on_ready(READABLE)

    def after_request(self) -> None:
        pushes = self._pushes
        if self._belongs_in_proxy() or not self.context.owns(self.client.db):
            self.enter(LEAVING)
        elif pushes is not None and (
            pushes.ready or pushes.fetches or self.context.events.emitted != self._last_event
        ):
            self._catch_up_with(pushes)

    def about_to_run(self) -> None:
        if self._pushes is not None and self.state != WAITING_FOR_HOLD:
            self._write_pushes(self._pushes)
            self.reply_start = self.reply.size()

    def input_ran_out(self) -> None:
        super().input_ran_out()
        if self.is_left_behind or (self.client.mode and self._belongs_in_proxy()):
            self.enter(LEAVING)

    def flush(self) -> None:
        self.forget_writes()
        pushes = self._pushes
        if pushes is not None and self.state != WAITING_FOR_HOLD:  # A hold may take replies back.
            self._write_pushes(pushes)
        super().flush()
        if pushes is not None and pushes.fetches:
            return  # Their pushes are on the way here, so the socket must stay.
        proxy = self.parts.proxy.link  # Without one, it stays LEAVING until the next has come.
        if self.state == LEAVING and not self.closed and proxy is not None:
            self.hand_over(proxy)
            del self.table.by_id[self.client.id]
            self.parts.proxy.trackers.by_id.pop(self.client.id, None)
            self.closed = True

    def send_buffers_ahead(self, link: Link) -> None:
        self.send_output_ahead(link)
        while self.parser.unread_size() > _PIECE_SIZE:
            link.send(BufferChunk(self.client.id, self.parser.take_unread(_PIECE_SIZE), b""))

    def forget(self) -> None:
        super().forget()
        self.parts.proxy.report_closed(self.client.id, self._lender)

    # Pushes

    def push(self, resp2: bytes, resp3: bytes) -> None:
        assert self._pushes is not None
        self._pushes.add([resp2, resp3])
        self.mark_unsent()

    def hear_of_pushes(self, recalls: bool) -> None:
        super().hear_of_pushes(recalls)
        # A fetch that is under way is answered after this news was sent, and so brings them.
        if self._pushes is not None and not self._pushes.fetches and self.state != LEAVING:
            self._pushes.fetch()
            self.mark_unsent()

    def take_pushes(self, fetched: FetchedPushes) -> None:
        assert self._pushes is not None
        self._pushes.finish_fetch(fetched.pushes)
        self._awaited = max(self._awaited - 1, i64(0))
        if fetched.is_killed:
            self.kill()
        self.wake()

    def _catch_up_with(self, pushes: PushQueue) -> None:
        """Put every push so far before its next reply."""
        self._last_event = self.context.events.emitted
        pushes.fetch_if_marked()
        self._write_pushes(pushes)
        if pushes.fetches:
            self._awaited = len(pushes.fetches)
            self.enter(WAITING_FOR_EVENTS)

    def _write_pushes(self, pushes: PushQueue) -> None:
        if pushes.ready:
            self.write_pushes(pushes.ready)
            pushes.ready = []

    def _belongs_in_proxy(self) -> bool:
        mode = self.client.mode
        if mode & (PINNED | SENTINEL):
            return True
        # The proxy decides which dbs a tracker may hear of, so it must know of a new login.
        is_as_lent = self._pushes is not None and self.client.user == self._arrived_as
        return mode & TRACKING != 0 and not is_as_lent


@final
class RelayedConnection(WorkerConnection):
    """One relayed batch. The socket stays in the proxy."""

    def __init__(self, parts: ConnectionParts, batch: RelayBatch) -> None:
        super().__init__(parts, client_from(batch.client))
        self.turn_output = _BATCH_OUTPUT
        self.parser.name = batch.name
        self.parser.args = self._first_args = batch.args
        self.parser.feed(batch.more)
        self.again = True
        self._stamp = 0
        self._started = False
        self.wake()

    def advance(self) -> None:
        # Its replies must come before the pushes that its own commands cause.
        if self.client.mode & GETS_PUSHES and self.state == READY and not self._stamp:
            self._stamp = monotonic_ns()
        self._started = True
        super().advance()

    def about_to_run(self) -> None:
        if self.client.mode & GETS_PUSHES and not self.reply.size():
            self._stamp = monotonic_ns()

    def resume(self) -> None:
        if self.state != WAITING_FOR_KEY:
            self._stamp = monotonic_ns() if self.client.mode & GETS_PUSHES else 0
        super().resume()

    def divert(self, verdict: i64) -> None:
        # A client that blocks goes back so that its socket can be lent: only then is a disconnect
        # seen before an element is popped for it. If the batch began with this request, the proxy
        # has already found that it cannot lend the socket.
        needs_socket = verdict == BLOCKED and self.parser.args is not self._first_args
        if verdict != HELD and (needs_socket or verdict == FOR_SERVER or self.reply.size()):
            stop_waiting(self)
            verdict = ELSEWHERE
        super().divert(verdict)

    def leave(self) -> None:
        self._started = True
        super().leave()

    def end_batch(self) -> None:
        """Unless it is waiting for something, send the batch back."""
        waiting = self.state not in (READY, LEAVING) or not self._started
        if self.closed or (waiting and not self.killed):
            return
        stop_waiting(self)
        if self.again:
            self.parser.put_back()
        if self.killed:
            self.client.mode |= CLOSING  # a reply may be missing
        if self.reply.size() > _PIECE_SIZE and self.parts.proxy.link is not None:
            self.send_output_ahead(self.parts.proxy.link)
        self.closed = True
        del self.table.by_id[self.client.id]
        replies, unread = self.reply.take(), self.parser.take_unread()
        self.parts.proxy.add_batch(self._stamp, self.client.export(), replies, unread)

    def input_ran_out(self) -> None:
        """Nothing to do: the rest of the input is in the proxy."""

"""A client's requests and replies on their way through its socket, in any process.

Its states and transitions are in connection_state.py.
"""

import logging
from socket import SocketType
from typing import Final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.access.authentication import needs_auth
from shardkv.engine.blocking import stop_waiting
from shardkv.engine.call import BLOCKED, DONE, POSTPONED
from shardkv.engine.client import (
    CLOSING,
    GETS_PUSHES,
    MONITORING,
    REPLICA,
    SNAPSHOT_ONLY,
    SUBSCRIBED,
    UNAUTHENTICATED,
    Client,
)
from shardkv.engine.command import REPLICATES, TAKES_SOCKET
from shardkv.engine.context import ServerContext
from shardkv.engine.departure import client_left
from shardkv.engine.dispatch import accept_answer, execute, reject
from shardkv.engine.events.monitor_feed import show_command
from shardkv.engine.request_end import end_request
from shardkv.engine.scheduler import Account
from shardkv.engine.stats.origin import client_label
from shardkv.engine.surroundings import NO_DB
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Handover, Push, ServerCommand, SocketCommand
from shardkv.net.client_socket import READ_SIZE, ClientSocket
from shardkv.net.connection_state import (
    LEAVING,
    LENT,
    READY,
    THROTTLED,
    WAITING_FOR_EVENTS,
    WAITING_FOR_GATE,
    WAITING_FOR_KEY,
    WAITING_FOR_SUPERVISOR,
    ConnectionState,
)
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.output_buffer import OutputBuffer
from shardkv.net.poller import BROKEN, ONCE, PEER_DONE, READABLE, WRITABLE
from shardkv.protocol.errors import ProtocolError

_log: Final = logging.getLogger("shardkv")

_TURN_OUTPUT: Final = 262144
# Once this many bytes of replies are unread, a client's requests wait. Once as many bytes of its
# input are waiting too, it is read no further.
_BACK_PRESSURE: Final = 64 * 1024 * 1024
# If it then takes no reply for so many milliseconds, it is taken to be one that reads only once
# it has sent everything. Its input is read on, up to client-query-buffer-limit.
_DEADLOCK_PATIENCE: Final = 200
_EVENTS_WHILE_BEHIND: Final = 64  # that a client may cause before it waits for their delivery
# Input is read this far ahead of requests that are only waiting their turn.
READ_AHEAD: Final = 262144
_UNAUTHENTICATED_BUFFER: Final = 1024 * 1024
_NOT_ALONE: Final = b"ERR This command cannot be pipelined, or sent by a client that gets pushes"


class Connection(ConnectionState):
    def __init__(self, context: ServerContext, table: ConnectionTable, client: Client) -> None:
        super().__init__(context, client, table.bulk_limit)
        table.by_id[client.id] = self
        self.table = table
        self.may_block = True
        self.turn_output: i64 = _TURN_OUTPUT
        self._output: OutputBuffer | None = None
        self._asked_at = 0.0
        self._events: i64 = 0  # caused since delivery was last seen to keep up
        self._deadlock_timer = 0
        self._is_deadlocked = False

    # The socket

    def attach(self, connected: SocketType, unread: bytes = b"") -> None:
        self.enter(READY)
        try:
            self.socket = ClientSocket(connected, self.table.poller, self.on_ready)
        except OSError as error:
            _log.warning("closing %s: cannot watch it: %s", client_label(self), error.strerror)
            self.close()
            return
        self.reply.resp3 = self.client.resp3
        self.parser.reuses_args = True
        self.killed = self.killed or self.table.was_killed(self.client.id)
        if unread or self.killed or self.client.mode:
            self.parser.feed(unread)
            self.wake()

    def hand_over(self, link: Link) -> None:
        """Send the socket to another process. Call it from `flush`, after the log is written."""
        if self.again:
            self.again = False
            self.parser.put_back()
        self.send_buffers_ahead(link)
        handover = Handover(self.client.export(), self.parser.take_unread())
        link.send(handover, self._take_socket().release())
        self.parser.args = self.args = []
        self.client.queue = []
        self.hung_up = False  # The other process will read the end of the input for itself.
        self.enter(LENT)

    def send_buffers_ahead(self, link: Link) -> None:
        """Send large buffers in chunks before a handover, since each message is copied often."""

    def on_ready(self, ready: i64) -> None:
        if ready & (READABLE | BROKEN):
            if self.is_runnable:
                self.mark_unsent()  # It may wait many turns. A flush decides whether to read on.
            began = time()
            try:
                self._read()
            except Exception:
                self.fail()
            self.account().charge(time() - began)
        elif ready & PEER_DONE and self.is_waiting():
            self.hang_up()
        if ready & WRITABLE:
            self.mark_unsent()

    def hang_up(self) -> None:
        self.hung_up = True
        if self.state == WAITING_FOR_KEY:
            self.give_up_waiting()
        self.wake()

    def kill(self) -> None:
        self.killed = True
        stop_waiting(self)
        self.wake()

    def fail(self) -> None:
        """Called while handling an unexpected failure, which must end nothing but this client."""
        _log.exception("closing %s after an unexpected failure", client_label(self))
        self.reply.truncate(0)
        self._output = None
        if self.state == LEAVING:
            self.enter(READY)
        self.kill()

    def give_up_waiting(self) -> None:
        stop_waiting(self)
        self.enter(READY)
        self.client.mode |= CLOSING

    def close(self) -> None:
        self.closed = True
        stop_waiting(self)
        if self.socket is not None:
            self._take_socket().close()
        self.forget()

    def forget(self) -> None:
        self.table.by_id.pop(self.client.id, None)
        client_left(self)

    # Running requests

    def wake(self) -> None:
        if not self.is_runnable:
            self.is_runnable = True
            self.table.woken.append(self)

    def mark_unsent(self) -> None:
        if not self.is_unsent:
            self.is_unsent = True
            self.table.unsent.append(self)

    def is_waiting(self) -> bool:
        """Whether it waits for a key. That may last for ever, so a hang-up must end it."""
        return self.state == WAITING_FOR_KEY

    def resume(self) -> None:
        self.client.last_active = self.context.keyspace.execution.now
        if self.state in (WAITING_FOR_KEY, WAITING_FOR_SUPERVISOR):
            end_request(self)
        self.enter(READY)
        self.mark_unsent()
        self.wake()

    def advance(self) -> None:
        """Run requests until one has to wait, or this connection has had its share of the turn."""
        if self.closed or self.running:
            return
        self.mark_unsent()
        if self.state != READY or self.killed or self.client.mode & CLOSING or self._is_held_back():
            return
        context = self.context
        if self._events > _EVENTS_WHILE_BEHIND:
            if self.table.delivery_is_behind(self.client.tenant):
                self.enter(THROTTLED)
                context.timers.after(1, self._end_throttle)
                return
            self._events = 0
        emitted = context.events.emitted
        context.events.payer = self.client.db
        self.running = True
        try:
            self._run_requests()
        except ProtocolError as error:
            _log.debug("%s from %s", error.text, client_label(self))
            self.namespace.stats.count_error(error.text)
            self.reply.error(error.text)
            self.client.mode |= CLOSING
        except Exception:
            _log.exception("closing %s after an unexpected failure", client_label(self))
            self.killed = True
        self._events += context.events.emitted - emitted
        context.events.payer = NO_DB
        self.running = False
        self.mark_unsent()

    def divert(self, verdict: i64) -> None:
        """Act on a verdict of `execute` other than DONE."""
        if verdict == BLOCKED:
            self.enter(WAITING_FOR_KEY)
            show_command(self)
            if self.hung_up:
                self.give_up_waiting()
        elif verdict == POSTPONED:
            self.enter(WAITING_FOR_GATE)
            self.again = True
            self.table.postponed[self] = None
        elif self.command.flags & TAKES_SOCKET:
            self._give_socket_to_server()
        else:
            self.enter(WAITING_FOR_SUPERVISOR)
            self._asked_at = time()
            ticket = self.table.supervisor.expect(self._on_answer)
            request = ServerCommand(ticket, self.client.export(), self.name, self.args, False)
            self.table.supervisor.link.send(request)

    def after_request(self) -> None:
        """Called after a request that changed the db, or that left the client in some mode."""

    def input_ran_out(self) -> None:
        if self.hung_up:
            self.client.mode |= CLOSING

    # Sending replies

    def flush(self) -> None:
        socket = self.socket
        if self.closed or socket is None:
            return
        if self.reply.size() or self._output is not None:
            self._write(socket)
        done = self.killed or (self.client.mode & CLOSING != 0 and self._output is None)
        # A client that has asked for its own CLIENT KILL still gets the reply.
        if done and self.state != WAITING_FOR_SUPERVISOR:
            self.close()
        elif self.state != READY or self.is_runnable or self.hung_up or self._output is not None:
            socket.wait_for(self._interest_when_behind())
        else:
            socket.wait_for(READABLE)

    def write_pushes(self, pushes: list[Push]) -> None:
        for resp2, resp3 in pushes:
            self.reply.raw(resp3 if self.client.resp3 else resp2)

    def output_buffer(self) -> OutputBuffer:
        """Move every reply so far into the output buffer, and return that."""
        if self._output is None:
            self._output = OutputBuffer()
        for piece in self.reply.take_pieces():
            self._output.add(piece)
        return self._output

    def is_backed_up(self) -> bool:
        return self._output is not None

    def drop_for_output(self) -> None:
        _log.warning("closing %s: over client-output-buffer-limit", client_label(self))
        self.namespace.stats.output_limit_closes += 1
        self.killed = True

    def buffer_sizes(self) -> tuple[int, int]:
        unsent = self.reply.size() + (self._output.size if self._output else i64(0))
        return self.parser.held_size(), unsent

    def descriptor(self) -> int:
        return -1 if self.socket is None else self.socket.fd

    def check_health(self, now: i64, idle_limit: int) -> None:
        """Called about once a second."""
        if self._output is not None:
            self.mark_unsent()  # A flush checks how long it has been over the soft limit.
        exempt = self.state != READY or self.client.mode & (SUBSCRIBED | MONITORING)
        if idle_limit and not exempt and int(now - self.client.last_active) > idle_limit * 1000:
            self.kill()

    # Internals

    def _run_requests(self) -> None:
        context = self.context
        client = self.client
        parser = self.parser
        execution = context.keyspace.execution
        stop_at = context.instant + self.table.scheduler.turn_length
        parser.trusted = not client.mode & UNAUTHENTICATED or not needs_auth(self)
        prefetched: i64 = 0
        account = self.account()
        while self.again or parser.next():
            self.again = False
            db = client.db
            if prefetched:
                prefetched -= 1
            elif parser.unread_size():
                prefetched = self.table.prefetcher.prefetch(context.keyspace.by_index[db], parser)
            if context.instant * 1000.0 >= float(execution.now + 1) and not execution.is_suspended:
                execution.now = i64(context.instant * 1000.0)
            client.last_active = execution.now
            verdict = execute(self, parser.name, parser.args)
            if verdict != DONE:
                self.divert(verdict)
            elif client.mode or client.db != db or not parser.trusted:
                parser.trusted = not client.mode & UNAUTHENTICATED or not needs_auth(self)
                if client.db != db:
                    account = self._change_account(account)
                end_request(self)
                self.after_request()
            if self.state != READY or self.killed or client.mode & CLOSING:
                return
            if context.instant > stop_at or self.reply.size() > self.turn_output:
                self.wake()
                return
        if not parser.is_idle():
            client.last_active = execution.now
        elif len(self.args):
            parser.args = self.args = []  # an idle client must not keep a large value alive
        self.input_ran_out()

    def _change_account(self, old: Account) -> Account:
        """It has selected another db, or logged in to a tenant."""
        context = self.context
        old.charge(context.instant - self.charged_until)
        self.charged_until = context.instant
        context.events.payer = self.client.db
        return self.account()

    def _end_throttle(self) -> None:
        if self.state == THROTTLED:
            self.enter(READY)
            self.wake()

    def _on_answer(self, answer: Answer) -> None:
        if not self.closed:
            self.reply_start = self.reply.size()
            encoded = b"-%b\r\n" % answer.error if answer.error else answer.value
            # A replica's time on the link is no command's.
            accept_answer(self, encoded, time() if self.client.mode & REPLICA else self._asked_at)
            self.resume()

    def _give_socket_to_server(self) -> None:
        pending = self.reply.size() or self._output is not None or self.parser.unread_size()
        if pending or self.client.mode & GETS_PUSHES:
            reject(self, _NOT_ALONE)
            return
        if self.command.flags & REPLICATES and not self.client.mode & SNAPSHOT_ONLY:
            self.client.mode |= REPLICA
        self.enter(WAITING_FOR_SUPERVISOR)
        self._asked_at = time()
        ticket = self.table.supervisor.expect(self._on_socket_closed)
        request = SocketCommand(ticket, self.client.export(), self.name, self.args)
        self.table.supervisor.link.send(request, self._take_socket().release())

    def _on_socket_closed(self, answer: Answer) -> None:
        self._on_answer(answer)
        self.close()

    def _is_held_back(self) -> bool:
        if self._output is None:
            return False
        untrusted = not self.parser.trusted
        return self._output.size > (_UNAUTHENTICATED_BUFFER if untrusted else _BACK_PRESSURE)

    def _read(self) -> None:
        if self.socket is None:
            return
        try:
            data = self.socket.read(self.parser.shortfall())
        except OSError:
            self.kill()
            return
        if data is None:
            return
        if len(data) == 0:
            self.hang_up()
            return
        stats = self.namespace.stats
        stats.reads += 1
        stats.bytes_in += len(data)
        if not self.client.mode & CLOSING:
            self.parser.feed(data)
        limit = self.table.input_limit if self.parser.trusted else i64(_UNAUTHENTICATED_BUFFER)
        if self.parser.held_size() + self.client.queue_size > limit:
            _log.warning("closing %s: over client-query-buffer-limit", client_label(self))
            stats.input_limit_closes += 1
            self.killed = True
        self.wake()

    def _write(self, socket: ClientSocket) -> None:
        written: i64 = 0
        try:
            is_large = self.reply.size() >= self.table.least_output_limit
            if self._output is not None or self.reply.is_in_pieces() or is_large:
                written = self._write_output_buffer(socket)
            else:
                written = self._write_replies(socket)
        except OSError as error:
            # A client may leave without waiting for the replies, and its last requests still run.
            owed_much = self._output is not None or self.parser.unread_size() > READ_SIZE
            if owed_much or not isinstance(error, ConnectionError):
                self.killed = True
            self._output = None
        stats = self.namespace.stats
        stats.writes += 1
        stats.bytes_out += written

    def _write_replies(self, socket: ClientSocket) -> i64:
        data = self.reply.take()
        written = socket.write(data)
        if written < len(data):
            self.output_buffer().add(data, written)
            self._keep_to_output_limits()
        return written

    def _write_output_buffer(self, socket: ClientSocket) -> i64:
        output_buffer = self.output_buffer()
        written = output_buffer.write_to(socket.fd) if self._keep_to_output_limits() else 0
        if written:
            self.client.last_active = self.context.keyspace.execution.now
            self.wake()  # Its requests may have been waiting for these replies to be read.
            if self._deadlock_timer:
                self.context.timers.cancel(self._deadlock_timer)
                self._deadlock_timer = 0
                self._is_deadlocked = False
        if output_buffer.size == 0:
            self._output = None
        return written

    def _keep_to_output_limits(self) -> bool:
        """False if the client had to be dropped."""
        listens = self.client.mode & (SUBSCRIBED | MONITORING)
        by_class = self.context.shared.settings.client_output_buffer_limit
        limits = by_class["pubsub" if listens else "normal"]
        if not self.output_buffer().exceeds(limits, self.context.keyspace.execution.now):
            return True
        self._output = None
        self.drop_for_output()
        return False

    def _interest_when_behind(self) -> i64:
        if self.killed:
            return ONCE
        interest: i64 = 0 if self._output is None else WRITABLE
        if self.hung_up or self.state == WAITING_FOR_EVENTS:
            return interest or ONCE
        unread = self.parser.unread_size()
        if self.is_waiting():
            return interest | (READABLE if unread < _BACK_PRESSURE else PEER_DONE)
        if self._is_held_back():
            if unread < _BACK_PRESSURE or self._is_deadlocked:
                return interest | READABLE
            if not self._deadlock_timer:
                timers = self.context.timers
                self._deadlock_timer = timers.after(_DEADLOCK_PATIENCE, self._break_deadlock)
            return interest
        # The rest of a large value is read at once, not a piece for each pass through the queue.
        is_queued = self.is_runnable and self.parser.shortfall() <= 0
        has_enough = unread >= READ_AHEAD and (self.state != READY or is_queued)
        return interest if has_enough else interest | READABLE

    def _break_deadlock(self) -> None:
        self._is_deadlocked = True
        self.mark_unsent()

    def _take_socket(self) -> ClientSocket:
        socket = self.socket
        assert socket is not None
        self.socket = self._output = None
        return socket

"""The event loop of the proxy and of a worker. One iteration is called a turn.

A turn has these steps, and its order is what keeps the promises:

1. Read every socket and link that is ready.
2. Catch up with shared state. This comes after reading, so a request sees every change that was
   acknowledged to anyone before the request was sent.
3. Run the timers that are due.
4. Let connections that have input run requests, for about a millisecond in all. The scheduler
   (engine/scheduler.py) picks them, and the others wait for a later turn.
5. Finish. A worker writes its log, then sends its events to the proxy, and only then writes
   replies. So whatever a client has been told is logged, and its pushes are on their way.

Two things interrupt step 4, and both suspend the running command (`ExecutionContext.suspend`):

- A command may wait for the supervisor. Messages are handled meanwhile, but no client is served.
- A script that overruns calls `turn` itself, so that other clients hear -BUSY. Such an inner turn
  logs nothing and takes no part in a hold.

A SET from a lent client, for example:

    client --SET--> read -> catch up -> run -> append to the log -> reply --+OK--> client

Snapshots, expiry and syncs are trio tasks that run between turns; see loop_driver.py.
"""

import logging
import os
from collections.abc import Sequence
from typing import Any, Final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.context import PROXY_NUMBER, REPLICATOR_NUMBER, ServerContext
from shardkv.engine.procedures import IMPLEMENTATIONS
from shardkv.ipc.link import Link
from shardkv.ipc.messages import Answer, Attach, Change, Invoke
from shardkv.net.client_memory import ClientMemory
from shardkv.net.connection_table import ConnectionTable
from shardkv.net.links import Links
from shardkv.net.peer_stats import ScoreboardPeers
from shardkv.net.poller import READABLE
from shardkv.net.replicator_link import ReplicatorLink
from shardkv.net.tenant_buffers import TenantBuffers
from shardkv.protocol.errors import INTERNAL, ReplyError

_log: Final = logging.getLogger("shardkv")

_HEALTH_PERIOD: Final = 1000  # Milliseconds.
_CLOCK_STEP: Final = 1000  # Milliseconds by which the wall clock must jump to count as set.


class EventLoop:
    def __init__(
        self,
        context: ServerContext,
        connections: ConnectionTable,
        links: Links,
        peers: ScoreboardPeers,
        replicator: ReplicatorLink,
    ) -> None:
        """`links` must call `on_message` and `peer_died`."""
        self.context = context
        self.connections = connections
        self.links = links
        self.replicator = replicator
        self.poller = connections.poller
        self.supervisor = connections.supervisor
        self.scoreboard = peers.scoreboard
        self.turns_served: i64 = 0  # Those that ran a client.
        self.turn_began = 0.0  # By the clock of `context.instant`.
        self._peer_stats = peers
        self._ticks: i64 = 0  # The timers' clock, as of the last `read_clock`.
        self._wall_at_ticks: i64 = 0
        self._last_served: i64 = 0  # In ticks.
        self._wakeups = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self._client_memory = ClientMemory(context, connections, self.scoreboard)
        self._tenant_buffers = TenantBuffers()
        self.poller.register(self._wakeups, READABLE, self._on_wakeup)
        self.read_clock()
        self._check_health()

    # The turn

    def take_turns(self, seconds: float, linger: float) -> bool:
        """Run turns for about so long. False if it ended as nothing came for `linger` seconds."""
        context = self.context
        self.turn(0.0)
        began = context.instant
        near = i64(linger * 1000.0)
        while began <= context.instant < began + seconds:
            if not self.turn(0.0 if context.timers.next_due <= self._ticks + near else linger):
                return False
        return True

    def turn(self, timeout: float) -> bool:
        """False if there was nothing to do within `timeout` seconds."""
        try:
            had_work = self.has_work()
            was_busy = self.poller.poll(0.0 if had_work else timeout) or had_work
            self.read_clock()
            self.turn_began = self.context.instant
            self.catch_up()
            if self.context.timers.next_due <= self._ticks:
                self.context.timers.run_due()
            self.before_requests()
            if self.connections.has_runnable():
                self.turns_served += 1
                self._last_served = self._ticks
            self.connections.run_requests(self.context)
            self.finish_turn()
        except Exception:
            self._survive("a turn")
            return True
        return was_busy or self.has_work()

    def has_work(self) -> bool:
        return self.connections.has_runnable() or len(self.connections.unsent) > 0

    def catch_up(self) -> None:
        self.supervisor.catch_up()

    def before_requests(self) -> None:
        """The clients have been read, and shared state is up to date."""

    def finish_turn(self) -> None:
        raise NotImplementedError

    def send_replies(self) -> None:
        flushed = self.connections.send_replies()
        if self._client_memory.limit:
            self._client_memory.review(flushed)
        if self.context.namespaces.by_name:
            self._tenant_buffers.review(flushed)
        self.flush_links()

    def flush_links(self) -> None:
        self.links.flush()

    def read_clock(self) -> None:
        context = self.context
        context.instant = time()
        self._peer_stats.forget_stats()
        wall = i64(context.instant * 1000.0)
        execution = context.keyspace.execution
        if not execution.is_suspended:
            execution.now = wall
        if wall != self._wall_at_ticks:  # So the second clock is read at most once a millisecond.
            ticks: i64 = context.timers.clock()
            step = wall - self._wall_at_ticks - (ticks - self._ticks)
            self._wall_at_ticks = wall
            self._ticks = ticks
            if abs(step) > _CLOCK_STEP:  # Setting the clock must not make clients look idle.
                for connection in self.connections.by_id.values():
                    connection.client.last_active += step

    # For tasks, which must not run a turn themselves.

    def wake(self) -> None:
        """Have a turn run soon."""
        os.eventfd_write(self._wakeups, 1)

    def wake_if_behind(self) -> None:
        """For a task that has caught up, and so taken the messages that would have woken a turn."""
        if self.links.has_unsent() or self.has_work() or self.context.keyspace.journal.size():
            self.wake()

    def idle_seconds(self) -> float:
        return (self.context.timers.clock() - int(self._last_served)) / 1000

    # Messages. They can arrive in the middle of a command, so their handlers run no request.

    def on_message(self, link: Link, message: Any) -> None:
        try:
            if link is self.supervisor.link:
                self.handle_supervisor(message)
            elif link is self.replicator.link:
                self.replicator.on_message(message)
            else:
                self.handle_peer(link, message)
        except Exception:
            self._survive("a message from another process")

    def handle_supervisor(self, message: Any) -> None:
        if isinstance(message, Answer):
            self.supervisor.take_answer(message)
        elif isinstance(message, Change):
            self.supervisor.note_version(message.version)
            self.read_clock()
            self.context.shared.apply(message.topic, message.key, message.value)
        elif isinstance(message, Invoke):
            self.read_clock()
            value, error = self.run_procedure(message.procedure, message.args)
            self.answer(message.ticket, value, error)
        else:
            assert isinstance(message, Attach), message
            self.supervisor.note_version(message.version)
            fd = self.supervisor.link.take_descriptor()
            if fd < 0:
                _log.error("out of descriptors for a link to another process; giving up")
                os._exit(1)
            if message.peer == REPLICATOR_NUMBER:
                self.replicator.attach(Link(fd))
            else:
                self.peer_started(message.peer, Link(fd))

    def handle_peer(self, link: Link, message: Any) -> None:
        raise NotImplementedError

    def peer_started(self, peer: int, link: Link) -> None:
        raise NotImplementedError

    def peer_died(self, link: Link) -> None:
        raise NotImplementedError

    def run_procedure(self, name: str, args: Any) -> tuple[Any, bytes]:
        """Gives its result and its error, for another process."""
        try:
            return IMPLEMENTATIONS[name](self.context, *args), b""
        except ReplyError as error:
            return None, error.text
        except Exception:
            _log.exception("%s failed unexpectedly", name)
            return None, INTERNAL

    def answer(
        self, ticket: int, value: Any = None, error: bytes = b"", events: Sequence[Any] = ()
    ) -> None:
        """Answer a request of the supervisor's."""
        keyspace = self.context.keyspace
        unlogged = keyspace.journal.size() + keyspace.moves.size() > 0
        try:
            self.supervisor.link.send(Answer(ticket, value, error, unlogged, events))
        except Exception:
            _log.exception("an answer cannot be sent")
            self.supervisor.link.send(Answer(ticket, None, INTERNAL, unlogged))

    # Internals

    def _survive(self, what: str) -> None:
        """Called while handling a failure that no one client accounts for.

        The proxy goes on. A worker ends, since its memory may no longer match its log.
        """
        _log.exception("%s failed unexpectedly", what)
        if self.context.number != PROXY_NUMBER:
            os._exit(1)

    def _check_health(self) -> None:
        context = self.context
        context.timers.after(_HEALTH_PERIOD, self._check_health)
        instant = context.timers.clock() / 1000
        for namespace in context.namespaces.live.values():
            namespace.stats.sample(instant)
        now = context.keyspace.execution.now
        for connection in self.connections.by_id.values():
            if connection.socket is not None:
                connection.check_health(now, context.shared.settings.timeout)

    def _on_wakeup(self, ready: i64) -> None:
        os.eventfd_read(self._wakeups)

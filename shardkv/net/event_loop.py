"""A host with sockets: the turn, and the link to the supervisor."""

import logging
import os
from collections.abc import Callable, Iterable
from typing import Any, Final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.access.authentication import needs_auth
from shardkv.engine.call import POSTPONED
from shardkv.engine.client import Client
from shardkv.engine.context import PROXY_NUMBER, ServerContext
from shardkv.engine.procedures import PROCEDURES
from shardkv.engine.shared_state import KILLED, SETTINGS, SharedState
from shardkv.ipc.link import Link
from shardkv.ipc.messages import (
    Answer,
    Attach,
    Change,
    FetchScript,
    Invoke,
    ServerCommand,
    Share,
    ShareScript,
)
from shardkv.ipc.scoreboard import (
    DELIVERY_BEHIND,
    EVICTABLE,
    MEMORY,
    SUPERVISOR_VERSION,
    Scoreboard,
)
from shardkv.net.client_memory import ClientMemory
from shardkv.net.connection import Connection
from shardkv.net.poller import READABLE, WRITABLE, Poller
from shardkv.protocol.errors import INTERNAL, ReplyError
from shardkv.store.prefetch import Prefetcher

_log: Final = logging.getLogger("shardkv")

_HEALTH_PERIOD: Final = 1000
_CLOCK_STEP: Final = 1000  # milliseconds by which the wall clock must jump to count as set
_KILLS_KEPT: Final = 32
_LARGEST: Final = 1 << 62


class EventLoop(ServerContext):
    def __init__(
        self,
        shared: SharedState,
        placement: list[int],
        owned: Iterable[int],
        number: i64,
        scoreboard: Scoreboard,
        supervisor: Link,
    ) -> None:
        self.connections: dict[int, Connection] = {}
        self.runnable: list[Connection] = []
        self.unsent: list[Connection] = []
        self.postponed: dict[Connection, None] = {}
        super().__init__(shared, owned, number)
        self.placement = placement
        self.scoreboard = scoreboard
        self.supervisor = supervisor
        self.poller = Poller()
        self.prefetcher = Prefetcher()
        self.clock_is_stopped = False  # a turn is running inside a script
        self.ticks: i64 = 0  # the timers' clock, as of the last `read_clock`
        self.turns_served: i64 = 0  # those that ran a client
        self.bulk_limit: i64 = 0
        self.input_limit: i64 = 0
        self.least_output_limit: i64 = 0
        self._this_turn: list[Connection] = []
        self._last_served: i64 = 0  # in ticks
        self._wall_at_ticks: i64 = 0
        self._links: list[Link] = []
        self._version: i64 = 0
        self._others_are_read = False
        self._others_memory: i64 = 0
        self._others_evictable = (0, 0, 0)
        self._last_ticket = 0
        self._expected: dict[int, Callable[[Answer], None]] = {}
        self._kills: list[set[int]] = []
        self._wakeups = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        self.poller.register(self._wakeups, READABLE, self._on_wakeup)
        self.watch_link(supervisor)
        shared.listen(SETTINGS, self._apply_limits)
        shared.listen(KILLED, self._kill_clients)
        self._apply_limits(None)
        self.read_clock()
        self._check_health()
        self._client_memory: ClientMemory = ClientMemory(self)

    # The turn

    def take_turns(self, seconds: float, linger: float) -> bool:
        """Run turns for about so long. False if it ended as nothing came for `linger` seconds."""
        self.turn(0.0)
        began = self.instant
        near = i64(linger * 1000.0)
        while began <= self.instant < began + seconds:
            if not self.turn(0.0 if self.timers.next_due <= self.ticks + near else linger):
                return False
        return True

    def turn(self, timeout: float) -> bool:
        """Read every ready client, execute, write the log, then reply. False if it was idle."""
        try:
            return self._turn(timeout)
        except Exception:
            self.survive("a turn")
            return True

    def survive(self, what: str) -> None:
        """Called while handling a failure that no one client accounts for.

        The proxy goes on. A worker ends, since its memory may no longer match its log.
        """
        _log.exception("%s failed unexpectedly", what)
        if self.number != PROXY_NUMBER:
            os._exit(1)

    def idle_seconds(self) -> float:
        return (self.timers.clock() - int(self._last_served)) / 1000

    def end_turn_early(self) -> None:
        """The clients that have yet to run in this turn go first in the next."""
        self._this_turn.reverse()
        self.runnable = self._this_turn + self.runnable
        self._this_turn = []

    def _turn(self, timeout: float) -> bool:
        was_busy = self.poller.poll(0.0 if self.has_work() else timeout)
        self.read_clock()
        self.catch_up()
        if self.timers.next_due <= self.ticks:
            self.timers.run_due()
        self.before_requests()
        batch = self._this_turn  # a turn inside a script goes on with the outer turn's
        if self.runnable:
            self.runnable.reverse()
            self.runnable += batch
            self._this_turn = self.runnable
            self.runnable = batch
            batch.clear()
            self.turns_served += 1
            self._last_served = self.ticks
            self._prefetch()
        while self._this_turn:
            connection = self._this_turn.pop()
            connection.is_runnable = False
            connection.advance()
        self.finish_turn()
        return was_busy or self.has_work()

    def has_work(self) -> bool:
        return len(self.runnable) > 0 or len(self.unsent) > 0

    def before_requests(self) -> None:
        """The clients have been read, and shared state is up to date."""

    def finish_turn(self) -> None:
        self.send_replies()

    def send_replies(self) -> None:
        unsent = self.unsent
        self.unsent = []
        for connection in unsent:
            connection.is_unsent = False
            if not connection.running:
                try:
                    connection.flush()
                except Exception:
                    connection.fail()
        if self._client_memory.limit:
            self._client_memory.review(unsent)
        self.flush_links()

    def read_clock(self) -> None:
        self.instant = time()
        self._others_are_read = False
        wall = i64(self.instant * 1000.0)
        if not self.clock_is_stopped:
            self.keyspace.execution.now = wall
        if wall != self._wall_at_ticks:  # the second clock is read at most once a millisecond
            ticks: i64 = self.timers.clock()
            step = wall - self._wall_at_ticks - (ticks - self.ticks)
            self._wall_at_ticks = wall
            self.ticks = ticks
            if abs(step) > _CLOCK_STEP:
                for connection in self.connections.values():
                    connection.client.last_active += step  # so that `timeout` is not misled

    def wake(self) -> None:
        """Have a turn run soon. For tasks, which must not run one themselves."""
        os.eventfd_write(self._wakeups, 1)

    def wake_if_behind(self) -> None:
        """For a task that has caught up, and so taken the messages that would have woken a turn."""
        has_unsent = any(link.has_unsent() for link in self._links)
        if has_unsent or self.has_work() or self.keyspace.journal.size():
            self.wake()

    # Links

    def watch_link(self, link: Link) -> None:
        self._links.append(link)
        self.poller.register(link.fd, READABLE, lambda ready: self.read_link(link))

    def read_link(self, link: Link) -> None:
        if link not in self._links:
            return
        # A handler may wait on this very link, and must then find the next message first.
        link.inbox.extend(link.receive())
        while link.inbox:
            try:
                self.handle(link, link.inbox.popleft())
            except Exception:
                self.survive("a message from another process")
        if link.closed:
            self.drop_link(link)

    def drop_link(self, link: Link) -> None:
        if link is self.supervisor:
            os._exit(1)
        if link in self._links:
            self._links.remove(link)
            self.poller.unregister(link.fd)
            self.peer_died(link)
            link.close()

    def flush_links(self) -> None:
        for link in self._links:
            if link.is_clogged or link.has_unsent():
                link.flush()
                if link.is_clogged and not link.has_unsent():
                    self.link_has_room(link)
                    link.flush()
                if link.has_unsent() != link.is_clogged:
                    link.is_clogged = not link.is_clogged
                    room = WRITABLE if link.is_clogged else 0
                    self.poller.modify(link.fd, READABLE | room)

    def link_has_room(self, link: Link) -> None:
        """A link that was clogged has sent everything."""

    def catch_up(self) -> None:
        """Apply every change to shared state that has been acknowledged to anyone."""
        wanted = self.scoreboard.get(SUPERVISOR_VERSION)
        while self._version < wanted:
            self.wait_for(self.supervisor)

    def wait_for(self, link: Link) -> None:
        """Block, serving no client, until a link has news or has sent some of its backlog."""
        output_buffer = link.has_unsent()
        link.flush()
        if link.inbox or self.supervisor.inbox:
            self.read_link(self.supervisor)
        elif link is self.supervisor:
            link.wait()
        elif not output_buffer or link.has_unsent():
            self.supervisor.flush()
            link.wait(self.supervisor)
            self.read_link(self.supervisor)
        self.read_link(link)

    def handle(self, link: Link, message: Any) -> None:
        """May be called in the middle of a command, so it must not run clients' commands."""
        if isinstance(message, Answer):
            on_answer = self._expected.pop(message.ticket, None)
            if on_answer is not None:
                on_answer(message)
        elif isinstance(message, Change):
            self._version = message.version
            self.read_clock()
            self.shared.apply(message.topic, message.key, message.value)
        elif isinstance(message, Invoke):
            self.read_clock()
            value, error = self.run_procedure(message.procedure, message.args)
            self.answer(message.ticket, value, error)
        else:
            assert isinstance(message, Attach), message
            self._version = message.version
            fd = link.take_descriptor()
            if fd < 0:
                _log.error("out of descriptors for a link to another process; giving up")
                os._exit(1)
            self.peer_started(message.peer, Link(fd))

    def run_procedure(self, name: str, args: list[Any]) -> tuple[Any, bytes]:
        """Its value and its error, for another process."""
        try:
            return PROCEDURES[name](self, *args), b""
        except ReplyError as error:
            return None, error.text
        except Exception:
            _log.exception("%s failed unexpectedly", name)
            return None, INTERNAL

    def peer_started(self, peer: int, link: Link) -> None:
        raise NotImplementedError

    def peer_died(self, link: Link) -> None:
        raise NotImplementedError

    def expect(self, on_answer: Callable[[Answer], None]) -> int:
        """A ticket for a request to the supervisor."""
        self._last_ticket += 1
        self._expected[self._last_ticket] = on_answer
        return self._last_ticket

    def withdraw(self, ticket: int) -> None:
        self._expected.pop(ticket, None)

    def answer(self, ticket: int, value: Any = None, error: bytes = b"") -> None:
        unlogged = self.keyspace.journal.size() > 0
        try:
            self.supervisor.send(Answer(ticket, value, error, unlogged))
        except Exception:
            _log.exception("an answer cannot be sent")
            self.supervisor.send(Answer(ticket, None, INTERNAL, unlogged))

    def ask(self, kind: Any, fields: list[Any]) -> Any:
        """Make a request of the supervisor in the middle of a command, and wait for its answer."""
        execution = self.keyspace.execution
        kept = (
            execution.reading,
            execution.writing,
            execution.touching,
            execution.client_id,
            execution.now,
        )
        was_stopped = self.clock_is_stopped
        self.clock_is_stopped = True
        answers: list[Answer] = []
        self.supervisor.send(kind(self.expect(answers.append), *fields))
        while not answers:
            self.wait_for(self.supervisor)
        self.clock_is_stopped = was_stopped
        (
            execution.reading,
            execution.writing,
            execution.touching,
            execution.client_id,
            execution.now,
        ) = kept
        if answers[0].error:
            raise ReplyError(answers[0].error)
        return answers[0].value

    # Host

    def ask_server(self, client: Client, name: bytes, args: list[bytes]) -> bytes:
        encoded: bytes = self.ask(ServerCommand, [client.export(), name, args, True])
        return encoded

    def share(self, topic: str, key: bytes | None, value: Any) -> None:
        self.ask(Share, [topic, key, value])

    def share_script(self, topic: str, sha: bytes, listing: list[int], text: bytes) -> None:
        self.ask(ShareScript, [topic, sha, listing, text])

    def fetch_script(self, sha: bytes) -> bytes | None:
        text: bytes | None = self.ask(FetchScript, [sha])
        return text

    def calls(self) -> list[Any]:
        return [each for each in self.connections.values() if not each.closed and not each.killed]

    def find_call(self, client_id: int) -> Any:
        return self.connections.get(client_id)

    def memory_elsewhere(self) -> i64:
        self._read_others()
        return self._others_memory

    def evictable_elsewhere(self) -> tuple[int, int, int]:
        self._read_others()
        return self._others_evictable

    def retry_postponed(self) -> None:
        for connection in self.postponed:
            if connection.parked == POSTPONED:
                connection.resume()
        self.postponed.clear()

    # Clients

    def needs_auth(self, client: Client) -> bool:
        return needs_auth(self, client)

    def delivery_is_behind(self) -> bool:
        return self.scoreboard.get(DELIVERY_BEHIND) != 0

    def was_killed(self, client_id: int) -> bool:
        """A client that was between processes when it was killed is caught on arrival."""
        return any(client_id in killed for killed in self._kills)

    def _prefetch(self) -> None:
        if len(self._this_turn) > 1:
            by_index = self.keyspace.by_index
            for connection in self._this_turn:
                self.prefetcher.add_first(by_index[connection.client.db], connection.parser)
            self.prefetcher.finish()

    def _read_others(self) -> None:
        """Once a turn, which is as often as they post."""
        if not self._others_are_read:
            self._others_are_read = True
            self._others_memory = self._others_stats(MEMORY)[0]
            total, largest, worker = self._others_stats(EVICTABLE)
            self._others_evictable = total, largest, self.placement.index(worker) if largest else 0

    def _others_stats(self, figure: i64) -> tuple[i64, i64, i64]:
        """Their sum, the largest, and whose that is."""
        total: i64 = 0
        largest: i64 = 0
        whose: i64 = 0
        for worker in range(self.scoreboard.workers):
            if worker != self.number:
                amount = self.scoreboard.stat(worker, figure)
                total += amount
                if amount > largest:
                    largest, whose = amount, worker
        return total, largest, whose

    def _kill_clients(self, key: bytes | None) -> None:
        ids: set[int] = set(self.shared.topic(KILLED)[b""])
        self._kills = self._kills[-_KILLS_KEPT:] + [ids]
        for client_id in ids:
            connection = self.connections.get(client_id)
            if connection is not None:
                connection.kill()

    def _check_health(self) -> None:
        self.timers.after(_HEALTH_PERIOD, self._check_health)
        now = self.keyspace.execution.now
        self.stats.sample(self.timers.clock() / 1000)
        idle_limit = self.shared.settings.timeout
        for connection in self.connections.values():
            if connection.socket is not None:
                connection.check_health(now, idle_limit)

    def _apply_limits(self, key: bytes | None) -> None:
        settings = self.shared.settings
        self.bulk_limit = min(settings.proto_max_bulk_len, _LARGEST)
        self.input_limit = min(settings.client_query_buffer_limit, _LARGEST)
        hard_limits = [limits[0] for limits in settings.client_output_buffer_limit.values()]
        self.least_output_limit = min(_LARGEST, *[limit or _LARGEST for limit in hard_limits])
        for connection in self.connections.values():
            connection.parser.bulk_limit = self.bulk_limit

    def _on_wakeup(self, ready: i64) -> None:
        os.eventfd_read(self._wakeups)

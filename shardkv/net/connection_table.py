"""The connections of one process, the queues that a turn works through, and their limits."""

from typing import Any, Final, final

from librt.time import time
from mypy_extensions import i64

from shardkv.engine.context import ServerContext
from shardkv.engine.read_ahead import Prefetcher
from shardkv.engine.scheduler import Scheduler
from shardkv.engine.shared_state import KILLED, SETTINGS, SharedState
from shardkv.engine.stalls import StallMeter
from shardkv.engine.surroundings import Clients
from shardkv.ipc.scoreboard import DELIVERY_BEHIND, Scoreboard, tenant_bit
from shardkv.net.connection_state import WAITING_FOR_GATE, ConnectionState
from shardkv.net.poller import Poller
from shardkv.net.supervisor_link import SupervisorLink
from shardkv.store.keyspace import Keyspace

_KILLS_KEPT: Final = 32
_LARGEST: Final = 1 << 62


class Chore:
    """Work for a client, other than its requests, that waits in the same run queue."""

    def run(self) -> None:
        """It charges its own time."""
        raise NotImplementedError


@final
class ConnectionTable(Clients):
    def __init__(
        self,
        shared: SharedState,
        poller: Poller,
        supervisor: SupervisorLink,
        scoreboard: Scoreboard,
    ) -> None:
        self.by_id: dict[int, ConnectionState] = {}
        # They join their run queues in the next turn, once it has caught up with shared state.
        self.woken: list[ConnectionState] = []
        self.scheduler = Scheduler()
        self.stalls = StallMeter()
        self.unsent: list[ConnectionState] = []
        self.postponed: dict[ConnectionState, None] = {}
        self.poller = poller
        self.supervisor = supervisor
        self.prefetcher = Prefetcher()
        self.bulk_limit: i64 = 0
        self.input_limit: i64 = 0
        self.least_output_limit: i64 = 0
        self._shared = shared
        self._scoreboard = scoreboard
        self._kills: list[set[int]] = []
        shared.listen(SETTINGS, self._apply_limits)
        shared.listen(KILLED, self._kill_clients)
        self._apply_limits(None)

    # The turn

    def run_requests(self, context: ServerContext) -> None:
        """Advance the connections that the scheduler picks, each at most once."""
        scheduler = self.scheduler
        now = context.instant
        if self.stalls.is_open:
            self.stalls.close([connection.client.db for connection in self.woken])
        if self.woken:
            self._enqueue_woken(context.keyspace)
            now = time()
        scheduler.begin_turn(now)
        while scheduler.waiting:
            picked: ConnectionState | Chore | None = scheduler.next(now)
            if isinstance(picked, ConnectionState):
                picked.is_runnable = False
                now = self._advance(picked, now)
            elif picked is not None:
                picked.run()
                now = time()
            elif not scheduler.extend_turn(now, context.keyspace.journal.size() > 0):
                break

    def has_runnable(self) -> bool:
        return len(self.woken) > 0 or self.scheduler.waiting > 0

    def send_replies(self) -> list[ConnectionState]:
        """Gives the connections that it has dealt with."""
        unsent = self.unsent
        self.unsent = []
        began = time() if unsent else 0.0
        for connection in unsent:
            connection.is_unsent = False
            if not connection.running:
                try:
                    connection.flush()
                except Exception:
                    connection.fail()
                now = time()
                connection.account().charge(now - began)
                began = now
        return unsent

    def withhold_writers(self) -> list[ConnectionState]:
        """Take those whose writes are not in the log out of `unsent`."""
        writers = [connection for connection in self.unsent if len(connection.unlogged)]
        self.unsent = [connection for connection in self.unsent if not len(connection.unlogged)]
        return writers

    def delivery_is_behind(self, tenant: i64) -> bool:
        return self._scoreboard.get(DELIVERY_BEHIND) & tenant_bit(tenant) != 0

    def was_killed(self, client_id: int) -> bool:
        """A client that was between processes when it was killed is caught on arrival."""
        return any(client_id in killed for killed in self._kills)

    # Clients

    def calls(self) -> list[Any]:
        return [each for each in self.by_id.values() if not each.closed and not each.killed]

    def find(self, client_id: int) -> Any:
        return self.by_id.get(client_id)

    def push(self, client_id: int, resp2: bytes, resp3: bytes) -> None:
        connection = self.by_id.get(client_id)
        if connection is not None:
            connection.push(resp2, resp3)

    def close_all_of(self, tenant: int) -> None:
        for connection in self.by_id.values():
            if connection.client.tenant == tenant:
                connection.kill()

    def retry_postponed(self) -> None:
        for connection in self.postponed:
            if connection.state == WAITING_FOR_GATE:
                connection.resume()
        self.postponed.clear()

    # Internals

    def _enqueue_woken(self, keyspace: Keyspace) -> None:
        woken = self.woken
        for connection in woken:
            self.scheduler.add(connection.account().queue, connection)
        if len(woken) > 1:
            by_index = keyspace.by_index
            for connection in woken:
                self.prefetcher.add_first(by_index[connection.client.db], connection.parser)
            self.prefetcher.finish()
        woken.clear()

    def _advance(self, connection: ConnectionState, now: float) -> float:
        """Gives the time at its end."""
        if connection.running:  # This is a turn inside its script.
            return now
        connection.context.instant = connection.charged_until = now
        self.stalls.before_command(now)
        connection.advance()
        began, now = now, time()
        connection.account().charge(now - connection.charged_until)
        if now - began > self.stalls.shortest:
            waiting = [each.client.db for each in self.unsent]
            self.stalls.note_slow(connection.client.db, now - began, waiting)
        return now

    def _kill_clients(self, key: bytes | None) -> None:
        ids: set[int] = set(self._shared.topic(KILLED)[b""])
        self._kills = self._kills[-_KILLS_KEPT:] + [ids]
        for client_id in ids:
            connection = self.by_id.get(client_id)
            if connection is not None:
                connection.kill()

    def _apply_limits(self, key: bytes | None) -> None:
        settings = self._shared.settings
        self.bulk_limit = min(settings.proto_max_bulk_len, _LARGEST)
        self.input_limit = min(settings.client_query_buffer_limit, _LARGEST)
        hard_limits = [limits[0] for limits in settings.client_output_buffer_limit.values()]
        self.least_output_limit = min(_LARGEST, *[limit or _LARGEST for limit in hard_limits])
        for connection in self.by_id.values():
            connection.parser.bulk_limit = self.bulk_limit
